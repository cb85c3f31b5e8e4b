"""Writes a dynamic tile's indirection tables at run time, as `indirection` does for a static one.

So the kernel takes only the windows that the tile has, skips the padding, and can use the image and the
result in place. It is called once for each region, with its record and tables in a scratch *frame*.
"""

import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np

from numcol.core.axes import LoopDim
from numcol.core.indexmath import ceil_div
from numcol.cpu.conv.common.geometry import FIRST_PIXEL, PassView
from numcol.cpu.conv.common.igemm import BLOCK_WORDS, LONGEST_RUN, RUN_WORDS, UNROLLED
from numcol.cpu.conv.common.interpreter import SCRATCH, microkernel
from numcol.cpu.conv.common.schedule import Commands, Strided, even_extent
from numcol.cpu.conv.direct import depthwise
from numcol.cpu.conv.direct.dynamic_copies import ARRAY_DIMS, AXES, TILE_INDEX, ArrayDim, read_record
from numcol.cpu.conv.direct.indirection import Chunk, Multiplier
from numcol.cpu.primitives.words import Word, counting, variables
from numcol.cpu.runtime.compiler import Compiled, emit_call
from numcol.jit.primitives import Value

_FRAME, _ARRAY_DIMS, _TILE_INDEX = range(4, 7)  # among the operands; the kernel finds its tables in the frame
_FIRST_PIXELS = FIRST_PIXEL, AXES + FIRST_PIXEL  # among the `ArrayDim`s: the image's, and the result's
_PAIR = 16  # bytes


class _Head(NamedTuple):
    """It is followed by the `_Axis` records, their lists of offsets, and the kernel's record."""

    kernel: Any
    axes: Any
    skips: Any
    rows: Any  # of a row block, or zero for the depthwise kernel
    advance: Any  # of its `WindowShape`
    length: Any  # these three are the `KLoop`
    left_step: Any
    right_step: Any
    longest_run: Any
    record: Any
    record_words: Any
    starts: Any  # the rest are offsets in the frame. The region's first window along each axis
    windows: Any  # pairs of offsets: in the pixels and in the sums
    taps: Any  # in the pixels and in the weights
    runs: Any
    blocks: Any


class _Axis(NamedTuple):
    kernel: Any
    stride: Any
    dilation: Any
    windows: Any  # at most
    offsets: Any  # where the pixels' offsets are listed: each window's, then each tap's
    reads_in_place: Any  # then the offsets count pixels, not bytes
    writes_in_place: Any
    sums_step: Any
    first_weight: Any
    weight_step: Any


_HEAD_WORDS, _AXIS_WORDS = len(_Head._fields), len(_Axis._fields)
_ROW = {name: at for at, name in enumerate(depthwise.Row._fields, 2)}  # places in that kernel's record


def _expand(
    pairs: Word, count: Word, low: Word, high: Word, offsets: Callable[[Word], Sequence[Word]]
) -> Word:
    """Replaces each pair by its sums with the `offsets` of `low` to `high`, and returns their new count."""
    with counting(count) as done:
        old = count - done - 1
        before = pairs[old * 2], pairs[old * 2 + 1]
        with counting(high, low) as index:
            for side, offset in enumerate(offsets(index)):
                pairs[(old * (high - low) + index - low) * 2 + side] = before[side] + offset
    return count * (high - low)


def _write_runs(head: _Head, frame: Word, taps: Word) -> Word:
    """Returns where the runs end. Taps that continue each other share one."""
    builder, pairs = frame.builder, frame + head.taps
    end, last = variables(builder, head.runs), variables(builder, 0, 0, head.longest_run)
    with counting(taps) as tap:
        left, right, terms = pairs[tap * 2], pairs[tap * 2 + 1], last[2] + head.length
        continues = builder.and_(
            left.holds("==", last[0] + last[2] * head.left_step),
            right.holds("==", last[1] + last[2] * head.right_step),
        )
        fits = terms.holds("<=", head.longest_run)
        with builder.if_else(builder.and_(continues, fits)) as (joined, apart):
            with joined:
                last[2] = (frame + end[0])[-1] = terms
            with apart:
                last[0], last[1], last[2] = left, right, head.length
                with counting(head.length, 0, head.longest_run) as done:
                    run, end[0] = frame + end[0], end[0] + 8 * RUN_WORDS
                    run[0], run[1] = left + done * head.left_step, right + done * head.right_step
                    run[2] = (head.length - done).at_most(head.longest_run)
    return end[0]


def _write_row_blocks(head: _Head, frame: Word, windows: Word, taps: Word) -> None:
    end, count = _write_runs(head, frame, taps), windows.in_steps(head.rows)
    frame[1], least, taller = count, windows // count, windows % count
    with counting(count) as index:
        block = frame + head.blocks + index * (head.rows * 2 + BLOCK_WORDS) * 8
        pairs = frame + head.windows + (index * least + index.at_most(taller)) * _PAIR
        block[0], block[1], block[2] = least + (taller - index).at_least(0).at_most(1), head.runs, end
        with counting(block[0]) as row:
            block[row + BLOCK_WORDS] = pairs[row * 2]
            block[row + head.rows + BLOCK_WORDS] = pairs[row * 2 + 1]


def _write_depthwise_rows(head: _Head, frame: Word, windows: Word, taps: Word) -> None:
    frame[1] = windows
    with counting(windows) as index:
        row = frame + head.blocks + index * 8 * depthwise.ROW_WORDS
        pair = frame + head.windows + index * _PAIR
        row[0], row[1], row[2], row[3] = taps, head.taps, pair[0], pair[1]


def _inside(head: _Head, axis: _Axis, position: Word, size: Word, count: Word) -> tuple[Word, Word]:
    """Of `count` pixels a dilation apart from `position` on, the range that is multiplied."""
    low, high = ((edge - position).in_steps(axis.dilation).at_most(count) for edge in (size * 0, size))
    every = head.skips.holds("==", 0)
    return low.unless(every, 0), high.unless(every, count)


def _write_row(head: _Head, axis: _Axis, frame: Word, windows: Word, position: Word, size: Word) -> None:
    low, high = _inside(head, axis, position, size, (windows - 1) * head.advance + axis.kernel)
    frame[_ROW["windows"]], frame[_ROW["first_place"]], frame[_ROW["place_stop"]] = windows, low, high


def _same_taps(
    head: _Head, axis: _Axis, position: Word, size: Word, windows: Word
) -> tuple[Word, Word, Word]:
    """The taps of the window at `position`, and how many of the `windows` from there on have just those."""
    low, high = _inside(head, axis, position, size, axis.kernel)
    for tap, edge in (low, size * 0), (high, size):
        crossing = (edge - position - (tap - 1) * axis.dilation).in_steps(axis.stride)
        windows = windows.at_most(crossing).unless((tap * head.skips).holds("==", 0), windows)
    return low, high, windows


def _list_axis(head: _Head, record: Word, cursors: Word, index: Word, counts: Word, following: Word) -> None:
    """Expands the region's lists of windows and taps, whose lengths are in `counts`, along one more axis. If
    another region lies further along it, `following` gets the axis and that region's start."""
    builder, frame = record.builder, cursors[_FRAME]
    axis = read_record(_Axis, record + 8 * _HEAD_WORDS, index)
    image, result = (read_record(ArrayDim, cursors[_ARRAY_DIMS], index + at) for at in _FIRST_PIXELS)
    extent, start = axis.windows - result.slack, (frame + head.starts)[index]
    first = cursors[_TILE_INDEX] // result.period % result.tiles * extent
    left, position = (result.size - first).at_most(extent) - start, first * axis.stride - image.before
    low, high, count = _same_taps(head, axis, position + start * axis.stride, image.size, left)
    slides = builder.and_(head.rows.holds("==", 0), index.holds("==", head.axes - 1))
    with builder.if_then(slides):
        _write_row(head, axis, frame, left, position, image.size)
    low = low.unless(slides, 0)
    high, count, left = (each.unless(slides, 1) for each in (high, count, left))
    with builder.if_then(count.holds("<", left)):
        following[0], following[1] = index, start + count

    scale, lefts = image.step.unless(axis.reads_in_place.holds("==", 0), 1), record + axis.offsets * 8
    step = result.step.unless(axis.writes_in_place.holds("==", 0), axis.sums_step)
    position, first = position * axis.reads_in_place, first * axis.writes_in_place
    counts[0] = _expand(
        frame + head.windows, counts[0], start, start + count,
        lambda at: ((lefts[at] + position) * scale, (first + at) * step),
    )  # fmt: skip
    counts[1] = _expand(
        frame + head.taps, counts[1], low, high,
        lambda at: (lefts[axis.windows + at] * scale, axis.first_weight + at * axis.weight_step),
    )  # fmt: skip


@microkernel
def write_tables_and_call(builder: Any, address: Value, operands: Value) -> None:
    record, cursors = Word(builder, address), Word(builder, operands)
    head, frame = read_record(_Head, record), cursors[_FRAME]
    with counting(head.record_words) as index:
        frame[index] = record[head.record + index]
    frame[0], starts, following = head.blocks, frame + head.starts, variables(builder, 0, 0)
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
        for branch, write in zip(branches, (_write_depthwise_rows, _write_row_blocks), strict=True):
            with branch:
                write(head, frame, counts[0], counts[1])
    emit_call(builder, head.kernel.value, frame.value, operands)
    builder.cbranch(following[0].holds(">=", 0), region, done)
    builder.position_at_end(done)


def _axes(view: PassView, chunk: Chunk) -> list[int]:
    """The `_Axis` records, and then their lists."""
    axes: list[int] = []
    lists: list[int] = []
    access, sums, first_list = chunk.access, chunk.sums, _HEAD_WORDS + _AXIS_WORDS * len(view.dims)
    reads, writes = access.first.buffer != SCRATCH, sums.buffer != SCRATCH  # in place
    for index, dim in enumerate(view.dims):
        at, weights = FIRST_PIXEL + index, (view.tap_numbers[index][:2] * chunk.panels.tap_step).tolist()
        count, steps = len(chunk.box[at]), (sums.steps[at], weights[0], weights[-1] - weights[0])
        axes += _Axis(*dim[:3], count, first_list + len(lists), reads, writes, *steps)
        taps = np.arange(dim.kernel) * dim.dilation if reads else access.taps[index]
        lists += (
            np.arange(count) * (dim.stride if reads else access.first.steps[at])
        ).tolist() + taps.tolist()
    return axes + lists


def wrapped_call(commands: Commands, multiplier: Multiplier, chunk: Chunk) -> Callable[..., None]:
    """Stands in for `commands.call`: the command writes the kernel's tables, and then calls it."""
    view, terms, longest = multiplier.view, multiplier.k_loop(chunk), LONGEST_RUN
    if terms.length > longest:
        longest = even_extent(terms.length, longest, UNROLLED)
    windows, rows = math.prod(map(len, chunk.box[FIRST_PIXEL:])), multiplier.shape.rows
    walk, blocks = (rows, 0), ceil_div(windows, rows) * (BLOCK_WORDS + 2 * rows)
    if isinstance(multiplier, depthwise.Multiplier):
        walk, blocks = (0, multiplier.window.advance), windows * depthwise.ROW_WORDS
    runs, axes = RUN_WORDS * view.taps * ceil_div(terms.length, longest), _axes(view, chunk)

    def call(
        kernel: Compiled, operands: Sequence[Strided], record: Sequence[int], loops: list[LoopDim]
    ) -> None:
        *places, size = (
            8 * np.cumsum([len(record), AXES, 2 * windows, 2 * view.taps, runs, blocks])
        ).tolist()
        head = kernel.address, len(view.dims), multiplier.skips, *walk, *terms, longest
        words = *head, _HEAD_WORDS + len(axes), len(record), *places, *axes, *record
        with commands.temporaries():
            own = commands.allocate(size), Strided(ARRAY_DIMS, 0), Strided(TILE_INDEX, 0)
        commands.call(write_tables_and_call(), [*operands[:_FRAME], *own], words, loops)

    return call
