"""The index formulas against brute force, in Python and compiled."""

import itertools

import numba
import numpy as np
import pytest

from numcol.core import indexmath
from numcol.jit import tables


@pytest.fixture(params=["python", "njit"])
def run(request):
    """Gives a function as Python has it, or as a kernel does."""
    return numba.njit if request.param == "njit" else lambda function: function


def test_taps_at_finds_every_tap_and_no_other(run):
    taps_at = run(indexmath.taps_at)
    for kernel, stride, dilation, low in itertools.product((1, 2, 5), range(1, 7), range(1, 7), (0, -2)):
        steps = indexmath.lattice(stride, dilation)
        for at in range(45):
            tap, window, count = taps_at(at, steps, kernel, low, 4)
            found = [(tap + index * steps.period, window - index * steps.retreat) for index in range(count)]
            pairs = itertools.product(range(kernel), range(low, 4))
            assert found == [(t, w) for t, w in pairs if w * stride + t * dilation == at]


def test_next_place_skips_what_no_tap_reads(run):
    next_place = run(indexmath.next_place)
    for windows, kernel, stride, dilation in itertools.product((1, 3), (1, 4), (1, 7), (1, 3)):
        read = {w * stride + t * dilation for w in range(windows) for t in range(kernel)}
        for at in range(max(read) + 2):
            expected = min((place for place in read if place >= at), default=max(read) + 1)
            assert next_place(at, windows, kernel, stride, dilation) == expected


@pytest.mark.parametrize("mode", indexmath.BORDERS)
def test_borders_agree_with_numpy_both_ways(run, mode):
    source_pixel, next_showing = run(indexmath.source_pixel), run(indexmath.next_showing)
    border, positions = indexmath.BORDERS[mode], range(-25, 25)
    for size in range(1, 6):
        shown = dict(zip(positions, (np.pad(np.arange(1, size + 1), 25, mode) - 1).tolist(), strict=False))
        assert [source_pixel(position, size, border) for position in positions] == list(shown.values())
        for pixel, start in itertools.product(range(size), positions):
            expected = next((position for position in range(start, 25) if shown[position] == pixel), 25)
            assert min(next_showing(pixel, start, 25, size, border), 25) == expected


def test_fast_division_is_exact_below_two_to_the_31(run, rng):
    divide = run(tables.divide)
    for value in [1, 2, 3, 7, 2**16, 2**30 + 1, 2**31 - 1, *rng.integers(1, 2**31, 50).tolist()]:
        last = (2**31 - 1) // value * value
        for number in [
            0,
            value - 1,
            value,
            last - 1,
            last,
            2**31 - 1,
            *rng.integers(2**31, size=20).tolist(),
        ]:
            assert divide(number, tables.divisor(value)) == divmod(number, value)
