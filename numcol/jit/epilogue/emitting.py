"""Makes inline LLVM code of a `Formula`. `evaluate` is its twin, for the simulator."""

import functools
import math
import operator
from collections.abc import Callable, Sequence
from typing import Any

import numba
import numpy as np
from llvmlite import ir

from numcol.jit.epilogue import elementary, sines
from numcol.jit.epilogue.activations import ACTIVATIONS, CUBIC, SOFTPLUS_IS_LINEAR, TWICE_SLOPE
from numcol.jit.epilogue.elementary import EXP_RANGE, TAIL_IS_ZERO, fitted, normal_exp
from numcol.jit.epilogue.formula import Formula
from numcol.jit.floats import Floats
from numcol.jit.primitives import Value, on_gpu, pack, primitive, typed, unpack


def _one_plus_exp(x: Floats) -> Floats:
    if x.rough:
        return normal_exp(x) + 1
    power, rest = elementary.exp_parts(x)
    return power.fma(rest + 1, 1)


def _log2_of_tail(size: float) -> float:
    return math.log2(math.erfc(size / math.sqrt(2)) / 2)


@functools.cache
def _rough_tail() -> list[float]:
    """A polynomial for `_log2_of_tail`. Past 5.5, a float16 result is zero, and a bfloat16 needs less."""
    sizes = np.linspace(0, TAIL_IS_ZERO, 512)
    logs, weights = [*map(_log2_of_tail, sizes)], np.interp(sizes, (0, 4.2, 5.5), (1, 1, 1 / 8))
    return list(np.polynomial.polynomial.polyfit(sizes, logs, 7, w=weights))


def _gelu(x: Floats) -> Floats:
    size = abs(x).at_most(TAIL_IS_ZERO)
    if x.rough:
        return (-size).fma(size.polynomial(_rough_tail()).ptx("ex2.approx.ftz"), x.at_least(0))
    return x.at_least(0) - elementary.normal_tail(size, size)


def _hardsigmoid(x: Floats) -> Floats:
    return (x + 3).at_least(0).at_most(6) * (1 / 6) if x.rough else (x + 3).at_least(0).at_most(6) / 6


def _mish(x: Floats) -> Floats:
    """With e = exp(x), tanh(log(1 + e)) is e * (e + 2) / (e * (e + 2) + 2)."""
    power = normal_exp(x.at_most(SOFTPLUS_IS_LINEAR))
    grown = power * (power + 2)
    return x * grown.over(grown + 2)


def _atanh_over_root(square: float) -> float:
    return 2 * math.atanh(math.sqrt(square)) / math.sqrt(square)


def _softplus(x: Floats) -> Floats:
    """log(1 + e) is 2 * atanh(e / (e + 2))."""
    power = normal_exp(-abs(x))
    ratio = power.over(power + 2)
    series = fitted(_atanh_over_root, 0, 1 / 9, 2 if x.rough else 4)
    return ratio.fma((ratio * ratio).polynomial(series), x.at_least(0))


_EMITTERS: dict[str, Callable[..., Floats]] = {
    **{name: getattr(elementary, name) for name in ("sqrt", "rsqrt", "exp", "expm1", "log", "log1p")},
    **{name: getattr(elementary, name) for name in ("erf", "tanh")},
    **{name: getattr(operator, name) for name in ("neg", "abs", "add", "sub", "mul")},
    "sin": sines.sin,
    "cos": sines.cos,
    "relu": lambda x: x.at_least(0),
    "relu6": lambda x: x.at_most(6).at_least(0),  # a GPU rectifies as it rounds to 16 bits
    "gelu": _gelu,
    "gelu_tanh": lambda x: x.over(_one_plus_exp(x * (x * x).fma(-TWICE_SLOPE * CUBIC, -TWICE_SLOPE))),
    "silu": lambda x: x.at_least(-EXP_RANGE[1]).over(_one_plus_exp(-x)),
    "hardswish": lambda x: x * _hardsigmoid(x),
    "hardsigmoid": _hardsigmoid,
    "elu": lambda x: elementary.expm1_of_negative(x).where(x > 0, x),
    "mish": _mish,
    "softplus": _softplus,
    "sigmoid": lambda x: x.full(1).over(_one_plus_exp(-x)),
    "div": operator.truediv,
    "maximum": Floats.at_least,
    "minimum": Floats.at_most,
    "lt": lambda a, b: a.full(0).where(a < b, 1),
    "le": lambda a, b: a.full(0).where(a <= b, 1),
    "eq": lambda a, b: a.full(0).where(a.equals(b), 1),
    "ne": lambda a, b: a.full(1).where(a.equals(b), 0),
    "where": lambda condition, a, b: a.where(condition.equals(0), b),
}


def emit(builder: Any, formula: Formula, values: Sequence[Value], *, gpu: bool, rough: bool) -> Value:
    """Of float32 scalars, or vectors of one length. It may leave the builder in a new basic block.

    `rough` says that the result will be rounded to 16 bits or fewer. A GPU then approximates, to about the
    last of those bits.
    """
    if gpu and isinstance(values[0].type, ir.VectorType):
        lanes = zip(*(unpack(builder, value) for value in values), strict=True)
        return pack(builder, [emit(builder, formula, lane, gpu=gpu, rough=rough) for lane in lanes])
    known = [Floats(builder, value, gpu, rough) for value in values]
    for operation, places, number in formula.steps:
        arguments = [known[place] for place in places]
        known.append(_EMITTERS[operation](*arguments) if places else known[0].full(number))
    return known[-1].value


_TWINS: dict[str, Callable[..., Any]] = {
    **{name: getattr(np, name) for name in ("abs", "sqrt", "exp", "expm1", "log", "log1p", "sin", "cos")},
    **{name: getattr(np, name) for name in ("maximum", "minimum", "where")},
    **{name: getattr(operator, name) for name in ("neg", "add", "sub", "mul", "lt", "le", "eq", "ne")},
    **{name: np.frompyfunc(function, 1, 1) for name, function in (ACTIVATIONS | {"erf": math.erf}).items()},
    "rsqrt": lambda x: 1 / np.sqrt(x),
    "div": np.divide,
}


def evaluate(formula: Formula, values: Sequence[Any]) -> Any:
    """Of numbers, or arrays that broadcast. Each step is made in float64, and rounded to float32."""
    with np.errstate(all="ignore"):
        known = [np.float32(value) for value in values]
        for operation, places, number in formula.steps:
            arguments = [np.float64(known[place]) for place in places]
            known.append(np.float32(_TWINS[operation](*arguments) if places else number))
    return known[-1]


@functools.cache
def as_primitive(formula: Formula, rough: bool) -> Callable[..., Any]:
    """For kernels that Numba compiles: a function of the formula's inputs."""

    def lower(builder: Any, *values: Value) -> Value:
        return emit(builder, formula, values, gpu=on_gpu(builder), rough=rough)

    @primitive(typed(*[numba.float32] * (1 + formula.inputs)), lower)
    def apply(*values: Any) -> Any:
        return evaluate(formula, values)

    return apply
