"""What a traced function's variables hold. Whatever is known while tracing stays the Python object that it is."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np

from numcol.jit.graph.folds import Index
from numcol.jit.graph.nodes import Node

Bounds = tuple[int, int]


class Untraceable(Exception):
    """The function does something that has no graph. The message completes "it ..."."""


@dataclass(frozen=True, eq=False)
class Captured:
    """A known number or array from outside the function. Kernels read it, so a new value compiles nothing."""

    value: Any


@dataclass(frozen=True, eq=False)
class Scalar:
    """A number that is known only when the kernel runs."""

    node: Node  # of `dtype`, or an int32 that stands for a wider integer
    dtype: np.dtype
    weak: bool = False  # Python's own number, which adapts to the NumPy one beside it
    bounds: Bounds | None = None  # of an integer, in every lane; by default those of its node's dtype


@dataclass(frozen=True, eq=False)
class Tensor:
    """An array that is never stored: `at` computes an element, for an index within the shape."""

    shape: tuple[int, ...]
    at: Callable[[Index], Any]


@dataclass(frozen=True, eq=False)
class Items:
    """What a `for` loop runs through. `at` takes an int or, if it can be `rolled`, a `Scalar`."""

    length: Any
    at: Callable[[Any], Any]
    rolled: bool = True


def _parts(value: Any) -> Any:
    return (value.start, value.stop, value.step) if isinstance(value, slice) else value


def is_known(value: Any) -> bool:
    if isinstance(value, tuple | list | slice):
        return all(map(is_known, _parts(value)))
    return not isinstance(value, Scalar | Tensor | Items)


def is_captured(value: Any) -> bool:
    return any(map(is_captured, value)) if isinstance(value, tuple | list) else isinstance(value, Captured)


def plain(value: Any) -> Any:
    """The Python object of a value that must be known."""
    if isinstance(value, slice):
        return slice(*map(plain, _parts(value)))
    if type(value) in (tuple, list):
        return type(value)(map(plain, value))
    if isinstance(value, Scalar | Tensor | Items):
        raise Untraceable("needs a constant where its value depends on the window or on a loop")
    return value.value if isinstance(value, Captured) else value


def marked(value: Any) -> Any:
    """With its numbers and arrays `Captured`."""
    if type(value) in (tuple, list):
        return tuple(map(marked, value))
    is_data = isinstance(value, int | float | complex | np.number | np.ndarray) and type(value) is not bool
    return Captured(value) if is_data else value


def evaluated(function: Callable[..., Any], *values: Any, **named: Any) -> Any:
    """Of known values, by Python itself."""
    with np.errstate(all="ignore"):
        result = function(*map(plain, values), **{name: plain(value) for name, value in named.items()})
    return marked(result) if is_captured(values) else result
