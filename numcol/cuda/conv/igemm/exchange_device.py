"""Stores 16-bit results in whole sectors, by an *exchange* through shared memory, 32 columns at a time.

A warp puts its 16 rows there, and takes them back along the columns, or transposed, along the rows. Where the
result is not aligned for vectors, at least the runs are long: for the rows, a warpgroup then shares its 64.
"""

import functools
from collections.abc import Callable
from typing import Any

from numba.extending import register_jitable

from numcol.cuda.conv.epilogue_device import read_outputs, read_target, writer
from numcol.cuda.conv.igemm.fragments_device import row_keeper, row_of
from numcol.cuda.conv.records import ALONG_ROWS, BY_PAIRS, BY_ROWS, EXCHANGE_BYTES, EXCHANGED, Storing
from numcol.cuda.primitives import tensor_cores, vectors
from numcol.cuda.primitives.int32 import i32
from numcol.cuda.primitives.loops import unrolled
from numcol.cuda.runtime.launch import CHUNK
from numcol.jit.primitives import inlined
from numcol.jit.tables import Table, word

Rows = tuple[int, int, int, int]  # a thread's two in the fragments, and two that it may store from
_STORED, MOST_KEPT_ROWS = 2, 10  # where the latter start among those whose offsets it keeps


@register_jitable
def _place(row: int, chunk: int) -> int:
    """A row has four chunks. Under this swizzle none of the accesses below has a bank conflict."""
    return (row * 4 + ((chunk ^ row >> 1 ^ (row >> 3 & 1)) & 3)) * CHUNK


def _putter(storing: Storing) -> Callable[..., None]:
    at, has_operands = storing.first_record, bool(storing.output_stage.operands)
    (new_offsets, *_, encode, is_output), (_, find_column, join) = writer(storing), row_keeper(storing)
    new_pair, new_results = (
        vectors.number_registers(storing.output_stage.accumulator, 2),
        vectors.unit_registers(2, 2),
    )
    store_shared = vectors.accesses(2, 2).store_shared

    @inlined(storing)
    def put(
        table: Table,
        totals: Any,
        first: int,
        chunks: int,
        lane: int,
        rows: Rows,
        kept: Any,
        left: int,
        to: int,
    ) -> None:
        """Applies the epilogue to so many `chunks` of 8 columns."""
        pair, results = new_pair(), new_results()
        for chunk in unrolled(4):
            of_column, offsets, inner, exists = new_offsets(), new_offsets(), i32(0), False
            if has_operands:
                inner, exists = find_column(table, left + chunk * 8 + (lane & 3) * 2, of_column)
            for half in unrolled(2):
                if chunk < chunks:
                    own = first + chunk * 4 + half * 2
                    pair[0], pair[1] = totals[own], totals[own + 1]
                    join(kept, half, of_column, offsets)
                    wanted = exists & ((rows[1] if half > 0 else rows[0]) < read_outputs(table, at).rows)
                    encode(
                        table, offsets, inner, wanted & is_output(table, offsets, inner), pair, results, ()
                    )
                    store_shared(results, 0, to + _place((lane >> 2) + half * 8, chunk) + (lane & 3) * 4)

    return put


def _storer(storing: Storing) -> Callable[..., None]:
    at, targets_at, each = storing.first_record, storing.targets_at, EXCHANGED[storing.exchange]
    along_rows, by_rows = storing.exchange == ALONG_ROWS, storing.exchange == BY_ROWS
    (new_offsets, *_, is_output), (_, find_column, join) = writer(storing), row_keeper(storing)
    itemsize, count = (2, 8) if by_rows else (4, 4)  # of the units that a thread takes at once
    take = (
        tensor_cores.matrix_loader(True, 4) if along_rows else vectors.accesses(itemsize, count).load_shared
    )
    new_units, store_units = (
        vectors.unit_registers(itemsize, 2 * count),
        vectors.accesses(itemsize, max(each // 2, 1)).store,
    )

    @inlined(storing)
    def store(
        table: Table, chunks: int, warp: int, lane: int, rows: Rows, kept: Any, left: int, source: int
    ) -> None:
        outputs, units = read_outputs(table, at), new_units()
        for half in unrolled(2):
            row, chunk = (lane >> 2) + half * 8, lane & 3
            if (
                along_rows
            ):  # two matrices take turns with pairs of rows, so that a thread gets four neighbours
                row, chunk = (lane & 6) * 2 + (lane >> 2 & 2) + (lane & 1), half * 2 + (lane >> 4)
            if by_rows:
                row, chunk = lane + half * 32 - (warp & 3) * 16, warp & 3
            take(units, half * count, source + _place(row & 15, chunk) + (row - (row & 15)) * 4 * CHUNK)
        for piece in unrolled(16 // each):
            half, own, first = piece, (lane & 3) * 8, piece * 4
            if along_rows:
                half, own, first = i32(0), piece * 8 + (lane >> 2), piece * 2
            if by_rows:
                half, own, first = piece & 1, (warp & 3) * 8 + (piece >> 1), (piece & 1) * 8 + (piece >> 1)
            of_column, offsets = new_offsets(), new_offsets()
            inner, _ = find_column(table, left + own, of_column)
            join(kept, half + _STORED, of_column, offsets)
            wanted = ((chunks >= 4) | (own < chunks * 8)) & (left + own < outputs.columns)
            wanted &= ((rows[3] if half > 0 else rows[2]) < outputs.rows) & is_output(table, offsets, inner)
            address = (
                word(table, outputs.slot) + offsets[0] + inner * read_target(table, targets_at).column_step
            )
            store_units(units, first, address, wanted)

    return store


def _pair_storer(storing: Storing) -> Callable[..., None]:
    """Half a warp takes each row."""
    at, (new_offsets, *_, is_output), (_, find_column, join) = (
        storing.first_record,
        writer(storing),
        row_keeper(storing),
    )
    new_words, (_, store_word, take, _) = vectors.unit_registers(4, 8), vectors.accesses(4, 1)

    @inlined(storing)
    def store(
        table: Table, chunks: int, warp: int, lane: int, rows: Rows, kept: Any, left: int, source: int
    ) -> None:
        outputs, words, own = read_outputs(table, at), new_words(), (lane & 15) * 2
        of_column, offsets = new_offsets(), new_offsets()
        inner, _ = find_column(table, left + own, of_column)
        exists = ((chunks >= 4) | (own < chunks * 8)) & (left + own < outputs.columns)
        for piece in unrolled(8):
            take(words, piece, source + _place(piece * 2 + (lane >> 4), own >> 3) + (lane & 3) * 4)
        for piece in unrolled(8):
            join(kept, piece + _STORED, of_column, offsets)
            wanted = exists & (rows[2] + piece * 2 < outputs.rows) & is_output(table, offsets, inner)
            store_word(words, piece, word(table, outputs.slot) + offsets[0] + inner * 2, wanted)

    return store


@functools.cache
def block_writer(storing: Storing) -> Callable[[int, Any], None]:
    """Its function exchanges and stores one block."""
    along_rows, by_rows = storing.exchange == ALONG_ROWS, storing.exchange == BY_ROWS
    by_pairs, put, keep_row = storing.exchange == BY_PAIRS, _putter(storing), row_keeper(storing)[0]
    store, kept_rows = (
        (_pair_storer if by_pairs else _storer)(storing),
        8 if by_pairs else 1 if along_rows else 2,
    )
    has_operands = bool(storing.output_stage.operands)

    @inlined(by_rows)
    def synchronize(warp: int) -> None:
        if by_rows:
            tensor_cores.synchronize_warpgroup((warp >> 2) + 1)
        else:
            tensor_cores.synchronize_warp()

    @inlined(storing)
    def write_block(index: int, arguments: Any) -> None:
        table, totals, lane, shape, corner, kept, (warp, scratch) = arguments
        turn, chunk = index // (shape.across + 3 >> 2), index % (shape.across + 3 >> 2) * 4
        upper = turn * shape.apart + (lane >> 2)
        first, apart = upper, i32(8)
        if along_rows:
            first = turn * shape.apart + (lane & 3) * 4
        if by_rows:
            first, apart = turn * shape.apart + lane - (warp & 3) * 16, i32(32)
        if by_pairs:
            first, apart = turn * shape.apart + (lane >> 4), i32(2)
        rows = row_of(shape, corner, upper), row_of(shape, corner, upper + 8)
        stored = row_of(shape, corner, first), row_of(shape, corner, first + apart)
        for half in unrolled(2):
            if chunk == 0 and has_operands:
                keep_row(table, rows[1] if half > 0 else rows[0], corner, kept, half)
        for each in unrolled(kept_rows):
            if chunk == 0:
                keep_row(table, row_of(shape, corner, first + each * apart), corner, kept, each + _STORED)
        own, left, chunks = scratch + warp * EXCHANGE_BYTES, corner.left + chunk * 8, shape.across - chunk
        put(table, totals, (turn * shape.across + chunk) * 4, chunks, lane, rows + stored, kept, left, own)
        synchronize(warp)
        store(table, chunks, warp, lane, rows + stored, kept, left, own)
        synchronize(warp)

    return write_block
