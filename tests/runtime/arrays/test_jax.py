"""JAX's arrays on the host: what is peculiar to them."""

import pytest

from numcol import col2im, im2col

jax = pytest.importorskip("jax")


@pytest.fixture(autouse=True)
def _on_the_host():
    with jax.default_device(jax.devices("cpu")[0]):
        yield


def test_default_dtypes_are_ones_that_jax_has():
    image = col2im(jax.numpy.full((2, 2), 255, "uint8"), (3,), 2)
    assert (image.dtype, image.tolist()) == (jax.numpy.ones(1, "uint8").sum().dtype, [255, 510, 255])
    assert im2col(jax.numpy.ones(3, "bfloat16"), 2).dtype == "bfloat16"
