"""Plans `col2im_staged_kernel`: reductions that start from zero, without weights, with constant padding.

A tile is a box of pixels, of whole strides. A thread takes an *item*, one of its pixels, and iterates along a
plain axis or the first spatial one.
"""

import math
from typing import NamedTuple

from numcol.core.dtypes import Reduction
from numcol.core.indexmath import ceil_div, lattice, round_up
from numcol.core.tiles import Extents, Unsuitable, contiguous_bytes
from numcol.cuda.columns import costs, staging, widening
from numcol.cuda.columns.col2im_elements import Elements, next_tap_step, widest
from numcol.cuda.columns.costs import Estimate
from numcol.cuda.columns.staging import Box, Side
from numcol.cuda.columns.widening import PLAIN_AXES
from numcol.cuda.runtime.launch import CHUNK, INDEX_LIMIT, SECTOR, Launch, Limits, Variant
from numcol.jit import tables
from numcol.jit.tables import Long, TableDim, table_dim
from numcol.ops.columns.plan import Axis, Plan, image_order

MOST_UNROLLED = 32  # taps
_MOST_OFFSETS = 20  # of taps, which a thread keeps in registers
_TILE_BYTES = 55 << 10  # of shared memory
_TILES_PER_MULTIPROCESSOR = 4
_LEAST_ITEMS = 112
_MOST_HALO = 3  # all that is staged, over the columns
_AMPLE_TURNS = 16  # pay for a thread's index math


class Shape(NamedTuple):
    """What is compiled in."""

    reduction: Reduction
    windows: tuple[tuple[int, int, int], ...]  # (kernel, stride, dilation) of each spatial axis
    parts: int  # neighbouring elements in a pixel
    rotates: bool  # as in `col2im_gather.Shape`


class Header(NamedTuple):
    fill: Long
    cols_bytes: Long
    cols_start: Long
    origin: int  # in shared memory
    spare: int  # there too: zeros
    items: int
    along: int  # the axis of the iterations
    delta: int  # in pixels
    pixel_delta: int  # in bytes of the image
    cols_delta: int  # in shared memory
    window_delta: int  # along the first spatial axis, if threads iterate along that; else 0


class TileAxis(NamedTuple):
    tiles: TableDim
    items: TableDim
    strides: int  # in a tile
    size: int
    stride: int
    before: int
    windows: int
    pixel_step: int
    window_step: int
    window_pitch: int  # in shared memory, as are the next two
    tap_pitch: int
    next_pitch: int  # from one of a pixel's taps to the next


def _windows(axis: Axis, strides: int, is_last: bool) -> tuple[int, list[Side]]:
    """For a tile of so many strides: the first window that is staged, and three sides of the box.

    Those are the windows, a pixel's first tap, and its further taps. Where each tap has rows of its own, the
    box is *sheared*: it has only those of each tap's windows that reach the tile.
    """
    period, most = lattice(axis.stride, axis.dilation).period, axis.taps_on_a_pixel
    whole, apart = strides * axis.stride >= axis.size, abs(axis.tap_step) > axis.window_step
    sheared = not whole and most > 1 and apart and (period == 1 or not is_last)
    taps = period if sheared else axis.kernel
    first = 0 if whole else ceil_div(axis.before - (taps - 1) * axis.dilation, axis.stride)
    stop = axis.windows if whole else strides + ceil_div(axis.before, axis.stride)
    further = most if sheared else 1, next_tap_step(axis)
    return first, [(max(1, stop - first), axis.window_step), (taps, axis.tap_step), further]


class Tile:
    def __init__(self, plan: Plan, extents: Extents, limits: Limits) -> None:
        """Its `extents` count strides."""
        self.plan, self.extents, self.limits = plan, extents, limits
        self.axes = axes = widening.slots(plan)
        self.order = image_order(axes)
        staged = [_windows(axis, extents[at], at == len(axes) - 1) for at, axis in enumerate(axes)]
        self.firsts = [first for first, _ in staged]
        self.sheared = [sides[-1][0] > 1 for _, sides in staged]
        self.box = Box([side for _, sides in staged for side in sides], plan.cols_bytes)
        self.lengths = [min(n * axis.stride, axis.size) for axis, n in zip(axes, extents, strict=True)]
        self.grid = [ceil_div(axis.size, n) for axis, n in zip(axes, self.lengths, strict=True)]

        # An iteration moves on by as few strides as give the threads an item each.
        turns = max(1, math.prod(self.lengths) // staging.scaled(_LEAST_ITEMS, limits))
        outward = [at for at in self.order if at <= PLAIN_AXES]
        self.along = along = max(outward[::-1], key=lambda at: min(extents[at], turns, _AMPLE_TURNS))
        self.steps = ceil_div(extents[along], turns)
        self.turns = ceil_div(extents[along], self.steps)
        self.counts = list(self.lengths)  # of the items
        self.counts[along] = min(self.steps * axes[along].stride, self.lengths[along])

    def rough_cost(self) -> float:
        """In bytes for each pixel: the windows, the ends of the rows of both arrays, and index math."""
        size, sides = (
            self.plan.pixel_bytes,
            [(abs(self.axes[at].pixel_step), self.lengths[at]) for at in self.order],
        )
        read = math.prod(self.grid) * (self.box.rows * (self.box.length + 64) + 4000) / self.plan.pixels
        return read + 64 * size / contiguous_bytes(size, sides) + _AMPLE_TURNS / self.turns

    def records(self) -> list[TileAxis]:
        made, tiles, items = {}, 1, 1
        for at in self.order:
            axis, (window, tap, further) = self.axes[at], self.box.pitches[3 * at : 3 * at + 3]
            if not self.sheared[at]:
                further = next_tap_step(axis._replace(window_step=window, tap_step=tap))
            made[at] = TileAxis(
                table_dim(tiles, self.grid[at]), table_dim(items, self.counts[at]), self.extents[at],
                axis.size, axis.stride, axis.before, axis.windows, axis.pixel_step, axis.window_step, window,
                tap, further,
            )  # fmt: skip
            tiles, items = tiles * self.grid[at], items * self.counts[at]
        return [made[at] for at in range(len(made))]


def _shape(elements: Elements) -> Shape:
    plan, reduction, _, parts = elements
    axes = widening.slots(plan)[PLAIN_AXES:]
    taps, last = [axis.taps_on_a_pixel for axis in axes], axes[-1]
    longest = max(axis.reach + axis.size + axis.stride * (axis.stride + axis.dilation) for axis in axes)
    if (
        reduction.identity != 0  # as the spare entry is
        or reduction.weighted
        or not plan.is_constant
        or plan.cols_low
        or not plan.entries * plan.pixels
        or sum(taps[1:]) > _MOST_OFFSETS
        or math.prod(taps[1:]) > MOST_UNROLLED
        or 16 * longest > INDEX_LIMIT
    ):
        raise Unsuitable
    windows = tuple((axis.kernel, axis.stride, axis.dilation) for axis in axes)
    return Shape(reduction, windows, parts, taps[-1] > 1 and abs(last.tap_step) < last.window_step)


def choose(elements: Elements, limits: Limits) -> tuple[Shape, Tile]:
    """The largest tile that fits."""
    plan, shape = elements.plan, _shape(elements)
    share = plan.entries * plan.cols_bytes // (limits.multiprocessors * _TILES_PER_MULTIPROCESSOR)
    room = staging.scaled(
        min(_TILE_BYTES, max(share, _TILE_BYTES * 2 // 3), limits.most_shared_bytes // 3), limits
    )
    full = [ceil_div(axis.size, axis.stride) for axis in widening.slots(plan)]
    extents = staging.largest(
        full,
        full,
        lambda extents: Tile(plan, extents, limits).box.room <= room,
        lambda extents: Tile(plan, extents, limits).rough_cost(),
    )
    return shape, Tile(plan, extents, limits)


def launch_of(shape: Shape, tile: Tile, fill: bytes, alignment: int) -> Launch:
    plan, box, axes = tile.plan, tile.box, tile.records()
    sides = [side for a in tile.axes for side in ((a.windows, a.window_step), (a.kernel, abs(a.tap_step)))]
    firsts, along = [*zip(tile.firsts, axes, strict=True)], axes[tile.along]
    header = Header(
        fill=tables.element_words(fill).low,
        cols_bytes=staging.array_bytes(sides, plan.cols_bytes, alignment),
        cols_start=plan.cols_start + box.low + sum(first * axis.window_step for first, axis in firsts),
        origin=box.zero - sum(first * axis.window_pitch for first, axis in firsts),
        spare=box.room,
        items=math.prod(tile.counts),
        along=tile.along,
        delta=tile.steps * along.stride,
        pixel_delta=tile.steps * along.stride * along.pixel_step,
        cols_delta=tile.steps * along.window_pitch,
        window_delta=tile.steps * (tile.along == PLAIN_AXES),
    )
    tiles, threads = math.prod(tile.grid), staging.scaled(staging.MOST_THREADS, tile.limits)
    steps = [step for axis in axes for step in (axis.size, axis.pixel_step, axis.window_step)]
    offsets = [(axis.before + axis.strides * axis.stride) * abs(axis.window_pitch) for axis in axes]
    if max(tiles, abs(header.pixel_delta), *map(abs, steps), 64 * sum(offsets)) >= INDEX_LIMIT:
        raise Unsuitable
    records = [header, *box.records(0, threads, tile.limits), *axes]
    words = tables.FIRST_RECORD + len([*tables.flatten(records)])
    variant = Variant(".columns.col2im_staged_kernel", (shape,), words)
    return Launch(variant, tiles, threads, box.room + CHUNK, records)


def _cycles(shape: Shape, tile: Tile) -> float:
    plan, box, tiles = tile.plan, tile.box, math.prod(tile.grid)
    taps = [axis.taps_on_a_pixel for axis in tile.axes[PLAIN_AXES:]]
    turn = 3.5 * max(1, shape.parts / 2) + 0.6 * math.prod(taps) * max(1, plan.cols_bytes / 4) + 1.1 * taps[0]
    warps = round_up(math.prod(tile.counts), staging.MOST_THREADS) / 32
    each = warps * (15.7 * (2 + len(taps)) + tile.turns * turn) + 5 * box.rows
    memory = 1.03 * costs.memory(plan.entries * plan.cols_bytes, plan.pixels * plan.pixel_bytes)
    staged = 0.047 * tiles * box.rows * (box.length + SECTOR)
    return 6500 + each + costs.overlapped(tiles * each, memory, staged) / tile.limits.multiprocessors


def estimate(plan: Plan, reduction: Reduction, fill: bytes, alignment: int, limits: Limits) -> Estimate:
    elements = widest(widening.without_pointwise(plan), reduction, fill, alignment)
    shape, tile = choose(elements, limits)
    hopeless = math.prod(tile.grid) * tile.box.room > _MOST_HALO * plan.entries * plan.cols_bytes
    cycles = math.inf if hopeless else _cycles(shape, tile)
    return Estimate(cycles, launch_of(shape, tile, elements.fill, alignment))


def launch(plan: Plan, reduction: Reduction, fill: bytes, alignment: int, limits: Limits) -> Launch:
    return estimate(plan, reduction, fill, alignment, limits).launch
