"""The reference against PyTorch and ml_dtypes, and the tolerance against what it must refuse."""

import dataclasses

import ml_dtypes
import numpy as np
import pytest

from tests.support import conv_reference
from tests.support.cases import PAD_MODES
from tests.support.conv_checks import assert_close, expect
from tests.support.conv_problems import Problem, draw, random_values

torch = pytest.importorskip("torch")


def in_pytorch(problem, image, weight, bias=None):
    """Of tensors with channels first."""
    for place, axis in enumerate(problem.geometry.axes, 2):
        origins = np.pad(np.arange(1, axis.size + 1), axis.pads, problem.pad_mode)
        zero_and_pixels = torch.cat([torch.zeros_like(image.narrow(place, 0, 1)), image], place)
        image = zero_and_pixels.index_select(place, torch.from_numpy(origins))
    if problem.flip:
        weight = weight.flip(tuple(range(2, weight.ndim)))
    convolve = getattr(torch.nn.functional, f"conv{len(problem.size)}d")
    return convolve(image, weight, bias, problem.stride, 0, problem.dilation, problem.groups)


def assert_agree(ours, tensor):
    np.testing.assert_allclose(ours, tensor.detach().resolve_conj().numpy(), rtol=0, atol=1e-10, strict=True)


@pytest.mark.parametrize("dtype", ["float64", "complex128"])
@pytest.mark.parametrize("layout", ["NCW", "NCHW", "NCDHW"])
def test_conv_and_its_gradients_are_pytorchs(rng, layout, dtype):
    for pad_mode in PAD_MODES * 2:
        problem = draw(rng, layout=layout, pad_mode=pad_mode)
        image, weight = problem.factors(rng, "conv", dtype)
        bias, grad = (
            random_values(rng, s, dtype) for s in (problem.bias_shape("conv"), problem.result_shape)
        )
        tensors = [torch.from_numpy(array).requires_grad_() for array in (image, weight, bias)]
        result = in_pytorch(problem, *tensors)
        result.backward(torch.from_numpy(grad))
        assert_agree(conv_reference.conv(image, weight, bias, **problem.options), result)
        assert_agree(
            conv_reference.conv_grad_image(grad, weight, image.shape, **problem.options), tensors[0].grad
        )
        assert_agree(
            conv_reference.conv_grad_weight(grad, image, weight.shape, **problem.options), tensors[1].grad
        )


@pytest.mark.parametrize("dtype", ["float64", "complex128"])
def test_conv_transpose_is_pytorchs(rng, dtype):
    arrays = [random_values(rng, shape, dtype) for shape in [(2, 6, 4, 5), (6, 2, 3, 2), (4,)]]
    options = {"stride": (2, 1), "padding": (1, 2), "dilation": (1, 3), "output_padding": (1, 2), "groups": 2}
    theirs = torch.nn.functional.conv_transpose2d(*map(torch.from_numpy, arrays), **options)
    assert_agree(conv_reference.conv_transpose(*arrays, layout="NCHW", **options), theirs)


def test_layouts_only_rename_the_axes(rng):
    plain = Problem("NCHW", (5, 6), (2, 3), channels=2, filters=3, batch=2, groups=4, padding=1)
    image, weight = plain.factors(rng, "conv", "float64")
    expected = in_pytorch(plain, torch.from_numpy(image), torch.from_numpy(weight))
    other = dataclasses.replace(plain, layout="HGNWC", weight_layout="WIHO")
    image = np.einsum("ngchw->hgnwc", image.reshape(2, 4, 2, 5, 6))
    result = conv_reference.conv(image, np.einsum("oihw->wiho", weight), **other.options)
    assert_agree(np.einsum("hgnwc->ngchw", result).reshape(expected.shape), expected)


@pytest.mark.parametrize(
    "name", ["float16", "bfloat16", "float8_e4m3fn", "float8_e4m3fnuz", "float8_e5m2", "float8_e5m2fnuz"]
)
def test_the_formats_round_as_ml_dtypes_does(rng, name):
    largest = float(ml_dtypes.finfo(np.dtype(name).type).max)
    values = np.ldexp(rng.integers(-4096, 4096, 20_000), rng.integers(-40, 8, 20_000)).astype(np.float32)
    with np.errstate(over="ignore"):
        expected = (values.clip(-largest, largest) if "float8" in name else values).astype(name)
    np.testing.assert_array_equal(conv_reference.in_format(values, name), expected.astype(np.float64))


def test_the_tolerance_tells_tf32_from_float32(rng):
    problem = Problem("NCHW", (6, 6), (3, 3), channels=65, filters=17)
    factors = problem.factors(rng, "conv")
    exact, slack = expect("conv", *factors, **problem.options)
    assert_close(in_pytorch(problem, *map(torch.from_numpy, factors)).numpy(), exact, slack)
    coarse, _ = expect("conv", *factors, compute_dtype="tf32", **problem.options)
    with pytest.raises(AssertionError, match="are wrong"):
        assert_close(coarse.astype(np.float32), exact, slack)
