"""`compute_dtype` rounds both factors, and nothing else."""

import ml_dtypes
import numpy as np
import pytest

import numcol
from tests.support import conv_reference
from tests.support.cases import assert_same_bits, assert_same_values
from tests.support.conv_checks import check
from tests.support.conv_problems import OPERATIONS, WIDE, Problem, random_values

FLOAT8 = ("float8_e4m3fn", "float8_e4m3fnuz", "float8_e5m2", "float8_e5m2fnuz")
FORMATS = ("tf32", "float16", "bfloat16", *FLOAT8)


def times_one(values, backend, compute_dtype):
    """The values as an image, and then as weights."""
    ones = np.ones((WIDE, 1, 1, 1), values.dtype)
    options = {"layout": "NHWC", "compute_dtype": compute_dtype, "backend": backend}
    yield numcol.conv(values.reshape(1, 1, -1, 1), ones, **options)[0, 0, :, -1]
    yield numcol.conv(ones, values.reshape(-1, 1, 1, 1), **options)[-1, 0, 0]


@pytest.mark.parametrize("name", FORMATS)
def test_the_rounding(rng, backend, simulated, name):
    count = 12 if simulated else 3000
    bits = rng.integers(1, 14, count)  # short fractions make ties
    near_ties = np.ldexp(rng.integers(-(2**bits), 2**bits), rng.integers(-26, 18, count) - bits)
    nudges = 1 + rng.integers(-1, 2, count) * 2.0**-23
    edges = [0, np.inf, -np.inf, np.nan, 248, 464, -465, 61440, 65519, 65520, 1e30]
    values = np.float32([*edges, *(near_ties * nudges)])
    for result in times_one(values, backend, name):
        assert_same_values(result, conv_reference.in_format(values, name).astype(np.float32))


@pytest.mark.parametrize("name", ["float8_e4m3fn", "float8_e5m2"])
def test_the_rounding_of_every_float16(compiled_backend, name):
    values = np.arange(2**16, dtype=np.uint16).view(np.float16)
    for result in times_one(values, compiled_backend, name):
        assert_same_values(result, conv_reference.in_format(values, name).astype(np.float16))


@pytest.mark.parametrize(("name", "expected"), [*zip(FLOAT8, [448, np.nan, 57344, np.nan], strict=True)])
def test_what_infinity_becomes(backend, name, expected):
    for result in times_one(np.float32([np.inf, -np.inf]), backend, name):
        assert_same_values(result, np.float32([expected, -expected]))


def test_float64_is_rounded_once(backend):
    for result in times_one(np.float64([1 + 2**-8 + 2**-40]), backend, "bfloat16"):
        assert result.tolist() == [1 + 2**-7]


@pytest.mark.parametrize("name", FORMATS)
def test_sums_of_rounded_float32(rng, compiled_backend, name):
    problem = Problem("NHWC", (9, 10), (3, 3), 65, 17, batch=2, padding=1)
    check(rng, "conv", problem, compiled_backend, compute_dtype=name)


@pytest.mark.parametrize("operation", OPERATIONS)
def test_float16_multiplied_in_float8(rng, backend, simulated, operation):
    size, channels, filters = ((2, 2, 1), WIDE, 2) if simulated else ((7, 8, 3), 64, 65)
    problem = Problem("NDHWC", size, (2, 3, 1), channels, filters, padding="same")
    check(rng, operation, problem, backend, "float16", compute_dtype="float8_e4m3fn")


def test_depthwise_layers_round_too(rng, compiled_backend):
    problem = Problem("NHWC", (9, 10), (3, 3), groups=24, padding=1)
    check(rng, "conv", problem, compiled_backend, compute_dtype="bfloat16")


def test_the_bias_is_not_rounded(backend):
    image, weight, bias = np.float32([[[17]]]), np.float32([[[1]]]), np.float32([1001])
    assert numcol.conv(image, weight, bias, compute_dtype="float8_e4m3fn", backend=backend) == 1017


@pytest.mark.parametrize(
    ("name", "given"),
    [("float16", np.float16), ("float16", np.dtype("float16")), ("float8_e5m2", ml_dtypes.float8_e5m2)],
)
def test_a_dtype_stands_for_its_name(rng, name, given):
    values = random_values(rng, 50)
    assert_same_bits(
        next(times_one(values, "cpu", given)), conv_reference.in_format(values, name).astype("f4")
    )
