"""Every row of the table of operations, under each transformation."""

import jax
import numpy as np
import pytest

from tests.support.cases import assert_same_values
from tests.support.operations import OPERATIONS, Call

_NO_DERIVATIVE = "map_windows", "conv-residual", "Conv-residual"


def _function(call, values, names):
    """Of these arrays. The others stay NumPy's."""
    return lambda *traced: call(values | dict(zip(names, traced, strict=True)))


def _free(call):
    return [name for name in call.shapes if name not in call.operation.kept]


@pytest.mark.parametrize("name", OPERATIONS)
def test_jit_and_vmap(name, device, rng):
    call = Call(rng, OPERATIONS[name], "usual")
    draws, names = [call.draw() for _ in range(3)], _free(call)
    jitted = jax.jit(_function(call, draws[0], names))
    for values in draws:  # later runs take a shortcut
        result = jitted(*map(values.get, names))
        assert result.devices() == {jax.devices(device)[0]}
        assert_same_values(np.asarray(result), call.expected(values))
    for varying in {tuple(names), *((each,) for each in (names[0], names[-1]))}:
        stacks = [np.stack([values[each] for values in draws], -1) for each in varying]
        results = jax.jit(jax.vmap(_function(call, draws[0], varying), -1))(*stacks)
        for values, result in zip(draws, np.asarray(results), strict=True):
            assert_same_values(result, call.expected(draws[0] | {each: values[each] for each in varying}))


@pytest.mark.parametrize("name", [name for name in OPERATIONS if name not in _NO_DERIVATIVE])
def test_derivatives(name, device, rng):
    """The tangent is the reference's central difference, and the gradient is its transpose."""
    call = Call(rng, OPERATIONS[name], "usual")
    values, changes, names = call.draw(), call.draw(), _free(call)
    if "reduce_windows" in name:  # no ties, and no step changes a winner
        values["image"] = 64 * rng.permutation(values["image"].size).reshape(call.shapes["image"]).astype(
            "f4"
        )
    primals, tangents = ([each[key] for key in names] for each in (values, changes))
    function, grad = _function(call, values, names), rng.integers(-2, 3, call.expected(values).shape)

    @jax.jit
    def both(primals, tangents, grad):
        return jax.jvp(function, primals, tangents)[1], jax.vjp(function, *primals)[1](grad)

    tangent, grads = jax.device_get(both(primals, tangents, grad.astype("f4")))
    for key, gradient in zip(names, grads, strict=True):  # each array alone, in which it is quadratic at most
        ahead, behind = (call.expected(values | {key: values[key] + by * changes[key]}) for by in (1, -1))
        tangent = tangent - (ahead - behind) / 2
        assert np.sum(gradient * changes[key], dtype=float) == np.sum((ahead - behind) / 2 * grad)
    assert not tangent.any()


@pytest.mark.parametrize("name", _NO_DERIVATIVE)
def test_a_gradient_is_refused_unless_it_is_stopped(name, on_cpu, rng):
    call = Call(rng, OPERATIONS[name], "usual")
    values = call.draw()
    for key in _free(call):
        function = _function(call, values, [key])
        with pytest.raises(ValueError, match=r"is being differentiated.*has no derivative.*stop_gradient"):
            jax.grad(lambda array, function=function: jax.jit(function)(array).sum())(values[key])
    gradient = jax.grad(lambda array: function(jax.lax.stop_gradient(array)).sum() * array.sum())(values[key])
    assert_same_values(np.asarray(gradient), np.full_like(gradient, call.expected(values).sum()))


@pytest.mark.parametrize(
    "name", ["conv", "Conv", "col2im-weighted", "reduce_windows_grad", "conv_grad_weight"]
)
def test_an_empty_batch(name, device, rng):
    call = Call(rng, OPERATIONS[name], "usual", batch=0)
    values, names = call.draw(), _free(call)
    function, arrays = _function(call, values, names), [*map(values.get, names)]
    assert_same_values(np.asarray(jax.jit(function)(*arrays)), call.expected(values))
    grads = jax.jit(jax.grad(lambda arrays: function(*arrays).sum()))(arrays)
    assert [(each.shape, bool(each.any())) for each in grads] == [(each.shape, False) for each in arrays]
    none = jax.vmap(function)(*(each[None][:0] for each in arrays))
    assert none.shape == (0, *call.expected(values).shape)


@pytest.mark.parametrize("name", ["col2im-weighted", "Conv"])
def test_a_named_backend(name, backend, device, rng):
    """Also one that is not where the arrays are."""
    call = Call(rng, OPERATIONS[name], "tiny")
    values = call.draw()
    jitted = jax.jit(lambda first: call(values | {call.first: first}, backend=backend))
    for _ in range(2):
        assert_same_values(np.asarray(jitted(values[call.first])), call.expected(values))
