"""PyTorch's pointwise operators, as steps of a formula."""

import functools
import inspect
import math
from collections.abc import Callable
from typing import Any

import torch

from numcol.interop.torch.compiler.nodes import Node, is_constant, is_served, name_of, only_user, value_of
from numcol.jit.epilogue.formula import OPERATIONS, Formula, Step

_COMPARISONS = "lt", "le", "gt", "ge", "eq", "ne"
_SOFTPLUS_THRESHOLD = 20
_LARGEST = torch.finfo(torch.float32).max


class Unsupported(Exception):
    """No formula has an operator with these arguments."""


class Term:
    """A value of a formula that is being written: an input, or an operation on other terms and numbers."""

    def __init__(self, operation: str = "", *arguments: Any) -> None:
        self.operation, self.arguments = operation, arguments
        for each in arguments:
            is_float32 = isinstance(each, int | float) and (abs(each) <= _LARGEST or math.isinf(each))
            if not (isinstance(each, Term) or is_float32):
                raise Unsupported


def formula_of(inputs: list[Term], result: Term) -> Formula:
    places, steps = {term: place for place, term in enumerate(inputs)}, []

    def place_of(term: Any) -> int:
        if term not in places:
            is_term = isinstance(term, Term)
            step = Step(term.operation, (*map(place_of, term.arguments),)) if is_term else None
            steps.append(step or Step("constant", (), float(term)))
            places[term] = len(inputs) + len(steps) - 1
        return places[term]

    place_of(result)
    return Formula(len(inputs), tuple(steps))


def _times(term: Any, factor: Any) -> Any:
    return term if factor == 1 else Term("mul", term, factor) if isinstance(term, Term) else term * factor


def _clamp(x: Term, min: Any = None, max: Any = None) -> Term:
    if (min, max) == (0, 6):
        return Term("relu6", x)
    x = x if min is None else Term("relu", x) if min == 0 else Term("maximum", x, min)
    return x if max is None else Term("minimum", x, max)


def _leaky_relu(x: Term, negative_slope: Any = 0.01) -> Term:
    return Term("where", Term("lt", x, 0), Term("mul", x, negative_slope), x)


def _elu(x: Term, alpha: float = 1, scale: float = 1, input_scale: float = 1) -> Term:
    if alpha == scale == input_scale == 1:
        return Term("elu", x)
    below = _times(Term("expm1", _times(x, input_scale)), alpha * scale)
    return Term("where", Term("le", x, 0), below, _times(x, scale))


def _softplus(x: Term, beta: float = 1, threshold: float = _SOFTPLUS_THRESHOLD) -> Term:
    smooth = _times(Term("softplus", _times(x, beta)), 1 / beta)
    if threshold >= _SOFTPLUS_THRESHOLD:  # from there on, float32 cannot tell the two apart
        return smooth
    return Term("where", Term("lt", threshold, _times(x, beta)), x, smooth)


def _power(x: Term, exponent: Any) -> Term:
    square = Term("mul", x, x)
    powers = {2: square, 3: Term("mul", square, x), 0.5: Term("sqrt", x), -0.5: Term("rsqrt", x)}
    return {**powers, -1: Term("div", 1, x), -2: Term("div", 1, square)}[exponent]


def _cast(x: Term, dtype: Any = None, layout: Any = None, device: Any = None, **rest: Any) -> Term:
    return x


_PLAIN = (
    "neg abs sqrt rsqrt exp expm1 log log1p erf sin cos relu silu hardswish hardsigmoid mish sigmoid tanh "
    "mul maximum minimum lt le eq ne where"
)
_RULES: dict[str, Callable[..., Term]] = {
    **{name: functools.partial(Term, name) for name in _PLAIN.split() if name in OPERATIONS},
    "add": lambda x, y, alpha=1: Term("add", x, _times(y, alpha)),
    "sub": lambda x, y, alpha=1: Term("sub", x, _times(y, alpha)),
    "rsub": lambda x, y, alpha=1: Term("sub", y, _times(x, alpha)),
    "div": lambda x, y: Term("div", x, y),
    "addcmul": lambda x, y, z, value=1: Term("add", x, Term("mul", _times(y, value), z)),
    "reciprocal": lambda x: Term("div", 1, x),
    "pow": _power,
    "gt": lambda x, y: Term("lt", y, x),
    "ge": lambda x, y: Term("le", y, x),
    "clamp": _clamp,
    "clamp_min": _clamp,
    "clamp_max": lambda x, max: _clamp(x, None, max),
    "hardtanh": lambda x, min_val=-1, max_val=1: _clamp(x, min_val, max_val),
    "threshold": lambda x, threshold, value: Term("where", Term("le", x, threshold), value, x),
    "leaky_relu": _leaky_relu,
    "_prelu_kernel": _leaky_relu,
    "elu": _elu,
    "celu": lambda x, alpha=1: _elu(x, alpha, 1, 1 / alpha),
    "gelu": lambda x, approximate="none": Term("gelu" if approximate == "none" else "gelu_tanh", x),
    "softplus": _softplus,
    "_to_copy": _cast,
}


def term_of(node: Node, known: Callable[[Node], Term]) -> Term:
    """`known` gives the term of each input."""
    arguments, options = torch.fx.node.map_arg((node.args, node.kwargs), known)
    name = name_of(node)
    if name in _COMPARISONS and isinstance(arguments[1], int | float):  # in the tensor's own dtype
        arguments = arguments[0], torch.tensor(arguments[1], dtype=value_of(node.args[0]).dtype).item()
    try:
        inspect.signature(rule := _RULES[name]).bind(*arguments, **options)
        return rule(*arguments, **options)
    except (KeyError, TypeError, ZeroDivisionError):  # another overload, or another exponent
        raise Unsupported from None


def _has_rule(node: Node) -> bool:
    if name_of(node) not in _RULES or is_constant(node):
        return False
    try:
        term_of(node, lambda each: Term())
    except Unsupported:
        return False
    return True


def _is_condition(node: Node, user: Node, device: Any) -> bool:
    """Booleans live only in registers, so a comparison must go wherever its `where` goes."""
    if name_of(node) not in _COMPARISONS or only_user(node) is not user or not _has_rule(node):
        return False
    dtypes = {value_of(each).dtype for each in node.all_input_nodes}
    is_whole = value_of(node).shape == value_of(user).shape and len(dtypes) == 1
    return is_whole and all(is_served(each, device) for each in node.all_input_nodes)


def is_pointwise(node: Node, device: Any) -> bool:
    """Whether a formula can make its floats."""
    if not is_served(node, device) or not _has_rule(node):
        return False
    inputs = node.all_input_nodes
    if name_of(node) == "where":
        return _is_condition(inputs[0], node, device) and all(
            is_served(each, device) for each in node.args[1:]
        )
    return all(is_served(each, device) for each in inputs)


def rounds_on_purpose(node: Node) -> bool:
    """A formula rounds only its result, so such a cast ends one."""
    return name_of(node) == "_to_copy" and value_of(node).dtype != torch.float32
