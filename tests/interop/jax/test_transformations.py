"""Transformations of transformations, and the layouts that `vmap` makes one call of."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax

import numcol
from tests.interop.jax.checks import assert_close, calls_in, normal, whole


def _our_loss(weight, image):
    features = numcol.conv(image, weight, padding=1, epilogue="tanh")
    pooled = numcol.reduce_windows(features, 2, "max", stride=2)
    return (numcol.conv_separable(pooled, (weight[0, 0, 0, :2], None)) ** 2).sum()


def _their_loss(weight, image):
    features = jnp.tanh(lax.conv(image, weight, (1, 1), "SAME"))
    pooled = features.reshape(-1, 2, 2, 2, 2, 2).max((3, 5))
    return ((pooled[:, :, :-1] * weight[0, 0, 0, 0] + pooled[:, :, 1:] * weight[0, 0, 0, 1]) ** 2).sum()


def _norm_of_grad(loss):
    return lambda *arrays: sum((each**2).sum() for each in jax.grad(loss, (0, 1))(*arrays))


def _scanned(loss):
    step = jax.checkpoint(lambda weight, image: (weight + loss(weight, image[None]) / 100, None))
    return lambda weight, images: lax.scan(step, weight, images)[0].sum()


_TRANSFORMATIONS = {
    "hessian": jax.hessian,
    "reverse_over_forward": lambda loss: jax.jacrev(jax.jacfwd(loss)),
    "third_order": lambda loss: jax.grad(_norm_of_grad(_norm_of_grad(loss)), 1),
    "per_example": lambda loss: jax.vmap(lambda w, x: jax.grad(loss)(w, x[None]), (None, 0)),
    "ensemble": lambda loss: jax.grad(
        lambda w, x: jax.vmap(loss, (0, None))(jnp.stack([w, -2 * w]), x).prod()
    ),
    "grad_of_jit": lambda loss: jax.grad(jax.jit(loss), (0, 1)),
    "scan_of_checkpoint": lambda loss: jax.grad(_scanned(loss), (0, 1)),
    "cond": lambda loss: jax.grad(lambda w, x: lax.cond(x.max() > 0, loss, lambda w, x: w.sum(), w, x)),
}


@pytest.mark.parametrize("name", _TRANSFORMATIONS)
def test_a_network(name, device, rng):
    weight, image = normal(rng, (2, 1, 3, 3), (2, 1, 4, 4))
    results = (jax.jit(_TRANSFORMATIONS[name](loss))(weight / 3, image) for loss in (_our_loss, _their_loss))
    assert_close(*results, tolerance=2e-4)


def test_without_jit(device, rng):
    arrays = normal(rng, (2, 1, 3, 3), (2, 1, 4, 4))
    expected = jax.jit(jax.value_and_grad(_their_loss))(*arrays)
    assert_close(jax.value_and_grad(_our_loss)(*arrays), expected)
    with jax.disable_jit():
        assert_close(jax.value_and_grad(_our_loss)(*arrays), expected)


def test_only_the_needed_gradients_are_computed(on_cpu, rng):
    image, weight = whole(rng, (2, 1, 4, 4), (2, 1, 3, 3))
    for wanted, count in (0, 2), (1, 2), ((0, 1), 3):
        gradient = jax.grad(lambda *both: numcol.conv(*both).sum(), wanted)
        assert calls_in(gradient, image, weight) == (count, False)
    pooled = jax.grad(lambda image: numcol.reduce_windows(image, 2, "max").sum())
    assert "reduce_windows_grad" in str(jax.make_jaxpr(pooled)(image))


def test_linear_transpose(on_cpu, rng):
    image, weight = whole(rng, (2, 1, 4, 4), (2, 1, 3, 3))
    for function in (
        lambda x: numcol.conv(x, weight, padding=1),
        lambda x: numcol.reduce_windows(x, 2, "mean"),
        lambda x: numcol.col2im(numcol.im2col(x, 2), x.shape, 2, reduce="mean", weights="hann"),
    ):
        result, pull = jax.vjp(function, image)
        assert_close(jax.linear_transpose(function, image)(result), pull(result))
    with pytest.raises(TypeError, match="not linear"):
        jax.linear_transpose(lambda x: numcol.reduce_windows(x, 1, "max"), image)(image)


def test_eval_shape_checks_and_allocates_nothing():
    image = jax.ShapeDtypeStruct((10**5, 3, 1000, 1000), jnp.bfloat16)
    found = jax.eval_shape(lambda x: numcol.im2col(x, 3), image)
    assert (found.shape, found.dtype) == ((10**5, 27, 998**2), jnp.bfloat16)
    with pytest.raises(ValueError, match="image must have 2 channels"):
        jax.eval_shape(numcol.conv, image, np.ones((4, 2, 3, 3), "f4"))


def _blend(value, other, scale):
    return value * scale + other


def _difference(first, second, offset):
    return first.max() - second.min() + offset


def _with(function, *arguments, **options):
    return lambda *arrays: function(*arrays, *arguments, **options)


def _at(image, at):
    return numcol.col2im(numcol.im2col(image, 2, at=at), image.shape, 2, at=at)


# Each has its function, and the shapes of its arrays.
_ONE_CALL = {
    "im2col HW": (_with(numcol.im2col, 2), [(4, 5)]),
    "im2col absent N": (_with(numcol.im2col, 2, layout="HWC", order="(C K) (N L)"), [(4, 5, 2)]),
    "col2im N last": (_with(numcol.col2im, (4, 2), 2, layout="WN", order="K (N L)"), [(2, 6)]),
    "col2im order": (_with(numcol.col2im, (4, 3), 2, order="*L *K", reduce="max"), [(3, 2, 2, 2)]),
    "conv HW": (numcol.conv, [(4, 5), (2, 2), (1,)]),
    "conv CHW": (_with(numcol.conv, layout="CHW", groups=2), [(4, 4, 5), (6, 2, 2, 2), (6,)]),
    "conv G": (_with(numcol.conv, layout="NWGC"), [(2, 5, 2, 3), (2, 4, 2, 3), (2, 4)]),
    "transpose": (_with(numcol.conv_transpose, stride=2, groups=2), [(2, 4, 3), (4, 3, 2), (6,)]),
    "grad image": (_with(numcol.conv_grad_image, (4, 5)), [(3, 4), (2, 2)]),
    "grad weight": (_with(numcol.conv_grad_weight, (2, 2)), [(3, 4), (4, 5)]),
    "operands": (
        lambda x, w, *operands: numcol.conv(x, w, 2, epilogue=_blend, operands=operands),
        [(2, 3, 5), (4, 3, 2), (2, 1, 4), ()],
    ),
    "median": (_with(numcol.reduce_windows, 2, "median", layout="HWC"), [(4, 5, 2)]),
    "map": (
        lambda *xs: numcol.map_windows(_difference, xs[:2], 2, operands=xs[2:]),
        [(1, 2, 4, 5)] * 2 + [(4,)],
    ),
}
_LOOPS = {
    "N inside L": (_with(numcol.im2col, (2,), order="(C K) (L N)"), [(2, 1, 5)]),
    "one bias": (numcol.conv, [(4, 5), (2, 2), ()]),
}


@pytest.mark.parametrize("name", [*_ONE_CALL, *_LOOPS])
def test_nested_vmap(name, on_cpu, rng):
    """The outer one takes the last axis of the last array, and the inner one the first of the first."""
    function, shapes = (_ONE_CALL | _LOOPS)[name]
    inner, outer = (
        [axis if at == own % len(shapes) else None for at in range(len(shapes))]
        for own, axis in ((0, 0), (-1, -1))
    )
    arrays = whole(
        rng,
        *[
            (2,) * (a is not None) + s + (3,) * (b is not None)
            for s, a, b in zip(shapes, inner, outer, strict=True)
        ],
    )
    nested = jax.vmap(jax.vmap(function, tuple(inner)), tuple(outer))

    def alone(i, j):
        own = [np.asarray(each) for each in arrays]
        own[0] = own[0][j]
        own[-1] = own[-1][..., i]
        return function(*own)

    expected = np.array([[alone(i, j) for j in range(2)] for i in range(3)], "f4")
    assert_close(jax.jit(nested)(*arrays), expected, 0)
    assert calls_in(nested, *arrays) == (1, name in _LOOPS)


@pytest.mark.parametrize("shape", [(3, 2), (2, 3, 2)], ids=["shared", "own"])
def test_vmap_of_places(shape, on_cpu, rng):
    (images,), lists = whole(rng, (4, 2, 1, 5, 5)), rng.integers(-1, 5, (4, *shape))
    for axes in (0, 0), (0, None), (None, 0):
        stacks = [
            each if axis == 0 else each[:1].repeat(4, 0)
            for each, axis in zip((images, lists), axes, strict=True)
        ]
        expected = np.array([_at(np.asarray(image), at) for image, at in zip(*stacks, strict=True)])
        given = [each if axis == 0 else each[0] for each, axis in zip(stacks, axes, strict=True)]
        assert_close(jax.jit(jax.vmap(_at, axes))(*given), expected, 0)
