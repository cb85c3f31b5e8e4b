"""Bad input gets the right kind of error, which names the argument, and leaves `out` as it was."""

import re

import numpy as np
import pytest
from numpy.lib.stride_tricks import as_strided

import numcol
from numcol import col2im, im2col

IMAGE, COLS = (2, 3, 5, 6), (2, 27, 12)


def read_only(array):
    array.flags.writeable = False
    return array


# (argument, value, error, further words of the message)
SHARED = [
    *[(name, 0, ValueError, "at least 1; got 0") for name in ("kernel_size", "stride", "dilation")],
    *[(name, (1, -2), ValueError, "-2") for name in ("kernel_size", "stride", "dilation", "padding")],
    *[(name, (1, 1, 1), ValueError, "") for name in ("stride", "dilation", "padding")],
    *[
        (name, value, TypeError, "integers")
        for name in ("kernel_size", "stride", "dilation", "padding")
        for value in (1.0, True, None, (1, 1.0))
    ],
    ("kernel_size", 3.0, TypeError, "3.0"),
    ("kernel_size", "3", TypeError, "'3'"),
    ("kernel_size", (), ValueError, ""),
    ("kernel_size", (1,) * 7, ValueError, "7"),
    ("kernel_size", 6, ValueError, "only 5"),
    ("kernel_size", 2**70, ValueError, str(2**70)),
    ("dilation", 3, ValueError, "spans 7"),
    ("padding", 2**63, ValueError, str(2**63)),
    ("padding", "SAME", ValueError, "'same'"),
    ("padding", ((1, 2, 3), 1), ValueError, "(before, after)"),
    ("pad_mode", "replicate", ValueError, "'edge'"),
    ("pad_mode", None, TypeError, "None"),
    ("pad_mode", ["edge"], TypeError, ""),
    ("layout", list("NCHW"), TypeError, "string"),
    ("layout", "HWC", ValueError, str(IMAGE)),
    ("order", 1, TypeError, "string"),
    ("order", "N K L", ValueError, "C"),
    ("flip", "no", TypeError, "'no'"),
    ("flip", (True, False), TypeError, ""),
    ("backend", "gpu", ValueError, "'cuda'"),
    ("backend", 0, TypeError, "'cpu'"),
]
IM2COL = [
    ("image", np.zeros(IMAGE, object), TypeError, "object"),
    ("image", np.zeros(IMAGE, "U1"), TypeError, "U1"),
    ("image", np.zeros(IMAGE, "M8[s]"), TypeError, "datetime64"),
    ("image", np.zeros(IMAGE, "i4,i4"), TypeError, "dtype"),
    ("image", np.ma.zeros(IMAGE, np.float32), TypeError, "mask"),
    ("image", None, TypeError, ""),
    ("image", [[1, 2], [3]], ValueError, ""),
    ("image", 1.0, ValueError, "()"),
    ("pad_value", "0", TypeError, "'0'"),
    ("pad_value", None, TypeError, "None"),
    ("pad_value", [1, 2], TypeError, ""),
    ("pad_value", 1j, ValueError, "float32"),
    ("pad_value", 1e300, ValueError, "float32"),
]
COL2IM = [
    (
        "cols",
        np.zeros((2, 27, 13), np.float32),
        ValueError,
        f"{COLS} for image_shape {IMAGE}; got (2, 27, 13)",
    ),
    ("cols", np.zeros((2, 12, 27), np.float32), ValueError, str(COLS)),
    ("cols", np.zeros(COLS[1:], np.float32), ValueError, str(COLS)),
    ("cols", np.zeros(COLS, object), TypeError, "object"),
    ("cols", np.zeros(COLS, np.complex64), TypeError, "complex"),
    ("cols", np.ma.zeros(COLS, np.float32), TypeError, "mask"),
    ("image_shape", IMAGE[2:], ValueError, f"fold: pass {IMAGE}"),
    ("image_shape", (-1, 3, 5, 6), ValueError, "-1"),
    ("image_shape", (2, 3, 5, 6.0), TypeError, "6.0"),
    ("image_shape", (), ValueError, ""),
    ("image_shape", None, TypeError, "None"),
    ("reduce", "median", ValueError, "'mean'"),
    ("reduce", np.sum, TypeError, "'sum'"),
    ("weights", np.ones(9), ValueError, "(3, 3); got (9,)"),
    ("weights", 2.0, ValueError, "(3, 3)"),
    ("weights", np.full((3, 3), np.nan), ValueError, "finite"),
    ("weights", np.full((3, 3), 1e300), ValueError, "finite"),
    ("weights", np.ones((3, 3), complex), TypeError, "real"),
    ("weights", np.ma.ones((3, 3)), TypeError, "mask"),
    ("weights", "hamming", ValueError, "'hann'"),
    ("dtype", "real", TypeError, "'real'"),
    ("dtype", object, TypeError, "object"),
    ("dtype", np.float64, TypeError, "float64"),
    ("accumulate", "yes", TypeError, "'yes'"),
]


def label(value):
    if isinstance(value, np.ndarray):
        return f"{type(value).__name__}{value.shape}{value.dtype}"
    return getattr(value, "__name__", str(value))


@pytest.fixture
def calls():
    """For each function, arguments that work."""
    image, cols = np.full(IMAGE, 7, np.float32), np.full(COLS, 7, np.float32)
    return {
        im2col: {"image": image, "kernel_size": 3, "out": cols},
        col2im: {"cols": cols, "image_shape": IMAGE, "kernel_size": 3, "out": image},
    }


@pytest.mark.parametrize(
    ("function", "name", "value", "error", "words"),
    [(im2col, *row) for row in SHARED + IM2COL] + [(col2im, *row) for row in SHARED + COL2IM],
    ids=label,
)
def test_bad_arguments(calls, function, name, value, error, words):
    arguments = calls[function]
    function(**arguments)  # 3.0 and True must not pass for the 3 and 1 of a call that is remembered
    arguments["out"][...] = -1
    with pytest.raises(error, match=name) as caught:
        function(**{**arguments, name: value})
    assert words in str(caught.value)
    assert (arguments["out"] == -1).all()


BAD_OUTS = {
    "shape": (lambda out: out[1:], ValueError, r"shape \(2, .*got \(1, "),
    "flat": (np.ravel, ValueError, "shape"),
    "read-only": (read_only, ValueError, "read-only"),
    "repeated": (lambda out: as_strided(out, strides=(0,) * out.ndim), ValueError, "strides"),
    "list": (np.ndarray.tolist, TypeError, "list"),
    "masked": (np.ma.array, TypeError, "mask"),
    "objects": (lambda out: out.astype(object), TypeError, "object"),
}  # fmt: skip


@pytest.mark.parametrize(("spoil", "error", "words"), BAD_OUTS.values(), ids=BAD_OUTS)
@pytest.mark.parametrize("function", [im2col, col2im])
def test_bad_outs(backend, calls, function, spoil, error, words):
    arguments = calls[function]
    arguments["out"][...] = -1
    with pytest.raises(error, match=f"out.*{words}"):
        function(**{**arguments, "out": spoil(arguments["out"])}, backend=backend)
    assert (arguments["out"] == -1).all()


def test_im2col_does_not_convert_for_out():
    with pytest.raises(TypeError, match=r"out.*float32.*int32"):
        im2col(np.ones(3, np.float32), 2, out=np.zeros((2, 2), np.int32))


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
