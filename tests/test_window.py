"""Window, output_size and euclid_gcd."""

import copy
import dataclasses
import itertools
import math
import pickle

import numpy as np
import pytest

from numcol import Window, col2im, euclid_gcd, im2col, output_size
from tests.support import cases, reference


@pytest.mark.parametrize("padding", [0, 2, (0, 3), (4, 1), *cases.PADDING_NAMES], ids=str)
def test_every_small_axis(padding):
    for size, kernel, stride, dilation in itertools.product(
        range(1, 10), range(1, 5), range(1, 5), (1, 2, 3)
    ):
        pads = reference.pads(size, kernel, stride, dilation, padding)
        windows = reference.Axis(size, kernel, stride, dilation, pads).windows
        options = {"stride": stride, "padding": padding, "dilation": dilation}
        if not windows:
            with pytest.raises(ValueError, match="kernel_size"):
                output_size(size, kernel, **options)
            continue
        window = Window(kernel, **options)
        assert output_size(size, kernel, **options) == output_size(size, window) == windows
        assert (window.output_size((size,)), window.pads((size,))) == ((windows,), (pads,))


@pytest.mark.parametrize(
    ("padding", "pads", "windows"),
    [
        ("valid", (0, 0), 2),
        ("same", (1, 2), 4),
        ("same_lower", (2, 1), 4),
        ("full", (3, 3), 5),
        ("cover", (0, 1), 3),
    ],
)
def test_named_padding(padding, pads, windows):
    window = Window(4, stride=2, padding=padding)
    assert (window.pads((7,)), window.output_size((7,))) == ((pads,), (windows,))


def test_a_pair_is_before_and_after_on_one_axis_only():
    assert Window(3, padding=(1, 2)).pads((9,)) == ((1, 2),)
    assert Window(3, padding=(1, 2)).pads((9, 9)) == ((1, 1), (2, 2))
    assert Window(3, padding=[(1, 2), 3]).pads((9, 9)) == ((1, 2), (3, 3))
    assert im2col([1, 2], 1, padding=(1, 2)).tolist() == [[0, 1, 2, 0, 0]]


def test_coverage_counts_the_taps_on_each_pixel(rng):
    for _ in range(60):
        case = cases.draw(rng, layout=cases.pick(rng, ["W", "HW", "DHW"]), pad_mode="constant")
        window = Window(case.kernel_size, stride=case.stride, padding=case.padding, dilation=case.dilation)
        expected = reference.fast_col2im(np.ones(case.cols_shape), case.shape, **case.options)
        cases.assert_same_values(window.coverage(case.shape), expected.astype(np.int64), case)


def test_a_window_is_a_frozen_value():
    window = Window((3, 2), stride=2, padding=[1, (0, 2)])
    same = Window(np.array([3, 2]), stride=[np.int8(2), 2], padding=((1, 1), [0, 2]))
    assert {window, same, copy.deepcopy(window), pickle.loads(pickle.dumps(window))} == {window}
    assert eval(repr(window)) == window != Window((3, 2))
    with pytest.raises(dataclasses.FrozenInstanceError):
        window.stride = 1


def test_a_window_stands_in_for_kernel_size(rng):
    image, options = cases.whole_numbers(rng, (9, 8)), {"stride": 2, "padding": "same", "dilation": (1, 2)}
    window, cols = Window(3, **options), im2col(image, 3, **options)
    cases.assert_same_bits(im2col(image, window), cols)
    cases.assert_same_bits(col2im(cols, (9, 8), window), col2im(cols, (9, 8), 3, **options))


@pytest.mark.parametrize("name", ["stride", "padding", "dilation"])
def test_a_window_refuses_a_second_opinion(name):
    with pytest.raises(ValueError, match=f"{name}.*Window"):
        im2col(np.ones(9), Window(3), **{name: 2})


@pytest.mark.parametrize(
    "size", [np.uint8(100), np.array(100), [100], np.int8([100]), range(100, 101)], ids=repr
)
def test_sizes_of_any_integer_type_do_not_wrap(size):
    assert output_size(np.int16(30000), size, stride=size, padding=size, dilation=size) == 203


def test_sizes_past_2_to_the_53_are_exact():
    assert output_size(2**59 + 1, 1, stride=2) == 2**58 + 1
    assert output_size(2**59 + 1, 2, stride=2, padding="same") == 2**58 + 1


def test_image_size_holds_the_spatial_sizes_alone():
    with pytest.raises(ValueError, match="image_size"):
        Window((3, 3)).output_size((1, 3, 8, 8))


def test_euclid_gcd_gives_bezouts_identity():
    large = [(2**63 - 1, 2**62), (3**90, 6**50), (np.uint8(255), np.int8(-128))]
    for a, b in [*itertools.product(range(-20, 21), repeat=2), *large]:
        g, p, q = euclid_gcd(a, b)
        assert int(a) * p + int(b) * q == g == math.gcd(a, b)


@pytest.mark.parametrize("value", [1.5, 2.0, "2", None])
def test_euclid_gcd_takes_only_integers(value):
    with pytest.raises(TypeError, match=r"^b "):
        euclid_gcd(4, value)
