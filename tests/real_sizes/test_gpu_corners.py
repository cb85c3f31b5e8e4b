"""Where the GPU's planners turn away from their usual kernels: what random draws seldom meet."""

import numpy as np
import pytest
import torch
from numpy.lib.stride_tricks import as_strided

import numcol
from numcol.core.axes import contiguous_strides
from numcol.cuda.simulator import SimulatedGpu
from tests.support.cases import Case
from tests.support.conv_problems import Problem
from tests.support.real_sizes import tensors
from tests.support.real_sizes.calls import Columns, Convolutions, Usage

on_gpus = pytest.mark.parametrize("place", ["simulated 9.0", "cuda"], indirect=True)
STEPPED = ("dense", "dense", "dense", "stepped")


@on_gpus
@pytest.mark.parametrize(
    ("case", "styles"),
    [
        (Case((1,), (3,), "W", padding=1), Usage.styles),
        (Case((70,), (1,), "W"), Usage.styles),
        (Case((4,), (1,), "W", padding=1), STEPPED),
    ],
)
def test_columns(place, case, styles, rng):
    Columns(rng, case, Usage("float16", styles=styles, fresh=False), place).run()


@on_gpus
def test_six_padded_axes(place):
    cols = numcol.im2col(np.full((1,) * 6, 7), (1,) * 6, stride=99, padding=99, backend=place.backend)
    assert cols.tolist() == [[7 * (window == 3**6 // 2) for window in range(3**6)]]


@on_gpus
def test_too_much_padding_for_shared_taps(place, rng):
    problem = Problem("NHWC", (2, 3), (2, 3), 16, 16, dilation=(1, 4), padding=(0, (0, 130)))
    Convolutions(rng, problem, Usage("float16", operations=["conv"]), place).run()


@on_gpus
@pytest.mark.parametrize("depth", [2, 9], ids=["not direct", "not tiles"])
def test_the_general_kernel_takes_a_long_axis(place, depth, rng):
    pixel, weight, grad = (
        tensors.draw_values(rng, shape, torch.float32, place.device).float()
        for shape in ((1, depth, 1), (depth, depth, 1), (1, depth, 2))
    )
    image, options = pixel.expand(1, depth, 2**31), {"stride": 2**30, "backend": place.backend}
    expected = (weight[..., 0] * pixel[0].T).sum(1)
    assert numcol.conv(image, weight, **options).tolist() == [[[each, each] for each in expected.tolist()]]
    assert numcol.conv_grad_weight(grad, image, weight.shape, **options).equal(
        grad[0].sum(1)[:, None, None] * pixel
    )


@on_gpus
def test_so_many_splits_that_threads_share_them(place, rng):
    problem = Problem("NCW", (40_001,), (40_000,))
    Convolutions(rng, problem, Usage(operations=["conv"]), place).run()


@on_gpus
def test_sums_of_nothing(place):
    bias = np.arange(12, dtype="float16")
    result = numcol.conv(
        np.ones((2, 0, 5), "float16"), np.ones((12, 0, 3), "float16"), bias, backend=place.backend
    )
    np.testing.assert_array_equal(result, np.broadcast_to(bias[:, None], (2, 12, 3)))
    grad = numcol.conv_grad_weight(np.ones((0, 12, 3)), np.ones((0, 9, 5)), (12, 9, 3), backend=place.backend)
    np.testing.assert_array_equal(grad, np.zeros((12, 9, 3)))


@pytest.mark.parametrize(
    ("operation", "case", "step", "kernel"),
    [
        ("im2col", Case((9,), (2,), "W", stride=2**30), 1, "general"),
        ("im2col", Case((13371, 13375), (13371, 13371), "HW", (1, 13372), 1, order="(K L)"), 1, "tiles"),
        ("col2im", Case((9,), (2,), "W", stride=2**30), 1, "general"),
        ("col2im", Case((2, 9), (2,), "NW"), 2**28, "boxes"),
        ("col2im", Case((2**26, 2**26), (2,), "NW"), 1, "general"),
    ],
)
def test_indices_past_32_bits_go_to_other_kernels(operation, case, step, kernel, monkeypatch):
    """As planned, on arrays that have no memory: tests/ops/columns/test_huge.py runs real ones."""
    planned, halves = [], np.empty(512, np.float16)
    monkeypatch.setenv("NUMCOL_SIMULATE", "9.0")
    monkeypatch.setattr(SimulatedGpu, "execute", lambda self, launch, addresses: planned.append(launch))
    sign = 1 if operation == "im2col" else -1  # the source runs backwards, away from the target
    image = as_strided(halves[256 - 8 * sign :], case.shape, contiguous_strides(case.shape, -2 * sign))
    cols = as_strided(
        halves[256 + 8 * sign :], case.cols_shape, contiguous_strides(case.cols_shape, 2 * step * sign)
    )
    if operation == "im2col":
        numcol.im2col(image, out=cols, backend="simulator", **case.options)
    else:
        numcol.col2im(cols, case.shape, out=image, backend="simulator", **case.options)
    assert [launch.variant.name.removeprefix(f"{operation}_") for launch in planned] == [kernel]
