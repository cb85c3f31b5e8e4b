"""Chooses among the kernels, by their estimates of cycles.

The gathers start quickest, and are as fast as a copy where their elements are wide and their warps read
neighbours. The others go through shared memory, and take milliseconds to plan.
"""

import contextlib
import math
from collections.abc import Callable
from typing import Any

from numcol.core.axes import LoopDim
from numcol.core.dtypes import Reduction
from numcol.core.indexmath import CONSTANT, ceil_div
from numcol.core.tiles import Unsuitable
from numcol.cuda.columns import (
    col2im_boxes,
    col2im_boxes_shape,
    col2im_gather,
    col2im_staged,
    costs,
    im2col_gather,
    im2col_staged,
    im2col_tiles,
    thread_map,
    widening,
)
from numcol.cuda.columns.col2im_elements import widest
from numcol.cuda.columns.costs import Estimate
from numcol.cuda.runtime.launch import CHUNK, SECTOR, Launch, Limits, Variant
from numcol.ops.columns.plan import Plan, merge_channels

_SHORT_CALL = 12_000  # cycles
_NEAR_THE_FLOOR = 1.15  # times the memory's cycles
_DOUBT = 1.05  # another kernel's estimate must beat a gather's by so much
_BOXES = {1: 1.75, 2: 1.5}  # by element size: their cycles over a gather's, if it read neighbours
_WIDE_BOXES = 1.2
_LEAST_PIECE_BYTES = 24  # of the columns, that a block reads in one piece
_STREAMED_BYTES, _STREAMED_OVERLAP = 32e6, 1.25  # of both arrays; and entries for each pixel


def _cheapest(estimates: list[Callable[..., Estimate]], floor: float, *arguments: Any) -> Launch:
    """The first is the gather's. The others are asked only while there is much to gain."""
    made: list[Estimate] = []
    for estimate in estimates:
        with contextlib.suppress(Unsuitable):
            cycles, launch = estimate(*arguments)
            made.append(Estimate(cycles * (1 if estimate is estimates[0] else _DOUBT), launch))
            if cycles < max(_SHORT_CALL, _NEAR_THE_FLOOR * floor):
                break
    if not made:
        raise Unsuitable
    return min(made, key=lambda each: each.cycles).launch


def _streams(plan: Plan) -> bool:
    """Whether the columns would push out of the cache the pixels that later windows read again."""
    overlaps = plan.entries >= _STREAMED_OVERLAP * plan.pixels and any(a.kernel > 1 for a in plan.spatial)
    return overlaps and (plan.entries + plan.pixels) * plan.pixel_bytes >= _STREAMED_BYTES


def im2col(plan: Plan, pad: bytes, alignment: int, limits: Limits) -> Launch:
    floor = (
        costs.memory(plan.pixels * plan.pixel_bytes, plan.entries * plan.cols_bytes) / limits.multiprocessors
    )
    estimates = [im2col_gather.estimate, im2col_staged.estimate, im2col_tiles.estimate]
    launch = _cheapest(estimates, floor, plan, pad, alignment, limits)
    return launch._replace(variant=launch.variant._replace(streams=_streams(plan)))


def _rotates(plan: Plan) -> bool:
    return len(plan.spatial) == 2 and col2im_boxes_shape.rotates(*plan.spatial)


def _reads_slivers(plan: Plan) -> bool:
    """Whether a gather's block would use only a little of each piece of the columns that it reads."""
    pieces, length = col2im_boxes_shape.pieces(plan.axes, col2im_boxes_shape.dim_extents(plan.axes))
    threads = thread_map.THREADS
    if threads * plan.cols_bytes < _LEAST_PIECE_BYTES * pieces and pieces * length > 2 * threads:
        return bool(plan.spatial)
    if not _rotates(plan):
        return False
    first, last = plan.spatial
    row = last.kernel * abs(last.tap_step)  # of a contiguous window, of which a row of pixels reads no more
    return row <= SECTOR and row * first.kernel >= 2 * SECTOR


def _adjacent_taps(plan: Plan) -> int:
    """On a pixel, along the last axis, if its taps lie within its windows."""
    return math.prod(
        axis.taps_on_a_pixel for axis in plan.spatial[-1:] if abs(axis.tap_step) < axis.window_step
    )


def _gathered_lines(plan: Plan) -> float:
    """The cache lines that all the loads of a gather touch. Neighbours read many adjacent taps together."""
    dims = []
    for axis in sorted(plan.axes, key=lambda axis: abs(axis.pixel_step)):
        dims += [LoopDim(min(axis.stride, axis.size), (axis.tap_step * (axis.kernel > 1),))]
        dims += [LoopDim(ceil_div(axis.size, axis.stride), (axis.window_step,))]
    lines = costs.lines([dim for dim in dims if dim.extent > 1], 32, plan.cols_bytes)
    return plan.entries / 32 * lines / max(1, _adjacent_taps(plan) / 4)


def col2im(plan: Plan, reduction: Reduction, fill: bytes, alignment: int, limits: Limits) -> Launch:
    arguments, count = (plan, reduction, fill, alignment, limits), limits.multiprocessors
    cycles, gathering = col2im_gather.estimate(*arguments)
    wide = widest(widening.without_pointwise(plan), reduction, fill, alignment).plan
    cell = math.prod(
        math.gcd(axis.stride, axis.dilation) for axis in wide.spatial
    )  # one pixel of it has taps
    if cell >= 4 and (plan.pixel_bytes == 1 or (wide.pixel_bytes < 4 and not _rotates(wide))):
        with contextlib.suppress(Unsuitable):  # most of a gather's threads would only write a little fill
            return col2im_boxes.launch(*arguments)

    def gather(*_: Any) -> Estimate:
        return Estimate(costs.overlapped(cycles, _gathered_lines(wide) * cell / count), gathering)

    def boxes(*_: Any) -> Estimate:
        return Estimate(cycles * _BOXES.get(plan.cols_bytes, _WIDE_BOXES), col2im_boxes.launch(*arguments))

    slivers, estimates = _reads_slivers(wide), [gather]
    # Wide elements gain from staging only where a window's taps are adjacent, and boxes do not serve.
    if plan.cols_bytes < 4 or (_adjacent_taps(wide) > 1 and not slivers):
        estimates.append(col2im_staged.estimate)
    estimates += [boxes] * slivers
    floor = costs.memory(plan.entries * plan.cols_bytes, plan.pixels * plan.pixel_bytes) / count
    return _cheapest(estimates, floor, *arguments)


def im2col_at_other_sizes(plan: Plan, alignment: int) -> list[Variant]:
    """The gathers that the image's width chooses between: compiled together, a new size needs neither."""
    if not plan.spatial or _streams(plan):
        return []
    narrow = widening.widened(widening.without_pointwise(plan), alignment, rows=False)[0]
    constant = tuple(axis._replace(border=CONSTANT) for axis in plan.spatial)
    last = merge_channels(plan._replace(spatial=constant)).spatial[-1]
    if last.tap_step != plan.pixel_bytes or math.gcd(last.kernel, last.stride) * plan.pixel_bytes % CHUNK:
        return []
    return [im2col_gather.variant(narrow), im2col_gather.variant(narrow._replace(pixel_bytes=CHUNK))]
