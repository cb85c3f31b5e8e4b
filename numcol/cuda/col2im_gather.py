"""Plans `kernels.col2im_gather`.

A pixel's coordinate on a spatial axis is two digits: its *phase*, the remainder by the stride, and the
quotient. A block owns a box of these digits, and its threads can count through the box in either array's order.
"""

import math
from collections.abc import Sequence
from typing import NamedTuple

from numcol import indexmath, tables
from numcol.cuda import im2col_tiles
from numcol.cuda.launch import INDEX_LIMIT, Launch, Limits, Variant
from numcol.dtypes import Reduction
from numcol.indexmath import Divisor, ceil_div, divisor
from numcol.plan import Axis, Plan, coalesce, is_aligned, plain_axis, widen
from numcol.tiling import Extents, Unsuitable, contiguous_bytes, shrink

MOST_THREADS = 512
PLAIN_AXES = 3
_ELEMENTS_PER_THREAD, _MOST_PIXELS = 16, 8
_WAVES = 4
_LEAST_PIECE = 16  # elements; if the image's order reads the columns in shorter pieces, a block transposes


class Digit(NamedTuple):
    tile_place: Divisor
    tiles: Divisor
    tile_step: int
    count: Divisor  # in the box
    reading_place: Divisor  # in the thread's index
    writing_place: Divisor


class Course(NamedTuple):
    """An axis. Its pixel is `quotient * stride + phase`."""

    quotient: Digit
    phase: Digit
    stride: int
    size: int
    spacing: int  # between a thread's pixels, if they lie along this axis; else 0
    before: int
    windows: int
    rotates: int  # whether neighbouring threads should visit the same window at the same time
    pixel_step: tables.Long
    tap_step: tables.Long
    window_step: tables.Long
    tap_weight_step: tables.Long
    window_weight_step: tables.Long


class Header(NamedTuple):
    fill: tables.Long
    tiles: int
    box: int  # threads with work
    transposed: int
    slot_step: int  # in shared memory, between a thread's pixels
    spacing: int
    hop: int  # windows between a thread's pixels, if they lie along the first spatial axis; else 0
    cols_start: tables.Long
    weights_start: tables.Long
    part_weight_step: tables.Long
    pixel_step: tables.Long  # between a thread's pixels
    cols_step: tables.Long


def _packed(plan: Plan, alignment: int) -> tuple[Plan, int]:
    """Joins as many neighbouring channels as one access can move."""
    for parts in (8, 4, 2):
        if (
            plan.plain
            and plan.plain[-1].size % parts == 0
            and parts * max(plan.pixel_bytes, plan.cols_bytes) <= 16
        ):
            wide = widen(plan, parts)
            if wide and wide.spatial == plan.spatial and is_aligned(wide, alignment):
                return wide, parts
    return plan, 1


def _unrolled_axis(axes: Sequence[Axis], pixels: int) -> int:
    """The axis along which a thread's pixels lie: the first spatial one, or a plain one that shares its weights."""

    def usefulness(index: int) -> float:
        axis = axes[index]
        count = ceil_div(axis.size, axis.stride)
        outermost = abs(axis.pixel_step) / max(abs(other.pixel_step) or 1 for other in axes)
        return count / (ceil_div(count, pixels) * pixels) + 0.1 * outermost

    return max(
        (index for index in range(PLAIN_AXES + 1) if not axes[index].window_weight_step), key=usefulness
    )


def _fill_box(counts: Extents, order: Sequence[int], threads: int) -> list[int]:
    """A box of at most `threads` that takes whole digits in order, then an even share of the next."""
    extents = [1] * len(counts)
    for index in order:
        extents[index] = ceil_div(counts[index], ceil_div(counts[index], threads))
        threads = threads // counts[index]
        if not threads:
            break
    return extents


def launch(plan: Plan, reduction: Reduction, fill: bytes, alignment: int, limits: Limits) -> Launch:
    plan, parts = _packed(plan, alignment)
    pixels = min(
        _MOST_PIXELS,
        _ELEMENTS_PER_THREAD // parts,
        128 // (parts * reduction.accumulator.itemsize) // (1 + reduction.counted),
    )
    pixels = max(2, min(pixels, 64 // plan.pixel_bytes))
    axes = [*[plain_axis(1, 0, 0)] * (PLAIN_AXES - len(plan.plain)), *plan.plain, *plan.spatial]
    longest = max(
        axis.reach + axis.size * pixels + axis.stride * axis.stride + axis.dilation * axis.stride
        for axis in axes
    )
    if len(plan.plain) > PLAIN_AXES or longest > INDEX_LIMIT:
        raise Unsuitable

    # Digits 2i and 2i + 1 are the quotient and the phase of axis i.
    unrolled = _unrolled_axis(axes, pixels)
    counts = [
        count for axis in axes for count in (ceil_div(axis.size, axis.stride), min(axis.stride, axis.size))
    ]
    counts[2 * unrolled] = ceil_div(counts[2 * unrolled], pixels)
    in_image = [abs(step) for axis in axes for step in (axis.pixel_step * axis.stride, axis.pixel_step)]
    in_cols = []
    for axis in axes:
        taps = abs(axis.tap_step) if axis.kernel > 1 else math.inf
        overlapping = axis.stride < indexmath.span(axis.kernel, axis.dilation)
        in_cols += [min(abs(axis.window_step), taps * axis.stride if overlapping else math.inf), taps]
    used = [index for index, count in enumerate(counts) if count > 1]
    writing, reading = (sorted(used, key=steps.__getitem__) for steps in (in_image, in_cols))

    before_innermost = (
        math.prod(counts[index] for index in writing[: writing.index(reading[0])]) if used else 1
    )
    transposed = before_innermost * _LEAST_PIECE > limits.warp * (32 // limits.warp)
    if transposed:

        def cost(extents: Extents) -> float:
            read = contiguous_bytes(
                plan.cols_bytes, [(int(min(in_cols[i], 2**62)), extents[i]) for i in reading]
            )
            written = contiguous_bytes(plan.pixel_bytes, [(in_image[i], extents[i]) for i in writing])
            outermost = sum(in_image[i] * extents[i] for i in used) / (
                in_image[writing[-1]] * counts[writing[-1]]
            )
            return plan.entries / read + plan.pixels / written + 1e-6 * plan.pixels * outermost

        extents = shrink(counts, lambda extents: math.prod(extents) <= limits.threads, cost)
    else:
        reading, extents = writing, _fill_box(counts, writing, limits.threads // 2)

    def places(order: Sequence[int], sizes: Extents) -> list[Divisor]:
        return [
            divisor(math.prod(sizes[i] for i in order[: order.index(index)]) if index in order else 1)
            for index in range(len(sizes))
        ]

    grid = [ceil_div(count, extent) for count, extent in zip(counts, extents, strict=True)]
    if math.prod(grid) > INDEX_LIMIT:
        raise Unsuitable
    tile_steps = [extent * (pixels if index == 2 * unrolled else 1) for index, extent in enumerate(extents)]
    digits = [
        *map(
            Digit,
            places(writing, grid),
            map(divisor, grid),
            tile_steps,
            map(divisor, extents),
            places(reading, extents),
            places(writing, extents),
        )
    ]
    along, hop = axes[unrolled], extents[2 * unrolled]
    courses = []
    for index, axis in enumerate(axes):
        rotates = (
            axis.kernel > 1 and abs(axis.tap_step) < min(abs(axis.window_step), 64) and index == len(axes) - 1
        )
        courses.append(Course(
            digits[2 * index], digits[2 * index + 1], axis.stride, axis.size, hop * axis.stride * (index == unrolled),
            axis.before, axis.windows, rotates,
            axis.pixel_step, axis.tap_step, axis.window_step, axis.tap_weight_step, axis.window_weight_step,
        ))  # fmt: skip

    box = math.prod(extents)
    threads = ceil_div(box, limits.warp) * limits.warp
    slot_step = (threads + threads // 32) * plan.pixel_bytes
    header = Header(
        tables.element_words(fill).low, math.prod(grid), box, transposed, slot_step, hop * along.stride,
        hop * (unrolled == PLAIN_AXES), plan.cols_start, plan.weights_start, plan.part_weight_step,
        hop * along.stride * along.pixel_step, hop * along.window_step,
    )  # fmt: skip
    windows = tuple((axis.kernel, axis.stride, axis.dilation) for axis in plan.spatial)
    words = tables.FIRST_RECORD + tables.words_in(Header) + len(axes) * tables.words_in(Course)
    variant = Variant("col2im_gather", (reduction, windows, plan.border, pixels, parts), words)
    return Launch(
        variant, math.prod(grid), threads, slot_step * pixels * transposed, [header, courses], _WAVES
    )


def launch_as_copy(plan: Plan, reduction: Reduction, fill: bytes, alignment: int, limits: Limits) -> Launch:
    """Where the windows tile the image exactly and no dtype changes, every reduction is a transposition."""
    exact = all(
        axis.kernel == axis.stride and axis.dilation == 1 and not axis.before and axis.reach == axis.size
        for axis in plan.spatial
    )
    if not exact or not reduction.only_copies or plan.cols_start:
        raise Unsuitable
    digits = [plain_axis(axis.windows, axis.window_step, axis.pixel_step * axis.stride) for axis in plan.axes]
    digits += [plain_axis(axis.kernel, axis.tap_step, axis.pixel_step) for axis in plan.spatial]
    copy = Plan(coalesce(digits), (), indexmath.CONSTANT, plan.pixel_bytes, plan.pixel_bytes)
    return im2col_tiles.launch(copy, fill, alignment, limits)
