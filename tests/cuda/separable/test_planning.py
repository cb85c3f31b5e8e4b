"""The filters' kernels at real sizes: what is planned, and that it compiles."""

import re

import numpy as np
import pytest

import numcol
from numcol.cuda.twins.gpus import GPUS
from tests.conftest import SIMULATING
from tests.support import separable
from tests.support.cuda.filter_launches import features
from tests.support.cuda.window_launches import launches_of


def planned(layout, shape, width, dtype="float32", dense=False, **options):
    rank = sum(letter not in "NC" for letter in layout)
    weights = np.ones((width,) * rank, np.float32) if dense else [np.ones(width, np.float32)] * rank
    options = {"layout": layout, "padding": "same", "pad_mode": "symmetric", "dtype": dtype} | options
    return launches_of(numcol.conv if dense else numcol.conv_separable, shape, dtype, weights, **options)


@pytest.mark.parametrize(
    ("layout", "shape", "width"),
    [
        ("HW", (4096, 4096), 81),
        ("HWC", (1080, 1920, 3), 33),
        ("HWC", (512, 512, 64), 9),
        ("DHW", (256,) * 3, 9),
    ],
)
def test_no_image_lies_between_the_axes(layout, shape, width):
    assert [launch.variant.name for launch in planned(layout, shape, width)] == ["fused"]


def test_sizes_and_long_filters_share_their_kernels():
    cases = [((4096, 4096), 49), ((1000, 2048), 65), ((3001, 1200), 97)]
    assert len({launch.variant for shape, width in cases for launch in planned("HW", shape, width)}) == 1


@pytest.mark.parametrize(
    ("layout", "shape", "options", "kernel"),
    [
        ("HW", (512, 512), {}, "dense"),
        ("NHW", (4096, 8, 8), {}, "direct"),
        ("HW", (512, 512), {"stride": 2}, "direct"),
    ],
)
def test_a_dense_filter_needs_room_and_overlap(layout, shape, options, kernel):
    assert kernel in features(planned(layout, shape, 3, dense=True, **options))


@pytest.mark.parametrize("capability", ["7.5", "9.0"])
def test_a_real_gpus_tiles(capability, rng, monkeypatch):
    monkeypatch.setenv("NUMCOL_SIMULATE", capability)
    image, taps = rng.integers(0, 256, (18, 32), np.uint8), np.float32([0.2, 0.5, 0.4])
    options = {"layout": "HW", "padding": 1, "pad_mode": "reflect"}
    result = numcol.conv_separable(image, [taps, taps], dtype=np.uint8, backend="simulator", **options)
    exact = separable.conv_separable(image, [taps, taps], **options)
    np.testing.assert_allclose(result, exact.clip(0, 255), rtol=0, atol=0.501)


@pytest.mark.skipif(SIMULATING, reason="the simulator replaces the compiler")
@pytest.mark.parametrize(
    ("gpu", "arguments", "options", "instruction"),
    [
        ("9.0", ("HWC", (1080, 1920, 3), 3, "uint8"), {}, "cvt.pack.sat.u8"),
        ("8.0", ("HW", (1080, 1920), 17, "uint8"), {}, "mma.sync.aligned.m16n8k16"),
        ("7.5", ("HW", (1001, 1001), 3, "uint16"), {"epilogue": "gelu"}, "cvt.pack.sat.u16"),
        ("9.0", ("DHW", (64, 64, 64), 3), {"pad_mode": "constant"}, "prefetch.global.L2"),
        ("12.0", ("W", (1 << 20,), 49, "float64"), {}, "fma.rn.f64"),
        ("8.0", ("HW", (2048, 2048), 65, "float16"), {"dense": True}, "ld.shared.v4"),
    ],
)
def test_a_kernel_compiles_and_assembles(gpu, arguments, options, instruction):
    pytest.importorskip("numba_cuda")
    from numcol.cuda.runtime import toolchain

    (launch,), capability = planned(*arguments, gpu=gpu, **options), GPUS[gpu].capability
    ptx = toolchain.to_ptx(launch.variant.build(), capability, launch.variant.table_words)
    assert instruction in ptx and toolchain.assemble(ptx, capability).startswith(b"\x7fELF")
    assert not re.search(r"\b(atom|red)\.|\b(div|rem)\.[su]64|\.local", ptx)
