"""Whether a gathering kernel's neighbouring threads would read so far apart that shared memory is better."""

import math
from collections.abc import Iterable

from numcol.core.indexmath import ceil_div
from numcol.cuda.columns import col2im_boxes_shape, im2col_gather, thread_map, widening
from numcol.cuda.columns.im2col_tiles_shape import cols_digits, full_extents
from numcol.cuda.runtime.launch import Limits
from numcol.ops.columns.plan import Plan

_LINE_BYTES, _SECTOR_BYTES = 128, 32
# A model of a multiprocessor, in cycles. A load takes one for each cache line that it touches.
_BYTES_PER_CYCLE = 11  # that tiles write; staging a pixel takes twice as long
_TILES_START = 7000  # for each axis of the window
_LEAST_PIECE_BYTES = 24  # of the columns, that a block reads in one piece


def _lines(digits: Iterable[tuple[int, int]], entries: int, itemsize: int) -> int:
    """The cache lines that hold the pixels of some neighbouring entries, from (extent, step in the image)."""
    taken = []
    for extent, step in digits:
        taken.append((abs(step), min(extent, entries)))
        entries = ceil_div(entries, extent)
    pieces, length = 1, itemsize
    for step, count in sorted(taken):
        if step < length + _LINE_BYTES:
            length += (count - 1) * step
        else:
            pieces *= count
    return min(pieces * ceil_div(length, _LINE_BYTES), 32)


def favours_tiles(plan: Plan, alignment: int, limits: Limits, at_any_size: bool = False) -> bool:
    """Of an im2col; with `at_any_size`, whether a larger image might."""
    plan = widening.widest(plan, alignment)
    axes, size = plan.axes, plan.pixel_bytes
    extents, group = full_extents(axes), max(1, im2col_gather.WORD_BYTES // size)
    if at_any_size:
        extents[2 * len(plan.plain) :: 2] = [_LINE_BYTES] * len(plan.spatial)
    steps = [axis.pixel_step * move for axis in axes for move in (axis.stride, axis.dilation)]
    lines = _lines([(extents[index], steps[index]) for _, index in cols_digits(axes)], 32 * group, size)
    gathering, speed = plan.entries * lines / 32, _BYTES_PER_CYCLE / size
    if at_any_size:
        return gathering > plan.entries / speed
    starting = _TILES_START * max(1, len(plan.spatial)) * limits.multiprocessors
    return gathering > (plan.entries + 2 * plan.pixels) / speed + starting


def favours_boxes(plan: Plan, alignment: int) -> bool:
    """Of a col2im."""
    plan = widening.with_joined_channels(widening.without_points(plan), alignment)[0]
    if not plan.spatial:
        return False
    *others, last = plan.spatial
    pieces, length = col2im_boxes_shape.pieces(plan.axes, col2im_boxes_shape.digit_ranges(plan.axes))
    if (
        thread_map.THREADS * plan.cols_bytes < _LEAST_PIECE_BYTES * pieces
        and pieces * length > 2 * thread_map.THREADS
    ):
        return True
    if len(others) == 1 and col2im_boxes_shape.rotates(
        others[0], last
    ):  # a row of pixels reads slivers of whole windows
        row = last.kernel * abs(last.tap_step)
        return row <= _SECTOR_BYTES and row * others[0].kernel >= 2 * _SECTOR_BYTES
    # Where most pixels get no tap, most threads would only fill, a few bytes each.
    return plan.pixel_bytes < 4 <= math.prod(math.gcd(axis.stride, axis.dilation) for axis in plan.spatial)
