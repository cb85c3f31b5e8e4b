"""Planning a convolution stays cheap: it is counted in command lists, of about a millisecond each."""

import dataclasses
import threading
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import numcol
from numcol.cpu.conv.common import packing, schedule
from numcol.cpu.conv.direct import amx, dynamic_tiles, sizing, tiles
from numcol.cpu.conv.direct import planner as direct
from numcol.runtime import dispatch
from numcol.runtime.arrays import HOST
from tests.support import conv_checks
from tests.support.cases import PAD_MODES, assert_same_bits, pick
from tests.support.conv_problems import Problem, random_values
from tests.support.cpu.conv import LANES, check, layer, placed, tuned
from tests.support.differential.arena import Arena

pytestmark = pytest.mark.usefixtures("afresh")
GENERAL = packing.by_algorithm


@pytest.fixture
def afresh(monkeypatch):
    """With no plans kept, and no general kernel to fall back on."""
    monkeypatch.setattr(packing, "by_algorithm", None)
    monkeypatch.setattr(direct, "_layers", {})
    dispatch.forget_plans()
    with numcol.use_backend("cpu"):
        yield
    dispatch.forget_plans()


def spy(monkeypatch, kind, name):
    calls, method = [], getattr(kind, name)
    monkeypatch.setattr(kind, name, lambda *arguments: calls.append(arguments) or method(*arguments))
    return calls


@pytest.fixture
def written(monkeypatch):
    return spy(monkeypatch, schedule.Commands, "__init__")


@pytest.mark.parametrize("along", LANES)
def test_a_new_size_gets_the_same_bits_from_dynamic_tiles(rng, monkeypatch, along):
    served = spy(monkeypatch, dynamic_tiles.DynamicTile, "runner")
    for _ in range(14):
        problem, operation = (
            layer(
                rng,
                1_000_000,
                pad_mode="constant",
                kernel=pick(rng, [(3, 3), (1, 1), (3,)]),
                filters=pick(rng, [1, 16]),
            ),
            pick(rng, ["conv", "conv", "conv_transpose"]),
        )
        longer = dataclasses.replace(problem, batch=2, size=tuple(size + 3 for size in problem.size))
        bias, dtype = (
            random_values(rng, problem.bias_shape(operation)),
            pick(rng, ["float32", "float32", "float16"]),
        )
        values = [*problem.factors(rng, operation), bias][: pick(rng, [2, 3])]
        options = {"dtype": dtype, "epilogue": pick(rng, [None, "relu"])}
        call, seed, image = getattr(numcol, operation), rng.integers(1 << 30), placed(rng, values[0])
        with tuned(np.random.default_rng(seed), along=LANES[along]):
            call(longer.factors(rng, operation)[0], *values[1:], **longer.keywords(operation), **options)
            dynamic = call(image, *values[1:], **problem.keywords(operation), **options)
        with tuned(np.random.default_rng(seed), along=LANES[along]):
            assert_same_bits(
                dynamic, call(image, *values[1:], **problem.keywords(operation), **options), problem
            )
        exact, slack = conv_checks.expect(operation, *values, **problem.keywords(operation))
        conv_checks.assert_close(
            dynamic, np.maximum(exact, 0) if options["epilogue"] else exact, slack, problem
        )
    assert len(served) >= 5


NETWORK = {
    "dense": Problem("NHWC", (), (3, 3), 20, 32, padding=1),
    "planes": Problem("NCHW", (), (3, 3), 5, 40, stride=2, padding=1),
    "stem": Problem("NHWC", (), (7, 7), 3, 16, stride=2, padding=3),
    "pointwise": Problem("NHWC", (), (1, 1), 70, 16, groups=2),
    "shortcut": Problem("NHWC", (), (1, 1), 16, 17, stride=2),
    "depthwise": Problem("NHWC", (), (3, 3), groups=32, padding=1),
    "strided depthwise": Problem("NCHW", (), (5, 5), groups=32, stride=2, padding="full", flip=True),
    "strided depthwise in place": Problem("NHWC", (), (3, 3), groups=32, stride=2, padding=1),
    "dilated depthwise": Problem("NHWC", (), (3, 3), groups=32, stride=2, dilation=2, padding=2),
    "dilated column": Problem("NHWC", (), (3, 1), groups=32, stride=2, dilation=2, padding="same"),
    "ragged depthwise": Problem("NHWC", (), (3, 3), groups=37, stride=2, padding=1),
    "column": Problem("NHWC", (), (3, 1), groups=32, padding="same"),
    "windows in the padding": Problem("NHWC", (), (2, 3), 4, 16, dilation=5, padding=12),
    "head": Problem("NCHW", (), (3, 3), 40, 2, padding=1),
}


@pytest.mark.parametrize("problem", NETWORK.values(), ids=NETWORK)
def test_one_layer_at_many_sizes(rng, monkeypatch, problem):
    """Amid guard bands, which the scratch memory has too."""
    served = spy(monkeypatch, dynamic_tiles.DynamicTile, "runner")
    monkeypatch.setattr(sizing, "_DYNAMIC_WINDOWS", 20)
    monkeypatch.setattr(direct, "_MOST_DYNAMIC_FORMS", 1)
    weight, bias = (random_values(rng, shape) for shape in (problem.weight_shape, problem.bias_shape("conv")))
    sizes = [(6, 6), (2, 2), (1, 33), (33, 1), *rng.integers(7, 30, (6, 2)).tolist()]
    with tuned(rng):
        for size in sizes:
            shape = dataclasses.replace(problem, size=tuple(size), batch=pick(rng, [1, 1, 3])).image_shape
            exact, slack = conv_checks.expect(
                "conv", image := random_values(rng, shape), weight, bias, **problem.options
            )
            with monkeypatch.context() as patch:
                arena = Arena(rng, HOST, patch)
                out = arena.out(exact.shape, np.float32)
                result = numcol.conv(arena.place(image), weight, bias, out=out, **problem.options)
                conv_checks.assert_close(arena.settle(result), exact, slack, problem)
    assert served


@pytest.mark.parametrize("pad_mode", ["constant", "reflect"])
@pytest.mark.parametrize("name", ["dense", "planes", "head"])
def test_a_function_and_a_pad_mode_at_a_new_size(rng, monkeypatch, name, pad_mode):
    served = spy(monkeypatch, dynamic_tiles.DynamicTile, "runner")
    for size, dtype in ((9, 9), "float32"), ((21, 30), "float32"), ((9, 9), "float16"), ((8, 30), "float16"):
        problem = dataclasses.replace(NETWORK[name], size=size, pad_mode=pad_mode)
        values = *problem.factors(rng, "conv"), random_values(rng, problem.bias_shape("conv"))
        residual = random_values(rng, problem.result_shape)
        options = {"epilogue": added, "operands": (residual,), "dtype": dtype, **problem.options}
        first, *_, last = (numcol.conv(*values, **options) for _ in range(direct._DYNAMIC_CALLS + 1))
        assert_same_bits(first, last, problem)
        exact, slack = conv_checks.expect("conv", *values, **problem.options)
        conv_checks.assert_close(first, exact + residual, slack + 1e-6, problem)
    assert served


def test_a_large_image_is_not_padded_to_save_planning(rng, monkeypatch):
    monkeypatch.setattr(direct, "_MOST_COPIED_BYTES", 10_000)
    copies = spy(monkeypatch, direct.padded_copy, "with_copy")
    for size, total in ((5, 5), 0), ((6, 7), 1), ((20, 20), 1):
        problem = dataclasses.replace(NETWORK["dense"], size=size, pad_mode="edge")
        conv_checks.check(rng, "conv", problem, "cpu")
        assert len(copies) == total


def added(value, residual):
    return value + residual


def test_new_sizes_share_their_command_lists_until_one_recurs(rng, written):
    weight = random_values(rng, (32, 16, 3, 3))
    sizes = rng.permutation(400)[:40, None] // [20, 1] % 20 + 40
    for size in sizes:
        numcol.conv(image := random_values(rng, (1, 16, *size)), weight, padding=1)
    assert (before := len(written)) < 30
    results = [numcol.conv(image, weight, padding=1) for _ in range(10)]
    assert len(written) > before
    assert_same_bits(results[0], results[-1])


CLIFFS = {
    "long stride": Problem("NCHW", (512, 512), (256, 256), 2, 3, stride=256),
    "long stride, overlapping": Problem("NHWC", (100, 90), (33, 32), 2, 3, stride=16, padding=5, flip=True),
    "dilation": Problem("NHWC", (260, 250), (3, 3), 16, 32, dilation=100, padding=100),
    "dilation in planes": Problem("NCHW", (260, 250), (3, 3), 16, 32, dilation=100, padding=100),
    "mirrored dilation": Problem(
        "NCHW", (260, 250), (3, 3), 16, 32, dilation=100, padding=100, pad_mode="reflect"
    ),
    "many taps": Problem("W", (3000,), (4001,), padding="same", pad_mode="reflect"),
    "many mirrors": Problem("W", (3,), (4001,), padding=2010, pad_mode="symmetric"),
    "volume": Problem("NDHWC", (20, 20, 20), (5, 5, 5), 16, 16, padding=2),
}


@pytest.mark.parametrize("operation", ["conv", "conv_grad_image", "conv_grad_weight"])
@pytest.mark.parametrize("problem", CLIFFS.values(), ids=CLIFFS)
def test_cliffs(rng, written, operation, problem):
    """On integers, whose sums are exact, each is the adjoint of the others and agrees with the columns."""
    shapes = problem.image_shape, problem.weight_shape, problem.result_shape
    image, weight, grad = (rng.integers(-2, 3, shape).astype(np.float32) for shape in shapes)
    first, second, third = {
        "conv": (image, weight, grad),
        "conv_grad_image": (grad, weight, image),
        "conv_grad_weight": (grad, image, weight),
    }[operation]
    result = getattr(numcol, operation)(first, second, **problem.keywords(operation))
    assert len(written) <= 60
    steps = {
        name: problem.options[name]
        for name in ("stride", "padding", "dilation", "pad_mode", "flip", "layout")
    }
    cols = numcol.im2col(
        image, problem.kernel, order="(C K) (N L)" if problem.layout[1:2] == "C" else "(K C) (N L)", **steps
    )
    sums = weight.reshape(problem.filters, -1) @ cols
    assert np.sum(result * third, dtype=float) == np.sum(
        (sums.T if problem.layout[-1] == "C" else sums).ravel() * grad.ravel(), dtype=float
    )


@pytest.mark.parametrize("operation", ["conv", "conv_grad_image", "conv_grad_weight"])
def test_wide_dilation_and_padded_copies(rng, monkeypatch, operation):
    for index in range(14):
        monkeypatch.setattr(schedule, "_QUICK_KINDS", 1000 * (index % 2))
        dilation = pick(rng, [1, 9, 20, 70])
        problem = layer(
            rng,
            300_000,
            kernel=(3, 3),
            filters=pick(rng, [1, 16]),
            dilation=dilation,
            padding="same",
            pad_mode=pick(rng, ("constant",) * 4 + PAD_MODES),
        )
        with tuned(rng):
            check(rng, operation, problem)


SPOILED = {
    "dense": Problem("NHWC", (20, 21), (3, 3), 16, 32, padding=1),
    "few windows": Problem("NHWC", (7, 7), (3, 3), 128, 64, padding=1),
    "depthwise": Problem("NHWC", (20, 21), (3, 3), groups=32, padding=1),
    "photo": Problem("HW", (40, 300), (7, 7), padding=3),
    "strided": Problem("NCHW", (41, 90), (5, 5), 2, 2, stride=2, padding=2, flip=True),
    "wide": Problem("NHWC", (20, 21), (11, 11), 16, 2, padding=5),
}


@pytest.mark.parametrize("operation", ["conv", "conv_grad_image"])
@pytest.mark.parametrize("problem", SPOILED.values(), ids=SPOILED)
def test_weights_that_are_not_finite_stay_on_the_tiles(rng, operation, problem):
    for values in [np.inf], [np.nan], [], [np.inf, -np.inf], []:
        first, weight = problem.factors(rng, operation)
        weight.flat[rng.integers(weight.size, size=len(values))] = values
        result = getattr(numcol, operation)(first, weight, **problem.keywords(operation))
        conv_checks.assert_close(
            result, *conv_checks.expect(operation, first, weight, **problem.keywords(operation))
        )


@pytest.mark.parametrize("along", ["filters", "groups"])
def test_weights_that_are_not_finite_amid_much_padding(rng, monkeypatch, along):
    monkeypatch.setattr(packing, "by_algorithm", GENERAL)
    for count in 1, 1, 2, 2, 3, 30:
        problem = Problem(
            "NHWC",
            (9, 8),
            (3, 3),
            3,
            17,
            2,
            19,
            stride=pick(rng, [1, 2]),
            dilation=6,
            padding=6,
            flip=count == 2,
        )
        values = *problem.factors(rng, "conv"), random_values(rng, problem.bias_shape("conv"))
        values[1].flat[rng.integers(values[1].size, size=count)] = np.inf
        with tuned(rng, along=LANES[along]):
            result = numcol.Conv(*values[1:], **problem.options)(values[0])
        conv_checks.assert_close(result, *conv_checks.expect("conv", *values, **problem.options), problem)


@pytest.mark.parametrize("platform", ["darwin", "win32"])
def test_only_linux_is_asked_for_amx(monkeypatch, platform):
    with monkeypatch.context() as patch:
        patch.setattr(amx.host, "FEATURES", {"amx-int8", "amx-bf16"})
        patch.setattr(amx.host, "VECTOR_BYTES", 64)
        patch.setattr(amx.ctypes, "CDLL", None)
        patch.setattr(amx.sys, "platform", platform)
        available = amx.is_available.__wrapped__()
    assert not available


@pytest.mark.parametrize("along", LANES)
def test_two_threads_may_plan_the_same_dynamic_tile(rng, monkeypatch, along):
    """Each has a table of its own, which must not point into the other's."""
    both_missed, in_turn, plan = (
        threading.Barrier(2, timeout=60),
        threading.Lock(),
        tiles.Planner._dynamic_tile,
    )

    def racing(*arguments):
        both_missed.wait()
        with in_turn:
            return plan(*arguments)

    monkeypatch.setattr(tiles.Planner, "_dynamic_tile", racing)
    first = Problem("NHWC", (20, 20), (3, 3), 2, 3)
    _, weight = factors = first.factors(rng, "conv")
    images = random_values(rng, (2, 1, 41, 40, 2))
    with tuned(rng, along=LANES[along]), ThreadPoolExecutor(2) as pool:
        numcol.conv(*factors, layout="NHWC")
        results = [*pool.map(lambda image: numcol.conv(image, weight, layout="NHWC"), images)]
    for image, result in zip(images, results, strict=True):
        conv_checks.assert_close(result, *conv_checks.expect("conv", image, weight, layout="NHWC"), along)
