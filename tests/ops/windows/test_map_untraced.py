"""Whatever else Numba compiles runs on the CPU, and is refused on a GPU."""

import numpy as np
import pytest
from numpy.lib.stride_tricks import sliding_window_view

from numcol import map_windows
from tests.support.window_functions import check


def mean_above(w, least, bias):
    kept = w[w > least]
    return kept.sum() / max(len(kept), 1) + bias


def test_a_mask_of_two_axes_and_operands(rng, monkeypatch):
    image = rng.random((300, 200))
    padded = sliding_window_view(np.pad(image, 1, "reflect"), (3, 3))
    for least in 0.5, 0.25:
        options = {"padding": 1, "pad_mode": "reflect", "operands": (least, image[0])}
        above = padded > least
        expected = (padded * above).sum((2, 3)) / np.maximum(above.sum((2, 3)), 1) + image[0]
        np.testing.assert_allclose(map_windows(mean_above, image, 3, **options), expected)
        monkeypatch.setattr("numba.njit", None)  # a new number compiles nothing


def test_a_gpu_refuses_it_with_its_line(backend):
    if backend != "cpu":
        with pytest.raises(TypeError, match=r"(?s)func needs the CPU.*line 12\b.*kept = w\[w > least\]"):
            map_windows(mean_above, np.ones((3, 3)), 3, operands=(0.5, np.ones(1)), backend=backend)


def test_complex_numbers_in_a_window_too_large_for_the_stack(rng):
    image = rng.random((50, 52)) + 1j * rng.random((50, 52))
    result = map_windows(lambda w, turn: w[0, 0] * turn + w[-1, -2], image, 50, operands=(2j,))
    np.testing.assert_allclose(result, image[:1, :3] * 2j + image[-1:, 48:51])


def checked_pick(w):
    if w[0] == -1:
        raise ValueError("no data")
    return w.flat[w[0]] + w[w[1]]


@pytest.mark.parametrize("size", [5, 500_000], ids=["one thread", "several"])
def test_its_exceptions_reach_the_caller(size):
    image = np.zeros(size, np.int64)
    for at, value, error in (-3, -1, ValueError), (0, 3, IndexError), (-2, 3, IndexError):
        spoiled = image.copy()
        spoiled[at] = value
        with pytest.raises(error):
            map_windows(checked_pick, spoiled, 3)
    check(checked_pick, np.int64([2, 1, 0, 2, 1]), (3,))
