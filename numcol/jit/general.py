"""The general kernels' work on one element, for the CPU and the GPU: slow, and right for every plan.

All arithmetic has 64 bits, and nothing but the dtypes is compiled in.
"""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

from numba.extending import register_jitable

from numcol import indexmath
from numcol.dtypes import Reduction
from numcol.indexmath import Lattice, next_place, next_showing, place, reach, source_pixel, taps_at
from numcol.jit import memory, tables
from numcol.jit.primitives import specialised
from numcol.jit.sums import sums
from numcol.jit.tables import FIRST_RECORD, Table, word
from numcol.plan import Axis, Plan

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


read_header, _read_record = tables.reader(Header), tables.reader(Record)
_ELEMENT = FIRST_RECORD + tables.words_in(Header)  # the pad value or the fill value
_AXES, _RECORD_WORDS = _ELEMENT + 2, tables.words_in(Record)
TABLE_WORDS = _AXES + MOST_AXES * _RECORD_WORDS


def table(plan: Plan, elements: int, element: bytes) -> list[int]:
    axes = sorted(plan.axes, key=lambda axis: abs(axis.pixel_step))
    header = Header(elements, len(axes), plan.border, plan.cols_start, plan.weights_start)
    records = [Record(axis, indexmath.lattice(axis.stride, axis.dilation)) for axis in axes]
    return list(tables.flatten([[0] * FIRST_RECORD, header, tables.element_words(element), records]))


@functools.cache
def copy_entry(itemsize: int) -> Callable[[Table, int, int, int], None]:
    load, store, from_table = memory.units(itemsize)

    @specialised(itemsize)
    def copy(table: Table, image: int, cols: int, entry: int) -> None:
        header = read_header(table, FIRST_RECORD)
        inside = True
        for index in range(header.axes):
            axis = _read_record(table, _AXES + index * _RECORD_WORDS).axis
            window, tap = entry % axis.windows, entry // axis.windows % axis.kernel
            entry //= axis.windows * axis.kernel
            position = place(window, tap, axis.stride, axis.dilation) - axis.before
            pixel = source_pixel(position, axis.size, header.border)
            inside &= pixel >= 0
            image += pixel * axis.pixel_step
            cols += window * axis.window_step + tap * axis.tap_step
        store(cols + header.cols_start, load(image) if inside else from_table(table, _ELEMENT))

    return copy


@register_jitable
def _seek(record: Record, border: int, state: Any, at: int, start: int) -> bool:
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
def _advance(record: Record, border: int, state: Any, at: int) -> bool:
    """Moves one axis to its pixel's next tap; after the last, back to the first, and returns False."""
    state[at + 2] += record.steps.period
    state[at + 3] -= record.steps.retreat
    if state[at + 2] < record.axis.kernel and state[at + 3] >= 0:
        return True
    if _seek(record, border, state, at, state[at + 1] + 1):
        return True
    _seek(record, border, state, at, -record.axis.before)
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
            record = _read_record(table, _AXES + index * _RECORD_WORDS)
            state[4 * index] = pixel % record.axis.size
            pixel //= record.axis.size
            image += state[4 * index] * record.axis.pixel_step
            more &= _seek(record, header.border, state, 4 * index, -record.axis.before)
        totals = start()
        while more:
            entry, weight, more = cols + header.cols_start, weights + header.weights_start, False
            for index in range(header.axes):
                record = _read_record(table, _AXES + index * _RECORD_WORDS)
                axis, tap, window = record.axis, state[4 * index + 2], state[4 * index + 3]
                entry += tap * axis.tap_step + window * axis.window_step
                weight += tap * axis.tap_weight_step + window * axis.window_weight_step
                more = more or _advance(record, header.border, state, 4 * index)
            totals = add(totals, entry, 0, 1, weight, 0)
        store(finish(totals, image, 0, 1, word(table, _ELEMENT)), image, 0, 1)

    return gather
