"""A transposed convolution whose weights are not all finite, on kernels that multiply its padding.

Such a weight must not meet a zero there. So each pass is split where its tap leaves the image, and beyond
that place goes without it and without the taps further out.
"""

import ctypes
import functools
import itertools
import math
from collections.abc import Callable, Iterator, Sequence

import numpy as np

from numcol import indexmath
from numcol.conv_plan import PACKED, Addresses, ConvPlan, Course
from numcol.cpu.conv import general, packing
from numcol.cpu.conv.packing import Panels
from numcol.cpu.conv.scripts import Run

_MOST_PARTS = 64  # of a pass: more would take too long to plan


def _parts(course: Course, size: int, spoiled: Sequence[int]) -> Iterator[Course]:
    """`spoiled` has the taps of the whole weight, along this axis, that are to stay inside the image."""
    places = (divmod(tap - course.first_tap, course.tap_stride) for tap in spoiled)
    insides = {
        tap: indexmath.steps_within(
            tap * course.dilation - course.before, course.stride, 0, size, course.windows
        )
        for tap, rest in places
        if not rest and 0 <= tap < course.kernel
    }
    for start, stop in itertools.pairwise(sorted({0, course.windows, *itertools.chain(*insides.values())})):
        low = max((tap + 1 for tap, inside in insides.items() if start < inside[0]), default=0)
        high = min((tap for tap, inside in insides.items() if start >= inside[1]), default=course.kernel)
        yield course._replace(
            kernel=max(high - low, 0),
            before=course.before - start * course.stride - low * course.dilation,
            windows=stop - start,
            first_tap=course.first_tap + low * course.tap_stride,
            first_output=course.first_output + start * course.output_stride,
        )


def in_parts(plan: ConvPlan, panels: Panels, runner: Callable[[ConvPlan], Run]) -> Run:
    """`runner` plans passes that use these panels."""
    dtype, kernel = panels.scheme.conversion(plan, "weight").target, plan.weight.shape[3:]

    @functools.lru_cache(maxsize=8)
    def planned(finite: bytes) -> Run:
        spoiled = [
            np.unique(taps).tolist() for taps in np.nonzero(~np.frombuffer(finite, bool).reshape(kernel))
        ]
        parts = [
            [[*_parts(*axis)] for axis in zip(courses, plan.image.shape[3:], spoiled, strict=True)]
            for courses in plan.passes
        ]
        if any(math.prod(map(len, axes)) > _MOST_PARTS for axes in parts):
            return general.conv(plan).run
        split = plan._replace(passes=tuple(each for axes in parts for each in itertools.product(*axes)))
        return packing.on_demand(plan, lambda: runner(split))

    def run(addresses: Addresses, stream: int) -> None:
        packed = (ctypes.c_char * panels.size).from_address(addresses[PACKED] + panels.first.offset)
        weights = np.frombuffer(memoryview(packed), dtype).reshape(
            -1, panels.taps, panels.tap_step // dtype.itemsize
        )
        planned(np.isfinite(weights).all((0, 2)).tobytes())(addresses, stream)

    return run
