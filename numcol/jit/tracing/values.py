"""What a traced function's variables hold. What is known while tracing stays the Python object it is."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np

from numcol.jit.graph.bounds import Bounds
from numcol.jit.graph.folds import Index
from numcol.jit.graph.nodes import Node

_MOST_BITS = 256  # of a known integer, which an unrolled loop might square without end


class Untraceable(Exception):
    """The function does something that has no graph. The message completes "it ..."."""


@dataclass(frozen=True, eq=False)
class Captured:
    """A known number or array from outside the function. Kernels read it, so a new value compiles nothing."""

    value: Any


class Mixed(NamedTuple):
    """After `x = w[0] if c else 0`, x is Python's integer in some lanes, and NumPy's in the others. It
    matters, since only NumPy's wrap round."""

    is_python: Node
    bounds: Bounds  # where it is Python's
    dtype: np.dtype  # where it is not


@dataclass(frozen=True, eq=False)
class Scalar:
    """A number that is known only when the kernel runs. Its bounds hold in every lane, on any path."""

    node: Node  # of `dtype`, or an int32 that stands for a wider integer
    dtype: np.dtype
    weak: bool = False  # Python's own number, which adapts to the NumPy one beside it
    bounds: Bounds | None = None  # of an integer; by default those of its node's dtype
    drift: Mapping[Node, Bounds] = field(default_factory=dict)  # bounds of how far it is from loop variables
    mixed: Mixed | None = None


class Symbolic:
    """Any other value that Python cannot compute with."""


class Tensor(Symbolic):
    """An array that is never stored: `at` computes an element, for an index within the shape."""

    def __init__(self, shape: tuple[int, ...], at: Callable[[Index], Any], period: int = 1) -> None:
        self.shape, self._compute = shape, at
        self.period = period  # if it is a flattened array, the length of that one's rows
        self._elements: dict[Index, Any] = {}  # or `x = x * x` would double the work each time

    def at(self, index: Index) -> Any:
        if index not in self._elements:
            self._elements[index] = self._compute(index)
        return self._elements[index]


@dataclass(frozen=True, eq=False)
class Items(Symbolic):
    """What a `for` loop runs through. `at` takes an int or, if it can be `rolled`, a `Scalar`."""

    length: Any
    at: Callable[[Any], Any]
    rolled: bool = True
    period: int = 1  # as a tensor's


@dataclass(frozen=True, eq=False)
class Function(Symbolic):
    """One of the user's, or a method with its object. `call` takes a list and a dict of arguments."""

    call: Callable[[list[Any], dict[str, Any]], Any]
    is_jitted: bool = False


@dataclass(frozen=True, eq=False)
class Generator(Symbolic):
    """`fold(state, step)` runs it, with `state = step(state, value)` for each value that it yields."""

    fold: Callable[[Any, Callable[[Any, Any], Any]], Any]


UNSET = Symbolic()  # a variable that has no value yet


def _parts(value: Any) -> Any:
    return (value.start, value.stop, value.step) if isinstance(value, slice) else value


def is_known(value: Any) -> bool:
    if isinstance(value, (Scalar, Symbolic)):
        return False
    return not isinstance(value, (tuple, list, slice)) or all(map(is_known, _parts(value)))


def is_captured(value: Any) -> bool:
    return any(map(is_captured, value)) if isinstance(value, tuple | list) else isinstance(value, Captured)


def is_array(value: Any) -> bool:
    held = value.value if isinstance(value, Captured) else value
    return isinstance(held, (Tensor, tuple, list, np.ndarray))


def is_same(first: Any, second: Any) -> bool:
    if isinstance(first, Scalar) and isinstance(second, Scalar):
        return vars(first) == vars(second)
    if first is second or type(first) is not type(second):
        return first is second
    if isinstance(first, tuple):
        return len(first) == len(second) and all(map(is_same, first, second))
    return isinstance(first, int | float | np.number | np.bool_) and repr(first) == repr(second)


def each_part(function: Callable[..., Any], *values: Any) -> Any:
    """Maps over tuples or lists of one form. `UNSET` has any form."""
    given = [value for value in values if value is not UNSET]
    if not any(isinstance(value, tuple | list) for value in given):
        return function(*values)
    model = given[0]
    if not all(type(value) is type(model) and len(value) == len(model) for value in given):
        raise Untraceable("has a list or a tuple whose length depends on a branch or a loop")
    columns = [[UNSET] * len(model) if value is UNSET else value for value in values]
    parts = [each_part(function, *row) for row in zip(*columns, strict=True)]
    return parts if isinstance(model, list) else tuple.__new__(type(model), parts)


def plain(value: Any) -> Any:
    """The Python object of a value that must be known."""
    if isinstance(value, slice):
        return slice(*map(plain, _parts(value)))
    if isinstance(value, tuple | list):
        return each_part(plain, value)
    if not is_known(value):
        raise Untraceable("needs a constant where its value depends on the window or on a loop")
    return value.value if isinstance(value, Captured) else value


def marked(value: Any) -> Any:
    """With its numbers and arrays `Captured`."""
    if isinstance(value, tuple | list):
        return each_part(marked, value)
    is_data = isinstance(value, int | float | complex | np.number | np.ndarray) and type(value) is not bool
    return Captured(value) if is_data else value


def evaluated(function: Callable[..., Any], *values: Any, **named: Any) -> Any:
    """Of known values, by Python itself."""
    with np.errstate(all="ignore"):
        result = function(*map(plain, values), **{name: plain(value) for name, value in named.items()})
    if type(result) is int and result.bit_length() > _MOST_BITS:
        raise Untraceable("makes an integer of over 64 bits")
    return marked(result) if is_captured([*values, *named.values()]) else result
