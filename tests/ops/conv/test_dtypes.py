"""In which dtype a convolution sums and answers."""

import numpy as np
import pytest

import numcol
from tests.support.cases import assert_same_values
from tests.support.conv_checks import check
from tests.support.conv_problems import OPERATIONS, WIDE, Problem


@pytest.fixture
def problems(backend, simulated):
    """Each combination of dtypes is a compile, so these share their rank and layout."""
    if simulated:
        return [Problem("NHWC", (2, 3), (2, 2), WIDE, 2, padding=(0, (1, 0)))]
    counts = [(17, 65), (65, 3), (1, 17), (3, 1)] if backend == "cpu" else [(17, 65)]
    return [Problem("NHWC", (7, 9), (3, 2), *pair, batch=2, stride=(1, 2), padding=1) for pair in counts]


@pytest.mark.parametrize("operation", OPERATIONS)
@pytest.mark.parametrize("dtype", ["bfloat16", "float64", "complex64", "int8"])
def test_every_operation(rng, backend, problems, operation, dtype):
    for problem in problems:
        check(rng, operation, problem, backend, dtype, result="int32" if dtype == "int8" else None)


@pytest.mark.parametrize(
    ("image", "weight", "result"),
    [
        ("float16", "float16", "float32"),
        ("float8_e4m3fn", "float8_e5m2", "bfloat16"),
        ("float16", "float32", "float32"),
        ("float32", "float64", "float64"),
        ("float64", "complex128", "complex128"),
        ("uint8", "float32", "uint8"),
        ("uint8", "int8", "int32"),
        ("bool", "uint16", "int32"),
        ("int16", "int32", "int64"),
        ("uint32", "uint64", "uint64"),
    ],
)
def test_mixed_dtypes_with_a_bias(rng, backend, problems, image, weight, result):
    for problem in problems:
        check(rng, "conv", problem, backend, image, second_dtype=weight, result=result, biased=True)


@pytest.mark.parametrize(
    ("image", "weight", "bias", "expected"),
    [
        *[(name, name, None, name) for name in ("float16", "bfloat16", "float32", "float64", "complex64")],
        *[(name, name, None, name) for name in ("int32", "uint32", "int64", "uint64")],
        *[(name, name, None, "int32") for name in ("bool", "int8", "uint8", "int16", "uint16")],
        ("uint8", "int8", "int8", "int32"),
        ("int8", "int8", "int64", "int64"),
        ("uint8", "float16", None, "float16"),
        ("uint8", "float32", None, "float32"),
        ("int32", "float32", None, "float64"),
        ("float16", "bfloat16", None, "float32"),
        ("float16", "float16", "float32", "float32"),
        ("float32", "float32", "complex64", "complex64"),
        ("float64", "complex64", None, "complex128"),
    ],
)
def test_the_default_dtype(image, weight, bias, expected):
    arrays = np.ones((0, 1, 3), image), np.ones((1, 1, 2), weight), bias and np.ones(1, bias)
    assert numcol.conv(*arrays).dtype == expected
    assert numcol.conv_transpose(*arrays).dtype == expected
    if bias is None:
        assert numcol.conv_grad_image(*arrays[:2], (0, 1, 4)).dtype == expected


def test_operands_do_not_promote_and_dtype_overrides():
    image, weight = np.ones((0, 1, 3), np.float16), np.ones((1, 1, 2), np.float16)
    assert numcol.conv(image, weight, epilogue=lambda v, d: v + d, operands=[np.ones(2)]).dtype == np.float16
    assert numcol.conv(image, weight, dtype="int8").dtype == np.int8


def summed(values, weights, backend, **options):
    """One output, the sum over the channels."""
    image, weight = values.reshape(1, 1, 1, -1), weights.reshape(1, 1, 1, -1)
    return numcol.conv(image, weight, layout="NHWC", backend=backend, **options).reshape(())


@pytest.mark.parametrize(("dtype", "large"), [("float16", 2048), ("bfloat16", 256)])
def test_narrow_floats_sum_in_float32_and_round_once(backend, dtype, large):
    values = np.array([large, *[1] * 8], dtype)
    assert_same_values(summed(values, np.ones(9, dtype), backend), np.array(large + 8, dtype))


def test_a_float16_sum_may_pass_beyond_float16(backend):
    values = np.float16([60000, 60000, 60000, 3])
    assert summed(values, np.float16([2, 2, -4, 1]), backend) == 3
    assert summed(values, np.float16([1, 1, 0, 0]), backend) == np.inf


def test_float32_is_not_multiplied_as_tf32(compiled_backend):
    values = np.full(64, 1 + 2**-17, np.float32)
    assert summed(values, np.ones(64, np.float32), compiled_backend) == 64 + 2**-11
    assert summed(np.ones(64, np.float32), values, compiled_backend) == 64 + 2**-11


def test_int8_sums_are_exact_beyond_float32(compiled_backend):
    values = np.int8([-128] * 2047 + [1])
    assert_same_values(summed(values, values, compiled_backend), np.array(2047 * 128**2 + 1, np.int32))


def test_wide_integers_sum_in_64_bits_and_saturate(backend):
    values = np.int32([2**31 - 1, 2**31 - 1, 1])
    assert summed(values, values, backend, dtype="int64") == 2 * (2**31 - 1) ** 2 + 1
    assert summed(values, np.int32([2**20, -(2**20), 7]), backend) == 7
    assert summed(values, values, backend) == 2**31 - 1
    assert summed(values, -values, backend) == -(2**31)


def test_a_cast_to_integers_rounds_to_nearest_and_saturates(backend):
    image = np.float32([0.5, 1.5, 2.6, -0.7, 127.5, -300, np.inf, np.nan])
    result = numcol.conv(image, np.float32([1]), dtype="int8", backend=backend)
    assert_same_values(result, np.int8([0, 2, 3, -1, 127, -128, 127, 0]))


def test_only_gradients_conjugate(backend):
    a, b = np.full((1, 1, 1, 1), 1 + 2j, np.complex64), np.full((1, 1, 1, 1), 3j, np.complex64)
    options = {"layout": "NHWC", "backend": backend}
    assert numcol.conv(a, b, **options) == numcol.conv_transpose(a, b, **options) == -6 + 3j
    assert numcol.conv_grad_image(a, b, a.shape, **options) == 6 - 3j
    assert numcol.conv_grad_weight(a, b, a.shape, **options) == 6 - 3j
