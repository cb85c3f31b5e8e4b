"""The errors that only im2col and col2im have: options at odds, values out of range, absurd sizes."""

import re

import numpy as np
import pytest

import numcol
from numcol import col2im, im2col


def test_accumulate_needs_out():
    with pytest.raises(ValueError, match=r"accumulate.*out"):
        col2im(np.ones((2, 2)), (3,), 2, accumulate=True)


@pytest.mark.parametrize("reduce", ["max", "min"])
def test_extremes_take_neither_weights_nor_complex_numbers(reduce):
    with pytest.raises(ValueError, match=f"weights.*{reduce}"):
        col2im(np.ones((2, 2)), (3,), 2, reduce=reduce, weights="hann")
    with pytest.raises(TypeError, match=f"{reduce}.*complex"):
        col2im(np.ones((2, 2), complex), (3,), 2, reduce=reduce)


@pytest.mark.parametrize(
    ("dtype", "value"),
    [("uint8", -1), ("uint8", 256), ("uint8", np.int64(300)), ("int32", 0.5), ("int64", np.nan),
     ("int64", 2**63), ("bool", 2), ("float16", 1e5), ("float8_e4m3fn", np.inf), ("float64", 10**400)],
    ids=lambda value: str(value)[:20],
)  # fmt: skip
def test_values_that_the_dtype_cannot_hold(dtype, value):
    with pytest.raises(ValueError, match=f"pad_value.*{dtype}"):
        im2col(np.ones(3, dtype), 2, padding=1, pad_value=value)
    with pytest.raises(ValueError, match=f"fill_value.*{dtype}"):
        col2im(np.ones((2, 2), dtype), (3,), 2, reduce="max", fill_value=value)


@pytest.mark.parametrize(
    ("theirs", "ours"),
    [
        ("nearest", "edge"),
        ("mirror", "reflect"),
        ("replicate", "edge"),
        ("circular", "wrap"),
        ("zeros", "constant"),
    ],
)
def test_other_libraries_pad_modes_get_the_name_that_means_the_same(theirs, ours):
    signal = np.ones(5)
    for call in (
        lambda **mode: im2col(signal, 2, **mode),
        lambda **mode: col2im(np.ones((2, 4)), (5,), 2, **mode),
        lambda **mode: numcol.conv(signal, signal, **mode),
        lambda **mode: numcol.Conv(signal, **mode),
        lambda **mode: numcol.map_patches(np.negative, signal, 2, **mode),
    ):
        with pytest.raises(ValueError, match=f"{theirs}.*pass pad_mode='{ours}'$"):
            call(pad_mode=theirs)


@pytest.mark.parametrize("pad_mode", ["edge", "reflect", "symmetric", "wrap"])
def test_an_empty_axis_cannot_be_extended(pad_mode):
    with pytest.raises(ValueError, match=r"pad_mode.*empty"):
        im2col(np.zeros(0), 1, padding=1, pad_mode=pad_mode)


@pytest.mark.parametrize("size", [2**13, 2**24])
def test_an_absurd_result_is_a_memory_error(backend, size):
    kernel = size // 2
    shape = (kernel**2, (size - kernel + 1) ** 2)
    message = f"{re.escape(str(shape))}.*{4 * shape[0] * shape[1]:,} bytes"
    with pytest.raises(MemoryError, match=message):
        im2col(np.broadcast_to(np.float32(1), (size, size)), kernel, backend=backend)


def test_an_absurd_image_is_a_memory_error(backend):
    with pytest.raises(MemoryError, match=rf"\({2**25}, {2**25}\).*{2**52:,} bytes"):
        col2im(np.ones((1, 1), np.float32), (2**25, 2**25), 1, stride=2**25, backend=backend)


def test_an_empty_batch_with_absurd_padding_names_the_cause():
    with pytest.raises(ValueError, match=r"padding.*too large"):
        im2col(np.zeros((0, 1, 3, 3)), 3, padding=2**50)
