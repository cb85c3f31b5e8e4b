"""The GPU kernels compile to PTX and assemble, which needs NVIDIA's compiler but no GPU."""

import re

import numpy as np
import pytest

from numcol import indexmath
from numcol.cuda.col2im_gather import Shape
from numcol.cuda.launch import Variant
from numcol.dtypes import Reduction, named
from tests.conftest import SIMULATING

pytestmark = pytest.mark.skipif(SIMULATING, reason="the simulator replaces the compiler")


def reduction(source, result, reduce="sum", weighted=False, accumulate=False):
    return Reduction(named(source), named(result), reduce, weighted, accumulate)


def gather(how, windows, border=indexmath.CONSTANT, pixels=8, parts=1, rotates=False, celled=False):
    shape = Shape(how, windows, (rotates,) * len(windows), border, pixels, parts, celled)
    return Variant("col2im_gather", (shape,), 500)


FLOAT32 = reduction("float32", "float32")
FAST = [
    *(Variant("im2col_tiles", (itemsize, itemsize in (2, 16)), 300) for itemsize in (1, 2, 4, 8, 16)),
    Variant("im2col_vectors", (2, indexmath.CONSTANT), 100),
    Variant("im2col_vectors", (6, indexmath.REFLECT), 100),
    gather(FLOAT32, ((3, 1, 1),) * 2, celled=True),
    gather(
        reduction("float16", "float16", "mean", weighted=True),
        ((7, 2, 1),) * 2,
        pixels=2,
        parts=8,
        rotates=True,
    ),
    gather(reduction("bfloat16", "float8_e4m3fn", "max"), ((2, 3, 2),) * 3, indexmath.WRAP),
    gather(reduction("uint8", "int64", accumulate=True), ((3, 1, 1),), indexmath.EDGE, pixels=4),
    gather(reduction("float64", "uint8", "mean"), ((4, 2, 1),) * 2, pixels=4, parts=2),
]
GENERAL = [Variant("im2col_general", (16,), 200), Variant("col2im_general", (FLOAT32,), 200)]


def to_ptx(variant, capability=(9, 0)):
    from numcol.cuda import toolchain

    return toolchain.to_ptx(variant.build(), capability, variant.table_words)


@pytest.mark.parametrize("variant", FAST + GENERAL, ids=lambda variant: variant.module)
def test_a_kernel_compiles_and_assembles(variant):
    from numcol.cuda import toolchain

    ptx = to_ptx(variant)
    assert f".entry kernel(.param .align 8 .b8 numcol_table[{8 * variant.table_words}])" in ptx
    assert toolchain.assemble(ptx, (9, 0)).startswith(b"\x7fELF")
    assert not re.search(r"\b(atom|red)\.", ptx)
    if variant in FAST:  # a stray 64-bit index or a register array in memory would cost a GPU dearly
        assert not re.search(r"\b(div|rem)\.[su]64|\.local", ptx)


@pytest.mark.parametrize("capability", [(7, 5), (8, 6), (12, 0)])
def test_other_gpus(capability):
    from numcol.cuda import toolchain

    for variant in FAST[0], FAST[5], FAST[7]:
        assert toolchain.assemble(to_ptx(variant, capability), capability).startswith(b"\x7fELF")


def test_a_huge_window_makes_no_more_code_than_a_small_one():
    small, huge = (to_ptx(gather(FLOAT32, ((kernel, 1, 1),) * 2)) for kernel in (3, 256))
    assert huge.count("\n") <= 1.5 * small.count("\n")


def test_compiling_leaves_numpy_as_it_was(monkeypatch):
    monkeypatch.delattr(np, "row_stack", raising=False)
    to_ptx(FAST[5])
    assert not hasattr(np, "row_stack")
