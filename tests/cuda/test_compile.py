"""The GPU kernels compile to PTX and assemble, which needs NVIDIA's compiler but no GPU."""

import functools
import re

import numpy as np
import pytest

import numcol
from numcol.core import indexmath
from numcol.core.dtypes import Reduction, named
from numcol.cuda import digest, paths, simulator
from numcol.cuda.columns import (
    col2im_boxes,
    col2im_elements,
    col2im_gather,
    col2im_staged,
    im2col_gather,
    im2col_staged,
)
from numcol.cuda.runtime.launch import Variant, limits_of
from numcol.cuda.twins.gpus import GPUS
from numcol.jit import epilogue
from numcol.jit.arithmetic import OutputStage, Product
from numcol.jit.epilogue.formula import OPERATIONS
from numcol.ops.columns import algorithm as columns
from numcol.ops.columns.plan import Axis, Col2imPlan, Im2colPlan, Plan
from numcol.ops.conv import algorithm
from numcol.ops.conv.plan import ConvPlan, PassDim, View
from tests.conftest import SIMULATING
from tests.jit.test_epilogue import capturing_everywhere
from tests.support import formulas
from tests.support.cuda.conv_cases import ADA, AMPERE, BY_NAME, HOPPER, TURING
from tests.support.cuda.window_launches import launches_of
from tests.support.windows_reference import disk

pytest.importorskip("numba_cuda")
pytestmark = pytest.mark.skipif(SIMULATING, reason="the simulator replaces the compiler")


def reduction(source, result, reduce="sum", weighted=False, accumulate=False):
    return Reduction(named(source), named(result), reduce, weighted, accumulate)


def boxes(how, windows, border=indexmath.CONSTANT, pixels=8, parts=1, rotates=False, celled=False):
    borders = border if isinstance(border, tuple) else (border,) * len(windows)
    shape = col2im_boxes.Shape(how, windows, (rotates,) * len(windows), borders, pixels, parts, celled)
    return Variant(".columns.col2im_boxes_kernel", (shape,), 500)


def gather(how, windows, batch=4, parts=1, rotates=False):
    together = *[1] * (len(windows) - 1), min(8, -(-windows[-1][0] // windows[-1][1]))
    shape = col2im_gather.Shape(how, windows, batch, parts, together, (rotates,) * len(windows))
    return Variant(".columns.col2im_gather_kernel", (shape,), 200)


def staged(how, windows, parts=1, rotates=False):
    shape = col2im_staged.Shape(col2im_elements.with_taps(how, 99), windows, parts, rotates)
    return Variant(".columns.col2im_staged_kernel", (shape,), 300)


FLOAT32 = reduction("float32", "float32")
FAST = [
    *(
        Variant(".columns.im2col_tiles_kernel", (itemsize, itemsize in (2, 16)), 300)
        for itemsize in (1, 2, 4, 8, 16)
    ),
    Variant(".columns.im2col_gather_kernel", (im2col_gather.Shape(1, 4, 4, 2, indexmath.CONSTANT),), 200),
    Variant(".columns.im2col_gather_kernel", (im2col_gather.Shape(16, 1, 4, 6, indexmath.REFLECT),), 200),
    gather(reduction("uint8", "uint8").with_taps(9), ((3, 1, 1),) * 2, batch=1, parts=16),
    gather(reduction("float16", "float16", "mean", weighted=True), ((4, 2, 3), (40, 3, 1)), rotates=True),
    gather(reduction("float32", "float32", weighted=True).with_overlap(31**2), ((31, 1, 1),) * 2, batch=2),
    boxes(FLOAT32, ((3, 1, 1),) * 2, celled=True),
    boxes(
        reduction("float16", "float16", "mean", weighted=True),
        ((7, 2, 1),) * 2,
        pixels=2,
        parts=8,
        rotates=True,
    ),
    boxes(
        reduction("bfloat16", "float8_e4m3fn", "max"),
        ((2, 3, 2),) * 3,
        (indexmath.WRAP, indexmath.CONSTANT, indexmath.REFLECT),
    ),
    boxes(reduction("uint8", "int64", accumulate=True), ((3, 1, 1),), indexmath.EDGE, pixels=4),
    boxes(reduction("float64", "uint8", "mean"), ((4, 2, 1),) * 2, pixels=4, parts=2),
    Variant(".columns.im2col_gather_kernel", (im2col_gather.Shape(4, 1, 8, 2, im2col_gather.MIXED),), 200),
    Variant(".columns.im2col_gather_kernel", (im2col_gather.Shape(1, 4, 4, 3, im2col_gather.MIXED),), 200),
    Variant(".columns.im2col_staged_kernel", (im2col_staged.Shape(1, 3),), 300),
    staged(reduction("uint8", "uint8", "mean"), ((3, 1, 1), (3, 2, 1), (5, 1, 2)), rotates=True),
    staged(reduction("float16", "float16"), ((40, 1, 1), (6, 3, 1)), parts=2),
]
PLAN = Plan((), (Axis(5, 3, 1, 1, 0, 3, 4, 4, 12),), 4, 4)


def general(nests):
    return paths.general_launch(nests[0], simulator.LIMITS).variant


def general_conv(stage):
    view = View((1,) * 4, (0,) * 4, stage.accumulator)
    operands = tuple(view._replace(dtype=dtype) for dtype in stage.operands)
    passes, product = ((PassDim(1, 1, 1, 0, 1),),), Product(*[stage.accumulator] * 3)
    return general(algorithm.conv(ConvPlan(view, view, view, operands, passes, 0, True, product, stage)))


GENERAL = [
    general(columns.im2col(Im2colPlan(PLAN._replace(pixel_bytes=16), bytes(16), 16))),
    general(columns.col2im(Col2imPlan(PLAN, FLOAT32, bytes(4), 16))),
]


@functools.cache
def to_ptx(variant, capability=(9, 0)):
    from numcol.cuda.runtime import toolchain

    return toolchain.to_ptx(variant.build(), capability, variant.table_words)


@pytest.mark.parametrize("variant", FAST + GENERAL, ids=lambda variant: variant.name)
def test_a_kernel_compiles_and_assembles(variant):
    from numcol.cuda.runtime import toolchain

    ptx = to_ptx(variant)
    assert f".entry kernel(.param .align 64 .b8 numcol_table[{8 * variant.table_words}])" in ptx
    assert toolchain.assemble(ptx, (9, 0)).startswith(b"\x7fELF")
    assert not re.search(r"\b(atom|red)\.", ptx)
    if variant in FAST:  # a stray 64-bit index or a register array in memory would cost a GPU dearly
        assert not re.search(r"\b(div|rem)\.[su]64|\.local", ptx)


@pytest.mark.parametrize(
    ("capability", "index"), [*(((7, 5), at) for at in (0, 5, 7, 9, -3, -2)), ((8, 6), 7), ((12, 0), 0)]
)
def test_other_gpus(capability, index):
    from numcol.cuda.runtime import toolchain

    assert toolchain.assemble(to_ptx(FAST[index], capability), capability).startswith(b"\x7fELF")


@pytest.mark.parametrize(("variant", "least"), [(boxes, 3), (gather, 8)])
def test_a_huge_window_makes_no_more_code_than_a_small_one(variant, least):
    small, huge = (to_ptx(variant(FLOAT32, ((kernel, 1, 1),) * 2)) for kernel in (least, 256))
    assert huge.count("\n") <= 1.5 * small.count("\n")


def test_a_kernel_can_stream_all_its_stores():
    from numcol.cuda.runtime import toolchain

    ptx = toolchain.streaming(to_ptx(FAST[-3]))
    assert ptx.count("st.global.cs.") == ptx.count("st.global") > 0
    assert toolchain.assemble(ptx, (9, 0)).startswith(b"\x7fELF")


def test_compiling_leaves_numpy_as_it_was(monkeypatch):
    monkeypatch.delattr(np, "row_stack", raising=False)
    to_ptx.__wrapped__(FAST[5])
    assert not hasattr(np, "row_stack")


@pytest.mark.parametrize(
    ("name", "capability", "instruction"),
    [
        ("wide", AMPERE, "mma.sync.aligned.m16n8k16.row.col.f32.f16"),
        ("float32 gradient", AMPERE, "mma.sync.aligned.m16n8k8.row.col.f32.tf32"),
        ("int8", AMPERE, "mma.sync.aligned.m16n8k32.row.col.s32.s8"),
        ("float8", ADA, "mma.sync.aligned.m16n8k32.row.col.f32.e4m3"),
        ("merged gradient", ADA, "ldmatrix.sync.aligned.m8n8.x4.trans"),
        ("merged groups", HOPPER, "wgmma.mma_async.sync.aligned.m64n64k16.f32.f16"),
        ("float8", HOPPER, "k32.f32.e4m3.e4m3"),
        ("gradient", HOPPER, "cp.async.bulk.tensor.4d.shared::cluster.global.im2col"),
        ("skipped taps", HOPPER, "p, 1, 1, 0, 1;"),
        ("planes in bulk", HOPPER, "stmatrix.sync.aligned.m8n8.x4.trans"),
        ("odd planes", HOPPER, "bar.sync"),
        ("unstrided stem", HOPPER, "wgmma.mma_async"),
        ("complex", TURING, "fma.rn.f64"),
        ("depthwise", TURING, "fma.rn.f32"),
    ],
)
def test_a_convolution_compiles_and_assembles(name, capability, instruction):
    from numcol.cuda.runtime import toolchain

    variants = {launch.variant for launch in BY_NAME[name].launches(capability)}
    texts = [to_ptx(variant, capability) for variant in variants]
    assert any(instruction in ptx for ptx in texts)
    for ptx in texts:
        assert f".target sm_{capability[0]}{capability[1]}{'a' * (capability == HOPPER)}\n" in ptx
        assert toolchain.assemble(ptx, capability).startswith(b"\x7fELF")
        assert not re.search(r"\b(atom|red)\.|\b(div|rem)\.[su]64|\.local", ptx)


def test_an_epilogue_may_use_numpys_scalar_functions():
    def activation(value):
        rounded = np.floor(value) + np.ceil(value) + np.trunc(value) + np.round(value) + np.sign(value)
        return np.clip(np.exp(value) / np.sqrt(np.abs(rounded)), 0, 6) + np.logaddexp(value, 0.0) ** np.pi

    chosen = epilogue.specialise(epilogue.take(activation), (named("float32"),))
    stage = OutputStage(named("float32"), named("float16"), epilogue=chosen)
    assert "ex2.approx" in to_ptx(general_conv(stage))


@pytest.mark.parametrize("name", ["depthwise"])
def test_an_epilogues_numbers_fit_a_kernels_parameters(name, monkeypatch):
    from numcol.cuda.runtime import toolchain

    options = {"epilogue": capturing_everywhere(5), "operands": (1.0,)}
    monkeypatch.setattr(numcol, "conv", functools.partial(numcol.conv, **options))
    assert len(epilogue.take(options["epilogue"]).values) >= 6
    for launch in BY_NAME[name].launches(HOPPER):
        ptx = to_ptx(launch.variant)
        assert 8 * launch.variant.table_words <= 4096 and ".local" not in ptx
        assert toolchain.assemble(ptx, HOPPER).startswith(b"\x7fELF")


@pytest.mark.parametrize(
    ("dtype", "options", "names"),
    [
        ("float16", {"weights": np.ones(32)}, {"adding", "general"}),
        ("uint64", {"where": [True, False], "fill_value": 1}, {"adding", "general"}),
        ("uint8", {"reduce": "nearest", "where": [True]}, {"general"}),
        ("int8", {"reduce": "max"}, {"adding"}),
    ],
)
def test_the_blending_of_patches_compiles_and_assembles(dtype, options, names, monkeypatch):
    from numcol.cuda.runtime import toolchain

    variants = set()
    monkeypatch.setattr(simulator.Simulator, "execute", lambda _, launch, words: variants.add(launch.variant))
    numcol.map_patches(lambda batch: batch, np.ones(64, dtype), 32, backend="simulator", **options)
    blending = [variant for variant in variants if "blend" in repr(variant)]
    assert {variant.name for variant in blending} == names
    for variant in blending:
        assert toolchain.assemble(ptx := to_ptx(variant), HOPPER).startswith(b"\x7fELF")
        assert not re.search(r"\b(atom|red)\.|\.local", ptx)
        assert variant.name == "general" or not re.search(r"\b(div|rem)\.[su]64", ptx)


@pytest.mark.parametrize(
    ("dtype", "width", "reduce", "gpu", "instruction"),
    [
        ("uint8", 3, "median", "9.0", "min.u16x2"),
        ("uint8", 3, "median", "7.5", "ld.global.v4"),
        ("bfloat16", 2, "max", "8.0", "max.NaN.bf16x2"),
        ("float32", 101, "max", "9.0", "max.NaN.f32"),
        ("float32", 15, "var", "7.5", "st.shared"),
        ("float32", 15, "median", "12.0", "ld.shared.v4"),
        ("uint16", "disk", "mean", "9.0", "ld.shared"),
    ],
)
def test_a_function_of_windows_compiles_and_assembles(dtype, width, reduce, gpu, instruction):
    from numcol.cuda.runtime import toolchain

    footprint, kernel = (disk((101, 101)), (101, 101)) if width == "disk" else (None, (width, width))
    options = {"padding": "same", "pad_mode": "reflect", "footprint": footprint, "gpu": gpu}
    (launch,) = launches_of(numcol.reduce_windows, (1024, 1024), named(dtype), kernel, reduce, **options)
    ptx = to_ptx(launch.variant, capability := GPUS[gpu].capability)
    assert instruction in ptx and toolchain.assemble(ptx, capability).startswith(b"\x7fELF")
    assert not re.search(r"\b(atom|red)\.|\b(div|rem)\.[su]64|\.local", ptx)
    assert 8 * launch.variant.table_words <= 4096 and ptx.count("\n") < 8000  # no long loop was unrolled


def test_windows_at_places_compile_and_assemble():
    from numcol.cuda.runtime import toolchain

    options = {"at": np.zeros((99, 2), np.int32), "layout": "HWC", "pad_mode": "reflect", "dilation": 2}
    launches = launches_of(numcol.im2col, (64, 64, 3), np.uint8, 4, **options)
    launches += launches_of(numcol.col2im, (99, 48), np.float16, (64, 64, 3), 4, weights="hann", **options)
    for variant in {launch.variant for launch in launches}:
        ptx = to_ptx(variant, HOPPER)
        assert toolchain.assemble(ptx, HOPPER).startswith(b"\x7fELF")
        assert not re.search(r"\b(atom|red)\.|\.local", ptx)


def test_the_steps_of_an_fft_compile_and_assemble():
    from numcol.cuda.runtime import toolchain

    options = {"layout": "DHW", "padding": "same", "dtype": "uint8", "epilogue": "relu", "fastmath": True}
    launches = launches_of(numcol.conv, (64,) * 3, np.uint8, np.ones((31,) * 3, np.float32), 1.0, **options)
    assert {launch.variant.name for launch in launches} == {"summary"}
    for variant in {launch.variant for launch in launches}:
        ptx = to_ptx(variant, HOPPER)
        assert toolchain.assemble(ptx, HOPPER).startswith(b"\x7fELF")
        assert not re.search(r"\b(atom|red)\.|\b(div|rem)\.[su]64|\.local", ptx) and ptx.count("\n") < 2000


@pytest.mark.parametrize(("gpu", "dtype"), [("9.0", "float16"), ("7.5", "float32")])
def test_every_operation_of_a_formula_is_inline_code(gpu, dtype):
    from numcol.cuda.runtime import toolchain

    formula = formulas.any_of([name for name, arguments in OPERATIONS.items() if arguments])
    options = {"epilogue": formula, "operands": (1.0, 2.0, 3.0), "layout": "CW", "gpu": gpu}
    *_, launch = launches_of(numcol.conv, (1, 1), dtype, np.ones((1, 1, 1), dtype), **options)
    ptx = toolchain.to_ptx(launch.variant.build(), GPUS[gpu].capability, launch.variant.table_words)
    assert toolchain.assemble(ptx, GPUS[gpu].capability).startswith(b"\x7fELF")
    assert not re.search(r"\bcall\b|\.local", ptx) and ("ex2.approx" in ptx) == (dtype == "float16")


def test_a_residual_is_fetched_by_tma():
    from numcol.cuda.runtime import toolchain

    shape, weight, bias = (64, 28, 28, 64), np.ones((64, 1, 1, 64), np.float16), np.ones(64, np.float32)
    options = {"epilogue": formulas.ADD_RELU, "operands": (np.empty(shape, np.float16),), "dtype": np.float16}
    (launch,) = launches_of(numcol.conv, shape, "float16", weight, bias, layout="NHWC", **options)
    ptx = to_ptx(launch.variant, HOPPER)
    assert toolchain.assemble(ptx, HOPPER).startswith(b"\x7fELF")
    assert "cp.async.bulk.tensor.3d.shared" in ptx and ptx.count("ld.global") == 1  # of the bias


def test_the_digest_assembles_with_wide_loads():
    from numcol.cuda.runtime import toolchain

    variant = digest.launch(1, limits_of(GPUS["9.0"])).variant
    ptx = toolchain.to_ptx(variant.build(), HOPPER, variant.table_words)
    assert re.search(r"ld\.global\S*\.v2\.[ub]64", ptx) and toolchain.assemble(ptx, HOPPER)
