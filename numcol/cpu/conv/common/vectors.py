"""Vectors of any dtype, as LLVM code. A complex number takes two neighbouring lanes."""

from typing import Any

import numpy as np
from llvmlite import ir

from numcol.core import dtypes
from numcol.cpu.primitives.loops import first_match
from numcol.jit import casts, host, primitives, scalars
from numcol.jit.floats import intrinsic
from numcol.jit.memory import emit_load, emit_store
from numcol.jit.primitives import I64, Value, pack, shuffle, splat, unpack

REGISTERS = 16 if host.IS_X86 and host.VECTOR_BYTES < 64 else 32


def lanes_of(dtype: np.dtype) -> int:
    """How many numbers fill a register."""
    return host.VECTOR_BYTES // dtype.itemsize


def _parts(dtype: np.dtype) -> int:
    return 2 if dtypes.is_complex(dtype) else 1


def number_type(dtype: np.dtype, lanes: int) -> Any:
    return ir.VectorType(casts.number_type(dtypes.real_part(dtype)), lanes * _parts(dtype))


def bits_type(dtype: np.dtype, lanes: int) -> Any:
    return ir.VectorType(casts.bits_type(dtype), lanes)


def _is_integer(vector: Value) -> bool:
    return isinstance(vector.type.element, ir.IntType)


def add(builder: Any, first: Value, second: Value) -> Value:
    return (builder.add if _is_integer(first) else builder.fadd)(first, second)


def cut_to(builder: Any, vector: Value, other: Value) -> Value:
    """The first lanes of `vector`, as many as `other` has."""
    if vector.type == other.type:
        return vector
    # Without this barrier, LLVM would broadcast again.
    opaque = primitives.assembly(builder, "", "=v,0", vector.type, vector, pure=True)
    return shuffle(builder, opaque, opaque, range(other.type.count))


def multiply_add(builder: Any, first: Value, second: Value, total: Value) -> Value:
    if _is_integer(total):
        return builder.add(total, builder.mul(first, second))
    return intrinsic(builder, "fmuladd", first, second, total)


def bounded(builder: Any, numbers: Value, beyond: str, bound: Value, dtype: np.dtype) -> Value:
    """The bound for those that are `beyond` it, "<" or ">". A NaN stays."""
    compare = {"f": builder.fcmp_ordered, "i": builder.icmp_signed, "u": builder.icmp_unsigned}[dtype.kind]
    return builder.select(compare(beyond, numbers, bound), bound, numbers)


def _conjugate(builder: Any, vector: Value) -> Value:
    count = vector.type.count
    return shuffle(builder, vector, builder.fneg(vector), [lane + lane % 2 * count for lane in range(count)])


def times_i(builder: Any, vector: Value) -> Value:
    mirrored = _conjugate(builder, vector)
    return shuffle(builder, mirrored, mirrored, [lane ^ 1 for lane in range(vector.type.count)])


def _with_parts(builder: Any, vector: Value, source: np.dtype, target: np.dtype) -> Value:
    """Adds imaginary parts of zero, or drops them."""
    count = vector.type.count
    if _parts(source) == _parts(target):
        return vector
    lanes = range(0, count, 2) if _parts(source) == 2 else [i // 2 + i % 2 * count for i in range(2 * count)]
    return shuffle(builder, vector, vector.type(None), lanes)


def decode(
    builder: Any,
    bits: Value,
    dtype: np.dtype,
    target: np.dtype,
    rounding: str | None = None,
    conj: bool = False,
) -> Value:
    """Elements as numbers of `target`, which must be able to hold them."""
    real = dtypes.real_part(dtype)
    bits = builder.bitcast(bits, bits_type(real, bits.type.count * _parts(dtype)))
    numbers = scalars.widened(builder, bits, real, dtypes.real_part(target), rounding)
    return _with_parts(builder, _conjugate(builder, numbers) if conj else numbers, dtype, target)


def encode(builder: Any, numbers: Value, source: np.dtype, dtype: np.dtype) -> Value:
    bits = casts.encode(builder, numbers, dtypes.real_part(source), None, dtypes.real_part(dtype))
    lanes = numbers.type.count // _parts(source)
    return builder.bitcast(_with_parts(builder, bits, source, dtype), bits_type(dtype, lanes))


def spaced(builder: Any, address: Value, step: Value, lanes: int) -> list[Value]:
    return [builder.add(address, builder.mul(step, I64(lane))) for lane in range(lanes)]


def load_spaced(builder: Any, address: Value, step: Value, dtype: np.dtype, lanes: int) -> Value:
    """Elements `step` bytes apart. It reads nothing before the first or after the last."""
    kind, size, found = bits_type(dtype, lanes), dtype.itemsize, []
    if lanes == 1:
        return emit_load(builder, address, kind)
    with first_match(builder) as case:
        with case((step, "==", size)):
            found.append((emit_load(builder, address, kind), builder.block))
        with case((step, "==", 0)):
            found.append((splat(builder, emit_load(builder, address, kind.element), lanes), builder.block))
        with case((step, "==", 2 * size)):
            halves = (emit_load(builder, builder.add(address, I64(at * size)), kind) for at in (0, lanes - 1))
            even = [2 * lane + (2 * lane >= lanes) for lane in range(lanes)]
            found.append((shuffle(builder, next(halves), next(halves), even), builder.block))
        elements = [emit_load(builder, at, kind.element) for at in spaced(builder, address, step, lanes)]
        found.append((pack(builder, elements), builder.block))
    merged = builder.phi(kind)
    for vector, block in found:
        merged.add_incoming(vector, block)
    return merged


def store_spaced(builder: Any, address: Value, step: Value, bits: Value) -> None:
    size = bits.type.element.width // 8
    with builder.if_else(builder.icmp_signed("==", step, I64(size))) as (together, apart):
        with together:
            emit_store(builder, address, bits)
        with apart:
            addresses = spaced(builder, address, step, bits.type.count)
            for at, element in zip(addresses, unpack(builder, bits), strict=True):
                emit_store(builder, at, element)
