"""Runs a filter's tiles. It learns their places as it goes, so a new image size takes little planning.

A stage works through its tile a *group* of rows at a time. It stages the group's pixels, converted and
padded, unless it can read them in place. The last stage writes the result, or sums that *calls* then finish.
This code knows no dtype: it calls microkernels by address, with their records in a scratch *frame*.
"""

import functools
from typing import NamedTuple

from numba.extending import register_jitable

from numcol.core import indexmath
from numcol.core.indexmath import EDGE, ceil_div
from numcol.cpu.conv.common.elementwise import OWN_LOOPS, SIDE
from numcol.cpu.runtime.compiler import Compiled, call_address, compile_function, on_words
from numcol.jit import memory, tables
from numcol.jit.tables import word
from numcol.ops.program import WEIGHT, WORKSPACE

# Words of the scratch memory: the tile's (first, count) along three axes, the lengths that a `Call` may
# loop over, and each buffer's address. The scratch memory itself is the buffer WORKSPACE.
ONE, CHANNELS, PIXELS, NUMBERS, ROW_COUNT, FIRST_BASE = range(6, 12)
FIRST_LENGTH = 3  # among the microkernel's cursors: those of the planes, the rows and the line
# In the frame, past a converter's words: the first position to stage, and the count.
_LINE_PART = 2 + 3 * OWN_LOOPS


class Header(NamedTuple):
    """Here and below, a list is where it starts in the table, and where it stops."""

    tiles: int
    buffers: int
    frame: int
    channels: int
    itemsize: int  # of the sums
    cuts: int
    cuts_stop: int
    stages: int
    stages_stop: int
    calls: int
    calls_stop: int
    by_line: int  # whether the calls take one line at a time


class Cut(NamedTuple):
    """An axis of the grid of tiles, the line first. It is followed by each buffer's step."""

    windows: int
    tiles: int
    unit: int  # of a tile's windows


class StageDim(NamedTuple):
    cut: int
    advance: int  # the first position is first * advance - before
    before: int
    scale: int  # there are count * scale + extra outputs
    extra: int
    stride: int
    span: int
    size: int
    border: int
    source_step: int
    staged_step: int
    target_step: int
    group: int


class Way(NamedTuple):
    """A microkernel, and where its record is."""

    kernel: int = 0
    record: int = 0


class Stage(NamedTuple):
    """Its rows are the axis along which a block's sums may lie, which can be the problem's planes."""

    planes: StageDim
    rows: StageDim
    line: StageDim
    channel_step: int
    phase_step: int
    source: int  # a buffer
    source_offset: int
    target: int
    target_offset: int
    staged: int
    cleared: int  # so many numbers there, since stale bits may be subnormal, which is slow
    converter: int
    pad: int
    from_staged: Way
    in_place: Way  # if there is one
    least_width: int  # of a block, in pixels
    finishes: int
    weight_converter: int
    weight_record: int
    first_weight: int
    weights: int


class _Parts(NamedTuple):
    """The addresses of the functions below. Compiled apart, they take less time than as one."""

    run_stage: int
    stage_group: int
    stage_rows: int
    finish: int


class Call(NamedTuple):
    """Of an elementwise microkernel. It is followed by an `Operand` for the target and for each source."""

    kernel: int
    operands: int
    inner: int  # the lengths of its loops
    middle: int
    outer: int


class Operand(NamedTuple):
    buffer: int
    offset: int
    plane_step: int
    row_step: int
    inner: int  # its steps in those loops
    middle: int
    outer: int


_read_header, _read_cut, _read_stage = tables.reader(Header), tables.reader(Cut), tables.reader(Stage)
_read_call, _read_operand, _read_parts = tables.reader(Call), tables.reader(Operand), tables.reader(_Parts)
_CUT_WORDS, _STAGE_WORDS, _CALL_WORDS, _OPERAND_WORDS = map(tables.words_in, (Cut, Stage, Call, Operand))
_put = on_words(memory.emit_store)


def frame_words(buffers: int) -> int:
    """A call has at most an operand for each buffer: its cursor, and its steps."""
    return (1 + OWN_LOOPS) * (1 + buffers)


@register_jitable
def _set(words: int, at: int, first: int, second: int, third: int) -> None:
    _put(words + 8 * at, first)
    _put(words + 8 * at + 8, second)
    _put(words + 8 * at + 16, third)


@register_jitable
def _run_of(position: int, stride: int, most: int, size: int, border: int) -> tuple[int, int, int]:
    """The evenly spaced pixels that the positions from this one on show: the first, their step and count."""
    pixel = indexmath.source_pixel(position, size, border)
    if border > EDGE:
        period = indexmath.border_period(size, border)
        position = indexmath.cycle(position, period)
        step, stop = (stride, size) if position < size else (-stride, period)
    elif position >= size:
        return pixel, 0, most
    else:
        step, stop = (0, 0) if position < 0 else (stride, size)
    return pixel, step, min(most, stop - position if stride == 1 else ceil_div(stop - position, stride))


def _stage_rows(table: int, at: int, frame: int, target: int, source: int, step: int, count: int) -> None:
    """Of `count` rows, `step` apart, or of the pad value if `source` is 0. The frame has the line's part."""
    header, stage = _read_header(table, 0), _read_stage(table, at)
    line, channels, size = stage.line, header.channels, header.itemsize
    start, length = word(frame, _LINE_PART), word(frame, _LINE_PART + 1)
    for phase in range(line.stride):
        done = 0
        while done < length:
            position = start + phase + done * line.stride
            pixel, spacing, pixels = _run_of(position, line.stride, length - done, line.size, line.border)
            first, across, down = source + pixel * line.source_step, stage.channel_step, step
            along = spacing * line.source_step
            if pixel < 0 or source == 0:
                first, across, down, along = table + 8 * stage.pad, 0, 0, 0
            _set(frame, 0, target + phase * stage.phase_step + done * line.staged_step, first, 0)
            if channels == 1 or along == channels * across:
                _set(frame, 2, pixels * channels, size, along if channels == 1 else across)
                _set(frame, 5, count, stage.rows.staged_step, down)
                _set(frame, 8, 1, 0, 0)
            else:
                _set(frame, 2 if channels >= SIDE else 5, channels, size, across)
                _set(frame, 5 if channels >= SIDE else 2, pixels, line.staged_step, along)
                _set(frame, 8, count, stage.rows.staged_step, down)
            call_address(stage.converter, frame + 16, frame)
            done += pixels


def _finish(table: int, scratch: int, plane: int, planes: int, row: int, rows: int) -> None:
    header = _read_header(table, 0)
    frame = scratch + header.frame
    _put(scratch + 8 * ROW_COUNT, 1 if header.by_line else rows)
    for down in range(planes):
        for along in range(rows if header.by_line else 1):
            at = header.calls
            while at < header.calls_stop:
                call = _read_call(table, at)
                record, each, at = frame + 8 * call.operands, 8 * (1 + call.operands), at + _CALL_WORDS
                _put(record, word(scratch, call.inner))
                _put(record + each, word(scratch, call.middle))
                _put(record + 2 * each, word(scratch, call.outer))
                for index in range(call.operands):
                    operand, at = _read_operand(table, at), at + _OPERAND_WORDS
                    address = word(scratch, FIRST_BASE + operand.buffer) + operand.offset
                    if operand.buffer != WORKSPACE:
                        address += plane * operand.plane_step + row * operand.row_step
                    _put(frame + 8 * index, address + down * operand.plane_step + along * operand.row_step)
                    _put(record + 8 + 8 * index, operand.inner)
                    _put(record + each + 8 + 8 * index, operand.middle)
                    _put(record + 2 * each + 8 + 8 * index, operand.outer)
                call_address(call.kernel, record, frame)


@register_jitable
def _extent(scratch: int, dim: StageDim) -> tuple[int, int]:
    """The tile's first position, and its outputs."""
    first, count = word(scratch, 2 * dim.cut), word(scratch, 2 * dim.cut + 1)
    return first * dim.advance - dim.before, count * dim.scale + dim.extra


@register_jitable
def _reach(dim: StageDim, outputs: int) -> int:
    return indexmath.reach(outputs, dim.span, dim.stride, 1)


@register_jitable
def _is_inside(dim: StageDim, position: int, outputs: int) -> bool:
    return position >= 0 and position + _reach(dim, outputs) <= dim.size


def _stage_group(
    table: int, at: int, scratch: int, z: int, deep: int, y: int, tall: int, stage_rows: int
) -> None:
    """For so many outputs from the positions (z, y) on."""
    stage, frame = _read_stage(table, at), scratch + _read_header(table, 0).frame
    planes, rows, first = (
        stage.planes,
        stage.rows,
        word(scratch, FIRST_BASE + stage.source) + stage.source_offset,
    )
    for index in range(_reach(planes, deep)):
        plane, done = indexmath.source_pixel(z + index, planes.size, planes.border), 0
        while done < _reach(rows, tall):
            row, step, count = _run_of(y + done, 1, _reach(rows, tall) - done, rows.size, rows.border)
            source = (
                0 if plane < 0 or row < 0 else first + plane * planes.source_step + row * rows.source_step
            )
            target = scratch + stage.staged + index * planes.staged_step + done * rows.staged_step
            call_address(stage_rows, table, at, frame, target, source, step * rows.source_step, count)
            done += count


@register_jitable
def _interior(stage: Stage, position: int, width: int) -> tuple[int, int]:
    """The outputs of a line that are read in place. What is left at either end holds a block too."""
    low, high = -position, stage.line.size - stage.line.span + 1 - position
    low = max(low, stage.least_width) if low > 0 else 0
    high = min(high, width - stage.least_width) if high < width else width
    return (low, high) if stage.in_place.kernel and high - low >= stage.least_width else (width, width)


def _run_stage(table: int, at: int, scratch: int, parts: int) -> None:
    header, stage, calls = _read_header(table, 0), _read_stage(table, at), _read_parts(parts, 0)
    planes, rows, line, frame = stage.planes, stage.rows, stage.line, scratch + header.frame
    (z_start, depth), (y_start, height) = _extent(scratch, planes), _extent(scratch, rows)
    x, width = _extent(scratch, line)
    low, high = _interior(stage, x, width)
    _set(scratch, CHANNELS, header.channels, width, width * header.channels)
    for plane in range(0, depth, planes.group):
        for row in range(0, height, rows.group):
            z, y = z_start + plane * planes.stride, y_start + row * rows.stride
            deep, tall = min(planes.group, depth - plane), min(rows.group, height - row)
            is_inside, done = _is_inside(planes, z, deep) & _is_inside(rows, y, tall), 0
            target = word(scratch, FIRST_BASE + stage.target) + stage.target_offset
            if not stage.finishes:
                target += plane * planes.target_step + row * rows.target_step
            while done < width:
                if is_inside and done == low:
                    way, stop = stage.in_place, high
                    source = word(scratch, FIRST_BASE + stage.source) + stage.source_offset
                    source += z * planes.source_step + y * rows.source_step + (x + done) * line.source_step
                else:
                    way, stop = stage.from_staged, low if is_inside and done < low else width
                    source = scratch + stage.staged
                    _set(frame, _LINE_PART, x + done, stop - done + (line.span - 1) // line.stride, 0)
                    call_address(calls.stage_group, table, at, scratch, z, deep, y, tall, calls.stage_rows)
                _set(frame, 0, target + done * line.target_step, source, scratch + stage.weights)
                _set(frame, FIRST_LENGTH, deep, tall, (stop - done) * header.channels)
                call_address(way.kernel, table + 8 * way.record, frame)
                done = stop
            if stage.finishes:
                call_address(calls.finish, table, scratch, plane, deep, row, tall)


def _run(table: int, addresses: int, parts: int, _: int, scratch: int, thread: int, threads: int) -> None:
    header, weights = _read_header(table, 0), 0
    frame, bases = scratch + header.frame, scratch + 8 * FIRST_BASE
    _put(scratch + 8 * ONE, 1)
    for tile in range(header.tiles * thread // threads, header.tiles * (thread + 1) // threads):
        for buffer in range(header.buffers):
            _put(bases + 8 * buffer, scratch if buffer == WORKSPACE else word(addresses, buffer))
        rest, axis = tile, 2
        for at in range(header.cuts, header.cuts_stop, _CUT_WORDS + header.buffers):
            cut = _read_cut(table, at)
            index, rest, units = rest % cut.tiles, rest // cut.tiles, cut.windows // cut.unit
            first = index if units == cut.tiles else units * index // cut.tiles
            if axis >= 0:
                stop = cut.windows if index + 1 == cut.tiles else units * (index + 1) // cut.tiles * cut.unit
                _put(scratch + 16 * axis, first * cut.unit)
                _put(scratch + 16 * axis + 8, stop - first * cut.unit)
            for buffer in range(header.buffers):
                moved = first * cut.unit * word(table, at + _CUT_WORDS + buffer)
                _put(bases + 8 * buffer, word(bases, buffer) + moved)
            axis -= 1
        for at in range(header.stages, header.stages_stop, _STAGE_WORDS):
            stage = _read_stage(table, at)
            if word(bases, WEIGHT) != weights:
                _set(frame, 0, scratch + stage.weights, word(bases, WEIGHT) + stage.first_weight, 0)
                call_address(stage.weight_converter, table + 8 * stage.weight_record, frame)
            if weights == 0:
                _set(frame, 0, scratch + stage.staged, table + 8 * stage.pad, stage.cleared)
                _set(frame, 3, header.itemsize, 0, 1)
                _set(frame, 6, 0, 0, 1)
                call_address(stage.converter, frame + 16, frame)
            call_address(_read_parts(parts, 0).run_stage, table, at, scratch, parts)
        weights = word(bases, WEIGHT)


@functools.cache
def compiled() -> list[Compiled]:
    """The kernel, and then the parts whose addresses it is called with."""
    return [
        compile_function(each, light=True) for each in (_run, _run_stage, _stage_group, _stage_rows, _finish)
    ]
