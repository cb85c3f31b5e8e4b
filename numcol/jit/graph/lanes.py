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


def _suffix(kind: Any) -> str:
    return f"v{kind.count}{kind.element.intrinsic_name}.p0"


def load_first(builder: Any, address: Value, kind: Any, count: Value) -> Value:
    pointer, mask = builder.inttoptr(address, kind.as_pointer()), _mask(builder, count, kind.count)
    return call(builder, f"llvm.masked.load.{_suffix(kind)}", kind, pointer, I32(1), mask, kind(None))


def load_each(builder: Any, addresses: Sequence[Value], element: Any, step: int) -> Value:
    places = [builder.add(address, I64(lane * step)) for lane, address in enumerate(addresses)]
    return pack(builder, [memory.emit_load(builder, place, element) for place in places])


def load_spaced(builder: Any, address: Value, kind: Any, step: int) -> Value:
    """Each lane lies `step` bytes after the one before. Nothing past the last is read."""
    size = memory.size_of(kind.element)
    if step == size:
        return memory.emit_load(builder, address, kind)
    if step > _MOST_SHUFFLED_STEP * size:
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


def store(
    builder: Any, address: Value, vectors: Sequence[Value], count: Value | None, step: Value | None
) -> None:
    """As `Procedure.write_lanes`. `count` must be from 0 to the number of lanes."""
    vector = _interleaved(builder, vectors)
    lanes, size = vector.type.count, memory.size_of(vector.type.element)
    elements = I64(lanes) if count is None else builder.mul(count, I64(len(vectors)))
    if step is not None:
        return _store_one_by_one(builder, address, vector, elements, step)
    with builder.if_else(builder.icmp_signed("==", elements, I64(lanes)), likely=True) as (whole, partial):
        with whole:
            memory.emit_store(builder, address, vector)
        with partial:
            if host.VECTOR_BYTES < 64:  # masked stores are missing, or slow
                _store_one_by_one(builder, address, vector, elements, I64(size))
            else:
                pointer, mask = (
                    builder.inttoptr(address, vector.type.as_pointer()),
                    _mask(builder, elements, lanes),
                )
                call(
                    builder,
                    f"llvm.masked.store.{_suffix(vector.type)}",
                    ir.VoidType(),
                    vector,
                    pointer,
                    I32(1),
                    mask,
                )
    return None
