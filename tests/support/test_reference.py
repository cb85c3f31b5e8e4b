"""The references against NumPy and each other, and the random cases against what they should reach."""

import math

import numpy as np
import pytest

from tests.support import cases, reference


def test_the_loops_match_sliding_window_view(rng):
    image = rng.random((6, 9))
    views = np.lib.stride_tricks.sliding_window_view(np.pad(image, ((1, 2), (0, 3)), "reflect"), (3, 5))
    cols = reference.im2col(
        image, (3, 3), stride=(2, 1), dilation=(1, 2), padding=((1, 2), (0, 3)), layout="HW", order="*L *K",
        pad_mode="reflect",
    )  # fmt: skip
    cases.assert_same_bits(cols, views[::2, :, :, ::2])


@pytest.mark.parametrize("reduce", ["sum", "mean", "max", "min"])
def test_the_vectorised_reference_matches_the_loops(rng, reduce):
    for _ in range(40):
        case = cases.draw(rng, 600)
        image = cases.whole_numbers(rng, case.shape)
        options = {"pad_value": 9, **case.options}
        cases.assert_same_bits(reference.fast_im2col(image, **options), reference.im2col(image, **options))

        weighted = reduce in ("sum", "mean") and rng.random() < 0.5
        weights = rng.integers(0, 4, case.kernel_size) if weighted else None
        options = {"reduce": reduce, "weights": weights, "fill_value": 9, **case.options}
        cols = cases.whole_numbers(rng, case.cols_shape)
        expected = reference.col2im(cols, case.shape, **options).astype(np.float64)
        cases.assert_same_values(reference.fast_col2im(cols, case.shape, **options), expected, case)


def test_the_random_cases_reach_the_hard_geometries(rng):
    drawn = [cases.draw(rng, 600) for _ in range(200)]
    axes = [axis for case in drawn for axis in reference.Arrangement(case.shape, **case.options).axes]
    assert {len(case.kernel_size) for case in drawn} == {1, 2, 3, 4, 5, 6}
    assert {case.pad_mode for case in drawn} > set(cases.PAD_MODES)
    assert {case.padding for case in drawn} >= set(cases.PADDING_NAMES)
    assert sum(max(axis.pads) > axis.size for axis in axes) > 10
    assert sum(math.gcd(a.stride, a.dilation) > 1 and min(a.kernel, a.windows) > 1 for a in axes) > 10
