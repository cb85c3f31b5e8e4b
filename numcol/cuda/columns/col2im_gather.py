"""Plans `col2im_gather_kernel`, for a dense image with constant padding."""

import math
from typing import NamedTuple

from numcol.core import indexmath
from numcol.core.axes import LoopDim
from numcol.core.dtypes import Reduction
from numcol.core.indexmath import ceil_div
from numcol.core.tiles import Unsuitable
from numcol.cuda.columns import thread_map, widening
from numcol.cuda.columns.thread_map import Candidate, Work
from numcol.cuda.columns.widening import PLAIN_AXES
from numcol.cuda.runtime.launch import CACHE_LINE, INDEX_LIMIT, Launch, Limits, Variant
from numcol.jit import tables
from numcol.jit.tables import Divisor, Long, TableDim, divisor, table_dim
from numcol.ops.columns.plan import Axis, Plan

MOST_TAPS = 8  # along the last axis, whose loads are in flight together
_BATCH_BYTES = 64  # in flight, for a thread
_MOST_WORDS, _MOST_BATCH = 16, 8  # of sums; more would spill a thread's registers
_MOST_LOADS = 128  # in a batch: where pixels have many taps they are few, and each needs a thread
_SPATIAL_WORTH = 0.9  # each iteration along a spatial axis must check which windows it has


class Shape(NamedTuple):
    """What is compiled in."""

    reduction: Reduction
    windows: tuple[tuple[int, int, int], ...]  # (kernel, stride, dilation) of each spatial axis
    batch: int  # iterations that a thread sums at once
    parts: int  # neighbouring elements in a pixel
    rotates: bool  # whether threads rotate their order of taps, so that neighbours read one window together


class Header(NamedTuple):
    """A thread's index counts the pixels of a delta, and then the runs. See `thread_map`."""

    fill: Long
    threads: int
    delta: Divisor
    run: int
    pixel_delta: int  # in bytes, as is the next
    cols_delta: int
    window_delta: int  # along the first spatial axis, if threads iterate along that; else 0
    cols_start: Long
    weights_start: Long
    part_weight_step: Long


class PlainAxis(NamedTuple):
    pixels: TableDim
    cols_step: int
    weight_step: int


class SpatialAxis(NamedTuple):
    pixels: TableDim
    before: int
    windows: int
    window_step: int
    tap_step: int
    next_step: int
    weight_step: int


def _taps_on_a_pixel(axis: Axis) -> int:
    return ceil_div(axis.kernel, indexmath.lattice(axis.stride, axis.dilation).period)


def _shape(plan: Plan, reduction: Reduction, parts: int, last: Axis) -> Shape:
    taps, words = min(_taps_on_a_pixel(last), MOST_TAPS), parts * ceil_div(reduction.accumulator.itemsize, 4)
    wanted = 1 << round(math.log2(max(1, _BATCH_BYTES / (taps * max(plan.cols_bytes, 3)))))
    affordable = max(2, _MOST_LOADS // math.prod(map(_taps_on_a_pixel, plan.spatial)))
    batch = max(1, min(wanted, affordable, _MOST_BATCH, _MOST_WORDS // words))
    windows = tuple((axis.kernel, axis.stride, axis.dilation) for axis in plan.spatial or [last])
    rotates = taps > 1 and abs(last.tap_step) < min(CACHE_LINE, abs(last.window_step))
    return Shape(reduction, windows, batch, parts, rotates)


def next_tap_step(axis: Axis) -> int:
    """In the columns, from one of a pixel's taps to the next."""
    steps = indexmath.lattice(axis.stride, axis.dilation)
    return steps.period * axis.tap_step - steps.retreat * axis.window_step


def _spatial_axis(axis: Axis, pixels: TableDim) -> SpatialAxis:
    steps = axis.window_step, axis.tap_step, next_tap_step(axis) * (_taps_on_a_pixel(axis) > 1)
    return SpatialAxis(pixels, axis.before, axis.windows, *steps, axis.tap_weight_step)


def _iterations(
    plan: Plan, axes: list[Axis], places: list[int], batch: int, limits: Limits
) -> thread_map.Iterations:
    """Threads iterate along a plain axis or the first spatial one, if the weights do not vary along it."""
    candidates = [
        Candidate(axis.size, place, axis.stride, (not axis.window_weight_step) * worth)
        for axis, place, worth in zip(axes, places, [1] * PLAIN_AXES + [_SPATIAL_WORTH], strict=False)
    ]
    moved = plan.pixel_bytes + plan.cols_bytes * plan.entries / plan.pixels
    work = Work(plan.pixels, plan.pixel_bytes, 1, batch, batch * moved, plan.pixel_bytes / moved)
    return thread_map.choose(candidates, work, limits)


def launch(plan: Plan, reduction: Reduction, fill: bytes, alignment: int, limits: Limits) -> Launch:
    reduction = reduction.with_taps(math.prod(map(_taps_on_a_pixel, plan.spatial)))
    most_parts = 4 * _MOST_WORDS // max(4, reduction.accumulator.itemsize)
    plan, parts = widening.with_wide_channels(widening.without_pointwise(plan), alignment, most_parts)
    axes = widening.slots(plan)
    places = thread_map.places([LoopDim(axis.size, (axis.pixel_step,)) for axis in axes], plan.pixel_bytes)
    longest = max(axis.reach + axis.size + axis.stride * (axis.stride + axis.dilation) for axis in axes)
    if not plan.is_constant or not places or max(16 * longest, 2 * plan.pixels) > INDEX_LIMIT:
        raise Unsuitable

    shape = _shape(plan, reduction, parts, axes[-1])
    chosen = _iterations(plan, axes, places, shape.batch, limits)
    delta = min(chosen.delta, chosen.run)
    along = axes[chosen.candidate] if delta < chosen.run else widening.SINGLE
    hop = chosen.steps // along.stride * (delta < chosen.run)
    header = Header(
        tables.element_words(fill).low, plan.pixels // chosen.run * delta, divisor(delta), chosen.run,
        delta * plan.pixel_bytes, hop * along.window_step, hop * (chosen.candidate == PLAIN_AXES),
        plan.cols_start, plan.weights_start, plan.part_weight_step,
    )  # fmt: skip
    pixels = [table_dim(place, axis.size) for place, axis in zip(places, axes, strict=True)]
    plains = [
        PlainAxis(d, a.window_step, a.window_weight_step)
        for d, a in zip(pixels[:PLAIN_AXES], axes, strict=False)
    ]
    spatial = [*map(_spatial_axis, axes[PLAIN_AXES:], pixels[PLAIN_AXES:])]
    steps = tables.flatten(record[1:] for record in (*plains, *spatial))
    if max(header.pixel_delta, abs(header.cols_delta), *map(abs, steps)) >= 2 * INDEX_LIMIT:
        raise Unsuitable
    records = [header, *plains, *spatial]
    variant = Variant(
        ".columns.col2im_gather_kernel", (shape,), tables.FIRST_RECORD + tables.words_of(records)
    )
    return thread_map.launch(variant, header.threads, records, limits)
