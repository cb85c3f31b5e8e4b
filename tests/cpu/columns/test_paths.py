"""The CPU's fast paths against its general kernels, and those against the reference.

The tuning constants shrink at random, so that small arrays get many tiles, threads and streamed stores.
"""

import collections
import math
import os
import subprocess
import sys
from pathlib import Path

import numba
import numpy as np
import pytest

import numcol
from numcol.cpu import backend
from numcol.cpu.columns import strips
from numcol.cpu.columns.shuffles import planner as shuffles
from numcol.cpu.columns.shuffles import records
from numcol.cpu.columns.shuffles.patterns import PatternTable
from numcol.cpu.columns.strided import gather, im2col, instructions, scatter, streams, transpose, unfolding
from numcol.jit import host
from tests.support import cases, reference
from tests.support.cases import Case, Guarded, fenced, pick
from tests.support.cpu.columns import tuned, usual_case

ITEMS = ("uint8", "float16", "float32", "float64", "complex128")
# Each compiles two kernels, so they are few: (dtype of the columns, options).
REDUCTIONS = {
    "sum": ("float32", {}),
    "narrow": ("float16", {"accumulate": True}),
    "mean": ("float32", {"reduce": "mean", "fill_value": 7}),
    "weighted": ("float64", {"reduce": "mean", "weights": True, "fill_value": 7}),
    "scaled": ("float32", {"weights": True}),
    "max": ("int8", {"reduce": "max", "fill_value": 5}),
}


@pytest.fixture
def opcodes(monkeypatch):
    """Counts the instructions that are planned, by opcode."""
    counts, emit = collections.Counter(), instructions.Assembler.emit

    def counting(assembler, opcode, *arguments, **options):
        counts[opcode] += 1
        emit(assembler, opcode, *arguments, **options)

    monkeypatch.setattr(instructions.Assembler, "emit", counting)
    return counts


def some_cases(rng, count):
    for index in range(count):
        yield usual_case(rng) if index % 3 else cases.draw(rng, most=40_000, least=500)


def check(rng, call, values, paths, note, accumulate=False):
    """`call(source, out)` must give what the general kernel does, and touch nothing else."""
    with tuned():
        expected = call(values, None)
        start = cases.whole_numbers(rng, expected.shape, expected.dtype)
        if accumulate:
            expected = call(values, start.copy())
    strided = rng.random() < 0.1
    source = Guarded(rng, values, True).array if strided else fenced(values, rng.random() < 0.5)
    out = Guarded(rng, start, rng.random() < 0.1)
    with tuned(rng, *paths):
        call(source, out.array)
    cases.assert_same_bits(out.array, expected, note)
    assert out.intact(), note


def check_im2col(rng, case, dtype):
    pad_value = pick(rng, [0, 0, 3])

    def call(image, out):
        return numcol.im2col(image, **case.options, pad_value=pad_value, out=out)

    check(rng, call, cases.random_bits(rng, case.shape, dtype), [im2col.tiled], case)


def check_col2im(rng, case, reduction, path, others=(scatter.tiled,)):
    dtype, options = REDUCTIONS[reduction]
    if "weights" in options:
        options = options | {"weights": rng.integers(0, 4, case.kernel_size)}

    def call(cols, out):
        if out is None:
            out = np.zeros(case.shape, dtype)
        return numcol.col2im(cols, case.shape, **case.options, **options, out=out)

    cols = cases.whole_numbers(rng, case.cols_shape, dtype)
    check(rng, call, cols, [path, *others], case, "accumulate" in options)


@pytest.mark.parametrize("dtype", ITEMS)
def test_im2col(rng, opcodes, dtype):
    for case in some_cases(rng, 60):
        check_im2col(rng, case, dtype)
    assert {instructions.COPY, instructions.FILL} <= set(opcodes)


def test_im2col_joins_short_rows_and_streams_long_ones(rng, opcodes):
    for width in [*range(1, 34), 63, 64, 65, 130, 200]:
        for dtype in "uint8", "float32":
            check_im2col(rng, Case((3, 5, width), (3, 3), "CHW", padding=1), dtype)
    assert {instructions.COPY_MASKED, instructions.STREAM} <= set(opcodes)


@pytest.mark.parametrize("dtype", ITEMS[:-1])
def test_every_block_of_a_transposition(rng, opcodes, dtype):
    blocks = transpose.blocks(np.dtype(dtype).itemsize)
    for block in blocks:
        for more in 0, 1, 3:
            across = block.across + more * (block.packed != "source")
            along = block.along + more * (block.packed != "target")
            image = cases.random_bits(rng, (along, across), dtype)
            out = Guarded(rng, np.zeros((across, along), dtype))
            with tuned(None, im2col.tiled):
                numcol.im2col(fenced(image, True), 1, layout="WC", order="(C K) L", out=out.array)
            cases.assert_same_bits(out.array, image.T, block)
            assert out.intact(), block
    used = {
        blocks[opcode - instructions.FIRST_TRANSPOSE]
        for opcode in opcodes
        if opcode >= instructions.FIRST_TRANSPOSE
    }
    assert {block.packed for block in used} == {"", "source", "target"}


# Runs of a few elements, under windows that overlap along the next axis too.
SHORT_RUNS = [
    Case((19, 40), (3, 3), "HW", order="L K", padding=1),
    Case((23, 21), (5, 2), "HW", order="L K", stride=(2, 1)),
    Case((2, 6, 9, 17), (3, 3, 3), "CDHW", order="C L K", padding=1),
    Case((9, 11, 12, 2), (3, 3, 3), "DHWC", padding=2, dilation=2),
    Case((3, 30, 4), (7, 3), "CHW", padding=(3, 1), stride=(2, 2)),
    Case((12, 20, 9), (7, 3), "HWC", order="L C K", padding=1),
]


@pytest.fixture
def levels(monkeypatch):
    """Collects the phases of the levels that are planned."""
    found, allocate = [], unfolding.allocate

    def collecting(asm, start, level, *others):
        found.append(level.layout.phases)
        return allocate(asm, start, level, *others)

    monkeypatch.setattr(unfolding, "allocate", collecting)
    return found


@pytest.mark.parametrize("dtype", ["uint8", "float32"])
def test_im2col_unfolds_short_runs_axis_by_axis(rng, levels, dtype):
    for case in SHORT_RUNS * 3:
        check_im2col(rng, Case(**vars(case) | {"pad_mode": pick(rng, ["constant", "reflect"])}), dtype)
    assert {1, 2} <= set(levels)


@pytest.mark.parametrize("reduction", ["narrow", "mean", "scaled", "max"])
def test_col2im_folds_short_runs_axis_by_axis(rng, levels, reduction):
    for case in SHORT_RUNS * 2:
        check_col2im(rng, case, reduction, scatter.tiled)
    assert {1, 2} <= set(levels)


def test_im2col_overruns_and_interleaves_within_its_result(rng, monkeypatch):
    """Each width of a row gives other short runs, and each length of a line other pieces of a long one."""
    changed, interleaved = set(), streams.interleaved

    def collecting(run, loops, ordered):
        length, nest = interleaved(run, loops, ordered)
        changed.add((length != run, nest != loops, ordered > 0))
        return length, nest

    monkeypatch.setattr(streams, "interleaved", collecting)
    for width in range(2, 34):
        for height in 3, 6:
            check_im2col(rng, Case((4, 7, 45), (height, width), "CHW", order="C L K", padding=1), "uint8")
            check_im2col(rng, Case((4, 37 * width), (3,), "CW", padding=1), "uint8")
    assert {(True, True, False), (False, True, True)} <= changed


@pytest.mark.parametrize("reduction", REDUCTIONS)
def test_col2im_scatters(rng, opcodes, reduction):
    for case in some_cases(rng, 36):
        check_col2im(rng, case, reduction, scatter.tiled)
    assert {instructions.REDUCE, instructions.MERGE, instructions.EPILOGUE} <= set(opcodes)


@pytest.mark.parametrize("reduction", ["narrow", "mean", "weighted", "max"])
def test_col2im_in_strips(rng, reduction):
    for case in some_cases(rng, 36):
        check_col2im(rng, case, reduction, strips.in_strips, [])


@pytest.mark.parametrize("reduction", REDUCTIONS)
def test_col2im_gathers(rng, opcodes, reduction):
    for _ in range(60):
        check_col2im(rng, usual_case(rng), reduction, gather.gathered)
    for case in [
        Case((5, 6, 70), (3, 3), "HWC", padding=1),
        Case((5, 4, 70), (3, 3), "CHW", padding=1),
        Case((2, 5, 256), (3, 3), "CHW", padding=2, stride=2),
    ] * 3:
        check_col2im(rng, case, reduction, gather.gathered)
    assert {instructions.GATHER, instructions.GATHER_MASKED, instructions.GATHER_PAIRS} <= set(opcodes)


@pytest.mark.parametrize("reduction", ["sum", "mean", "max"])
def test_col2im_copies_disjoint_windows(rng, reduction):
    for case in some_cases(rng, 30):
        stride = tuple(taps + int(rng.random() < 0.3) for taps in case.kernel_size)
        disjoint = Case(**vars(case) | {"stride": stride, "dilation": 1})
        check_col2im(rng, disjoint, reduction, scatter.disjoint)


@pytest.mark.parametrize("reduction", ["sum", "weighted"])
@pytest.mark.parametrize("order", ["C K L", "C L K", "L K C", "K L C"])
def test_col2im_skews_long_windows(rng, reduction, order):
    for stride, dilation in (1, 1), (2, 1), (1, 2), (2, 2), (2, 3):
        layout, pad_mode = pick(rng, ["CHW", "HWC"]), pick(rng, ["constant", "reflect"])
        shape = tuple({"C": 2, "H": 3, "W": 200}[letter] for letter in layout)
        case = Case(
            shape, (2, 40), layout, (1, stride), (0, 9), (1, dilation), order, pad_mode, rng.random() < 0.3
        )
        check_col2im(rng, case, reduction, scatter.tiled)


needs_shuffles = pytest.mark.skipif(not records.AVAILABLE, reason="needs byte shuffles")


@pytest.fixture
def patterns(monkeypatch):
    """Collects the sorts of pattern that are planned, as (mode, by_phase, kept within bounds)."""
    sorts, plan = set(), PatternTable._pattern

    def collecting(self, axes, bounds=None):
        pattern = plan(self, axes, bounds)
        sorts.add((pattern.mode, pattern.buffer_bytes > 0, bounds is not None))
        return pattern

    monkeypatch.setattr(PatternTable, "_pattern", collecting)
    return sorts


@needs_shuffles
@pytest.mark.parametrize("dtype", ITEMS)
def test_im2col_by_shuffles(rng, patterns, dtype):
    for case in some_cases(rng, 24):
        image, options = cases.random_bits(rng, case.shape, dtype), case.options | {"pad_value": 3}
        out = Guarded(rng, np.zeros(case.cols_shape, dtype))
        with tuned(rng, shuffles.im2col):
            numcol.im2col(fenced(image, rng.random() < 0.5), **options, out=out.array)
        cases.assert_same_bits(out.array, reference.im2col(image, **options), case)
        assert out.intact(), case
    assert (records.MASKED, False, False) in patterns
    assert {mode for mode, _, _ in patterns} == {records.MASKED, *records.copy_lanes(1).modes}
    assert any(bounded for _, _, bounded in patterns)


@needs_shuffles
@pytest.mark.parametrize("reduction", REDUCTIONS)
def test_col2im_by_shuffles(rng, patterns, reduction):
    for case in some_cases(rng, 24):
        check_col2im(rng, case, reduction, shuffles.col2im)
    dtype, options = REDUCTIONS[reduction]
    for case in (
        Case((2, 9, 100), (3, 5), "CHW", stride=3, padding=1),
        Case((6, 70), (3, 3), "HW", order="L K"),
        Case((6, 600), (3, 3), "HW", order="K L"),
    ):
        if "weights" in options:
            options = options | {"weights": rng.integers(1, 4, case.kernel_size)}
        cols, out = (
            cases.whole_numbers(rng, case.cols_shape, dtype),
            Guarded(rng, np.zeros(case.shape, dtype)),
        )
        with tuned(None, shuffles.col2im):
            numcol.col2im(fenced(cols, True), case.shape, **case.options, **options, out=out.array)
        plain = {name: value for name, value in options.items() if name != "accumulate"}
        exact = reference.col2im(cols, case.shape, **case.options, **plain)
        cases.assert_same_values(out.array, exact.astype(dtype), case, roundings=1)
        assert out.intact(), case
    modes, by_phase, _ = map(set, zip(*patterns, strict=True))
    assert modes > {records.MASKED} or "weights" in options  # whose taps never share a load
    assert (True in by_phase) == (reduction != "narrow")


@needs_shuffles
def test_shuffles_take_over_short_runs_of_large_calls_only(patterns):
    for channels, batch, taken in (3, 1, False), (64, 16, False), (3, 512, True):
        with tuned(None, *backend.PATHS["im2col"]):
            numcol.im2col(np.zeros((batch, 9, 30, channels), np.uint8), 3, dilation=2, layout="NHWC")
        assert bool(patterns) == taken


def test_masks_hide_what_is_not_finite(rng):
    case = Case((4, 7, 7), (3, 3), "CHW", padding=1)
    cols = numcol.im2col(np.ones(case.shape, np.float32), **case.options, pad_value=math.nan, backend="cpu")
    assert np.isfinite(numcol.col2im(cols, case.shape, **case.options, backend="cpu")).all()


@pytest.mark.parametrize("path", [*backend.PATHS["col2im"][1:], None])
@pytest.mark.parametrize("reduction", ["scaled", "weighted"])
def test_no_path_counts_a_tap_of_weight_zero(rng, path, reduction):
    dtype, options = REDUCTIONS[reduction]
    for case in some_cases(rng, 12):
        weights = rng.integers(0, 3, case.kernel_size)
        clean = cases.whole_numbers(rng, case.cols_shape, dtype)
        spoiled = cases.spoiled_under_zeros(rng, clean, case, weights)
        arguments = case.options | options | {"weights": weights}
        with tuned(rng, path):
            found = numcol.col2im(spoiled, case.shape, **arguments)
        exact = reference.fast_col2im(clean, case.shape, **arguments)
        cases.assert_same_values(found, exact.astype(dtype), case, roundings=1)


@pytest.mark.skipif(numba.config.NUMBA_NUM_THREADS < 2, reason="needs two threads")
@pytest.mark.parametrize("path", backend.PATHS["col2im"][1:])
def test_same_bits_for_any_number_of_threads(rng, path):
    before = numba.get_num_threads()
    for case in some_cases(rng, 30):
        cols, seed, results = rng.standard_normal(case.cols_shape, np.float32), rng.integers(1 << 30), []
        try:
            for count in 1, 2:
                numba.set_num_threads(count)
                with tuned(np.random.default_rng(seed), path):
                    results.append(numcol.col2im(cols, case.shape, **case.options))
        finally:
            numba.set_num_threads(before)
        cases.assert_same_bits(*results, case)


def test_general_kernels_agree_with_the_reference(rng):
    for index in range(80):
        case = cases.draw(rng, most=600)
        image, cols = (cases.whole_numbers(rng, shape) for shape in (case.shape, case.cols_shape))
        options = case.options | REDUCTIONS["mean" if index % 2 else "sum"][1]
        with tuned(rng):
            cut = numcol.im2col(image, **case.options, pad_value=3)
            joined = numcol.col2im(cols, case.shape, **options)
        cases.assert_same_bits(cut, reference.im2col(image, **case.options, pad_value=3), case)
        exact = reference.col2im(cols, case.shape, **options)
        cases.assert_same_values(joined, exact.astype(np.float32), case, roundings=1)


@pytest.mark.skipif(not host.IS_X86, reason="compiles for an x86 processor")
@pytest.mark.parametrize("test", ["test_im2col[float32]", "test_col2im_gathers[narrow]"])
def test_on_a_processor_with_nothing_but_sse2(test):
    child = subprocess.run(
        [sys.executable, "-m", "pytest", "-q", "-p", "no:cacheprovider", f"{__file__}::{test}"],
        cwd=Path(__file__).parents[3],
        env=os.environ | {"NUMBA_CPU_NAME": "x86-64", "NUMBA_CPU_FEATURES": "+sse,+sse2"},
        capture_output=True,
        text=True,
        timeout=300,
    )
    assert child.returncode == 0, child.stdout[-3000:] + child.stderr[-3000:]
