"""Calls of the operations between a network's convolutions, on arrays amid guard bands."""

import numpy as np
import pytest

from numcol.core.dtypes import named
from numcol.cpu import backend as cpu
from numcol.cuda import paths
from numcol.jit.epilogue.formula import Formula, Step
from numcol.ops.operation import Placed, checked
from numcol.ops.program import FIRST_OPERAND
from numcol.runtime import arrays, dispatch, selector
from numcol.runtime.call import BackendCompiler

F32, F16, BF16 = map(named, ("float32", "float16", "bfloat16"))
ROUNDING = {F32: 2.0**-24, F16: 2.0**-11, BF16: 2.0**-8}
_GUARD = 64  # bytes

# Each with what it computes in float64.
COPY = Formula(1, ()), lambda x: x
LAST = Formula(2, ()), lambda x, y: y + np.zeros_like(x)
LEAKY = (
    Formula(1, (Step("constant", number=0.125), Step("mul", (0, 1)), Step("maximum", (0, 2)))),
    lambda x: np.where(x > 0, x, x / 8),
)
SCALED = Formula(2, (Step("mul", (0, 1)),)), lambda x, scale: x * scale
AFFINE_RELU = (
    Formula(3, (Step("mul", (0, 1)), Step("add", (3, 2)), Step("relu", (4,)))),
    lambda x, scale, shift: np.maximum(x * scale + shift, 0),
)
AFFINE = Formula(3, AFFINE_RELU[0].steps[:2]), lambda x, scale, shift: x * scale + shift
SUM_OF_EIGHT = (
    Formula(8, tuple(Step("add", (at, 6 + at if at > 1 else 0)) for at in range(1, 8))),
    lambda *terms: sum(terms),
)


def laid_out(values, dtype, order=None, gap=0, offset=0, reverse=False):
    """A copy amid NaNs. `order` has its axes, outermost first. `gap` elements follow each innermost run."""
    order = list(range(values.ndim) if order is None else order)
    shape = [values.shape[axis] for axis in order]
    wider = [*shape[:-1], shape[-1] + gap]
    size = int(np.prod(wider)) * dtype.itemsize
    block = np.full(size + offset * dtype.itemsize + 4 * _GUARD, 255, np.uint8)
    start = -block.ctypes.data % _GUARD + _GUARD + offset * dtype.itemsize
    copy = np.ndarray(wider, dtype, block, start)[..., : shape[-1]].transpose(np.argsort(order))
    copy = np.flip(copy) if reverse else copy
    copy[...] = values
    return copy


def scattered(rng, values, dtype):
    """In any layout, though often a plain one."""
    if rng.random() < 0.3:
        return laid_out(values, dtype)
    gap, offset = rng.choice([0, 0, 1, 8], 2)
    return laid_out(values, dtype, rng.permutation(values.ndim), gap, offset, rng.random() < 0.15)


def random_shape(rng, backend):
    """With one long axis, and up to three others."""
    if backend == "simulator" or rng.random() < 0.3:
        return rng.permutation([rng.choice([5, 8, 19, 40]), *rng.integers(1, 5, rng.integers(4))])
    others = rng.choice([1, 2, 3, 4, 8, 24, 49], rng.integers(4))
    return rng.permutation([min(rng.choice([64, 300, 1024, 9001, 70_000]), 2**21 // others.prod()), *others])


def _block_of(array):
    return array if array.base is None else _block_of(array.base)


def program_of(kind, spec, inputs, out, backend):
    operation = checked(kind, spec, tuple((each.shape, each.dtype, False) for each in inputs), out.dtype)
    assert operation.shape == out.shape
    placed = [Placed(each.strides, int(np.gcd(each.ctypes.data, 16))) for each in (*inputs, out)]
    chosen = selector.select(backend, arrays.view(out, "out"))
    return chosen, operation.program(BackendCompiler(chosen, 0), placed)


def run(kind, spec, inputs, out, backend):
    """As a compiled network would, with addresses alone. Nothing round `out` or the workspace may change."""
    chosen, program = program_of(kind, spec, inputs, out, backend)
    workspace = laid_out(np.full(program.workspace_bytes // 4, np.nan), F32)
    given = [*inputs, out, workspace]
    blocks = {id(block): block for block in map(_block_of, given)}
    before = {key: blocks[key].copy() for key in (id(_block_of(out)), id(_block_of(workspace)))}
    shifts = dict.fromkeys(blocks, 0)
    if not chosen.on_host:
        import torch

        mirrors = {
            key: torch.empty(block.nbytes + _GUARD, dtype=torch.uint8, device="cuda")
            for key, block in blocks.items()
        }
        for key, block in blocks.items():
            mirror = mirrors[key] = mirrors[key][block.ctypes.data % _GUARD :][: block.nbytes]
            shifts[key] = mirror.copy_(torch.from_numpy(block)).data_ptr() - block.ctypes.data
    *places, result, scratch = (each.ctypes.data + shifts[id(_block_of(each))] for each in given)
    addresses = [*places[:2], *[0] * (FIRST_OPERAND - 3 - len(places[:2])), result, 0, scratch, *places[2:]]
    program.run(addresses, 0)
    for key in before if not chosen.on_host else ():
        blocks[key][...] = mirrors[key].cpu().numpy()
    found = out.astype(np.float64)
    for array in out, workspace:
        block = _block_of(array)
        array[...] = (
            np.ndarray(
                array.shape,
                array.dtype,
                before[id(block)],
                array.ctypes.data - block.ctypes.data,
                array.strides,
            )
            if array.size
            else 0
        )
        assert np.array_equal(block, before[id(block)])
    return found


def wide(arrays):
    return [each.astype(np.float64) for each in arrays]


def assert_rounded(found, expected, dtype, error):
    """`error` is what the arithmetic may lose before the result is rounded."""
    np.testing.assert_allclose(found, expected, rtol=1.01 * ROUNDING[dtype], atol=error, equal_nan=True)


@pytest.fixture(params=["cpu", "simulator", "simulated 9.0", "cuda"])
def machine(request, monkeypatch):
    """The name of a backend. Only a simulated GPU has warps."""
    if request.param == "cuda":
        request.getfixturevalue("gpu")
    if request.param == "simulated 9.0":
        monkeypatch.setenv("NUMCOL_SIMULATE", "9.0")
        return "simulator"
    return request.param


@pytest.fixture
def plain_loops(monkeypatch):
    """Switches the fast paths off."""
    for table in cpu.PATHS, paths.PATHS:
        for name in "pointwise", "mean", "normalize":
            monkeypatch.setitem(table, name, [])
    dispatch.forget_plans()
    yield
    dispatch.forget_plans()
