"""Integers are summed in few bits, and their means found without float64, yet no result changes."""

import numpy as np
import pytest

import numcol
from numcol.cpu.columns.shuffles import planner as shuffles
from numcol.cpu.columns.strided import gather, scatter
from tests.support import cases, reference
from tests.support.cases import Case, Guarded, fenced
from tests.support.cpu.columns import tuned

PATHS = gather.gathered, scatter.tiled, shuffles.col2im
SHORT_MEANS = [
    Case((33, 47), (16, 16), "HW"),  # up to 256 taps on a pixel
    Case((2, 520), (255,), "CW"),  # every count up to 255
    Case((20, 70, 3), (8, 8), "HWC", stride=4, order="L *K C"),
    Case((2, 9, 71), (5, 4), "CHW", stride=(1, 2), padding=2),
    Case((7, 40), (2, 3), "HW", stride=(3, 1), padding=1, pad_mode="reflect"),  # some pixels have no tap
]


def hard_columns(rng, shape, dtype):
    """Any numbers; those that fill the sums; and those whose means are often ties, at both ends."""
    limits, bits = np.iinfo(dtype), rng.integers(0, 2, shape).astype(dtype)
    full = np.full(shape, limits.min or limits.max, dtype)
    return cases.random_bits(rng, shape, dtype), full, limits.max - bits, limits.min + bits


def check(rng, case, cols, paths, expected, **options):
    for path in paths:
        out = Guarded(rng, np.zeros_like(expected))
        with tuned(rng, path, *[scatter.tiled] * (path is gather.gathered)):
            numcol.col2im(fenced(cols, True), case.shape, **case.options, **options, out=out.array)
        assert np.array_equal(out.array, expected), (case, path)
        assert out.intact(), (case, path)


def exact_mean(case, cols):
    return reference.fast_col2im(cols.astype(float), case.shape, **case.options, reduce="mean", fill_value=7)


@pytest.mark.parametrize("dtype", ["uint8", "int8", "int16"])
def test_sums_of_integers_in_few_bits_do_not_wrap(rng, dtype):
    """At 256 taps on a pixel, bytes fill their 16 bits."""
    limits = np.iinfo(dtype)
    for case in Case((18, 70), (16, 16), "HW", padding=8), Case((5, 40, 3), (3, 3), "HWC", padding=1):
        for cols in (
            np.full(case.cols_shape, limits.min or limits.max, dtype),
            cases.random_bits(rng, case.cols_shape, dtype),
        ):
            expected = reference.col2im(cols.astype(np.int64), case.shape, **case.options)
            out = Guarded(rng, np.zeros(case.shape, np.int32))
            with tuned(rng, shuffles.col2im):
                numcol.col2im(fenced(cols, True), case.shape, **case.options, out=out.array)
            assert np.array_equal(out.array, expected), case
            assert out.intact(), case


@pytest.mark.parametrize("dtype", ["uint8", "int8", "uint16"])
def test_means_round_to_nearest_even(rng, dtype):
    for case in SHORT_MEANS:
        for cols in hard_columns(rng, case.cols_shape, dtype):
            expected = np.rint(exact_mean(case, cols)).astype(dtype)
            check(rng, case, cols, PATHS, expected, reduce="mean", fill_value=7)


@pytest.mark.parametrize(
    ("case", "dtype", "result"),
    [(Case((2, 600), (300,), "CW"), "int16", "int16"), (SHORT_MEANS[2], "uint8", "float64")],
)
def test_other_means_divide_their_integer_sums_in_floats(rng, case, dtype, result):
    for cols in hard_columns(rng, case.cols_shape, dtype):
        exact = exact_mean(case, cols)
        expected = exact if result == "float64" else np.rint(exact).astype(result)
        check(rng, case, cols, [shuffles.col2im], expected, reduce="mean", fill_value=7)


def test_sums_of_bytes_saturate(rng):
    for case in SHORT_MEANS[2:]:
        cols = rng.integers(0, 130, case.cols_shape, np.uint8)
        exact = reference.fast_col2im(cols.astype(float), case.shape, **case.options)
        assert exact.min() < 255 < exact.max()
        check(rng, case, cols, PATHS, exact.clip(max=255).astype(np.uint8))


def test_booleans_are_counted(rng):
    case = Case((9, 70), (3, 3), "HW", order="L K")
    cols = rng.random(case.cols_shape) < 0.5
    exact = reference.fast_col2im(cols.astype(float), case.shape, **case.options)
    check(rng, case, cols, [shuffles.col2im], exact.astype(np.int64))
