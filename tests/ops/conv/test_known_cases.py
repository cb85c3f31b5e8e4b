"""Results worked out by arithmetic alone, most of which another library once got wrong."""

import numpy as np
import pytest

import numcol
from numcol import conv, conv_grad_image, conv_grad_weight, conv_transpose
from tests.support.cases import assert_same_values

SIGNAL, PAIR = np.float32([1, 2, 3, 4]), np.float32([1, 1])


@pytest.mark.parametrize(("padding", "expected"), [((0, 1), [3, 5, 7, 4]), ((1, 0), [1, 3, 5, 7])])
def test_uneven_padding(backend, padding, expected):
    assert conv(SIGNAL, PAIR, padding=padding, backend=backend).tolist() == expected


@pytest.mark.parametrize(("flip", "expected"), [(False, [[37, 47], [67, 77]]), (True, [[23, 33], [53, 63]])])
def test_it_cross_correlates_unless_flipped(backend, flip, expected):
    image, weight = np.arange(1, 10, dtype=np.float32).reshape(3, 3), np.float32([[1, 2], [3, 4]])
    assert conv(image, weight, flip=flip, backend=backend).tolist() == expected


def test_float8_saturates_underflows_and_keeps_nan(backend):
    image = np.float32([300, -1e4, 2.117582368e-22, np.nan])
    result = conv(image, np.float32([1]), compute_dtype="float8_e4m3fnuz", backend=backend)
    assert_same_values(result, np.float32([240, -240, 0, np.nan]))


@pytest.mark.parametrize("channels", [1, 6])
@pytest.mark.parametrize("layout", ["NCHW", "NHWC"])
@pytest.mark.parametrize("dtype", ["float32", "float16"])
def test_padding_is_real_zeros(backend, channels, layout, dtype):
    image, weight = np.ones((2, 1, channels, 3, 3), dtype)
    weight[..., 0, 0] = -np.inf
    if layout == "NHWC":
        image, weight = (np.moveaxis(array, 1, -1).copy() for array in (image, weight))
    result = conv(image, weight, padding=1, layout=layout, backend=backend)
    expected = np.array([[np.nan] * 3, *[[np.nan, -np.inf, -np.inf]] * 2], dtype)
    assert_same_values(result.reshape(3, 3), expected)


@pytest.mark.parametrize(
    ("size", "taps", "padding", "expected"),
    [
        (5, 2, "same", [3, 7, 5]),
        (5, 2, "same_lower", [1, 5, 9]),
        (5, 4, "same", [6, 14, 9]),
        (6, 4, "same", [6, 14, 15]),
    ],
)
def test_same_padding_with_a_stride_and_an_even_kernel(backend, size, taps, padding, expected):
    image, weight = np.arange(1, size + 1, dtype=np.float32), np.ones(taps, np.float32)
    assert conv(image, weight, stride=2, padding=padding, backend=backend).tolist() == expected


def test_the_transpose_and_the_gradients(backend):
    weight, options = np.float32([1, 10]), {"stride": 3, "backend": backend}
    assert conv_transpose(SIGNAL[:2], weight, output_padding=1, **options).tolist() == [1, 10, 0, 2, 20, 0]
    assert conv_grad_image(SIGNAL[:2], weight, (7,), **options).tolist() == [1, 10, 0, 2, 20, 0, 0]
    assert conv_grad_weight(weight, np.float32([1, 2, 3, 4, 5]), (2,), **options).tolist() == [41, 52]


def test_a_stride_and_a_dilation_with_a_common_factor(backend):
    assert conv_transpose(PAIR[:1], PAIR, stride=2, dilation=2, backend=backend).tolist() == [1, 0, 1]


def test_steps_far_larger_than_the_image(backend):
    assert conv(SIGNAL, PAIR, stride=2**40, backend=backend).tolist() == [3]
    assert conv(SIGNAL, PAIR, dilation=2**40, padding=(2**40, 0), backend=backend).tolist() == [1, 2, 3, 4]
    assert conv_grad_image(PAIR[:1], PAIR, (4,), stride=2**40, backend=backend).tolist() == [1, 1, 0, 0]


def test_an_image_that_is_all_padding(backend):
    result = numcol.conv(np.float32([]), np.float32([1, 2]), np.float32([5]), padding=2, backend=backend)
    assert result.tolist() == [5, 5, 5]
