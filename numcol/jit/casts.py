"""Conversions and col2im's arithmetic as LLVM code, on vectors of any length, for the CPU and the GPU.

Elements are loaded and stored as integers of their width ("bits"); in between they are numbers.
"""

import math
from typing import Any, NamedTuple

import numpy as np
from llvmlite import ir

from numcol.core import dtypes
from numcol.core.dtypes import FLOAT32, FLOAT64, Reduction, working
from numcol.jit import host, quotients
from numcol.jit.primitives import (
    I16,
    I32,
    Value,
    assembly,
    call,
    constant,
    element_type,
    gpu_has,
    like,
    on_gpu,
    pack,
    resize,
    unpack,
)

F32, F64 = ir.FloatType(), ir.DoubleType()


def bits_type(dtype: np.dtype) -> Any:
    return ir.IntType(8 * dtype.itemsize)


def number_type(dtype: np.dtype) -> Any:
    return F64 if dtype == FLOAT64 else F32 if dtypes.is_float(dtype) else bits_type(dtype)


class _Format(NamedTuple):
    """A small float's codes. They are magnitudes, but for `nan`, which some formats keep at minus zero."""

    sign: int
    mantissa_bits: int
    bias: int
    largest: int
    infinity: int | None
    nan: int


def _format(dtype: np.dtype) -> _Format:
    import ml_dtypes

    info = ml_dtypes.finfo(dtype)
    special = np.array([info.max, np.inf, np.nan], np.float32).astype(dtype)
    largest, infinity, nan = special.view(f"u{dtype.itemsize}").tolist()
    infinite = math.isinf(float(special[1]))
    return _Format(
        1 << info.bits - 1, info.nmant, 1 - info.minexp, largest, infinity if infinite else None, nan
    )


def _is(builder: Any, value: Value, comparison: str, number: int) -> Value:
    return builder.icmp_unsigned(comparison, value, constant(value.type, number))


def _apply(operation: Any, value: Value, number: float) -> Value:
    return operation(value, constant(value.type, number))


def _decode_small(builder: Any, bits: Value, form: _Format) -> Value:
    code = resize(builder, bits, 32)
    magnitude = _apply(builder.and_, code, form.sign - 1)
    shifted = _apply(builder.shl, magnitude, 23 - form.mantissa_bits)
    normal = _apply(builder.add, shifted, 127 - form.bias << 23)
    tiny = _apply(
        builder.fmul, builder.sitofp(magnitude, like(code, F32)), 2.0 ** (1 - form.bias - form.mantissa_bits)
    )
    wide = builder.select(
        _is(builder, magnitude, "<", 1 << form.mantissa_bits), builder.bitcast(tiny, code.type), normal
    )
    if form.infinity is not None:
        wide = builder.select(
            _is(builder, magnitude, ">", form.largest), _apply(builder.or_, shifted, 0x7F800000), wide
        )
    else:
        is_nan = _is(builder, code if form.nan == form.sign else magnitude, "==", form.nan)
        wide = builder.select(is_nan, constant(code.type, 0x7FC00000), wide)
    sign = _apply(builder.shl, _apply(builder.and_, code, form.sign), 32 - form.sign.bit_length())
    return builder.bitcast(builder.or_(wide, sign), like(code, F32))


def _encode_small(builder: Any, value: Value, form: _Format) -> Value:
    """Rounds a float32 or a float64 once, to nearest even."""
    width, mantissa_bits, bias = (64, 52, 1023) if element_type(value) == F64 else (32, 23, 127)
    code = builder.bitcast(value, like(value, ir.IntType(width)))
    magnitude = _apply(builder.and_, code, (1 << width - 1) - 1)
    dropped = mantissa_bits - form.mantissa_bits
    odd = _apply(builder.and_, _apply(builder.lshr, magnitude, dropped), 1)
    rebased = _apply(builder.add, magnitude, (1 << dropped - 1) - 1 - (bias - form.bias << mantissa_bits))
    normal = _apply(builder.lshr, builder.add(rebased, odd), dropped)
    # Adding a power of two whose last place is the format's smallest step lets the hardware round.
    anchor = 1 - form.bias + dropped
    anchored = _apply(builder.fadd, builder.bitcast(magnitude, value.type), 2.0**anchor)
    tiny = _apply(builder.sub, builder.bitcast(anchored, code.type), anchor + bias << mantissa_bits)
    small = builder.select(_is(builder, magnitude, "<", 1 - form.bias + bias << mantissa_bits), tiny, normal)
    overflow = form.nan if form.infinity is None else form.infinity
    small = builder.select(_is(builder, small, ">", form.largest), constant(code.type, overflow), small)
    small = builder.select(builder.fcmp_unordered("uno", value, value), constant(code.type, form.nan), small)
    sign = _apply(builder.and_, _apply(builder.lshr, code, width - form.sign.bit_length()), form.sign)
    signed = builder.or_(small, sign)
    if form.nan == form.sign:
        signed = builder.select(_is(builder, small, "==", 0), small, signed)
    return resize(builder, signed, form.sign.bit_length())


def _each_lane(builder: Any, text: str, constraints: str, result: Any, vector: Value) -> Value:
    lanes = unpack(builder, vector)
    return pack(builder, [assembly(builder, text, constraints, result, lane, pure=True) for lane in lanes])


def _each_pair(builder: Any, instruction: str, constraint: str, result: Any, vector: Value) -> Value:
    lanes, text = unpack(builder, vector), f"{instruction} $0, $2, $1;"
    pairs = zip(lanes[::2], lanes[1::2], strict=True)
    return pack(
        builder, [assembly(builder, text, f"{constraint},f,f", result, *two, pure=True) for two in pairs]
    )


def decode(builder: Any, bits: Value, dtype: np.dtype) -> Value:
    """The numbers that bits of a dtype stand for."""
    if dtype.kind == "b":
        return builder.zext(_is(builder, bits, "!=", 0), bits.type)
    if not dtypes.is_small_float(dtype):
        return builder.bitcast(bits, like(bits, number_type(dtype)))
    if dtype.name == "bfloat16":
        return builder.bitcast(_apply(builder.shl, resize(builder, bits, 32), 16), like(bits, F32))
    if dtype == np.float16 and on_gpu(builder):
        return _each_lane(builder, "cvt.f32.f16 $0, $1;", "=f,h", F32, bits)
    if dtype == np.float16 and host.CONVERTS_HALF:
        return builder.fpext(builder.bitcast(bits, like(bits, ir.HalfType())), like(bits, F32))
    return _decode_small(builder, bits, _format(dtype))


def convert(builder: Any, value: Value, source: np.dtype, target: np.dtype) -> Value:
    """From one number dtype to another that is a float, or an integer at least as wide."""
    kind = like(value, number_type(target))
    if not dtypes.is_float(target):
        return resize(builder, value, 8 * target.itemsize, source.kind == "i")
    if not dtypes.is_float(source):
        return (builder.sitofp if source.kind == "i" else builder.uitofp)(value, kind)
    return (
        value if source == target else (builder.fpext if target == FLOAT64 else builder.fptrunc)(value, kind)
    )


def _encode_float(builder: Any, value: Value, source: np.dtype, dtype: np.dtype) -> Value:
    bits = like(value, bits_type(dtype))
    if not dtypes.is_small_float(dtype):
        return builder.bitcast(convert(builder, value, source, dtype), bits)
    name = {"float16": "f16", "bfloat16": "bf16"}.get(dtype.name) if source == FLOAT32 else None
    if name and gpu_has(builder, (8, 0)) and value.type.count % 2 == 0:
        return builder.bitcast(_each_pair(builder, f"cvt.rn.{name}x2.f32", "=r", I32, value), bits)
    if name and gpu_has(builder, (8, 0) if name == "bf16" else (0, 0)):
        return _each_lane(builder, f"cvt.rn.{name}.f32 $0, $1;", "=h,f", I16, value)
    if dtype == np.float16 and source == FLOAT32 and host.CONVERTS_HALF:
        return builder.bitcast(builder.fptrunc(value, like(value, ir.HalfType())), bits)
    return _encode_small(builder, value, _format(dtype))


def _round_to_integer(builder: Any, value: Value, dtype: np.dtype) -> Value:
    """To nearest even, saturating. NaN becomes zero."""
    bits = like(value, bits_type(dtype))
    low, high = dtypes.integer_range(dtype)

    def compare(left: Value, comparison: str, number: float) -> Value:
        return builder.fcmp_ordered(comparison, left, constant(value.type, float(number)))

    whole = 2.0**52 if element_type(value) == F64 else 2.0**23  # from here on, every float is an integer
    if dtype.itemsize < 4:  # the sum has the rounded number in its low bits
        if low:
            value = builder.select(
                builder.fcmp_ordered("ord", value, value), value, constant(value.type, 0.0)
            )
        for comparison, limit in (">", low), ("<", high):
            value = builder.select(
                compare(value, comparison, limit), value, constant(value.type, float(limit))
            )
        shifted = builder.fadd(value, constant(value.type, 1.5 * whole))
        return builder.trunc(
            builder.bitcast(shifted, like(value, ir.IntType(64 if whole > 2.0**23 else 32))), bits
        )
    anchor = builder.select(compare(value, "<", 0), constant(value.type, -whole), constant(value.type, whole))
    fractional = builder.and_(compare(value, ">", -whole), compare(value, "<", whole))
    rounded = builder.select(fractional, builder.fsub(builder.fadd(value, anchor), anchor), value)
    above, below = compare(rounded, ">=", high + 1), compare(rounded, "<", low)
    inside = builder.and_(compare(rounded, ">=", low), builder.not_(above))
    safe = builder.select(inside, rounded, constant(value.type, 0.0))
    result = (builder.fptosi if low else builder.fptoui)(safe, bits)
    return builder.select(above, constant(bits, high), builder.select(below, constant(bits, low), result))


def _saturate(builder: Any, value: Value, signed: bool, dtype: np.dtype) -> Value:
    width = element_type(value).width
    low, high = dtypes.integer_range(dtype)
    least, most = constant(value.type, low), constant(value.type, high)
    compare = builder.icmp_signed if signed else builder.icmp_unsigned
    if high < (1 << width - signed) - 1:
        value = builder.select(compare(">", value, most), most, value)
    if signed and low > -(1 << width - 1):
        value = builder.select(compare("<", value, least), least, value)
    return resize(builder, value, 8 * dtype.itemsize, signed)


def encode(builder: Any, value: Value, source: np.dtype, old: Value | None, dtype: np.dtype) -> Value:
    """The bits of `value`, plus those in `old` if there are any, rounded once to `dtype`."""
    if dtypes.is_integer(source) and dtypes.is_integer(dtype):
        signed = source.kind == "i"
        if old is not None:
            width = 128 if 8 in (source.itemsize, dtype.itemsize) else 64
            old = resize(builder, decode(builder, old, dtype), width, dtype.kind == "i")
            value, signed = builder.add(resize(builder, value, width, signed), old), True
        return _saturate(builder, value, signed, dtype)
    narrow = source == FLOAT32 and dtype != FLOAT64 and (old is None or dtypes.is_float(dtype))
    exact = FLOAT32 if narrow else FLOAT64
    value = convert(builder, value, source, exact)
    if old is not None:
        value = builder.fadd(value, convert(builder, decode(builder, old, dtype), working(dtype), exact))
    if dtypes.is_float(dtype):
        return _encode_float(builder, value, exact, dtype)
    return _round_to_integer(builder, value, dtype)


def encoded(value: Any, old: Any, dtype: np.dtype) -> np.ndarray:
    """The twin of `encode`, in NumPy: `value` plus `old`, which may be None, as `dtype`."""
    if dtypes.is_integer(value.dtype) and dtypes.is_integer(dtype):
        exact = value.astype(object) + (0 if old is None else old.astype(object))
        return np.clip(exact, *dtypes.integer_range(dtype)).astype(dtype)
    narrow = working(value.dtype) == np.float32 and dtype != np.float64 and dtypes.is_float(dtype)
    value = value.astype(np.float32 if narrow else np.float64)
    if old is not None:
        value = value + old.astype(value.dtype)
    if dtypes.is_integer(dtype):
        whole = np.array([int(number) for number in np.nan_to_num(np.rint(value))], object)
        return np.clip(whole, *dtypes.integer_range(dtype)).astype(dtype)
    if dtypes.is_small_float(dtype) and value.dtype == np.float64:
        # ml_dtypes rounds to float32 first; a last bit that records any loss makes that harmless.
        single = value.astype(np.float32)
        towards_zero = np.where(abs(single) > abs(value), np.nextafter(single, np.float32(0)), single)
        value = (towards_zero.view(np.uint32) | (towards_zero != value)).view(np.float32)
    return np.asarray(value.astype(dtype))


# A float32 that has lost its last 13 bits.
_TF32 = _Format(1 << 18, 10, 127, 0x3FBFF, 0x3FC00, 0x3FE00)


def rounded_bits(builder: Any, value: Value, rounding: str) -> Value:
    """Float32s or float64s in the format of a `compute_dtype`; for tf32, in that of float32."""
    source = FLOAT64 if element_type(value) == F64 else FLOAT32
    if rounding == "tf32":
        return _apply(builder.shl, resize(builder, _encode_small(builder, value, _TF32), 32), 13)
    dtype = dtypes.named(rounding)
    name = {"float8_e4m3fn": "e4m3", "float8_e5m2": "e5m2"}.get(rounding)
    if name and source == FLOAT32 and gpu_has(builder, (8, 9)) and value.type.count % 2 == 0:
        pairs = _each_pair(builder, f"cvt.rn.satfinite.{name}x2.f32", "=h", I16, value)
        return builder.bitcast(pairs, like(value, bits_type(dtype)))
    if dtype.itemsize == 1:
        limit, infinite = _saturation(dtype)
        for comparison, sign in (">", 1), ("<", -1):
            beyond = builder.fcmp_ordered(comparison, value, constant(value.type, sign * limit))
            if not infinite:
                finite = builder.fcmp_ordered("!=", value, constant(value.type, sign * math.inf))
                beyond = builder.and_(beyond, finite)
            value = builder.select(beyond, constant(value.type, sign * limit), value)
    return _encode_float(builder, value, source, dtype)


def _saturation(dtype: np.dtype) -> tuple[float, bool]:
    """A float8's largest number, and whether infinity becomes it too. AMD's formats make that a NaN."""
    largest = np.array(_format(dtype).largest, np.uint8).view(dtype)
    return float(largest), not dtype.name.endswith("fnuz")


def round_to(builder: Any, value: Value, rounding: str) -> Value:
    """Float32s or float64s, rounded to a `compute_dtype` and kept in their own type."""
    dtype = FLOAT32 if rounding == "tf32" else dtypes.named(rounding)
    single = decode(builder, rounded_bits(builder, value, rounding), dtype)
    return builder.fpext(single, value.type) if element_type(value) == F64 else single


def rounded(value: np.ndarray, rounding: str) -> np.ndarray:
    """The twin of `round_to`."""
    if rounding == "tf32":
        last_place = np.maximum(np.frexp(value)[1], -125) - 11
        exact = np.ldexp(np.rint(np.ldexp(value.astype(np.float64), -last_place)), last_place)
        return np.asarray(exact.astype(np.float32).astype(value.dtype))
    dtype = dtypes.named(rounding)
    if dtype.itemsize == 1:
        limit, infinite = _saturation(dtype)
        value = np.where(np.isinf(value) & (not infinite), value, np.clip(value, -limit, limit))
    return encoded(value, None, dtype).astype(value.dtype)


def identity(reduction: Reduction, lanes: int) -> Value:
    return constant(ir.VectorType(number_type(reduction.accumulator), lanes), reduction.identity)


def tap_value(builder: Any, bits: Value, reduction: Reduction) -> Value:
    """Entries of the columns, as accumulators."""
    if reduction.imaginary:
        return like(bits, number_type(reduction.accumulator))(None)
    source = reduction.source
    return convert(builder, decode(builder, bits, source), working(source), reduction.accumulator)


def weighted(builder: Any, value: Value, weights: Value) -> Value:
    """A tap of weight zero does not count, even if it is NaN or infinite."""
    zeros = value.type(None)
    return builder.fmul(builder.select(builder.fcmp_unordered("!=", weights, zeros), value, zeros), weights)


def combine(builder: Any, total: Value, value: Value, reduction: Reduction) -> Value:
    floats = dtypes.is_float(reduction.accumulator)
    if reduction.saturates:
        name = f"llvm.uadd.sat.v{total.type.count}i{total.type.element.width}"
        return call(builder, name, total.type, total, value)
    if reduction.reduce in ("sum", "mean"):
        return (builder.fadd if floats else builder.add)(total, value)
    comparison = ">" if reduction.reduce == "max" else "<"
    if not floats:
        compare = builder.icmp_signed if reduction.accumulator.kind == "i" else builder.icmp_unsigned
        return builder.select(compare(comparison, value, total), value, total)
    # A NaN wins and stays, as in NumPy: no comparison displaces one, and all bits set make one.
    bits = like(value, bits_type(reduction.accumulator))
    best = builder.select(builder.fcmp_ordered(comparison, value, total), value, total)
    poison = builder.sext(builder.fcmp_unordered("uno", value, value), bits)
    return builder.bitcast(builder.or_(builder.bitcast(best, bits), poison), value.type)


def _mean(
    builder: Any, total: Value, count: Value, reciprocal: Value | None, reduction: Reduction
) -> tuple[Value, np.dtype]:
    """The quotient, and its dtype."""
    sums = reduction.accumulator
    if reduction.short_mean and sums.itemsize == 2:
        return quotients.of_bytes(builder, total, count, reciprocal, sums.kind == "i"), np.dtype(np.int16)
    if reduction.short_mean:
        return quotients.of_halfwords(builder, total, count), sums
    exact = reduction._replace(narrow_sums=None).accumulator
    return builder.fdiv(*(convert(builder, value, sums, exact) for value in (total, count))), exact


def finish(
    builder: Any, total: Value, count: Value | None, old: Value | None, fill: Value, reduction: Reduction,
    reciprocal: Value | None = None,
) -> Value:  # fmt: skip
    """The result's bits. `count` reduced the weights as `total` did the taps; `old` and `fill` are bits."""
    accumulator, result = reduction.accumulator, reduction.result
    value, dtype = (
        _mean(builder, total, count, reciprocal, reduction)
        if reduction.reduce == "mean"
        else (total, accumulator)
    )
    bits = encode(builder, value, dtype, old, result)
    if count is None:
        return bits
    if old is not None:
        fill = encode(builder, decode(builder, fill, result), working(result), old, result)
    equal = builder.fcmp_ordered if dtypes.is_float(accumulator) else builder.icmp_unsigned
    return builder.select(equal("==", count, identity(reduction, count.type.count)), fill, bits)
