"""Stores 16-bit results by TMA: a warpgroup puts its 64 rows into shared memory, and a thread sends them.

They lie there in panels of swizzled lines, which run along the columns, or else along the rows. The same
thread has TMA fetch a residual into the same place, while the tile is multiplied.
"""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

from numba import types

from numcol.core.indexmath import ceil_div
from numcol.cuda.conv.epilogue_device import read_outputs, read_target, writer
from numcol.cuda.conv.igemm.bulk_store import PANEL
from numcol.cuda.conv.igemm.fragments_device import Corner, Shape, row_keeper, row_of
from numcol.cuda.conv.igemm.loader_device import TileAt, swizzled
from numcol.cuda.conv.igemm.ring import COLUMNS_AT, FETCHED_AT, buffers_at, bulk_buffers, bulk_bytes
from numcol.cuda.conv.igemm.tensor_maps import MAP_WORDS
from numcol.cuda.conv.records import (
    ALONG_ROWS,
    FETCHED,
    LINE,
    SHARED,
    TARGET_WORDS,
    WARPGROUP_ROWS,
    GemmConfig,
    Storing,
)
from numcol.cuda.primitives import tensor_cores, tma, vectors
from numcol.cuda.primitives.int32 import Int32, constants, i32
from numcol.cuda.primitives.loops import no_op, registers, repeated, unrolled
from numcol.jit.primitives import inlined
from numcol.jit.tables import Divisor, Table, divide, reader, word
from numcol.ops.algorithm import address_count

_read_divisor = reader(Divisor, Int32)
_THREADS = 128  # of a warpgroup
_PANEL_BYTES = WARPGROUP_ROWS * LINE


@functools.cache
def _sharer(
    storing: Storing, columns: int, array: int = 1
) -> tuple[Callable[..., None], Callable[..., None]]:
    """For the `SHARED` operands from `array` on, whose rows follow each other. The first function copies them
    in, and the second makes their offsets the places of a column."""
    if SHARED not in storing.access[array:]:
        return no_op, no_op
    array = storing.access.index(SHARED, array)
    (share_others, locate_others), at = _sharer(storing, columns, array + 1), storing.first_record
    itemsize, slot = storing.output_stage.operands[array - 1].itemsize, address_count(array - 1)
    (load, _, _, store_shared), new_unit = vectors.accesses(itemsize, 1), vectors.unit_registers(itemsize, 1)
    target_at, row_bytes = storing.targets_at + array * TARGET_WORDS, columns * itemsize
    turns = ceil_div(columns, _THREADS)

    @inlined(storing, columns, array)
    def share(table: Table, corner: Corner, thread: int, row_at: int) -> None:
        target, unit = read_target(table, target_at), new_unit()
        first = word(table, slot) + target.start + corner.group * target.group_step
        for turn in unrolled(turns):
            own = thread + turn * _THREADS
            wanted = corner.left + own < read_outputs(table, at).columns
            load(unit, 0, first + (corner.left + own) * target.column_step, wanted & (own < columns))
            if own < columns:
                store_shared(unit, 0, row_at + own * itemsize)
        share_others(table, corner, thread, row_at + row_bytes)

    @inlined(storing, columns, array)
    def locate(offsets: list[int], own: int, row_at: int) -> None:
        offsets[array] = row_at + own * itemsize
        locate_others(offsets, own, row_at + row_bytes)

    return share, locate


@functools.cache
def _putter(storing: Storing, size: int, count: int) -> Callable[[int, Any], None]:
    """Its function applies the epilogue to a warp's 16 rows by 16 columns, one of `count` such. Buffers have
    this `size`."""
    at, along_rows = storing.first_record, storing.exchange == ALONG_ROWS
    fetches = storing.access.count(FETCHED)
    (new_offsets, *_, encode, is_output), (keep_row, _, join) = writer(storing), row_keeper(storing)
    new_pair = vectors.number_registers(storing.output_stage.accumulator, 2)
    new_results, new_blocks = vectors.unit_registers(2, 2 + 2 * fetches), vectors.unit_registers(2, 8)
    load_blocks, store_blocks = (
        tensor_cores.matrix_loader(along_rows, 2),
        tensor_cores.matrix_storer(along_rows),
    )
    has_operands, (_, locate) = bool(storing.output_stage.operands), _sharer(storing, 16 * count)

    @inlined(along_rows)
    def place(index: int, lane: int, corner: Corner) -> int:
        row, column = corner.first % WARPGROUP_ROWS + (lane & 8), index * 16 + (lane >> 4) * 8
        if along_rows:
            return swizzled(column + (lane & 7), row * 2)
        return index * 16 // PANEL * _PANEL_BYTES + swizzled(row + (lane & 7), column % PANEL * 2)

    @inlined(storing, size, count)
    def put(index: int, arguments: Any) -> None:
        table, totals, lane, shape, corner, kept, (turn, buffer, row_at, fetched) = arguments
        pair, results, blocks = new_pair(), new_results(), new_blocks()
        offsets, nothing = new_offsets(), new_offsets()
        for each in unrolled(2 * fetches):  # one turn ahead, since the assembler moves no load past a store
            operand, ahead = each >> 1, index + (each & 1)
            if (ahead < count) & ((index == 0) | (ahead > index)):
                source = buffer + operand * size + place(ahead, lane, corner)
                load_blocks(fetched, (operand * 2 + (ahead & 1)) * 8, source)
        for block in unrolled(4):
            row = row_of(shape, corner, turn * shape.apart + (lane >> 2) + (block & 1) * 8)
            if has_operands and index == 0 and block < 2:
                keep_row(table, row, corner, kept, block)
            join(kept, block & 1, nothing, offsets)
            first = (turn * shape.across + index * 2) * 4 + block * 2
            own = index * 16 + (block >> 1) * 8 + (lane & 3) * 2
            locate(offsets, own, row_at)
            column = corner.left + own
            pair[0], pair[1] = totals[first], totals[first + 1]
            for unit in unrolled(2 * fetches):
                results[2 + unit] = fetched[((unit >> 1) * 2 + (index & 1)) * 8 + block * 2 + (unit & 1)]
            wanted = (row < read_outputs(table, at).rows) & is_output(table, offsets, column)
            encode(table, offsets, column, wanted, pair, results, ())
            blocks[block * 2], blocks[block * 2 + 1] = results[0], results[1]
        store_blocks(blocks, buffer + place(index, lane, corner))

    return put


class BulkWriter(NamedTuple):
    fetch: Callable[..., None]  # (table, warp, tile): one thread starts to load its warpgroup's operands
    write: Callable[..., None]  # (table, totals, warp, lane, tile, the parity of the count of earlier tiles)


@functools.cache
def bulk_writer(storing: Storing, gemm: GemmConfig, run_at: int, map_at: int) -> BulkWriter:
    """`BulkStore.run` is at `run_at`. The maps of the fetched operands follow that of the result."""
    tile, fetches, along_rows = gemm.tile, gemm.fetches, storing.exchange == ALONG_ROWS
    (down, across), columns, size = tile.fragments, tile.columns, bulk_bytes(tile)
    put = repeated(_putter(storing, size, across // 2), across // 2)
    new_kept, new_fetched = (
        registers(types.int64, 2 * storing.arrays),
        vectors.unit_registers(2, 16 * fetches),
    )
    its_shape, buffers = constants(Shape(tile.rows, tile.warps_down * 16, across, 1)), bulk_buffers(gemm)
    panels, box_bytes = (1, columns * LINE) if along_rows else (ceil_div(columns, PANEL), _PANEL_BYTES)
    copy, new_middle = tma.copier(3, False), registers(Int32, 1)
    share, row_bytes, first_buffer = (
        _sharer(storing, columns)[0],
        columns * gemm.column_bytes,
        buffers_at(gemm),
    )
    name = storing, tile, run_at, map_at

    @inlined(*name)
    def box_at(table: Table, warp: int, at: TileAt, turn: int, panel: int) -> tuple[int, int, int]:
        row = at.row * its_shape().rows + turn * its_shape().apart + warp * 16
        run, within = divide(i32(row), _read_divisor(table, run_at))
        if along_rows:
            return within, at.column * columns, run
        return at.column * columns + panel * PANEL, within, run + at.group

    @inlined(*name)
    def buffer_of(warp: int, turn: int) -> int:
        return ((warp >> 2) * buffers + turn * fetches) * size + first_buffer

    @inlined(*name)
    def fetch(table: Table, warp: int, at: TileAt) -> None:
        barrier, middle = (warp >> 2) * 8 + FETCHED_AT, new_middle()
        tma.wait_for_stores()
        tma.expect(barrier, i32(buffers * panels * box_bytes))
        for box in unrolled(buffers * panels):
            turn, operand, panel = box // panels // fetches, box // panels % fetches, box % panels
            first, middle[0], last = box_at(table, warp, at, turn, panel)
            target = buffer_of(warp, turn) + operand * size + panel * _PANEL_BYTES
            copy((operand + 1) * MAP_WORDS + map_at, target, barrier, first, middle, last, middle)

    @inlined(*name)
    def write_rows(turn: int, arguments: Any) -> None:
        table, totals, warp, lane, at = arguments
        buffer, barrier, sends = buffer_of(warp, turn), (warp >> 2) + 1, (warp & 3 | lane) == 0
        corner = Corner(at.row, warp * 16, at.column * columns, at.group, at.split)
        row_at = (warp >> 2) * row_bytes + COLUMNS_AT
        if turn == 0:
            share(table, corner, (warp & 3) * 32 + lane, row_at)
        if sends & (fetches == 0):
            tma.wait_for_stores()
        if fetches == 0 or (turn == 0 and row_bytes > 0):
            tensor_cores.synchronize_warpgroup(barrier)
        put(
            i32(0),
            (table, totals, lane, its_shape(), corner, new_kept(), (turn, buffer, row_at, new_fetched())),
        )
        tensor_cores.proxy_fence()
        tensor_cores.synchronize_warpgroup(barrier)
        if sends:
            for panel in unrolled(panels):
                first, middle, last = box_at(table, warp, at, turn, panel)
                tma.store(i32(map_at), buffer + panel * _PANEL_BYTES, first, middle, last)
            tma.commit_stores()

    write_all = repeated(write_rows, down)

    @inlined(*name)
    def write(table: Table, totals: Any, warp: int, lane: int, at: TileAt, parity: int) -> None:
        if fetches > 0:
            tma.wait((warp >> 2) * 8 + FETCHED_AT, parity)
        write_all(i32(0), (table, totals, warp, lane, at))

    return BulkWriter(fetch if fetches else no_op, write)
