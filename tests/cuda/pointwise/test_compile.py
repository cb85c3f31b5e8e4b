"""The kernels between a network's convolutions assemble, and move dense arrays 16 bytes at a time."""

import re

import numpy as np
import pytest

from numcol.cuda.twins.gpus import GPUS
from numcol.ops.normalize.operation import Mean, MeanSpec, Normalize, NormalizeSpec
from numcol.ops.pointwise.operation import Pointwise, PointwiseSpec
from numcol.runtime import dispatch
from tests.conftest import SIMULATING
from tests.support.cuda.window_launches import launches_of
from tests.support.pointwise import AFFINE, BF16, F16, F32

pytest.importorskip("numba_cuda")
pytestmark = pytest.mark.skipif(SIMULATING, reason="the simulator replaces the compiler")


@pytest.mark.parametrize(
    ("kind", "spec", "shape", "dtype", "gpu", "names"),
    [
        (Pointwise, PointwiseSpec(AFFINE[0]), (128, 3136, 64), BF16, "7.5", ["vectors"]),
        (Mean, MeanSpec((1,)), (128, 49, 1152), F16, "8.0", ["moments"]),
        (Normalize, NormalizeSpec((1,), 1e-6, AFFINE[0]), (3136, 96), F16, "9.0", ["rows"]),
        (Normalize, NormalizeSpec((1,), 1e-6, AFFINE[0]), (64, 4096), F32, "12.0", ["rows"]),
        (
            Normalize,
            NormalizeSpec((1,), 1e-5, AFFINE[0]),
            (2, 96**3, 32),
            F16,
            "9.0",
            ["moments"] * 2 + ["vectors"],
        ),
    ],
)
def test_they_compile_and_assemble(kind, spec, shape, dtype, gpu, names):
    from numcol.cuda.runtime import toolchain

    def call(source, backend):
        operands = [] if kind is Mean else [np.empty(shape[-1], F32)] * 2
        dispatch.run(kind, spec, [source, *operands], None, None, backend)

    variants, capability = (
        [launch.variant for launch in launches_of(call, shape, dtype, gpu=gpu)],
        GPUS[gpu].capability,
    )
    assert [variant.name for variant in variants] == names
    for variant in variants:
        ptx = toolchain.to_ptx(variant.build(), capability, variant.table_words)
        assert toolchain.assemble(ptx, capability).startswith(b"\x7fELF")
        assert not re.search(r"\b(atom|red)\.|\b(div|rem)\.[su]64|\.local", ptx)
        assert variant is not variants[0] or "ld.global.v4" in ptx
        assert variant.name == "moments" or "st.global.v4" in ptx
