"""Functions that vectors have no instruction for, as graphs. Those of floats err by a few units in the last
place."""

import functools
import math
from collections.abc import Sequence

import numpy as np

from numcol.core.dtypes import FLOAT32, FLOAT64
from numcol.jit.graph.nodes import Node

_LN2_HIGH = 355 / 512  # so short that its multiples are exact
_LN2_LOW = -2.121944400546905827679e-4
_TAN_EIGHTH = math.tan(math.pi / 8)


def signed_bits(dtype: np.dtype) -> np.dtype:
    return np.dtype(f"i{dtype.itemsize}")


def floor_divmod(dividend: Node, divisor: Node) -> tuple[Node, Node]:
    """Of integers, as in NumPy: a divisor of zero gives zeros."""
    by_zero = divisor.equals(0)
    divisor = by_zero.where(1, divisor)
    if dividend.dtype.kind == "u":
        quotient = dividend // divisor
    else:
        unsigned, negative = np.dtype(f"u{dividend.dtype.itemsize}"), (dividend ^ divisor) < 0
        top, bottom = ((part < 0).where(-part, part).astype(unsigned) for part in (dividend, divisor))
        magnitude = (negative.where(top + (bottom - 1), top) // bottom).astype(dividend.dtype)
        quotient = negative.where(-magnitude, magnitude)
    return by_zero.where(0, quotient), dividend - quotient * divisor


def float_divmod(dividend: Node, divisor: Node) -> tuple[Node, Node]:
    rest = dividend.call("fmod", divisor)
    over = rest.differs(0) & ((rest < 0) ^ (divisor < 0))
    quotient = ((dividend - rest) / divisor).call("rint") - over.astype(rest.dtype)
    return divisor.equals(0).where(dividend / divisor, quotient), over.where(rest + divisor, rest)


def _polynomial(x: Node, coefficients: Sequence[float]) -> Node:
    *rest, last = coefficients
    return functools.reduce(lambda total, each: total * x + each, reversed(rest), x.like(last))


def exp(x: Node) -> Node:
    info, integer = np.finfo(x.dtype), signed_bits(x.dtype)
    limit, rounder = (info.maxexp + info.nmant) * math.log(2), 1.5 * 2.0**info.nmant
    x = x.like(limit).minimum(x.like(-limit).maximum(x))
    shifted = x * (1 / math.log(2)) + rounder  # leaves the nearest integer in the low bits
    twos = shifted - rounder
    left = x - twos * _LN2_HIGH - twos * _LN2_LOW
    series = _polynomial(
        left, [1 / math.factorial(power) for power in range(8 if x.dtype == FLOAT32 else 14)]
    )
    power = shifted.view(integer) - x.like(rounder).view(integer)
    for half in power >> 1, power - (power >> 1):  # the whole power of two may be out of range
        series = series * (half + (info.maxexp - 1) << info.nmant).view(x.dtype)
    return series


def log(x: Node) -> Node:
    info, integer = np.finfo(x.dtype), signed_bits(x.dtype)
    tiny = x < float(info.smallest_normal)
    bits = tiny.where(x * 2.0**info.nmant, x).view(integer)
    power = bits - x.like(math.sqrt(0.5)).view(integer) >> info.nmant
    near_one = (bits - (power << info.nmant)).view(x.dtype)
    twos = power.astype(np.dtype(np.int32)).astype(x.dtype) - tiny.astype(x.dtype) * info.nmant
    ratio = (near_one - 1) / (near_one + 1)
    series = _polynomial(ratio * ratio, [2 / odd for odd in range(1, 11 if x.dtype == FLOAT32 else 23, 2)])
    value = ratio * series + twos * _LN2_LOW + twos * _LN2_HIGH
    return ((x > 0) & (x < math.inf)).where(value, x.equals(0).where(-math.inf, (x < 0).where(math.nan, x)))


@functools.cache
def _economised(series: tuple[float, ...], low: float, high: float, terms: int) -> list[float]:
    """A shorter polynomial that is as good between two bounds as the series' first terms are near zero."""
    whole = np.polynomial.Polynomial(series).convert((low, high), np.polynomial.Chebyshev)
    return list(whole.truncate(terms).convert(kind=np.polynomial.Polynomial).coef)


def _small_atan(ratio: Node) -> Node:
    """Of at most an eighth of a half turn."""
    series, square = tuple((-1) ** at / (2 * at + 1) for at in range(1, 21)), ratio * ratio
    shorter = _economised(series, 0, _TAN_EIGHTH**2, 4) if ratio.dtype == FLOAT32 else series
    return _polynomial(square, shorter) * (square * ratio) + ratio


def atan(x: Node) -> Node:
    size = abs(x)
    steep, turned = size > 1 / _TAN_EIGHTH, size > _TAN_EIGHTH
    turn = turned.where(x.like(1), 0)
    ratio = steep.where(-1, size - turn) / steep.where(size, size * turn + 1)
    return (_small_atan(ratio) + steep.where(math.pi / 2, turn * (math.pi / 4))).call("copysign", x)


def atan2(y: Node, x: Node) -> Node:
    steep = abs(y) > abs(x)
    low, high = steep.where(abs(x), abs(y)), steep.where(abs(y), abs(x))
    both_infinite, huge = low.equals(math.inf), high > 2.0**100
    low, high = (both_infinite.where(1, huge.where(each * 0.25, each)) for each in (low, high))
    turned = low > high * _TAN_EIGHTH
    angle = _small_atan(
        turned.where(low - high, low) / turned.where(low + high, high.equals(0).where(1, high))
    )
    angle = turned.where(angle + math.pi / 4, angle)
    angle = steep.where(math.pi / 2 - angle, angle)
    return (x.view(signed_bits(x.dtype)) < 0).where(math.pi - angle, angle).call("copysign", y)


def hypot(x: Node, y: Node) -> Node:
    """Scales by a power of two where the squares would overflow or vanish."""
    largest, edge = abs(x).maximum(abs(y)), 2.0 ** (60 if x.dtype == FLOAT32 else 500)
    far = 2.0 ** (100 if x.dtype == FLOAT32 else 600)
    down, up = (
        (largest > edge).where(big, (largest < 1 / edge).where(1 / big, x.like(1))) for big in (1 / far, far)
    )
    length = ((x * down) * (x * down) + (y * down) * (y * down)).call("sqrt") * up
    return (abs(x).equals(math.inf) | abs(y).equals(math.inf)).where(math.inf, length)


def power(base: Node, exponent: int) -> Node:
    """By squaring. The exponent is positive."""
    if exponent == 1:
        return base
    half = power(base * base, exponent // 2)
    return half * base if exponent % 2 else half


def float_for(dtype: np.dtype) -> np.dtype:
    """In which NumPy takes a mean."""
    return dtype if dtype.kind == "f" else FLOAT64
