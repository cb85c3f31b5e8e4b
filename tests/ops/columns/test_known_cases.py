"""Inputs that other libraries have got wrong. The one that needs 2**32 additions is in test_huge.py."""

import numpy as np
import pytest

from numcol import col2im, im2col
from tests.support import cases, reference
from tests.support.cases import assert_same_bits, assert_same_values


def test_integers_past_2_to_the_53_stay_exact(backend):
    big = 2**53 + 1
    cols = im2col(np.array([big, 2, 3]), 2, backend=backend)
    assert cols.tolist() == [[big, 2], [2, 3]]
    assert col2im(cols, (3,), 2, backend=backend).tolist() == [big, 4, 3]


def test_an_infinity_stays_in_its_place(backend):
    image = np.ones((4, 4), np.float32)
    image[0, 0] = np.inf
    cols = im2col(image, 3, backend=backend)
    assert cols.ravel().tolist() == [np.inf] + [1] * 35
    assert_same_values(col2im(cols, (4, 4), 3, reduce="mean", backend=backend), image)


def test_nan_payloads_and_negative_zero_survive(backend):
    bits = np.array([0x7FC12345, 0x7F800001, 0xFFFFFFFF, 0x80000000, 1], np.uint32)
    cols = im2col(bits.view(np.float32), 2, backend=backend)
    assert_same_bits(cols, np.stack([bits[:-1], bits[1:]]).view(np.float32))


def test_edge_padding(backend):
    cols = im2col(np.float32([1, 2, 3]), 3, padding=1, pad_mode="edge", backend=backend)
    assert cols.T.tolist() == [[1, 1, 2], [1, 2, 3], [2, 3, 3]]


def test_there_and_back(backend):
    image = np.arange(1, 10, dtype=np.float32).reshape(3, 3)
    cols = im2col(image, 2, backend=backend)
    assert col2im(cols, (3, 3), 2, backend=backend).tolist() == [[1, 4, 3], [8, 20, 12], [7, 16, 9]]
    assert_same_bits(col2im(cols, (3, 3), 2, reduce="mean", backend=backend), image)


@pytest.mark.parametrize(("padding", "covered"), [(0, 4), ("cover", 5)])
def test_pixels_past_the_last_window(backend, padding, covered):
    image = np.arange(25, dtype=np.float32).reshape(5, 5)
    options = {"stride": 2, "padding": padding, "backend": backend}
    back = col2im(im2col(image, 2, **options), (5, 5), 2, reduce="mean", fill_value=-1, **options)
    expected = np.full_like(image, -1)
    expected[:covered, :covered] = image[:covered, :covered]
    assert_same_values(back, expected)


def test_float16_sums_do_not_stall_at_2048(backend):
    # With edge padding, every tap of every window falls on the one pixel.
    image = col2im(np.ones((64, 64), np.float16), (1,), 64, padding=63, pad_mode="edge", backend=backend)
    assert_same_values(image, np.float16([4096]))


def test_float16_sums_over_4096_windows(compiled_backend):
    cols = np.ones((4096, 4096), np.float16)
    assert col2im(cols, (127, 127), 64, backend=compiled_backend)[63, 63] == 4096


def test_float16_means_do_not_overflow(backend):
    image = col2im(np.full((2, 2), 60000, np.float16), (3,), 2, reduce="mean", backend=backend)
    assert_same_values(image, np.float16([60000] * 3))


@pytest.mark.parametrize("shape", [(1, 32, 112, 112), (300, 220, 2, 3), (70000, 1, 2, 2), (1, 1, 70000, 2)])
def test_shapes_that_overflow_a_launch_grid(rng, compiled_backend, shape):
    options = {"kernel_size": (3, 3), "padding": 1, "layout": "NCHW"}
    image = cases.whole_numbers(rng, shape)
    cols = im2col(image, backend=compiled_backend, **options)
    assert_same_bits(cols, reference.fast_im2col(image, **options))
    expected = reference.fast_col2im(cols, shape, **options).astype(np.float32)
    assert_same_values(col2im(cols, shape, backend=compiled_backend, **options), expected)


def test_arguments_near_2_to_the_63_do_not_wrap(backend):
    cols, out = np.ones((1, 1, 1), np.float32), np.full((1, 1, 100, 100), 7, np.float32)
    with pytest.raises(ValueError, match="padding"):
        col2im(
            cols, out.shape, 1, dilation=100, padding=2**63 - 2, stride=2**63 - 1, out=out, backend=backend
        )
    assert (out == 7).all()


def test_steps_and_padding_past_2_to_the_32(backend):
    image, far = np.float32([1, 2, 3]), 2**40
    options = {"stride": far, "padding": far, "backend": backend}
    cols = im2col(image, 2, pad_value=9, **options)
    assert cols.T.tolist() == [[9, 9], [1, 2], [9, 9]]
    assert col2im(cols, (3,), 2, **options).tolist() == [1, 2, 0]


def test_stride_and_dilation_with_a_common_factor(backend):
    image = col2im(np.ones((2, 1), np.float32), (3,), 2, stride=2, dilation=2, backend=backend)
    assert image.tolist() == [1, 0, 1]


def test_an_empty_axis_is_all_padding(backend):
    cols = im2col(np.zeros(0, np.float32), 2, padding=(1, 2), pad_value=5, backend=backend)
    assert cols.tolist() == [[5, 5], [5, 5]]
    assert col2im(cols, (0,), 2, padding=(1, 2), backend=backend).shape == (0,)
