"""The named epilogues. Each keeps a float32 a float32, and a NaN a NaN."""

import math
from collections.abc import Callable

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
