"""Instructions that the microkernels share: streamed stores, masks, transposes in registers."""

from typing import Any

from llvmlite import ir

from numcol.core.dtypes import Reduction
from numcol.jit import casts, host
from numcol.jit.memory import emit_store, size_of
from numcol.jit.primitives import I32, I64, Value, call, constant, shuffle


def store_streamed(builder: Any, address: Value, value: Value, alignment: int) -> None:
    """A non-temporal store, past the cache. The address must be a multiple of `alignment`."""
    store = emit_store(builder, address, value)
    store.align = alignment
    store.set_metadata("nontemporal", builder.module.add_metadata([I32(1)]))


def store_in_order(builder: Any, address: Value, value: Value) -> None:
    """A vector at a time, upwards. LLVM would go downwards, and a core merges only ascending stores."""
    size = size_of(value.type)
    if size <= host.VECTOR_BYTES:
        emit_store(builder, address, value)
        return
    lanes = value.type.count * host.VECTOR_BYTES // size
    for index, start in enumerate(range(0, value.type.count, lanes)):
        part = shuffle(builder, value, value, range(start, start + lanes))
        emit_store(builder, builder.add(address, I64(index * host.VECTOR_BYTES)), part)


def fence(builder: Any) -> None:
    """Makes streamed stores visible to other threads."""
    if host.IS_X86:
        call(builder, "llvm.x86.sse.sfence", ir.VoidType())


def keep_lanes(builder: Any, value: Value, mask: Value, other: Value | None) -> Value:
    """`value` in the lanes where `mask` is -1. Where it is 0, `other`, or without that zero."""
    if other is None:
        return builder.bitcast(builder.and_(builder.bitcast(value, mask.type), mask), value.type)
    return builder.select(builder.icmp_signed("<", mask, mask.type(None)), value, other)


def as_count(builder: Any, taps: Value, reduction: Reduction) -> Value:
    """From each pixel's number of taps, as integers, to the count that `casts.finish` takes."""
    identity = casts.identity(reduction, taps.type.count)
    if reduction.reduce == "mean":
        return taps if taps.type == identity.type else builder.sitofp(taps, identity.type)
    uncovered = builder.icmp_signed("==", taps, taps.type(None))
    return builder.select(uncovered, identity, constant(identity.type, 1))


def join(builder: Any, vectors: list[Value]) -> Value:
    """Concatenates vectors of one length. Their count is first padded to a power of two, with repeats."""
    while len(vectors) > 1:
        vectors += vectors[-1:] * (len(vectors) % 2)
        lanes = range(2 * vectors[0].type.count)
        vectors = [shuffle(builder, *pair, lanes) for pair in zip(vectors[::2], vectors[1::2], strict=True)]
    return vectors[0]


def zip_rows(builder: Any, vectors: list[Value], width: int) -> list[Value]:
    """Transposes blocks that are `width` lanes wide and lie side by side.

    Each round zips the first half of the rows with the second; after log2(rows), they are columns.
    """
    rows, count = len(vectors), vectors[0].type.count
    zips = [
        [block + start + i // 2 + i % 2 * count for block in range(0, count, width) for i in range(width)]
        for start in (0, width // 2)
    ]
    for _ in range(rows.bit_length() - 1):
        vectors = [
            shuffle(builder, vectors[i], vectors[i + rows // 2], lanes)
            for i in range(rows // 2)
            for lanes in zips
        ]
    return vectors
