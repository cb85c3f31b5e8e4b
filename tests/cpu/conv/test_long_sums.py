"""The error of a sum hardly grows with its depth. Equal terms are the worst case: their roundings add up."""

import numpy as np
import pytest

import numcol
from numcol.cpu import backend
from numcol.cpu.conv.common import packing
from numcol.runtime import dispatch
from tests.support.conv_checks import check
from tests.support.conv_problems import Problem


def filled(shape, value, dtype="float32"):
    return np.full(shape, value, dtype)


def test_more_ones_than_float32_can_count():
    ones = np.ones(2**25, np.float32)
    assert numcol.conv(ones, ones).tolist() == [2**25]
    assert numcol.conv_grad_weight(ones, ones, (1,)).tolist() == [2**25]
    assert numcol.conv_transpose(ones, ones, padding=2**25 - 1).tolist() == [2**25]


@pytest.mark.parametrize("extra", [0, 20])
def test_boxes(extra):
    box = numcol.conv(filled((1023 + extra,) * 2, 0.3), filled((1023, 1023), 1 / 1023**2))
    np.testing.assert_allclose(box, 0.3, rtol=2e-6)
    square = numcol.conv(filled((62 + extra,) * 2, 242 / 3844), filled((62, 62), 242 / 3844))
    np.testing.assert_allclose(square, 242**2 / 3844, rtol=0, atol=1e-5)


DEEP = {
    "taps": Problem("NHWC", (70, 72), (64, 64), 2, 32),
    "taps in planes": Problem("NCHW", (70, 72), (64, 64), 2, 1),
    "taps of groups": Problem("NHWC", (70, 72), (64, 64), groups=16),
    "channels": Problem("NWC", (12,), (1,), 100_000, 32),
    "channels in planes": Problem("NCW", (200,), (1,), 30_000, 1),
    "windows": Problem("NWC", (3_000_000,), (2,), 1, 2),
    "windows of groups": Problem("NWC", (600_000,), (2,), groups=16),
}


@pytest.mark.parametrize("name", DEEP)
def test_every_kernel(name, monkeypatch):
    monkeypatch.setattr(packing, "by_algorithm", None)
    problem, operation = DEEP[name], "conv_grad_weight" if "windows" in name else "conv"
    shapes, keywords = problem.factor_shapes(operation), problem.keywords(operation)
    depth = np.prod(problem.geometry.windows if "windows" in name else (*problem.kernel, problem.channels))
    for value in np.float32([0.3, 0.7, 1.1]):
        result = getattr(numcol, operation)(filled(shapes[0], value), filled(shapes[1], 1), **keywords)
        np.testing.assert_allclose(result, float(value) * depth, rtol=7e-6)


@pytest.mark.parametrize("channels", [200, 2000])
def test_deep_layers(rng, channels):
    for layout, filters in ("NHWC", 16), ("NCHW", 32):
        check(rng, "conv", Problem(layout, (5, 6), (3, 3), channels, filters, padding=1), "cpu", biased=True)


@pytest.mark.parametrize("paths", [[*backend.PATHS["conv"][1:], None], []], ids=["direct", "general"])
@pytest.mark.parametrize("dtype", ["float32", "complex64"])
def test_long_sums_of_anything(rng, monkeypatch, paths, dtype):
    monkeypatch.setitem(backend.PATHS, "conv", paths)
    dispatch.forget_plans()
    signal, weight = Problem("W", (3000,), (1001,)).factors(rng, "conv", dtype)
    if dtype == "float32":
        signal[[5, 2900, 2950]] = np.inf, -np.inf, np.nan
    exact = np.convolve(signal.astype(np.result_type(dtype, float)), weight, "valid")
    np.testing.assert_allclose(numcol.conv(signal, weight, flip=True), exact, rtol=0, atol=1e-4)
    dispatch.forget_plans()
