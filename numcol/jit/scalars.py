"""A convolution's arithmetic on single numbers, for every dtype and backend.

A *unit* is an element's bits, which decode to a *number*. That is a scalar of Numba's or NumPy's.
"""

import functools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numba
import numpy as np
from llvmlite import ir
from numba.core import cgutils

from numcol.core import dtypes
from numcol.core.dtypes import FLOAT32, FLOAT64
from numcol.jit import casts
from numcol.jit.arithmetic import OutputStage, Product, working
from numcol.jit.memory import Opaque, Unit, unit_type
from numcol.jit.primitives import I8, Value, call, inlined, pack, primitive, shuffle, typed, unpack

Number = Any
_REMEMBERED = 1 << 14  # elements: a simulated tile decodes each of its own many times


def _parts(dtype: np.dtype) -> int:
    return 2 if dtypes.is_complex(dtype) else 1


def _to_vector(builder: Any, number: Value) -> Value:
    if isinstance(number.type, ir.BaseStructType):
        return pack(builder, cgutils.unpack_tuple(builder, number, 2))
    return pack(builder, [builder.zext(number, I8) if number.type == ir.IntType(1) else number])


def _to_number(builder: Any, vector: Value, dtype: np.dtype) -> Value:
    parts = unpack(builder, vector)
    if dtype.kind == "b":
        return builder.trunc(parts[0], ir.IntType(1))
    if not dtypes.is_complex(dtype):
        return parts[0]
    return cgutils.make_anonymous_struct(builder, [*parts, parts[0].type(0)][:2])


def _exact_float(dtype: np.dtype) -> np.dtype:
    return FLOAT32 if dtype == FLOAT32 or dtype.itemsize < 4 else FLOAT64


def widened(builder: Any, bits: Value, dtype: np.dtype, target: np.dtype, rounding: str | None) -> Value:
    """A vector of real elements as numbers of the real dtype `target`, rounded to a `compute_dtype`."""
    value, now = casts.decode(builder, bits, dtype), working(dtype)
    if rounding:
        exact = _exact_float(dtype)
        value, now = casts.round_to(builder, casts.convert(builder, value, now, exact), rounding), exact
    return casts.convert(builder, value, now, target)


class Conversion(NamedTuple):
    """`target` must be able to hold every value of `source`, after any rounding to a `compute_dtype`."""

    source: np.dtype
    target: np.dtype
    rounding: str | None = None
    conjugate: bool = False

    @property
    def copies(self) -> bool:
        return self.source == self.target and self.rounding in (None, self.source.name) and not self.conjugate


def _numbers(builder: Any, bits: Value, conversion: Conversion) -> Value:
    """From the bits of some elements' real parts to the real parts of their numbers."""
    source, target, rounding, conjugate = conversion
    parts = widened(builder, bits, dtypes.real_part(source), working(dtypes.real_part(target)), rounding)
    count = parts.type.count
    if conjugate:
        return builder.fmul(parts, parts.type([1.0, -1.0] * (count // 2)))
    if _parts(source) < _parts(target):
        return shuffle(
            builder, parts, parts.type(None), [lane for at in range(count) for lane in (at, count)]
        )
    return parts


def converted(builder: Any, bits: Value, conversion: Conversion) -> Value:
    """From the bits of some elements' real parts to those of the target's."""
    source, target, rounding, _ = conversion
    if conversion.copies:
        return bits
    if rounding == target.name:
        return casts.rounded_bits(
            builder, widened(builder, bits, source, _exact_float(source), None), rounding
        )
    real = dtypes.real_part(target)
    return casts.encode(builder, _numbers(builder, bits, conversion), working(real), None, real)


def values_of(elements: bytes, conversion: Conversion) -> np.ndarray:
    """The twin of `converted`."""
    source, target, rounding, conjugate = conversion
    with np.errstate(all="ignore"):
        values = np.frombuffer(elements, source).astype(working(source))
        if rounding:
            values = casts.rounded(values.astype(np.float64), rounding)
        return (values.conj() if conjugate else values).astype(target)


def emit_decode(builder: Any, unit: Value, conversion: Conversion) -> Value:
    bits = ir.VectorType(casts.bits_type(dtypes.real_part(conversion.source)), _parts(conversion.source))
    return _to_number(builder, _numbers(builder, builder.bitcast(unit, bits), conversion), conversion.target)


@functools.cache
def decoder(
    dtype: np.dtype, target: np.dtype, rounding: str | None = None, conjugate: bool = False
) -> Callable[[Unit], Number]:
    """The primitive from an element to a number of `target`, which must be able to hold it."""
    conversion = Conversion(dtype, target, rounding, conjugate)
    number_of = functools.lru_cache(_REMEMBERED)(lambda unit: values_of(unit, conversion)[0])
    emit = functools.partial(emit_decode, conversion=conversion)

    @primitive(typed(numba.from_dtype(target), Opaque(unit_type(dtype.itemsize))), emit)
    def decode(unit: Unit) -> Number:
        return number_of(unit)

    return decode


def emit_encode(builder: Any, number: Value, source: np.dtype, dtype: np.dtype) -> Value:
    """From a number to an element: floats round once, and integers saturate."""
    vector = _to_vector(builder, number)
    bits = casts.encode(builder, vector, dtypes.real_part(source), None, dtypes.real_part(dtype))
    parts = [*unpack(builder, bits), bits.type.element(0)]
    return builder.bitcast(pack(builder, parts[: _parts(dtype)]), unit_type(dtype.itemsize))


def elements_of(numbers: list[Number], source: np.dtype, dtype: np.dtype) -> np.ndarray:
    """The twin of `emit_encode`."""
    if source == dtype:
        return np.array(numbers, source)
    with np.errstate(all="ignore"):
        parts = np.array(numbers, source).view(dtypes.real_part(source))
        encoded = casts.encoded(parts, None, dtypes.real_part(dtype))
    return encoded.view(dtype) if dtypes.is_complex(source) else encoded.astype(dtype)


def _emit_fused(builder: Any, first: Value, second: Value, total: Value) -> Value:
    if isinstance(total.type, ir.IntType):
        return builder.add(total, builder.mul(first, second))
    return call(builder, f"llvm.fmuladd.{total.type.intrinsic_name}", total.type, first, second, total)


@functools.cache
def multiply_add(dtype: np.dtype) -> Callable[[Number, Number, Number], Number]:
    """The primitive `first * second + total`, which never widens."""

    def emit(builder: Any, *numbers: Value) -> Value:
        if not dtypes.is_complex(dtype):
            return _emit_fused(builder, *numbers)
        (a, b), (c, d), (real, imaginary) = (cgutils.unpack_tuple(builder, number, 2) for number in numbers)
        real = _emit_fused(builder, builder.fsub(b.type(-0.0), b), d, _emit_fused(builder, a, c, real))
        imaginary = _emit_fused(builder, b, c, _emit_fused(builder, a, d, imaginary))
        return cgutils.make_anonymous_struct(builder, [real, imaginary])

    @primitive(typed(*[numba.from_dtype(dtype)] * 4), emit)
    def fused(first: Number, second: Number, total: Number) -> Number:
        return first * second + total

    return fused


@functools.cache
def adder(dtype: np.dtype) -> Callable[[Number, Number], Number]:
    """The primitive that converts two numbers to `dtype` and adds them."""
    kind = dtype.type

    def emit(builder: Any, first: Value, second: Value) -> Value:
        add = builder.add if dtypes.is_integer(dtype) else builder.fadd
        return _to_number(builder, add(_to_vector(builder, first), _to_vector(builder, second)), dtype)

    @primitive(typed(*[numba.from_dtype(dtype)] * 3), emit)
    def add(first: Number, second: Number) -> Number:
        return kind(first) + kind(second)

    return add


def factor_conversions(product: Product, targets: Sequence[np.dtype] = ()) -> list[Conversion]:
    """For the image and for the weight, by default to the accumulator's dtype."""
    return [
        Conversion(getattr(product, name), target, product.rounding, product.conjugated == name)
        for name, target in zip(("image", "weight"), targets or [product.accumulator] * 2, strict=True)
    ]


@functools.cache
def activator(stage: OutputStage) -> Callable[[Number, tuple[Number, ...]], Number]:
    """From a sum and its operands, the bias first, to a number of the dtype `stage.returned`."""
    add, biased = adder(stage.value), stage.biased
    epilogue = stage.epilogue.function if stage.epilogue else None

    def with_bias(total: Number, operands: tuple[Number, ...]) -> Number:
        return add(total, operands[0])

    def with_epilogue(total: Number, operands: tuple[Number, ...]) -> Number:
        return epilogue(total, *operands)  # type: ignore[misc]

    def with_both(total: Number, operands: tuple[Number, ...]) -> Number:
        return epilogue(add(total, operands[0]), *operands[1:])  # type: ignore[misc]

    def with_neither(total: Number, operands: tuple[Number, ...]) -> Number:
        return total

    chosen = (with_both if biased else with_epilogue) if epilogue else with_bias if biased else with_neither
    return inlined(stage)(chosen)
