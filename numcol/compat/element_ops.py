"""Composable Kernel's element-wise operations, as epilogues: `c` is a sum, and `d0` and `d1` its operands."""

import functools
import numbers
from collections.abc import Callable
from typing import Any

from numcol.jit.epilogue.activations import relu

ElementOp = Callable[..., float]


class _WithCoefficients(functools.partial):
    """A function whose last parameters are bound, by keyword and in their order."""


def _bind(function: ElementOp, **coefficients: Any) -> ElementOp:
    """Coefficients become floats, so that 2 and 2.5 share a kernel."""
    for name, value in coefficients.items():
        if not isinstance(value.item() if getattr(value, "ndim", None) == 0 else value, numbers.Real):
            raise TypeError(f"{name} must be a real number; got {value!r}")
    return _WithCoefficients(function, **{name: float(value) for name, value in coefficients.items()})


def as_epilogue(element_op: Any, ds: tuple[Any, ...]) -> tuple[Any, tuple[Any, ...]]:
    """The epilogue and its operands. Coefficients become operands, so new values compile nothing."""
    if not isinstance(element_op, _WithCoefficients):
        return element_op, ds
    needed = element_op.func.__code__.co_argcount - len(element_op.keywords) - 1
    if len(ds) != needed:
        raise TypeError(f"ds must have length {needed} for this element_op; got {len(ds)}")
    return element_op.func, (*ds, *element_op.keywords.values())


def add_relu(c: float, d0: float) -> float:
    """``relu(c + d0)``."""
    return relu(c + d0)


def add_relu_add(c: float, d0: float, d1: float) -> float:
    """``relu(c + d0) + d1``."""
    return relu(c + d0) + d1


def _scale(c: float, a: float) -> float:
    return a * c


def scale(a: float) -> ElementOp:
    """The operation ``a*c``."""
    return _bind(_scale, a=a)


def _scale_add(c: float, d0: float, a: float) -> float:
    return a * c + d0


def scale_add(a: float) -> ElementOp:
    """The operation ``a*c + d0``."""
    return _bind(_scale_add, a=a)


def _bilinear(c: float, d0: float, a: float, b: float) -> float:
    return a * c + b * d0


def bilinear(a: float, b: float) -> ElementOp:
    """The operation ``a*c + b*d0``.

    Examples
    --------
    >>> bilinear(2, 10)(3, 4)
    46.0
    """
    return _bind(_bilinear, a=a, b=b)


def _scale_add_scale_add_relu(c: float, d0: float, d1: float, a1: float, a2: float) -> float:
    return relu(a1 * c + a2 * d0 + d1)


def scale_add_scale_add_relu(a1: float, a2: float) -> ElementOp:
    """The operation ``relu(a1*c + a2*d0 + d1)``."""
    return _bind(_scale_add_scale_add_relu, a1=a1, a2=a2)


def _add_clamp(c: float, d0: float, lo: float, hi: float) -> float:
    return min(max(c + d0, lo), hi)


def add_clamp(lo: float, hi: float) -> ElementOp:
    """The operation that holds ``c + d0`` between `lo` and `hi`."""
    operation = _bind(_add_clamp, lo=lo, hi=hi)
    if not lo <= hi:
        raise ValueError(f"lo must be at most hi; got {lo} and {hi}")
    return operation
