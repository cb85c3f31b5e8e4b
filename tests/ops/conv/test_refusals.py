"""The errors that only the convolutions have: shapes or options at odds, and absurd sizes."""

import functools

import numpy as np
import pytest

import numcol
from tests.support.mistakes import IMAGE, RESULT, WEIGHT, ones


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
    function(**arguments)
    arguments["out"][...] = -1
    with pytest.raises(error) as caught:
        function(**arguments | changes)
    for word in words:
        assert str(word) in str(caught.value)
    assert (arguments["out"] == -1).all()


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


def test_an_absurd_result_is_a_memory_error(backend):
    with pytest.raises(MemoryError, match=rf"\({2**25 + 1}, {2**25 + 1}\).*bytes"):
        numcol.conv(ones(1, 1), ones(1, 1), padding=2**24, backend=backend)


def test_an_operand_never_takes_the_place_of_a_keyword():
    for function in functools.partial(lambda value, a: value * a, a=2.0), lambda value, *, a=2.0: value * a:
        with pytest.raises(TypeError, match="each of 1 operands, by position"):
            numcol.conv(ones(2), ones(2), epilogue=function, operands=(3.0,))
