"""Bad input gets the right kind of error, which gives the shapes at odds, and leaves `out` as it was."""

import functools

import numpy as np
import pytest

import numcol
from tests.ops.columns.test_errors import BAD_OUTS, label
from tests.support.conv_problems import OPERATIONS

IMAGE, WEIGHT, RESULT = (2, 4, 5, 6), (6, 4, 3, 3), (2, 6, 3, 4)


def ones(*shape):
    return np.ones(shape, np.float32)


def arguments_of(operation):
    """Those of a call that works."""
    image, weight, result = ones(*IMAGE), ones(*WEIGHT), ones(*RESULT)
    return {
        "conv": {"image": image, "weight": weight, "out": result},
        "conv_transpose": {"image": result, "weight": weight, "out": image},
        "conv_grad_image": {"grad": result, "weight": weight, "image_shape": IMAGE, "out": image},
        "conv_grad_weight": {"grad": result, "image": image, "weight_shape": WEIGHT, "out": weight},
    }[operation]


def assert_refused(operation, changes, error, words):
    function, arguments = getattr(numcol, operation), arguments_of(operation)
    function(**arguments)  # 1.0 and True must not pass for the 1 of a call that is remembered
    arguments["out"][...] = -1
    with pytest.raises(error) as caught:
        function(**arguments | changes)
    for word in words:
        assert str(word) in str(caught.value)
    assert (arguments["out"] == -1).all()


# (argument, value, error, further words of the message)
SHARED = [
    *[(name, 0, ValueError, "at least 1") for name in ("stride", "dilation", "groups")],
    *[(name, (1, 1, 1), ValueError, "") for name in ("stride", "dilation", "padding")],
    *[(name, value, TypeError, "") for name in ("stride", "dilation", "groups") for value in (1.0, True)],
    ("padding", -1, ValueError, "-1"),
    ("padding", 0.0, TypeError, "0.0"),
    ("padding", "SAME", ValueError, "'same'"),
    ("padding", 2**63, ValueError, ""),
    ("pad_mode", "zeros", ValueError, "'constant'"),
    ("layout", "HWC", ValueError, "'HWC'"),
    ("layout", list("NCHW"), TypeError, "string"),
    ("weight_layout", "OIXY", ValueError, "'OIXY'"),
    ("weight_layout", "OOHW", ValueError, "'OOHW'"),
    ("weight_layout", "GOIHW", ValueError, WEIGHT),
    ("weight_layout", 4, TypeError, "string"),
    ("flip", "no", TypeError, "'no'"),
    ("fastmath", "no", TypeError, "'no'"),
    ("compute_dtype", "fp8", ValueError, "'float8_e4m3fn'"),
    ("compute_dtype", np.int8, ValueError, "'tf32'"),
    ("dtype", "real", TypeError, "'real'"),
    ("dtype", np.float64, TypeError, "float64"),
    ("backend", "gpu", ValueError, "'cuda'"),
]
OWN = [
    ("conv", "image", np.ma.ones(IMAGE, np.float32), TypeError, "mask"),
    ("conv", "image", np.zeros(IMAGE, object), TypeError, "object"),
    ("conv", "weight", np.ma.ones(WEIGHT, np.float32), TypeError, "mask"),
    ("conv", "weight", np.zeros(WEIGHT, "U1"), TypeError, "U1"),
    ("conv", "weight", ones(6, 4, 0, 3), ValueError, (6, 4, 0, 3)),
    ("conv", "bias", np.ma.ones(6, np.float32), TypeError, "mask"),
    ("conv", "bias", "1", TypeError, ""),
    ("conv", "epilogue", "swish", ValueError, "'silu'"),
    ("conv", "operands", (1.0,), ValueError, "epilogue"),
    ("conv", "operands", ones(*RESULT), TypeError, "tuple"),
    ("conv", "dilation", 3, ValueError, "spans 7"),
    ("conv_transpose", "output_padding", 1, ValueError, "less than 1"),
    ("conv_transpose", "output_padding", -1, ValueError, "-1"),
    ("conv_transpose", "output_padding", (0, 0, 0), ValueError, ""),
    ("conv_transpose", "output_padding", 0.0, TypeError, "0.0"),
    ("conv_transpose", "padding", 3, ValueError, "too short"),
    ("conv_grad_image", "grad", np.zeros(RESULT, object), TypeError, "object"),
    ("conv_grad_image", "image_shape", (2, 4, 5, 6.0), TypeError, "6.0"),
    ("conv_grad_weight", "weight_shape", (6, 4, -3, 3), ValueError, "-3"),
    ("conv_grad_weight", "weight_shape", None, TypeError, "None"),
]


@pytest.mark.parametrize(
    ("operation", "name", "value", "error", "words"),
    [(operation, *row) for operation in OPERATIONS for row in SHARED] + OWN,
    ids=label,
)
def test_bad_arguments(operation, name, value, error, words):
    assert_refused(operation, {name: value}, error, [name, words])


def add(value, operand):
    return value + operand


MISMATCHES = {
    "channels": ("conv", {"weight": ones(6, 3, 3, 3)}, IMAGE, (6, 3, 3, 3)),
    "axes": ("conv", {"weight": ones(3, 3)}, IMAGE, (3, 3)),
    "groups and channels": ("conv", {"groups": 2}, IMAGE, WEIGHT),
    "groups and filters": ("conv", {"groups": 4, "weight": ones(6, 1, 3, 3)}, IMAGE, (6, 1, 3, 3)),
    "G axes": ("conv", {"layout": "GCHW", "weight": ones(3, 2, 4, 3, 3)}, IMAGE, (3, 2, 4, 3, 3)),
    "groups and G": (
        "conv",
        {"layout": "GCHW", "groups": 3, "weight": ones(2, *WEIGHT)},
        IMAGE,
        (2, *WEIGHT),
    ),
    "bias": ("conv", {"bias": ones(4)}, (4,), WEIGHT),
    "bias of two axes": ("conv", {"bias": ones(2, 3)}, (2, 3), WEIGHT),
    "operand": ("conv", {"epilogue": add, "operands": (ones(6),)}, (6,), RESULT),
    "larger operand": ("conv", {"epilogue": add, "operands": (ones(2, *RESULT),)}, (2, *RESULT), RESULT),
    "transposed channels": ("conv_transpose", {"image": ones(2, 4, 3, 4)}, (2, 4, 3, 4), WEIGHT),
    "transposed bias": ("conv_transpose", {"bias": ones(6)}, (6,), WEIGHT),
    "grad for the image": ("conv_grad_image", {"grad": ones(2, 6, 3, 5)}, (2, 6, 3, 5), RESULT),
    "image_shape": ("conv_grad_image", {"image_shape": (2, 3, 5, 6)}, (2, 3, 5, 6), WEIGHT),
    "spatial sizes alone": ("conv_grad_image", {"image_shape": (5, 6)}, (5, 6), WEIGHT),
    "grad for the weight": ("conv_grad_weight", {"grad": ones(1, 6, 3, 4)}, (1, 6, 3, 4), RESULT),
    "weight_shape": ("conv_grad_weight", {"weight_shape": (6, 2, 3, 3)}, IMAGE, (6, 2, 3, 3)),
}


@pytest.mark.parametrize(("operation", "changes", "one", "other"), MISMATCHES.values(), ids=MISMATCHES)
def test_a_mismatch_gives_both_shapes(operation, changes, one, other):
    assert_refused(operation, changes, ValueError, [one, other])


@pytest.mark.parametrize(("spoil", "error", "words"), BAD_OUTS.values(), ids=BAD_OUTS)
def test_bad_outs(backend, spoil, error, words):
    arguments = arguments_of("conv")
    with pytest.raises(error, match=f"out.*{words}"):
        numcol.conv(**arguments | {"out": spoil(arguments["out"])}, backend=backend)
    assert (arguments["out"] == 1).all()


def test_same_padding_leaves_no_room_for_output_padding():
    changes = {"padding": "same", "stride": 2, "output_padding": 1}
    assert_refused("conv_transpose", changes, ValueError, ["output_padding", "same"])


def test_a_named_activation_takes_no_operands():
    assert_refused("conv", {"epilogue": "relu", "operands": (1.0,)}, ValueError, ["operands", "epilogue"])


def test_complex_numbers_are_neither_rounded_nor_made_real():
    image = np.ones(IMAGE, np.complex64)
    assert_refused("conv", {"image": image}, TypeError, ["complex64", "float32"])
    assert_refused(
        "conv", {"image": image, "out": None, "compute_dtype": "tf32"}, TypeError, ["compute_dtype"]
    )


@pytest.mark.parametrize("name", ["image", "weight", "bias", "operands"])
def test_an_epilogue_function_refuses_a_tensor_that_requires_grad(name):
    pytorch = pytest.importorskip("torch")
    shapes = {"image": IMAGE, "weight": WEIGHT, "bias": (6,), "operands": RESULT}
    tensors = {key: pytorch.ones(shape, requires_grad=key == name) for key, shape in shapes.items()}
    with pytest.raises(ValueError, match=f"{name}.*requires grad"):
        numcol.conv(**tensors | {"operands": (tensors["operands"],)}, epilogue=add)


def test_an_absurd_result_is_a_memory_error(backend):
    with pytest.raises(MemoryError, match=rf"\({2**25 + 1}, {2**25 + 1}\).*bytes"):
        numcol.conv(ones(1, 1), ones(1, 1), padding=2**24, backend=backend)


def test_an_operand_never_takes_the_place_of_a_keyword():
    ones = np.ones(2, np.float32)
    for function in functools.partial(lambda value, a: value * a, a=2.0), lambda value, *, a=2.0: value * a:
        with pytest.raises(TypeError, match="each of 1 operands, by position"):
            numcol.conv(ones, ones, epilogue=function, operands=(3.0,))
