"""Plans `col2im_boxes_kernel`, for any layout and pad mode.

A block owns a box of pixels, which moves along one axis, so that a thread's index math serves many.
"""

import itertools
import math
from typing import NamedTuple

from numcol.core.dtypes import Reduction
from numcol.core.indexmath import ceil_div
from numcol.core.tiles import Unsuitable
from numcol.cuda.columns import col2im_boxes_shape as shapes
from numcol.cuda.columns.col2im_elements import MOST_WORDS, Elements, next_tap_step, widest
from numcol.cuda.columns.widening import PLAIN_AXES, SINGLE
from numcol.cuda.runtime.launch import INDEX_LIMIT, Launch, Limits, Variant
from numcol.jit import tables
from numcol.jit.tables import Divisor, Long, TableDim, divisor
from numcol.ops.columns.plan import Axis, Plan

MOST_THREADS = 256
# What a thread sums at once: more would spill its registers, and fewer leave too few loads in flight.
_MOST_PIXELS = 8
_BYTES_PER_THREAD = 512  # of the columns, to pay for its index math
_LEAST_WAVES = 10  # blocks for each multiprocessor, for an even finish
_MOST_MEMBERS = 16  # pixels in a cell


class Shape(NamedTuple):
    """What is compiled in."""

    reduction: Reduction
    windows: tuple[tuple[int, int, int], ...]  # (kernel, stride, dilation) of each spatial axis
    rotates: tuple[bool, ...]  # by axis, as in `col2im_gather.Shape`
    borders: tuple[int, ...]
    pixels: int  # that a thread sums at once
    parts: int  # neighbouring elements in each
    celled: bool  # see `_in_cells`


class BoxDim(NamedTuple):
    """An axis' quotient or phase, in the grid of blocks and among a block's threads."""

    tiles: TableDim
    tile_step: int
    extent: Divisor  # of the box
    reading_place: Divisor  # in the thread's index
    writing_place: Divisor


class BoxAxis(NamedTuple):
    """An axis. Its pixel is `quotient * stride + phase`."""

    quotient: BoxDim
    phase: BoxDim
    stride: int
    size: int
    spacing: int  # between a thread's pixels, if they lie along this axis; else 0
    before: int
    windows: int
    pixel_step: Long
    tap_step: Long
    window_step: Long
    next_step: Long
    tap_weight_step: Long
    window_weight_step: Long


class Member(NamedTuple):
    """One of the pixels of a cell."""

    offset: Long
    has_taps: int
    absent: int  # bit i: the last cell along spatial axis i lacks it


class Header(NamedTuple):
    fill: Long
    box: int  # threads with work
    rounds: int  # how often the box moves on
    members: int
    transposed: int  # whether threads read in one order and write in another
    slot_step: int  # in shared memory, between a thread's pixels
    spacing: int
    hop: int  # windows between a thread's pixels, if they lie along the first spatial axis; else 0
    pixel_step: Long  # between a thread's pixels
    cols_step: Long
    cols_start: Long
    weights_start: Long


def _in_cells(plan: Plan, reduction: Reduction) -> tuple[Plan, list[Member]]:
    """Where stride and dilation share a factor, taps reach one pixel in every *cell* of that many.

    So that no thread idles, the plan then counts cells, and a thread fills the other members of its own.
    """
    sides = [math.gcd(axis.stride, axis.dilation) for axis in plan.spatial]
    if not 1 < math.prod(sides) <= _MOST_MEMBERS or not plan.is_constant or reduction.accumulate:
        return plan, []
    members = []
    for corner in itertools.product(*map(range, sides)):
        along = list(zip(plan.spatial, sides, corner, strict=True))
        offset = sum(at * axis.pixel_step for axis, _, at in along)
        has_taps = all((at + axis.before) % side == 0 for axis, side, at in along)
        absent = sum((at > (axis.size - 1) % side) << bit for bit, (axis, side, at) in enumerate(along))
        members.append(Member(offset, has_taps, absent))
    return plan._replace(spatial=tuple(map(Axis.thinned, plan.spatial, sides))), members


def _shape(plan: Plan, elements: Elements, celled: bool) -> Shape:
    single_tap = all(axis.kernel <= axis.stride for axis in plan.spatial)
    pixels = max(2, min(_MOST_PIXELS << single_tap, MOST_WORDS // elements.words, 64 // plan.pixel_bytes))
    windows = tuple((axis.kernel, axis.stride, axis.dilation) for axis in plan.spatial)
    rotates = tuple(shapes.rotates(axis, plan.spatial[-1]) for axis in plan.spatial)
    return Shape(elements.reduction, windows, rotates, plan.borders, pixels, elements.parts, celled)


def _places(order: list[int], ranges: list[int]) -> list[Divisor]:
    """Each dimension's place value in a flat index that counts them in `order`, innermost first."""
    places, value = [1] * len(ranges), 1
    for dim in order:
        places[dim], value = value, value * ranges[dim]
    return [*map(divisor, places)]


def _box_axis(axis: Axis, dims: list[BoxDim], spacing: int) -> BoxAxis:
    return BoxAxis(
        dims[0], dims[1], axis.stride, axis.size, spacing, axis.before, axis.windows, axis.pixel_step,
        axis.tap_step, axis.window_step, next_tap_step(axis), axis.tap_weight_step, axis.window_weight_step,
    )  # fmt: skip


def launch(plan: Plan, reduction: Reduction, fill: bytes, alignment: int, limits: Limits) -> Launch:
    elements = widest(plan, reduction, fill, alignment, MOST_WORDS // 2)
    plan, members = _in_cells(elements.plan, reduction)
    shape = _shape(plan, elements, bool(members))
    axes = [*[SINGLE] * (PLAIN_AXES - len(plan.plain)), *plan.axes]
    overshoot = 2 * MOST_THREADS * shape.pixels  # strides by which the last box may pass the end
    longest = max(
        axis.reach + axis.size + axis.stride * (axis.stride + axis.dilation + overshoot) for axis in axes
    )
    if len(plan.plain) > PLAIN_AXES or longest > INDEX_LIMIT // 2:
        raise Unsuitable

    moving = shapes.moving_axis(axes, shape.pixels, plan.cols_bytes)
    along, moved = axes[moving], 2 * moving
    counts = shapes.dim_extents(axes)
    counts[moved] = ceil_div(counts[moved], shape.pixels)
    extents, reading, writing = shapes.choose(axes, counts, limits.threads // 2)
    grid = [*map(ceil_div, counts, extents)]
    wanted = _BYTES_PER_THREAD * plan.pixels // (shape.pixels * plan.cols_bytes * plan.entries)
    spare = math.prod(grid) // (limits.multiprocessors * _LEAST_WAVES)
    boxes = grid[moved]
    grid[moved] = ceil_div(boxes, max(1, min(wanted, spare)))
    rounds = ceil_div(boxes, grid[moved])
    if math.prod(grid) > INDEX_LIMIT:
        raise Unsuitable

    tile_steps = list(extents)
    tile_steps[moved] *= shape.pixels * rounds
    fields = map(TableDim, _places(writing, grid), map(divisor, grid)), tile_steps, map(divisor, extents)
    dims = [*map(BoxDim, *fields, _places(reading, extents), _places(writing, extents))]
    spacing = extents[moved] * along.stride
    box_axes = [
        _box_axis(axis, dims[2 * i : 2 * i + 2], spacing * (i == moving)) for i, axis in enumerate(axes)
    ]

    threads = ceil_div(math.prod(extents), limits.warp) * limits.warp
    header = Header(
        fill=tables.element_words(elements.fill).low,
        box=math.prod(extents),
        rounds=rounds,
        members=len(members),
        transposed=reading != writing,
        slot_step=(threads + threads // 32) * plan.pixel_bytes,
        spacing=spacing,
        hop=extents[moved] * (moving == PLAIN_AXES),
        pixel_step=spacing * along.pixel_step,
        cols_step=extents[moved] * along.window_step,
        cols_start=plan.cols_start,
        weights_start=plan.weights_start,
    )
    records = [header, *box_axes, *members]
    variant = Variant(
        ".columns.col2im_boxes_kernel", (shape,), tables.FIRST_RECORD + tables.words_of(records)
    )
    return Launch(
        variant, math.prod(grid), threads, header.slot_step * shape.pixels * header.transposed, records
    )
