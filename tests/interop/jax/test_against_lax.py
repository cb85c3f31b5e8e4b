"""Values and derivatives, against JAX's own operations."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax

import numcol
from numcol.compat import ndimage
from tests.interop.jax.checks import assert_agree, assert_close, normal, whole, with_derivatives

_EPILOGUES = {
    "relu": lambda x: jnp.maximum(x, 0),
    "relu6": lambda x: jnp.clip(x, 0, 6),
    "gelu": lambda x: x * (1 + lax.erf(x / 2**0.5)) / 2,
    "gelu_tanh": lambda x: x * (1 + jnp.tanh((2 / np.pi) ** 0.5 * (x + 0.044715 * x**3))) / 2,
    "silu": lambda x: x / (1 + jnp.exp(-x)),
    "hardswish": lambda x: x * jnp.clip(x + 3, 0, 6) / 6,
    "hardsigmoid": lambda x: jnp.clip(x + 3, 0, 6) / 6,
    "elu": lambda x: jnp.where(x > 0, x, jnp.expm1(x)),
    "mish": lambda x: x * jnp.tanh(jnp.log1p(jnp.exp(x))),
    "softplus": lambda x: jnp.log1p(jnp.exp(x)),
    "sigmoid": lambda x: 1 / (1 + jnp.exp(-x)),
    "tanh": jnp.tanh,
}
_LAYOUTS = [("NWC", "WIO"), ("NCHW", "OIHW"), ("NHWC", "HWIO"), ("NDHWC", "ODHWI")]


def _shape(layout, **sizes):
    return tuple(sizes[letter] for letter in layout)


def _window(rng, rank):
    stride, dilation = (tuple(rng.integers(1, 3, rank).tolist()) for _ in range(2))
    return stride, tuple(map(tuple, rng.integers(0, 3, (rank, 2)).tolist())), dilation


@pytest.mark.parametrize(("layout", "weight_layout"), _LAYOUTS)
def test_conv(layout, weight_layout, device, rng):
    (stride, padding, dilation), groups = _window(rng, len(layout) - 2), int(rng.integers(1, 3))
    shapes = _shape(layout, N=2, C=4, D=5, H=6, W=7), _shape(weight_layout, O=6, I=4 // groups, D=2, H=3, W=2)

    def theirs(image, weight, bias):
        numbers = layout, weight_layout, layout
        sums = lax.conv_general_dilated(image, weight, stride, padding, None, dilation, numbers, groups)
        return sums + bias.reshape([-1 if letter == "C" else 1 for letter in layout])

    ours = functools.partial(
        numcol.conv, stride=stride, padding=padding, dilation=dilation, groups=groups, layout=layout,
        weight_layout=weight_layout,
    )  # fmt: skip
    assert_agree(ours, theirs, *normal(rng, *shapes, (6,)))


def test_conv_transpose(device, rng):
    def theirs(image, weight):
        return lax.conv_transpose(image, weight, (2, 3), ((1, 2), (1, 1)), transpose_kernel=True)

    ours = functools.partial(
        numcol.conv_transpose, stride=(2, 3), padding=1, output_padding=(1, 0), layout="NHWC",
        weight_layout="HWIO",
    )  # fmt: skip
    assert_agree(ours, theirs, *normal(rng, (2, 4, 5, 6), (3, 3, 4, 6)))


def test_named_epilogues(on_cpu, rng):
    """Under differentiation, where they are JAX's functions."""

    def ours(image, weight):
        return jnp.stack([numcol.conv(image, weight, epilogue=name) for name in _EPILOGUES])

    def theirs(image, weight):
        return jnp.stack([each(lax.conv(image, weight, (1,), "VALID")) for each in _EPILOGUES.values()])

    with jax.enable_x64(True):  # in which the two forms of GELU lie far apart
        arrays = rng.normal(0, 2, (1, 2, 40)), rng.normal(size=(2, 2, 3))
        assert_close(*(with_derivatives(each)(*arrays) for each in (ours, theirs)), tolerance=1e-10)


def test_conv_in_bfloat16(device, rng):
    arrays = whole(rng, (2, 8, 5, 5), (8, 8, 2, 2), dtype="bfloat16")
    assert_agree(numcol.conv, lambda *both: lax.conv(*both, (1, 1), "VALID"), *arrays, tolerance=2e-2)


def test_a_pad_value_and_a_real_weight_on_a_complex_image(on_cpu, rng):
    """Complex gradients follow JAX's convention, not PyTorch's."""

    def theirs(image, weight):
        padded = jnp.pad(image, ((0, 0), (0, 0), (1, 1)), constant_values=2)
        return lax.conv(padded, weight.astype(image.dtype), (1,), "VALID")

    image, weight = *whole(rng, (1, 2, 5), dtype="complex64"), *whole(rng, (2, 2, 2))
    assert_agree(functools.partial(numcol.conv, padding=1, pad_value=2), theirs, image, weight)


def test_conv_separable(device, rng):
    def theirs(image, rows, columns):
        padded = jnp.pad(image, 1, "reflect")[None, None]
        return lax.conv(padded, jnp.outer(rows, columns)[None, None], (2, 1), "VALID")[0, 0]

    def ours(image, *taps):
        return numcol.conv_separable(image, taps, stride=(2, 1), padding=1, pad_mode="reflect")

    assert_agree(ours, theirs, *normal(rng, (7, 6), (3,), (2,)))


def _patches(image):
    return lax.conv_general_dilated_patches(image, (3, 2), (2, 1), ((1, 0), (1, 1)), rhs_dilation=(1, 2))


_WINDOW = {"kernel_size": (3, 2), "stride": (2, 1), "padding": ((1, 0), 1), "dilation": (1, 2)}
_WINDOW["order"] = "N (C K) *L"
_IMAGE = 2, 3, 6, 5


def test_im2col(device, rng):
    assert_agree(functools.partial(numcol.im2col, **_WINDOW), _patches, *normal(rng, _IMAGE))


@pytest.mark.parametrize("reduce", ["sum", "mean", "max"])
def test_col2im(reduce, device, rng):
    pixels = np.asarray(_patches(jnp.arange(1.0, np.prod(_IMAGE) + 1).reshape(_IMAGE))).astype(int)

    def theirs(cols):
        """Pixel 0 takes the padding."""
        counts = np.bincount(pixels.ravel())
        start = jnp.full(len(counts), -np.inf if reduce == "max" else 0, "float32").at[pixels]
        found = start.max(cols) if reduce == "max" else start.add(cols)
        return (found / counts if reduce == "mean" else found)[1:].reshape(_IMAGE)

    ours = functools.partial(numcol.col2im, image_shape=_IMAGE, reduce=reduce, **_WINDOW)
    assert_agree(ours, theirs, *normal(rng, pixels.shape))


def test_windows_at_traced_places(device, rng):
    (image,), at = normal(rng, (7, 8)), jnp.array([[0, 1], [4, 5], [4, 5], [2, 2]])

    def theirs(image, at):
        return jax.vmap(lambda place: lax.dynamic_slice(image, place, (3, 3)))(at)

    def ours(image, at):
        return numcol.im2col(image, 3, at=at, order="L *K")

    assert_agree(lambda x: jax.jit(ours)(x, at), lambda x: theirs(x, at), image)
    lists = jnp.stack([at, at[::-1] // 2])
    assert_close(*(jax.vmap(each, (None, 0))(image, lists) for each in (ours, theirs)))


@pytest.mark.parametrize("reduce", ["sum", "mean", "max"])
def test_reduce_windows(reduce, device, rng):
    start, step = (-np.inf, lax.max) if reduce == "max" else (0.0, lax.add)

    def pooled(image):
        return lax.reduce_window(image, start, step, (1, 3, 3, 1), (1, 2, 2, 1), "SAME")

    def theirs(image):
        return pooled(image) / pooled(jnp.ones_like(image)) if reduce == "mean" else pooled(image)

    def ours(image):
        return numcol.reduce_windows(image, 3, reduce, stride=2, padding="same", layout="NHWC")

    assert_agree(ours, theirs, *normal(rng, (2, 7, 8, 3)))


@pytest.mark.parametrize(
    "weights", [[[1, 2, 3], [4, 5, 6.5]], [[1, 0, -1], [2, 0, -2]]], ids=["full", "zeros"]
)
def test_ndimage(weights, device, rng):
    weights = np.array(weights, float)

    def theirs(image):
        padded = jnp.pad(image, ((1, 0), (1, 1)), "symmetric")[None, None]
        return lax.conv(padded, weights.astype("f4")[None, None], (1, 1), "VALID")[0, 0]

    assert_agree(lambda image: ndimage.correlate(image, weights), theirs, *normal(rng, (6, 7)))


@pytest.mark.parametrize(
    ("name", "size"), [("gaussian_filter", 1.5), ("median_filter", 3), ("uniform_filter", 3)]
)
def test_ndimage_against_scipy(name, size, device, rng):
    scipy, (images,) = pytest.importorskip("scipy.ndimage"), normal(rng, (2, 9, 8))
    found = jax.jit(jax.vmap(lambda image: getattr(ndimage, name)(image, size)))(images)
    assert_close(found, getattr(scipy, name)(np.asarray(images), size, axes=(1, 2)))
