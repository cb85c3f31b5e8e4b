"""The named epilogues. A NaN stays a NaN. For float32, kernels take them from `emitting` instead."""

import functools
import math
from collections.abc import Callable
from typing import Any

import numpy as np

# Below this, erfc and exp underflow even in float64. Clamping to it keeps -inf times zero from making NaN.
_FAR_LEFT = -800.0
SOFTPLUS_IS_LINEAR = 20.0  # PyTorch's threshold
TWICE_SLOPE, CUBIC = 2 * math.sqrt(2 / math.pi), 0.044715  # inside the tanh of `gelu_tanh`


def relu(value: float) -> float:
    return max(value, 0)


def relu6(value: float) -> float:
    return min(max(value, 0), 6)


def gelu(value: float) -> float:
    return 0.5 * max(value, _FAR_LEFT) * math.erfc(value * -0.7071067811865476)


def gelu_tanh(value: float) -> float:
    return value * sigmoid(TWICE_SLOPE * value * (1.0 + CUBIC * value * value))


def silu(value: float) -> float:
    return max(value, _FAR_LEFT) * sigmoid(value)


def hardswish(value: float) -> float:
    return value * hardsigmoid(value)


def hardsigmoid(value: float) -> float:
    return min(max(value + 3.0, 0.0), 6.0) / 6.0


def elu(value: float) -> float:
    return value * 1.0 if value > 0 else math.expm1(value)


def mish(value: float) -> float:
    return value * math.tanh(softplus(value))


def softplus(value: float) -> float:
    return value * 1.0 if value > SOFTPLUS_IS_LINEAR else math.log1p(math.exp(value))


def sigmoid(value: float) -> float:
    small = math.exp(-abs(value * 1.0))  # so that it cannot overflow
    return (small if value < 0 else 1.0) / (1.0 + small)


def tanh(value: float) -> float:
    return math.tanh(value)


ACTIVATIONS: dict[str, Callable[[float], float]] = {
    function.__name__: function
    for function in (
        relu, relu6, gelu, gelu_tanh, silu, hardswish, hardsigmoid, elu, mish, softplus, sigmoid, tanh,
    )
}  # fmt: skip


# Their activations take arrays, so no kernel can call them, but most have a name here.
FOREIGN = frozenset({"torch", "jax", "jaxlib", "flax", "keras", "tensorflow", "cupy", "cupyx"})
_SYNONYMS = {
    "swish": "silu", "expit": "sigmoid", "logistic": "sigmoid", "hard_swish": "hardswish",
    "hard_silu": "hardswish", "hard_sigmoid": "hardsigmoid",
}  # fmt: skip
_TWO_FORMS = ', which is the exact form, or "gelu_tanh"'


def complaint(function: Any) -> str | None:
    """For a `FOREIGN` function, a message that completes "the epilogue ...". None for any other."""
    if isinstance(function, functools.partial):
        function = function.func
    owner = getattr(function, "__objclass__", function)  # of a method, such as torch.Tensor.relu
    library = str(getattr(owner, "__module__", None)).partition(".")[0]
    name = str(getattr(function, "__name__", type(function).__name__))
    if isinstance(function, np.ufunc) and name in _SYNONYMS:
        library = "scipy"
    elif library not in FOREIGN:
        return None
    plain = name.lower().removeprefix("special_").partition(".")[0].rstrip("_")
    if (ours := _SYNONYMS.get(plain, plain)) in ACTIVATIONS:
        remedy = f'pass epilogue="{ours}"' + _TWO_FORMS * (ours == "gelu") + ", or"
    else:
        remedy = f"pass one of {', '.join(map(repr, ACTIVATIONS))}, or"
    return f"uses {library}'s {name}, a function of arrays: {remedy} write it for one number, with math"
