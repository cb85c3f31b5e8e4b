"""Elementary functions of float32, as inline code that errs by a few units in the last place."""

import functools
import math
from collections.abc import Callable

import numpy as np

from numcol.core.dtypes import FLOAT32
from numcol.jit import host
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
TAIL_IS_ZERO = 13.25  # of the normal distribution, whose density then has such a power
_EXPONENT_BIAS, _MANTISSA_BITS = 127, 23
_EXP_IS_ZERO, _EXPM1_IS_MINUS_ONE, _TANH_IS_ONE = -104.0, -20.0, 10.0
_LN2_HIGH = 355 / 512  # so short that its multiples are exact
# The normal distribution's tail beyond a, times exp(a * a / 2), as a ratio of polynomials. It is a minimax
# fit from 0 to 14, with a relative error of 6e-9.
_TAIL_ABOVE = 0.5, 0.437250666, 0.18246165, 0.0403724931, 0.00407760086
_TAIL_BELOW = 1, 1.67238629, 1.19928998, 0.467428624, 0.101205643, 0.0102209008
_FUSES = not host.IS_X86 or ("fma" in host.FEATURES and host.VECTOR_BYTES > 16)  # a product and a sum
_HALF_LN2 = 0.347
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


def _reduced(x: Floats, scale: float = 1, squared: bool = False) -> tuple[Floats, Floats]:
    """(shifted, left) with exp(scale * x) == 2**n * exp(scale * left), or the same of x * x if `squared`.

    The low bits of `shifted` are the biased exponent of 2**n. `scale` is a power of two, or its negative.
    """
    shifted = (x * x if squared else x).fma(scale * LOG2_E, ROUNDER + _EXPONENT_BIAS)
    twos = shifted - (ROUNDER + _EXPONENT_BIAS)
    if not squared:
        left = twos.fma(-_LN2_HIGH / scale, x)
    elif x.gpu or _FUSES:
        left = x.fma(x, twos * (-_LN2_HIGH / scale))
    else:
        high = x.on_bits("and_", _HIGH_HALF)
        left = high.fma(high, twos * (-_LN2_HIGH / scale)) + (x - high) * (x + high)
    return shifted, twos.fma((_LN2_HIGH - math.log(2)) / scale, left)


def _expm1_over(x: float) -> float:
    return math.expm1(x) / x if x else 1.0


def _beyond_linear(x: float) -> float:
    return (math.expm1(x) - x) / x**2 if abs(x) > 1e-9 else 0.5


def _small_expm1(left: Floats) -> Floats:
    return (left * left).fma(left.polynomial(fitted(_beyond_linear, -_HALF_LN2, _HALF_LN2, 4)), left)


def exp_parts(x: Floats, scale: float = 1, squared: bool = False) -> tuple[Floats, Floats]:
    """Two factors of exp(scale * x), or of exp(scale * x * x), for an exponent within `EXP_RANGE`.

    The first is a power of two. It is 0 or infinity up to half a binade early, at the ends of the floats.
    """
    shifted, left = _reduced(x, scale, squared)
    series = 1, *fitted(_expm1_over, -_HALF_LN2, _HALF_LN2, 4)
    scaled = [each * scale**power for power, each in enumerate(series)]
    return shifted.on_bits("shl", _MANTISSA_BITS), left.polynomial(scaled)


def normal_exp(x: Floats) -> Floats:
    """Of a number under 88, for terms that vanish anyway near the least normal float."""
    if x.rough:
        return (x * LOG2_E).ptx("ex2.approx.ftz")
    power, rest = exp_parts(x.at_least(EXP_RANGE[0]))
    return power * rest


def exp(x: Floats) -> Floats:
    if x.rough:
        return (x * LOG2_E).ptx("ex2.approx")
    shifted, left = _reduced(x.at_least(_EXP_IS_ZERO).at_most(EXP_RANGE[1]))
    negative = x < 0  # the whole power of two may be out of range
    power = (shifted + x.full(-32).where(negative, 32)).on_bits("shl", _MANTISSA_BITS)
    return power.fma(_small_expm1(left), power) * x.full(2.0**32).where(negative, 2.0**-32)


def _moderate_expm1(x: Floats) -> Floats:
    """Of a number within `EXP_RANGE`."""
    if x.rough:
        return (normal_exp(x) - 1).where(abs(x) < 2**-6, (x * 0.5).fma(x, x))
    shifted, left = _reduced(x)
    power = shifted.on_bits("shl", _MANTISSA_BITS)
    return power.fma(_small_expm1(left), power - 1)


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


def less_normal_tail(start: Floats, factor: Floats, size: Floats) -> Floats:
    """`start`, less `factor` times the normal distribution's tail beyond a `size` up to `TAIL_IS_ZERO`."""
    power, rest = exp_parts(size, -0.5, squared=True)
    smooth = size.polynomial([-each for each in _TAIL_ABOVE]) / size.polynomial(_TAIL_BELOW)
    return (smooth * (factor * rest)).fma(power, start)


def _erf_over_root(square: float) -> float:
    return math.erf(math.sqrt(square)) / math.sqrt(square)


def erf(x: Floats) -> Floats:
    far = less_normal_tail(x.full(1), x.full(2), (abs(x) * math.sqrt(2)).at_most(TAIL_IS_ZERO))
    near = (x * x).polynomial(fitted(_erf_over_root, 0, 1, 6)) * x
    return far.on_bits("or_", x.on_bits("and_", SIGN)).where(abs(x) < 1, near)
