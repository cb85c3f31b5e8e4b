"""Inputs that a GPU's kernels once got wrong."""

import numpy as np
import pytest

import numcol
from tests.support.conv_problems import Problem
from tests.support.real_sizes.calls import Convolutions, Usage

STEMS = [(3, 14), (1, 12), (3, 2), (3, 4), (3, 6), (3, 10), (3, 12), (4, 6), (4, 10), (4, 14), (3, 16)]


@pytest.mark.parametrize(("channels", "kernel"), STEMS)
@pytest.mark.parametrize("place", ["simulated 9.0", "cuda"], indirect=True)
def test_a_stride_that_equals_the_kernel(place, channels, kernel, rng):
    size, filters = (224, 64) if place.backend == "cuda" else (2 * kernel, 9)
    problem = Problem("NCHW", (size, size), (kernel, kernel), channels, filters, 2, stride=kernel)
    for dtype in ["float16", "bfloat16"][: 1 + (place.backend == "cuda")]:
        Convolutions(rng, problem, Usage(dtype, operations=["conv"]), place).run()


@pytest.mark.parametrize("place", ["simulated 9.0", "cuda"], indirect=True)
def test_a_signal_whose_stride_equals_its_kernel(place, rng):
    problem = Problem("NWC", (210,), (2,), 6, 136, 16 if place.backend == "cuda" else 1, stride=2)
    Convolutions(rng, problem, Usage("float16", operations=["conv"]), place).run()


@pytest.mark.parametrize("dtype", ["float32", "float16"])
@pytest.mark.parametrize("place", ["simulated 8.0", "cuda"], indirect=True)
def test_a_large_box(place, dtype):
    box = np.full((62, 62), 242 / 3844, dtype)
    total = numcol.conv(box, box, dtype="float32", backend=place.backend)
    np.testing.assert_allclose(total, 3844 * float(box[0, 0]) ** 2, rtol=1e-5)


@pytest.mark.parametrize(
    ("operation", "problem"),
    [
        ("conv", Problem("W", (2**25,), (2**25,))),
        ("conv", Problem("HW", (1023, 1023), (1023, 1023))),
        ("conv", Problem("HW", (1200, 1200), (501, 501))),
        ("conv", Problem("NHWC", (200, 200), (31, 31), 64, 64)),
        ("conv", Problem("NCHW", (90, 90), (63, 63), 16, 9, pad_mode="wrap", padding=31)),
        ("conv", Problem("NWC", (1,), (1,), 2**20, 16)),
        ("conv_grad_weight", Problem("NHWC", (512, 512), (3, 3), 32, 32, 8)),
        ("conv_grad_weight", Problem("NHWC", (128, 128), (1, 1), 2048, 2048, 2)),
        ("conv_grad_weight", Problem("NCHW", (4096, 4096), (1, 1), 1, 1, 2)),
    ],
    ids=str,
)
@pytest.mark.parametrize("dtype", ["float32", "float16"])
def test_long_sums_of_equal_terms(gpu, operation, problem, dtype):
    first, second = (
        np.full(shape, value, dtype)
        for shape, value in zip(problem.factor_shapes(operation), (0.3, 0.7), strict=True)
    )
    sums = getattr(numcol, operation)(
        first, second, dtype="float32", backend="cuda", **problem.keywords(operation)
    )
    terms = np.prod(problem.result_shape) * problem.channels * np.prod(problem.kernel) / sums.size
    # Half-precision tensor cores round towards zero, so their errors all have one sign.
    rtol = 1e-5 if dtype == "float32" else 1e-4
    np.testing.assert_allclose(sums, terms * float(first.flat[0]) * float(second.flat[0]), rtol=rtol)
