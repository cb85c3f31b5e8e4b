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
from numcol.cpu.conv.common import igemm
from numcol.cpu.conv.common.geometry import FIRST_PIXEL, PassView
from numcol.cpu.conv.common.igemm import BLOCK_WORDS, RUN_WORDS, KLoop
from numcol.cpu.conv.common.interpreter import SCRATCH, microkernel
from numcol.cpu.conv.common.schedule import CommandList, Loop, Strided, even_extent
from numcol.cpu.conv.common.staging import PixelAccess
from numcol.cpu.conv.direct import depthwise
from numcol.cpu.conv.direct.dynamic_copies import ARRAY_DIMS, AXES, TILE_INDEX, ArrayDim
from numcol.cpu.primitives.words import Word, counting, variables
from numcol.cpu.runtime.compiler import Compiled, emit_call
from numcol.jit.primitives import Value

_FRAME, _ARRAY_DIMS, _TILE_INDEX = range(4, 7)  # among the operands; the kernel finds its tables in the frame
_PAIR = 16  # bytes


class _Header(NamedTuple):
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
    blocks: Any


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


_HEADER_WORDS, _AXIS_WORDS = len(_Header._fields), len(_Axis._fields)
_ROW = {name: at for at, name in enumerate(depthwise.Row._fields, 2)}  # places in that kernel's record


def _read(kind: Any, address: Word, index: Word | int = 0) -> Any:
    """One of an array of records."""
    count = len(kind._fields)
    return kind._make(address[index * count + at] for at in range(count))


def _expand(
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


def _write_runs(header: _Header, frame: Word, taps: Word) -> Word:
    """Tells where they end. Taps that continue each other share one."""
    builder, pairs = frame.builder, frame + header.taps
    end, last = variables(builder, header.runs), variables(builder, 0, 0, header.longest_run)
    with counting(taps) as tap:
        left, right, terms = pairs[tap * 2], pairs[tap * 2 + 1], last[2] + header.length
        continues = builder.and_(
            left.holds("==", last[0] + last[2] * header.left_step),
            right.holds("==", last[1] + last[2] * header.right_step),
        )
        with builder.if_else(builder.and_(continues, terms.holds("<=", header.longest_run))) as (
            joined,
            apart,
        ):
            with joined:
                last[2] = (frame + end[0])[-1] = terms
            with apart:
                last[0], last[1], last[2] = left, right, header.length
                with counting(header.length, 0, header.longest_run) as done:
                    run, end[0] = frame + end[0], end[0] + 8 * RUN_WORDS
                    run[0], run[1] = left + done * header.left_step, right + done * header.right_step
                    run[2] = (header.length - done).at_most(header.longest_run)
    return end[0]


def _write_row_blocks(header: _Header, frame: Word, windows: Word, taps: Word) -> None:
    end, count = _write_runs(header, frame, taps), windows.in_steps(header.rows)
    frame[1], least, taller = count, windows // count, windows % count
    with counting(count) as index:
        block = frame + header.blocks + index * (header.rows * 2 + BLOCK_WORDS) * 8
        pairs = frame + header.windows + (index * least + index.at_most(taller)) * _PAIR
        block[0], block[1], block[2] = least + (taller - index).at_least(0).at_most(1), header.runs, end
        with counting(block[0]) as row:
            block[row + BLOCK_WORDS], block[row + header.rows + BLOCK_WORDS] = (
                pairs[row * 2],
                pairs[row * 2 + 1],
            )


def _write_depthwise_rows(header: _Header, frame: Word, windows: Word, taps: Word) -> None:
    frame[1] = windows
    with counting(windows) as index:
        row, pair = (
            frame + header.blocks + index * 8 * depthwise.ROW_WORDS,
            frame + header.windows + index * _PAIR,
        )
        row[0], row[1], row[2], row[3] = taps, header.taps, pair[0], pair[1]


def _inside(header: _Header, axis: _Axis, position: Word, size: Word, count: Word) -> tuple[Word, Word]:
    """Of so many places a tap apart from `position` on, those that are multiplied."""
    low, high = ((edge - position).in_steps(axis.dilation).at_most(count) for edge in (size * 0, size))
    every = header.skips.holds("==", 0)
    return low.unless(every, 0), high.unless(every, count)


def _write_row(header: _Header, axis: _Axis, frame: Word, windows: Word, position: Word, size: Word) -> None:
    low, high = _inside(header, axis, position, size, (windows - 1) * header.advance + axis.kernel)
    first = (low.in_steps(header.advance) + 1 - header.pending).at_least(0).at_most(windows)
    clear = ((high // header.advance + 1 - header.pending).at_most(windows) - first).at_least(0)
    frame[_ROW["windows"]], frame[_ROW["first_place"]], frame[_ROW["places"]] = windows, low, high - low
    frame[_ROW["first_clear"]], frame[_ROW["clear_stop"]] = first, first + clear - clear % header.steps


def _same_taps(
    header: _Header, axis: _Axis, position: Word, size: Word, windows: Word
) -> tuple[Word, Word, Word]:
    """The taps of the window at `position`, and how many of the `windows` from there on have just those."""
    low, high = _inside(header, axis, position, size, axis.kernel)
    for tap, edge in (low, size * 0), (high, size):
        crossing = (edge - position - (tap - 1) * axis.dilation).in_steps(axis.stride)
        windows = windows.at_most(crossing).unless((tap * header.skips).holds("==", 0), windows)
    return low, high, windows


def _list_axis(
    header: _Header, record: Word, cursors: Word, index: Word, counts: Word, following: Word
) -> None:
    """Spreads the region's windows and taps, which `counts` has, along one more axis. If another region lies
    further along it, `following` gets the axis and that region's start."""
    builder, frame, axis = record.builder, cursors[_FRAME], _read(_Axis, record + 8 * _HEADER_WORDS, index)
    image, result = (_read(ArrayDim, cursors[_ARRAY_DIMS], index + at + FIRST_PIXEL) for at in (0, AXES))
    extent, start = axis.windows - result.slack, (frame + header.starts)[index]
    first = cursors[_TILE_INDEX] // result.period % result.tiles * extent
    left, position = (result.size - first).at_most(extent) - start, first * axis.stride - image.before
    low, high, count = _same_taps(header, axis, position + start * axis.stride, image.size, left)
    slides = builder.and_(header.rows.holds("==", 0), index.holds("==", header.axes - 1))
    with builder.if_then(slides):
        _write_row(header, axis, frame, left, position, image.size)
    low, (high, count, left) = (
        low.unless(slides, 0),
        (each.unless(slides, 1) for each in (high, count, left)),
    )
    with builder.if_then(count.holds("<", left)):
        following[0], following[1] = index, start + count

    scale, lefts = image.step.unless(axis.reads_in_place.holds("==", 0), 1), record + axis.offsets * 8
    step = result.step.unless(axis.writes_in_place.holds("==", 0), axis.sums_step)
    position, first = position * axis.reads_in_place, first * axis.writes_in_place
    counts[0] = _expand(
        frame + header.windows, counts[0], start, start + count,
        lambda at: ((lefts[at] + position) * scale, (first + at) * step),
    )  # fmt: skip
    counts[1] = _expand(
        frame + header.taps, counts[1], low, high,
        lambda at: (lefts[axis.windows + at] * scale, axis.first_weight + at * axis.weight_step),
    )  # fmt: skip


def _emit(builder: Any, address: Value, operands: Value) -> None:
    record, cursors = Word(builder, address), Word(builder, operands)
    header, frame = _read(_Header, record), cursors[_FRAME]
    with counting(header.record_words) as index:
        frame[index] = record[header.record + index]
    frame[0], starts, following = header.blocks, frame + header.starts, variables(builder, 0, 0)
    region, done = builder.append_basic_block("region"), builder.append_basic_block("done")
    builder.branch(region)
    builder.position_at_end(region)
    with counting(header.axes, following[0]) as index:
        starts[index] = following[1].unless(index.holds(">", following[0]), 0)
    for pairs in frame + header.windows, frame + header.taps:
        pairs[0] = pairs[1] = 0
    following[0], counts = -1, variables(builder, 1, 1)
    with counting(header.axes) as index:
        _list_axis(header, record, cursors, index, counts, following)
    with builder.if_else(header.rows.holds("==", 0)) as branches:
        for branch, write in zip(branches, (_write_depthwise_rows, _write_row_blocks), strict=True):
            with branch:
                write(header, frame, counts[0], counts[1])
    emit_call(builder, header.kernel.value, frame.value, operands)
    builder.cbranch(following[0].holds(">=", 0), region, done)
    builder.position_at_end(done)


@functools.cache
def compiled() -> Compiled:
    return microkernel(_emit, "fit_tables")


class TableWriter(NamedTuple):
    """For a tile of so many `windows` at most. Its `call` stands in for the script's."""

    commands: CommandList
    view: PassView
    windows: Sequence[int]
    access: PixelAccess
    terms: KLoop
    tap_step: int  # in the weights
    skips: bool
    traversal: tuple[int, int, int, int]  # the rows of a band, and the gait, as in the head

    def _axes(self, sums: Strided) -> list[int]:
        axes: list[int] = []
        lists: list[int] = []
        in_place, first_list = (
            self.access.first.buffer != SCRATCH,
            _HEADER_WORDS + _AXIS_WORDS * len(self.windows),
        )
        for index, (dim, count) in enumerate(zip(self.view.dims, self.windows, strict=True)):
            weights = (self.view.tap_numbers[index][:2] * self.tap_step).tolist()
            axes += _Axis(
                *dim[:3], count, first_list + len(lists), in_place, sums.buffer != SCRATCH,
                sums.steps[FIRST_PIXEL + index], weights[0], weights[-1] - weights[0],
            )  # fmt: skip
            step = dim.stride if in_place else self.access.first.steps[FIRST_PIXEL + index]
            taps = np.arange(dim.kernel) * dim.dilation if in_place else self.access.taps[index]
            lists += [*(np.arange(count) * step).tolist(), *taps.tolist()]
        return axes + lists

    def call(
        self, kernel: Compiled, operands: Sequence[Strided], record: Iterable[int], loops: Sequence[Loop]
    ) -> None:
        record, axes = [*record], self._axes(operands[2])
        windows, taps, rows = math.prod(self.windows), self.view.taps, self.traversal[0]
        longest = igemm.LONGEST_RUN
        if self.terms.length > longest:
            longest = even_extent(self.terms.length, longest, igemm.UNROLLED)
        runs = RUN_WORDS * taps * ceil_div(self.terms.length, longest)
        blocks = ceil_div(windows, rows) * (BLOCK_WORDS + 2 * rows) if rows else windows * depthwise.ROW_WORDS
        *places, size = (8 * np.cumsum([len(record), AXES, 2 * windows, 2 * taps, runs, blocks])).tolist()
        header = _Header(
            kernel.address, len(self.windows), self.skips, *self.traversal, *self.terms, longest,
            _HEADER_WORDS + len(axes), len(record), *places,
        )  # fmt: skip
        with self.commands.temporaries():
            own = (
                Strided(SCRATCH, self.commands.allocate(size)),
                Strided(ARRAY_DIMS, 0),
                Strided(TILE_INDEX, 0),
            )
        self.commands.call(
            compiled(),
            [*operands[:_FRAME], *own],
            [*header, *axes, *record],
            [(*loop, 0, 0) for loop in loops],
        )
