"""A whole operation in one file, which the package knows nothing of: a moving sum along each row."""

from typing import NamedTuple

import numpy as np
import pytest

from numcol.core.window import WindowSpec, window_dims
from numcol.interop import routing
from numcol.ops.algorithm import Array, LoopNest
from numcol.ops.halo import FromPixels, Halo
from numcol.ops.operation import Operation
from numcol.ops.program import IMAGE, RESULT


class MovingSumSpec(NamedTuple):
    width: int
    padding: int  # zeros at both ends


def sum_one_window(index, rows, sums, size, width, padding):
    row, window = index
    total = 0.0
    for pixel in range(max(window - padding, 0), min(window - padding + width, size)):
        total += rows[row, pixel]
    sums[row, window] = total


class MovingSum(Operation):
    name, Spec, arrays, linear = "moving_sum", MovingSumSpec, ("rows",), True

    def shape_rule(self, dtype):
        (rows,) = self.inputs
        (self.dim,) = window_dims(WindowSpec(self.spec.width, 1, self.spec.padding, 1), rows.shape[1:])
        return (rows.shape[0], self.dim.windows), rows.dtype

    def plan(self, placed):
        rows = Array(IMAGE, self.inputs[0].shape, placed[0].strides, self.dtype)
        return rows, Array(RESULT, self.shape, placed[1].strides, self.dtype), self.dim.size, *self.spec

    @staticmethod
    def algorithm(plan):
        return [LoopNest(sum_one_window, plan[1].shape, plan)]

    @staticmethod
    def adjoint(xp, spec, grad, inputs, needed):
        return [xp.apply(MovingSum, MovingSumSpec(spec.width, spec.width - 1 - spec.padding), grad)]

    def halo(self):
        axes = [("row",), ("pixel",)]
        return Halo(axes, axes, {"pixel": FromPixels(self.dim)}, self.spec._replace(padding=0))


@routing.public()
def moving_sum(rows, width, *, padding=0, out=None, backend=None):
    return routing.call(MovingSum, MovingSumSpec(width, padding), (rows,), None, out, backend)


def expected(rows, width, padding):
    padded = np.pad(rows, ((0, 0), (padding, padding)))
    return np.lib.stride_tricks.sliding_window_view(padded, width, 1).sum(-1)


@pytest.fixture
def rows(rng):
    return rng.integers(-9, 10, (4, 22)).astype(np.float64)[:, ::-2]


def test_it_runs_on_every_backend(rows, backend):
    np.testing.assert_array_equal(moving_sum(rows, 4, padding=1, backend=backend), expected(rows, 4, 1))
    wanted = expected(rows, 3, 1)
    assert moving_sum(rows, 3, padding=1, out=rows, backend=backend) is rows
    np.testing.assert_array_equal(rows, wanted)


def test_it_gets_the_dispatchers_checks(rows):
    with pytest.raises(ValueError, match=r"out must have shape \(4, 9\)"):
        moving_sum(rows, 3, out=rows)
    with pytest.raises(TypeError, match="rows is a masked array"):
        moving_sum(np.ma.array(rows), 3)


def test_pytorch_differentiates_maps_and_compiles_it(rows):
    torch = pytest.importorskip("torch")
    tensor = torch.tensor(rows.copy(), requires_grad=True)

    def call(given):
        return moving_sum(given, 4, padding=1)

    assert torch.autograd.gradcheck(call, tensor, check_forward_ad=True)
    assert torch.autograd.gradgradcheck(call, tensor)
    np.testing.assert_array_equal(torch.vmap(call)(tensor[None].detach())[0], expected(rows, 4, 1))
    compiled = torch.compile(call, backend="aot_eager", fullgraph=True)
    np.testing.assert_array_equal(compiled(tensor).detach(), expected(rows, 4, 1))
    assert set(torch.library.opcheck(torch.ops.numcol.moving_sum, (tensor, 4, 1, None)).values()) == {
        "SUCCESS"
    }


def test_dask_runs_it_block_by_block(rows):
    da = pytest.importorskip("dask.array")
    lazy = moving_sum(da.from_array(rows, chunks=(3, 4)), 5, padding=2)
    assert lazy.chunks == ((3, 1), (4, 4, 3))
    np.testing.assert_array_equal(lazy.compute(), expected(rows, 5, 2))
