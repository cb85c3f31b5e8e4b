"""Stores 16-bit results by TMA: a warpgroup puts its 64 rows into shared memory, and a thread sends them.

They lie there in panels of swizzled lines, which run along the columns, or else along the rows.
"""

import functools
from collections.abc import Callable
from typing import Any

from numba import types

from numcol.core.indexmath import ceil_div
from numcol.cuda.conv.epilogue_device import read_outputs, writer
from numcol.cuda.conv.igemm.bulk_store import PANEL
from numcol.cuda.conv.igemm.fragments_device import Corner, Shape, row_keeper, row_of
from numcol.cuda.conv.igemm.loader_device import swizzled
from numcol.cuda.conv.igemm.ring import BARRIER_BYTES, bulk_bytes
from numcol.cuda.conv.records import ALONG_ROWS, LINE, WARPGROUP_ROWS, Storing, Tile
from numcol.cuda.primitives import tensor_cores, tma, vectors
from numcol.cuda.primitives.int32 import Int32, constants, i32
from numcol.cuda.primitives.loops import registers, repeated, unrolled
from numcol.jit.primitives import inlined
from numcol.jit.tables import Divisor, Table, divide, reader

_read_divisor = reader(Divisor, Int32)
_PANEL_BYTES = WARPGROUP_ROWS * LINE


@functools.cache
def _putter(storing: Storing) -> Callable[[int, Any], None]:
    """Its function applies the epilogue to a warp's 16 rows by 16 columns."""
    at, along_rows = storing.first_record, storing.exchange == ALONG_ROWS
    (new_offsets, *_, encode, is_output), (keep_row, _, join) = writer(storing), row_keeper(storing)
    new_pair = vectors.number_registers(storing.output_stage.accumulator, 2)
    new_results, new_blocks = vectors.unit_registers(2, 2), vectors.unit_registers(2, 8)
    store_blocks, has_operands = tensor_cores.matrix_storer(along_rows), bool(storing.output_stage.operands)

    @inlined(storing)
    def put(index: int, arguments: Any) -> None:
        table, totals, lane, shape, corner, kept, (turn, buffer) = arguments
        pair, results, blocks, offsets, nothing = (
            new_pair(),
            new_results(),
            new_blocks(),
            new_offsets(),
            new_offsets(),
        )
        for block in unrolled(4):
            row = row_of(shape, corner, turn * shape.apart + (lane >> 2) + (block & 1) * 8)
            if has_operands and index == 0 and block < 2:
                keep_row(table, row, corner, kept, block)
            join(kept, block & 1, nothing, offsets)
            first, column = (
                (turn * shape.across + index * 2) * 4 + block * 2,
                corner.left + index * 16 + (block >> 1) * 8,
            )
            pair[0], pair[1], column = totals[first], totals[first + 1], column + (lane & 3) * 2
            wanted = (row < read_outputs(table, at).rows) & is_output(table, offsets, column)
            encode(table, offsets, column, wanted, pair, results, ())
            blocks[block * 2], blocks[block * 2 + 1] = results[0], results[1]
        row, column = corner.first % WARPGROUP_ROWS + (lane & 8), index * 16 + (lane >> 4) * 8
        if along_rows:
            store_blocks(blocks, buffer + swizzled(column + (lane & 7), row * 2))
        else:
            store_blocks(
                blocks,
                buffer + column // PANEL * _PANEL_BYTES + swizzled(row + (lane & 7), column % PANEL * 2),
            )

    return put


@functools.cache
def tile_writer(storing: Storing, tile: Tile, run_at: int, map_at: int) -> Callable[..., None]:
    """The divisor of `BulkStore.run` is at `run_at`."""
    (down, across), columns, along_rows = tile.fragments, tile.columns, storing.exchange == ALONG_ROWS
    put, new_kept = repeated(_putter(storing), across // 2), registers(types.int64, 2 * storing.arrays)
    its_shape, size = constants(Shape(tile.rows, tile.warps_down * 16, across, 1)), bulk_bytes(tile)
    panels = 1 if along_rows else ceil_div(columns, PANEL)

    @inlined(storing, tile, run_at, map_at)
    def write_rows(turn: int, arguments: Any) -> None:
        table, totals, warp, lane, corner = arguments
        buffer, barrier, sends = (warp >> 2) * size + BARRIER_BYTES, (warp >> 2) + 1, (warp & 3 | lane) == 0
        if sends:
            tma.wait_for_stores()
        tensor_cores.synchronize_warpgroup(barrier)
        put(i32(0), (table, totals, lane, its_shape(), corner, new_kept(), (turn, buffer)))
        tensor_cores.proxy_fence()
        tensor_cores.synchronize_warpgroup(barrier)
        if sends:
            row = row_of(its_shape(), corner, turn * its_shape().apart)
            run, within = divide(row, _read_divisor(table, run_at))
            for panel in unrolled(panels):
                place = (
                    (within, corner.left, run)
                    if along_rows
                    else (corner.left + panel * PANEL, row, corner.group)
                )
                tma.store(i32(map_at), buffer + panel * _PANEL_BYTES, place[0], place[1], place[2])
            tma.commit_stores()

    write_all = repeated(write_rows, down)

    @inlined(storing, tile, run_at, map_at)
    def write_tile(
        table: Table, totals: Any, warp: int, lane: int, top: int, left: int, group: int, split: int
    ) -> None:
        write_all(i32(0), (table, totals, warp, lane, Corner(top, warp * 16, left * columns, group, split)))

    return write_tile
