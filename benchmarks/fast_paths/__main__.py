"""Switches each fast path off in turn, to show what it gains.

A gain is the figure with the path off over the figure with it on. The results must agree to rounding.
The exit status is 1 if they differ or a call fails.
"""

import argparse
import os
import sys

from benchmarks import machine
from benchmarks.devices import DEVICES
from benchmarks.fast_paths import runner
from benchmarks.report import Report, say

_DEVICE_OF = {
    "cpu_columns": "cpu",
    "cpu_conv": "cpu",
    "cpu_filters": "cpu",
    "cpu_pointwise": "cpu",
    "cpu_windows": "cpu",
    "cuda": "cuda",
}


def main() -> int:
    flags = argparse.ArgumentParser(prog="python -m benchmarks.fast_paths", description=__doc__)
    flags.add_argument("part", choices=_DEVICE_OF)
    flags.add_argument(
        "--only", nargs="+", default=[""], metavar="NAME", help="paths with this in their name"
    )
    flags.add_argument("--parallel", action="store_true", help="compile in several processes first")
    flags.add_argument(
        "--rounds", type=int, default=3, metavar="N", help="turns of each side; 0 only compiles and checks"
    )
    options, report = flags.parse_args(), Report()
    if not any(text in name for name in runner.paths_of(options.part) for text in options.only):
        flags.error(f"--only matches none of: {', '.join(runner.paths_of(options.part))}")
    name = _DEVICE_OF[options.part]
    os.environ.pop("NUMCOL_BACKEND", None)  # each device must compute on its own data
    if reason := machine.why_not(name):
        say(f"{name} cannot be measured: {reason}")
        return 1
    machine.keep_freed_memory()
    say("\n".join(machine.describe([name])))
    runner.run(options, DEVICES[name](), report)
    report.summarise()
    return 1 if report.failures else 0


if __name__ == "__main__":
    sys.exit(main())
