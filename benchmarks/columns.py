"""Times im2col and col2im beside the best peer and the floor, after checking every result.

"best" is the fastest peer in each case: PyTorch's unfold and fold, or strided views and slices in PyTorch and
in NumPy or CuPy. `--compiled` adds torch.compile, which takes many seconds for each case.

The floor is a plain copy that reads half, and writes half, of the bytes of the image and the columns.
"out" is numcol writing into an existing array; "fresh" and the peers allocate their results. CPU times are
the least of interleaved repeats, and GPU times are medians of CUDA-graph replays.

The exit status is 1 if a result was wrong or a call failed.

`make bench` runs this under `env -u OPENBLAS_CORETYPE -u OPENBLAS_L2_SIZE`, as those can slow NumPy down.
"""

import argparse
import functools
import sys

from benchmarks import cases, command, latency, throughput, variants
from benchmarks.devices import Device
from benchmarks.report import Report, stopwatch

_LISTS = {
    "--sections": ("main", "variants", "latency"),
    "--cases": cases.NAMES,
    "--layouts": ("first", "last"),
    "--dtypes": cases.DTYPES,
}


def _measure(device: Device, options: argparse.Namespace, report: Report) -> None:
    chosen = cases.select(device.name, options.cases, options.layouts, options.shrink)
    for section in options.sections:
        with stopwatch(f"{device.name} {section}"):
            if section == "main":
                throughput.run(device, chosen, options.dtypes, options.rivals, report)
            elif section == "variants":
                variants.run(device, chosen, report)
            else:
                latency.run(device, chosen, report)


def main() -> int:
    flags = command.parser("benchmarks.columns", __doc__, _LISTS)
    rivals = functools.partial(flags.add_argument, dest="rivals", action="store_const", default="eager")
    rivals("--no-peers", const="none", help="check and time numcol and the floor alone")
    rivals("--compiled", const="compiled", help="also time the peer under torch.compile")
    return command.run(flags, _measure)


if __name__ == "__main__":
    sys.exit(main())
