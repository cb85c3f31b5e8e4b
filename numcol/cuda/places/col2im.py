"""col2im at chosen places, as a gather. A thread owns one pixel in a few channels, and a warp a *brick*.
In a large image of one channel, a thread owns a few rows instead.

A brick's threads go through the same sorted records together, so each record is one load for all of them,
and they read neighbouring taps. Several records' loads are in flight at a time.
"""

import functools
import itertools
import math
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

from numcol.core.dtypes import Reduction
from numcol.core.indexmath import CONSTANT, ceil_div
from numcol.cuda.places import launching
from numcol.cuda.primitives.int32 import Int32, i32, stepped
from numcol.cuda.primitives.loops import mask_within, unrolled
from numcol.cuda.runtime.launch import Limits, Schedule, check_short
from numcol.jit.arguments import View, address_of
from numcol.jit.primitives import inlined, is_within, rename
from numcol.jit.sums import Totals, sums
from numcol.jit.tables import Divisor, TableDim, coordinate, divide, divisor, element_words
from numcol.ops.algorithm import LoopNest
from numcol.ops.columns.algorithm import Ints
from numcol.ops.places import algorithm
from numcol.ops.places.plan import CHANNELS_OF_A_THREAD, WORD, Axis, Col2imAtPlan
from numcol.ops.places.positions import load_word
from numcol.ops.places.sorting import Grids

_MOST_RECORDS, _LOADS = 4, 8  # that a thread has in flight
_BLOCKS_FOR_ROWS = 16  # of the largest, on each multiprocessor: with fewer pixels, each needs its own thread


class Shape(NamedTuple):
    """What is compiled in."""

    reduction: Reduction
    rank: int
    owned: int  # a thread's channels, or rows
    in_rows: bool
    dilated: bool
    folds: bool  # whether any padding shows pixels


class Bricks(NamedTuple):
    """Along a spatial axis."""

    within: TableDim
    among: TableDim
    length: int  # of a brick
    size: int


class Channels(NamedTuple):
    """Along a plain axis. A thread's own are as far apart as there are threads."""

    axis: Axis
    threads: TableDim


@inlined()
def _pixel_of(thread: int, bricks: Any) -> Any:
    """The pixel, where its brick starts and where that ends, and whether it is in the image."""
    if len(bricks) == 0:
        return (), (), (), True
    (within, among, length, size), (pixel, low, high, inside) = bricks[0], _pixel_of(thread, bricks[1:])
    first = coordinate(thread, among) * length
    own, stop = first + coordinate(thread, within), min(first + length, size)
    return (own,) + pixel, (first,) + low, (stop,) + high, inside & (own < size)  # noqa: RUF005 (for Numba)


@inlined()
def _channels_of(thread: int, channels: Any) -> Any:
    if len(channels) == 0:
        return ()
    return (coordinate(thread, channels[0].threads),) + _channels_of(thread, channels[1:])  # noqa: RUF005


def _tap_finder(shape: Shape) -> Callable[..., Any]:
    dilated, folds = shape.dilated, shape.folds

    @inlined(dilated, folds)
    def find(record: int, pixel: Ints, grids: Grids, dilations: tuple[Divisor, ...]) -> Any:
        """The offsets of a piece's tap on a pixel, whether it has one, and whether padding folds it."""
        if len(grids) == 0:
            return 0, 0, True, False
        entry, weight, covers, folded = find(record + WORD, pixel[1:], grids[1:], dilations[1:])
        axis, position = grids[0].piece, i32(load_word(record + WORD))
        tap = pixel[0] - position
        covers &= is_within(tap, axis.span)
        if dilated:
            tap, between = divide(tap, dilations[0])
            covers &= between == 0
        if folds:
            folded |= (axis.border != CONSTANT) & ((position < 0) | (position > axis.size - axis.span))
        return entry + tap * axis.tap_step, weight + tap * axis.weight_step, covers, folded

    return find


@functools.cache
def _gather(shape: Shape) -> Callable[..., None]:
    reduction, rank, owned, in_rows, _, folds = shape
    start, add, finish, store, *_ = sums(reduction, owned, 1, Int32)
    find, add_taps, within = _tap_finder(shape), algorithm.tap_adder(add, shape), mask_within(owned)
    weighted, together = reduction.weighted, min(_LOADS // owned, _MOST_RECORDS)
    record_bytes = (1 + rank + weighted) * WORD

    @inlined(shape)
    def add_records(
        total: Totals, begin: int, end: int, records: int, cols: int, step: int, mask: int, weights: int,
        apart: int, pixel: Ints, grids: Grids, dilations: Any,
    ) -> Totals:  # fmt: skip
        first, stop, any_folded = i32(begin), i32(end), False
        while first < stop:
            for turn in unrolled(together):
                record = stepped(records, min(first + turn, stop - 1), i32(record_bytes))
                if in_rows:
                    entry, weight, covers, folded = find(record + WORD, pixel[1:], grids[1:], dilations[1:])
                    axis, tap = grids[0].piece, pixel[0] - i32(load_word(record + WORD))
                    entry, mask = entry + tap * axis.tap_step, within(tap, apart, axis.span)
                else:
                    entry, weight, covers, folded = find(record, pixel, grids, dilations)
                covers, any_folded = covers & (not folded) & (first + turn < stop), any_folded | folded
                weight += load_word(record + record_bytes - WORD) if weighted else 0
                entry += cols + load_word(record)
                total = add(total, entry, step, mask if covers else i32(0), weights + weight * covers)
            first += together
        if folds and any_folded:  # these are few, and may have several taps on the pixel
            for record in range(records + begin * record_bytes, records + end * record_bytes, record_bytes):
                if find(record, pixel, grids, dilations)[3]:
                    weight = weights + load_word(record + record_bytes - WORD) if weighted else 0
                    entry = cols + load_word(record)
                    total = add_taps(total, entry, step, mask, weight, record, pixel, grids)
        return total

    add_cells = algorithm.cell_walker(add_records, shape)

    def gather(
        index: Any, cols: View, weights: View, image: View, starts: View, records: View, images: TableDim,
        plain: Any, bricks: Any, grids: Grids, dilations: Any, fill: int,
    ) -> None:  # fmt: skip
        (thread,) = index
        pixel, low, high, inside = _pixel_of(thread, bricks)
        if inside:
            own, channel = coordinate(thread, images), _channels_of(thread, plain)
            axis, first, apart = plain[0].axis, channel[0], plain[0].threads.extent.value
            if in_rows:
                axis, first, apart = grids[0].piece, pixel[0], bricks[0].within.extent.value
            mask, entries = within(first, apart, axis.size), address_of(cols[0, 0, channel, ...])
            taps = address_of(records), entries, apart * axis.tap_step, mask, address_of(weights), apart
            total = add_cells(start(), own, low, high, grids, starts, (*taps, pixel, grids, dilations))
            target, step = address_of(image[own, channel, pixel, ...]), apart * axis.pixel_step
            store(finish(total, target, step, mask, int(fill)), target, step, mask)

    return rename(gather, shape)


def _brick(grids: Grids, pixels: int) -> list[int]:
    """Of at most so many pixels, and shaped like a cell."""
    extents = [1] * len(grids)
    while 2 * math.prod(extents) <= pixels:
        short = [at for at, grid in enumerate(grids) if extents[at] < grid.whole.size]
        if not short:
            break
        extents[max(short, key=lambda at: ((1 << grids[at].shift) / extents[at], at))] *= 2
    return extents


def schedule(plan: Col2imAtPlan, limits: Limits) -> Schedule:
    loops, grids = plan.sort.loops, plan.sort.grids
    launching.check_positions(loops)
    check_short(plan.sort.pieces, plan.sort.cells)
    plain = tuple(sorted(loops.plain or [algorithm.SINGLE], key=lambda axis: -axis.size))
    owners = [ceil_div(plain[0].size, CHANNELS_OF_A_THREAD), *(axis.size for axis in plain[1:])]
    rank, sizes = len(grids), [grid.whole.size for grid in grids]
    # Threads count through the channels that come last, then a brick, then the bricks, and then the rest.
    are_last = [abs(axis.pixel_step) < abs(grids[-1].whole.pixel_step) for axis in plain]
    levels = [(0 if last else 3, abs(axis.pixel_step)) for axis, last in zip(plain, are_last, strict=True)]
    levels += [*((level, -at) for level in (1, 2) for at in range(rank)), (4, 0)]
    brick = _brick(grids, limits.warp // math.prod(itertools.compress(owners, are_last)))
    dilations, fill = tuple(divisor(grid.piece.dilation) for grid in grids), element_words(plan.fill).low
    dilated, folds = any(each.value > 1 for each in dilations), not loops.is_constant
    is_large = loops.pixels >= _BLOCKS_FOR_ROWS * limits.threads * limits.multiprocessors
    in_rows = is_large and not (loops.plain or dilated or folds or plan.reduction.weighted)
    owned = CHANNELS_OF_A_THREAD if in_rows else ceil_div(plain[0].size, owners[0])
    lengths = [brick[0] * owned, *brick[1:]] if in_rows else brick
    extents = [*owners, *brick, *map(ceil_div, sizes, lengths), loops.places.images]
    (*dims, images), threads = launching.thread_dims(extents, levels)
    channels = map(Channels, plain, dims)
    bricks = map(Bricks, dims[-2 * rank :], dims[-rank:], lengths, sizes)
    arrays = algorithm.col2im_arrays(plan, plain)
    arguments = *arrays, images, tuple(channels), tuple(bricks), grids, dilations, np.int64(fill)
    body = _gather(Shape(plan.reduction, rank, owned, in_rows, dilated, folds))
    return Schedule([launching.launch(LoopNest(body, (threads,), arguments), limits)])
