"""Cuts a window into *boxes*, and calls a microkernel on each.

Along an axis, a window's taps form a few *segments* that step evenly through the image: one if it lies
inside, and more where padding repeats or mirrors. A box has one segment of each axis. This code is compiled
once, for any rank and dtype; the microkernels are compiled apart, and called by address.
"""

import array
import functools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numba
import numpy as np
from numba.extending import register_jitable

from numcol.core.indexmath import EDGE, WRAP, border_period, ceil_div, cycle, source_pixel, steps_within
from numcol.cpu.columns.strided.microkernels import Args
from numcol.cpu.primitives.loops import first_match, loops_in, repeat
from numcol.cpu.primitives.words import Word
from numcol.cpu.runtime import threads
from numcol.cpu.runtime.compiler import Compiled, call_address, compile_function, on_words
from numcol.internals.numba import data_model
from numcol.jit import tables
from numcol.jit.primitives import I64, Value, compiled_only, inlined, rename, typed
from numcol.ops.places.plan import WORD, Axis
from numcol.ops.program import Addresses, Program

_MOST_AXES = 12  # six spatial ones, the plain ones, a complex number's parts, and the windows
_INNER_LOOPS = 3  # a microkernel runs these itself
WINDOW_BYTES = 256  # finding a window takes as long as a copy of so many bytes
_BYTES_AHEAD, _MOST_AHEAD = 4096, 8  # between a prefetch and its use


def variables(*names: str) -> tuple[Callable[[int, int], Any], int]:
    """The primitive (address, index) that finds one of some records of named words, and a record's bytes."""
    record, size = numba.from_dtype(np.dtype([(name, np.int64) for name in names])), WORD * len(names)

    def emit(builder: Any, address: Value, index: Value) -> Value:
        own = builder.add(address, builder.mul(index, I64(size)))
        return builder.inttoptr(own, data_model(record).get_value_type())

    return compiled_only(typed(record, numba.int64, numba.int64), emit), size


_loop, _LOOP_BYTES = variables("count", "pixel_step", "tap_step", "weight_step")
_box, _ = variables("loops", "turns")  # its loops follow it. `turns` counts those that are not inner ones
# A window along one axis: its first tap's position, its taps, and the pixels that count. Then the segment
# that it is at: its first tap and pixel, its taps, their distance in pixels, and the tap after it.
cursor, _CURSOR_BYTES = variables(
    "position", "taps", "low", "high", "tap", "pixel", "count", "slope", "following",
    "size", "dilation", "border", "pixel_step", "tap_step", "weight_step",
)  # fmt: skip
origin, ORIGIN_BYTES = variables("pixels", "cols", "weights")  # the addresses at which a box starts
BOX_BYTES = (1 + _MOST_AXES) * _LOOP_BYTES + ORIGIN_BYTES
CURSORS_BYTES = _MOST_AXES * _CURSOR_BYTES


@inlined()
def aim(own: Any, axis: Axis, position: int, taps: int, low: int, high: int) -> None:
    own.position, own.taps, own.low, own.high = position, taps, low, high
    own.size, own.dilation, own.border = axis.size, axis.dilation, axis.border
    own.pixel_step, own.tap_step, own.weight_step = axis.pixel_step, axis.tap_step, axis.weight_step


@register_jitable
def clear(box: int) -> None:
    _box(box, 0).loops, _box(box, 0).turns = 0, 1
    for index in range(1, 1 + _INNER_LOOPS):
        loop = _loop(box, index)
        loop.count, loop.pixel_step, loop.tap_step, loop.weight_step = 1, 0, 0, 0


@register_jitable
def wrap_in_loop(box: int, count: int, pixel_step: int, tap_step: int, weight_step: int) -> None:
    """Adds an outer loop, or lengthens the last if it continues that."""
    if count == 1:
        return
    header = _box(box, 0)
    last = _loop(box, header.loops)
    if (
        header.loops > 0
        and pixel_step == last.pixel_step * last.count
        and tap_step == last.tap_step * last.count
        and weight_step == last.weight_step * last.count
    ):
        last.count *= count
    else:
        header.loops += 1
        loop = _loop(box, header.loops)
        loop.count = count
        loop.pixel_step = pixel_step
        loop.tap_step = tap_step
        loop.weight_step = weight_step
    if header.loops > _INNER_LOOPS:
        header.turns *= count


@register_jitable
def apply_to_all(microkernel: int, box: int, origins: int, count: int, ahead: int, table: int) -> None:
    """Runs a box from each of some `origin`s. It prefetches for the one that is `ahead` further on."""
    header = _box(box, 0)
    for turn in range(header.turns if count > 0 else 0):
        pixel, entry, weight, rest = 0, 0, 0, turn
        for index in range(1 + _INNER_LOOPS, 1 + header.loops):
            loop = _loop(box, index)
            rest, own = rest // loop.count, rest % loop.count
            pixel, entry = pixel + own * loop.pixel_step, entry + own * loop.tap_step
            weight += own * loop.weight_step
        call_address(microkernel, box + _LOOP_BYTES, origins, count, ahead, table, pixel, entry, weight)


@register_jitable
def apply(microkernel: int, box: int, pixels: int, cols: int, weights: int, table: int) -> None:
    own = origin(box + BOX_BYTES, -1)
    own.pixels, own.cols, own.weights = pixels, cols, weights
    apply_to_all(microkernel, box, box + BOX_BYTES - ORIGIN_BYTES, 1, 0, table)


@register_jitable
def _segment(position: int, size: int, border: int) -> tuple[int, int, int]:
    """The pixel at a position, whether the next ones rise or fall, and for how long; or 0 for ever."""
    if 0 <= position < size:
        return position, 1, size - position
    pixel = source_pixel(position, size, border)
    if border <= EDGE:
        return pixel, 0, max(-position, 0)
    period = border_period(size, border)
    phase = cycle(position, period)
    return (pixel, 1, size - pixel) if border == WRAP or phase < size else (pixel, -1, period - phase)


@register_jitable
def _seek(own: Any, tap: int) -> bool:
    """Moves a cursor to its first segment from a tap on, if there is one."""
    dilation = own.dilation
    while tap < own.taps:
        pixel, slope, length = _segment(own.position + tap * dilation, own.size, own.border)
        count = own.taps - tap
        if length > 0:
            count = min(count, length if dilation == 1 else ceil_div(length, dilation))
        start, low, high = (pixel, own.low, own.high) if slope >= 0 else (-pixel, 1 - own.high, 1 - own.low)
        if slope == 0:
            first, stop = 0, count * (low <= pixel < high)
        elif dilation == 1:  # which spares two divisions
            first, stop = steps_within(start, 1, low, high, count)
        else:
            first, stop = steps_within(start, dilation, low, high, count)
        if first < stop:
            own.tap, own.count, own.following = tap + first, stop - first, tap + count
            own.slope, own.pixel = slope * dilation, pixel + first * slope * dilation
            return True
        tap += count
    return False


def _walk(
    microkernel: int, cursors: int, axes: int, pixels: int, cols: int, weights: int, table: int
) -> None:
    """Counts through a window's boxes as an odometer does. Room for a box follows the cursors."""
    box, moved = cursors + CURSORS_BYTES, axes
    while True:
        for index in range(moved):
            if not _seek(cursor(cursors, index), 0):
                return
        clear(box)
        pixel, entry, weight = pixels, cols, weights
        for index in range(axes):
            own = cursor(cursors, index)
            pixel, entry = pixel + own.pixel * own.pixel_step, entry + own.tap * own.tap_step
            weight += own.tap * own.weight_step
            wrap_in_loop(box, own.count, own.slope * own.pixel_step, own.tap_step, own.weight_step)
        apply(microkernel, box, pixel, entry, weight, table)
        moved = 0
        while not _seek(cursor(cursors, moved), cursor(cursors, moved).following):
            moved += 1
            if moved == axes:
                return


@functools.cache
def walker() -> Compiled:
    return compile_function(_walk)


class Form(NamedTuple):
    """Code for the boxes whose first loops have these steps: (loop, operand, bytes) each."""

    steps: Sequence[tuple[int, int, int]]
    emit: Callable[[Any, Args], None]


def microkernel(forms: Sequence[Form], source: int, *constants: object) -> Compiled:
    """The first form that suits a box runs it. It gets all the inner loops, and a run of one element.

    `source` is the operand to prefetch: 0 for the pixels, or 1 for the columns.
    """

    def emit(
        builder: Any, loops: Value, origins: Value, count: Value, ahead: Value, table: Value, *offsets: Value
    ) -> None:
        nest = loops_in(tables.words_at(builder, loops, _INNER_LOOPS * _LOOP_BYTES // WORD), len(offsets))
        last = Word(builder, origins) + (Word(builder, count) - 1) * ORIGIN_BYTES
        with first_match(builder) as case:
            for steps, form in forms:
                with (
                    case(*((nest[loop][1 + operand], "==", step) for loop, operand, step in steps)),
                    repeat(builder, count, [origins], [I64(ORIGIN_BYTES)]) as (address,),
                ):
                    own = Word(builder, address)
                    later = (own + Word(builder, ahead) * ORIGIN_BYTES).at_most(last)
                    addresses = [builder.add(own[at].value, offset) for at, offset in enumerate(offsets)]
                    distances = [I64(0), (later[source] - own[source]).value]
                    form(builder, Args(I64(1), nest, addresses, distances, table, None))

    body = on_words(emit)

    def kernel(
        loops: int, origins: int, count: int, ahead: int, table: int, pixels: int, cols: int, weights: int
    ) -> None:
        body(loops, origins, count, ahead, table, pixels, cols, weights)

    return compile_function(rename(kernel, *constants), light=True)


def along_run(args: Args) -> Args:
    """With the first loop as the run."""
    return args._replace(run=args.loops[0][0], loops=args.loops[1:])


def operands(args: Args, *chosen: int) -> Args:
    """From the pixels, the columns and the weights to a target, a source and an extra operand."""
    loops = [[count, *(steps[at] for at in chosen)] for count, *steps in args.loops]
    return args._replace(loops=loops, addresses=[args.addresses[at] for at in chosen])


def windows_ahead(window_bytes: int) -> int:
    return min(ceil_div(_BYTES_AHEAD, window_bytes), _MOST_AHEAD)


def program(kernel: Compiled, records: Sequence[Any], scratch_bytes: int, tasks: int, work: int) -> Program:
    """For a kernel whose second argument is the address of the call's addresses."""
    launch = threads.launcher(
        kernel, np.fromiter(tables.flatten(records), np.int64), scratch_bytes, tasks, work
    )

    def run(addresses: Addresses, stream: int) -> None:
        held = array.array("q", addresses)
        launch(held.buffer_info()[0], 0, 0, stream)

    return Program(run)
