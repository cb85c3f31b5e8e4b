"""numcol.compat.clblast against the real CLBlast on the CPU, in float32, with the buffers already in place.

CLBlast has the parameters that it ships with: its tuners, which can gain much on a new device, are not run.

It needs pyopencl, and Debian's libclblast1 and pocl-opencl-icd or their like.
"""

import argparse
import functools
import os
import sys
from typing import Any

import numpy as np

from benchmarks import machine, timing
from benchmarks.report import Report, cell, say
from numcol.compat import clblast

# A 3x3 layer of ResNet's first stage. Its padding keeps the image's size.
_CHANNELS, _SIZE, _KERNEL, _FILTERS, _BATCH = 64, 56, 3, 64, 4
_GEOMETRY = _CHANNELS, _SIZE, _SIZE, _KERNEL, _KERNEL, 1, 1, 1, 1, 1, 1
_IMAGE, _TAPS = _CHANNELS * _SIZE**2, _KERNEL**2

# For each routine, its arguments after the geometry and the lengths of its buffers.
_ROUTINES = {
    "im2col": ((), (_IMAGE, _IMAGE * _TAPS)),
    "col2im": ((), (_IMAGE * _TAPS, _IMAGE)),
    "convgemm": (
        (_FILTERS, _BATCH),
        (_BATCH * _IMAGE, _FILTERS * _CHANNELS * _TAPS, _BATCH * _FILTERS * _SIZE**2),
    ),
}


def _bound(library: Any, routine: str, buffers: list[Any]) -> timing.Call:
    with_offsets = [item for buffer in buffers for item in (buffer, 0)]
    return functools.partial(getattr(library, routine), *_GEOMETRY, *_ROUTINES[routine][0], *with_offsets)


def _measure(real: Any, routine: str) -> None:
    rng = np.random.default_rng(0)
    ours = [rng.integers(-4, 5, length).astype(np.float32) for length in _ROUTINES[routine][1]]
    theirs = [real.put(buffer) for buffer in ours]
    calls = {"numcol": _bound(clblast, routine, ours), "CLBlast": _bound(real, routine, theirs)}
    for call in calls.values():  # compiles
        call()
    np.testing.assert_array_equal(ours[-1], real.get(theirs[-1]))  # small whole numbers sum exactly
    best = timing.even_race(calls)
    times = "".join(cell(best[name] * 1e3, 12, 3) for name in calls)
    say(f"{routine:10}{times}{cell(best['CLBlast'] / best['numcol'], 10, 1)}")


def main() -> int:
    argparse.ArgumentParser(prog="python -m benchmarks.clblast", description=__doc__).parse_args()
    os.environ.pop("NUMCOL_BACKEND", None)  # both must compute on the CPU
    try:
        from benchmarks.clblast_library import CLBlast

        real = CLBlast()
    except Exception as error:  # pyopencl's errors have no standard base
        say(f"CLBlast cannot be measured: {error}")
        return 1
    say("\n".join([*machine.describe(["cpu"]), f"CLBlast: {real.description}"]))
    say(
        f"\n{_CHANNELS} channels of {_SIZE}x{_SIZE}, kernel {_KERNEL}x{_KERNEL}; "
        f"convgemm has {_BATCH} images and {_FILTERS} kernels"
    )
    say(f"{'':10}{'numcol ms':>12}{'CLBlast ms':>12}{'speed-up':>10}")
    report = Report()
    for routine in _ROUTINES:
        with report.attempt(routine):
            _measure(real, routine)
    return 1 if report.failures else 0


if __name__ == "__main__":
    sys.exit(main())
