"""Where the CPU's planners turn away from their usual ways: what random draws seldom meet.

They were chosen on AVX-512. To see which branches they leave, with those draws and the networks:

    python -m coverage run --branch --source numcol.cpu -m pytest tests/real_sizes -k cpu
"""

import dataclasses
import math

import numpy as np
import pytest
import torch

import numcol
from tests.support import conv_reference, reference
from tests.support.cases import Case
from tests.support.conv_problems import Problem
from tests.support.real_sizes.calls import Columns, Convolutions, Place, Usage

CPU = Place("cpu", "cpu")
CONV, TRANSPOSE, GRAD_IMAGE, GRAD_WEIGHT = (
    Usage(operations=[name], fresh=False)
    for name in ("conv", "conv_transpose", "conv_grad_image", "conv_grad_weight")
)
FAST = Usage(operations=["conv"], fastmath=True)
SUM, MEAN = Usage(fresh=False), Usage(fresh=False, reduce="mean")
but = dataclasses.replace


def laid(usage, styles):
    return but(usage, styles=styles.split(), fresh=False)


@pytest.fixture
def rng():
    """The same for all, since it also lays the views out."""
    return np.random.default_rng(0)


# After a case's layout come its stride, padding, dilation and order.
COLUMNS = {
    "one element": (Case((1,), (1,), "W"), SUM),
    "no pixels": (Case((300, 0, 300), (1, 3), "CHW", padding=1, order="L C K"), SUM),
    "tiny planes": (Case((8, 64, 2, 2), (3, 3), "NCHW", padding=1), SUM),
    "two taps on one offset": (Case((64, 5, 16), (2, 3), "CHW", 1, (0, 8), (3, 8)), SUM),
    "flipped phases": (Case((130, 1), (7,), "WC", 2, 3, flip=True), MEAN),
    "volumes in patterns": (Case((2, 48, 5, 23, 3), (2, 3, 2), "NCDHW", 2, 0, 2, pad_mode="symmetric"), SUM),
    "too many moves": (Case((2, 58, 55, 2), (4, 4), "NHWC", 40, "same", 30, "N *L (K C)", flip=True), SUM),
    "taps beyond the image": (Case((3, 27, 27), (3, 3), "CHW", 2, "same", 100), SUM),
    "no tile fits": (
        Case((3, 3, 1), (3,), "NCW", 47, "full", 7019, "N (L C) *K G"),
        laid(MEAN, "misaligned misaligned sliced broadcast"),
    ),
    "many mirrors": (Case((1, 1, 3), (2,), "NWC", 1, ((712, 2712),), 2, None, "symmetric", True), SUM),
    "too many mirrors": (Case((2,), (3,), "W", padding=500, pad_mode="wrap"), SUM),
    "gaps between windows": (Case((32, 50, 49, 4), (2, 2, 2), "DHWC", 3, order="K *L C"), SUM),
    "too many taps to gather": (Case((59, 56), (12, 12), "HW", 2), SUM),
    "padding beyond scratch memory": (Case((3,), (3,), "W", padding=1_500_000, pad_mode="edge"), SUM),
    "every tile at a border": (Case((600_000,), (3,), "W", padding=600_000, dilation=600_000), SUM),
    "large with gaps": (Case((1024, 1024, 1), (3, 3), "HWC", padding=1), laid(SUM, "stepped " * 4)),
    "wide elements transposed": (
        Case((8, 24, 14, 14), (12, 12), "NCHW", (12, 12)),
        laid(Usage("complex128"), "sliced permuted permuted sliced"),
    ),
}
# After a problem's kernel come its channels, filters, batch and groups.
CONVOLUTIONS = {
    "one long sum": (Problem("NCW", (70_000,), (70_000,)), CONV),
    "many mirrors": (Problem("NCW", (3,), (3000,), padding=3000, pad_mode="reflect"), CONV),
    "marching in volumes": (Problem("NCDHW", (6, 13, 16), (3, 3, 3), 1, 2, groups=192), CONV),
    "padded patches": (
        Problem("NHWC", (113, 112), (14, 14), 1, 4, 2, stride=14, padding=100, pad_mode="edge"),
        CONV,
    ),
    "a padded copy stays": (
        Problem("NHWC", (60, 1095), (3, 1), 1, 16, stride=(3, 1), padding=((575, 141), (51, 58)),
                dilation=(2, 1)),
        CONV,
    ),
    "too large to pad": (Problem("NHWC", (3, 3), (1, 1), 1024, 16, padding=66, pad_mode="edge"), CONV),
    "whole pairs": (Problem("NHWC", (64, 66), (1, 1), 4, 16), but(CONV, dtype="uint8", result="int32")),
    "half a pair": (Problem("NCW", (131,), (1,), 31, 320), but(CONV, dtype="uint8", result="int32")),
    "Winograd in place": (
        Problem("NHWC", (16, 16), (3, 3), 64, 64, padding=1),
        but(FAST, finish="bias relu"),
    ),
    "Winograd in planes": (Problem("NCHW", (28, 28), (3, 3), 64, 16, padding=1), but(FAST, packed=True)),
    "too narrow for Winograd": (Problem("NCHW", (4, 4), (3, 3), 16, 64, stride=2, padding=1), FAST),
    "too small for Winograd": (Problem("NCHW", (4, 4), (3, 3), 16, 512, padding=1), FAST),
    "too deep for Winograd": (Problem("NHWC", (16, 16), (3, 3), 2064, 16, padding=1), FAST),
    "too many borders to skip": (Problem("NHWC", (12, 12), (9, 9), 32, 32, padding=4), GRAD_IMAGE),
    "marching phases": (Problem("NCW", (256,), (16,), groups=96, stride=3, dilation=3), TRANSPOSE),
    "taps far apart": (
        Problem("NCW", (9,), (3,), 5, 19, 2, 3, stride=16, padding="same", dilation=30),
        GRAD_IMAGE,
    ),
    "a flipped fold": (
        Problem(
            "NDHWC", (20, 2, 19), (4, 3, 2), 44, 5, stride=(1, 2, 1), padding=((0, 1), (3, 9), (0, 9)),
            dilation=(2, 1, 1), pad_mode="edge", flip=True,
        ),
        TRANSPOSE,
    ),
    "a long fold": (
        Problem("NWC", (43_690,), (3,), groups=24, stride=4, padding="full", dilation=6, pad_mode="edge"),
        but(TRANSPOSE, finish="bias residual"),
    ),
    "taps read apart": (Problem("NCHW", (61, 61), (6, 6), batch=3, dilation=12), GRAD_WEIGHT),
    "columns of planes": (
        Problem("NCHW", (8, 9), (7, 1), 9, 58, 3, 2, stride=4, padding="same", dilation=100,
                pad_mode="reflect"),
        TRANSPOSE,
    ),
    "columns of permuted weights": (
        Problem("NHWC", (14, 14), (6, 6), 512, 4, stride=3, padding="same"),
        laid(GRAD_IMAGE, "dense permuted dense dense"),
    ),
    "a depthwise gradient": (Problem("NDHWC", (5, 48, 7), (1, 1, 1), groups=320), GRAD_WEIGHT),
    "one filter's gradient": (Problem("NHWC", (32, 32), (1, 1), 1, 1, 3, 129, "HW"), GRAD_WEIGHT),
    "a gradient from a padded copy": (
        Problem("NHWC", (49, 33), (2, 3), 16, 2, stride=2, padding=((1089, 64), 0), dilation=(1, 2)),
        GRAD_WEIGHT,
    ),
    "a gradient in batches": (Problem("NWC", (7_000_000,), (1,)), GRAD_WEIGHT),
}  # fmt: skip


@pytest.mark.parametrize("name", COLUMNS)
def test_columns(name, rng):
    Columns(rng, *COLUMNS[name], CPU).run()


@pytest.mark.parametrize("name", CONVOLUTIONS)
def test_a_convolution(name, rng):
    Convolutions(rng, *CONVOLUTIONS[name], CPU).run()


@pytest.mark.parametrize(
    ("problem", "usage", "sizes"),
    [
        (Problem("NHWC", (), (3, 3), 80, 64, padding=1), but(CONV, finish="bias relu"), [9, 4, 112, 113]),
        (Problem("NHWC", (), (3, 3), 64, 64, stride=2), GRAD_IMAGE, [29, 33]),
        (Problem("NHWC", (), (4, 4), 64, 64, stride=4), GRAD_IMAGE, [28, 32]),
        (Problem("NHWC", (), (3, 3), 64, 64, padding=1, pad_mode="reflect"), CONV, [28, 31]),
        (Problem("NHWC", (), (5, 5), 1, 1, stride=5), CONV, [100, 125]),
        (Problem("NCHW", (), (3, 3), 3, 1), but(CONV, dtype="float16"), [64, 75]),
        (Problem("NCHW", (), (5, 5), 2, 1), CONV, [9, 6, 7]),
        (Problem("NCW", (), (3000,)), CONV, [4000, 5000]),
    ],
)
def test_a_known_layer_at_new_sizes(problem, usage, sizes, rng):
    for size in sizes:
        Convolutions(rng, but(problem, size=(size,) * len(problem.kernel)), usage, CPU).run()


def test_a_new_size_that_stays(rng):
    for size, calls in (14, 1), (15, 10):
        trial = Convolutions(rng, Problem("NHWC", (size, size), (3, 3), 32, 64), CONV, CPU)
        for _ in range(calls):
            trial.run()


@pytest.mark.parametrize(
    ("problem", "operation", "spacing"),
    [
        (Problem("NHWC", (28, 28), (3, 3), 16, 64, padding=1), "conv", 10_000),
        (Problem("NHWC", (20, 20), (3, 3), 16, 64, padding=12, dilation=12), "conv", 3100),
        (Problem("NHWC", (20, 20), (3, 3), 16, 64, padding=12, dilation=12), "conv", 1001),
        (Problem("NHWC", (7, 7), (3, 3), 256, 256, padding=1), "conv", 600_000),
        (Problem("NCHW", (64, 64), (3, 3), 1, 8), "conv_grad_image", 100),
        (Problem("NCHW", (64, 64), (9, 9), 1, 8, 8), "conv_grad_image", 10),
    ],
)
def test_infinite_weights(problem, operation, spacing, rng):
    trial = Convolutions(rng, problem, Usage(), CPU)
    image, weight, grad = trial.factors
    weight.view(-1)[::spacing] = math.inf
    first, expected = (image, trial.exact[0]) if operation == "conv" else (grad, trial.exact[1])
    for _ in range(2):  # the second call expects what the first has found
        result = getattr(numcol, operation)(first.float(), weight.float(), **problem.keywords(operation))
        np.testing.assert_array_equal(result, expected)


@pytest.mark.parametrize(("channels", "padding"), [(680, 200_000), (4096, 100_000)])
def test_too_many_kinds_of_tile(channels, padding, rng):
    shapes = (1, 2, channels), (1, 2 * padding + 2, 1)
    image, grad = (rng.integers(-3, 4, shape).astype("float32") for shape in shapes)
    result = numcol.conv_grad_weight(grad, image, (1, 1, channels), layout="NWC", padding=padding)
    np.testing.assert_array_equal(result[0], grad[0, padding:-padding].T @ image[0])


def test_a_long_stride_with_an_axis_of_groups(rng):
    grad, weight = (rng.integers(-3, 4, shape).astype("float32") for shape in ((2, 1, 3, 19), (2, 3, 2, 400)))
    expected = conv_reference.conv_transpose(grad, weight, layout="GNCW", stride=200)
    np.testing.assert_array_equal(numcol.conv_transpose(grad, weight, layout="GNCW", stride=200), expected)


def test_sums_of_nothing():
    bias = np.arange(12, dtype="float32")
    result = numcol.conv(np.ones((2, 0, 50), "float32"), np.ones((12, 0, 3), "float32"), bias)
    np.testing.assert_array_equal(result, np.broadcast_to(bias[:, None], (2, 12, 48)))
    grad = numcol.conv_grad_weight(
        np.ones((0, 12, 48), "float32"), np.ones((0, 9, 50), "float32"), (12, 9, 3)
    )
    np.testing.assert_array_equal(grad, np.zeros((12, 9, 3)))


def test_a_transpose_that_covers(rng):
    image, weight = (
        torch.from_numpy(rng.integers(-3, 4, shape)).float() for shape in ((2, 8, 500), (8, 4, 5))
    )
    expected = torch.nn.functional.conv_transpose1d(image.double(), weight.double(), stride=3)
    np.testing.assert_array_equal(numcol.conv_transpose(image, weight, stride=3, padding="cover"), expected)


@pytest.mark.parametrize("size", [7, 14, 56])
def test_planes_padded_with_zeros(size, rng):
    image = rng.random((2, 64, size, size), np.float32)
    expected = reference.fast_im2col(image, (3, 3), layout="NCHW", padding=1)
    np.testing.assert_array_equal(numcol.im2col(image, (3, 3), padding=1), expected)


@pytest.mark.parametrize(
    ("image", "weight", "options", "message"),
    [
        ((1, 3, 9), (4, 3, 3), {"layout": "NCI"}, "layout cannot use O or I"),
        ((1, 3, 0), (4, 3, 3), {"padding": 2, "pad_mode": "edge"}, "pad_mode"),
        ((9,), (4, 1, 3), {"layout": "W", "weight_layout": "OIW"}, "layout needs"),
    ],
)
def test_a_refusal(image, weight, options, message):
    with pytest.raises(ValueError, match=message):
        numcol.conv(np.ones(image, "float32"), np.ones(weight, "float32"), **options)
