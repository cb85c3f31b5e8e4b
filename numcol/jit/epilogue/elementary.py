"""Elementary functions of float32, as inline code that errs by a few units in the last place."""

import functools
import math
from collections.abc import Callable

import numpy as np

from numcol.core.dtypes import FLOAT32
from numcol.jit.floats import Floats, intrinsic
from numcol.jit.graph import functions
from numcol.jit.graph.emit import emit
from numcol.jit.graph.expression import Expression
from numcol.jit.graph.nodes import Extern, Graph
from numcol.jit.primitives import element_type

ROUNDER = 1.5 * 2**23  # adding it leaves the nearest integer in the low bits
SIGN = -(1 << 31)
LOG2_E = 1 / math.log(2)
EXP_RANGE = -88.0, 89.0  # the powers of two at its ends have the bits of zero and of infinity
TAIL_IS_ZERO = 14.0  # of the normal distribution
_EXPONENT_BIAS, _MANTISSA_BITS = 127, 23
_EXP_IS_ZERO, _EXPM1_IS_MINUS_ONE, _TANH_IS_ONE = -104.0, -20.0, 10.0
_LN2_HIGH = 355 / 512  # so short that its multiples are exact
_EXPM1_SERIES = [1 / math.factorial(power) for power in range(2, 8)]
_TAIL_SCALE = 4.0
_HIGH_HALF = -(1 << 12)  # these bits of a float32 have an exact square


@functools.cache
def fitted(function: Callable[[float], float], low: float, high: float, degree: int) -> list[float]:
    """The coefficients of its Chebyshev interpolant between two bounds, the constant term first."""
    series = np.polynomial.Chebyshev.interpolate(np.vectorize(function), degree, (low, high))
    return list(series.convert(kind=np.polynomial.Polynomial).coef)


def sqrt(x: Floats) -> Floats:
    return x.ptx("sqrt.approx") if x.gpu else x.new(intrinsic(x.builder, "sqrt", x.value))


def rsqrt(x: Floats) -> Floats:
    return x.ptx("rsqrt.approx") if x.gpu else x.full(1) / sqrt(x)


def exp_parts(x: Floats, small: Floats | None = None) -> tuple[Floats, Floats]:
    """(power, rest) with exp(x + small) == power * (1 + rest), where power is a power of two.

    That power is 0 or infinity up to half a binade early, at the ends of the normal floats.
    """
    shifted, rest = _reduced(x.at_least(EXP_RANGE[0]).at_most(EXP_RANGE[1]), small)
    return shifted.on_bits("shl", _MANTISSA_BITS), rest


def _reduced(x: Floats, small: Floats | None = None) -> tuple[Floats, Floats]:
    """As `exp_parts`, with the power's biased exponent in the low bits."""
    shifted = x.fma(LOG2_E, ROUNDER + _EXPONENT_BIAS)
    twos = shifted - (ROUNDER + _EXPONENT_BIAS)
    left = twos.fma(_LN2_HIGH - math.log(2), twos.fma(-_LN2_HIGH, x))
    left = left if small is None else left + small
    return shifted, (left * left).fma(left.polynomial(_EXPM1_SERIES), left)


def normal_exp(x: Floats) -> Floats:
    """For terms that vanish or saturate anyway near the ends of the normal floats."""
    if x.rough:
        return (x * LOG2_E).ptx("ex2.approx.ftz")
    power, rest = exp_parts(x)
    return power * (rest + 1)


def exp(x: Floats) -> Floats:
    if x.rough:
        return (x * LOG2_E).ptx("ex2.approx")
    shifted, rest = _reduced(x.at_least(_EXP_IS_ZERO).at_most(EXP_RANGE[1]))
    negative = x < 0  # the whole power of two may be out of range
    power = (shifted + x.full(-32).where(negative, 32)).on_bits("shl", _MANTISSA_BITS)
    return power.fma(rest, power) * x.full(2.0**32).where(negative, 2.0**-32)


def _moderate_expm1(x: Floats) -> Floats:
    """Of a number within `EXP_RANGE`."""
    if x.rough:
        return (normal_exp(x) - 1).where(abs(x) < 2**-6, (x * 0.5).fma(x, x))
    shifted, rest = _reduced(x)
    power = shifted.on_bits("shl", _MANTISSA_BITS)
    return power.fma(rest, power - 1)


def expm1_of_negative(x: Floats) -> Floats:
    return _moderate_expm1(x.at_least(_EXPM1_IS_MINUS_ONE))


def expm1(x: Floats) -> Floats:
    return expm1_of_negative(x).where(x > -_EXPM1_IS_MINUS_ONE, exp(x))


def tanh(x: Floats) -> Floats:
    less_one = _moderate_expm1(x.at_most(_TANH_IS_ONE).at_least(-_TANH_IS_ONE) * 2)
    return less_one.over(less_one + 2)


@functools.cache
def _log_graph() -> Expression:
    graph, given = Graph(), Extern(lambda _, arguments, lane: arguments[0], lambda arguments, _: arguments[0])
    return Expression([functions.log(graph.node("extern", FLOAT32, graph.lane(), detail=given))])


def log(x: Floats) -> Floats:
    builder, kind = x.builder, x.value.type
    lanes = getattr(kind, "count", 1)
    value = x.value if lanes > 1 else builder.bitcast(x.value, element_type(x.value))  # one lane is a scalar
    return x.new(builder.bitcast(emit(builder, _log_graph(), [value], lanes)[0], kind))


def log1p(x: Floats) -> Floats:
    """The logarithm of the rounded sum, and a correction for what the rounding lost."""
    rounded = x + 1
    lost = (x - (rounded - 1)) / rounded
    return log(rounded) + x.full(0).where(abs(lost) < 1, lost)


def _scaled_tail(ratio: float) -> float:
    """The normal distribution's tail beyond a, times exp(a * a / 2) * (a + scale), is smooth in
    (a - scale) / (a + scale)."""
    point = _TAIL_SCALE * (1 + ratio) / (1 - ratio)
    return math.erfc(point / math.sqrt(2)) / 2 * math.exp(point**2 / 2) * (point + _TAIL_SCALE)


def normal_tail(size: Floats, factor: Floats) -> Floats:
    """`factor` times the normal distribution's tail beyond a `size` from 0 to `TAIL_IS_ZERO`."""
    high, inverse = size.on_bits("and_", _HIGH_HALF), size.full(1) / (size + _TAIL_SCALE)
    power, rest = exp_parts(high * high * -0.5, (high - size) * (high + size) * 0.5)
    series = fitted(_scaled_tail, -1, (TAIL_IS_ZERO - _TAIL_SCALE) / (TAIL_IS_ZERO + _TAIL_SCALE), 9)
    smooth = ((size - _TAIL_SCALE) * inverse).polynomial(series) * (factor * inverse)
    return smooth.fma(rest, smooth) * power


def _erf_over_root(square: float) -> float:
    return math.erf(math.sqrt(square)) / math.sqrt(square)


def erf(x: Floats) -> Floats:
    far = x.full(1) - normal_tail((abs(x) * math.sqrt(2)).at_most(TAIL_IS_ZERO), x.full(2))
    near = (x * x).polynomial(fitted(_erf_over_root, 0, 1, 6)) * x
    return far.on_bits("or_", x.on_bits("and_", SIGN)).where(abs(x) < 1, near)
