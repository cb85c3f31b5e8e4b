"""NumPy's ufuncs by name, on nodes that have the dtypes of NumPy's loop."""

import math
import operator
from collections.abc import Callable
from typing import Any

from numcol.jit.graph import functions
from numcol.jit.graph.nodes import BOOL, Node


def _divmod(a: Node, b: Node) -> tuple[Node, Node]:
    return functions.float_divmod(a, b) if a.is_float else functions.floor_divmod(a, b)


def _truncated_remainder(a: Node, b: Node) -> Node:
    if a.is_float:
        return a.call("fmod", b)
    rest = _divmod(a, b)[1]
    return (rest.differs(0) & ((a < 0) ^ (b < 0))).where(rest - b, rest)


def _shift(a: Node, b: Node, left: bool) -> Node:
    bits = 8 * a.dtype.itemsize
    gone = a >> bits - 1 if a.dtype.kind == "i" and not left else a.like(0)
    return b.is_below(bits).where(a << (b & bits - 1) if left else a >> (b & bits - 1), gone)


def _power(base: Node, exponent: Node) -> Node:
    if base.is_float:
        return base.call("pow", exponent)
    graph, one = base.graph, base.like(1)

    def step(turn: Node, state: list[Node]) -> list[Node]:
        return [(exponent >> turn & 1).equals(0).where(state[0], state[0] * state[1]), state[1] * state[1]]

    return graph.fold(base.like(8 * base.dtype.itemsize), [one, base], step)[0]


def _of_floats(name: str) -> Callable[..., Node]:
    """Integers are whole already."""
    return lambda a, *others: a.call(name, *others) if a.is_float else a


def _truth(operation: Callable[..., Node]) -> Callable[..., Node]:
    return lambda *nodes: operation(*(node.astype(BOOL) for node in nodes))


def _log_add_exp(a: Node, b: Node) -> Node:
    return a.maximum(b) + functions.exp(a.equals(b).where(0, -abs(a - b))).call("log1p")


COMPARISONS: dict[str, Callable[..., Any]] = {
    "less": operator.lt, "less_equal": operator.le, "greater": operator.gt, "greater_equal": operator.ge,
    "equal": Node.equals, "not_equal": Node.differs,
}  # fmt: skip
_FROM_C = (
    "sqrt", "cbrt", "floor", "ceil", "trunc", "rint", "fabs", "copysign", "expm1", "log1p", "log2", "log10",
    "exp2", "sin", "cos", "tan", "sinh", "cosh", "tanh", "arcsin", "arccos", "arcsinh", "arccosh", "arctanh",
)  # fmt: skip
ON_NODES: dict[str, Callable[..., Node]] = {
    **COMPARISONS,
    **{name: _of_floats(name.replace("arc", "a")) for name in _FROM_C},
    "add": lambda a, b: a | b if a.dtype == BOOL else a + b,
    "multiply": lambda a, b: a & b if a.dtype == BOOL else a * b,
    "subtract": operator.sub,
    "divide": operator.truediv,
    "floor_divide": lambda a, b: _divmod(a, b)[0],
    "remainder": lambda a, b: _divmod(a, b)[1],
    "fmod": _truncated_remainder,
    "power": _power,
    "float_power": _power,
    "negative": operator.neg,
    "positive": lambda a: a,
    "conjugate": lambda a: a,
    "absolute": abs,
    "square": lambda a: a * a,
    "sign": lambda a: (a > 0).where(1, (a < 0).where(-1, a)),
    "maximum": lambda a, b: a.is_nan().where(a, a.maximum(b)),
    "minimum": lambda a, b: a.is_nan().where(a, a.minimum(b)),
    "fmax": lambda a, b: b.is_nan().where(a, a.maximum(b)),
    "fmin": lambda a, b: b.is_nan().where(a, a.minimum(b)),
    "bitwise_and": operator.and_,
    "bitwise_or": operator.or_,
    "bitwise_xor": operator.xor,
    "invert": operator.invert,
    "left_shift": lambda a, b: _shift(a, b, True),
    "right_shift": lambda a, b: _shift(a, b, False),
    "logical_and": _truth(operator.and_),
    "logical_or": _truth(operator.or_),
    "logical_xor": _truth(operator.xor),
    "logical_not": _truth(operator.invert),
    "isnan": Node.is_nan,
    "isinf": lambda a: abs(a).equals(math.inf) if a.is_float else a.is_nan(),
    "isfinite": lambda a: abs(a) < math.inf if a.is_float else ~a.is_nan(),
    "signbit": lambda a: a.view(functions.signed_bits(a.dtype)) < 0,
    "exp": functions.exp,
    "log": functions.log,
    "logaddexp": _log_add_exp,
    "arctan": functions.atan,
    "arctan2": functions.atan2,
    "hypot": functions.hypot,
    **dict.fromkeys(("degrees", "rad2deg"), lambda a: a * (180 / math.pi)),
    **dict.fromkeys(("radians", "deg2rad"), lambda a: a * (math.pi / 180)),
}
