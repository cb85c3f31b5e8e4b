"""Arrays past 2**31 elements, where a 32-bit index wraps. Each test needs under 16 GB."""

import math

import numpy as np
import pytest

import numcol
from tests.support import conv_reference
from tests.support.cases import assert_same_values, pattern, whole_numbers

pytestmark = pytest.mark.huge

BATCH, SHAPE = 8300, (128, 128, 16)
SAMPLES = [*range(0, BATCH, 997), 8191, 8192, BATCH - 1]  # image 8192 starts at element 2**31
OPTIONS = {"layout": "NHWC", "padding": "same"}


@pytest.fixture
def images(rng):
    """Whole numbers from 8 to 15, made as bits, since a conversion would outlast the test."""
    rows, columns = (rng.integers(0, 8, count, np.uint16) << 7 for count in (BATCH, math.prod(SHAPE)))
    return (
        np.bitwise_xor.outer(rows | np.float16(8).view(np.uint16), columns)
        .view(np.float16)
        .reshape(BATCH, *SHAPE)
    )


@pytest.mark.parametrize("operation", ["conv", "conv_transpose"])
def test_a_huge_batch(rng, compiled_backend, images, operation):
    weight = whole_numbers(rng, (16, 2, 1, 16), "float16")
    result = getattr(numcol, operation)(images, weight, backend=compiled_backend, **OPTIONS)
    assert result.size > 2**31
    expected = getattr(conv_reference, operation)(images[SAMPLES], weight, **OPTIONS)
    assert_same_values(result[SAMPLES], expected.astype(np.float16))


def test_the_weight_gradient_of_a_huge_batch(rng, compiled_backend, images):
    grad, shape = np.zeros((BATCH, *SHAPE[:2], 1), np.float16), (1, 2, 1, 16)
    grad[SAMPLES] = whole_numbers(rng, grad[SAMPLES].shape, "float16")
    result = numcol.conv_grad_weight(
        grad, images, shape, dtype="float32", backend=compiled_backend, **OPTIONS
    )
    expected = conv_reference.conv_grad_weight(grad[SAMPLES], images[SAMPLES], shape, **OPTIONS)
    assert_same_values(result, expected.astype(np.float32))


def test_one_huge_image(rng, compiled_backend):
    image, weight = pattern(rng, 46400, 46400), np.int8([[1, -2], [3, 4]])
    result = numcol.conv(image, weight, stride=2, backend=compiled_backend)
    for row in *range(0, len(result), 997), len(result) - 1:
        expected = conv_reference.conv(image[2 * row : 2 * row + 2], weight, stride=2, layout="HW")
        assert np.array_equal(result[row], expected[0])
