"""A filter that is rectified into bytes: the assembler must not make one instruction of the two."""

import re

import numpy as np
import pytest

import numcol
from numcol.cuda.simulator import SimulatedGpu
from numcol.runtime import dispatch
from tests.conftest import SIMULATING

EPILOGUES = {"named": "relu", "a function": lambda value: value if value > 0 else 0.0}
TAPS = np.float32([-1, 3, -1])
FILTERS = {
    "dense": lambda image, **options: numcol.conv(image, np.outer(TAPS, TAPS), **options),
    "separable": lambda image, **options: numcol.conv_separable(image, (TAPS, TAPS), **options),
}
every_case = pytest.mark.parametrize(("name", "epilogue"), [("dense", "named"), ("separable", "a function")])


@every_case
def test_its_values(rng, backend, simulated, name, epilogue):
    image = rng.integers(0, 80, (6, 18) if simulated else (514, 1026), np.uint8)
    exact = np.lib.stride_tricks.sliding_window_view(image, (3, 3)) @ TAPS @ TAPS
    result = FILTERS[name](image, epilogue=EPILOGUES[epilogue], dtype=np.uint8, backend=backend)
    assert np.array_equal(result, exact.clip(0, 255))


@every_case
@pytest.mark.skipif(SIMULATING, reason="the simulator replaces the compiler")
def test_an_addition_comes_before_each_rounding(monkeypatch, request, name, epilogue):
    pytest.importorskip("numba_cuda")
    from numcol.cuda.runtime import toolchain

    launches = []
    monkeypatch.setenv("NUMCOL_SIMULATE", "9.0")
    monkeypatch.setattr(SimulatedGpu, "execute", lambda self, launch, addresses: launches.append(launch))
    request.addfinalizer(dispatch.forget_plans)
    image = np.zeros((514, 1026), np.uint8)
    FILTERS[name](image, epilogue=EPILOGUES[epilogue], dtype=np.uint8, backend="simulator")
    variant = launches[-1].variant
    ptx = toolchain.to_ptx(variant.build(), (9, 0), variant.table_words)
    sums = set(re.findall(r"add\.rn\.f32 (%\w+),", ptx))
    moves = dict(re.findall(r"mov\.b32\s+(%\w+), (%\w+);", ptx))
    rounded = {moves.get(each, each) for each in re.findall(r"cvt\.rni\.s32\.f32 %\w+, (%\w+);", ptx)}
    assert "cvt.pack.sat.u8" in ptx and rounded and rounded <= sums
    assert toolchain.assemble(ptx, (9, 0))
