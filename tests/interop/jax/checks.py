"""What the tests of JAX's transformations share."""

import jax
import jax.numpy as jnp
import numpy as np

from tests.support.cases import whole_numbers


def whole(rng, *shapes, dtype="float32"):
    return [jnp.asarray(whole_numbers(rng, shape, dtype)) for shape in shapes]


def normal(rng, *shapes):
    return [jnp.asarray(rng.standard_normal(shape, np.float32)) for shape in shapes]


def assert_close(found, expected, tolerance=2e-5):
    """Of two trees. The tolerance goes with the largest value."""
    assert jax.tree.structure(found) == jax.tree.structure(expected)
    for mine, theirs in zip(jax.tree.leaves(found), jax.tree.leaves(expected), strict=True):
        assert (mine.shape, mine.dtype) == (theirs.shape, theirs.dtype)
        mine, theirs = (np.asarray(each).astype(complex) for each in (mine, theirs))
        largest = np.abs(theirs[np.isfinite(theirs)]).max(initial=1)
        np.testing.assert_allclose(mine, theirs, rtol=0, atol=tolerance * largest)


def with_derivatives(function):
    """Its value, a tangent and the gradients, as one program."""

    def run(*arrays):
        value, pull = jax.vjp(function, *arrays)
        tangent = jax.jvp(function, arrays, tuple(jnp.flip(each) for each in arrays))[1]
        return value, tangent, pull(jnp.cos(jnp.arange(value.size)).reshape(value.shape).astype(value.dtype))

    return jax.jit(run)


def assert_agree(ours, theirs, *arrays, tolerance=2e-5):
    """Undifferentiated too, since that is other kernels."""
    expected = with_derivatives(theirs)(*arrays)
    assert_close(jax.jit(ours)(*arrays), expected[0], tolerance)
    assert_close(with_derivatives(ours)(*arrays), expected, tolerance)


def calls_in(function, *arrays):
    """How many calls of numcol its program makes, and whether it has a loop."""
    text = str(jax.make_jaxpr(function)(*arrays))
    return text.count("numcol["), "scan[" in text
