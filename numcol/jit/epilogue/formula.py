"""A chain of pointwise operations as data, which a kernel applies in float32 without Numba's front end."""

import math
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
CLAMPS = {"relu": math.inf, "relu6": 6}  # with the upper bound of each. They keep an integer an integer.


class Step(NamedTuple):
    operation: str
    arguments: tuple[int, ...] = ()  # places among the values: first the inputs, then each step's result
    number: float = 0.0  # of a constant; never NaN


class Formula(NamedTuple):
    """Its result is the last value. As an epilogue, its inputs are the biased sum and then the operands."""

    inputs: int
    steps: tuple[Step, ...]


class Clamp(NamedTuple):
    """The commonest formulas only bound their first input."""

    low: float = -math.inf
    high: float = math.inf

    def then(self, low: float, high: float) -> "Clamp":
        return Clamp(min(max(self.low, low), high), min(max(self.high, low), high))


def as_clamp(formula: Formula) -> Clamp | None:
    """None if it is any other."""
    clamps = {0: Clamp()}
    numbers: dict[int, float] = {}
    for place, (operation, arguments, number) in enumerate(formula.steps, formula.inputs):
        earlier = [clamps[each] for each in arguments if each in clamps]
        given = [numbers[each] for each in arguments if each in numbers]
        if operation == "constant":
            numbers[place] = number
        elif operation in CLAMPS and earlier:
            clamps[place] = earlier[0].then(0, CLAMPS[operation])
        elif operation in ("maximum", "minimum") and earlier and given:
            bounds = (given[0], math.inf) if operation == "maximum" else (-math.inf, given[0])
            clamps[place] = earlier[0].then(*bounds)
    return clamps.get(formula.inputs + len(formula.steps) - 1)


def named(activation: str) -> Formula:
    return Formula(1, (Step(activation, (0,)),))


def check(formula: Formula) -> Formula:
    for place, (operation, arguments, _) in enumerate(formula.steps, formula.inputs):
        if OPERATIONS.get(operation) != len(arguments) or not all(0 <= each < place for each in arguments):
            raise ValueError(
                "formula has a step that cannot be computed: a formula's step must be one of its operations, "
                f"on earlier values; got {operation!r} of {arguments} as value {place}"
            )
    return formula
