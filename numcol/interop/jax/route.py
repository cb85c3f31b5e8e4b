"""A call that has a tracer among its arrays."""

from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from numcol.core import dtypes
from numcol.core.arguments import is_tracer
from numcol.interop.jax import primitives, rules  # noqa: F401 (it registers them)
from numcol.interop.jax.staged import types_of
from numcol.ops.operation import Operation, checked
from numcol.runtime import arrays, dispatch, selector, transfer
from numcol.runtime.arrays.jax import LIBRARY, check_dtype, check_elements
from numcol.runtime.workspace import Weights


def _from_host(values: np.ndarray, name: str) -> Any:
    dtypes.check_movable(name, values.dtype)
    narrow = values.astype(LIBRARY.default_dtype(values.dtype), copy=False)
    if narrow.dtype != values.dtype and dtypes.is_integer(values.dtype) and (narrow != values).any():
        raise ValueError(f"{name} has integers that need JAX's 64-bit mode: set jax_enable_x64")
    return jnp.asarray(narrow)


def as_array(value: Any, name: str) -> Any:
    """One of JAX's, from one of those, from what NumPy takes, or from lists that hold tracers."""
    value = arrays.data_of(value, name)
    if isinstance(value, list | tuple) and any(map(is_tracer, jax.tree.leaves(value))):
        value = jnp.asarray(value)
    if not isinstance(value, jax.Array | jax.core.Tracer):
        if (array := arrays.read(value, name)).library is not arrays.NUMPY:
            raise TypeError(
                f"{name} must be an array of JAX's or NumPy's, since JAX is tracing this call; "
                f"got {type(value).__name__}"
            )
        value = _from_host(array.owner, name)
    check_elements(value, name, is_packed=True)
    return value


def _input(kind: type[Operation], index: int, value: Any) -> Any:
    name, is_extra = kind.input_name(index), index >= len(kind.arrays)
    if type(value) is Weights:
        return value
    if is_extra and kind.on_host and not any(map(is_tracer, jax.tree.leaves(value))):
        return transfer.to_numpy(arrays.read(value, name)).copy()
    if is_extra and dispatch.is_number(value):
        return value[()] if type(value) is np.ndarray else value
    return as_array(value, name)


def _as_number(value: Any) -> Any:
    """A Python number that `jit` has traced is weakly typed, and must promote as the number would."""
    is_weak = is_tracer(value) and not value.shape and jax.typeof(value).weak_type
    return np.zeros((), value.dtype).item() if is_weak else value


def call(kind: type[Operation], spec: Any, given: Sequence[Any], dtype: Any, out: Any, backend: Any) -> Any:
    if out is not None:
        raise TypeError("out cannot be written while JAX traces a call: use the array that it returns")
    inputs = [_input(kind, index, value) for index, value in enumerate(given)]
    count = len(kind.arrays) if kind.optional else len(inputs)
    operation = checked(kind, spec, types_of([*inputs[:count], *map(_as_number, inputs[count:])]), dtype)
    if operation.results:
        return tuple(call(kind, each, inputs, dtype, None, backend) for each in operation.results)
    if dtype is None:
        dtype = LIBRARY.default_dtype(operation.dtype)
    check_dtype(dtype)
    operation = checked(kind, spec, types_of(inputs), dtype)
    if operation.spec != spec:
        spec = operation.revised(spec)
    if kind.on_host and len(inputs) > len(kind.arrays):  # which checks all that is known of it
        last = inputs[-1]
        operation.constant(last if type(last) is np.ndarray else np.zeros(last.shape, last.dtype))
    return primitives.bind(kind, spec, inputs, dtype, selector.in_force(backend))
