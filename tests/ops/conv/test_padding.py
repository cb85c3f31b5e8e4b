"""A pad value, and a pad mode for each axis."""

import dataclasses
import pickle
import tracemalloc

import numpy as np
import pytest

import numcol
from numcol.cpu import general
from numcol.cuda import paths
from numcol.cuda.simulator import SimulatedGpu
from numcol.ops.conv import padding
from numcol.runtime import call, dispatch
from tests.support import conv_reference
from tests.support.cases import PAD_MODES, assert_same_values, pick, whole_numbers
from tests.support.conv_checks import check
from tests.support.conv_problems import OPERATIONS, WIDE, Problem, draw

PADDED = pytest.mark.parametrize("operation", ["conv", "conv_grad_weight"])
LAYER = Problem("NHWC", (4, 5), (3, 3), WIDE, 2, padding=1, pad_mode=("constant", "wrap"), pad_value=3)


def test_known_values(backend):
    options = {"padding": 1, "pad_mode": ["constant", "wrap"], "pad_value": 100, "backend": backend}
    result = numcol.conv(np.float32([[1, 2, 3], [4, 5, 6]]), np.ones((2, 2), np.float32), **options)
    assert result.tolist() == [[204, 203, 205, 204], [14, 12, 16, 14], [210, 209, 211, 210]]


@pytest.mark.parametrize("operation", OPERATIONS)
def test_random_geometries(rng, backend, most, rounds, operation):
    for _ in range(rounds):
        rank = pick(rng, [2, 2, 3])
        modes = tuple(pick(rng, ("constant", *PAD_MODES)) for _ in range(rank))
        problem = draw(rng, most, rank=rank, pad_mode=modes, pad_value=pick(rng, [0, -2.5]))
        check(rng, operation, problem, backend, strided=0.25)


@PADDED
def test_a_box_at_a_time(rng, monkeypatch, backend, most, rounds, operation):
    """Each box is as small as it may ever be."""
    dispatch.forget_plans()
    monkeypatch.setattr(padding, "_HOST_BYTES", 0)
    monkeypatch.setattr(padding, "_GPU_BYTES", 0)
    for _ in range(rounds):
        modes = tuple(pick(rng, PAD_MODES) for _ in "HW")
        problem = draw(rng, most // 8, layout=pick(rng, ["NCHW", "NHWC"]), pad_mode=modes, pad_value=1.5)
        pads = tuple((before + 5, after + 4) for before, after in (a.pads for a in problem.geometry.axes))
        check(rng, operation, dataclasses.replace(problem, padding=pads), backend, biased=True)


@PADDED
@pytest.mark.parametrize(
    ("dtype", "pad_value", "options"),
    [
        ("uint8", 255, {"result": "int32"}),
        ("float16", 0.1, {}),
        ("complex64", 1 - 2j, {}),
        ("float32", np.nan, {}),
        ("float32", -np.inf, {}),
        ("float32", 1.0039, {"compute_dtype": "bfloat16"}),
    ],
)
def test_the_value_is_treated_as_a_pixel(rng, backend, operation, dtype, pad_value, options):
    check(rng, operation, dataclasses.replace(LAYER, pad_value=pad_value), backend, dtype, **options)


@pytest.mark.parametrize(
    ("dtype", "pad_value", "error"),
    [
        ("uint8", -1, ValueError),
        ("int16", 0.5, ValueError),
        ("float32", 1j, ValueError),
        ("f4", "0", TypeError),
    ],
)
def test_a_value_that_the_image_cannot_hold(dtype, pad_value, error):
    image, other = np.ones(4, dtype), np.ones(2, np.float32)
    for refused in (
        lambda: numcol.conv(image, other, pad_value=pad_value),
        lambda: numcol.Conv(other, pad_value=pad_value)(image),
        lambda: numcol.conv_grad_weight(other, image, (3,), pad_value=pad_value),
    ):
        with pytest.raises(error, match="pad_value must be"):
            refused()


def test_empty_axes(backend):
    options = {"padding": 1, "pad_mode": ("constant", "wrap"), "pad_value": 2, "backend": backend}
    ones = np.ones((1, 1, 2, 2), np.float32)
    assert numcol.conv(np.ones((1, 1, 0, 2), np.float32), ones, **options).tolist() == [[[[8, 8, 8]]]]
    assert numcol.conv(np.ones((1, 0, 1, 1), np.float32), ones[:, :0], **options).tolist() == [[[[0, 0]] * 2]]
    with pytest.raises(ValueError, match="'wrap' cannot extend an empty axis"):
        numcol.conv(np.ones((1, 1, 2, 0), np.float32), ones, **options)


def _plus(value, other):
    return value + other


def test_a_layer_with_an_epilogue_and_its_pickle(rng, backend):
    shapes = LAYER.image_shape, LAYER.weight_shape, LAYER.bias_shape("conv"), LAYER.result_shape
    image, weight, bias, residual = (whole_numbers(rng, shape) for shape in shapes)
    expected = np.float32(conv_reference.conv(image, weight, bias, **LAYER.keywords("conv")) + residual)
    layer = numcol.Conv(weight, bias, epilogue=_plus, backend=backend, **LAYER.keywords("conv"))
    for each in layer, layer, pickle.loads(pickle.dumps(layer)):
        assert_same_values(each(image, residual), expected)


@pytest.mark.parametrize(
    ("given", "plain"),
    [
        ({"pad_mode": ["edge", "edge"], "padding": 1, "pad_value": 7}, {"pad_mode": "edge"}),
        ({"pad_mode": ("wrap", "reflect"), "padding": (0, 1)}, {"pad_mode": "reflect"}),
        ({"pad_mode": ("wrap", "constant"), "padding": (0, 1), "pad_value": 0.0}, {}),
        ({"pad_mode": ("wrap", "edge"), "padding": 0, "pad_value": 7}, {}),
    ],
)
def test_what_makes_no_difference_gets_the_same_plan(given, plain):
    image, weight = np.ones((6, 7), np.float32), np.ones((3, 3), np.float32)
    numcol.conv(image, weight, padding=given["padding"], **plain)
    planned = call.compiled.cache_info().misses
    numcol.conv(image, weight, **given)
    assert call.compiled.cache_info().misses == planned


_MIXED = {"padding": "same", "pad_mode": ("constant", "wrap"), "pad_value": -2}
REAL_SIZES = {
    "globe": Problem("HW", (721, 1440), (5, 5), **_MIXED),
    "photo": Problem("HWC", (300, 401), (3, 3), groups=3, weight_layout="HW", **_MIXED),
    "planes": Problem("NCHW", (56, 56), (3, 3), 16, 24, 2, stride=2, **_MIXED),
    "channels last": Problem("NHWC", (28, 28), (3, 3), 64, 32, 2, **_MIXED),
    "volume": Problem("DHW", (30, 40, 50), (3, 3, 3), padding=1, pad_mode=("edge", "constant", "reflect")),
}


@pytest.fixture
def fast_paths_only(monkeypatch):
    dispatch.forget_plans()
    monkeypatch.delattr(general, "program")
    monkeypatch.delattr(paths, "general_launch")


@pytest.mark.parametrize("name", REAL_SIZES)
def test_real_sizes_take_fast_paths(rng, compiled_backend, fast_paths_only, name):
    for operation in OPERATIONS:
        check(rng, operation, REAL_SIZES[name], compiled_backend)


@pytest.mark.parametrize("name", REAL_SIZES)
def test_real_sizes_are_planned_on_a_gpus_fast_paths(rng, monkeypatch, fast_paths_only, name):
    monkeypatch.setenv("NUMCOL_SIMULATE", "9.0")
    launched = []
    monkeypatch.setattr(SimulatedGpu, "execute", lambda *call: launched.append(SimulatedGpu.prepare(*call)))
    problem = REAL_SIZES[name]
    for operation in OPERATIONS:
        launched.clear()
        factors = problem.factors(rng, operation)
        getattr(numcol, operation)(*factors, backend="simulator", **problem.keywords(operation))
        assert len(launched) >= 2


def test_long_steps_copy_only_the_taps(compiled_backend):
    far = 10**12
    options = {"padding": far, "pad_mode": ("constant", "edge"), "pad_value": 9, "backend": compiled_backend}
    image, one = np.float32([[1, 2], [3, 4]]), np.ones((1, 1), np.float32)
    assert numcol.conv(image, one, stride=far, **options).tolist() == [[9, 9, 9], [1, 1, 2], [9, 9, 9]]
    result = numcol.conv(image, np.ones((3, 3), np.float32), dilation=far, **options)
    assert result.tolist() == [[58, 59], [64, 65]]


def test_wide_padding_of_many_channels_takes_bounded_memory():
    """The whole padded image would take 370 MB."""
    image, weight = np.ones((1, 1, 1, 256), np.float32), np.ones((1, 1, 1, 256), np.float32)
    options = {"padding": 300, "layout": "NHWC", "pad_mode": ("wrap", "constant"), "pad_value": 2}
    numcol.conv(image, weight, **options)
    tracemalloc.start()
    try:
        result = numcol.conv(image, weight, **options)
        assert tracemalloc.get_traced_memory()[1] < 80e6
    finally:
        tracemalloc.stop()
    assert (result[0, :, :, 0] == np.where(np.arange(601) == 300, 256, 512)).all()
