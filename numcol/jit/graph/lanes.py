"""LLVM code that moves a vector's lanes between registers and memory, on the CPU."""

from collections.abc import Sequence
from typing import Any

from llvmlite import ir
from numba.core import cgutils

from numcol.jit import host, memory
from numcol.jit.primitives import I32, I64, Value, call, hint_loop, pack, shuffle, splat

_MOST_SHUFFLED_STEP = 4  # elements: lanes that lie further apart are loaded one by one


def _mask(builder: Any, count: Value, lanes: int) -> Value:
    """True in the first `count` lanes, of which there are at most all."""
    kind = ir.IntType(16)
    return builder.icmp_signed(
        "<", ir.VectorType(kind, lanes)(list(range(lanes))), splat(builder, builder.trunc(count, kind), lanes)
    )


def _has_masks(kind: Any) -> bool:
    """Otherwise LLVM would branch on every lane."""
    return host.VECTOR_BYTES == 64 or (host.VECTOR_BYTES == 32 and memory.size_of(kind.element) >= 4)


def _masked(builder: Any, verb: str, kind: Any, result: Any, *arguments: Value) -> Value:
    return call(
        builder, f"llvm.masked.{verb}.v{kind.count}{kind.element.intrinsic_name}.p0", result, *arguments
    )


def load_first(builder: Any, address: Value, kind: Any, count: Value) -> Value:
    pointer = builder.inttoptr(address, kind.as_pointer())
    if _has_masks(kind):
        return _masked(
            builder, "load", kind, kind, pointer, I32(1), _mask(builder, count, kind.count), kind(None)
        )
    spilled = cgutils.alloca_once_value(builder, kind(None))
    cgutils.raw_memcpy(builder, spilled, pointer, count, memory.size_of(kind.element))
    return builder.load(spilled)


def load_each(builder: Any, addresses: Sequence[Value], element: Any, step: int) -> Value:
    places = [builder.add(address, I64(lane * step)) for lane, address in enumerate(addresses)]
    return pack(builder, [memory.emit_load(builder, place, element) for place in places])


def load_spaced(builder: Any, address: Value, kind: Any, step: int) -> Value:
    """Each lane lies `step` bytes after the one before. Nothing past the last is read."""
    size = memory.size_of(kind.element)
    if step == size:
        return memory.emit_load(builder, address, kind)
    if step == -size:
        vector = memory.emit_load(builder, builder.add(address, I64(step * (kind.count - 1))), kind)
        return shuffle(builder, vector, vector, reversed(range(kind.count)))
    if not 0 < step <= _MOST_SHUFFLED_STEP * size:
        return load_each(builder, [address] * kind.count, kind.element, step)
    every = step // size
    half = kind.count * every // 2
    second = (kind.count - 1) * every + 1 - half
    halves = [
        memory.emit_load(builder, builder.add(address, I64(start * size)), ir.VectorType(kind.element, half))
        for start in (0, second)
    ]
    wanted = range(0, kind.count * every, every)
    return shuffle(builder, halves[0], halves[1], [at if at < half else half + at - second for at in wanted])


def _interleaved(builder: Any, vectors: Sequence[Value]) -> Value:
    """Of up to four."""
    lanes, count = vectors[0].type.count, len(vectors)
    if count == 1:
        return vectors[0]
    pairs = (
        vectors
        if count == 2
        else [shuffle(builder, vectors[at], vectors[(at + 1) % count], range(2 * lanes)) for at in (0, 2)]
    )
    return shuffle(
        builder, pairs[0], pairs[1], [at % count * lanes + at // count for at in range(count * lanes)]
    )


def _store_one_by_one(builder: Any, address: Value, vector: Value, count: Value, step: Value) -> None:
    spilled = cgutils.alloca_once(builder, vector.type)
    builder.store(vector, spilled)
    elements = builder.bitcast(spilled, vector.type.element.as_pointer())
    entry, body, done = (
        builder.block,
        builder.append_basic_block("lane"),
        builder.append_basic_block("stored"),
    )
    builder.cbranch(builder.icmp_signed(">", count, I64(0)), body, done)
    builder.position_at_end(body)
    lane = builder.phi(I64)
    memory.emit_store(
        builder, builder.add(address, builder.mul(lane, step)), builder.load(builder.gep(elements, [lane]))
    )
    lane.add_incoming(I64(0), entry)
    lane.add_incoming(following := builder.add(lane, I64(1)), body)
    hint_loop(
        builder,
        builder.cbranch(builder.icmp_signed("<", following, count), body, done),
        "llvm.loop.disable_nonforced",
    )
    builder.position_at_end(done)


def _store_first(builder: Any, address: Value, vector: Value, count: Value) -> None:
    kind = vector.type
    pointer = builder.inttoptr(address, kind.as_pointer())
    if _has_masks(kind):
        _masked(
            builder, "store", kind, ir.VoidType(), vector, pointer, I32(1), _mask(builder, count, kind.count)
        )
    else:
        spilled = cgutils.alloca_once_value(builder, vector)
        cgutils.raw_memcpy(builder, pointer, spilled, count, memory.size_of(kind.element))


def store(
    builder: Any, address: Value, vectors: Sequence[Value], count: Value | None, step: Value | None
) -> None:
    """As `Procedure.write_lanes`. `count` must not be negative."""
    vector, lanes = _interleaved(builder, vectors), I64(vectors[0].type.count)
    count = lanes if count is None else count
    is_whole = builder.icmp_signed(">=", count, lanes)
    if step is not None:
        _store_one_by_one(builder, address, vector, builder.select(is_whole, lanes, count), step)
        return
    with builder.if_else(is_whole, likely=True) as (whole, partial):
        with whole:
            memory.emit_store(builder, address, vector)
        with partial:
            _store_first(builder, address, vector, builder.mul(count, I64(len(vectors))))
