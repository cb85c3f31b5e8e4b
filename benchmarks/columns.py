"""Times im2col and col2im beside the floor, PyTorch and NumPy or CuPy, after checking every result.

The floor is a plain copy that reads half, and writes half, of the bytes of the image and the columns.
"out" is numcol writing into an existing array; "fresh" and the peers allocate their results. CPU times are
the least of interleaved repeats. GPU times are medians of CUDA-graph replays, but CuPy's lie between events.

The exit status is 1 if a result was wrong or a call failed; a missed target does not change it.

`make bench` runs this under `env -u OPENBLAS_CORETYPE -u OPENBLAS_L2_SIZE`, as those can slow NumPy down.
"""

import argparse
import os
import sys
import time

from benchmarks import cases, latency, machine, throughput, variants
from benchmarks.devices import DEVICES
from benchmarks.report import Report, say

_SECTIONS = ("main", "variants", "latency")


def _parse() -> argparse.Namespace:
    parser = argparse.ArgumentParser(
        prog="python -m benchmarks.columns",
        description=__doc__,
        formatter_class=argparse.RawDescriptionHelpFormatter,
    )
    parser.add_argument("--device", choices=DEVICES, help="by default, each that works")
    lists = {
        "--sections": _SECTIONS,
        "--cases": cases.NAMES,
        "--layouts": ("first", "last"),
        "--dtypes": cases.DTYPES,
    }
    for flag, choices in lists.items():
        words = f"any of {', '.join(choices)}; by default all"
        parser.add_argument(flag, nargs="+", choices=choices, default=choices, metavar="NAME", help=words)
    parser.add_argument("--no-peers", action="store_true", help="check and time numcol and the floor alone")
    parser.add_argument("--shrink", type=int, default=1, metavar="N", help="N times less data, for a trial")
    options = parser.parse_args()
    if options.shrink < 1:
        parser.error(f"--shrink must be at least 1; got {options.shrink}")
    return options


def _run_device(name: str, options: argparse.Namespace, report: Report) -> None:
    device = DEVICES[name]()
    chosen = cases.select(name, options.cases, options.layouts, options.shrink)
    for section in options.sections:
        start = time.perf_counter()
        if section == "main":
            throughput.run(device, chosen, options.dtypes, not options.no_peers, report)
        elif section == "variants":
            variants.run(device, chosen, report)
        else:
            latency.run(device, chosen, report)
        say(f"({name} {section} took {time.perf_counter() - start:.0f} s)")


def main() -> int:
    options, report = _parse(), Report()
    os.environ.pop("NUMCOL_BACKEND", None)  # each device must compute on its own data
    names = []
    for name in [options.device] if options.device else DEVICES:
        if reason := machine.why_not(name):
            say(f"{name} cannot be measured: {reason}")
        else:
            names.append(name)
    if not names:
        return 1
    say("\n".join(machine.describe(names)))
    if options.shrink > 1:
        say(f"The cases are shrunk {options.shrink} times: the targets are not meant for these sizes.")
    for name in names:
        with report.attempt(name):
            _run_device(name, options, report)
    report.summarise()
    return 1 if report.failures else 0


if __name__ == "__main__":
    sys.exit(main())
