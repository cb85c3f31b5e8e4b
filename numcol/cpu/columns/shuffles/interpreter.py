"""The kernel that applies patterns. A thread owns a range of tiles, and runs each one's moves.

The moves skip about in memory, so while they work the next tile's lines are prefetched, in order and at an
even pace. Only the arithmetic is compiled in; one kernel serves all copies.
"""

import functools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, TypeVar

from llvmlite import ir
from numba import types
from numba.core import cgutils

from numcol.core import dtypes
from numcol.core.dtypes import Reduction
from numcol.cpu.columns.shuffles import records
from numcol.cpu.columns.shuffles.records import FETCHED, SHUFFLE_BYTES, TOGETHER, VBMI, VECTOR_BYTES
from numcol.cpu.primitives.loops import fold
from numcol.cpu.primitives.simd import fetch_line
from numcol.cpu.runtime.compiler import Compiled, compile_function
from numcol.jit import casts, tables
from numcol.jit.host import LINE
from numcol.jit.memory import emit_load, emit_store
from numcol.jit.primitives import (
    I8,
    I32,
    I64,
    Value,
    call,
    compiled_only,
    constant,
    rename,
    resize,
    shuffle,
    splat,
    typed,
)

Record = TypeVar("Record", bound=NamedTuple)
_read_header, _read_tile = tables.reader(records.Header), tables.reader(records.Tile)
_TILE_WORDS, _MOVE_WORDS = tables.words_in(records.Tile), tables.words_in(records.Move)
_BYTES = ir.VectorType(I8, VECTOR_BYTES)
_FRACTION_BITS = 16


def _record(builder: Any, kind: type[Record], address: Value) -> Record:
    return kind._make(tables.words_at(builder, address, len(kind._fields)))


def _shuffled(builder: Any, address: Value, indices: Value) -> Value:
    """The bytes at `address` that `indices` name, and zeros where their signs say so."""
    window, count = emit_load(builder, address, ir.VectorType(I8, SHUFFLE_BYTES)), indices.type.count
    if VBMI:
        wide = shuffle(builder, indices, indices, [lane % count for lane in range(64)])
        picked = call(builder, "llvm.x86.avx512.permvar.qi.512", wide.type, window, wide)
        picked = builder.select(builder.icmp_signed("<", wide, wide.type(None)), picked, wide.type(None))
    else:
        length = max(count, 16)
        name = "llvm.x86.avx2.pshuf.b" if length == 32 else "llvm.x86.ssse3.pshuf.b.128"
        wide = shuffle(builder, indices, indices, [lane % count for lane in range(length)])
        picked = call(
            builder, name, wide.type, shuffle(builder, window, window, [*range(16)] * (length // 16)), wide
        )
    return shuffle(builder, picked, picked, range(count))


class _Block:
    """Writes the code that makes one vector at each of a few places."""

    def __init__(
        self, builder: Any, table: Value, weights: Value, move: records.Move, step: Callable[[], None],
        shuffled: bool,
    ) -> None:  # fmt: skip
        """`step` writes what goes with each vector of a copy, and with each term of a reduction."""
        self.builder, self.table, self.weights, self.move = builder, table, weights, move
        self.step, self.shuffled = step, shuffled

    def in_table(self, offset: Value, kind: Any) -> Value:
        return emit_load(self.builder, self.builder.add(self.table, offset), kind)

    def each(
        self,
        kind: type[Record],
        start: Value,
        stop: Value,
        values: list[Value],
        body: Callable[..., list[Value]],
    ) -> list[Value]:
        """`values = body(record, *values)` for each record of a list."""
        builder = self.builder
        return fold(
            builder,
            builder.add(self.table, start),
            builder.add(self.table, stop),
            8 * len(kind._fields),
            values,
            lambda at, *values: body(_record(builder, kind, at), *values),
        )

    def make(self, vector: records.Vector, sources: Sequence[Value], targets: Sequence[Value]) -> list[Value]:
        raise NotImplementedError

    def apply(self, start: Value, stop: Value, sources: Sequence[Value], pieces: Sequence[Value]) -> None:
        """A pattern, from its list of vectors."""

        def store(vector: records.Vector) -> list[Value]:
            targets = [self.builder.add(piece, vector.target) for piece in pieces]
            for address, bits in zip(targets, self.make(vector, sources, targets), strict=True):
                emit_store(self.builder, address, bits)
            return []

        self.each(records.Vector, start, stop, [], store)


class _Copy(_Block):
    def make(self, vector: records.Vector, sources: Sequence[Value], targets: Sequence[Value]) -> list[Value]:
        builder = self.builder

        def add(term: records.Term, *results: Value) -> list[Value]:
            addresses, mask = (
                [builder.add(at, term.source) for at in sources],
                self.in_table(term.mask, _BYTES),
            )
            if self.shuffled:
                parts = [_shuffled(builder, address, mask) for address in addresses]
            else:
                parts = [builder.and_(emit_load(builder, address, _BYTES), mask) for address in addresses]
            if self.shuffled and VBMI:  # the shuffle itself can merge
                kept = builder.icmp_signed("<", mask, _BYTES(None))
                return [builder.select(kept, *pair) for pair in zip(parts, results, strict=True)]
            return [builder.or_(result, part) for result, part in zip(results, parts, strict=True)]

        self.step()
        start = [self.in_table(vector.extra, _BYTES)] * TOGETHER
        return self.each(records.Term, vector.terms, vector.terms_stop, start, add)


class _Reduce(_Block):
    def __init__(self, reduction: Reduction, *arguments: Any) -> None:
        super().__init__(*arguments)
        self.reduction, self.lanes = reduction, records.reduction_lanes(reduction)
        self.identity = casts.identity(reduction, self.lanes.number)
        self.integers = self._bits(self.lanes.total)

    def _bits(self, size: int) -> Any:
        return ir.VectorType(ir.IntType(8 * size), self.lanes.number)

    def _masks(self, term: records.Term) -> tuple[Value, Value]:
        """A shuffle's indices, and all bits set in the lanes that a term has."""
        builder, lanes = self.builder, self.lanes
        if not self.shuffled:
            return None, self.in_table(term.mask, self.integers)
        indices = self.in_table(term.mask, ir.VectorType(I8, lanes.number * lanes.shuffled))
        signs = builder.bitcast(indices, self._bits(lanes.shuffled))
        return indices, builder.sext(
            builder.icmp_signed("<" if VBMI else ">=", signs, signs.type(None)), self.integers
        )

    def _kept(self, value: Value, mask: Value) -> Value:
        builder = self.builder
        if self.reduction.identity == 0:
            return builder.bitcast(builder.and_(builder.bitcast(value, self.integers), mask), value.type)
        return builder.select(builder.icmp_signed("<", mask, self.integers(None)), value, self.identity)

    def _value(self, address: Value, indices: Value, mask: Value) -> Value:
        """A term as accumulators, with the identity in the lanes that it lacks."""
        builder, lanes, reduction = self.builder, self.lanes, self.reduction
        if not self.shuffled:
            bits = emit_load(builder, address, self._bits(lanes.source))
            return self._kept(casts.tap_value(builder, bits, reduction), mask)
        bits = builder.bitcast(_shuffled(builder, address, indices), self._bits(lanes.shuffled))
        if lanes.shuffled > lanes.source:
            return builder.ashr(bits, constant(bits.type, 8 * lanes.shift))
        value = casts.tap_value(builder, bits, reduction)
        return value if reduction.identity == 0 else self._kept(value, mask)

    def _add_term(self, sources: Sequence[Value], term: records.Term, *state: Value) -> list[Value]:
        builder, reduction, (indices, mask) = self.builder, self.reduction, self._masks(term)

        def add_tap(tap: records.Tap, count: Value, *totals: Value) -> list[Value]:
            offset = builder.add(term.source, tap.source)
            values = [self._value(builder.add(source, offset), indices, mask) for source in sources]
            if reduction.weighted:
                address = builder.add(self.weights, builder.add(term.weight, tap.weight))
                weight = emit_load(builder, address, self.identity.type.element)
                weights = self._kept(splat(builder, weight, self.lanes.number), mask)
                values, count = (
                    [casts.weighted(builder, value, weights) for value in values],
                    builder.fadd(count, weights),
                )
            elif reduction.reduce == "mean":
                count = builder.sub(count, mask)  # a set mask is -1
            else:
                count = builder.or_(count, mask)
            return [
                count,
                *(casts.combine(builder, *pair, reduction) for pair in zip(totals, values, strict=True)),
            ]

        self.step()
        first = add_tap(records.Tap(I64(0), self.move.weight), *state)
        return self.each(records.Tap, self.move.taps, self.move.taps_stop, first, add_tap)

    def make(self, vector: records.Vector, sources: Sequence[Value], targets: Sequence[Value]) -> list[Value]:
        builder, reduction, identity, zeros = self.builder, self.reduction, self.identity, self.integers(None)
        start = [identity if reduction.weighted else zeros, *[identity] * TOGETHER]
        add = functools.partial(self._add_term, sources)
        count, *totals = self.each(records.Term, vector.terms, vector.terms_stop, start, add)
        if not reduction.counted:
            count = None
        elif reduction.reduce != "mean":
            count = builder.select(
                builder.icmp_signed("==", count, zeros), identity, constant(identity.type, 1)
            )
        elif dtypes.is_float(reduction.accumulator) and not reduction.weighted:
            count = builder.sitofp(count, identity.type)

        pixels = self._bits(self.lanes.target)
        fill = self.in_table(I64(8 * records.Header._fields.index("fill")), pixels.element)
        fill, results = splat(builder, fill, pixels.count), []
        for total, target in zip(totals, targets, strict=True):
            old = emit_load(builder, target, pixels) if reduction.accumulate else None
            bits = casts.finish(builder, total, count, old, fill, reduction)
            if reduction.accumulate:
                own = builder.icmp_signed("<", self.in_table(vector.extra, self.integers), zeros)
                bits = builder.select(own, bits, old)
            results.append(bits)
        return results


def _fetch(builder: Any, cursor: Value, pace: Value, table: Value, source: Value, target: Value) -> None:
    """Prefetches the next few lines of a list. The variable `cursor` and `pace` count fractions of a byte."""

    def fetch(at: Value) -> list[Value]:
        entry = resize(builder, emit_load(builder, builder.add(table, at), I32), 64, signed=True)
        base = builder.select(builder.trunc(entry, ir.IntType(1)), target, source)
        first = builder.add(base, builder.mul(entry, I64(LINE // 2)))
        for line in range(FETCHED):
            fetch_line(builder, builder.add(first, I64(line * LINE)), level=2)
        return []

    before = builder.load(cursor)
    after = builder.add(before, pace)
    builder.store(after, cursor)
    start, end = (
        builder.and_(builder.lshr(at, I64(_FRACTION_BITS)), I64(-FETCHED)) for at in (before, after)
    )
    fold(builder, start, end, FETCHED, [], fetch)


def _kernel(block_of: Callable[..., _Block], mixes: bool, *name: object) -> Compiled:
    def emit(
        builder: Any, table: Value, at: Value, source: Value, target: Value, weights: Value, scratch: Value,
        line: Value, pace: Value, *ahead: Value,
    ) -> Value:  # fmt: skip
        move = _record(builder, records.Move, builder.add(table, builder.mul(at, I64(8))))
        cursor = cgutils.alloca_once(builder, I64)
        builder.store(line, cursor)
        step = functools.partial(_fetch, builder, cursor, pace, table, *ahead)

        def at_places(block: _Block, address: Value) -> list[Value]:
            offsets = tables.words_at(builder, address, 2 * TOGETHER)
            pieces = [builder.add(target, offset) for offset in offsets[:TOGETHER]]
            sources = [builder.add(source, offset) for offset in offsets[TOGETHER:]]
            if not mixes:
                block.apply(move.vectors, move.vectors_stop, sources, pieces)
                return []
            direct = builder.icmp_signed("==", move.draft, I64(0))
            drafts = [
                builder.select(direct, piece, builder.add(scratch, builder.mul(move.draft, I64(index))))
                for index, piece in enumerate(pieces)
            ]
            block.apply(move.vectors, move.vectors_stop, sources, drafts)
            _Copy(builder, table, weights, move, step, True).apply(
                move.mixed, move.mixed_stop, drafts, pieces
            )
            return []

        first, stop = builder.add(table, move.places), builder.add(table, move.places_stop)
        with builder.if_else(builder.icmp_signed("==", move.shuffled, I64(0))) as branches:
            for shuffled, branch in zip((False, True), branches, strict=True):
                with branch:
                    block = block_of(builder, table, weights, move, step, shuffled)
                    fold(builder, first, stop, 16 * TOGETHER, [], functools.partial(at_places, block))
        return builder.load(cursor)

    perform = compiled_only(typed(types.int64, *[types.int64] * 10), emit)

    def kernel(
        table: int, source: int, target: int, weights: int, scratch: int, thread: int, threads: int
    ) -> None:
        header = _read_header(table, 0)
        stop = header.tiles * (thread + 1) // threads
        for index in range(header.tiles * thread // threads, stop):
            tile = _read_tile(table, header.first_tile + index * _TILE_WORDS)
            ahead = _read_tile(table, header.first_tile + min(index + 1, stop - 1) * _TILE_WORDS)
            line = ahead.lines << _FRACTION_BITS
            pace = ((ahead.lines_stop - ahead.lines + 1 << _FRACTION_BITS) - 1) // max(tile.steps, 1)
            for at in range(tile.first_move, tile.stop_move, _MOVE_WORDS):
                line = perform(
                    table, at, source + tile.source, target + tile.target, weights, scratch,
                    line, pace, source + ahead.source, target + ahead.target,
                )  # fmt: skip

    return compile_function(rename(kernel, *name), light=True)


@functools.cache
def copying() -> Compiled:
    """The kernel for targets whose every element is one of the source's, or the fill value."""
    return _kernel(_Copy, False, "copy")


@functools.lru_cache(maxsize=None, typed=True)
def reducing(reduction: Reduction) -> Compiled:
    return _kernel(functools.partial(_Reduce, reduction), not reduction.accumulate, reduction)
