"""Plans `im2col_staged_kernel`, for dense columns with constant padding.

All tiles have one shape: the last along a dimension moves back to overlap its neighbour.
"""

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from numcol.core.indexmath import ceil_div
from numcol.core.tiles import Unsuitable
from numcol.cuda.columns import im2col_staged_shape, staging, widening
from numcol.cuda.columns.costs import Estimate
from numcol.cuda.columns.im2col_gather import NO_FIELD, WORD_BYTES, Field, Sums, Term, padded_fields
from numcol.cuda.columns.im2col_staged_shape import BATCH, Tile
from numcol.cuda.columns.staging import filled
from numcol.cuda.runtime.launch import CHUNK, INDEX_LIMIT, Launch, Limits, Variant
from numcol.jit import tables
from numcol.jit.tables import Divisor, Long, divisor
from numcol.ops.columns.plan import Plan, merge_channels

MOST_SPLITS = 5


class Shape(NamedTuple):
    """What is compiled in."""

    itemsize: int
    rank: int

    @property
    def packet(self) -> int:
        """Neighbouring entries that a thread moves at once."""
        return max(1, WORD_BYTES // self.itemsize)

    @property
    def most_dims(self) -> int:
        """In a run, or outside it."""
        return 2 * self.rank + 2


class Header(NamedTuple):
    """An item counts `near` runs, `packets` in a run, and the other runs. Pixels lie in shared memory."""

    pad: tables.Element
    image_bytes: Long
    image_start: Long
    spare: int  # in shared memory: the pad value
    runs_start: int
    items: int
    rounds: int  # in which the threads take those
    near: Divisor
    packets: Divisor
    lead: int  # bytes before a run from which its entries are counted, so that no index is negative
    span: int  # from the start of a thread's first run to the end of its last
    delta: int  # of an iteration, among the runs
    pixel_delta: int
    position_delta: int  # along the first `Field`, if threads iterate along that; else 0
    origin: Sums
    splits: int
    outer_dims: int
    terms: int


class Split(NamedTuple):
    """A dimension that is divided among the tiles."""

    tiles: Divisor
    extent: int
    last: int  # where the last tile starts
    cols_step: Long
    image_step: Long
    adds: Sums


class OuterDim(NamedTuple):
    """A dimension that numbers the runs."""

    extent: Divisor
    pitch: int
    end_pitch: int  # 0 if `Header.span` covers it
    adds: Sums


def _sums(numbers: np.ndarray) -> Sums:
    return Sums(*numbers.tolist())


def _linear_form(tile: Tile) -> tuple[list[Field], np.ndarray, list[np.ndarray]]:
    """The fields, the `Sums` of the first entry, and what a step along each dimension adds to those."""
    axes, dims = tile.problem.plan.axes, tile.problem.dims
    fields, scales = padded_fields(axes, dims[tile.along].axis), np.zeros((len(axes), 3), int)
    origin = np.array([tile.pixels.origin, 0, 0])
    for order, (index, field) in enumerate(fields.items()):
        scales[index, 2 if order else 1] = 1 << field.shift
        origin += scales[index] * (axes[index].before - axes[index].as_stored()[1])
    adds = [scales[dim.axis] * dim.move + (tile.pixels.pitches[at], 0, 0) for at, dim in enumerate(dims)]
    return [*fields.values()], origin, adds


def _splits(tile: Tile, adds: list[np.ndarray]) -> Iterator[Split]:
    for dim, extent, add in zip(tile.problem.dims, tile.extents, adds, strict=True):
        if extent < dim.extent:
            whole, tiles = tile.pixels.whole[dim.axis], divisor(ceil_div(dim.extent, extent))
            steps = dim.step, 0 if whole else dim.move * tile.problem.plan.axes[dim.axis].pixel_step
            yield Split(tiles, extent, dim.extent - extent, *steps, _sums(add * (whole, 1, 1)))


def _terms(tile: Tile, adds: list[np.ndarray]) -> Iterator[Term]:
    """Of an entry's index in its run, as in `im2col_gather`."""
    carried = np.zeros(3, int)
    for dim, add in zip(tile.problem.dims[: tile.last + 1], adds, strict=False):
        yield Term(divisor(dim.step // tile.problem.plan.cols_bytes), _sums(add - carried))
        carried = add * dim.extent


def _farthest(tile: Tile) -> int:
    """How far from its box the padding may place an entry."""
    pixels, dims = tile.pixels, tile.problem.dims
    extents = [dim.extent if pixels.whole[dim.axis] else n for dim, n in zip(dims, tile.extents, strict=True)]
    return abs(pixels.origin) + sum(n * abs(pitch) for n, pitch in zip(extents, pixels.pitches, strict=True))


def launch_of(tile: Tile, pad: bytes, alignment: int) -> Launch:
    (plan, dims, limits), along, last, pitches = tile.problem, tile.along, tile.last, tile.entries.pitches
    shape, (fields, origin, adds) = Shape(plan.pixel_bytes, max(1, len(plan.spatial))), _linear_form(tile)
    splits, terms = [*_splits(tile, adds)], [*_terms(tile, adds)]
    outer = [
        OuterDim(divisor(tile.counts[at]), pitches[at], pitches[at] * (at != along), _sums(adds[at]))
        for at in tile.outer
    ]
    threads, spare = staging.block_size(tile.items, limits), tile.pixels.box.room
    lead, moved = ceil_div(tile.packet_bytes, dims[last].step), _sums(adds[along] * tile.steps)
    if tile.tiles > INDEX_LIMIT or _farthest(tile) + BATCH * abs(moved.offset) > staging.ABSENT // 4:
        raise Unsuitable
    header = Header(
        pad=tables.element_words(pad * (shape.itemsize // len(pad))),
        image_bytes=staging.array_bytes(
            [(a.size, a.pixel_step) for a in plan.axes], shape.itemsize, alignment
        ),
        image_start=tile.pixels.start,
        spare=spare,
        runs_start=spare + CHUNK,
        items=tile.items,
        rounds=ceil_div(tile.items, threads),
        near=divisor(tile.near_runs),
        packets=divisor(tile.packets),
        lead=lead * dims[last].step,
        span=tile.run_bytes + (along > last) * (tile.extents[along] - 1) * pitches[along],
        delta=tile.steps * pitches[along] or tile.run_bytes + 2 * CHUNK,
        pixel_delta=moved.offset,
        position_delta=moved.first,
        origin=_sums(origin - lead * adds[last]),
        splits=len(splits),
        outer_dims=len(outer),
        terms=len(terms),
    )
    records = [
        header,
        *tile.pixels.box.records(0, threads, limits),
        *tile.entries.records(header.runs_start, threads, limits),
        *fields,
        *[NO_FIELD] * (shape.rank - len(fields)),
        *filled(splits, Split, MOST_SPLITS),
        *filled(outer, OuterDim, shape.most_dims),
        *filled(terms, Term, shape.most_dims),
    ]
    words = tables.FIRST_RECORD + len([*tables.flatten(records)])
    variant = Variant(".columns.im2col_staged_kernel", (shape,), words)
    return Launch(variant, tile.tiles, threads, header.runs_start + tile.entries.room, records)


def tiles(plan: Plan, alignment: int, limits: Limits) -> Iterator[Tile]:
    plan = merge_channels(widening.widest(plan, alignment))
    longest = max((axis.reach + axis.size + axis.stride + axis.dilation for axis in plan.axes), default=0)
    if not plan.is_constant or not plan.pixels or plan.cols_low or 16 * longest > INDEX_LIMIT:
        raise Unsuitable
    return im2col_staged_shape.candidates(plan, limits)


def estimate(plan: Plan, pad: bytes, alignment: int, limits: Limits) -> Estimate:
    best = min(tiles(plan, alignment, limits), key=Tile.effort, default=None)
    if best is None:
        raise Unsuitable
    return Estimate(best.cycles(), launch_of(best, pad, alignment))


def launch(plan: Plan, pad: bytes, alignment: int, limits: Limits) -> Launch:
    return estimate(plan, pad, alignment, limits).launch
