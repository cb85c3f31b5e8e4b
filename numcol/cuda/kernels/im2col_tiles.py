"""im2col through shared memory. A block owns a box of the columns, and stages the pixels that it shows.

The image is read in its own order and the columns are written in theirs, both in aligned groups, whatever
transposition lies between. Padding is settled on the way in. Only the element size is compiled in.
"""

import functools
from collections.abc import Callable
from typing import Any

from numba.extending import register_jitable

from numcol import memory, tables
from numcol.cuda import ptx, toolchain
from numcol.cuda.im2col_tiles import (
    MOST_THREADS,
    ROW_BYTES,
    Digit,
    Header,
    Lattice,
    Split,
    Staged,
    group_size,
)
from numcol.cuda.int32 import Int32, i32, i64
from numcol.cuda.ptx import load_shared_word, store_shared_word
from numcol.cuda.toolchain import cuda
from numcol.indexmath import divide, source_pixel
from numcol.primitives import specialised
from numcol.tables import FIRST_RECORD, SOURCE, TARGET, Table, word

_read_header, _read_split, _read_staged, _read_digit = (
    tables.reader(record, Int32) for record in (Header, Split, Staged, Digit)
)
_SPLIT_WORDS, _STAGED_WORDS, _DIGIT_WORDS = map(tables.words_in, (Split, Staged, Digit))

# A *spot* is one word: an offset in global memory, a flag for the padding, and an offset in shared memory.
_SHARED_BITS, _PADDING, _GLOBAL_SHIFT = 0xFFFF, 0x10000, 17


@register_jitable
def _on_lattice(index: int, lattice: Lattice) -> int:
    jumps, phase = divide(index, lattice.phases)
    return jumps * lattice.jump + phase * lattice.step


@register_jitable
def _tile_origin(table: Table, at: int, stop: int, tile: int) -> tuple[int, int]:
    """A tile's first position and its offset in the columns, summed over some splits."""
    position, offset = i32(0), i64(0)
    while at < stop:
        split = _read_split(table, at)
        start = min(divide(divide(tile, split.place)[0], split.tiles)[1] * split.extent, split.last)
        position, offset = position + start * split.position_step, offset + start * split.cols_step
        at += _SPLIT_WORDS
    return position, offset


@register_jitable
def _staged_spot(table: Table, at: int, stop: int, index: int, tile: int) -> int:
    spot, signs = i64(0), i32(0)
    while at < stop:
        axis = _read_staged(table, at)
        index, own = divide(index, axis.count)
        origin = _tile_origin(table, axis.first_split, axis.stop_split, tile)[0] - axis.before
        pixel = source_pixel(origin + _on_lattice(own, axis.in_image), axis.size, axis.border)
        spot += (pixel * axis.pixel_step << _GLOBAL_SHIFT) + _on_lattice(own, axis.in_shared)
        signs |= pixel
        at += _STAGED_WORDS
    return spot + (_PADDING if signs < 0 else 0)


@register_jitable
def _written_spot(table: Table, at: int, stop: int, index: int) -> int:
    spot = i64(0)
    while at < stop:
        digit = _read_digit(table, at)
        index, own = divide(index, digit.count)
        spot += (own * digit.cols_step << _GLOBAL_SHIFT) + _on_lattice(
            digit.start + own * digit.step, digit.in_shared
        )
        at += _DIGIT_WORDS
    return spot


def _stager(itemsize: int, count: int) -> Callable[[Table, int, int], None]:
    load, repeat, scatter, *_ = ptx.groups(itemsize, count)
    no_offsets, push, *_ = ptx.registers(count)
    pad = memory.units(itemsize).from_table

    @specialised(itemsize, count)
    def stage(table: Table, tile: int, thread: int) -> None:
        """Copies a thread's groups of the line, in all its rows, to shared memory."""
        box = _read_header(table, FIRST_RECORD).staged
        first_row, index = divide(thread, box.width)
        index *= count
        filler, step = repeat(pad(table, FIRST_RECORD)), box.height * ROW_BYTES
        last = box.row_table + (box.rows - 1) * ROW_BYTES
        while index < box.length and first_row < box.height:
            spot = _staged_spot(table, box.first, box.middle, index, tile)
            image, outside = word(table, SOURCE) + (spot >> _GLOBAL_SHIFT), i32(spot & _PADDING)
            offsets = push(no_offsets(), i32(spot & _SHARED_BITS))
            if count > 1:  # a group lies along the innermost axis
                axis = _read_staged(table, box.first)
                own = divide(index, axis.count)[1]
                start = i32(spot & _SHARED_BITS) - _on_lattice(own, axis.in_shared)
                for lane in range(1, count):
                    offsets = push(offsets, start + _on_lattice(own + i32(lane), axis.in_shared))

            def fetch(row: int) -> tuple[int, Any]:
                place = load_shared_word(min(row, last))
                low = i32(place & (_PADDING | _SHARED_BITS))
                skipped = (low | outside) >= _PADDING or row > last  # noqa: B023
                return low & _SHARED_BITS, filler if skipped else load(image + (place >> _GLOBAL_SHIFT))  # noqa: B023

            row = box.row_table + first_row * ROW_BYTES
            while row <= last:  # four loads are in flight before the first is awaited
                a, b, c, d = fetch(row), fetch(row + step), fetch(row + 2 * step), fetch(row + 3 * step)
                scatter(a[0], offsets, a[1])
                if row + step <= last:
                    scatter(b[0], offsets, b[1])
                if row + 2 * step <= last:
                    scatter(c[0], offsets, c[1])
                if row + 3 * step <= last:
                    scatter(d[0], offsets, d[1])
                row += 4 * step
            index += box.width.value * count

    return stage


@functools.cache
def build(itemsize: int) -> Any:
    count = group_size(itemsize)
    stage_singly, stage_in_groups = _stager(itemsize, 1), _stager(itemsize, count)
    *_, gather, store, store_some = ptx.groups(itemsize, count)
    no_offsets, push, *_ = ptx.registers(2 * count - 1)
    within = ptx.mask_within(count)

    @specialised(itemsize)
    def write(table: Table, tile: int, first_row: int, index: int, offsets: Any) -> None:
        """Writes a thread's group of the line, which starts at `index` if the row is aligned, in all its rows."""
        header = _read_header(table, FIRST_RECORD)
        box = header.written
        cols = word(table, TARGET) + header.cols_start + index * itemsize
        cols += _tile_origin(table, header.first_split, header.stop_split, tile)[1]
        row, stop = box.row_table + first_row * ROW_BYTES, box.row_table + box.rows * ROW_BYTES
        if header.aligned_writes != 0:
            while row < stop:
                spot = load_shared_word(row)
                store(cols + (spot >> _GLOBAL_SHIFT), gather(i32(spot & _SHARED_BITS), offsets, 0))
                row += box.height * ROW_BYTES
        while row < stop:
            spot = load_shared_word(row)
            address = cols + (spot >> _GLOBAL_SHIFT)
            excess = i32(address & (count * itemsize - 1))
            shift = excess // itemsize
            value = gather(i32(spot & _SHARED_BITS), offsets, shift)
            if shift <= index <= box.length + shift - count:
                store(address - excess, value)
            else:
                store_some(address - excess, value, within(index - shift, 1, box.length))
            row += box.height * ROW_BYTES

    def kernel(table: Table) -> None:
        header = _read_header(table, FIRST_RECORD)
        staged, written = header.staged, header.written
        thread, threads = i32(cuda.threadIdx.x), i32(cuda.blockDim.x)
        row = thread
        while row < written.rows:
            store_shared_word(
                written.row_table + row * ROW_BYTES, _written_spot(table, written.middle, written.stop, row)
            )
            row += threads
        # A row that is off alignment shifts every group back, so a thread also knows the entries before its own.
        first_row, index = divide(thread, written.width)
        index *= count
        offsets, entry = no_offsets(), index if header.aligned_writes != 0 else index + 1 - count
        while entry < index + count:
            spot = _written_spot(table, written.first, written.middle, max(min(entry, written.length - 1), 0))
            offsets = push(offsets, i32(spot & _SHARED_BITS))
            entry += 1

        tile = i32(cuda.blockIdx.x)
        while tile < header.tiles:
            row = thread
            while row < staged.rows:
                spot = _staged_spot(table, staged.middle, staged.stop, row, tile)
                store_shared_word(staged.row_table + row * ROW_BYTES, spot)
                row += threads
            cuda.syncthreads()
            if header.grouped_reads != 0:
                stage_in_groups(table, tile, thread)
            else:
                stage_singly(table, tile, thread)
            cuda.syncthreads()
            if first_row < written.height:
                write(table, tile, first_row, index, offsets)
            tile += i32(cuda.gridDim.x)

    return toolchain.jit(kernel, MOST_THREADS, blocks=3 if itemsize <= 2 else 2)
