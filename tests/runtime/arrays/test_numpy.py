"""NumPy's arrays, and what becomes one: what is peculiar to them."""

import array

import numpy as np
import pytest

import numcol
from numcol import col2im, im2col
from tests.support import cases, conv_reference, reference
from tests.support.cases import assert_same_bits, assert_same_values, whole_numbers

SHAPE = (2, 2, 3, 4)
WINDOW = {"kernel_size": (2, 2), "padding": ((1, 0), 0), "layout": "NCHW"}


@pytest.fixture
def image(rng):
    return cases.whole_numbers(rng, SHAPE)


@pytest.fixture
def cols(image):
    return reference.im2col(image, **WINDOW)


def test_a_pad_value_for_the_other_byte_order(backend):
    image = np.array([1, 2], np.dtype("i4").newbyteorder())
    assert_same_bits(im2col(image, 1, padding=1, pad_value=7, backend=backend), np.int32([[7, 1, 2, 7]]))


@pytest.mark.parametrize("values", [[1, 2, 3], (1, 2, 3), range(1, 4), array.array("q", [1, 2, 3])], ids=repr)
def test_sequences(values):
    assert_same_bits(im2col(values, 2), np.int64([[1, 2], [2, 3]]))


def test_memory_maps(backend, tmp_path, image, cols):
    np.save(tmp_path / "image.npy", image)
    out = np.memmap(tmp_path / "cols", np.float32, "w+", shape=cols.shape)
    im2col(np.load(tmp_path / "image.npy", mmap_mode="r"), out=out, backend=backend, **WINDOW)
    out.flush()
    assert (tmp_path / "cols").read_bytes() == cols.tobytes()


def test_a_result_is_a_new_contiguous_array(backend, image):
    cols = im2col(image, 1, backend=backend)  # a reshape would have the right values
    for result, source in (cols, image), (col2im(cols, SHAPE, 1, backend=backend), cols):
        assert type(result) is np.ndarray
        assert result.flags.carray
        assert not np.shares_memory(result, source)


def test_out_may_be_the_input_reversed(backend):
    values = np.arange(100, dtype=np.float32)
    im2col(values[::-1], 1, out=values[None], backend=backend)
    assert values.tolist() == list(range(99, -1, -1))


def test_a_large_result_starts_on_a_cache_line():
    results = [im2col(np.zeros(size, np.float32), 1, backend="cpu") for size in range(20_000, 20_020)]
    assert {result.ctypes.data % 64 for result in results} == {0}
    assert all(result.flags.c_contiguous and result.flags.writeable for result in results)


def test_filtering_in_place(rng, compiled_backend):
    photo, blur = whole_numbers(rng, (300, 400)), whole_numbers(rng, (5, 5))
    expected = conv_reference.conv(photo, blur, padding="same", layout="HW").astype(np.float32)
    numcol.conv(photo, blur, padding="same", out=photo, backend=compiled_backend)
    assert_same_values(photo, expected)


def test_lists():
    assert numcol.conv([1.0, 2, 4], [1.0, -1]).tolist() == [-1, -2]
