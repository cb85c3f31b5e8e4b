"""im2col with no planning, for when the other paths would take longer to plan than to run.

A task owns a piece of a *line*: the entries of one tap in neighbouring windows. It finds the line's place
along the other axes once, and then copies element by element.
"""

import functools
import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from numcol.core.indexmath import ceil_div, place, source_pixel
from numcol.cpu.columns.budget import Choice
from numcol.cpu.runtime import threads
from numcol.cpu.runtime.compiler import Compiled, compile_function
from numcol.jit import memory, tables
from numcol.jit.primitives import rename
from numcol.ops.columns.plan import Axis, Plan, plain_axis

ENTRY_COST, _LINE_COST = 16, 64  # each takes as long here as so many bytes take on a planned path
_LONG_LINE = 16  # elements, which pay for finding the line
_PIECE = 4096  # of a line, in one task


class _Header(NamedTuple):
    """Before it comes the pad value, and after it the axes, the lines' own first."""

    tasks: int
    axes: int
    cols_start: int


_read_header, _read_axis = tables.reader(_Header), tables.reader(Axis)
_HEADER, _AXIS_WORDS = tables.words_in(tables.Element), tables.words_in(Axis)
_AXES = _HEADER + tables.words_in(_Header)


def line_first(axes: Sequence[Axis]) -> list[Axis]:
    """First the axis whose windows make long lines in the columns; the others as in the image.

    Where its taps make them, they trade places with its windows: the formulas treat the two alike.
    """
    others = list(axes) or [plain_axis(1, 0, 0)]
    choices = [(index, each) for index, axis in enumerate(others) for each in (axis, axis.transposed())]
    index, line = min(choices, key=lambda pair: (-min(pair[1].windows, _LONG_LINE), abs(pair[1].window_step)))
    del others[index]
    return [line, *sorted(others, key=lambda axis: abs(axis.pixel_step))]


@functools.cache
def _kernel(itemsize: int) -> Compiled:
    load, store, from_table = memory.units(itemsize)

    def kernel(table: int, image: int, cols: int, _: int, scratch: int, thread: int, threads: int) -> None:
        tasks, axes, cols_start = _read_header(table, _HEADER)
        line, pad = _read_axis(table, _AXES), from_table(table, 0)
        pieces = ceil_div(line.windows, _PIECE)
        for task in range(tasks * thread // threads, tasks * (thread + 1) // threads):
            first, tap = task % pieces * _PIECE, task // pieces % line.kernel
            rest, inside = task // pieces // line.kernel, True
            pixels, entries = image, cols + cols_start + tap * line.tap_step
            for index in range(1, axes):
                axis = _read_axis(table, _AXES + index * _AXIS_WORDS)
                its_window, its_tap = rest % axis.windows, rest // axis.windows % axis.kernel
                position = place(its_window, its_tap, axis.stride, axis.dilation) - axis.before
                pixel = source_pixel(position, axis.size, axis.border)
                pixels += pixel * axis.pixel_step
                entries += its_window * axis.window_step + its_tap * axis.tap_step
                rest, inside = rest // (axis.windows * axis.kernel), inside and pixel >= 0
            for window in range(first, min(first + _PIECE, line.windows)):
                position = place(window, tap, line.stride, line.dilation) - line.before
                pixel = source_pixel(position, line.size, line.border) if inside else -1
                value = load(pixels + pixel * line.pixel_step) if pixel >= 0 else pad
                store(entries + window * line.window_step, value)

    return compile_function(rename(kernel, itemsize))


def by_lines(plan: Plan, pad: bytes, alignment: int) -> Choice:
    axes = line_first(plan.axes)
    tasks = plan.entries // axes[0].windows * ceil_div(axes[0].windows, _PIECE)
    records = tables.element_words(pad), _Header(tasks, len(axes), plan.cols_start), axes
    table, work = (
        np.fromiter(tables.flatten(records), np.int64),
        plan.entries * ENTRY_COST + tasks * _LINE_COST,
    )
    return Choice(threads.launcher(_kernel(plan.pixel_bytes), table, 0, tasks, work), math.inf)
