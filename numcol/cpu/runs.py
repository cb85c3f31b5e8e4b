"""Microkernels that work along runs of neighbouring elements.

A run is covered by whole vectors, the last of which ends where the run ends and so overlaps the one before.
That needs no masks and touches nothing outside the run. The last vector is computed first, so that an
action which reads its target gives the overlap the same value twice.
"""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from llvmlite import ir

from numcol import casts, host
from numcol.cpu.loops import first_match, nest, repeat
from numcol.dtypes import Reduction
from numcol.memory import emit_load, emit_store
from numcol.primitives import I8, I32, I64, Value, call, splat

LINE = 64


class Box(NamedTuple):
    """A move's operands at run time."""

    run: Value
    loops: list[list[Value]]
    addresses: list[Value]  # target, source, extra


# (lanes, *addresses) to the vector that goes to the target
Compute = Callable[..., Value]


def _powers_of_two(most: int) -> list[int]:
    return [1 << power for power in range(most.bit_length())]


def _sweep(builder: Any, box: Box, sizes: Sequence[int], compute: Compute, widest: int, tuned: bool) -> None:
    """Picks the vector width once for the whole box. A `tuned` action has code for every short length."""

    def shifted(addresses: list[Value], elements: Value) -> list[Value]:
        return [
            builder.add(at, builder.mul(elements, I64(size)))
            for at, size in zip(addresses, sizes, strict=True)
        ]

    def cover(lanes: int, vectors: int | None) -> None:
        before_last = builder.sub(box.run, I64(lanes))
        with nest(builder, box.loops, box.addresses[: len(sizes)]) as first:
            last = first if vectors == 1 else shifted(first, before_last)
            tail = compute(lanes, *last)
            if vectors == 2:
                emit_store(builder, first[0], compute(lanes, *first))
            elif vectors is None:
                times = builder.udiv(builder.sub(box.run, I64(1)), I64(lanes))
                with repeat(builder, times, first, [I64(lanes * size) for size in sizes]) as here:
                    emit_store(builder, here[0], compute(lanes, *here))
            emit_store(builder, last[0], tail)

    with first_match(builder) as case:
        with case(builder.icmp_signed("==", box.run, I64(1))):
            cover(1, 1)
        for lanes in reversed(_powers_of_two(widest)):
            if lanes == widest or (not tuned and lanes in (1, 4)):
                with case(builder.icmp_signed(">", box.run, I64(2 * lanes if tuned else lanes))):
                    cover(lanes, None)
            if tuned:
                with case(builder.icmp_signed(">", box.run, I64(lanes))):
                    cover(lanes, 2)
            if tuned and lanes > 1:
                with case(builder.icmp_signed("==", box.run, I64(lanes))):
                    cover(lanes, 1)


def copy(builder: Any, box: Box) -> None:
    """The run counts bytes."""

    def compute(lanes: int, target: Value, source: Value) -> Value:
        return emit_load(builder, source, ir.VectorType(I8, lanes) if lanes > 8 else ir.IntType(8 * lanes))

    _sweep(builder, box, (1, 1), compute, host.VECTOR_BYTES, tuned=True)


def fill(builder: Any, box: Box, itemsize: int) -> None:
    """The source is one element."""
    element = emit_load(builder, box.addresses[1], ir.IntType(8 * itemsize))

    def compute(lanes: int, target: Value) -> Value:
        return element if lanes == 1 else splat(builder, element, lanes)

    _sweep(
        builder, box, (itemsize,), compute, host.VECTOR_BYTES // itemsize if itemsize < 16 else 1, tuned=False
    )


def stream(builder: Any, box: Box) -> None:
    """Copies runs of at least two cache lines past the cache, which spares reading the target first."""
    vector = ir.VectorType(I64, host.VECTOR_BYTES // 8)
    hint = builder.module.add_metadata([I32(1)])

    def copy_part(target: Value, source: Value, length: Value) -> None:
        ends = [builder.inttoptr(address, I8.as_pointer()) for address in (target, source)]
        call(builder, "memcpy", I8.as_pointer(), *ends, length)

    with nest(builder, box.loops, box.addresses[:2]) as (target, source):
        head = builder.and_(builder.neg(target), I64(LINE - 1))
        lines = builder.udiv(builder.sub(box.run, head), I64(LINE))
        with repeat(
            builder, lines, [builder.add(target, head), builder.add(source, head)], [I64(LINE)] * 2
        ) as line:
            for offset in range(0, LINE, host.VECTOR_BYTES):
                to, at = (builder.add(address, I64(offset)) for address in line)
                store = emit_store(builder, to, emit_load(builder, at, vector))
                store.align = host.VECTOR_BYTES
                store.set_metadata("nontemporal", hint)
        done = builder.add(head, builder.mul(lines, I64(LINE)))
        copy_part(target, source, head)
        copy_part(builder.add(target, done), builder.add(source, done), builder.sub(box.run, done))


def fence(builder: Any) -> None:
    """Makes streamed stores visible to other threads."""
    if host.IS_X86:
        call(builder, "llvm.x86.sse.sfence", ir.VoidType())


def prefetch(builder: Any, box: Box) -> None:
    """Asks for the target's runs, of so many bytes, in the second-level cache."""
    lines = builder.udiv(builder.add(box.run, I64(LINE - 1)), I64(LINE))
    with nest(builder, [[lines, I64(LINE)], *box.loops], box.addresses[:1]) as (line,):
        call(
            builder,
            "llvm.prefetch.p0",
            ir.VoidType(),
            builder.inttoptr(line, I8.as_pointer()),
            I32(0),
            I32(2),
            I32(1),
        )


def _numbers(builder: Any, address: Value, reduction: Reduction, lanes: int, one: bool = False) -> Value:
    """Accumulators: as many as there are lanes, or `one` in all of them."""
    element = casts.number_type(reduction.accumulator)
    if one:
        return splat(builder, emit_load(builder, address, element), lanes)
    return emit_load(builder, address, ir.VectorType(element, lanes))


def _widest(reduction: Reduction) -> int:
    return host.VECTOR_BYTES // reduction.accumulator.itemsize


def reduce(builder: Any, box: Box, reduction: Reduction, one_weight: bool) -> None:
    """Takes entries of the columns into accumulators, times the weights in `extra` if there are any."""

    def compute(lanes: int, totals: Value, taps: Value, weights: Value = None) -> Value:
        bits = emit_load(builder, taps, ir.VectorType(casts.bits_type(reduction.source), lanes))
        value = casts.tap_value(builder, bits, reduction)
        if reduction.weighted:
            value = builder.fmul(value, _numbers(builder, weights, reduction, lanes, one_weight))
        return casts.combine(builder, _numbers(builder, totals, reduction, lanes), value, reduction)

    size = reduction.accumulator.itemsize
    sizes = [size, reduction.source.itemsize, 0 if one_weight else size][: 2 + reduction.weighted]
    _sweep(builder, box, sizes, compute, _widest(reduction), tuned=True)


def merge(builder: Any, box: Box, reduction: Reduction, one_value: bool) -> None:
    """Takes the accumulators in `extra` into others."""

    def compute(lanes: int, totals: Value, unused: Value, values: Value) -> Value:
        value = _numbers(builder, values, reduction, lanes, one_value)
        return casts.combine(builder, _numbers(builder, totals, reduction, lanes), value, reduction)

    size = reduction.accumulator.itemsize
    _sweep(builder, box, (size, 0, 0 if one_value else size), compute, _widest(reduction), tuned=False)


def finish(builder: Any, box: Box, reduction: Reduction, fill_bits: Value) -> None:
    """Turns accumulators, with their counts in `extra`, into pixels."""

    def compute(lanes: int, pixels: Value, totals: Value, counts: Value = None) -> Value:
        count = _numbers(builder, counts, reduction, lanes) if reduction.counted else None
        old = (
            emit_load(builder, pixels, ir.VectorType(fill_bits.type, lanes)) if reduction.accumulate else None
        )
        total = _numbers(builder, totals, reduction, lanes)
        return casts.finish(builder, total, count, old, splat(builder, fill_bits, lanes), reduction)

    size = reduction.accumulator.itemsize
    sizes = [reduction.result.itemsize, size, size][: 2 + reduction.counted]
    widest = min(_widest(reduction), 2 * host.VECTOR_BYTES // reduction.result.itemsize)
    _sweep(builder, box, sizes, compute, widest, tuned=False)
