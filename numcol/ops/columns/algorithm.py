"""The general kernels' work on one element, for the CPU and the GPU: slow, and right for every plan.

All arithmetic has 64 bits, and nothing but the dtypes is compiled in.
"""

import functools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from numba.extending import register_jitable

from numcol.core import indexmath
from numcol.core.dtypes import Reduction
from numcol.core.indexmath import Lattice, next_place, next_showing, place, reach, source_pixel, taps_at
from numcol.jit import memory, tables
from numcol.jit.primitives import specialised
from numcol.jit.sums import sums
from numcol.jit.tables import FIRST_RECORD, Table, word
from numcol.ops.columns.plan import Axis, Plan

MOST_AXES = 10
STATE_WORDS = 4 * MOST_AXES  # for each axis: pixel, position, tap, window


class Header(NamedTuple):
    elements: int
    axes: int
    border: int
    cols_start: int
    weights_start: int


class Record(NamedTuple):
    axis: Axis
    steps: Lattice


read_header, read_record = tables.reader(Header), tables.reader(Record)
ELEMENT = FIRST_RECORD + tables.words_in(Header)  # the pad value or the fill value
AXES, RECORD_WORDS = ELEMENT + 2, tables.words_in(Record)
TABLE_WORDS = AXES + MOST_AXES * RECORD_WORDS


def table(plan: Plan, elements: int, element: bytes, axes: Sequence[Axis] = ()) -> list[int]:
    """`axes` are the plan's, by default innermost in the image first."""
    axes = axes or sorted(plan.axes, key=lambda axis: abs(axis.pixel_step))
    header = Header(elements, len(axes), plan.border, plan.cols_start, plan.weights_start)
    records = [Record(axis, indexmath.lattice(axis.stride, axis.dilation)) for axis in axes]
    return list(tables.flatten([[0] * FIRST_RECORD, header, tables.element_words(element), records]))


@register_jitable
def locate(axis: Axis, border: int, entry: int) -> tuple[int, int, int]:
    """Takes an axis' digits off an entry's index: the rest, the pixel or -1, and the columns' offset."""
    window, tap = entry % axis.windows, entry // axis.windows % axis.kernel
    pixel = source_pixel(place(window, tap, axis.stride, axis.dilation) - axis.before, axis.size, border)
    return entry // (axis.windows * axis.kernel), pixel, window * axis.window_step + tap * axis.tap_step


@functools.cache
def copy_entry(itemsize: int) -> Callable[[Table, int, int, int], None]:
    load, store, from_table = memory.units(itemsize)

    @specialised(itemsize)
    def copy(table: Table, image: int, cols: int, entry: int) -> None:
        header = read_header(table, FIRST_RECORD)
        inside = True
        for index in range(header.axes):
            axis = read_record(table, AXES + index * RECORD_WORDS).axis
            entry, pixel, offset = locate(axis, header.border, entry)
            inside &= pixel >= 0
            image += pixel * axis.pixel_step
            cols += offset
        store(cols + header.cols_start, load(image) if inside else from_table(table, ELEMENT))

    return copy


@register_jitable
def seek(record: Record, border: int, state: Any, at: int, start: int) -> bool:
    """Moves one axis to its pixel's first tap from position `start` on, if there is one."""
    axis = record.axis
    stop = reach(axis.windows, axis.kernel, axis.stride, axis.dilation) - axis.before
    position = next_showing(state[at], start, stop, axis.size, border)
    while position < stop:
        tap, window, count = taps_at(position + axis.before, record.steps, axis.kernel, 0, axis.windows)
        if count > 0:
            state[at + 1], state[at + 2], state[at + 3] = position, tap, window
            return True
        if border == indexmath.CONSTANT:
            return False
        # Leap over what no tap reads: with a long stride, that is nearly all of a wide padding.
        start = next_place(position + axis.before + 1, axis.windows, axis.kernel, axis.stride, axis.dilation)
        position = next_showing(state[at], start - axis.before, stop, axis.size, border)
    return False


@register_jitable
def advance(record: Record, border: int, state: Any, at: int) -> bool:
    """Moves one axis to its pixel's next tap; after the last, back to the first, and returns False."""
    state[at + 2] += record.steps.period
    state[at + 3] -= record.steps.retreat
    if state[at + 2] < record.axis.kernel and state[at + 3] >= 0:
        return True
    if seek(record, border, state, at, state[at + 1] + 1):
        return True
    seek(record, border, state, at, -record.axis.before)
    return False


@functools.cache
def gather_pixel(reduction: Reduction) -> Callable[[Table, int, int, int, int, Any], None]:
    start, add, finish, store, _ = sums(reduction)

    @specialised(reduction)
    def gather(table: Table, cols: int, image: int, weights: int, pixel: int, state: Any) -> None:
        """Counts through every combination of the axes' taps, like an odometer."""
        header = read_header(table, FIRST_RECORD)
        more = True
        for index in range(header.axes):
            record = read_record(table, AXES + index * RECORD_WORDS)
            state[4 * index] = pixel % record.axis.size
            pixel //= record.axis.size
            image += state[4 * index] * record.axis.pixel_step
            more &= seek(record, header.border, state, 4 * index, -record.axis.before)
        totals = start()
        while more:
            entry, weight, more = cols + header.cols_start, weights + header.weights_start, False
            for index in range(header.axes):
                record = read_record(table, AXES + index * RECORD_WORDS)
                axis, tap, window = record.axis, state[4 * index + 2], state[4 * index + 3]
                entry += tap * axis.tap_step + window * axis.window_step
                weight += tap * axis.tap_weight_step + window * axis.window_weight_step
                more = more or advance(record, header.border, state, 4 * index)
            totals = add(totals, entry, 0, 1, weight, 0)
        store(finish(totals, image, 0, 1, word(table, ELEMENT)), image, 0, 1)

    return gather


def im2col(plan: Any) -> Any:
    return plan


def col2im(plan: Any) -> Any:
    return plan
