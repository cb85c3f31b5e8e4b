"""The general kernels on the CPU: each thread takes a range of pixels, or of lines of the columns."""

import functools
import math
from collections.abc import Sequence

import numba
import numpy as np

from numcol.core.dtypes import Reduction
from numcol.core.indexmath import ceil_div, place, source_pixel
from numcol.cpu.columns.budget import Choice
from numcol.cpu.runtime import threads
from numcol.cpu.runtime.compiler import Compiled, compile_function
from numcol.jit import memory, tables
from numcol.jit.primitives import I64, primitive, rename, typed
from numcol.ops.columns import algorithm
from numcol.ops.columns.algorithm import (
    AXES,
    ELEMENT,
    RECORD_WORDS,
    STATE_WORDS,
    locate,
    read_header,
    read_record,
)
from numcol.ops.columns.plan import Axis, Plan, plain_axis

_FIRST_RECORD = tables.FIRST_RECORD
_COST = 64  # an element takes as long here as so many bytes take on a fast path
LINE_COST = 16  # the same, for one in a line
_LONG_LINE = 16  # elements, which pay for finding the line
_PIECE = 4096  # of a line, in one task


@primitive(
    typed(numba.types.CPointer(numba.int64), numba.int64),
    lambda builder, address: builder.inttoptr(address, I64.as_pointer()),
)
def words_at(address: int) -> list[int]:
    return [0] * STATE_WORDS


def line_first(axes: Sequence[Axis]) -> list[Axis]:
    """First the axis whose windows make long *lines* in the columns; the others as in the image.

    Where its taps make them, they trade places with its windows: the formulas treat the two alike.
    """
    others = list(axes) or [plain_axis(1, 0, 0)]
    choices = [(index, each) for index, axis in enumerate(others) for each in (axis, axis.transposed())]
    index, line = min(choices, key=lambda pair: (-min(pair[1].windows, _LONG_LINE), abs(pair[1].window_step)))
    del others[index]
    return [line, *sorted(others, key=lambda axis: abs(axis.pixel_step))]


@functools.cache
def _im2col(itemsize: int) -> Compiled:
    load, store, from_table = memory.units(itemsize)

    def kernel(
        table: int, image: int, cols: int, weights: int, scratch: int, thread: int, threads: int
    ) -> None:
        header, line = read_header(table, _FIRST_RECORD), read_record(table, AXES).axis
        pad, pieces = from_table(table, ELEMENT), ceil_div(line.windows, _PIECE)
        for task in range(header.elements * thread // threads, header.elements * (thread + 1) // threads):
            first, tap, rest = (
                task % pieces * _PIECE,
                task // pieces % line.kernel,
                task // pieces // line.kernel,
            )
            pixels, entries, inside = image, cols + header.cols_start + tap * line.tap_step, True
            for index in range(1, header.axes):
                axis = read_record(table, AXES + index * RECORD_WORDS).axis
                rest, pixel, offset = locate(axis, header.border, rest)
                pixels, entries, inside = (
                    pixels + pixel * axis.pixel_step,
                    entries + offset,
                    inside and pixel >= 0,
                )
            for window in range(first, min(first + _PIECE, line.windows)):
                position = place(window, tap, line.stride, line.dilation) - line.before
                pixel = source_pixel(position, line.size, header.border) if inside else -1
                value = load(pixels + pixel * line.pixel_step) if pixel >= 0 else pad
                store(entries + window * line.window_step, value)

    return compile_function(rename(kernel, itemsize))


@functools.cache
def _col2im(reduction: Reduction) -> Compiled:
    gather = algorithm.gather_pixel(reduction)

    def kernel(
        table: int, cols: int, image: int, weights: int, scratch: int, thread: int, threads: int
    ) -> None:
        pixels = read_header(table, _FIRST_RECORD).elements
        for pixel in range(pixels * thread // threads, pixels * (thread + 1) // threads):
            gather(table, cols, image, weights, pixel, words_at(scratch))

    return compile_function(rename(kernel, reduction))


def im2col(plan: Plan, pad: bytes, alignment: int) -> Choice:
    axes = line_first(plan.axes)
    tasks = plan.entries // axes[0].windows * ceil_div(axes[0].windows, _PIECE)
    table = np.array(algorithm.table(plan, tasks, pad, axes), np.int64)
    work = plan.entries * LINE_COST + tasks * _COST
    return Choice(threads.launcher(_im2col(plan.pixel_bytes), table, 0, tasks, work), math.inf)


def col2im(plan: Plan, reduction: Reduction, fill: bytes, alignment: int) -> Choice:
    table = np.array(algorithm.table(plan, plan.pixels, fill), np.int64)
    work = (plan.entries + plan.pixels) * _COST
    return Choice(threads.launcher(_col2im(reduction), table, 8 * STATE_WORDS, plan.pixels, work), math.inf)
