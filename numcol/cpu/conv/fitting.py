"""Writes a kernel's tables while a stencil runs, as `products` does beforehand for a fitted tile.

So the kernel takes only the windows that the tile has, skips the padding, and can use the image and the
result in place. It is called once for each region: the windows that see the same taps.
"""

import functools
import math
from collections.abc import Callable, Iterable, Sequence
from typing import Any, NamedTuple

import numpy as np

from numcol.core.indexmath import ceil_div
from numcol.cpu.conv import marching, microkernel
from numcol.cpu.conv.clipping import AXES, EXTENTS, NUMBER, Extent
from numcol.cpu.conv.geometry import FIRST_PIXEL, Geometry
from numcol.cpu.conv.interpreter import SCRATCH, routine
from numcol.cpu.conv.microkernel import BAND_WORDS, RUN_WORDS, Terms
from numcol.cpu.conv.scripts import Loop, Script, Strided, even_extent
from numcol.cpu.conv.staging import Reading
from numcol.cpu.primitives.words import Word, counting, variables
from numcol.cpu.runtime.compiler import Compiled, emit_call
from numcol.jit.primitives import Value

_FRAME, _EXTENTS, _NUMBER = range(4, 7)  # among the operands; the kernel finds its tables in the frame
_PAIR = 16  # bytes


class _Head(NamedTuple):
    """It is followed by the axes, their lists, and the kernel's record. Places in the frame are in bytes."""

    kernel: Any
    axes: Any
    skips: Any
    rows: Any  # of a band, or none if the kernel marches
    advance: Any  # these three are of the gait
    pending: Any
    steps: Any
    length: Any  # of a term
    left_step: Any
    right_step: Any
    longest_run: Any
    record: Any
    record_words: Any
    starts: Any  # of the region, along each axis
    windows: Any  # pairs of offsets: in the pixels and in the sums
    taps: Any  # in the pixels and in the weights
    runs: Any
    bands: Any


class _Axis(NamedTuple):
    kernel: Any
    stride: Any
    dilation: Any
    windows: Any  # at most
    offsets: Any  # where those of each window's pixels are listed, and then those of each tap's
    reads_in_place: Any  # then they count pixels
    writes_in_place: Any
    sums_step: Any
    first_weight: Any
    weight_step: Any


_HEAD_WORDS, _AXIS_WORDS = len(_Head._fields), len(_Axis._fields)
_ROW = {name: at for at, name in enumerate(marching.Row._fields, 2)}  # places in that kernel's record


def _read(kind: Any, address: Word, index: Word | int = 0) -> Any:
    """One of an array of records."""
    count = len(kind._fields)
    return kind._make(address[index * count + at] for at in range(count))


def _spread(
    pairs: Word, count: Word, low: Word, high: Word, offsets: Callable[[Word], Sequence[Word]]
) -> Word:
    """Turns each pair into one for each index from `low` to `high`, last first, and tells their number."""
    with counting(count) as done:
        old = count - done - 1
        before = pairs[old * 2], pairs[old * 2 + 1]
        with counting(high, low) as index:
            for side, offset in enumerate(offsets(index)):
                pairs[(old * (high - low) + index - low) * 2 + side] = before[side] + offset
    return count * (high - low)


def _write_runs(head: _Head, frame: Word, taps: Word) -> Word:
    """Tells where they end. Taps that continue each other share one."""
    builder, pairs = frame.builder, frame + head.taps
    end, last = variables(builder, head.runs), variables(builder, 0, 0, head.longest_run)
    with counting(taps) as tap:
        left, right, terms = pairs[tap * 2], pairs[tap * 2 + 1], last[2] + head.length
        continues = builder.and_(
            left.holds("==", last[0] + last[2] * head.left_step),
            right.holds("==", last[1] + last[2] * head.right_step),
        )
        with builder.if_else(builder.and_(continues, terms.holds("<=", head.longest_run))) as (joined, apart):
            with joined:
                last[2] = (frame + end[0])[-1] = terms
            with apart:
                last[0], last[1], last[2] = left, right, head.length
                with counting(head.length, 0, head.longest_run) as done:
                    run, end[0] = frame + end[0], end[0] + 8 * RUN_WORDS
                    run[0], run[1] = left + done * head.left_step, right + done * head.right_step
                    run[2] = (head.length - done).at_most(head.longest_run)
    return end[0]


def _write_bands(head: _Head, frame: Word, windows: Word, taps: Word) -> None:
    end, count = _write_runs(head, frame, taps), windows.in_steps(head.rows)
    frame[1], least, taller = count, windows // count, windows % count
    with counting(count) as index:
        band = frame + head.bands + index * (head.rows * 2 + BAND_WORDS) * 8
        pairs = frame + head.windows + (index * least + index.at_most(taller)) * _PAIR
        band[0], band[1], band[2] = least + (taller - index).at_least(0).at_most(1), head.runs, end
        with counting(band[0]) as row:
            band[row + BAND_WORDS], band[row + head.rows + BAND_WORDS] = pairs[row * 2], pairs[row * 2 + 1]


def _write_marches(head: _Head, frame: Word, windows: Word, taps: Word) -> None:
    frame[1] = windows
    with counting(windows) as index:
        row, pair = frame + head.bands + index * 8 * marching.ROW_WORDS, frame + head.windows + index * _PAIR
        row[0], row[1], row[2], row[3] = taps, head.taps, pair[0], pair[1]


def _inside(head: _Head, axis: _Axis, position: Word, size: Word, count: Word) -> tuple[Word, Word]:
    """Of so many places a tap apart from `position` on, those that are multiplied."""
    low, high = ((edge - position).in_steps(axis.dilation).at_most(count) for edge in (size * 0, size))
    every = head.skips.holds("==", 0)
    return low.unless(every, 0), high.unless(every, count)


def _write_row(head: _Head, axis: _Axis, frame: Word, windows: Word, position: Word, size: Word) -> None:
    low, high = _inside(head, axis, position, size, (windows - 1) * head.advance + axis.kernel)
    first = (low.in_steps(head.advance) + 1 - head.pending).at_least(0).at_most(windows)
    clear = ((high // head.advance + 1 - head.pending).at_most(windows) - first).at_least(0)
    frame[_ROW["windows"]], frame[_ROW["first_place"]], frame[_ROW["places"]] = windows, low, high - low
    frame[_ROW["first_clear"]], frame[_ROW["clear_stop"]] = first, first + clear - clear % head.steps


def _stretch(head: _Head, axis: _Axis, position: Word, size: Word, windows: Word) -> tuple[Word, Word, Word]:
    """The taps of the window at `position`, and how many of the `windows` from there on have just those."""
    low, high = _inside(head, axis, position, size, axis.kernel)
    for tap, edge in (low, size * 0), (high, size):
        crossing = (edge - position - (tap - 1) * axis.dilation).in_steps(axis.stride)
        windows = windows.at_most(crossing).unless((tap * head.skips).holds("==", 0), windows)
    return low, high, windows


def _list_axis(head: _Head, record: Word, cursors: Word, index: Word, counts: Word, following: Word) -> None:
    """Spreads the region's windows and taps, which `counts` has, along one more axis. If another region lies
    further along it, `following` gets the axis and that region's start."""
    builder, frame, axis = record.builder, cursors[_FRAME], _read(_Axis, record + 8 * _HEAD_WORDS, index)
    image, result = (_read(Extent, cursors[_EXTENTS], index + at + FIRST_PIXEL) for at in (0, AXES))
    extent, start = axis.windows - result.spare, (frame + head.starts)[index]
    first = cursors[_NUMBER] // result.period % result.tiles * extent
    left, position = (result.size - first).at_most(extent) - start, first * axis.stride - image.before
    low, high, count = _stretch(head, axis, position + start * axis.stride, image.size, left)
    marches = builder.and_(head.rows.holds("==", 0), index.holds("==", head.axes - 1))
    with builder.if_then(marches):
        _write_row(head, axis, frame, left, position, image.size)
    low, (high, count, left) = (
        low.unless(marches, 0),
        (each.unless(marches, 1) for each in (high, count, left)),
    )
    with builder.if_then(count.holds("<", left)):
        following[0], following[1] = index, start + count

    scale, lefts = image.step.unless(axis.reads_in_place.holds("==", 0), 1), record + axis.offsets * 8
    step = result.step.unless(axis.writes_in_place.holds("==", 0), axis.sums_step)
    position, first = position * axis.reads_in_place, first * axis.writes_in_place
    counts[0] = _spread(
        frame + head.windows, counts[0], start, start + count,
        lambda at: ((lefts[at] + position) * scale, (first + at) * step),
    )  # fmt: skip
    counts[1] = _spread(
        frame + head.taps, counts[1], low, high,
        lambda at: (lefts[axis.windows + at] * scale, axis.first_weight + at * axis.weight_step),
    )  # fmt: skip


def _emit(builder: Any, address: Value, operands: Value) -> None:
    record, cursors = Word(builder, address), Word(builder, operands)
    head, frame = _read(_Head, record), cursors[_FRAME]
    with counting(head.record_words) as index:
        frame[index] = record[head.record + index]
    frame[0], starts, following = head.bands, frame + head.starts, variables(builder, 0, 0)
    region, done = builder.append_basic_block("region"), builder.append_basic_block("done")
    builder.branch(region)
    builder.position_at_end(region)
    with counting(head.axes, following[0]) as index:
        starts[index] = following[1].unless(index.holds(">", following[0]), 0)
    for pairs in frame + head.windows, frame + head.taps:
        pairs[0] = pairs[1] = 0
    following[0], counts = -1, variables(builder, 1, 1)
    with counting(head.axes) as index:
        _list_axis(head, record, cursors, index, counts, following)
    with builder.if_else(head.rows.holds("==", 0)) as branches:
        for branch, write in zip(branches, (_write_marches, _write_bands), strict=True):
            with branch:
                write(head, frame, counts[0], counts[1])
    emit_call(builder, head.kernel.value, frame.value, operands)
    builder.cbranch(following[0].holds(">=", 0), region, done)
    builder.position_at_end(done)


@functools.cache
def compiled() -> Compiled:
    return routine(_emit, "fit_tables")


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
        for index, (dim, count) in enumerate(zip(self.view.dims, self.windows, strict=True)):
            weights = (self.view.tap_numbers[index][:2] * self.tap_step).tolist()
            axes += _Axis(
                *dim[:3], count, first_list + len(lists), in_place, sums.buffer != SCRATCH,
                sums.steps[FIRST_PIXEL + index], weights[0], weights[-1] - weights[0],
            )  # fmt: skip
            step = dim.stride if in_place else self.reading.first.steps[FIRST_PIXEL + index]
            taps = np.arange(dim.kernel) * dim.dilation if in_place else self.reading.taps[index]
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
