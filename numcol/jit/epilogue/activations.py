"""The named epilogues. Each keeps a float32 a float32, and a NaN a NaN."""

import functools
import math
from collections.abc import Callable
from typing import Any

import numpy as np

# Below this, erfc and exp underflow even in float64. Clamping to it keeps -inf times zero from making NaN.
_FAR_LEFT = -800.0


def relu(value: float) -> float:
    return max(value, 0)


def gelu(value: float) -> float:
    return 0.5 * max(value, _FAR_LEFT) * math.erfc(value * -0.7071067811865476)


def silu(value: float) -> float:
    return max(value, _FAR_LEFT) / (1.0 + math.exp(-value))


def sigmoid(value: float) -> float:
    return 1.0 / (1.0 + math.exp(-value))


def tanh(value: float) -> float:
    return math.tanh(value)


ACTIVATIONS: dict[str, Callable[[float], float]] = {
    function.__name__: function for function in (relu, gelu, silu, sigmoid, tanh)
}


# Their activations take arrays, so no kernel can call them, but most have a name here.
FOREIGN = frozenset({"torch", "jax", "jaxlib", "flax", "keras", "tensorflow", "cupy", "cupyx"})
_SYNONYMS = {"swish": "silu", "expit": "sigmoid", "logistic": "sigmoid"}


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
        remedy = f'pass epilogue="{ours}"' + ", which is the exact form" * (ours == "gelu") + ", or"
    else:
        remedy = f"pass one of {', '.join(map(repr, ACTIVATIONS))}, or"
    return f"uses {library}'s {name}, a function of arrays: {remedy} write it for one number, with math"
