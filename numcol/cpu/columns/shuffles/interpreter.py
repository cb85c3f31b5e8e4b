"""The kernel that applies patterns. A thread owns a range of tiles, and runs each one's instructions.

Those skip about in memory, so meanwhile the next tile's lines are prefetched, in order and at an even pace.
Only the arithmetic is compiled in; one kernel serves all copies.
"""

import functools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, TypeVar

from llvmlite import ir
from numba.core import cgutils

from numcol.core.dtypes import Reduction
from numcol.cpu.columns.shuffles import records
from numcol.cpu.columns.shuffles.records import PREFETCH_LINES, SHUFFLE_BYTES, UNROLL, VBMI, VECTOR_BYTES
from numcol.cpu.primitives.loops import fold
from numcol.cpu.primitives.simd import as_count, keep_lanes
from numcol.cpu.runtime.compiler import Compiled, compile_function, on_words
from numcol.jit import casts, tables
from numcol.jit.host import LINE
from numcol.jit.memory import emit_load, emit_store, fetch_line
from numcol.jit.primitives import I8, I32, I64, Value, call, constant, rename, resize, shuffle, splat

Record = TypeVar("Record", bound=NamedTuple)
_read_header, _read_tile = tables.reader(records.Header), tables.reader(records.Tile)
_TILE_WORDS, _INSTRUCTION_WORDS = tables.words_in(records.Tile), tables.words_in(records.Instruction)
_BYTES = ir.VectorType(I8, VECTOR_BYTES)
_FRACTION_BITS = 16  # of the fixed-point cursor in a prefetch list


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
        window = shuffle(builder, window, window, [*range(16)] * (length // 16))
        picked = call(builder, name, wide.type, window, wide)
    return shuffle(builder, picked, picked, range(count))


class _Emitter:
    """Emits the code that makes one vector at each of `UNROLL` sites."""

    def __init__(
        self, builder: Any, table: Value, weights: Value, op: records.Instruction, step: Callable[[], None],
        shuffled: bool,
    ) -> None:  # fmt: skip
        """`step` emits the prefetches for each vector of a copy, and for each load of a reduction."""
        self.builder, self.table, self.weights, self.op = builder, table, weights, op
        self.step, self.shuffled = step, shuffled

    def in_table(self, offset: Value, kind: Any) -> Value:
        return emit_load(self.builder, self.builder.add(self.table, offset), kind)

    def each(
        self, kind: type[Record], start: Value, stop: Value, values: list[Value], body: Callable[..., Any]
    ) -> list[Value]:
        """`values = body(record, *values)` for each record of a list."""
        builder, size = self.builder, 8 * len(kind._fields)
        start, stop = builder.add(self.table, start), builder.add(self.table, stop)
        return fold(
            builder, start, stop, size, values, lambda at, *old: body(_record(builder, kind, at), *old)
        )

    def make(self, vector: records.Vector, sources: Sequence[Value], targets: Sequence[Value]) -> list[Value]:
        raise NotImplementedError

    def apply(self, start: Value, stop: Value, sources: Sequence[Value], pieces: Sequence[Value]) -> None:
        """Applies the pattern whose list of vectors lies from `start` to `stop`."""

        def store(vector: records.Vector) -> list[Value]:
            targets = [self.builder.add(piece, vector.target) for piece in pieces]
            for address, bits in zip(targets, self.make(vector, sources, targets), strict=True):
                emit_store(self.builder, address, bits)
            return []

        self.each(records.Vector, start, stop, [], store)


class _Copy(_Emitter):
    def make(self, vector: records.Vector, sources: Sequence[Value], targets: Sequence[Value]) -> list[Value]:
        builder = self.builder

        def add(load: records.Load, *results: Value) -> list[Value]:
            addresses = [builder.add(at, load.source) for at in sources]
            mask = self.in_table(load.mask, _BYTES)
            if self.shuffled:
                parts = [_shuffled(builder, address, mask) for address in addresses]
            else:
                parts = [builder.and_(emit_load(builder, address, _BYTES), mask) for address in addresses]
            if self.shuffled and VBMI:  # the shuffle itself can merge
                kept = builder.icmp_signed("<", mask, _BYTES(None))
                return [builder.select(kept, *pair) for pair in zip(parts, results, strict=True)]
            return [builder.or_(result, part) for result, part in zip(results, parts, strict=True)]

        self.step()
        start = [self.in_table(vector.extra, _BYTES)] * UNROLL
        return self.each(records.Load, vector.loads, vector.loads_stop, start, add)


class _Reduce(_Emitter):
    def __init__(self, reduction: Reduction, *arguments: Any) -> None:
        super().__init__(*arguments)
        self.reduction, self.lanes = reduction, records.reduction_lanes(reduction)
        self.identity = casts.identity(reduction, self.lanes.number)
        self.integers = self._bits(self.lanes.total)
        self.other = self.identity if reduction.identity else None

    def _bits(self, size: int) -> Any:
        return ir.VectorType(ir.IntType(8 * size), self.lanes.number)

    def _masks(self, load: records.Load) -> tuple[Value, Value]:
        """A shuffle's indices, and all bits set in the lanes that a load has."""
        builder, lanes = self.builder, self.lanes
        if not self.shuffled:
            return None, self.in_table(load.mask, self.integers)
        indices = self.in_table(load.mask, ir.VectorType(I8, lanes.number * lanes.shuffled))
        signs = builder.bitcast(indices, self._bits(lanes.shuffled))
        present = builder.icmp_signed("<" if VBMI else ">=", signs, signs.type(None))
        return indices, builder.sext(present, self.integers)

    def _value(self, address: Value, indices: Value, mask: Value) -> Value:
        """A load as accumulators, with the identity in the lanes that it lacks."""
        builder, lanes, reduction = self.builder, self.lanes, self.reduction
        if not self.shuffled:
            bits = emit_load(builder, address, self._bits(lanes.source))
            return keep_lanes(builder, casts.tap_value(builder, bits, reduction), mask, self.other)
        bits = builder.bitcast(_shuffled(builder, address, indices), self._bits(lanes.shuffled))
        if lanes.shuffled > lanes.source:
            return builder.ashr(bits, constant(bits.type, 8 * lanes.shift))
        value = casts.tap_value(builder, bits, reduction)
        return value if reduction.identity == 0 else keep_lanes(builder, value, mask, self.other)

    def _add_load(self, sources: Sequence[Value], load: records.Load, *state: Value) -> list[Value]:
        builder, reduction, (indices, mask) = self.builder, self.reduction, self._masks(load)

        def add_tap(tap: records.Tap, count: Value, *totals: Value) -> list[Value]:
            offset = builder.add(load.source, tap.source)
            values = [self._value(builder.add(source, offset), indices, mask) for source in sources]
            if reduction.weighted:
                address = builder.add(self.weights, builder.add(load.weight, tap.weight))
                weight = emit_load(builder, address, self.identity.type.element)
                weights = keep_lanes(builder, splat(builder, weight, self.lanes.number), mask, self.other)
                values = [casts.weighted(builder, value, weights) for value in values]
                count = builder.fadd(count, weights)
            elif reduction.reduce == "mean":
                count = builder.sub(count, mask)  # a set mask is -1
            else:
                count = builder.or_(count, mask)
            pairs = zip(totals, values, strict=True)
            return [count, *(casts.combine(builder, *pair, reduction) for pair in pairs)]

        self.step()
        first = add_tap(records.Tap(I64(0), self.op.weight), *state)
        return self.each(records.Tap, self.op.taps, self.op.taps_stop, first, add_tap)

    def make(self, vector: records.Vector, sources: Sequence[Value], targets: Sequence[Value]) -> list[Value]:
        builder, reduction, identity, zeros = self.builder, self.reduction, self.identity, self.integers(None)
        start = [identity if reduction.weighted else zeros, *[identity] * UNROLL]
        add = functools.partial(self._add_load, sources)
        count, *totals = self.each(records.Load, vector.loads, vector.loads_stop, start, add)
        if not reduction.counted:
            count = None
        elif not reduction.weighted:
            count = as_count(builder, count, reduction)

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


def _prefetch(builder: Any, cursor: Value, pace: Value, table: Value, source: Value, target: Value) -> None:
    """Advances the variable `cursor` by `pace`, and prefetches for the list's entries that it passes."""

    def fetch(at: Value) -> list[Value]:
        entry = resize(builder, emit_load(builder, builder.add(table, at), I32), 64, signed=True)
        base = builder.select(builder.trunc(entry, ir.IntType(1)), target, source)
        first = builder.add(base, builder.mul(entry, I64(LINE // 2)))
        for line in range(PREFETCH_LINES):
            fetch_line(builder, builder.add(first, I64(line * LINE)), level=2)
        return []

    before = builder.load(cursor)
    after = builder.add(before, pace)
    builder.store(after, cursor)
    offsets = [builder.lshr(at, I64(_FRACTION_BITS)) for at in (before, after)]
    start, end = (builder.and_(offset, I64(-PREFETCH_LINES)) for offset in offsets)
    fold(builder, start, end, PREFETCH_LINES, [], fetch)


def _kernel(new_emitter: Callable[..., _Emitter], interleaves: bool, *name: object) -> Compiled:
    def emit(
        builder: Any, table: Value, at: Value, source: Value, target: Value, weights: Value, scratch: Value,
        line: Value, pace: Value, *ahead: Value,
    ) -> Value:  # fmt: skip
        op = _record(builder, records.Instruction, builder.add(table, builder.mul(at, I64(8))))
        cursor = cgutils.alloca_once(builder, I64)
        builder.store(line, cursor)
        step = functools.partial(_prefetch, builder, cursor, pace, table, *ahead)

        def at_sites(emitter: _Emitter, address: Value) -> list[Value]:
            offsets = tables.words_at(builder, address, 2 * UNROLL)
            pieces = [builder.add(target, offset) for offset in offsets[:UNROLL]]
            sources = [builder.add(source, offset) for offset in offsets[UNROLL:]]
            if not interleaves:
                emitter.apply(op.vectors, op.vectors_stop, sources, pieces)
                return []
            direct = builder.icmp_signed("==", op.buffer_bytes, I64(0))
            buffers = [
                builder.select(direct, piece, builder.add(scratch, builder.mul(op.buffer_bytes, I64(index))))
                for index, piece in enumerate(pieces)
            ]
            emitter.apply(op.vectors, op.vectors_stop, sources, buffers)
            copy = _Copy(builder, table, weights, op, step, True)
            copy.apply(op.interleave, op.interleave_stop, buffers, pieces)
            return []

        first, stop = builder.add(table, op.sites), builder.add(table, op.sites_stop)
        with builder.if_else(builder.icmp_signed("==", op.shuffled, I64(0))) as branches:
            for shuffled, branch in zip((False, True), branches, strict=True):
                with branch:
                    emitter = new_emitter(builder, table, weights, op, step, shuffled)
                    fold(builder, first, stop, 16 * UNROLL, [], functools.partial(at_sites, emitter))
        return builder.load(cursor)

    run = on_words(emit, returns=True)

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
            for at in range(tile.start, tile.stop, _INSTRUCTION_WORDS):
                line = run(
                    table, at, source + tile.source, target + tile.target, weights, scratch,
                    line, pace, source + ahead.source, target + ahead.target,
                )  # fmt: skip

    return compile_function(rename(kernel, *name), light=True)


@functools.cache
def copying() -> Compiled:
    """The kernel for targets whose every element is one of the source's, or the fill value."""
    return _kernel(_Copy, False, "copy")


@functools.cache
def reducing(reduction: Reduction) -> Compiled:
    return _kernel(functools.partial(_Reduce, reduction), not reduction.accumulate, reduction)
