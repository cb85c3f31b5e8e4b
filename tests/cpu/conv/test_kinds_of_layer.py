"""Kinds of layer that have a way of their own through the CPU's tiles."""

import numpy as np
import pytest

import numcol
from numcol.cpu.conv.common import channels_last, elementwise
from numcol.cpu.conv.common.configs import ALONG_FILTERS, ALONG_GROUPS, ALONG_PIXELS
from numcol.cpu.conv.direct import depthwise, indirection, interleaved, sizing, tiles
from numcol.cpu.conv.direct import planner as direct
from numcol.cpu.conv.weight_gradient import depthwise as depthwise_gradient
from numcol.cpu.conv.weight_gradient import planner as weight_gradient
from tests.support import conv_checks
from tests.support.cases import pick
from tests.support.conv_problems import Problem, random_values
from tests.support.cpu.conv import check, layer, placed, tuned


def results_of(monkeypatch, owner, name):
    results, function = [], getattr(owner, name)

    def recorded(*arguments):
        results.append(function(*arguments))
        return results[-1]

    monkeypatch.setattr(owner, name, recorded)
    return results


def check_spoiled(rng, operation, problem, factor):
    """With an infinity or a NaN in one factor, half of the time in a corner, beside the padding."""
    values, keywords = problem.factors(rng, operation), problem.keywords(operation)
    place = pick(rng, [0, -1, *rng.integers(values[factor].size, size=2)])
    values[factor].flat[place] = pick(rng, [np.inf, np.nan])
    result = getattr(numcol, operation)(*values, **keywords)
    conv_checks.assert_close(result, *conv_checks.expect(operation, *values, **keywords), problem)


def depthwise_layer(rng, kernel, stride):
    size, groups = (pick(rng, [1, 4, 9]), int(rng.integers(1, 45))), pick(rng, [16, 19, 37, 48])
    padding = pick(rng, ["same", "same_lower", "full"])
    return Problem("NHWC", size, kernel, 1, 1, pick(rng, [1, 2]), groups, stride=stride, padding=padding)


@pytest.mark.parametrize(("kernel", "stride"), [((3, 3), 1), ((3, 3), 2), ((2, 9), 1)])
@pytest.mark.parametrize("operation", ["conv", "conv_grad_image", "conv_grad_weight"])
def test_depthwise(rng, monkeypatch, operation, kernel, stride):
    owner = depthwise_gradient._Multiplier if operation == "conv_grad_weight" else depthwise.Multiplier
    pieces = results_of(monkeypatch, owner, "_pieces")
    for index in range(12):
        with tuned(rng, along=ALONG_GROUPS):
            check(rng, operation, problem := depthwise_layer(rng, kernel, stride))
            check_spoiled(rng, operation, problem, index % 2)
    assert {1, 2} <= set(map(len, pieces))


@pytest.mark.parametrize("filters", [69, 85])
def test_ragged_filters_get_their_epilogue_once(rng, monkeypatch, filters):
    overlaps = results_of(monkeypatch, tiles.Planner, "_can_overlap")
    for _ in range(6):
        problem = layer(
            rng, layout="NHWC", kernel=(3, 3), groups=pick(rng, [1, 2]), channels=4, filters=filters
        )
        values = *problem.factors(rng, "conv"), random_values(rng, problem.bias_shape("conv"))
        exact, slack = conv_checks.expect("conv", *values, **problem.options)
        with tuned(rng, along=ALONG_FILTERS):
            result = numcol.conv(*(placed(rng, each) for each in values), epilogue="tanh", **problem.options)
        conv_checks.assert_close(result, np.tanh(exact), slack + 1e-6, problem)
    assert any(overlaps)


@pytest.mark.parametrize("layout", ["NCHW", "NHWC"])
def test_a_tile_makes_all_the_phases_of_a_transpose(rng, monkeypatch, layout):
    runners = results_of(monkeypatch, interleaved.Planner, "runner")
    for _ in range(12):
        stride, kernel = pick(rng, [(2, 3), (2, 2), (2, 4), (3, 5), ((1, 2), 3)])
        problem = layer(
            rng, layout=layout, kernel=(kernel,) * 2, stride=stride, dilation=1, pad_mode="constant"
        )
        with tuned(rng, along=pick(rng, [ALONG_FILTERS, ALONG_FILTERS, ALONG_GROUPS])):
            check(rng, pick(rng, ["conv_transpose", "conv_grad_image"]), problem)
            check_spoiled(rng, "conv_grad_image", problem, 1)
    assert len(runners) >= 6


@pytest.mark.parametrize("operation", ["conv", "conv_grad_image"])
def test_padding_that_is_skipped_along_some_axes(rng, monkeypatch, operation):
    clipped = results_of(monkeypatch, indirection, "clipped_axes")
    for index in range(6):
        problem = Problem(pick(rng, ["NCHW", "NHWC"]), (7, 12), (3, 5), 20, 17, padding=(1, 2))
        with tuned(rng, along=ALONG_FILTERS), pytest.MonkeyPatch.context() as patch:
            patch.setattr(indirection, "_MOST_REGIONS", 4)
            patch.setattr(direct, "_FEW_WINDOWS", 1000 * (index % 2))
            check(rng, operation, problem)
            check_spoiled(rng, operation, problem, 1)
    assert 2 in clipped


def test_few_pixels_in_planes_are_transposed_once(rng, monkeypatch):
    copies = results_of(monkeypatch, channels_last, "with_copy")
    for kernel, stride, padding in (1, 1, 0), (1, 2, 0), (1, 2, 1), (3, 2, 1):
        problem = Problem("NCHW", (7, 6), (kernel,) * 2, 40, 200, 2, stride=stride, padding=padding)
        with tuned(rng, along=ALONG_FILTERS), pytest.MonkeyPatch.context() as patch:
            patch.setattr(direct, "_FEW_WINDOWS", 1000)
            patch.setattr(sizing, "_SMALL_WEIGHT_BYTES", 1)
            check(rng, "conv", problem)
    assert len(copies) >= 3


def test_short_sums_are_written_into_planes(rng, monkeypatch):
    in_place = results_of(monkeypatch, indirection.PixelMultiplier, "_writes_in_place")
    for width in 64, 127, 130, 200, 5:
        problem = Problem("NCHW", (3, width), (3, 3), 2, 35, 2, padding=1)
        with tuned(rng), pytest.MonkeyPatch.context() as patch:
            patch.setattr(sizing, "_SUMS_BYTES", 1 << 20)
            check(rng, "conv", problem)
    assert set(in_place) == {False, True}


@pytest.mark.parametrize("layout", ["NCHW", "NHWC"])
def test_many_channels_into_few_filters(rng, monkeypatch, layout):
    chunks = results_of(monkeypatch, sizing, "_chunk_channels")
    swaps = results_of(monkeypatch, weight_gradient, "_along_channels")
    for index in range(6):
        problem = layer(
            rng,
            layout=layout,
            kernel=(3, 3),
            groups=1,
            channels=150,
            filters=2,
            stride=1,
            dilation=1 + index % 2,
            pad_mode="constant",
        )
        with tuned(rng, along=ALONG_PIXELS):
            check(rng, "conv", problem)
        with tuned(rng):
            check(rng, "conv_grad_weight", problem)
            check_spoiled(rng, "conv_grad_weight", problem, index % 2)
    assert swaps
    assert max(chunks) < (150,)


def test_the_weight_gradient_of_patches_in_planes(rng):
    for kernel, stride in (4, 4), (3, 5):
        with tuned(rng, along=ALONG_FILTERS):
            check(rng, "conv_grad_weight", Problem("NCHW", (21, 30), (kernel,) * 2, 3, 20, 2, stride=stride))


@pytest.mark.parametrize("count", [2, 3])
def test_a_few_channels_are_zipped_and_unzipped(rng, monkeypatch, count):
    kernels = results_of(monkeypatch, elementwise, "_zipper")
    for width in 3, 16, 45:
        for layout, along in ("NCHW", ALONG_FILTERS), ("NHWC", ALONG_PIXELS):
            with tuned(rng, along=along):
                check(rng, "conv", Problem(layout, (4, width), (2, 2), count, count, 2))
    assert len({kernel.address for kernel in kernels}) >= 2
