"""col2im as a gather. A thread iterates over pixels that see the same taps, and sums each in a register.

Bezout's identity gives the taps, once for all those pixels. The loads of a batch of pixels, for the taps
along the last axis, are in flight together. The window and the dtypes are compiled in; the image is not.
"""

import functools
from collections.abc import Callable
from typing import Any

from numcol.core import indexmath
from numcol.core.indexmath import Lattice, ceil_div, taps_at
from numcol.cuda.columns.col2im_gather import Header, PlainAxis, Shape, SpatialAxis
from numcol.cuda.columns.thread_map import THREADS
from numcol.cuda.columns.widening import PLAIN_AXES
from numcol.cuda.primitives import dependent_launch
from numcol.cuda.primitives.int32 import Int32, i32, stepped
from numcol.cuda.primitives.loops import flags_type, mask_within, registers, rolled, unrolled
from numcol.cuda.runtime.toolchain import cuda, jit
from numcol.jit.primitives import inlined
from numcol.jit.sums import Totals, sums
from numcol.jit.tables import (
    FIRST_RECORD,
    SOURCE,
    TARGET,
    WEIGHTS,
    Table,
    coordinate,
    divide,
    reader,
    word,
    words_in,
)

_PLAINS = FIRST_RECORD + words_in(Header)
_read_header, _read_plain = reader(Header, Int32, FIRST_RECORD), reader(PlainAxis, Int32, _PLAINS)
_read_axis = reader(SpatialAxis, Int32, _PLAINS + PLAIN_AXES * words_in(PlainAxis))


@inlined()
def _found(table: Table, pixel: int, ahead: int, cols: int, weight: int, counts: Any, firsts: Any) -> Any:
    return cols, weight


def _finder(inner: Callable[..., Any], axis: int, shape: Shape) -> Callable[..., Any]:
    """Adds one spatial axis to the function that finds a pixel's first tap."""
    kernel, *window = shape.windows[axis]
    stride, dilation, gcd, inverse, period, retreat = indexmath.lattice(*window)
    most, together = ceil_div(kernel, period), shape.together[axis]
    rotates, rotation = shape.rotates[axis], len(shape.windows) + axis

    @inlined(shape, axis)
    def find(table: Table, pixel: int, ahead: int, cols: int, weight: int, counts: Any, firsts: Any) -> Any:
        """Writes the number of taps, the one to start from, and the first window. The last iteration is
        `ahead` windows on."""
        dim = _read_axis(table, axis)
        position = coordinate(pixel, dim.pixels)
        steps = Lattice(i32(stride), i32(dilation), i32(gcd), i32(inverse), i32(period), i32(retreat))
        tap, firsts[axis], counts[axis] = taps_at(
            position + dim.before, steps, i32(kernel), -ahead, dim.windows
        )
        if rotates:  # starting from the window's own number sends neighbours to the same cache line
            counts[rotation] = firsts[axis] % (i32(most) if most == together else max(counts[axis], 1))
        cols = stepped(stepped(cols, tap, dim.tap_step), firsts[axis], dim.window_step)
        return inner(table, pixel, i32(0), cols, stepped(weight, tap, dim.weight_step), counts, firsts)

    return find


def _adder(inner: Callable[..., Totals], axis: int, shape: Shape) -> Callable[..., Totals]:
    """Adds the loop over one spatial axis' taps round `inner`."""
    *_, period, retreat = indexmath.lattice(*shape.windows[axis][1:])
    most, together = ceil_div(shape.windows[axis][0], period), shape.together[axis]
    rotates, rotation = shape.rotates[axis], len(shape.windows) + axis
    rounds = unrolled if most == together else rolled

    @inlined(shape, axis)
    def add_taps(
        table: Table, totals: Totals, cols: int, weight: int, first: int, stop: int, counts: Any
    ) -> Totals:
        """An iteration has a tap if its window, counted from `first`, is below `stop`. Along a plain axis,
        those two count iterations instead."""
        dim, count = _read_axis(table, axis), counts[axis]
        turn, turns = i32(0), i32(most) if most == together else count
        for _ in rounds(1 if most == together else ceil_div(count, i32(together))):
            for _ in unrolled(together):
                index = counts[rotation] - turn if rotates else turn
                index += turns if index < 0 else i32(0)
                there = (turn < turns) & (index < count)
                own = stepped(weight, index * period if there else i32(0), dim.weight_step)
                spatial = axis == 0 and _read_header(table).window_delta != 0
                window, end = first - (index * retreat if spatial else i32(0)), stop if there else i32(0)
                totals = inner(table, totals, stepped(cols, index, dim.next_step), own, window, end, counts)
                turn += 1  # LLVM loses the hint of a loop that ends in a call
        return totals

    return add_taps


@functools.cache
def build(shape: Shape) -> Any:
    rank, batch, unit = len(shape.windows), shape.batch, shape.parts * shape.reduction.result.itemsize
    within = mask_within(batch, as_flags=True)
    start, add, finish, store, *_ = sums(shape.reduction, batch, shape.parts, flags_type(batch), Int32)
    new_numbers = registers(Int32, 2 * rank)

    @inlined(shape)
    def add_tap(
        table: Table, totals: Totals, cols: int, weight: int, first: int, stop: int, counts: Any
    ) -> Totals:
        header = _read_header(table)
        wanted = within(first, max(header.window_delta, 1), stop)
        return add(totals, cols, header.cols_delta, wanted, weight)

    find: Any = _found
    add_taps: Callable[..., Totals] = add_tap
    for axis in reversed(range(rank)):
        find, add_taps = _finder(find, axis, shape), _adder(add_taps, axis, shape)

    def kernel(table: Table) -> None:
        header = _read_header(table)
        thread = i32(cuda.blockIdx.x) * i32(cuda.blockDim.x) + i32(cuda.threadIdx.x)
        if thread >= header.threads:
            return
        run, own = divide(thread, header.delta)
        pixel, left = run * header.run + own, divide(header.run - 1 - own, header.delta)[0] + 1
        cols, weight = word(table, SOURCE) + header.cols_start, word(table, WEIGHTS) + header.weights_start
        for axis in unrolled(PLAIN_AXES):
            plain = _read_plain(table, axis)
            if axis == 0 or plain.pixels.extent.value > 1:
                value = coordinate(pixel, plain.pixels)
                cols = stepped(cols, value, plain.cols_step)
                weight = stepped(weight, value, plain.weight_step)
        counts, firsts, covered = new_numbers(), new_numbers(), True
        cols, weight = find(table, pixel, (left - 1) * header.window_delta, cols, weight, counts, firsts)
        for axis in unrolled(rank):
            covered &= counts[axis] > 0
        image = stepped(word(table, TARGET), pixel, i32(unit))
        if not dependent_launch.await_earlier_kernels():
            return
        first, stop = (firsts[0], _read_axis(table).windows) if header.window_delta != 0 else (i32(0), left)
        while left > 0:
            mask, totals = within(i32(0), i32(1), left), start()
            if covered:
                totals = add_taps(table, totals, cols, weight, first, stop, counts)
            store(
                finish(totals, image, header.pixel_delta, mask, header.fill), image, header.pixel_delta, mask
            )
            image = stepped(image, header.pixel_delta, i32(batch))
            cols = stepped(cols, header.cols_delta, i32(batch))
            first, left = first + max(header.window_delta, 1) * batch, left - batch

    return jit(kernel, THREADS, blocks=4)
