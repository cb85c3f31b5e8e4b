"""Random geometries and layouts against the reference, and the laws that must hold."""

import dataclasses
import itertools

import numba
import numpy as np
import pytest

import numcol
from tests.support.cases import (
    PAD_MODES,
    PADDING_NAMES,
    assert_same_bits,
    assert_same_values,
    pick,
    whole_numbers,
)
from tests.support.conv_checks import assert_close, check, expect
from tests.support.conv_problems import OPERATIONS, WIDE, Problem, draw, random_values

each_operation = pytest.mark.parametrize("operation", OPERATIONS)
COUNTS = (1, 3, 17, 65)


@each_operation
@pytest.mark.parametrize("rank", [1, 2, 3, 4, 6])
def test_geometries(rng, backend, most, rounds, operation, rank):
    for _ in range(rounds if rank < 4 else rounds // 2):
        check(rng, operation, draw(rng, most, rank=rank), backend, biased=rng.random() < 0.3, strided=0.25)


@each_operation
@pytest.mark.parametrize("pad_mode", PAD_MODES[1:])
def test_pad_modes(rng, backend, most, rounds, operation, pad_mode):
    for _ in range(rounds // 2):
        check(rng, operation, draw(rng, most, layout=pick(rng, ["NCHW", "NHWC"]), pad_mode=pad_mode), backend)


@each_operation
@pytest.mark.parametrize("pad_mode", PAD_MODES)
def test_padding_wider_than_the_image(rng, backend, operation, pad_mode):
    problem = Problem(
        "NHWC", (1, 3), (2, 3), WIDE, stride=(1, 2), padding=((0, 2), (7, 5)), pad_mode=pad_mode
    )
    check(rng, operation, problem, backend)


@each_operation
@pytest.mark.parametrize("padding", PADDING_NAMES)
def test_named_padding(rng, backend, operation, padding):
    check(rng, operation, Problem("NHWC", (4, 4), (3, 2), WIDE, stride=(2, 3), padding=padding), backend)


@pytest.mark.parametrize(
    ("layout", "weight_layout"),
    [
        ("HW", None), ("HW", "WH"), ("NHW", None), ("HWC", None), ("CHW", None), ("HWC", "HW"),
        ("NHWC", "HWIO"), ("NHWC", "OIHW"), ("NCHW", "OHWI"), ("NCHW", "GOIHW"), ("GNHWC", None),
        ("NHWGC", None), ("NGCHW", "GOHWI"), ("NGCHW", "OIHW"), ("WCHN", "IWOGH"), ("NCHW", "HW"),
    ],
)  # fmt: skip
def test_layouts(rng, backend, most, layout, weight_layout):
    for operation in OPERATIONS * 3 if backend == "cpu" else [pick(rng, OPERATIONS)]:
        problem = draw(rng, most, layout=layout, weight_layout=weight_layout, pad_mode="constant")
        check(rng, operation, problem, backend, biased=backend == "cpu" and rng.random() < 0.5)


@pytest.mark.parametrize("layout", ["W", "HW", "NCW", "NCHW", "NCDHW"])
@each_operation
def test_the_default_layout(rng, operation, layout):
    problem = draw(rng, layout=layout)
    factors, keywords = problem.factors(rng, operation), problem.keywords(operation)
    exact, slack = expect(operation, *factors, **keywords)
    del keywords["layout"]
    assert_close(getattr(numcol, operation)(*factors, **keywords), exact, slack, problem)


@each_operation
@pytest.mark.parametrize("layout", ["NHWC", "NCHW"])
@pytest.mark.parametrize("dtype", ["float32", "float16"])
def test_channel_and_filter_counts(rng, compiled_backend, operation, layout, dtype):
    for channels, filters in itertools.product(COUNTS, COUNTS):
        problem = Problem(layout, (9, 15), (3, 3), channels, filters, batch=2, padding=1)
        check(rng, operation, problem, compiled_backend, dtype)


@pytest.mark.parametrize(("channels", "filters"), [(1, 65), (65, 1), (3, 17), (17, 3)])
def test_channel_and_filter_counts_in_the_simulator(rng, channels, filters):
    check(rng, "conv", Problem("NWC", (3,), (2,), channels, filters), "simulator")


@each_operation
@pytest.mark.parametrize("layout", ["NHWC", "NCHW"])
@pytest.mark.parametrize("stride", [1, 2])
def test_depthwise(rng, compiled_backend, operation, layout, stride):
    for groups, filters in (3, 1), (17, 1), (65, 1), (64, 1), (17, 3):
        problem = Problem(layout, (10, 19), (3, 3), 1, filters, 2, groups, stride=stride, padding=1)
        check(rng, operation, problem, compiled_backend)


@each_operation
@pytest.mark.parametrize("layout", ["NHWC", "NCHW"])
def test_groups(rng, compiled_backend, operation, layout):
    for groups, channels, filters in (32, 4, 4), (32, 8, 8), (3, 17, 3), (2, 3, 65), (17, 3, 1):
        problem = Problem(layout, (7, 9), (3, 3), channels, filters, 2, groups, padding=1)
        check(rng, operation, problem, compiled_backend, "float16" if layout == "NHWC" else "float32")


@each_operation
def test_problems_large_enough_for_threads_and_many_tiles(rng, compiled_backend, operation):
    for _ in range(8 if compiled_backend == "cpu" else 3):
        problem = draw(rng, 30_000_000, 2_000_000, layout=pick(rng, ["NHWC", "NCHW", "NDHWC", "NCW"]))
        check(rng, operation, problem, compiled_backend, strided=0.1)


@each_operation
@pytest.mark.parametrize(
    "problem",
    [
        Problem("NHWC", (45, 51), (7, 7), 3, 64, batch=2, stride=2, padding=3),
        Problem("NHWC", (14, 14), (1, 1), 300, 130, batch=3),
        Problem("NHWC", (32, 48), (16, 16), 3, 40, stride=16),
        Problem("HW", (150, 201), (7, 7), padding="same"),
        Problem("W", (3000,), (1025,), padding="full", flip=True),
        Problem("NCW", (3,), (2,), batch=70_000),
    ],
    ids=["stem", "pointwise", "patches", "photo", "long filter", "more than 65535 images"],
)
def test_common_layers(rng, compiled_backend, operation, problem):
    check(rng, operation, problem, compiled_backend)


@pytest.mark.parametrize("pad_mode", [*PAD_MODES, ("constant", "wrap"), ("reflect", "edge")], ids=str)
def test_the_adjoint_laws(rng, backend, most, rounds, pad_mode):
    """Whole numbers keep every sum exact, so the four inner products are equal."""
    for _ in range(rounds // 2):
        problem = draw(rng, most, layout="NHWC", pad_mode=pad_mode, pad_value=0)
        problem = dataclasses.replace(problem, padding=tuple(axis.pads for axis in problem.geometry.axes))
        shapes = problem.image_shape, problem.weight_shape, problem.result_shape
        image, weight, grad = (whole_numbers(rng, shape) for shape in shapes)
        products = set()
        for operation, factors, partner in [
            ("conv", (image, weight), grad),
            ("conv_transpose", (grad, weight), image),
            ("conv_grad_image", (grad, weight), image),
            ("conv_grad_weight", (grad, image), weight),
        ]:
            result = getattr(numcol, operation)(*factors, backend=backend, **problem.keywords(operation))
            products.add(np.vdot(result.astype(np.float64), partner))
        assert len(products) == 1, problem


def test_conv_is_the_weights_times_the_columns(rng):
    image, weight = whole_numbers(rng, (2, 3, 9, 8)), whole_numbers(rng, (5, 3, 3, 2))
    window = {"stride": (2, 1), "padding": "same", "dilation": (1, 2), "pad_mode": "reflect", "flip": True}
    result = numcol.conv(image, weight, **window)
    assert_same_values(
        result.reshape(2, 5, -1), weight.reshape(5, -1) @ numcol.im2col(image, (3, 2), **window)
    )


@pytest.mark.parametrize("pad_mode", ["constant", "reflect"])
@pytest.mark.parametrize(("stride", "dilation"), [(3, 1), (1, 3), (2, 3)])
def test_every_output_padding(rng, backend, pad_mode, stride, dilation):
    image, weight = random_values(rng, (1, 1, 4, 2)), random_values(rng, (2, 1, 3, WIDE))
    options = {"stride": stride, "dilation": dilation, "padding": (0, (2, 1)), "pad_mode": pad_mode}
    for extra in range(3):
        keywords = options | {"layout": "NHWC", "output_padding": (0, extra)}
        result = numcol.conv_transpose(image, weight, backend=backend, **keywords)
        assert_close(result, *expect("conv_transpose", image, weight, **keywords), extra)


@each_operation
@pytest.mark.parametrize(
    ("problem", "dtype"),
    [
        (Problem("NHWC", (40, 41), (3, 3), 17, 65, batch=5, padding=1), "float32"),
        (Problem("NHWC", (40, 41), (3, 3), 64, 64, batch=3, stride=2, padding=1), "float16"),
        (Problem("NCHW", (90, 91), (3, 3), groups=17, batch=3, padding=2, pad_mode="reflect"), "float32"),
    ],
    ids=["dense", "strided", "depthwise"],
)
def test_results_are_the_same_in_every_run_and_for_any_threads(
    rng, compiled_backend, operation, problem, dtype
):
    factors, keywords = problem.factors(rng, operation, dtype), problem.keywords(operation)
    function, threads = getattr(numcol, operation), numba.get_num_threads()
    first = function(*factors, backend=compiled_backend, **keywords)
    try:
        for count in 1, min(2, threads), min(3, threads), threads:
            numba.set_num_threads(count)
            assert_same_bits(function(*factors, backend=compiled_backend, **keywords), first, count)
    finally:
        numba.set_num_threads(threads)
