"""The named activations on vectors of float32, to within a few units in the last place."""

import functools
import math
from typing import Any

import numpy as np

from numcol.cpu.conv.common.vectors import Floats, at_least
from numcol.jit.primitives import Value

_ROUNDER = 1.5 * 2**23  # adding it leaves the nearest integer in the low bits
_EXPONENT_BIAS, _MANTISSA_BITS = 127, 23
_EXP_RANGE = -88.0, 89.0  # the powers of two at its ends have the bits of zero and of infinity
_LN2_HIGH = 355 / 512  # so short that its multiples are exact
_EXPM1_SERIES = [1 / math.factorial(power) for power in range(2, 8)]
_TANH_IS_ONE = 10.0
_TAIL_IS_ZERO = 14.0  # of the normal distribution
_TAIL_SCALE, _TAIL_DEGREE = 4.0, 9
_HIGH_HALF = -(1 << 12)  # these bits of a float32 have an exact square


def _exp_parts(x: Floats, small: Floats | None = None) -> tuple[Floats, Floats]:
    """(power, rest) with exp(x + small) == power * (1 + rest), where power is a power of two."""
    x = x.at_least(_EXP_RANGE[0]).at_most(_EXP_RANGE[1])
    shifted = x.fma(1 / math.log(2), _ROUNDER + _EXPONENT_BIAS)
    twos = shifted - (_ROUNDER + _EXPONENT_BIAS)
    left = twos.fma(_LN2_HIGH - math.log(2), twos.fma(-_LN2_HIGH, x))
    left = left if small is None else left + small
    rest = (left * left).fma(left.polynomial(_EXPM1_SERIES), left)
    return shifted.on_bits("shl", _MANTISSA_BITS), rest


def _one_plus_exp(x: Floats) -> Floats:
    power, rest = _exp_parts(x)
    return power.fma(rest + 1, 1)


def _sigmoid(x: Floats) -> Floats:
    return x.full(1) / _one_plus_exp(-x)


def _silu(x: Floats) -> Floats:
    return x.at_least(-_EXP_RANGE[1]) / _one_plus_exp(-x)


def _tanh(x: Floats) -> Floats:
    power, rest = _exp_parts(x.at_most(_TANH_IS_ONE).at_least(-_TANH_IS_ONE) * 2)
    less_one = power.fma(rest, power - 1)
    return less_one / (less_one + 2)


@functools.cache
def _tail_series() -> list[float]:
    """The normal distribution's tail beyond a, times exp(a * a / 2) * (a + scale), is smooth in
    (a - scale) / (a + scale). These are the coefficients of its Chebyshev interpolant."""

    def smooth(ratios: np.ndarray) -> np.ndarray:
        points = _TAIL_SCALE * (1 + ratios) / (1 - ratios)
        tails = np.array([math.erfc(point / math.sqrt(2)) / 2 for point in points])
        return np.asarray(tails * np.exp(points**2 / 2) * (points + _TAIL_SCALE))

    domain = -1, (_TAIL_IS_ZERO - _TAIL_SCALE) / (_TAIL_IS_ZERO + _TAIL_SCALE)
    series = np.polynomial.Chebyshev.interpolate(smooth, _TAIL_DEGREE, domain)
    return list(series.convert(kind=np.polynomial.Polynomial).coef)


def _gelu(x: Floats) -> Floats:
    size = abs(x).at_most(_TAIL_IS_ZERO)
    high, inverse = size.on_bits("and_", _HIGH_HALF), x.full(1) / (size + _TAIL_SCALE)
    power, rest = _exp_parts(high * high * -0.5, (high - size) * (high + size) * 0.5)
    smooth = ((size - _TAIL_SCALE) * inverse).polynomial(_tail_series()) * (size * inverse)
    return x.at_least(0) - smooth.fma(rest, smooth) * power


_FUNCTIONS = {"gelu": _gelu, "silu": _silu, "sigmoid": _sigmoid, "tanh": _tanh}


def covers(name: str | None, dtype: np.dtype) -> bool:
    return name == "relu" or (name in _FUNCTIONS and dtype == np.float32)


def activate(builder: Any, name: str, numbers: Value, dtype: np.dtype) -> Value:
    if name != "relu":
        return _FUNCTIONS[name](Floats(builder, numbers)).value
    return at_least(builder, numbers, numbers.type(None), dtype)
