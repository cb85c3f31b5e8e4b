"""Each GPU kernel on its own, real or simulated, and the planners at a real GPU's sizes."""

import dataclasses

import numpy as np
import pytest

import numcol
from numcol.core.axes import contiguous_strides
from numcol.core.dtypes import Reduction
from numcol.cuda import paths
from numcol.cuda.runtime.launch import limits_of
from numcol.cuda.twins.gpus import GPUS
from numcol.ops.columns.geometry import Geometry, Windows
from numcol.runtime import dispatch
from tests.support import cases, reference
from tests.support.cases import Case
from tests.support.cuda.columns import check_col2im, check_im2col

ITEMSIZES = ("uint8", "float16", "float32", "float64", "complex128")


def forget_kernels():
    dispatch.forget_plans()


@pytest.fixture
def launches(monkeypatch):
    """The launches that the planners make, as they make them."""
    made = []

    def recording(path):
        def record(*arguments):
            made.append(path(*arguments))
            return made[-1]

        return record

    for name in ("im2col", "col2im"):
        monkeypatch.setitem(paths.PATHS, name, [*map(recording, paths.PATHS[name])])
    forget_kernels()
    yield made
    forget_kernels()


def launches_on_a_large_gpu(case, dtype):
    limits = limits_of(GPUS["9.0"])
    window = case.kernel_size, case.stride, case.padding, case.dilation
    geometry = Geometry(case.shape, Windows(*window, case.layout, case.order, case.pad_mode, case.flip))
    strides = (contiguous_strides(shape, dtype.itemsize) for shape in (case.shape, case.cols_shape))
    plan, zero = geometry.plan(*strides, dtype.itemsize, dtype.itemsize), bytes(dtype.itemsize)
    reduction = Reduction(dtype, dtype, "max", weighted=False, accumulate=False)
    return (
        paths.choose("im2col", plan, zero, 16, limits),
        paths.choose("col2im", plan, reduction, zero, 16, limits),
    )


def test_the_general_kernels_match_the_reference(gpu_backend, launches, rng):
    del paths.PATHS["im2col"][:], paths.PATHS["col2im"][:]
    for _ in range(12):
        case = cases.draw(rng, 200)
        check_im2col(rng, case, cases.pick(rng, ["uint8", "complex128"]), gpu_backend)
        check_col2im(rng, case, "float32", gpu_backend, reduce=cases.pick(rng, ["sum", "max"]))
    assert not launches


def test_every_form_of_the_tile_kernel(gpu_backend, simulated, launches, rng):
    del paths.PATHS["im2col"][:2]
    for turn in range(80 if simulated else 300):
        case = cases.draw(rng, *((800, 100) if simulated else (1_000_000, 1000)), rank=1 + turn % 3)
        if turn % 2:  # sizes that let reads go in groups
            case = dataclasses.replace(
                case, shape=tuple(size + -size % 4 * (size > 4) for size in case.shape)
            )
        check_im2col(rng, case, ITEMSIZES[turn % 5], gpu_backend)
    headers = [launch.records[0] for launch in launches if launch.variant.name == "im2col_tiles"]
    assert len({(header.aligned_writes, header.contiguous) for header in headers}) == 4
    assert len({(header.packet_reads, header.tiles > 2) for header in headers}) == 4


@pytest.mark.parametrize("pad_mode", ["constant", "reflect"])
def test_entries_that_move_in_16_bytes(gpu_backend, launches, rng, pad_mode):
    for case, dtype in [
        (Case((2, 5, 9, 4), (2, 3), "NHWC", padding=(1, 2)), "float32"),
        (Case((2, 2, 11, 16), (3,), "GNWC", stride=2, dilation=2, padding="same", flip=True), "float16"),
        (Case((3, 4, 3, 2), (2, 2, 2), "DHWC", padding=1), "float64"),
        (Case((2, 4, 32, 3), (2, 16), "NHWC", stride=(2, 16)), "uint8"),
        (Case((2, 44), (12,), "NT", stride=4, order="N L K"), "float32"),
    ]:
        check_im2col(rng, dataclasses.replace(case, pad_mode=pad_mode), dtype, gpu_backend)
    assert {launch.variant.name for launch in launches} == {"im2col_gather"}
    assert {launch.variant.constants[0].itemsize for launch in launches} == {16}


def test_every_form_of_the_gathering_im2col(gpu_backend, simulated, launches, rng):
    del paths.PATHS["im2col"][0]
    for turn in range(70 if simulated else 300):
        case = cases.draw(rng, *((1500, 200) if simulated else (1_000_000, 1000)), rank=1 + turn % 2)
        check_im2col(rng, case, ITEMSIZES[turn % 4], gpu_backend)
    gathers = [launch for launch in launches if launch.variant.name == "im2col_gather"]
    headers = [launch.records[0] for launch in gathers]
    assert (
        len(
            {(launch.variant.constants[0].packet, launch.records[0].position_delta > 0) for launch in gathers}
        )
        == 6
    )
    assert len({(header.mapping.runs > 1, header.mapping.near_rows.value > 1) for header in headers}) == 4
    assert any(header.mapping.threads > header.mapping.iterating for header in headers)


@pytest.mark.parametrize("path", [1, 2], ids=["gather", "tiles"])
@pytest.mark.parametrize(
    "pad_mode", [("constant", "wrap"), ("reflect", "constant"), ("edge", "wrap")], ids=str
)
def test_a_pad_mode_for_each_axis(gpu_backend, simulated, launches, rng, path, pad_mode):
    del paths.PATHS["im2col"][:path]
    size = (33, 5) if simulated else (301, 260)
    for layout, dtype in ("HW", "float32"), ("HWC", "uint8"):
        case = Case((*size, 3)[: len(layout)], (2, 3), layout, padding=(2, (1, 3)), pad_mode=pad_mode)
        check_im2col(rng, case, dtype, gpu_backend)
    check_col2im(rng, case, "float32", gpu_backend, reduce="sum" if path == 1 else "max")
    name = "im2col_gather" if path == 1 else "im2col_tiles"
    assert [launch.variant.name for launch in launches] == [name, name, "col2im_boxes"]
    assert path == 2 or launches[0].records[0].position_delta  # threads move along a padded axis


GATHERS = {
    "wide channels": (Case((2, 5, 6, 8), (3, 3), "NHWC", padding=1), lambda shape, header: shape.parts > 1),
    "rotated taps": (Case((9, 11, 1), (2, 3), "HWC"), lambda shape, header: shape.rotates[-1]),
    "many rotated taps": (Case((30, 1), (13,), "WC", padding=5), lambda shape, header: shape.rotates[-1]),
    "taps of two axes together": (
        Case((5, 6, 7, 1), (3, 3, 3), "DHWC", padding=1),
        lambda shape, header: shape.together == (1, 3, 3) and shape.rotates[1],
    ),
    "iterations down the image": (
        Case((41, 8), (3, 2), "HW", stride=(2, 1), padding=2),
        lambda shape, header: header.window_delta,
    ),
    "iterations along the batch": (
        Case((37, 2, 4), (2, 3), "CHW", stride=(3, 2), dilation=(3, 1), padding=2),
        lambda shape, header: not header.window_delta and header.run > header.delta.value,
    ),
}


@pytest.mark.parametrize("name", GATHERS)
@pytest.mark.parametrize("options", [{}, {"reduce": "mean", "fill_value": 7}], ids=["sum", "mean"])
def test_every_form_of_the_gathering_col2im(gpu_backend, launches, rng, name, options):
    case, is_that_form = GATHERS[name]
    check_col2im(rng, case, "float32", gpu_backend, **options)
    (launch,) = launches
    assert launch.variant.name == "col2im_gather"
    assert is_that_form(launch.variant.constants[0], launch.records[0])


@pytest.mark.parametrize("path", [1, 2], ids=["gather", "boxes"])
@pytest.mark.parametrize(
    ("case", "dtype", "reduce", "summed_as"),
    [
        (Case((8, 12, 3), (8, 8), "HWC", stride=4), "uint8", "mean", "uint16"),  # rows, in pairs
        (Case((4, 5, 16), (3, 3), "HWC", padding=1), "uint8", "sum", "uint16"),
        (Case((7, 8, 8), (2, 2), "HWC", stride=3), "float16", "mean", "uint32"),  # copied in words
        (Case((7, 8, 4), (2, 2), "HWC", stride=3), "int8", "sum", "uint32"),
        (Case((7, 9), (3, 3), "HW", stride=(1, 4)), "int8", "mean", "int32"),
        (Case((7, 9), (3, 3), "HW", stride=(1, 4)), "int32", "min", "int32"),
        (Case((7, 9, 2), (3, 3), "HWC", stride=(1, 4)), "float8_e4m3fn", "max", "float32"),  # has no infinity
    ],
)
def test_narrow_elements(gpu_backend, launches, rng, path, case, dtype, reduce, summed_as):
    del paths.PATHS["col2im"][:path]
    check_col2im(rng, case, dtype, gpu_backend, reduce=reduce, fill_value=7)
    assert launches[0].variant.constants[0].reduction.accumulator == summed_as


@pytest.mark.parametrize("taps", [256, 258])
def test_sums_of_bytes_share_a_register_only_while_they_fit(gpu_backend, taps):
    cols = np.full((taps, taps, 4), 255, np.uint8)
    options = {"layout": "WC", "order": "L K C", "padding": taps - 1, "dtype": "uint32"}
    assert (numcol.col2im(cols, (1, 4), taps, **options, backend=gpu_backend) == 255 * taps).all()


@pytest.mark.parametrize(
    ("dtype", "taps"), [("uint8", 256), ("int16", 256), ("uint16", 256), ("uint16", 300)]
)
def test_the_mean_of_short_integers_is_exact(gpu, rng, dtype, taps):
    """Pixel i is the mean of i + 1 taps, which lies at a tie or beside one, up to the ends of the range."""
    low, high, rows = np.iinfo(dtype).min, np.iinfo(dtype).max, min(500, 2_000_000 // taps**2)
    tap, window = np.indices((taps, taps))
    bases = rng.choice([low, high - 1, *rng.integers(low, high, 6)], (rows, 2 * taps))[:, tap + window]
    raised = rng.integers(-1, 2, (rows, 2 * taps))[:, tap + window] + (tap + window + 1) // 2
    cols, options = (bases + (tap < raised)).astype(dtype), {"layout": "NW", "reduce": "mean"}
    expected = reference.rounded(reference.fast_col2im(cols, (rows, 2 * taps - 1), (taps,), **options), dtype)
    actual = numcol.col2im(cols, expected.shape, (taps,), **options, dtype=dtype, backend="cuda")
    cases.assert_same_values(actual, expected)


@pytest.mark.parametrize(("dtype", "value"), [("uint16", 65535), ("int16", -32768)])
def test_short_integers_are_summed_in_32_bits_only_while_those_suffice(dtype, value):
    reduction = Reduction(np.dtype(dtype), np.dtype("int64"), "sum", weighted=False, accumulate=False)
    accumulators = {taps: reduction.with_taps(taps).accumulator for taps in (9, 2**15, 2**16 + 2)}
    assert accumulators[9].itemsize == 4
    assert all(
        np.iinfo(kind).min <= value * taps <= np.iinfo(kind).max for taps, kind in accumulators.items()
    )


@pytest.mark.parametrize(
    ("case", "dtype", "kernels"),
    [
        (Case((64, 56, 56, 64), (3, 3), "NHWC", padding=1), "uint8", "gather gather"),
        (Case((1, 64, 56, 56), (3, 3), "NCHW", padding=1), "uint8", "gather gather"),
        (Case((64, 64, 56, 56), (3, 3), "NCHW", padding=1), "uint8", "staged staged"),
        (Case((64, 64, 56, 56), (3, 3), "NCHW", order="N L (K C)"), "float32", "tiles boxes"),
        (Case((64, 1, 480_000), (400,), "NCW", stride=160), "float32", "tiles boxes"),
        (
            Case((9, 100, 57, 79, 5), (3, 3, 3), "NCDHW", stride=3, dilation=2, padding=2),
            "float32",
            "gather gather",
        ),
    ],
)
def test_only_long_calls_that_a_gather_serves_badly_go_through_shared_memory(case, dtype, kernels):
    assert [
        launch.variant.name[7:] for launch in launches_on_a_large_gpu(case, np.dtype(dtype))
    ] == kernels.split()


@pytest.mark.parametrize(
    ("batch", "kernel", "streams"),
    [(64, 3, True), (1, 3, False), (64, 1, False)],
    ids=["large", "small", "copy"],
)
def test_only_large_columns_of_overlapping_windows_are_streamed(batch, kernel, streams):
    case = Case((batch, 56, 56, 64), (kernel, kernel), "NHWC")
    assert launches_on_a_large_gpu(case, np.dtype("float32"))[0].variant.streams == streams


BOXES = {
    "packed channels": (Case((2, 5, 6, 8), (3, 3), "NHWC", padding=1), lambda shape, header: shape.parts > 1),
    "rotated taps": (Case((9, 11, 1), (3, 4), "HWC"), lambda shape, header: all(shape.rotates)),
    "transposed": (Case((1, 2, 8, 20), (4, 4), "NCHW", stride=4), lambda shape, header: header.transposed),
    "hopping": (Case((41, 5), (3, 2), "HW", padding=2), lambda shape, header: header.hop),
    "hopping over wide mirrors": (
        Case((21,), (3,), "W", stride=2, padding=30, pad_mode="symmetric"),
        lambda shape, header: header.hop,
    ),
    "many taps": (Case((30, 1), (13,), "WC", padding=5), lambda shape, header: shape.windows[0][0] > 8),
    "cells cut by the edge": (
        Case((2, 23, 7), (2, 3), "CHW", stride=(3, 2), dilation=(3, 4), padding=((1, 0), (3, 2))),
        lambda shape, header: shape.celled and header.members == 6,
    ),
}


@pytest.mark.parametrize("name", BOXES)
@pytest.mark.parametrize("options", [{}, {"reduce": "mean", "fill_value": 7}], ids=["sum", "mean"])
def test_every_form_of_the_box_kernel(gpu_backend, launches, rng, name, options):
    del paths.PATHS["col2im"][:2]
    case, is_that_form = BOXES[name]
    check_col2im(rng, case, "float32", gpu_backend, **options)
    (launch,) = launches
    assert is_that_form(launch.variant.constants[0], launch.records[0])


@pytest.mark.parametrize("layout", ["NCW", "NWC"])
def test_a_box_that_moves_on(gpu_backend, simulated, launches, rng, layout):
    del paths.PATHS["col2im"][:2]
    sizes = {"N": 1, "C": 1, "W": 6001} if simulated else {"N": 37, "C": 1, "W": 600_001}
    case = Case(tuple(sizes[letter] for letter in layout), (5,), layout, stride=4, padding=1)
    check_col2im(rng, case, "float16", gpu_backend)
    assert launches[0].records[0].rounds > 1


def test_large_plans_get_fast_kernels_that_a_gpu_can_launch(rng):
    declined = 0
    for _ in range(300):
        case, dtype = cases.draw(rng, 10**10, 10**5), np.dtype(cases.pick(rng, ITEMSIZES[:4]))
        for launch in launches_on_a_large_gpu(case, dtype):
            if launch is None:
                declined += 1
                continue
            assert launch.threads <= 512 and launch.shared_bytes <= 64 << 10, case
            assert len(launch.table()) < 512 and 0 < launch.blocks(264) < 2**31, case
    assert declined <= 12
