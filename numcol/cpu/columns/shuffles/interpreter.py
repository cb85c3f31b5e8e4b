"""The kernel that applies patterns. A thread owns a range of tiles, and runs each one's instructions.

Those skip about in memory, so meanwhile the next tile's lines are prefetched, at an even pace.
Only the arithmetic is compiled in; one kernel serves all copies.
"""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

from llvmlite import ir
from numba.core import cgutils

from numcol.core.dtypes import Reduction
from numcol.cpu.columns.shuffles import records
from numcol.cpu.columns.shuffles.emitters import Copy, Emitter, Reduce, read_record
from numcol.cpu.columns.shuffles.records import (
    MASKED,
    PREFETCH_LINES,
    SHUFFLED,
    UNROLL,
)
from numcol.cpu.primitives.loops import first_match, fold
from numcol.cpu.runtime.compiler import Compiled, compile_function, on_words
from numcol.jit import tables
from numcol.jit.host import LINE
from numcol.jit.memory import emit_load, emit_store, fetch_line
from numcol.jit.primitives import I32, I64, Value, rename, resize

_read_header, _read_tile = tables.reader(records.Header), tables.reader(records.Tile)
_TILE_WORDS, _INSTRUCTION_WORDS = tables.words_in(records.Tile), tables.words_in(records.Instruction)
_ENTRY_BYTES, _FRACTION_BITS = 4, 16  # of a prefetch list, and of the fixed-point pace through one


class _Ahead(NamedTuple):
    """Addresses for prefetching the next tile. They take the first line of scratch memory."""

    entry: int
    source: int
    target: int


def _prefetch(builder: Any, credit: Value, pace: Value, state: Value) -> None:
    """Takes `pace` from the variable `credit`, and pays any debt by prefetching for the next entries.

    `state` is the address of an `_Ahead`, which lies in memory so as to leave the registers to the loads.
    """
    builder.store(builder.sub(builder.load(credit), pace), credit)
    test, fetch, done = map(builder.append_basic_block, ("test", "fetch", "done"))
    builder.branch(test)
    builder.position_at_end(test)
    builder.cbranch(builder.icmp_signed("<", builder.load(credit), I64(0)), fetch, done).set_weights([1, 4])
    builder.position_at_end(fetch)
    ahead = read_record(builder, _Ahead, state)
    entry = resize(builder, emit_load(builder, ahead.entry, I32), 64, signed=True)
    base = builder.select(builder.trunc(entry, ir.IntType(1)), ahead.target, ahead.source)
    first = builder.add(base, builder.mul(entry, I64(LINE // 2)))
    for line in range(PREFETCH_LINES):
        fetch_line(builder, builder.add(first, I64(line * LINE)), level=2)
    emit_store(builder, state, builder.add(ahead.entry, I64(_ENTRY_BYTES)))
    builder.store(builder.add(builder.load(credit), I64(_ENTRY_BYTES << _FRACTION_BITS)), credit)
    builder.branch(test)
    builder.position_at_end(done)


@on_words
def _look_ahead(builder: Any, state: Value, *fields: Value) -> None:
    for index, field in enumerate(fields):
        emit_store(builder, builder.add(state, I64(8 * index)), field)


def _kernel(
    new_emitter: Callable[..., Emitter], lanes: records.Lanes, interleaves: bool, *name: object
) -> Compiled:
    def emit(
        builder: Any, table: Value, at: Value, source: Value, target: Value, weights: Value, scratch: Value,
        left: Value, pace: Value,
    ) -> Value:  # fmt: skip
        op = read_record(builder, records.Instruction, builder.add(table, builder.mul(at, I64(8))))
        credit = cgutils.alloca_once(builder, I64)
        builder.store(left, credit)
        step = functools.partial(_prefetch, builder, credit, pace, scratch)

        def at_sites(emitter: Emitter, address: Value) -> list[Value]:
            offsets = tables.words_at(builder, address, 2 * UNROLL)
            pieces = [builder.add(target, offset) for offset in offsets[:UNROLL]]
            sources = [builder.add(source, offset) for offset in offsets[UNROLL:]]
            if not interleaves:
                emitter.apply(op.vectors, op.vectors_stop, sources, pieces)
                return []
            direct, first = (
                builder.icmp_signed("==", op.buffer_bytes, I64(0)),
                builder.add(scratch, I64(LINE)),
            )
            buffers = [
                builder.select(direct, piece, builder.add(first, builder.mul(op.buffer_bytes, I64(index))))
                for index, piece in enumerate(pieces)
            ]
            emitter.apply(op.vectors, op.vectors_stop, sources, buffers)
            copy = Copy(builder, table, weights, op, step, SHUFFLED)
            copy.apply(op.interleave, op.interleave_stop, buffers, pieces)
            return []

        first, stop = builder.add(table, op.sites), builder.add(table, op.sites_stop)
        with first_match(builder) as case:
            for mode in MASKED, *lanes.modes:
                with case((op.mode, "==", mode)):
                    emitter = new_emitter(builder, table, weights, op, step, mode)
                    fold(builder, first, stop, 16 * UNROLL, [], functools.partial(at_sites, emitter))
        return builder.load(credit)

    run = on_words(emit, returns=True)

    def kernel(
        table: int, source: int, target: int, weights: int, scratch: int, thread: int, threads: int
    ) -> None:
        header = _read_header(table, 0)
        stop = header.tiles * (thread + 1) // threads
        for index in range(header.tiles * thread // threads, stop):
            tile = _read_tile(table, header.first_tile + index * _TILE_WORDS)
            ahead = _read_tile(table, header.first_tile + min(index + 1, stop - 1) * _TILE_WORDS)
            _look_ahead(scratch, table + ahead.lines, source + ahead.source, target + ahead.target)
            credit, pace = 0, (ahead.lines_stop - ahead.lines << _FRACTION_BITS) // max(tile.steps, 1)
            for at in range(tile.start, tile.stop, _INSTRUCTION_WORDS):
                credit = run(
                    table, at, source + tile.source, target + tile.target, weights, scratch, credit, pace
                )

    return compile_function(rename(kernel, *name), light=True)


@functools.cache
def copying() -> Compiled:
    """The kernel for targets whose every element is one of the source's, or the fill value."""
    return _kernel(Copy, records.copy_lanes(1), False, "copy")


@functools.cache
def reducing(reduction: Reduction) -> Compiled:
    lanes = records.reduction_lanes(reduction)
    return _kernel(functools.partial(Reduce, reduction), lanes, not reduction.accumulate, reduction)
