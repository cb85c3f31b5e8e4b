"""Forward mode and transposition, of which JAX makes every other derivative.

A user's call stays one kernel until it is differentiated. It then becomes the *elementary* calls of its
operation's `differentiable`, whose derivatives are their `tangent` and `adjoint`.
"""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax.interpreters import ad

from numcol.interop.jax import meshes
from numcol.interop.jax.primitives import CALL, TANGENT, Namespace, as_array
from numcol.interop.jax.staged import Staged


def _of_some(
    function: Callable[..., Any], arrays: Sequence[Any], chosen: Sequence[bool]
) -> Callable[..., Any]:
    """As a function of the chosen arrays alone."""

    def partial(*given: Any) -> Any:
        rest = iter(given)
        return function(
            *(next(rest) if is_own else each for each, is_own in zip(arrays, chosen, strict=True))
        )

    return partial


def _only(values: Sequence[Any], chosen: Sequence[bool]) -> list[Any]:
    return [value for value, is_chosen in zip(values, chosen, strict=True) if is_chosen]


def _changing(tangents: Sequence[Any]) -> list[bool]:
    return [type(each) is not ad.Zero and each.dtype != jax.dtypes.float0 for each in tangents]


def _jvp_of(function: Callable[..., Any], primals: Sequence[Any], tangents: Sequence[Any]) -> Any:
    changing = _changing(tangents)
    return jax.jvp(_of_some(function, primals, changing), _only(primals, changing), _only(tangents, changing))


def _unchanged(result: Any) -> tuple[Any, Any]:
    return result, ad.Zero(jax.typeof(result).to_tangent_aval())


def _decomposed(call: Staged, *arrays: Any) -> Any:
    return call.operation.differentiable(Namespace(call.backend), *map(as_array, call.spread(arrays)))


def _check_differentiable(call: Staged, changing: Sequence[bool]) -> None:
    name, kind = call.kind.input_name(_only(call.held, changing)[0]), call.kind
    remedy = "pass it through jax.lax.stop_gradient"
    if not call.operation.has_derivative:
        instead = kind.instead or "A named epilogue has one; apply any other function to the result"
        raise ValueError(
            f"{name} is being differentiated, and this {kind.name} has no derivative: {remedy}. {instead}"
        )
    if not jnp.issubdtype(call.dtype, jnp.inexact):
        raise ValueError(
            f"dtype must be a float for a result that is differentiated; got {call.dtype}. "
            f"If {name} needs no gradient, {remedy}"
        )


def _kept(call: Staged) -> list[int]:
    """The inputs whose values the derivatives of an elementary call read."""
    return [1] if call.kind.has_places else call.held[: call.kind.inputs_to_keep(call.spec)]


def call_jvp(primals: Sequence[Any], tangents: Sequence[Any], *, call: Staged) -> Any:
    if not any(changing := _changing(tangents)):
        return _unchanged(CALL.bind(*primals, call=call))
    if not call.is_elementary:
        _check_differentiable(call, changing)
        return _jvp_of(functools.partial(_decomposed, call), primals, tangents)
    inputs, changed = call.spread(primals), tuple(_only(call.held, changing))
    arrays = meshes.alike([*(inputs[index] for index in _kept(call)), *_only(tangents, changing)])
    return CALL.bind(*primals, call=call), TANGENT.bind(*arrays, call=call, changed=changed)


def _recalled(call: Staged, arrays: Sequence[Any]) -> list[Any]:
    """The inputs, from the arrays of a `TANGENT`. Those that it has not kept have only a shape."""
    kept = _kept(call)
    return call.spread(arrays[: len(kept)], kept)


def tangent(*arrays: Any, call: Staged, changed: tuple[int, ...]) -> Any:
    """What `TANGENT` computes. Its arrays are the kept inputs, and then the tangents of those `changed`."""
    given = dict(zip(changed, map(jnp.asarray, arrays[-len(changed) :]), strict=True))
    tangents = [given.get(index) for index in range(len(call.inputs))]
    return call.kind.tangent(Namespace(call.backend), call.spec, _recalled(call, arrays), tangents)


def tangent_jvp(primals: Sequence[Any], tangents: Sequence[Any], **parameters: Any) -> Any:
    if not any(_changing(tangents)):
        return _unchanged(TANGENT.bind(*primals, **parameters))
    return _jvp_of(functools.partial(tangent, **parameters), primals, tangents)


def _cotangents(call: Staged, cotangent: Any, inputs: Sequence[Any], wanted: Sequence[int]) -> list[Any]:
    """JAX transposes where an adjoint also conjugates."""
    if type(cotangent) is ad.Zero:
        return [None] * len(wanted)
    needed = [index in wanted for index in range(len(inputs))]
    grads = call.kind.adjoint(Namespace(call.backend), call.spec, jnp.conj(cotangent), inputs, needed)
    return [None if grads[index] is None else jnp.conj(grads[index]) for index in wanted]


def _in_place_of(found: Sequence[Any], linear: Sequence[bool]) -> list[Any]:
    rest = iter(found)
    return [next(rest) if is_linear else None for is_linear in linear]


def tangent_transpose(cotangent: Any, *arrays: Any, call: Staged, changed: tuple[int, ...]) -> list[Any]:
    linear = list(map(ad.is_undefined_primal, arrays))
    if any(linear[: -len(changed)]):
        raise TypeError("a derivative of numcol is linear only in its tangents: use jax.vjp")
    wanted = _only(changed, linear[-len(changed) :])
    return _in_place_of(_cotangents(call, cotangent, _recalled(call, arrays), wanted), linear)


def call_transpose(cotangent: Any, *arrays: Any, call: Staged) -> list[Any]:
    """For `jax.linear_transpose`, and for the calls of a `tangent` that `vmap` has taken apart."""
    linear = list(map(ad.is_undefined_primal, arrays))
    if call.is_elementary:
        wanted, known = _only(call.held, linear), [not each for each in linear]
        inputs = call.spread(_only(arrays, known), _only(call.held, known))
        return _in_place_of(_cotangents(call, cotangent, inputs, wanted), linear)
    _check_differentiable(call, linear)
    function = _of_some(functools.partial(_decomposed, call), arrays, linear)
    examples = [ad.zeros_like_aval(each.aval) for each in _only(arrays, linear)]
    return _in_place_of(jax.linear_transpose(function, *examples)(ad.instantiate_zeros(cotangent)), linear)
