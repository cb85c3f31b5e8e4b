"""Registers what JAX's transformations ask of a primitive."""

import functools
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax.interpreters import ad, batching, mlir

from numcol.interop.batching import as_one_call
from numcol.interop.jax import derivatives, lowering, meshes
from numcol.interop.jax.primitives import CALL, TANGENT, bind
from numcol.interop.jax.staged import Staged, types_of
from numcol.ops.operation import checked


def _result_type(first: Any, *others: Any, call: Staged, **parameters: Any) -> Any:
    return meshes.type_like(first, call.operation.shape, call.dtype)


@functools.partial(jax.jit, static_argnames="call")
def _jitted(*arrays: Any, call: Staged) -> Any:
    return CALL.bind(*arrays, call=call)


def _eager(*arrays: Any, call: Staged) -> Any:
    """As JAX runs its own primitives, so that it moves the arrays together, and waits for none."""
    with jax.disable_jit(False):
        return _jitted(*arrays, call=call)


def _call_batched(arrays: Sequence[Any], axes: Sequence[int | None], *, call: Staged) -> tuple[Any, int]:
    arrays = [
        each if axis is None else jnp.moveaxis(each, axis, 0) for each, axis in zip(arrays, axes, strict=True)
    ]
    mapped = {index: arrays[index] for index, axis in enumerate(axes) if axis is not None}
    count = len(next(iter(mapped.values())))

    def whole(spec: Any, *inputs: Any) -> Any:
        return bind(call.kind, spec, inputs, call.dtype, call.backend, call.is_elementary)

    def one(own: dict[int, Any]) -> Any:
        return CALL.bind(*(own.get(index, each) for index, each in enumerate(arrays)), call=call)

    # Past the cache, since the stacked spec must have the numbers that this one has captured.
    operation = checked.__wrapped__(call.kind, call.spec, types_of(call.inputs), call.dtype)
    varying = [index in map(call.held.__getitem__, mapped) for index in range(len(call.inputs))]
    result = as_one_call(jnp, operation, count, call.spread(arrays), varying, whole) if count else None
    return jax.lax.map(one, mapped) if result is None else result, 0


def _tangent_batched(arrays: Sequence[Any], axes: Sequence[int | None], **parameters: Any) -> tuple[Any, int]:
    return jax.vmap(functools.partial(derivatives.tangent, **parameters), tuple(axes))(*arrays), 0


CALL.def_abstract_eval(_result_type)
CALL.def_impl(_eager)
for _platform in "cpu", "cuda":
    _lowered = functools.partial(lowering.as_callback, is_gpu=_platform == "cuda")
    mlir.register_lowering(CALL, mlir.lower_fun(_lowered, multiple_results=False), _platform)
ad.primitive_jvps[CALL] = derivatives.call_jvp
ad.primitive_transposes[CALL] = derivatives.call_transpose
batching.primitive_batchers[CALL] = _call_batched

TANGENT.def_abstract_eval(_result_type)
TANGENT.def_impl(derivatives.tangent)
mlir.register_lowering(TANGENT, mlir.lower_fun(derivatives.tangent, multiple_results=False))
ad.primitive_jvps[TANGENT] = derivatives.tangent_jvp
ad.primitive_transposes[TANGENT] = derivatives.tangent_transpose
batching.primitive_batchers[TANGENT] = _tangent_batched
