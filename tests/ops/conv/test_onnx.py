"""ONNX's own cases for Conv, ConvTranspose and Col2Im."""

import importlib

import numpy as np
import pytest

import numcol

onnx = pytest.importorskip("onnx")

AUTO_PADS = {b"SAME_UPPER": "same", b"SAME_LOWER": "same_lower", b"VALID": "valid"}


def each_case(operator):
    """Importing an operator's module registers its cases."""
    package = "onnx.backend.test.case.node"
    importlib.import_module(f"{package}.{operator.lower()}")
    registered = importlib.import_module(package)._NodeTestCases
    chosen = [case for case in registered if [node.op_type for node in case.model.graph.node] == [operator]]
    assert chosen
    return pytest.mark.parametrize("case", chosen, ids=lambda case: case.name)


def unpack(case):
    """The inputs, the expected output, the attributes, and numcol's keywords for the window."""
    ((inputs, (expected,)),), (node,) = case.data_sets, case.model.graph.node
    attributes = {each.name: onnx.helper.get_attribute_value(each) for each in node.attribute}
    pads = np.reshape(attributes.get("pads", [0, 0] * (expected.ndim - 2)), (2, -1)).T.tolist()
    window = {
        "stride": attributes.get("strides", 1),
        "dilation": attributes.get("dilations", 1),
        "padding": AUTO_PADS.get(attributes.get("auto_pad"), pads),
    }
    return inputs, expected, attributes, window


def assert_passes(case, result, expected):
    np.testing.assert_allclose(result, expected, case.rtol, case.atol, strict=True)


@each_case("Conv")
def test_conv(backend, case):
    inputs, expected, attributes, window = unpack(case)
    result = numcol.conv(*inputs, groups=attributes.get("group", 1), backend=backend, **window)
    assert_passes(case, result, expected)


@each_case("ConvTranspose")
def test_conv_transpose(backend, case):
    (image, weight, *bias), expected, attributes, window = unpack(case)
    extra = attributes.get("output_padding", 0)
    if "output_shape" in attributes:  # these cases ask for more than the taps reach, which goes after
        reach = (np.array(image.shape[2:]) - 1) * window["stride"] + weight.shape[2:]
        extra = (attributes["output_shape"] - reach).tolist()
    options = {"output_padding": extra, "groups": attributes.get("group", 1), "backend": backend}
    assert_passes(case, numcol.conv_transpose(image, weight, *bias, **options, **window), expected)


@each_case("Col2Im")
def test_col2im(backend, case):
    (cols, size, kernel), expected, _, window = unpack(case)
    shape = (len(cols), cols.shape[1] // kernel.prod(), *size)
    assert_passes(case, numcol.col2im(cols, shape, kernel, backend=backend, **window), expected)
