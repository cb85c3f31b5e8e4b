"""Plans `col2im_gather_kernel`, for a dense image with constant padding."""

import math
from typing import NamedTuple

from numcol.core.axes import LoopDim
from numcol.core.dtypes import Reduction
from numcol.core.indexmath import ceil_div
from numcol.core.tiles import Unsuitable
from numcol.cuda.columns import thread_map, widening
from numcol.cuda.columns.col2im_elements import MOST_WORDS, Elements, next_tap_step, widest
from numcol.cuda.columns.costs import Estimate
from numcol.cuda.columns.thread_map import Candidate, Work
from numcol.cuda.columns.widening import PLAIN_AXES
from numcol.cuda.runtime.launch import CACHE_LINE, INDEX_LIMIT, Launch, Limits, Variant
from numcol.jit import tables
from numcol.jit.tables import Divisor, Long, TableDim, divisor, table_dim
from numcol.ops.columns.plan import Axis, Plan

_MOST_TAPS = 8  # along the last axis, whose loads are in flight together
# Where narrow pixels have many taps on several axes, a thread waits less often if more of those go together.
_MANY_TAPS, _MOST_OF_MANY, _LOADS_OF_MANY = 25, 16, 36
_BATCH_BYTES = 64  # in flight, for a thread
_MOST_BATCH = 8
_SPARSE = 2  # a warp takes as long as its pixel with the most taps, which has up to so many times the mean
_MOST_LOADS = 128  # in a batch: where pixels have many taps they are few, and each needs a thread


class Shape(NamedTuple):
    """What is compiled in."""

    reduction: Reduction
    windows: tuple[tuple[int, int, int], ...]  # (kernel, stride, dilation) of each spatial axis
    batch: int  # iterations that a thread sums at once
    parts: int  # neighbouring elements in a pixel
    together: tuple[int, ...]  # by axis: taps whose loads are in flight together
    # By axis: whether threads rotate their order of taps, so that neighbours read one window together.
    rotates: tuple[bool, ...]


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


def _together(taps: list[int], most: int, across_axes: bool) -> list[int]:
    together = [1] * (len(taps) - 1) + [ceil_div(taps[-1], ceil_div(taps[-1], most))]
    return [n if across_axes and math.prod(taps[at:]) <= most else together[at] for at, n in enumerate(taps)]


def _shape(elements: Elements, axes: list[Axis]) -> Shape:
    (plan, reduction, _, parts), taps = elements, [axis.taps_on_a_pixel for axis in axes]
    wanted = 1 << round(
        math.log2(max(1, _BATCH_BYTES / (min(taps[-1], _MOST_TAPS) * max(plan.cols_bytes, 3))))
    )
    batch = max(
        1, min(wanted, max(2, _MOST_LOADS // math.prod(taps)), _MOST_BATCH, MOST_WORDS // elements.words)
    )
    many = math.prod(taps) >= _MANY_TAPS and len(axes) > 1 and plan.cols_bytes <= 4 and not reduction.weighted
    together = _together(taps, _MOST_OF_MANY if many else _MOST_TAPS, many)
    if many:
        batch = min(batch, 1 << int(math.log2(_LOADS_OF_MANY // math.prod(together))))
    windows = tuple((axis.kernel, axis.stride, axis.dilation) for axis in axes)
    near = min(CACHE_LINE, abs(axes[-1].window_step))
    rotates = tuple(n > 1 and abs(axis.tap_step) < near for axis, n in zip(axes, together, strict=True))
    return Shape(reduction, windows, batch, parts, tuple(together), rotates)


def _spatial_axis(axis: Axis, pixels: TableDim) -> SpatialAxis:
    steps = axis.window_step, axis.tap_step, next_tap_step(axis) * (axis.taps_on_a_pixel > 1)
    return SpatialAxis(pixels, axis.before, axis.windows, *steps, axis.tap_weight_step)


def _work(plan: Plan, shape: Shape, words: int) -> Work:
    """Along the last axis, a tap without a window costs as much as any other."""
    taps = [
        min(axis.taps_on_a_pixel, axis.windows * axis.kernel * _SPARSE / axis.size)
        for axis in plan.spatial[:-1]
    ]
    taps += [axis.taps_on_a_pixel for axis in plan.spatial[-1:]]
    trips = math.prod(
        math.ceil(count / together) for count, together in zip(taps, shape.together, strict=False)
    )
    set_up, iteration = 15 + 8 * len(shape.windows), 2.4 + 0.6 * words + math.prod(taps) * (2.2 + 0.6 * words)
    read = plan.entries * plan.cols_bytes
    return Work(plan.pixels, plan.pixel_bytes, 1, shape.batch, set_up, iteration, read, trips=trips, tail=2)


def _candidates(axes: list[Axis], places: list[int]) -> list[Candidate]:
    """Threads iterate along a plain axis or the first spatial one, if the weights do not vary along it."""
    return [
        Candidate(1 if axis.window_weight_step else axis.size, place, axis.stride)
        for axis, place in zip(axes[: PLAIN_AXES + 1], places, strict=False)
    ]


def estimate(plan: Plan, reduction: Reduction, fill: bytes, alignment: int, limits: Limits) -> Estimate:
    plan, _, fill, _ = elements = widest(widening.without_pointwise(plan), reduction, fill, alignment)
    axes = widening.slots(plan)
    places = thread_map.places([LoopDim(axis.size, (axis.pixel_step,)) for axis in axes], plan.pixel_bytes)
    longest = max(axis.reach + axis.size + axis.stride * (axis.stride + axis.dilation) for axis in axes)
    if not plan.is_constant or not places or max(16 * longest, 2 * plan.pixels) > INDEX_LIMIT:
        raise Unsuitable

    shape = _shape(elements, axes[PLAIN_AXES:])
    work = _work(plan, shape, elements.words)
    chosen = thread_map.choose(_candidates(axes, places), work, limits)
    delta = min(chosen.delta, chosen.run)
    along = axes[chosen.candidate] if delta < chosen.run else widening.SINGLE
    hop = chosen.steps // along.stride * (delta < chosen.run)
    header = Header(
        tables.element_words(fill).low, plan.pixels // chosen.run * delta, divisor(delta), chosen.run,
        delta * plan.pixel_bytes, hop * along.window_step, hop * (chosen.candidate == PLAIN_AXES),
        plan.cols_start, plan.weights_start,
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
    made = thread_map.launch(variant, header.threads, records, limits)
    return Estimate(thread_map.cycles(chosen, work, limits), made)


def launch(plan: Plan, reduction: Reduction, fill: bytes, alignment: int, limits: Limits) -> Launch:
    return estimate(plan, reduction, fill, alignment, limits).launch
