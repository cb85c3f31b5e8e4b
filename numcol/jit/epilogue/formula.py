"""A chain of pointwise operations as data, which a kernel applies in float32 without Numba's front end."""

from typing import NamedTuple

# With the number of arguments of each. They are PyTorch's functions of these names, NaNs included. A
# comparison gives 1 or 0, and `where` takes any other number than 0 for true.
OPERATIONS = {
    "constant": 0,
    **dict.fromkeys(("neg", "abs", "sqrt", "rsqrt", "exp", "expm1", "log", "log1p", "erf", "sin", "cos"), 1),
    **dict.fromkeys(("relu", "relu6", "gelu", "gelu_tanh", "silu", "hardswish", "hardsigmoid"), 1),
    **dict.fromkeys(("elu", "mish", "softplus", "sigmoid", "tanh"), 1),
    **dict.fromkeys(("add", "sub", "mul", "div", "maximum", "minimum", "lt", "le", "eq", "ne"), 2),
    "where": 3,
}


class Step(NamedTuple):
    operation: str
    arguments: tuple[int, ...] = ()  # places among the values: first the inputs, then each step's result
    number: float = 0.0  # of a constant; never NaN


class Formula(NamedTuple):
    """Its result is the last value. As an epilogue, its inputs are the biased sum and then the operands."""

    inputs: int
    steps: tuple[Step, ...]
