"""The code that makes a pattern's vectors from its loads: by copying them, or by reducing them."""

import functools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, TypeVar

from llvmlite import ir

from numcol.core.dtypes import Reduction
from numcol.cpu.columns.shuffles import records
from numcol.cpu.columns.shuffles.records import (
    MASKED,
    PAIRED,
    PERMUTED,
    SHUFFLE_BYTES,
    UNROLL,
    VBMI,
    VECTOR_BYTES,
)
from numcol.cpu.primitives.loops import fold
from numcol.cpu.primitives.simd import as_count, keep_lanes
from numcol.jit import casts, tables
from numcol.jit.memory import emit_load, emit_store
from numcol.jit.primitives import I8, I32, I64, Value, call, constant, shuffle, splat

Record = TypeVar("Record", bound=NamedTuple)
_BYTES = ir.VectorType(I8, VECTOR_BYTES)


def read_record(builder: Any, kind: type[Record], address: Value) -> Record:
    return kind._make(tables.words_at(builder, address, len(kind._fields)))


def _shuffled(builder: Any, source: Value, load: records.Load, mode: int, indices: Value) -> Value:
    """The bytes of a load's windows that `indices` name, and zeros where their signs say so."""
    kind, count = ir.VectorType(I8, SHUFFLE_BYTES), indices.type.count
    window = emit_load(builder, builder.add(source, load.source), kind)
    wide = shuffle(builder, indices, indices, [lane % count for lane in range(VECTOR_BYTES)])
    if VBMI:
        picked = call(builder, "llvm.x86.avx512.permvar.qi.512", wide.type, window, wide)
        picked = builder.select(builder.icmp_signed("<", wide, wide.type(None)), picked, wide.type(None))
    else:
        second = emit_load(builder, builder.add(source, load.second), kind) if mode == PAIRED else window
        both = shuffle(builder, window, second, range(VECTOR_BYTES))
        picked = call(builder, "llvm.x86.avx2.pshuf.b", wide.type, both, wide)
    return shuffle(builder, picked, picked, range(count))


def _permuted(builder: Any, vector: Value, indices: Value) -> Value:
    words = builder.bitcast(vector, indices.type)
    return builder.bitcast(call(builder, "llvm.x86.avx2.permd", words.type, words, indices), vector.type)


class Emitter:
    """Emits the code that makes one vector at each of `UNROLL` sites."""

    def __init__(
        self, builder: Any, table: Value, weights: Value, op: records.Instruction, step: Callable[[], None],
        mode: int,
    ) -> None:  # fmt: skip
        """`step` emits the prefetches for each vector of a copy, and for each load of a reduction."""
        self.builder, self.table, self.weights, self.op, self.step = builder, table, weights, op, step
        self.mode = mode

    def in_table(self, offset: Value, kind: Any) -> Value:
        return emit_load(self.builder, self.builder.add(self.table, offset), kind)

    def each(
        self, kind: type[Record], start: Value, stop: Value, values: list[Value], body: Callable[..., Any]
    ) -> list[Value]:
        """`values = body(record, *values)` for each record of a list."""
        builder, size = self.builder, 8 * len(kind._fields)

        def at_offset(offset: Value, *old: Value) -> Any:
            return body(read_record(builder, kind, builder.add(self.table, offset)), *old)

        return fold(builder, start, stop, size, values, at_offset)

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


class Copy(Emitter):
    def make(self, vector: records.Vector, sources: Sequence[Value], targets: Sequence[Value]) -> list[Value]:
        builder, mode = self.builder, self.mode

        def add(load: records.Load, *results: Value) -> list[Value]:
            mask = self.in_table(load.mask, _BYTES)
            if mode == MASKED:
                loaded = [emit_load(builder, builder.add(at, load.source), _BYTES) for at in sources]
                parts = [builder.and_(each, mask) for each in loaded]
            else:
                parts = [_shuffled(builder, source, load, mode, mask) for source in sources]
            if mode != MASKED and VBMI:  # the shuffle itself can merge
                kept = builder.icmp_signed("<", mask, _BYTES(None))
                return [builder.select(kept, *pair) for pair in zip(parts, results, strict=True)]
            return [builder.or_(result, part) for result, part in zip(results, parts, strict=True)]

        self.step()
        start = [self.in_table(vector.extra, _BYTES)] * UNROLL
        return self.each(records.Load, vector.loads, vector.loads_stop, start, add)


class Reduce(Emitter):
    def __init__(self, reduction: Reduction, *arguments: Any) -> None:
        super().__init__(*arguments)
        self.reduction, self.lanes = reduction, records.reduction_lanes(reduction)
        self.identity = casts.identity(reduction, self.lanes.number)
        self.integers = self._bits(self.lanes.total)
        self.other = self.identity if reduction.identity else None

    def _bits(self, size: int) -> Any:
        return ir.VectorType(ir.IntType(8 * size), self.lanes.number)

    def _control(self, load: records.Load) -> tuple[Value, Value]:
        """The indices of a shuffle or a permutation, and all bits set in the lanes that a load has."""
        builder, lanes, mode = self.builder, self.lanes, self.mode
        if mode == MASKED:
            return None, self.in_table(load.mask, self.integers)
        if mode == PERMUTED:
            indices = self.in_table(load.mask, ir.VectorType(I32, VECTOR_BYTES // 4))
            present = builder.icmp_signed(">=", indices, indices.type(None))
            return indices, builder.bitcast(builder.sext(present, indices.type), self.integers)
        indices = self.in_table(load.mask, ir.VectorType(I8, lanes.number * lanes.shuffled))
        absent = constant(indices.type, 127 if VBMI else -1)
        both = (builder.bitcast(each, self._bits(lanes.shuffled)) for each in (indices, absent))
        return indices, builder.sext(builder.icmp_signed("!=", *both), self.integers)

    def _value(self, source: Value, load: records.Load, indices: Value) -> Value:
        """One tap of a load, as accumulators."""
        builder, lanes, mode = self.builder, self.lanes, self.mode
        if mode in (MASKED, PERMUTED):
            bits = emit_load(builder, builder.add(source, load.source), self._bits(lanes.source))
            return casts.tap_value(builder, bits, self.reduction)
        bits = builder.bitcast(_shuffled(builder, source, load, mode, indices), self._bits(lanes.shuffled))
        if lanes.shuffled > lanes.source:
            return builder.ashr(bits, constant(bits.type, 8 * lanes.shift))
        return casts.tap_value(builder, bits, self.reduction)

    def _combined(self, totals: Sequence[Value], values: Sequence[Value]) -> list[Value]:
        return [
            casts.combine(self.builder, *pair, self.reduction) for pair in zip(totals, values, strict=True)
        ]

    def _add_load(
        self, sources: Sequence[Value], load: records.Load, count: Value, *totals: Value
    ) -> list[Value]:
        """A load's taps all have the same lanes, so they are reduced before those are picked."""
        builder, reduction, number, mode = self.builder, self.reduction, self.lanes.number, self.mode
        self.step()
        indices, mask = self._control(load)

        def read(tap: records.Tap) -> list[Value]:
            """Its weight, and its values."""
            moved = load._replace(
                source=builder.add(load.source, tap.source), second=builder.add(load.second, tap.source)
            )
            values = [self._value(source, moved, indices) for source in sources]
            if not reduction.weighted:
                return [constant(self.integers, 1), *values]
            address = builder.add(self.weights, builder.add(load.weight, tap.weight))
            weights = splat(builder, emit_load(builder, address, self.identity.type.element), number)
            return [weights, *(casts.weighted(builder, value, weights) for value in values)]

        add = (
            builder.fadd if reduction.weighted else builder.add if reduction.reduce == "mean" else builder.or_
        )

        def add_tap(tap: records.Tap, share: Value, *parts: Value) -> list[Value]:
            weight, *values = read(tap)
            return [add(share, weight), *self._combined(parts, values)]

        first = read(records.Tap(I64(0), self.op.weight))
        share, *parts = self.each(records.Tap, self.op.taps, self.op.taps_stop, first, add_tap)
        if mode == PERMUTED:
            parts = [_permuted(builder, part, indices) for part in parts]
        if mode in (MASKED, PERMUTED) or reduction.identity or reduction.weighted:  # a shuffle gives zeros
            parts = [keep_lanes(builder, part, mask, self.other) for part in parts]
        return [add(count, keep_lanes(builder, share, mask, None)), *self._combined(totals, parts)]

    def make(self, vector: records.Vector, sources: Sequence[Value], targets: Sequence[Value]) -> list[Value]:
        builder, reduction, identity, zeros = self.builder, self.reduction, self.identity, self.integers(None)
        start = [identity if reduction.weighted else zeros, *[identity] * UNROLL]
        add = functools.partial(self._add_load, sources)
        count, *totals = self.each(records.Load, vector.loads, vector.loads_stop, start, add)
        reciprocal = None
        if self.lanes.has_divisors:
            count, reciprocal = (
                self.in_table(builder.add(vector.extra, I64(at)), zeros.type) for at in (0, VECTOR_BYTES)
            )
        elif not reduction.counted:
            count = None
        elif not reduction.weighted:
            count = as_count(builder, count, reduction)

        pixels = self._bits(self.lanes.target)
        fill = self.in_table(I64(8 * records.Header._fields.index("fill")), pixels.element)
        fill, results = splat(builder, fill, pixels.count), []
        for total, target in zip(totals, targets, strict=True):
            old = emit_load(builder, target, pixels) if reduction.accumulate else None
            bits = casts.finish(builder, total, count, old, fill, reduction, reciprocal)
            if reduction.accumulate:
                own = builder.icmp_signed("<", self.in_table(vector.extra, self.integers), zeros)
                bits = builder.select(own, bits, old)
            results.append(bits)
        return results
