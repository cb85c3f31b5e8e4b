"""Stand-ins for the scalar functions that an epilogue may call, where the backends would differ.

On a GPU, Numba's `max` and `min` drop a NaN that Python's keep, and most of NumPy's functions are missing.
"""

import cmath
import math
import operator
from collections.abc import Callable
from typing import Any

import numba
import numpy as np
from numba.extending import overload, register_jitable

from numcol.jit.epilogue.division import quotient
from numcol.jit.primitives import primitive, rename, specialised

_ALL_WHOLE = 2**52  # from here on, every float is an integer


def _common_type(first: Any, second: Any) -> Any:
    """NumPy's promotion, except that an integer and a float32 make a float32."""
    kinds = [numba.types.unliteral(kind) for kind in (first, second)]
    if not all(isinstance(kind, numba.types.Number | numba.types.Boolean) for kind in kinds):
        return None
    dtypes = [np.dtype(kind.name) for kind in kinds]
    floats = [dtype for dtype in dtypes if dtype.kind in "fc"]
    return (numba.from_dtype(np.result_type(*floats or dtypes)),) * 3


@primitive(_common_type, lambda builder, value, other: value)
def _promoted(value: Any, other: Any) -> Any:
    """`value` in the type that the two have in common."""
    return value


def _extreme(builtin: Callable[..., Any]) -> Callable[..., Any]:
    largest = builtin is max

    def extreme(*values: Any) -> Any:
        return builtin(*values)

    @specialised(largest)
    def of_two(first: Any, second: Any) -> Any:
        first, second = _promoted(first, second), _promoted(second, first)
        return second if (second > first if largest else second < first) else first

    @overload(extreme, strict=False)
    def choose(*values: Any) -> Any:
        if len(values) == 1:
            return lambda *values: builtin(values[0])
        if len(values) == 2:
            return lambda *values: of_two(values[0], values[1])
        return lambda *values: extreme(*((of_two(values[0], values[1]),) + values[2:]))  # noqa: RUF005

    return extreme


_max, _min = _extreme(max), _extreme(min)


@register_jitable
def _maximum(first: Any, second: Any) -> Any:
    return _max(first, second) if second == second else _promoted(second, first)


@register_jitable
def _minimum(first: Any, second: Any) -> Any:
    return _min(first, second) if second == second else _promoted(second, first)


@register_jitable
def _clip(value: Any, low: Any, high: Any) -> Any:
    return _minimum(_maximum(value, low), high)


@register_jitable
def _where(condition: Any, first: Any, second: Any) -> Any:
    return _promoted(first, second) if condition else _promoted(second, first)


@register_jitable
def _sign(value: Any) -> Any:
    return _where(value > 0, 1, _where(value < 0, -1, value))


@register_jitable
def _square(value: Any) -> Any:
    return value * value


@register_jitable
def _floor(value: Any) -> Any:
    return _where(abs(value) < _ALL_WHOLE, math.floor(value), value)


@register_jitable
def _ceil(value: Any) -> Any:
    return -_floor(-value)


@register_jitable
def _trunc(value: Any) -> Any:
    return _ceil(value) if value < 0 else _floor(value)


@register_jitable
def _rint(value: Any) -> Any:
    return _where(abs(value) < _ALL_WHOLE, round(value), value)


@register_jitable
def _exp2(value: Any) -> Any:
    return _promoted(2, value) ** value


@register_jitable
def _logaddexp(first: Any, second: Any) -> Any:
    gap = _where(first == second, 0, -abs(first - second))
    return _maximum(first, second) + math.log1p(math.exp(gap))


def _real_or_complex(name: str) -> Callable[[Any], Any]:
    real, complex_ = getattr(math, name), getattr(cmath, name)

    def function(value: Any) -> Any:
        return getattr(np, name)(value)

    @overload(function, strict=False)
    def choose(value: Any) -> Any:
        chosen = complex_ if isinstance(value, numba.types.Complex) else real
        return rename(lambda value: chosen(value), name)

    return function


SUBSTITUTES: dict[Any, Any] = {
    max: _max, min: _min, np.maximum: _maximum, np.minimum: _minimum, np.clip: _clip, np.where: _where,
    np.sign: _sign, np.square: _square, np.abs: abs, np.fabs: math.fabs, np.expm1: math.expm1,
    np.log1p: math.log1p, np.floor: _floor, np.ceil: _ceil, np.trunc: _trunc, np.rint: _rint, np.round: _rint,
    np.exp2: _exp2, np.logaddexp: _logaddexp, np.power: operator.pow, np.negative: operator.neg,
    np.add: operator.add, np.subtract: operator.sub, np.multiply: operator.mul, np.divide: quotient,
    operator.truediv: quotient, np.copysign: math.copysign,
} | {getattr(np, name): _real_or_complex(name) for name in ("exp", "sqrt", "isfinite", "isinf")}  # fmt: skip
