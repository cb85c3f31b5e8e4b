"""Algorithms from outside the package run on every backend, through `program` alone."""

from typing import NamedTuple

import numpy as np
import pytest

from numcol.cuda import backend as cuda_backend
from numcol.cuda import paths, simulator
from numcol.cuda.runtime import toolkit
from numcol.jit import cache
from numcol.ops.algorithm import Array, LoopNest
from numcol.ops.program import FIRST_OPERAND, IMAGE, RESULT
from numcol.runtime import selector
from tests.conftest import SIMULATING


class Sums(NamedTuple):
    source: np.ndarray
    result: np.ndarray
    length: int


def array(slot, values):
    return Array(slot, values.shape, values.strides, values.dtype)


def sum_one(index, source, result, length, factor, offset):
    row, column = index
    total = offset
    for tap in range(length):
        total += factor * source[row, column + tap]
    result[index] = total


def moving_sums(plan):
    offset = Array(FIRST_OPERAND, (), (), np.dtype(np.float32), scalar=True)
    arguments = array(IMAGE, plan.source), array(RESULT, plan.result), plan.length, np.float32(2), offset
    return [LoopNest(sum_one, plan.result.shape, arguments)]


def run(name, algorithm, plan):
    offset = np.array(0.5, np.float32)
    addresses = plan.source.ctypes.data, 0, plan.result.ctypes.data, 0, 0, offset.ctypes.data
    selector.load(name).program("moving_sums", plan, algorithm, 0).run(addresses, 0)


@pytest.mark.parametrize(("name", "rows"), [("cpu", 0), ("cpu", 3), ("cpu", 20_000), ("simulator", 3)])
def test_it_runs_on_any_strides_and_dtypes(name, rows, rng):
    source = rng.integers(-9, 9, (rows, 14)).astype(np.float16)[::-1, ::2]
    result = np.zeros((5, rows), np.float64).T
    run(name, moving_sums, Sums(source, result, 3))
    np.testing.assert_array_equal(result, 0.5 + 2 * (source[:, :-2] + source[:, 1:-1] + source[:, 2:]))


def test_the_simulator_stops_it_at_the_end_of_an_array():
    with pytest.raises(IndexError, match="outside its arrays"):
        run("simulator", moving_sums, Sums(np.zeros((1, 7), np.float32), np.zeros((1, 5), np.float32), 4))


def filling(value):
    """Its bodies differ in nothing that their names show."""

    def fill_one(index, result):
        result[index] = value

    return lambda plan: [LoopNest(fill_one, plan.result.shape, (array(RESULT, plan.result),))]


def test_it_never_meets_a_stale_kernel_on_the_cpu():
    plan = Sums(np.zeros(1), np.zeros(3), 1)
    for value in 1.0, 2.0:
        run("cpu", filling(value), plan)
        assert plan.result.tolist() == [value] * 3


@pytest.mark.skipif(SIMULATING, reason="the simulator replaces the compiler")
def test_it_compiles_for_the_gpu_without_the_disk_cache(monkeypatch):
    pytest.importorskip("numba_cuda")
    toolkit.installed()
    monkeypatch.delattr(cache, "read")
    monkeypatch.delattr(cache, "write")
    (nest,) = moving_sums(Sums(np.zeros((2, 7), np.float16), np.zeros((2, 5)), 3))
    variant = paths.general_launch(nest, simulator.LIMITS).variant
    assert cuda_backend.machine_code(variant, (9, 0)).startswith(b"\x7fELF")
