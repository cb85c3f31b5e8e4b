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
from numcol.jit.epilogue.elementary import EXP_RANGE, LOG2_E, TAIL_IS_ZERO, fitted, normal_exp
from numcol.jit.epilogue.formula import Formula
from numcol.jit.floats import Floats
from numcol.jit.primitives import Value, on_gpu, pack, primitive, typed, unpack

_SIGMOID_IS_ZERO = -EXP_RANGE[1]
# The binary logarithm of the normal distribution's tail, as a minimax polynomial. The tail errs by 0.3 last
# places of a float16 as far as a GELU is one, and beyond that by as many of a bfloat16.
_ROUGH_TAIL = (
    -1.0004305, -1.146095, -0.46848971, -0.046645227, 0.0059649598, -0.00047534869, 2.086114e-05,
    -3.8168114e-07,
)  # fmt: skip


def _times_sigmoid(factor: Floats, x: Floats) -> Floats:
    """Unless it is rough, x must be at least `_SIGMOID_IS_ZERO`."""
    if x.rough:
        return factor.over((x * -LOG2_E).ptx("ex2.approx.ftz") + 1)
    power, rest = elementary.exp_parts(x.at_most(-EXP_RANGE[0]), -1)
    return factor / power.fma(rest, 1)


def _bounded_below(x: Floats) -> Floats:
    return x if x.rough else x.at_least(_SIGMOID_IS_ZERO)


def _silu(x: Floats) -> Floats:
    x = x.at_least(_SIGMOID_IS_ZERO)
    return _times_sigmoid(x, x)


def _gelu(x: Floats) -> Floats:
    size = abs(x).at_most(TAIL_IS_ZERO)
    if x.rough:
        return (-size).fma(size.polynomial(_ROUGH_TAIL).ptx("ex2.approx.ftz"), x.at_least(0))
    return elementary.less_normal_tail(x.at_least(0), size, size)


def _gelu_tanh(x: Floats) -> Floats:
    return _times_sigmoid(x, _bounded_below(x * (x * x).fma(TWICE_SLOPE * CUBIC, TWICE_SLOPE)))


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
    "gelu_tanh": _gelu_tanh,
    "silu": _silu,
    "hardswish": lambda x: x * _hardsigmoid(x),
    "hardsigmoid": _hardsigmoid,
    "elu": lambda x: elementary.expm1_of_negative(x).where(x > 0, x),
    "mish": _mish,
    "softplus": _softplus,
    "sigmoid": lambda x: _times_sigmoid(x.full(1), _bounded_below(x)),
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
