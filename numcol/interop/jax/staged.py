"""A call as a parameter of JAX's primitives: all of it but the arrays that JAX holds."""

import functools
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import jax.numpy as jnp
import numpy as np

from numcol.core.arguments import as_number
from numcol.core.window import Shape
from numcol.ops.operation import Operation, checked
from numcol.runtime import dispatch
from numcol.runtime.call import typed
from numcol.runtime.workspace import Weights


class Held(NamedTuple):
    """Stands for an input that JAX holds."""

    shape: Shape
    dtype: np.dtype


def is_fixed(value: Any) -> bool:
    """Whether an input is part of the call: None, a number, a small NumPy array or a `Conv`'s weights."""
    return type(value) in (np.ndarray, Weights) or dispatch.is_number(value)


def _typed(value: Any) -> Any:
    is_array = type(value) in (Held, np.ndarray) and not dispatch.is_number(value)
    return (value.shape, value.dtype, False) if is_array else typed(dispatch.signature(value))


def types_of(inputs: Sequence[Any]) -> tuple[Any, ...]:
    """As a shape rule takes them. JAX's arrays count as `Held`."""
    return tuple(_typed(each if is_fixed(each) else Held(each.shape, each.dtype)) for each in inputs)


def _identity(value: Any) -> Any:
    if type(value) is np.ndarray:
        return np.ndarray, value.shape, value.dtype, value.tobytes()
    return as_number("input", value) if value is not None and dispatch.is_number(value) else value


@dataclass(frozen=True, eq=False)
class Staged:
    kind: type[Operation]
    spec: Any
    inputs: tuple[Any, ...]  # each `Held`, or fixed
    dtype: np.dtype
    backend: str
    # Whether `Namespace.apply` made it. Any other is a user's, and is differentiated as several of those.
    is_elementary: bool = False

    @classmethod
    def of(
        cls, kind: type[Operation], spec: Any, inputs: Sequence[Any], *options: Any
    ) -> tuple["Staged", list[Any]]:
        """With the arrays that it leaves to JAX."""
        slots = tuple(each if is_fixed(each) else Held(each.shape, each.dtype) for each in inputs)
        return cls(kind, spec, slots, *options), [each for each in inputs if not is_fixed(each)]

    @functools.cached_property
    def operation(self) -> Operation:
        """Its own spec is an equal one, whose function may have captured other numbers."""
        operation: Operation = checked(self.kind, self.spec, types_of(self.inputs), self.dtype)
        return operation

    @functools.cached_property
    def held(self) -> list[int]:
        return [index for index, each in enumerate(self.inputs) if type(each) is Held]

    def spread(self, arrays: Sequence[Any], places: Sequence[int] | None = None) -> list[Any]:
        """The inputs, with arrays in the `places`: by default, of all that JAX holds.

        A rule may be given NumPy's arrays or numbers, which must not pass for fixed inputs.
        """
        inputs = list(self.inputs)
        for index, array in zip(self.held if places is None else places, arrays, strict=True):
            inputs[index] = jnp.asarray(array) if is_fixed(array) else array
        return inputs

    @functools.cached_property
    def _key(self) -> tuple[Any, ...]:
        captured = tuple(number.tobytes() for number in self.operation.captured(self.spec))
        inputs = tuple(map(_identity, self.inputs))
        return self.kind, self.spec, inputs, self.dtype, self.backend, self.is_elementary, captured

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Staged) and self._key == other._key

    def __hash__(self) -> int:
        return hash(self._key)

    def __repr__(self) -> str:
        return self.kind.name
