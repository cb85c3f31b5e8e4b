"""`conv_separable` against its definition, on every backend."""

import ml_dtypes
import numpy as np
import pytest
from scipy import ndimage

import numcol
from tests.support import conv_checks, separable
from tests.support.cases import assert_same_values
from tests.support.conv_problems import random_values

BLUR = np.float32([1, 2, 1])


def test_random_calls(rng, backend, simulated):
    for _ in range(3 if simulated else 60 if backend == "cpu" else 12):
        limits = {"most": 12, "longest": 2, "rank": 2} if simulated else {"most": 3000}
        separable.check(rng, *separable.draw(rng, **limits), backend=backend)


@pytest.mark.parametrize(
    ("dtype", "weight_dtype", "result", "natural"),
    [
        ("uint8", "float32", "uint8", "float32"),
        ("uint16", "float32", None, "float32"),
        ("float16", "float16", None, "float16"),
        (ml_dtypes.bfloat16, "float32", None, "float32"),
        ("float32", "float64", None, "float64"),
        ("uint8", "int8", "int64", "int32"),
        ("complex64", "float32", None, "complex64"),
    ],
)
def test_dtypes_are_those_of_conv(rng, compiled_backend, dtype, weight_dtype, result, natural):
    for _ in range(4):
        image, weights, options = separable.draw(rng, 2000, rank=2, dtype=dtype, weight_dtype=weight_dtype)
        separable.check(rng, image, weights, options, backend=compiled_backend, dtype=result)
    taps = np.ones(1, weight_dtype)
    assert numcol.conv_separable(np.ones((2, 2), dtype), (taps, taps)).dtype == natural


def test_integers_round_once_and_saturate(backend):
    image, half = np.uint8([[1, 255], [0, 255]]), np.float32([0.5, 0.5])
    # Rounded after each axis, the first would be 0.
    result = numcol.conv_separable(image, (half, [np.float32(1.5)]), dtype=np.uint8, backend=backend)
    assert result.tolist() == [[1, 255]]


def test_products_of_bytes_do_not_wrap(compiled_backend):
    taps = np.full(40, 127, np.int8)
    image = np.full((40, 40), 255, np.uint8)
    assert numcol.conv_separable(image, (taps, taps), backend=compiled_backend) == 2**31 - 1


@pytest.mark.parametrize("value", [np.nan, np.inf])
def test_a_bad_pixel_reaches_only_its_windows(rng, compiled_backend, value):
    for _ in range(8):
        image, weights, options = separable.draw(rng, 4000, longest=21, rank=2)
        image.flat[rng.integers(image.size)] = value
        separable.check(rng, image, weights, options, backend=compiled_backend)


def test_huge_pixels_under_a_symmetric_filter_do_not_overflow(compiled_backend):
    image, taps = np.full((70, 300), 3e38, np.float32), np.full(32, 1 / 32, np.float32)
    result = numcol.conv_separable(image, (taps, taps), backend=compiled_backend)
    np.testing.assert_allclose(result, 3e38, rtol=1e-6)


def test_a_long_sum_keeps_its_digits(compiled_backend):
    taps = np.full(100_001, 1 / 100_001, np.float32)
    result = numcol.conv_separable(np.full(101_000, 0.3, np.float32), [taps], backend=compiled_backend)
    np.testing.assert_allclose(result, 0.3, rtol=1e-5)


@pytest.mark.parametrize(
    ("shape", "layout", "sigma"),
    [((700, 1100, 3), "HWC", 2), ((900, 2100), "HW", 20), ((70, 90, 130), "DHW", 3)],
)
def test_gaussians_at_real_sizes_are_scipys(rng, compiled_backend, shape, layout, sigma):
    image, axes = rng.integers(0, 256, shape, np.uint8), range(len(layout.strip("C")))
    taps = np.exp(-0.5 * (np.arange(-4 * sigma, 4 * sigma + 1) / sigma) ** 2)
    weights, modes = [np.float32(taps / taps.sum())] * len(axes), ["symmetric", "wrap", "edge"][: len(axes)]
    exact = ndimage.gaussian_filter(
        image, sigma, 0, float, ["reflect", "wrap", "nearest"][: len(axes)], axes=axes
    )
    for pixels in image, np.float32(image):
        options = {"padding": "same", "pad_mode": modes, "dtype": pixels.dtype, "backend": compiled_backend}
        conv_checks.assert_close(
            numcol.conv_separable(pixels, weights, layout=layout, **options), exact, 5e-4
        )


def unsharp(blurred, pixel, amount):
    return pixel + amount * (pixel - blurred)


def test_epilogues(rng, compiled_backend):
    for _ in range(5):
        image, weights, options = separable.draw(rng, 3000)
        exact, slack = separable.expect(image, weights, **options)
        options["backend"] = compiled_backend
        result = numcol.conv_separable(image, weights, epilogue="relu", **options)
        conv_checks.assert_close(result, np.maximum(exact, 0), slack)
        other = random_values(rng, exact.shape[rng.integers(2) :], "float16")
        result = numcol.conv_separable(image, weights, epilogue=unsharp, operands=(other, 0.5), **options)
        conv_checks.assert_close(result, unsharp(exact, other.astype(float), 0.5), slack + 1e-6)


@pytest.mark.parametrize(
    "weights",
    [[[1, 2, 1], (1, 2, 1)], np.array([BLUR, BLUR]), (BLUR.astype(">f4"), np.float32([1, 9, 2, 9, 1])[::2])],
    ids=["lists", "rows", "odd_arrays"],
)
def test_weights_as_users_have_them(weights):
    image = np.arange(20.0).reshape(4, 5) ** 2
    assert_same_values(numcol.conv_separable(image, weights), numcol.conv(image, np.outer(BLUR, BLUR)))


def test_without_any_filter_it_copies():
    image = np.float32([[1, 2], [3, 4]])
    assert_same_values(numcol.conv_separable(image, (None, None)), image)


def test_an_empty_image():
    assert numcol.conv_separable(np.ones((0, 2, 4, 5)), (BLUR, BLUR)).shape == (0, 2, 2, 3)
    padded = numcol.conv_separable(np.ones((0, 3)), (BLUR, BLUR), padding=(2, 0), pad_value=1)
    assert padded.tolist() == [[16], [16]]


def test_steps_far_longer_than_the_image_take_no_memory():
    options = {"padding": 10**9, "stride": 10**9, "pad_mode": ("constant", "wrap"), "pad_value": 2}
    result = numcol.conv_separable(np.ones((4, 5), np.float32), (BLUR, BLUR), **options)
    assert result.tolist() == [[32] * 3, [16] * 3, [32] * 3]


@pytest.mark.parametrize(
    ("weights", "error", "words"),
    [
        (BLUR, ValueError, r"weights\[0\] must be None or a 1-D array"),
        (np.ones(9), ValueError, "got 9 entries"),
        ((), ValueError, "got 0 entries"),
        (3, TypeError, "weights must be a sequence"),
        ((BLUR, np.ones((3, 3))), ValueError, r"weights\[1\].*\(3, 3\)"),
        ((BLUR, []), ValueError, r"weights\[1\].*\(0,\)"),
        ((BLUR, ["a"]), TypeError, r"weights\[1\].*dtype"),
        ((BLUR,), ValueError, "each of the 2 spatial axes"),
        ((BLUR, np.ma.ones(3)), TypeError, "mask"),
    ],
)
def test_bad_weights(weights, error, words):
    with pytest.raises(error, match=words):
        numcol.conv_separable(np.ones((5, 5, 3)), weights, layout="HWC")


def test_dask_blocks_give_the_whole_result(rng):
    da = pytest.importorskip("dask.array")
    for _ in range(8):
        image, weights, options = separable.draw(rng, 1500, rank=2)
        chunks = [size // 2 + 1 for size in image.shape]
        lazy = numcol.conv_separable(da.from_array(image, chunks), weights, **options)
        conv_checks.assert_close(lazy.compute(), *separable.expect(image, weights, **options), options)
