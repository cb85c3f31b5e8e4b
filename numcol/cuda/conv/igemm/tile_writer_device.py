"""Takes a tile's sums from the tensor cores' layout, through the epilogue, to the result.

A warp's sums lie in fragments of 16 rows by 8 columns, of which a thread has two neighbouring columns in two
rows. The warps take turns down the rows. Stored from there, 16-bit results would fill half a sector at best.
So either the weights are interleaved, or the results go through `exchange_device`.
"""

import functools
from collections.abc import Callable
from typing import Any

from numba import types

from numcol.core.indexmath import ceil_div
from numcol.cuda.conv.epilogue_device import read_outputs, recomputer, writer
from numcol.cuda.conv.igemm.exchange_device import MOST_KEPT_ROWS, block_writer
from numcol.cuda.conv.igemm.fragments_device import Corner, Shape, row_keeper, row_of
from numcol.cuda.conv.records import (
    GemmConfig,
    Storing,
    Tile,
)
from numcol.cuda.primitives import vectors
from numcol.cuda.primitives.int32 import constants, i32
from numcol.cuda.primitives.loops import registers, repeated, rolled, unrolled
from numcol.jit import scalars
from numcol.jit.primitives import inlined
from numcol.jit.tables import Table


@inlined()
def _row_at(shape: Shape, corner: Corner, lane: int, half: int) -> int:
    """A thread has two rows in each of its fragments."""
    return row_of(shape, corner, (lane >> 2) + (half >> 1) * shape.apart + (half & 1) * 8)


@functools.cache
def _vector_writer(storing: Storing, down: int, held: int) -> Callable[[int, Any], None]:
    """A thread holds so many neighbouring columns. Its function stores one vector of each of its rows."""
    lanes, at, (new_offsets, _, finish, *_) = storing.lanes, storing.first_record, writer(storing)
    keep_row, find_column, join = row_keeper(storing)
    new_vector = vectors.number_registers(storing.output_stage.accumulator, lanes)

    @inlined(storing, down, held)
    def write_vectors(index: int, arguments: Any) -> None:
        table, totals, lane, shape, corner, kept, _ = arguments
        start, of_column, offsets, vector = index * lanes, new_offsets(), new_offsets(), new_vector()
        column = corner.left + (start // held * 4 + (lane & 3)) * held + start % held
        inner, exists = find_column(table, column, of_column)
        for half in unrolled(i32(down) * 2):  # first all of them: no load moves past their loops
            if index == 0:
                keep_row(table, _row_at(shape, corner, lane, half), corner, kept, half)
        for half in unrolled(i32(down) * 2):
            row = _row_at(shape, corner, lane, half)
            for own in unrolled(lanes):
                fragment = (half >> 1) * shape.across + (start + own >> 1)
                vector[own] = totals[fragment * 4 + (half & 1) * 2 + (start + own & 1)]
            join(kept, half, of_column, offsets)
            finish(table, offsets, inner, exists & (row < read_outputs(table, at).rows), vector)

    return write_vectors


def tile_writer(storing: Storing, gemm: GemmConfig, scratch: int) -> Callable[..., None]:
    """The warps exchange through shared memory from `scratch` on."""
    return _tile_writer(storing, gemm.tile, 8 if gemm.interleaved else 2, gemm.row_taps, scratch)


@functools.cache
def _tile_writer(storing: Storing, tile: Tile, held: int, taps: int, scratch: int) -> Callable[..., None]:
    (down, across), warps_down, columns = tile.fragments, tile.warps_down, tile.columns
    plain, dtype = storing._replace(recompute=None), storing.output_stage.accumulator
    if storing.exchange:
        write = repeated(block_writer(plain), down * ceil_div(across, 4))
    else:
        write = repeated(_vector_writer(plain, down, held), across * 2 // storing.lanes)
    new_kept = registers(types.int64, max(2 * down, MOST_KEPT_ROWS) * storing.arrays)
    its_shape, recompute = constants(Shape(tile.rows, warps_down * 16, across, taps)), recomputer(storing)
    add, zero, recomputes = scalars.adder(dtype), dtype.type(0), bool(storing.recompute)

    @inlined(storing, tile, held, taps, scratch)
    def write_tile(
        table: Table, totals: Any, warp: int, lane: int, top: int, left: int, group: int, split: int
    ) -> None:
        shape, checksum = its_shape(), zero
        corner = Corner(
            top, warp % warps_down * 16, left * columns + warp // warps_down * across * 8, group, split
        )
        for index in unrolled(i32(down) * across * 4 if recomputes else 0):
            checksum = add(checksum, totals[index])
        write(i32(0), (table, totals, lane, shape, corner, new_kept(), (warp, scratch)))
        if recomputes and checksum != checksum:
            for output in rolled(i32(down) * across * 4):
                half, index = output // across >> 1, output % (i32(across) * 2)
                row = _row_at(shape, corner, lane, half)
                recompute(
                    table, row, group, corner.left + (index // held * 4 + (lane & 3)) * held + index % held
                )

    return write_tile
