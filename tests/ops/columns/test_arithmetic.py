"""col2im's arithmetic: result dtypes, sums of narrow numbers, extremes, complex numbers and weights."""

import math

import ml_dtypes
import numpy as np
import pytest

from numcol import col2im, im2col
from tests.support import cases, reference
from tests.support.cases import assert_same_bits, assert_same_values


def cast(values, dtype, backend, **options):
    """With one tap to a window, col2im only converts."""
    return col2im(values[None], values.shape, 1, dtype=dtype, backend=backend, **options)


def reduced(values, backend, **options):
    """Puts all the values on one pixel."""
    options = {"padding": (0, len(values) - 1), "pad_mode": "edge", "backend": backend, **options}
    return col2im(values[None], (1,), 1, **options)


@pytest.mark.parametrize("dtype", cases.DTYPES)
def test_default_dtypes_are_numpys(dtype):
    cols = np.zeros((0, 2, 3), dtype)  # an empty batch compiles nothing
    whole = cols.dtype.kind in "biu"
    for reduce in ["sum", "mean"] + ["max", "min"] * (cols.dtype.kind != "c"):
        expected = getattr(np.ones(1, dtype), reduce)().dtype if whole else dtype
        assert col2im(cols, (0, 1, 4), (2,), reduce=reduce).dtype == expected
    assert col2im(cols, (0, 1, 4), (2,), weights=[1, 2]).dtype == ("float64" if whole else dtype)


def test_narrow_integers_do_not_wrap(backend):
    values = np.full(300, 255, np.uint8)
    assert_same_values(reduced(values, backend), np.uint64([76500]))
    assert_same_values(reduced(values, backend, dtype=np.uint8), np.uint8([255]))
    assert_same_values(reduced(values, backend, reduce="mean"), np.float64([255]))
    assert_same_values(reduced(values.astype(bool), backend), np.int64([300]))


def test_only_the_final_sum_saturates(backend):
    assert reduced(np.int64([100, 100, 100, -100, -100]), backend, dtype=np.int8).tolist() == [100]


def test_an_integer_mean_rounds_to_nearest_even(backend):
    cols = np.uint8([[0, 0, 1, 2, 254], [1, 2, 3, 255, 255]])
    image = col2im(cols, (6,), 2, reduce="mean", dtype=np.uint8, backend=backend)
    assert image.tolist() == [0, 0, 2, 2, 254, 255]


def test_accumulating_integers_is_exact_and_saturates(backend):
    out = np.int64([2**63 - 2, -(2**63) + 1, 2**53, -5])
    cast(np.int64([5, -5, 1, 2**63 - 1]), None, backend, out=out, accumulate=True)
    assert out.tolist() == [2**63 - 1, -(2**63), 2**53 + 1, 2**63 - 6]


def test_small_floats_accumulate_in_float32(backend):
    ones = np.ones(320, ml_dtypes.bfloat16)  # summed in bfloat16, they would stop at 256
    assert_same_values(reduced(ones, backend), np.array([320], ml_dtypes.bfloat16))


def test_a_float64_result_sums_in_float64(backend):
    assert reduced(np.float32([2**24, 1, 1, 1]), backend, dtype=np.float64).tolist() == [2**24 + 3]


@pytest.mark.parametrize(
    ("dtype", "reduce", "worst"), [("float32", "max", -np.inf), ("float64", "min", np.inf)]
)
def test_extremes_of_nan_and_infinity(backend, dtype, reduce, worst):
    options = {"reduce": reduce, "fill_value": 7}
    for place in range(3):
        values = np.roll(np.array([np.nan, 1, -1], dtype), place)
        assert np.isnan(reduced(values, backend, **options)).all()
    assert reduced(np.full(2, worst, dtype), backend, **options).tolist() == [worst]


def test_extremes_of_integers_are_exact(backend):
    top = 2**64 - 1
    assert reduced(np.uint64([1, top - 1, top - 2]), backend, reduce="max").tolist() == [top - 1]
    assert reduced(np.uint64([0, 0]), backend, reduce="max", fill_value=7).tolist() == [0]


def test_a_nan_reaches_only_its_own_pixel(rng, backend, simulated):
    options = {"kernel_size": (3, 3), "padding": 1, "layout": "HW"}
    shape = (4, 5) if simulated else (19, 70)
    image = cases.whole_numbers(rng, shape)
    image[1, -1], image[2, 0] = np.nan, np.inf
    cols = reference.im2col(image, pad_value=np.nan, **options)
    expected = reference.rounded(reference.col2im(cols, shape, **options), np.float32)
    assert_same_values(col2im(cols, shape, backend=backend, **options), expected)


def test_complex_pad_and_fill_values(backend):
    cols = im2col(np.complex64([1 + 2j, 3 - 4j]), 1, padding=(1, 0), stride=2, pad_value=5j, backend=backend)
    assert cols.tolist() == [[5j, 3 - 4j]]
    image = col2im(cols, (2,), 1, padding=(1, 0), stride=2, reduce="mean", fill_value=6 + 7j, backend=backend)
    assert_same_values(image, np.complex64([6 + 7j, 3 - 4j]))


def test_real_cols_go_to_a_complex_result(backend):
    values = np.float32([1, np.inf, -3])
    assert_same_values(cast(values, np.complex64, backend), values.astype(np.complex64))
    out = np.full(3, 1 + 2j, np.complex64)
    cast(values, None, backend, out=out, accumulate=True)
    assert out.tolist() == [2 + 2j, complex(np.inf, 2), -2 + 2j]


def test_complex128_sums(backend):
    assert reduced(np.array([2**40 + 1j, 1 - 2**40 * 1j]), backend).tolist() == [2**40 + 1 + (1 - 2**40) * 1j]


@pytest.mark.parametrize(
    ("dtype", "pad_value"),
    [("int64", 2**63 - 1), ("uint64", 2**64 - 1), ("int8", -128), ("uint8", 3.0), ("bool", True),
     ("float32", -0.0), ("float32", math.nan), ("float16", -math.inf), ("bfloat16", 0.1),
     ("complex128", 1 - 2j)],
)  # fmt: skip
def test_pad_values(backend, dtype, pad_value):
    cols = im2col(np.zeros(1, dtype), 3, padding=1, pad_value=pad_value, backend=backend)
    assert_same_bits(cols, np.array([[pad_value], [0], [pad_value]], dtype))


@pytest.mark.parametrize("flip", [False, True])
def test_weights_follow_the_taps_as_they_lie_in_cols(backend, flip):
    image = col2im(np.float32([[1], [2], [3]]), (3,), 3, weights=[1, 10, 100], flip=flip, backend=backend)
    assert image.tolist() == ([300, 20, 1] if flip else [1, 20, 300])


def test_weights_that_sum_to_zero_give_fill_value(backend):
    cols = np.float32([[1, 2], [3, 4]])
    image = col2im(cols, (3,), 2, reduce="mean", weights=[1, -1], fill_value=9, backend=backend)
    assert image.tolist() == [1, 9, 4]


def test_weights_changed_in_place_are_read_again(backend):
    weights, cols = np.float32([1, 2]), np.ones((2, 1), np.float32)
    for _ in range(2):
        assert col2im(cols, (2,), 2, weights=weights, backend=backend).tolist() == weights.tolist()
        weights += 5


def test_fill_value_plays_no_part_in_a_sum(backend):
    image = col2im(np.float32([[1, 2]]), (3,), 1, stride=2, fill_value=np.nan, backend=backend)
    assert image.tolist() == [1, 0, 2]


@pytest.mark.parametrize("name", ["hann", "gaussian"])
@pytest.mark.parametrize("shape", [(1,), (2,), (5, 8), (128, 128, 128)], ids=str)
def test_tapers_are_positive_symmetric_and_highest_in_the_middle(name, shape):
    taper = col2im(np.ones((math.prod(shape), 1), np.float32), shape, shape, weights=name)
    assert taper.min() > 0
    assert taper[tuple(size // 2 for size in shape)] == pytest.approx(taper.max())
    assert taper.min() < taper.max() / 2 or max(shape) <= 2
    np.testing.assert_allclose(taper, np.flip(taper), rtol=1e-5)


@pytest.mark.parametrize("name", ["hann", "gaussian"])
def test_a_tapered_mean_gives_the_image_back(rng, backend, name):
    image = rng.random((7, 9), np.float32)
    options = {"stride": 2, "padding": "cover", "backend": backend}
    back = col2im(im2col(image, 4, **options), image.shape, 4, reduce="mean", weights=name, **options)
    assert_same_values(back, image, roundings=8)


def test_gaussian_weights_do_not_underflow_with_float16(compiled_backend):
    shape = (128, 128, 128)
    cols = np.full((128**3, 1), 3, np.float16)
    image = col2im(cols, shape, shape, reduce="mean", weights="gaussian", backend=compiled_backend)
    assert (image == 3).all()
