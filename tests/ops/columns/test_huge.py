"""Arrays past 2**31 elements, where a 32-bit index wraps. Each test needs under 16 GB."""

import numpy as np
import pytest

from numcol import col2im, im2col
from tests.support.cases import pattern

pytestmark = pytest.mark.huge


def assert_rows_equal(actual, expected):
    """Checks the ends, and rows all the way between."""
    assert actual.shape == expected.shape
    for rows in np.s_[:3], np.s_[::97], np.s_[-3:]:
        assert np.array_equal(actual[rows], expected[rows])


@pytest.mark.parametrize("pad_mode", ["constant", "reflect"])
def test_huge_columns(rng, compiled_backend, pad_mode):
    image = pattern(rng, 16001, 16003)
    options = {"padding": 1, "pad_mode": pad_mode, "order": "*K *L", "backend": compiled_backend}
    cols = im2col(image, 3, **options)
    assert cols.size > 2**31
    padded = np.pad(image, 1, pad_mode)
    for y, x in np.ndindex(3, 3):
        assert_rows_equal(cols[y, x], padded[y : y + 16001, x : x + 16003])
    assert_rows_equal(col2im(cols, image.shape, 3, reduce="max", **options), image)


@pytest.mark.parametrize("side", [46400, 65600], ids=["past 2**31", "past 2**32"])
def test_a_huge_image(rng, compiled_backend, side):
    image = pattern(rng, side, side)
    options = {"stride": 2, "order": "*K *L", "backend": compiled_backend}
    cols = im2col(image, 2, **options)
    for y, x in np.ndindex(2, 2):
        assert_rows_equal(cols[y, x], image[y::2, x::2])
    assert_rows_equal(col2im(cols, image.shape, 2, dtype=np.uint8, **options), image)


def test_one_huge_axis(rng, compiled_backend):
    signal = pattern(rng, 2**16 + 1, 2**15).ravel()
    options = {"stride": 4, "padding": (4, 0), "order": "L K", "backend": compiled_backend}
    cols = im2col(signal, 4, **options)
    assert not cols[0].any()
    assert_rows_equal(cols[1:], signal.reshape(-1, 4))
    back = col2im(cols, signal.shape, 4, dtype=np.uint8, **options)
    assert_rows_equal(back.reshape(-1, 4), signal.reshape(-1, 4))


def test_a_huge_batch_of_float16_with_channels_last(rng, compiled_backend):
    count, shape = 2400, (40, 40, 64)
    image = (pattern(rng, count, np.prod(shape)) >> 3).astype(np.float16).reshape(count, *shape)
    options = {"padding": 1, "layout": "NHWC", "backend": compiled_backend}
    cols = im2col(image, 3, **options)
    assert cols.size > 2**31
    back = col2im(cols, image.shape, 3, **options)
    along = np.float16([2, *[3] * 38, 2])
    for index in [*range(0, count, 97), count - 1]:
        padded = np.pad(image[index], ((1, 1), (1, 1), (0, 0)))
        views = np.lib.stride_tricks.sliding_window_view(padded, (3, 3), axis=(0, 1))
        assert np.array_equal(cols[index], views.transpose(0, 1, 3, 4, 2).reshape(1600, -1))
        assert np.array_equal(back[index], image[index] * np.outer(along, along)[..., None])


def test_broadcast_columns_with_65537_taps(compiled_backend):
    shape = (1, 65537, 65537)
    if compiled_backend == "cuda":  # a host array would be packed, to 17 GB, on its way there
        cols = pytest.importorskip("torch").ones(1, device="cuda").expand(shape)
    else:
        cols = np.broadcast_to(np.float32(1), shape)
    image = col2im(cols, (1, 1, 1, 131073), (1, 65537), backend=compiled_backend)
    assert image.reshape(-1).tolist() == [min(i + 1, 131073 - i) for i in range(131073)]
