"""im2col through shared memory. A block owns tiles of the columns, and stages the pixels that each shows.

The image is read in its own order and the columns are written in theirs, both in aligned packets. Padding is
applied while staging. In each turn a block starts one tile's loads, writes the previous tile meanwhile, and
then stages what it has loaded. No window is compiled in.
"""

import functools
from collections.abc import Callable
from typing import Any

from numba.extending import register_jitable

from numcol.core.indexmath import ceil_div, source_pixel
from numcol.cuda.columns.im2col_tiles import (
    GUARD_BYTES,
    MOST_THREADS,
    Header,
    Polyphase,
    Split,
    StagedAxis,
    WrittenAxis,
)
from numcol.cuda.columns.im2col_tiles_shape import packet_size
from numcol.cuda.primitives import dependent_launch, loops, packets
from numcol.cuda.primitives.int32 import Int32, i32, i64
from numcol.cuda.primitives.shared import ROW_BYTES, load_row, store_row
from numcol.cuda.runtime.launch import INDEX_LIMIT
from numcol.cuda.runtime.toolchain import cuda, jit
from numcol.jit import memory
from numcol.jit.primitives import specialised
from numcol.jit.tables import FIRST_RECORD, SOURCE, TARGET, Table, coordinate, divide, reader, word, words_in

_read_header, _read_split = reader(Header, Int32, FIRST_RECORD), reader(Split, Int32)
_read_staged, _read_written = reader(StagedAxis, Int32), reader(WrittenAxis, Int32)
_SPLIT_WORDS, _STAGED_WORDS, _WRITTEN_WORDS = map(words_in, (Split, StagedAxis, WrittenAxis))

# A row that is padding along another axis gets this position on the cut axis. No sum brings it back.
_NOWHERE, _FAR_OUT = -INDEX_LIMIT, -INDEX_LIMIT // 2

# An offset in global memory, one in shared memory, and a position on the cut axis.
Place = tuple[int, int, int]


@register_jitable
def _polyphase_offset(index: int, layout: Polyphase) -> int:
    jumps, phase = divide(index, layout.phases)
    return jumps * layout.jump + phase * layout.step


@register_jitable
def _tile_origin(table: Table, at: int, stop: int, tile: int) -> tuple[int, int]:
    """A tile's first position and its offset in the columns, summed over some splits."""
    position, offset = i32(0), i64(0)
    while at < stop:
        split = _read_split(table, at)
        start = min(coordinate(tile, split.tiles) * split.extent, split.last)
        position, offset = position + start * split.position_step, offset + start * split.cols_step
        at += _SPLIT_WORDS
    return position, offset


@register_jitable
def _staged_place(table: Table, at: int, stop: int, index: int, tile: int) -> Place:
    """Of an index of the line, or of a row. A pixel's `Place` is the sum of the two."""
    offset, target, position, inside = i64(0), i32(0), i32(0), True
    while at < stop:
        axis = _read_staged(table, at)
        index, own = divide(index, axis.length)
        pixel = _tile_origin(table, axis.first_split, axis.stop_split, tile)[0] - axis.before
        pixel += _polyphase_offset(own, axis.in_image)
        if axis.is_cut != 0:
            position = pixel
        else:
            pixel = source_pixel(pixel, axis.size, axis.border)
            inside &= pixel >= 0
        offset, target = offset + pixel * axis.pixel_step, target + _polyphase_offset(own, axis.in_shared)
        at += _STAGED_WORDS
    return offset, target, position if inside else i32(_NOWHERE)


@register_jitable
def _written_place(table: Table, at: int, stop: int, index: int) -> tuple[int, int]:
    offset, source = i64(0), i32(0)
    while at < stop:
        dim = _read_written(table, at)
        index, own = divide(index, dim.length)
        offset += own * dim.cols_step
        source += _polyphase_offset(dim.start + own * dim.step, dim.in_shared)
        at += _WRITTEN_WORDS
    return offset, source


def _stagers(itemsize: int, mirrors: bool) -> tuple[Callable[..., Any], Callable[..., None]]:
    """The functions that load a thread's pixels of four rows, and that store those in shared memory."""
    load, repeat, scatter, *_ = packets.accesses(itemsize, packet_size(itemsize))
    pad = memory.units(itemsize).from_table

    @specialised(itemsize, mirrors)
    def fetch(table: Table, row: int, stop: int, line: Place, whole: bool) -> tuple[int, Any]:
        header = _read_header(table)
        address, target, position = load_row(min(row, stop))
        address, position = address + line[0], position + line[2]
        if mirrors and position > _FAR_OUT:
            pixel = source_pixel(position, header.cut_size, header.cut_border)
            address, position = address + (pixel - position) * header.cut_step, pixel
        wanted = (position >= 0) & (position < header.cut_size)
        return target, load(address, wanted, whole, repeat(pad(table, FIRST_RECORD)))

    @specialised(itemsize, mirrors)
    def fetch_four(table: Table, row: int, stop: int, line: Place, whole: bool) -> Any:
        step = _read_header(table).staged.height * ROW_BYTES
        first = fetch(table, row, stop, line, whole)
        second = fetch(table, row + step, stop, line, whole)
        third = fetch(table, row + 2 * step, stop, line, whole)
        return first, second, third, fetch(table, row + 3 * step, stop, line, whole)

    @specialised(itemsize)
    def scatter_four(rows: Any, targets: Any, whole: bool) -> None:
        (a, first), (b, second), (c, third), (d, fourth) = rows
        scatter(a, targets, first, whole)
        scatter(b, targets, second, whole)
        scatter(c, targets, third, whole)
        scatter(d, targets, fourth, whole)

    return fetch_four, scatter_four


def _writer(itemsize: int) -> Callable[..., None]:
    count = packet_size(itemsize)
    *_, gather, load_run, store, store_some = packets.accesses(itemsize, count)
    within, get = loops.mask_within(count), loops.queues(2 * count - 1).get
    packet_bits, last, narrow = count * itemsize - 1, 2 * count - 2, itemsize < 4

    @specialised(itemsize)
    def write(
        table: Table,
        cols: int,
        row: int,
        rows: int,
        index: int,
        sources: Any,
        aligned: bool,
        contiguous: bool,
    ) -> None:
        """Writes a thread's packet of the line in all its rows. In an aligned row it starts at `index`."""
        box = _read_header(table).written
        cols += index * itemsize
        stop = row + rows * box.height * ROW_BYTES
        # LLVM unrolls only the counted form, which helps narrow elements and would spill wide ones.
        while rows > 0 if narrow else row < stop:
            offset, base, _ = load_row(row)
            excess = i32(0) if aligned else i32((cols + offset) & packet_bits)
            address, shift = cols + offset - excess, excess // itemsize
            value = (
                load_run(base + get(sources, last) - excess) if contiguous else gather(base, sources, shift)
            )
            if aligned or shift <= index <= box.length + shift - count:
                store(address, value)
            else:
                store_some(address, value, within(index - shift, 1, box.length))
            row, rows = row + box.height * ROW_BYTES, rows - 1

    return write


@functools.cache
def build(itemsize: int, mirrors: bool) -> Any:
    """`mirrors` is whether padding shows pixels."""
    count, write = packet_size(itemsize), _writer(itemsize)
    fetch_four, scatter_four = _stagers(itemsize, mirrors)
    no_targets, push_target, *_ = loops.queues(count)
    no_sources, push_source, *_ = loops.queues(2 * count - 1)

    @specialised(itemsize)
    def line_sources(table: Table, index: int) -> Any:
        """The offsets in shared memory of a thread's entries, and of those before them, which it writes in a
        misaligned row. For a contiguous packet, only the first."""
        header = _read_header(table)
        box, contiguous = header.written, header.contiguous != 0
        sources = no_sources()
        entry = index if contiguous or header.aligned_writes != 0 else index + 1 - count
        while entry < (index + 1 if contiguous else index + count):
            inside = max(min(entry, box.length - 1), 0)
            source = _written_place(table, box.first, box.middle, inside)[1]
            sources = push_source(sources, source + (entry - inside) * itemsize if contiguous else source)
            entry += 1
        return sources

    def kernel(table: Table) -> None:
        header = _read_header(table)
        staged, written = header.staged, header.written
        whole, aligned = header.packet_reads != 0, header.aligned_writes != 0
        contiguous = header.contiguous != 0
        thread, threads = i32(cuda.threadIdx.x), i32(cuda.blockDim.x)
        row = thread
        while row < written.rows:
            offset, source = _written_place(table, written.middle, written.stop, row)
            store_row(written.row_table + row * ROW_BYTES, offset, source + GUARD_BYTES, 0)
            row += threads
        row, index = divide(thread, written.width)
        index, own_row = index * count, written.row_table + row * ROW_BYTES
        own_rows = ceil_div(written.rows - row, written.height) if row < written.height else i32(0)
        sources = line_sources(table, index)

        staged_row, first = divide(thread, staged.width)
        first = first * count if whole else first
        targets, entry = no_targets(), first + count if whole else first + 1
        line = i64(0), i32(0), i32(0)
        while entry > first:  # backwards, so that `line` ends at the packet's first pixel
            entry -= 1
            line = _staged_place(table, staged.first, staged.middle, entry, i32(0))
            targets = push_target(targets, line[1])

        if not dependent_launch.await_earlier_kernels():
            return
        tile, rows_at, step = i32(cuda.blockIdx.x), staged.row_table, 4 * staged.height * ROW_BYTES
        cols, pending_rows = i64(0), i32(0)
        while tile < header.tiles + i32(cuda.gridDim.x):
            rows = staged.rows if tile < header.tiles else i32(0)
            row, stop = threads - 1 - thread, rows_at + rows * ROW_BYTES
            while row < rows:
                offset, target, position = _staged_place(table, staged.middle, staged.stop, row, tile)
                store_row(
                    rows_at + row * ROW_BYTES, word(table, SOURCE) + offset, target + GUARD_BYTES, position
                )
                row += threads
            if thread == 0:  # the row past the last stages nothing, and says where the tile goes
                origin = (
                    header.cols_start + _tile_origin(table, header.first_split, header.stop_split, tile)[1]
                )
                store_row(stop, word(table, TARGET) + origin, -1, _NOWHERE)
            cuda.syncthreads()
            row = rows_at + staged_row * ROW_BYTES if staged_row < staged.height else stop
            # The flags are passed as constants, so that each call is compiled for its own case.
            early = (
                fetch_four(table, row, stop, line, True)
                if whole
                else fetch_four(table, row, stop, line, False)
            )
            if aligned and contiguous:
                write(table, cols, own_row, pending_rows, index, sources, True, True)
            elif aligned:
                write(table, cols, own_row, pending_rows, index, sources, True, False)
            elif contiguous:
                write(table, cols, own_row, pending_rows, index, sources, False, True)
            else:
                write(table, cols, own_row, pending_rows, index, sources, False, False)
            cuda.syncthreads()
            scatter_four(early, targets, whole)
            row += step
            while row < stop:
                if whole:
                    scatter_four(fetch_four(table, row, stop, line, True), targets, True)
                else:
                    scatter_four(fetch_four(table, row, stop, line, False), targets, False)
                row += step
            cols, pending_rows = load_row(stop)[0], own_rows
            tile, rows_at = tile + i32(cuda.gridDim.x), header.row_tables - rows_at

    return jit(kernel, MOST_THREADS, blocks=2)
