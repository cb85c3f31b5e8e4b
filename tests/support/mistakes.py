"""Bad arguments for the operations' "plain" problem: (argument, value, error, words of the message)."""

import numpy as np

IMAGE, COLS = (2, 4, 5, 6), (2, 36, 12)
WEIGHT, RESULT = (6, 4, 3, 3), (2, 6, 3, 4)


def ones(*shape):
    return np.ones(shape, np.float32)


def label(value):
    if isinstance(value, np.ndarray):
        return f"{type(value).__name__}{value.shape}{value.dtype}"
    return getattr(value, "__name__", str(value))


_EVERY_OPERATION = [
    *[(name, 0, ValueError, "at least 1; got 0") for name in ("stride", "dilation")],
    *[(name, (1, -2), ValueError, "-2") for name in ("stride", "dilation", "padding")],
    *[(name, (1, 1, 1), ValueError, "") for name in ("stride", "dilation", "padding")],
    *[
        (name, value, TypeError, "integers")
        for name in ("stride", "dilation", "padding")
        for value in (1.0, True, None, (1, 1.0))
    ],
    ("padding", -1, ValueError, "-1"),
    ("padding", 0.0, TypeError, "0.0"),
    ("padding", "SAME", ValueError, "'same'"),
    ("padding", ((1, 2, 3), 1), ValueError, "(before, after)"),
    ("pad_mode", "replicate", ValueError, "'edge'"),
    ("pad_mode", "zeros", ValueError, "'constant'"),
    ("pad_mode", None, TypeError, "None"),
    ("pad_mode", ["edge"], ValueError, "each of 2 spatial axes"),
    ("pad_mode", (), ValueError, "got 0"),
    ("pad_mode", ("wrap", "nearest"), ValueError, "'edge'"),
    ("pad_mode", ("wrap", ["edge"]), TypeError, "['edge']"),
    ("pad_mode", {"wrap"}, TypeError, "'wrap'"),
    ("layout", list("NCHW"), TypeError, "string"),
    ("layout", "HWC", ValueError, "'HWC'"),
    ("flip", "no", TypeError, "'no'"),
    ("flip", (True, False), TypeError, ""),
    ("backend", "gpu", ValueError, "'cuda'"),
    ("backend", 0, TypeError, "'cpu'"),
]
_RESULT_DTYPE = [
    ("dtype", "real", TypeError, "'real'"),
    ("dtype", object, TypeError, "object"),
    ("dtype", np.float64, TypeError, "float64"),
]

COLUMNS = [
    *_EVERY_OPERATION,
    *[("kernel_size", value, TypeError, "integers") for value in (1.0, True, None, (1, 1.0))],
    ("kernel_size", 0, ValueError, "at least 1; got 0"),
    ("kernel_size", (1, -2), ValueError, "-2"),
    ("kernel_size", 3.0, TypeError, "3.0"),
    ("kernel_size", "3", TypeError, "'3'"),
    ("kernel_size", (), ValueError, ""),
    ("kernel_size", (1,) * 7, ValueError, "7"),
    ("kernel_size", 6, ValueError, "only 5"),
    ("kernel_size", 2**70, ValueError, str(2**70)),
    ("dilation", 3, ValueError, "spans 7"),
    ("padding", 2**63, ValueError, str(2**63)),
    ("layout", "CHW", ValueError, str(IMAGE)),
    ("order", 1, TypeError, "string"),
    ("order", "N K L", ValueError, "C"),
]
IM2COL = [
    ("image", 1.0, ValueError, "()"),
    ("pad_value", "0", TypeError, "'0'"),
    ("pad_value", None, TypeError, "None"),
    ("pad_value", [1, 2], TypeError, ""),
    ("pad_value", 1j, ValueError, "float32"),
    ("pad_value", 1e300, ValueError, "float32"),
]
COL2IM = [
    *_RESULT_DTYPE,
    ("cols", ones(2, 36, 13), ValueError, f"{COLS} for image_shape {IMAGE}; got (2, 36, 13)"),
    ("cols", ones(2, 12, 36), ValueError, str(COLS)),
    ("cols", ones(*COLS[1:]), ValueError, str(COLS)),
    ("cols", np.zeros(COLS, np.complex64), TypeError, "complex"),
    ("image_shape", IMAGE[2:], ValueError, f"fold: pass {IMAGE}"),
    ("image_shape", (-1, 4, 5, 6), ValueError, "-1"),
    ("image_shape", (2, 4, 5, 6.0), TypeError, "6.0"),
    ("image_shape", (), ValueError, ""),
    ("image_shape", None, TypeError, "None"),
    ("reduce", "median", ValueError, "'mean'"),
    ("reduce", np.sum, TypeError, "'sum'"),
    ("weights", np.ones(9), ValueError, "(3, 3); got (9,)"),
    ("weights", 2.0, ValueError, "(3, 3)"),
    ("weights", np.full((3, 3), np.nan), ValueError, "finite"),
    ("weights", np.full((3, 3), 1e300), ValueError, "finite"),
    ("weights", np.ones((3, 3), complex), TypeError, "real"),
    ("weights", "hamming", ValueError, "'hann'"),
    ("accumulate", "yes", TypeError, "'yes'"),
]

CONVOLUTIONS = [
    *_EVERY_OPERATION,
    *_RESULT_DTYPE,
    ("groups", 0, ValueError, "at least 1"),
    *[("groups", value, TypeError, "") for value in (1.0, True)],
    ("padding", 2**63, ValueError, ""),
    ("weight_layout", "OIXY", ValueError, "'OIXY'"),
    ("weight_layout", "OOHW", ValueError, "'OOHW'"),
    ("weight_layout", 4, TypeError, "string"),
    ("fastmath", "no", TypeError, "'no'"),
    ("compute_dtype", "fp8", ValueError, "'float8_e4m3fn'"),
    ("compute_dtype", np.int8, ValueError, "'tf32'"),
]
SEPARABLE = [*_EVERY_OPERATION, *_RESULT_DTYPE, ("fastmath", "no", TypeError, "'no'"), *IM2COL[1:]]
_TOO_MANY_LETTERS = ("weight_layout", "GOIHW", ValueError, str(WEIGHT))
FORWARD = [
    _TOO_MANY_LETTERS,
    ("weight", ones(6, 4, 0, 3), ValueError, "(6, 4, 0, 3)"),
    ("bias", "1", TypeError, ""),
    ("epilogue", "swish", ValueError, "'silu'"),
    ("dilation", 3, ValueError, "spans 7"),
]
OPERANDS = [
    ("operands", (1.0,), ValueError, "epilogue"),
    ("operands", ones(*RESULT), TypeError, "tuple"),
]
TRANSPOSE = [
    _TOO_MANY_LETTERS,
    ("epilogue", "swish", ValueError, "'silu'"),
    ("output_padding", 1, ValueError, "less than 1"),
    ("output_padding", -1, ValueError, "-1"),
    ("output_padding", (0, 0, 0), ValueError, ""),
    ("output_padding", 0.0, TypeError, "0.0"),
    ("padding", 3, ValueError, "too short"),
]
GRAD_IMAGE = [_TOO_MANY_LETTERS, ("image_shape", (2, 4, 5, 6.0), TypeError, "6.0")]
GRAD_WEIGHT = [
    _TOO_MANY_LETTERS,
    ("weight_shape", (6, 4, -3, 3), ValueError, "-3"),
    ("weight_shape", None, TypeError, "None"),
]
WINDOWS = [
    *[each for each in COLUMNS if each[0] not in ("flip", "order") and each[1] != ["edge"]],
    *_RESULT_DTYPE,
]
