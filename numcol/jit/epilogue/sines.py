"""The sine and cosine of any float32, as inline code that errs by a few units in the last place."""

import math
from fractions import Fraction
from typing import Any

from llvmlite import ir

from numcol.jit.epilogue.elementary import ROUNDER, fitted
from numcol.jit.floats import Floats, intrinsic
from numcol.jit.primitives import Value, assembly, constant, like

_OVER_PI = Fraction(0xA2F9836E4E441529FC2757D1F534DDC0DB6295993C439041, 2**193)
_NEAR = 4096.0  # up to here, a count of quarter turns has 12 bits


def _pieces(number: Fraction, bits: int, count: int) -> list[float]:
    """Floats that add up to the number. All but the last have so few bits that their multiples are exact."""
    if count == 1:
        return [float(number)]
    unit = Fraction(2) ** (math.frexp(number)[1] - bits)
    first = round(number / unit) * unit
    return [float(first), *_pieces(number - first, bits, count - 1)]


def _reduce_near(x: Floats, phase: float) -> tuple[Floats, Floats]:
    """(angle, count): x is the angle plus `count - phase` half turns. The count is added to `ROUNDER`."""
    count = x.fma(float(_OVER_PI), phase) + ROUNDER
    halves = count - ROUNDER - phase
    for piece in _pieces(1 / _OVER_PI, 12, 4):
        x = halves.fma(-piece, x)
    return x, count


def _reduce_far(x: Floats, phase: float) -> tuple[Floats, Floats]:
    """Payne and Hanek's method. Each product is exact in float64, and sheds its whole turns."""
    builder = x.builder
    wide = builder.fpext(x.value, kind := like(x.value, ir.DoubleType()))

    def nearest(value: Value) -> Value:
        if x.gpu:
            return assembly(builder, "cvt.rni.f64.f64 $0, $1;", "=d,d", kind, value, pure=True)
        return intrinsic(builder, "rint", value)

    turns = constant(kind, phase / 2)
    for piece in _pieces(_OVER_PI / 2, 29, 6):
        product = builder.fmul(wide, constant(kind, piece))
        turns = builder.fadd(turns, builder.fsub(product, nearest(product)))
    count = nearest(halves := builder.fadd(turns, turns))
    angle = builder.fmul(builder.fsub(halves, count), constant(kind, math.pi))
    return x.new(builder.fptrunc(angle, x.value.type)), x.new(builder.fptrunc(count, x.value.type)) + ROUNDER


def _in_any_lane(builder: Any, condition: Value) -> Value:
    flags = ir.IntType(getattr(condition.type, "count", 1))
    return builder.icmp_unsigned("!=", builder.bitcast(condition, flags), flags(0))


def _beyond_linear(square: float) -> float:
    return (math.sin(math.sqrt(square)) / math.sqrt(square) - 1) / square


def _sine(x: Floats, phase: float) -> Floats:
    """Of x plus `phase` half turns."""
    builder, near, is_far = x.builder, _reduce_near(x, phase), abs(x) > _NEAR
    before = builder.block
    with builder.if_then(_in_any_lane(builder, is_far), likely=False):
        mixed = [own.where(is_far, far) for own, far in zip(near, _reduce_far(x, phase), strict=True)]
        after = builder.block
    angle, count = merged = [x.new(builder.phi(x.value.type)) for _ in near]
    for each, own, other in zip(merged, near, mixed, strict=True):
        each.value.add_incoming(own.value, before)
        each.value.add_incoming(other.value, after)
    square = angle * angle
    value = (square * angle).fma(square.polynomial(fitted(_beyond_linear, 0, 2.48, 4)), angle)
    return value.on_bits("xor", count.on_bits("shl", 31))


def sin(x: Floats) -> Floats:
    return _sine(x, 0.0)


def cos(x: Floats) -> Floats:
    return _sine(x, 0.5)
