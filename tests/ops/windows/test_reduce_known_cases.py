"""Results of reduce_windows that can be worked out by hand, on every backend."""

import numpy as np
import pytest
from numpy import inf, nan

from numcol import reduce_windows
from tests.support.cases import assert_same_values

_BIG = 2**53 + 1
# The signal and its dtype, the window, the reduction and its options, and the result and its dtype.
_CASES = {
    "a mean that skips NaN": ([2, nan, 4, 6], "f4", 3, "mean", {"skipna": True}, [3, 5], "f4"),
    "a NaN passes": ([1, nan, 1, 1, 1], "f4", 2, "sum", {}, [nan, nan, 2, 2], "f4"),
    "infinities pass": ([inf, -inf, 1, 1], "f4", 2, "sum", {}, [nan, -inf, 2], "f4"),
    "a huge value passes": ([2.0**90, 1, 2, 3], "f4", 2, "sum", {}, [2.0**90, 3, 5], "f4"),
    "a NaN of either sign is the maximum": (
        [1, -nan, 3, 2, nan],
        "f4",
        2,
        "max",
        {},
        [nan, nan, 3, nan],
        "f4",
    ),
    "padding does not count": ([3, 6, 9], "f4", 3, "mean", {"padding": 1}, [4.5, 6, 7.5], "f4"),
    "a pad value counts": ([3, 6, 9], "f4", 3, "mean", {"padding": 1, "pad_value": 0}, [3, 6, 5], "f4"),
    "a mean of bytes in 32 bits": ([-4, -6, 9], "i1", 2, "mean", {"dtype": "i4"}, [-5, 2], "i4"),
    "negative maxima": ([-3, -2], "i1", 2, "max", {"padding": 1}, [-3, -2, -2], "i1"),
    "windows in the padding": ([7], "f4", 1, "min", {"padding": 1}, [nan, 7, nan], "f4"),
    "too few integers": ([1, 2, 3], "u1", 3, "sum", {"padding": 1, "min_count": 3}, [0, 6, 0], "u8"),
    "an empty sum": ([nan, nan, 1], "f4", 2, "sum", {"skipna": True, "min_count": 0}, [0, 1], "f4"),
    "an empty footprint": ([1, 2], "f4", 2, "median", {"footprint": [False, False]}, [nan], "f4"),
    "the variance of no integers": ([1, 2], "u1", 2, "var", {"footprint": [0, 0]}, [nan], "f8"),
    "a footprint is not flipped": ([1, 2, 4, 8], "i2", 3, "sum", {"footprint": [1, 1, 0]}, [3, 6], "i8"),
    "an even median rounds to even": ([1, 2, 3, 254, 255], "u1", 2, "median", {}, [2, 2, 128, 254], "u1"),
    "an even median as floats": ([1, 2, 255], "u1", 2, "median", {"dtype": "f4"}, [1.5, 128.5], "f4"),
    "a median among infinities": ([inf, inf, 1, -inf], "f4", 3, "median", {}, [inf, 1], "f4"),
    "a quantile interpolates": ([0, 8, 4], "f4", 3, "quantile", {"q": 0.25}, [2], "f4"),
    "large integers stay exact": ([_BIG, _BIG + 2, 0], "i8", 3, "median", {}, [_BIG], "i8"),
    "large sums stay exact": ([_BIG, 2], "i8", 2, "sum", {}, [_BIG + 2], "i8"),
    "a sum saturates": ([200, 100, 1], "u1", 2, "sum", {"dtype": "u1"}, [255, 101], "u1"),
    "a float16 mean does not overflow": ([60000] * 3, "f2", 3, "mean", {}, [60000], "f2"),
    "a sample variance": ([1, 2, 3], "f4", 2, "var", {"ddof": 1, "padding": (1, 0)}, [nan, 0.5, 0.5], "f4"),
    "a variance of an infinity": ([inf, 1, 3], "f4", 2, "std", {}, [nan, 1], "f4"),
    "a complex variance": ([1 + 1j, -1 - 1j], "c8", 2, "var", {}, [2], "f4"),
    "a count of booleans": ([1, 1, 0], "?", 2, "sum", {}, [2, 1], "i8"),
    "no pixels": ([], "f4", 2, "max", {"padding": 1, "pad_value": 5}, [5], "f4"),
}


@pytest.mark.parametrize("case", _CASES)
def test_values(backend, case):
    signal, source, kernel, reduce, options, expected, dtype = _CASES[case]
    result = reduce_windows(np.array(signal, source), kernel, reduce, backend=backend, **options)
    assert_same_values(result, np.array(expected, dtype))


@pytest.mark.parametrize(
    ("signal", "options", "indices"),
    [
        ([5, 5, 5, 7], {}, [0, 1, 3]),
        ([0.0, -0.0, 0.0], {}, [0, 1]),
        ([1, nan, nan, 9], {}, [1, 1, 2]),
        ([1, nan, nan, 9], {"skipna": True}, [0, -1, 3]),
        ([-inf, -inf], {"padding": 1}, [0, 0, 1]),
        ([-1, 3], {"padding": 1, "pad_value": 0}, [-1, 1, 1]),
        ([1, 2, 3], {"padding": 1, "pad_mode": "wrap"}, [2, 1, 2, 2]),
    ],
)
def test_indices(backend, signal, options, indices):
    _, found = reduce_windows(np.float32(signal), 2, "max", return_indices=True, backend=backend, **options)
    assert found.tolist() == indices


def test_a_tap_outside_any_constant_axis_is_the_pad_value(backend):
    options = {"padding": 1, "pad_mode": ("wrap", "constant"), "pad_value": 9, "backend": backend}
    result = reduce_windows(np.uint8([[1], [2]]), 1, "max", **options)
    assert result.tolist() == [[9, 2, 9], [9, 1, 9], [9, 2, 9], [9, 1, 9]]


def test_an_empty_batch(backend):
    values, indices = reduce_windows(np.zeros((0, 2, 5, 5)), 2, "max", return_indices=True, backend=backend)
    assert values.shape == indices.shape == (0, 2, 4, 4)


def test_long_sums_keep_their_digits(compiled_backend):
    ones = reduce_windows(np.ones(4096, np.float16), 4096, "sum", backend=compiled_backend)
    assert ones.tolist() == [4096]
    mean = reduce_windows(np.full((1023, 1023), 0.3, np.float32), 1023, "mean", backend=compiled_backend)
    np.testing.assert_allclose(mean, 0.3, rtol=1e-5)


@pytest.mark.parametrize("reduce", ["mean", "median"])
def test_a_window_far_wider_than_the_image(compiled_backend, reduce):
    """Its 2e9 taps must not be visited."""
    image = np.random.default_rng(0).random((9, 11))
    found = reduce_windows(image, (45001, 45000), reduce, padding="same", backend=compiled_backend)
    np.testing.assert_allclose(found, np.full(image.shape, getattr(np, reduce)(image)))
