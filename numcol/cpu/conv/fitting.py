"""Writes a kernel's tables while a stencil runs, as `products` does beforehand for a fitted tile.

So the kernel takes only the windows that the tile has, skips the padding, and can use the image and the
result in place. It is called once for each region: the windows that see the same taps.
"""

import functools
import math
from collections.abc import Iterable, Sequence
from typing import NamedTuple

import numpy as np
from numba.extending import register_jitable

from numcol.cpu.compiler import Compiled, call_address, compile_function
from numcol.cpu.conv import marching, microkernel
from numcol.cpu.conv.clipping import AXES, EXTENTS, NUMBER, Extent
from numcol.cpu.conv.geometry import FIRST_PIXEL, Geometry
from numcol.cpu.conv.interpreter import SCRATCH, set_word
from numcol.cpu.conv.microkernel import BAND_WORDS, RUN_WORDS, Terms
from numcol.cpu.conv.scripts import Loop, Script, Strided, even_extent
from numcol.cpu.conv.staging import Reading
from numcol.indexmath import ceil_div, steps_within
from numcol.jit import tables
from numcol.jit.tables import word

_FRAME, _EXTENTS, _NUMBER = range(4, 7)  # among the operands; the kernel finds its tables in the frame
_PAIR = 16  # bytes


class _Head(NamedTuple):
    """It is followed by the axes, their lists, and the kernel's record. Places in the frame are in bytes."""

    kernel: int
    axes: int
    skips: int
    rows: int  # of a band, or none if the kernel marches
    advance: int  # these three are of the gait
    pending: int
    steps: int
    length: int  # of a term
    left_step: int
    right_step: int
    longest_run: int
    record: int
    record_words: int
    starts: int  # of the region, along each axis
    windows: int  # pairs of offsets: in the pixels and in the sums
    taps: int  # in the pixels and in the weights
    runs: int
    bands: int


class _Axis(NamedTuple):
    kernel: int
    stride: int
    dilation: int
    windows: int  # at most
    offsets: int  # where those of each window's pixels are listed, and then those of each tap's
    reads_in_place: int  # then they count pixels
    writes_in_place: int
    sums_step: int
    first_weight: int
    weight_step: int


_read_head, _read_axis, _read_extent = tables.reader(_Head), tables.reader(_Axis), tables.reader(Extent)
_HEAD_WORDS, _AXIS_WORDS, _EXTENT_WORDS = (len(each._fields) for each in (_Head, _Axis, Extent))
_WINDOWS, _FIRST_PLACE, _PLACES, _, _, _, _FIRST_CLEAR, _CLEAR_STOP = range(2, 2 + len(marching.Row._fields))


@register_jitable
def _spread(
    pairs: int, count: int, lefts: int, scale: int, left: int, right: int, step: int, low: int, high: int
) -> int:
    """Turns each pair into one for each index from `low` to `high`, last first, and tells their number."""
    at = count * (high - low)
    for old in range(count - 1, -1, -1):
        first, second = word(pairs, 2 * old) + left, word(pairs, 2 * old + 1) + right
        for index in range(high - 1, low - 1, -1):
            at -= 1
            set_word(pairs, 2 * at, first + word(lefts, index) * scale)
            set_word(pairs, 2 * at + 1, second + index * step)
    return count * (high - low)


@register_jitable
def _write_bands(head: _Head, frame: int, windows: int, taps: int) -> int:
    at, tap, pairs = head.runs, 0, frame + head.taps
    while tap < taps:
        left, right, terms = word(pairs, 2 * tap), word(pairs, 2 * tap + 1), 0
        while (
            tap < taps
            and word(pairs, 2 * tap) == left + terms * head.left_step
            and word(pairs, 2 * tap + 1) == right + terms * head.right_step
            and (terms == 0 or terms + head.length <= head.longest_run)
        ):
            tap, terms = tap + 1, terms + head.length
        for done in range(0, terms, head.longest_run):
            set_word(frame + at, 0, left + done * head.left_step)
            set_word(frame + at, 1, right + done * head.right_step)
            set_word(frame + at, 2, min(terms - done, head.longest_run))
            at += 8 * RUN_WORDS
    count, band, pairs = ceil_div(windows, head.rows), frame + head.bands, frame + head.windows
    least, taller = divmod(windows, count)
    for index in range(count):
        height = least + (index < taller)
        set_word(band, 0, height)
        set_word(band, 1, head.runs)
        set_word(band, 2, at)
        for row in range(height):
            set_word(band, BAND_WORDS + row, word(pairs, 2 * row))
            set_word(band, BAND_WORDS + head.rows + row, word(pairs, 2 * row + 1))
        band, pairs = band + 8 * (BAND_WORDS + 2 * head.rows), pairs + _PAIR * height
    return count


@register_jitable
def _write_marches(head: _Head, frame: int, windows: int, taps: int) -> int:
    for index in range(windows):
        row = frame + head.bands + 8 * marching.ROW_WORDS * index
        set_word(row, 0, taps)
        set_word(row, 1, head.taps)
        set_word(row, 2, word(frame + head.windows, 2 * index))
        set_word(row, 3, word(frame + head.windows, 2 * index + 1))
    return windows


@register_jitable
def _write_row(head: _Head, axis: _Axis, frame: int, windows: int, position: int, size: int) -> None:
    low, high = 0, (windows - 1) * head.advance + axis.kernel
    if head.skips:
        low, high = steps_within(position, axis.dilation, 0, size, high)
    first, stop = marching.clear_windows(head.advance, head.pending, head.steps, windows, low, high)
    set_word(frame, _WINDOWS, windows)
    set_word(frame, _FIRST_PLACE, low)
    set_word(frame, _PLACES, high - low)
    set_word(frame, _FIRST_CLEAR, first)
    set_word(frame, _CLEAR_STOP, stop)


@register_jitable
def _stretch(axis: _Axis, position: int, size: int, windows: int) -> tuple[int, int, int]:
    """The taps inside the image of the window at `position`, and how many windows have just those."""
    low, high = steps_within(position, axis.dilation, 0, size, axis.kernel)
    if low > 0:
        windows = min(windows, ceil_div(-position - (low - 1) * axis.dilation, axis.stride))
    if high > 0:
        windows = min(windows, ceil_div(size - position - (high - 1) * axis.dilation, axis.stride))
    return low, high, windows


def _multiply(record: int, cursors: int) -> None:
    head, frame, extents = _read_head(record, 0), word(cursors, _FRAME), word(cursors, _EXTENTS)
    for index in range(head.record_words):
        set_word(frame, index, word(record, head.record + index))
    set_word(frame, 0, head.bands)
    starts, rows, terms = frame + head.starts, frame + head.windows, frame + head.taps
    for index in range(head.axes):
        set_word(starts, index, 0)
    moving = 0
    while moving >= 0:
        for index in range(2):
            set_word(rows, index, 0)
            set_word(terms, index, 0)
        windows, taps, moving, following = 1, 1, -1, 0
        for index in range(head.axes):
            axis = _read_axis(record, _HEAD_WORDS + index * _AXIS_WORDS)
            image = _read_extent(extents, (FIRST_PIXEL + index) * _EXTENT_WORDS)
            result = _read_extent(extents, (AXES + FIRST_PIXEL + index) * _EXTENT_WORDS)
            extent, start = axis.windows - result.spare, word(starts, index)
            first = word(cursors, _NUMBER) // result.period % result.tiles * extent
            left = min(extent, result.size - first) - start
            position = first * axis.stride - image.before
            low, high, count, here = 0, axis.kernel, left, position + start * axis.stride
            if head.rows == 0 and index == head.axes - 1:
                _write_row(head, axis, frame, left, position, image.size)
                high, count, left = 1, 1, 1
            elif head.skips:
                low, high, count = _stretch(axis, here, image.size, left)
            if count < left:
                moving, following = index, start + count
            scale, pixel = (image.step, position * image.step) if axis.reads_in_place else (1, 0)
            step, sums = (result.step, first * result.step) if axis.writes_in_place else (axis.sums_step, 0)
            lefts = record + 8 * axis.offsets
            windows = _spread(rows, windows, lefts, scale, pixel, sums, step, start, start + count)
            lefts += 8 * axis.windows
            taps = _spread(terms, taps, lefts, scale, 0, axis.first_weight, axis.weight_step, low, high)
        if head.rows:
            set_word(frame, 1, _write_bands(head, frame, windows, taps))
        else:
            set_word(frame, 1, _write_marches(head, frame, windows, taps))
        call_address(head.kernel, frame, cursors)
        for index in range(max(moving, 0), head.axes):
            set_word(starts, index, following if index == moving else 0)


@functools.cache
def compiled() -> Compiled:
    return compile_function(_multiply, light=True)


class Fitter(NamedTuple):
    """For a tile of so many `windows` at most. Its `call` stands in for the script's."""

    script: Script
    view: Geometry
    windows: Sequence[int]
    reading: Reading
    terms: Terms
    tap_step: int  # in the weights
    skips: bool
    walk: tuple[int, int, int, int]  # the rows of a band, and the gait, as in the head

    def _axes(self, sums: Strided) -> list[int]:
        axes: list[int] = []
        lists: list[int] = []
        in_place, first_list = (
            self.reading.first.buffer != SCRATCH,
            _HEAD_WORDS + _AXIS_WORDS * len(self.windows),
        )
        for index, (course, count) in enumerate(zip(self.view.courses, self.windows, strict=True)):
            weights = (self.view.tap_numbers[index][:2] * self.tap_step).tolist()
            axes += _Axis(
                *course[:3], count, first_list + len(lists), in_place, sums.buffer != SCRATCH,
                sums.steps[FIRST_PIXEL + index], weights[0], weights[-1] - weights[0],
            )  # fmt: skip
            step = course.stride if in_place else self.reading.first.steps[FIRST_PIXEL + index]
            taps = np.arange(course.kernel) * course.dilation if in_place else self.reading.taps[index]
            lists += [*(np.arange(count) * step).tolist(), *taps.tolist()]
        return axes + lists

    def call(
        self, kernel: Compiled, operands: Sequence[Strided], record: Iterable[int], loops: Sequence[Loop]
    ) -> None:
        record, axes = [*record], self._axes(operands[2])
        windows, taps, rows = math.prod(self.windows), self.view.taps, self.walk[0]
        longest = microkernel.LONGEST_RUN
        if self.terms.length > longest:
            longest = even_extent(self.terms.length, longest, microkernel.UNROLLED)
        runs = RUN_WORDS * taps * ceil_div(self.terms.length, longest)
        bands = ceil_div(windows, rows) * (BAND_WORDS + 2 * rows) if rows else windows * marching.ROW_WORDS
        *places, size = (8 * np.cumsum([len(record), AXES, 2 * windows, 2 * taps, runs, bands])).tolist()
        head = _Head(
            kernel.address, len(self.windows), self.skips, *self.walk, *self.terms, longest,
            _HEAD_WORDS + len(axes), len(record), *places,
        )  # fmt: skip
        with self.script.temporaries():
            own = Strided(SCRATCH, self.script.allocate(size)), Strided(EXTENTS, 0), Strided(NUMBER, 0)
        self.script.call(
            compiled(), [*operands[:_FRAME], *own], [*head, *axes, *record], [(*loop, 0, 0) for loop in loops]
        )
