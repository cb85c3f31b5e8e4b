"""im2col through shared memory. A block owns boxes of the columns, and stages the pixels that each shows.

The image is read in its own order and the columns are written in theirs, both in aligned groups, whatever
transposition lies between. Padding is settled on the way in. Each turn of a block asks for one tile's pixels,
writes the tile before while they travel, and then stages them. No window is compiled in.
"""

import functools
from collections.abc import Callable
from typing import Any

from numba.extending import register_jitable

from numcol.core.indexmath import ceil_div, source_pixel
from numcol.cuda.columns.im2col_tiles import GUARD_BYTES, MOST_THREADS, Digit, Header, Lattice, Split, Staged
from numcol.cuda.columns.im2col_tiles_shape import group_size
from numcol.cuda.primitives import dependent_launch, groups, loops, masks
from numcol.cuda.primitives.int32 import Int32, i32, i64
from numcol.cuda.primitives.shared import ROW_BYTES, load_row, store_row
from numcol.cuda.runtime import toolchain
from numcol.cuda.runtime.launch import INDEX_LIMIT
from numcol.cuda.runtime.toolchain import cuda
from numcol.jit import memory, tables
from numcol.jit.divisors import divide
from numcol.jit.primitives import specialised
from numcol.jit.tables import FIRST_RECORD, SOURCE, TARGET, Table, word

_read_header, _read_split = tables.reader(Header, Int32), tables.reader(Split, Int32)
_read_staged, _read_digit = tables.reader(Staged, Int32), tables.reader(Digit, Int32)
_SPLIT_WORDS, _STAGED_WORDS, _DIGIT_WORDS = map(tables.words_in, (Split, Staged, Digit))

# The position on the shared axis of what another axis has led into the padding. No sum brings it back.
_NOWHERE, _FAR_OUT = -INDEX_LIMIT, -INDEX_LIMIT // 2

# Where something is: an offset in global memory, one in shared memory, and a position on the shared axis.
Spot = tuple[int, int, int]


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
def _staged_spot(table: Table, at: int, stop: int, index: int, tile: int) -> Spot:
    """Of a place in the line, or of a row; a pixel's spot is the sum of the two."""
    offset, target, share, inside = i64(0), i32(0), i32(0), True
    while at < stop:
        axis = _read_staged(table, at)
        index, own = divide(index, axis.length)
        pixel = _tile_origin(table, axis.first_split, axis.stop_split, tile)[0] - axis.before
        pixel += _on_lattice(own, axis.in_image)
        if axis.is_shared != 0:
            share = pixel
        else:
            pixel = source_pixel(pixel, axis.size, axis.border)
            inside &= pixel >= 0
        offset, target = offset + pixel * axis.pixel_step, target + _on_lattice(own, axis.in_shared)
        at += _STAGED_WORDS
    return offset, target, share if inside else i32(_NOWHERE)


@register_jitable
def _written_spot(table: Table, at: int, stop: int, index: int) -> tuple[int, int]:
    offset, source = i64(0), i32(0)
    while at < stop:
        digit = _read_digit(table, at)
        index, own = divide(index, digit.length)
        offset += own * digit.cols_step
        source += _on_lattice(digit.start + own * digit.step, digit.in_shared)
        at += _DIGIT_WORDS
    return offset, source


def _stagers(itemsize: int, mirrors: bool) -> tuple[Callable[..., Any], Callable[..., None]]:
    """The functions that ask for a thread's pixels in four rows, and that put those into shared memory."""
    load, repeat, scatter, *_ = groups.groups(itemsize, group_size(itemsize))
    pad = memory.units(itemsize).from_table

    @specialised(itemsize, mirrors)
    def fetch(table: Table, row: int, stop: int, line: Spot, grouped: bool) -> tuple[int, Any]:
        header = _read_header(table, FIRST_RECORD)
        address, target, position = load_row(min(row, stop))
        address, position = address + line[0], position + line[2]
        if mirrors and position > _FAR_OUT:
            pixel = source_pixel(position, header.shared_size, header.shared_border)
            address, position = address + (pixel - position) * header.shared_step, pixel
        wanted = (position >= 0) & (position < header.shared_size)
        return target, load(address, wanted, grouped, repeat(pad(table, FIRST_RECORD)))

    @specialised(itemsize, mirrors)
    def fetch_four(table: Table, row: int, stop: int, line: Spot, grouped: bool) -> Any:
        step = _read_header(table, FIRST_RECORD).staged.height * ROW_BYTES
        first, second = fetch(table, row, stop, line, grouped), fetch(table, row + step, stop, line, grouped)
        return (
            first,
            second,
            fetch(table, row + 2 * step, stop, line, grouped),
            fetch(table, row + 3 * step, stop, line, grouped),
        )

    @specialised(itemsize)
    def scatter_four(rows: Any, targets: Any, grouped: bool) -> None:
        (a, first), (b, second), (c, third), (d, fourth) = rows
        scatter(a, targets, first, grouped)
        scatter(b, targets, second, grouped)
        scatter(c, targets, third, grouped)
        scatter(d, targets, fourth, grouped)

    return fetch_four, scatter_four


def _writer(itemsize: int) -> Callable[..., None]:
    count = group_size(itemsize)
    *_, gather, run, store, store_some = groups.groups(itemsize, count)
    within, get = masks.mask_within(count), loops.queues(2 * count - 1).get
    group_bits, last, narrow = count * itemsize - 1, 2 * count - 2, itemsize < 4

    @specialised(itemsize)
    def write(
        table: Table, cols: int, row: int, rows: int, index: int, sources: Any, aligned: bool, runs: bool
    ) -> None:
        """Writes a thread's group of the line in all its rows. In an aligned row it starts at `index`."""
        box = _read_header(table, FIRST_RECORD).written
        cols += index * itemsize
        stop = row + rows * box.height * ROW_BYTES
        # LLVM unrolls the loop that counts. That helps narrow elements; wide ones would spill registers.
        while rows > 0 if narrow else row < stop:
            offset, base, _ = load_row(row)
            excess = i32(0) if aligned else i32((cols + offset) & group_bits)
            address, shift = cols + offset - excess, excess // itemsize
            value = run(base + get(sources, last) - excess) if runs else gather(base, sources, shift)
            if aligned or shift <= index <= box.length + shift - count:
                store(address, value)
            else:
                store_some(address, value, within(index - shift, 1, box.length))
            row, rows = row + box.height * ROW_BYTES, rows - 1

    return write


@functools.cache
def build(itemsize: int, mirrors: bool) -> Any:
    """`mirrors` is whether padding shows pixels."""
    count, write, (fetch_four, scatter_four) = (
        group_size(itemsize),
        _writer(itemsize),
        _stagers(itemsize, mirrors),
    )
    no_targets, push_target, *_ = loops.queues(count)
    no_sources, push_source, *_ = loops.queues(2 * count - 1)

    @specialised(itemsize)
    def line_sources(table: Table, index: int) -> Any:
        """Where a thread's entries lie in shared memory, and those before them, to which a row that is off
        alignment shifts it. Of a run, only the start."""
        header = _read_header(table, FIRST_RECORD)
        box, runs = header.written, header.runs != 0
        sources, entry = no_sources(), index if runs or header.aligned_writes != 0 else index + 1 - count
        while entry < (index + 1 if runs else index + count):
            inside = max(min(entry, box.length - 1), 0)
            source = _written_spot(table, box.first, box.middle, inside)[1]
            sources, entry = (
                push_source(sources, source + (entry - inside) * itemsize if runs else source),
                entry + 1,
            )
        return sources

    def kernel(table: Table) -> None:
        header = _read_header(table, FIRST_RECORD)
        staged, written = header.staged, header.written
        grouped, aligned, runs = header.grouped_reads != 0, header.aligned_writes != 0, header.runs != 0
        thread, threads = i32(cuda.threadIdx.x), i32(cuda.blockDim.x)
        row = thread
        while row < written.rows:
            offset, source = _written_spot(table, written.middle, written.stop, row)
            store_row(written.row_table + row * ROW_BYTES, offset, source + GUARD_BYTES, 0)
            row += threads
        row, index = divide(thread, written.width)
        index, own_row = index * count, written.row_table + row * ROW_BYTES
        own_rows = ceil_div(written.rows - row, written.height) if row < written.height else i32(0)
        sources = line_sources(table, index)

        staged_row, first = divide(thread, staged.width)
        first = first * count if grouped else first
        targets, entry, line = no_targets(), first + count if grouped else first + 1, (i64(0), i32(0), i32(0))
        while entry > first:  # backwards, so that the spot of the group's first pixel is the one that remains
            entry -= 1
            line = _staged_spot(table, staged.first, staged.middle, entry, i32(0))
            targets = push_target(targets, line[1])

        if not dependent_launch.await_earlier_kernels():
            return
        tile, rows_at, step = i32(cuda.blockIdx.x), staged.row_table, 4 * staged.height * ROW_BYTES
        cols, pending_rows = i64(0), i32(0)
        while tile < header.tiles + i32(cuda.gridDim.x):
            rows = staged.rows if tile < header.tiles else i32(0)
            row, stop = threads - 1 - thread, rows_at + rows * ROW_BYTES
            while row < rows:
                offset, target, share = _staged_spot(table, staged.middle, staged.stop, row, tile)
                store_row(
                    rows_at + row * ROW_BYTES, word(table, SOURCE) + offset, target + GUARD_BYTES, share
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
                if grouped
                else fetch_four(table, row, stop, line, False)
            )
            if aligned and runs:
                write(table, cols, own_row, pending_rows, index, sources, True, True)
            elif aligned:
                write(table, cols, own_row, pending_rows, index, sources, True, False)
            elif runs:
                write(table, cols, own_row, pending_rows, index, sources, False, True)
            else:
                write(table, cols, own_row, pending_rows, index, sources, False, False)
            cuda.syncthreads()
            scatter_four(early, targets, grouped)
            row += step
            while row < stop:
                if grouped:
                    scatter_four(fetch_four(table, row, stop, line, True), targets, True)
                else:
                    scatter_four(fetch_four(table, row, stop, line, False), targets, False)
                row += step
            cols, pending_rows = load_row(stop)[0], own_rows
            tile, rows_at = tile + i32(cuda.gridDim.x), header.row_tables - rows_at

    return toolchain.jit(kernel, MOST_THREADS, blocks=2)
