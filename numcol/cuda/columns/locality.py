"""Chooses a shared-memory kernel where a gather kernel's neighbouring threads would read far apart."""

import math
from collections.abc import Iterable

from numcol.core.axes import LoopDim
from numcol.core.dtypes import Reduction
from numcol.core.indexmath import CONSTANT, ceil_div
from numcol.core.tiles import Unsuitable
from numcol.cuda.columns import (
    col2im_boxes,
    col2im_boxes_shape,
    im2col_gather,
    im2col_tiles,
    thread_map,
    widening,
)
from numcol.cuda.columns.im2col_tiles_shape import cols_dims, full_extents
from numcol.cuda.runtime.launch import CACHE_LINE, CHUNK, SECTOR, Launch, Limits, Variant
from numcol.ops.columns.plan import Plan, merge_channels

# A model of a multiprocessor, in cycles. A load takes one for each cache line that it touches.
_BYTES_PER_CYCLE = 11  # that tiles write; staging a pixel takes twice as long
_TILES_START = 7000  # for each axis of the window
_LEAST_PIECE_BYTES = 24  # of the columns, that a block reads in one piece


def _lines(dims: Iterable[LoopDim], entries: int, itemsize: int) -> int:
    """The cache lines of the image that a warp touches, for neighbouring `entries` of the columns."""
    taken = []
    for extent, (step,) in dims:
        taken.append((abs(step), min(extent, entries)))
        entries = ceil_div(entries, extent)
    pieces, length = 1, itemsize
    for step, count in sorted(taken):
        if step < length + CACHE_LINE:
            length += (count - 1) * step
        else:
            pieces *= count
    return min(pieces * ceil_div(length, CACHE_LINE), 32)


def _favours_tiles(plan: Plan, alignment: int, limits: Limits, at_any_size: bool = False) -> bool:
    """Whether `im2col_tiles` beats the gather; with `at_any_size`, whether it might on a larger image."""
    plan = widening.widest(plan, alignment)
    axes, size = plan.axes, plan.pixel_bytes
    extents, packet = full_extents(axes), max(1, im2col_gather.WORD_BYTES // size)
    if at_any_size:
        extents[2 * len(plan.plain) :: 2] = [CACHE_LINE] * len(plan.spatial)
    steps = [axis.pixel_step * move for axis in axes for move in (axis.stride, axis.dilation)]
    dims = [LoopDim(extents[index], (steps[index],)) for _, index in cols_dims(axes)]
    lines = _lines(dims, 32 * packet, size)
    gathering, speed = plan.entries * lines / 32, _BYTES_PER_CYCLE / size
    if at_any_size:
        return gathering > plan.entries / speed
    starting = _TILES_START * max(1, len(plan.spatial)) * limits.multiprocessors
    return gathering > (plan.entries + 2 * plan.pixels) / speed + starting


def _favours_boxes(plan: Plan, alignment: int) -> bool:
    """Whether `col2im_boxes` beats the gather."""
    plan = widening.with_wide_channels(widening.without_pointwise(plan), alignment)[0]
    if not plan.spatial:
        return False
    *others, last = plan.spatial
    pieces, length = col2im_boxes_shape.pieces(plan.axes, col2im_boxes_shape.dim_extents(plan.axes))
    threads = thread_map.THREADS
    if threads * plan.cols_bytes < _LEAST_PIECE_BYTES * pieces and pieces * length > 2 * threads:
        return True
    if len(others) == 1 and col2im_boxes_shape.rotates(others[0], last):
        # A row of pixels would read only a sliver of each contiguous window.
        row = last.kernel * abs(last.tap_step)
        return row <= SECTOR and row * others[0].kernel >= 2 * SECTOR
    # Where most pixels get no tap, most of a gather's threads would only write a few bytes of fill.
    return plan.pixel_bytes < 4 <= math.prod(math.gcd(axis.stride, axis.dilation) for axis in plan.spatial)


def scattered_im2col(plan: Plan, pad: bytes, alignment: int, limits: Limits) -> Launch:
    if not _favours_tiles(plan, alignment, limits):
        raise Unsuitable
    return im2col_tiles.launch(plan, pad, alignment, limits)


def scattered_col2im(plan: Plan, reduction: Reduction, fill: bytes, alignment: int, limits: Limits) -> Launch:
    if not _favours_boxes(plan, alignment):
        raise Unsuitable
    return col2im_boxes.launch(plan, reduction, fill, alignment, limits)


def im2col_at_other_sizes(plan: Plan, alignment: int, limits: Limits) -> list[Variant]:
    """The kernels that the image's size chooses between: compiled together, a new size needs none."""
    if not plan.spatial:
        return []
    narrow = widening.with_wide_channels(widening.without_pointwise(plan), alignment)[0]
    variants = [im2col_gather.variant(narrow)]
    constant = tuple(axis._replace(border=CONSTANT) for axis in plan.spatial)
    last = merge_channels(plan._replace(spatial=constant)).spatial[-1]
    if (
        last.tap_step == plan.pixel_bytes
        and math.gcd(last.kernel, last.stride) * plan.pixel_bytes % CHUNK == 0
    ):
        variants.append(im2col_gather.variant(narrow._replace(pixel_bytes=CHUNK)))
    if _favours_tiles(plan, alignment, limits, at_any_size=True):
        variants.append(im2col_tiles.variant(plan))
    return variants if len(variants) > 1 else []
