"""Formulas of pointwise operations, and what PyTorch makes of them."""

import functools

import numpy as np
import pytest

from numcol.jit.epilogue.formula import OPERATIONS, Formula, Step

NAMED = [
    "relu", "relu6", "gelu", "gelu_tanh", "silu", "hardswish", "hardsigmoid", "elu", "mish", "softplus",
    "sigmoid", "tanh",
]  # fmt: skip
ADD = Formula(2, (Step("add", (0, 1)),))
ADD_RELU = Formula(2, (Step("add", (0, 1)), Step("relu", (2,))))
_ZERO, _QUARTER = Step("constant"), Step("constant", (), 0.25)
LEAKY = Formula(1, (_ZERO, _QUARTER, Step("lt", (0, 1)), Step("mul", (0, 2)), Step("where", (3, 4, 0))))
SCALED_SUM = Formula(4, (Step("mul", (0, 1)), Step("add", (4, 2)), Step("sub", (5, 3)), Step("relu6", (6,))))


def torch_function(name):
    torch = pytest.importorskip("torch")
    special = {
        "gelu_tanh": functools.partial(torch.nn.functional.gelu, approximate="tanh"),
        "where": lambda condition, a, b: torch.where(condition != 0, a, b),
    }
    return special.get(name) or getattr(torch, name, None) or getattr(torch.nn.functional, name)


def by_torch(name, *arrays):
    """In float64."""
    tensors = [pytest.importorskip("torch").tensor(np.asarray(each, np.float64)) for each in arrays]
    return torch_function(name)(*tensors).double().numpy()


def computed(formula, *arrays):
    values = [np.asarray(each, np.float64) for each in arrays]
    for name, places, number in formula.steps:
        values.append(by_torch(name, *(values[place] for place in places)) if places else np.float64(number))
    return values[-1]


def any_of(names):
    """One kernel for them all: a formula of three arguments, and of the index of the operation to apply."""
    steps, result = [], 0
    for index, name in enumerate(names):
        at = 4 + len(steps)
        steps += [Step(name, (0, 1, 2)[: OPERATIONS[name]]), Step("constant", (), index)]
        steps += [Step("eq", (3, at + 1)), Step("where", (at + 2, at, result))]
        result = at + 3
    return Formula(4, tuple(steps))
