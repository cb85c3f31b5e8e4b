"""What the fast paths ask about a plan: the order of its columns, and the pixels that its padding maps to."""

import math
from collections.abc import Sequence
from typing import NamedTuple

from numba.extending import register_jitable

from numcol.core import indexmath
from numcol.core.axes import LoopDim
from numcol.core.tiles import Unsuitable, contiguous_bytes
from numcol.ops.columns.plan import Axis, Plan

_MOST_SEGMENTS = 32  # each one multiplies the instructions of a tile


def moved_bytes(plan: Plan) -> int:
    return plan.entries * plan.cols_bytes + plan.pixels * plan.pixel_bytes


def most_taps(plan: Plan) -> int:
    """An upper bound on the taps that land on one pixel."""
    taps = 1
    for axis in plan.spatial:
        taps *= axis.taps_on_a_pixel
        if axis.border != indexmath.CONSTANT:
            taps *= 1 + axis.before + max(axis.reach - axis.before - axis.size, 0)
    return taps


def is_tap_major(axis: Axis) -> bool:
    """Whether the columns keep the windows of one tap together, rather than the taps of one window."""
    return abs(axis.tap_step) >= abs(axis.window_step)


def cols_dims(axes: Sequence[Axis]) -> dict[tuple[int, bool], LoopDim]:
    """The columns' dimensions, innermost first. A key is (axis, whether it counts taps and not windows)."""
    dims = [(abs(axis.window_step), (index, False), axis.windows) for index, axis in enumerate(axes)]
    dims += [(abs(axis.tap_step), (index, True), axis.kernel) for index, axis in enumerate(axes)]
    return {key: LoopDim(extent, (step,)) for step, key, extent in sorted(dims) if extent > 1}


def dense_bounds(start: int, itemsize: int, dims: Sequence[tuple[int, int]]) -> tuple[int, int]:
    """An array's first byte and its end, from (step, extent) pairs. It is unsuitable if it has gaps, since
    masked and shuffled loads read between its entries."""
    size = itemsize * math.prod(extent for _, extent in dims)
    if contiguous_bytes(itemsize, sorted((abs(step), extent) for step, extent in dims)) != size:
        raise Unsuitable
    low = start + sum((extent - 1) * min(step, 0) for step, extent in dims)
    return low, low + size


def dense_cols(plan: Plan) -> tuple[int, int]:
    dims = [(a.tap_step, a.kernel) for a in plan.axes] + [(a.window_step, a.windows) for a in plan.axes]
    return dense_bounds(plan.cols_start, plan.cols_bytes, dims)


class Segment(NamedTuple):
    """Consecutive positions of a padded axis, of which the i-th maps to the pixel `pixel + i * slope`."""

    position: int
    length: int
    pixel: int
    slope: int  # -1 in a mirror image, 0 where the edge is repeated, and otherwise 1


def segments(low: int, high: int, size: int, border: int, most: int = _MOST_SEGMENTS) -> list[Segment]:
    """Those of the positions from low to high - 1. Constant padding maps to no pixel, and is left out."""
    found: list[Segment] = []
    while low < high:
        pixel = indexmath.source_pixel(low, size, border)
        length = (high if low >= size else min(high, 0 if low < 0 else size)) - low
        slope = 1 if 0 <= low < size or border == indexmath.WRAP else 0
        if not slope and border in (indexmath.REFLECT, indexmath.SYMMETRIC) and size > 1:
            slope = indexmath.source_pixel(low + 1, size, border) - pixel
            length = length if slope else 1
        if slope:
            length = min(length, size - pixel if slope > 0 else pixel + 1)
        if pixel >= 0:
            found.append(Segment(low, length, pixel, slope))
        if len(found) > most:
            raise Unsuitable
        low += length
    return found


@register_jitable
def clip(segment: Segment, low: int, high: int) -> Segment:
    """The part of a segment that maps to the pixels from low to high - 1."""
    position, length, pixel, slope = segment
    if slope == 0:
        return Segment(position, length if low <= pixel < high else 0, pixel, 0)
    start, low, high = (pixel, low, high) if slope > 0 else (-pixel, 1 - high, 1 - low)
    first, stop = indexmath.steps_within(start, 1, low, high, length)
    return Segment(position + first, stop - first, pixel + first * slope, slope)
