"""Random geometries, layouts, orders and dtypes against the reference, and the laws that must hold."""

import collections
import itertools
import math
from typing import NamedTuple

import numba
import numpy as np
import pytest

from numcol import col2im, im2col
from tests.support import cases, reference
from tests.support.cases import Case, Guarded, assert_same_bits, assert_same_values


class Arithmetic(NamedTuple):
    cols: str
    result: str
    reduce: str
    weighted: bool = False
    accumulate: bool = False

    def __str__(self):
        flags = ["weighted"] * self.weighted + ["accumulate"] * self.accumulate
        return "-".join([self.cols, self.reduce, self.result, *flags])


# Each of these is a compile, so they are few, and the geometry varies freely.
ARITHMETIC = [
    Arithmetic("float32", "float32", "sum"),
    Arithmetic("float32", "float32", "mean"),
    Arithmetic("float32", "float32", "max"),
    Arithmetic("float32", "float32", "sum", weighted=True),
    Arithmetic("float32", "float32", "mean", weighted=True),
    Arithmetic("float32", "float32", "sum", accumulate=True),
    Arithmetic("float32", "float32", "mean", weighted=True, accumulate=True),
    Arithmetic("float64", "float64", "sum"),
    Arithmetic("float64", "float64", "min"),
    Arithmetic("float16", "float16", "sum"),
    Arithmetic("bfloat16", "float32", "sum"),
    Arithmetic("complex64", "complex64", "sum"),
    Arithmetic("complex64", "complex64", "mean", weighted=True),
    Arithmetic("uint8", "uint64", "sum"),
    Arithmetic("uint8", "uint8", "mean"),
    Arithmetic("uint8", "uint8", "max"),
    Arithmetic("int16", "int16", "min", accumulate=True),
    Arithmetic("int64", "int64", "sum"),
]
MEDIUM = {"least": 100_000, "most": 5_000_000}


@pytest.fixture
def most(simulated):
    return 400 if simulated else 4000


@pytest.fixture
def rounds(backend, simulated):
    """How many geometries a test of col2im tries. A GPU compiles for each one."""
    return 20 if backend == "cpu" else 4 if simulated else 2


def check_im2col(rng, case, dtype, backend, expect=reference.im2col):
    image = Guarded(rng, cases.random_bits(rng, case.shape, dtype), strided=rng.random() < 0.3).array
    options = {"pad_value": int(rng.integers(2)), **case.options}
    expected = expect(image, **options)
    if rng.random() < 0.3:
        assert_same_bits(im2col(image, backend=backend, **options), expected, case)
        return
    out = Guarded(rng, cases.random_bits(rng, case.cols_shape, dtype), strided=rng.random() < 0.3)
    assert im2col(image, out=out.array, backend=backend, **options) is out.array
    assert_same_bits(out.array, expected, case)
    assert out.intact(), case


def check_col2im(rng, case, arithmetic, backend, expect=reference.col2im):
    cols = cases.whole_numbers(rng, case.cols_shape, arithmetic.cols)
    cols = Guarded(rng, cols, strided=rng.random() < 0.25).array
    weights = rng.integers(0, 5, case.kernel_size) / 2 if arithmetic.weighted else None
    options = {"reduce": arithmetic.reduce, "weights": weights, "fill_value": int(rng.integers(3))}
    options |= case.options
    start = cases.whole_numbers(rng, case.shape, arithmetic.result)
    exact = expect(cols, case.shape, **options)
    expected = reference.rounded(exact + start if arithmetic.accumulate else exact, arithmetic.result)

    if arithmetic.accumulate or rng.random() < 0.7:
        out = Guarded(rng, start, strided=rng.random() < 0.3)
        result = col2im(
            cols, case.shape, out=out.array, accumulate=arithmetic.accumulate, backend=backend, **options
        )
        assert result is out.array
        assert out.intact(), case
    else:
        result = col2im(cols, case.shape, dtype=arithmetic.result, backend=backend, **options)
    assert_same_values(result, expected, case, roundings=2 * (arithmetic.reduce == "mean"))


@pytest.mark.parametrize("pad_mode", cases.PAD_MODES)
@pytest.mark.parametrize("rank", range(1, 7))
def test_im2col_over_geometries(rng, backend, most, rank, pad_mode):
    for _ in range(10 if backend == "cpu" else 2):
        case = cases.draw(rng, most, rank=rank, pad_mode=pad_mode)
        check_im2col(rng, case, cases.pick(rng, cases.DTYPES), backend)


@pytest.mark.parametrize("dtype", cases.DTYPES)
def test_im2col_moves_the_bits_of_every_dtype(rng, backend, most, dtype):
    check_im2col(rng, cases.draw(rng, most, pad_mode="constant"), dtype, backend)


@pytest.mark.parametrize("pad_mode", cases.PAD_MODES)
@pytest.mark.parametrize("rank", range(1, 7))
def test_col2im_over_geometries(rng, backend, most, rounds, rank, pad_mode):
    for _ in range(rounds // 2):
        case = cases.draw(rng, most, rank=rank, pad_mode=pad_mode)
        check_col2im(rng, case, cases.pick(rng, ARITHMETIC[:5]), backend)


@pytest.mark.parametrize("arithmetic", ARITHMETIC, ids=str)
def test_col2im_over_dtypes_and_reductions(rng, backend, most, rounds, arithmetic):
    for _ in range(rounds):
        check_col2im(rng, cases.draw(rng, most), arithmetic, backend)


@pytest.mark.parametrize("rank", [2, 3])
def test_a_pad_mode_for_each_axis(rng, backend, most, rounds, rank):
    for _ in range(rounds):
        modes = tuple(cases.pick(rng, ("constant", *cases.PAD_MODES)) for _ in range(rank))
        case = cases.draw(rng, most, rank=rank, pad_mode=modes)
        check_im2col(rng, case, "float32", backend)
        check_col2im(rng, case, cases.pick(rng, ARITHMETIC[:5]), backend)


@pytest.mark.parametrize("kind", [list, np.array, collections.deque])
def test_pad_modes_may_be_any_sequence(kind):
    cols = im2col([[1, 2]], 1, padding=1, pad_mode=kind(["constant", "wrap"]), pad_value=9, order="K *L")
    assert cols.tolist() == [[[9, 9, 9, 9], [2, 1, 2, 1], [9, 9, 9, 9]]]


@pytest.mark.parametrize("pad_mode", cases.PAD_MODES)
def test_padding_many_times_wider_than_the_image(rng, backend, pad_mode):
    for size, padding in itertools.product([1, 2, 3], [(9, 14), (0, 13), (13, 0)]):
        case = Case((size,), (3,), "W", padding=(padding,), pad_mode=pad_mode)
        check_im2col(rng, case, "float32", backend)
        check_col2im(rng, case, ARITHMETIC[0], backend)


def test_every_small_stride_and_dilation(rng, backend, simulated):
    pairs = [(2, 2), (4, 6), (6, 4), (3, 5), (6, 9)]
    if backend == "cpu" or simulated:
        pairs = itertools.product(range(1, 7), repeat=2)
    for stride, dilation in pairs:
        case = Case((37,), (5,), "W", stride=stride, dilation=dilation, padding=((3, 2),))
        check_col2im(rng, case, ARITHMETIC[0], backend)


def test_every_permutation_of_layout_and_of_order(rng, backend):
    sizes = {"N": 2, "G": 3, "C": 2, "H": 3, "W": 2}
    pairs = list(zip(itertools.permutations(sizes), rng.permutation(120), strict=True))
    orders = list(itertools.permutations("NGCKL"))
    for layout, order in pairs[:: 1 if backend == "cpu" else 12]:
        shape = tuple(sizes[letter] for letter in layout)
        case = Case(shape, (2, 2), "".join(layout), padding=((1, 0), 0), order=" ".join(orders[order]))
        check_im2col(rng, case, "float32", backend)
        check_col2im(rng, case, ARITHMETIC[0], backend)


@pytest.mark.parametrize("pad_mode", cases.PAD_MODES)
def test_col2im_is_the_adjoint_of_im2col(rng, backend, most, rounds, pad_mode):
    for _ in range(rounds // 2):
        case = cases.draw(rng, most, pad_mode=pad_mode)
        image, cols = (rng.integers(-(2**20), 2**20, shape) for shape in (case.shape, case.cols_shape))
        forward = im2col(image, backend=backend, **case.options)
        back = col2im(cols, case.shape, backend=backend, **case.options)
        assert np.vdot(forward, cols) == np.vdot(image, back), case


@pytest.mark.parametrize(("dtype", "reduce"), [("float32", "mean"), ("float32", "max"), ("float64", "min")])
def test_reductions_invert_im2col(rng, backend, most, rounds, dtype, reduce):
    for _ in range(rounds // 2):
        case = cases.draw(rng, most)
        image = cases.whole_numbers(rng, case.shape, dtype)
        cols = im2col(image, pad_value=99, backend=backend, **case.options)
        back = col2im(cols, case.shape, reduce=reduce, fill_value=np.nan, backend=backend, **case.options)
        covered = reference.fast_col2im(np.ones(cols.shape), case.shape, **case.options) > 0
        assert_same_values(back, np.where(covered, image, np.nan), case)


@pytest.mark.parametrize("seed", range(4))
def test_agreement_with_unfold_and_fold(rng, backend, simulated, seed):
    torch = pytest.importorskip("torch")
    ranges = {"kernel_size": (1, 4), "stride": (1, 4), "padding": (0, 3), "dilation": (1, 3)}
    window = {name: tuple(rng.integers(*bounds, 2).tolist()) for name, bounds in ranges.items()}
    shape = (2, 2, 5, 6) if simulated else (3, 5, 29, 43)
    image = cases.whole_numbers(rng, shape)
    unfolded = torch.nn.functional.unfold(torch.from_numpy(image), **window).numpy()
    assert_same_bits(im2col(image, backend=backend, **window), unfolded, window)
    cols = cases.whole_numbers(rng, unfolded.shape)
    folded = torch.nn.functional.fold(torch.from_numpy(cols), shape[2:], **window).numpy()
    assert_same_values(col2im(cols, shape, backend=backend, **window), folded, window)


@pytest.mark.parametrize("seed", range(6))
@pytest.mark.parametrize("dtype", ["uint8", "int16", "float32", "float64", "complex128"])
def test_medium_im2col(rng, compiled_backend, dtype, seed):
    case = cases.draw(rng, rank=[1, 2, 2, 2, 3, 4][seed], **MEDIUM)
    check_im2col(rng, case, dtype, compiled_backend, reference.fast_im2col)


@pytest.mark.parametrize("arithmetic", ARITHMETIC, ids=str)
def test_medium_col2im(rng, compiled_backend, arithmetic):
    for rank in [1, 2, 3] if compiled_backend == "cpu" else [cases.pick(rng, [1, 2, 2, 3])]:
        case = cases.draw(rng, least=100_000, most=1_500_000, rank=rank)
        check_col2im(rng, case, arithmetic, compiled_backend, reference.fast_col2im)


# What users run most, and so what has fast paths; odd sizes leave a remainder in every tile.
USUAL = {
    "convolution": Case((3, 19, 57, 61), (3, 3), "NCHW", padding=1),
    "convolution, channels last": Case((3, 57, 61, 19), (3, 3), "NHWC", padding=1),
    "strided": Case((2, 33, 59, 56), (3, 3), "NCHW", stride=2, padding=1),
    "dilated": Case((2, 16, 41, 37), (3, 3), "NCHW", dilation=2, padding=2),
    "stem": Case((2, 3, 225, 223), (7, 7), "NCHW", stride=2, padding=3),
    "stem, channels last": Case((2, 225, 223, 3), (7, 7), "NHWC", stride=2, padding=3),
    "pointwise": Case((4, 67, 28, 29), (1, 1), "NCHW"),
    "small planes": Case((16, 250, 7, 7), (3, 3), "NCHW", padding=1),
    "patch embedding": Case((5, 3, 224, 240), (16, 16), "NCHW", stride=16),
    "patch embedding, channels last": Case((5, 224, 240, 3), (16, 16), "NHWC", stride=16),
    "one plane": Case((701, 733), (3, 3), "HW", padding=1, pad_mode="reflect"),
    "patches": Case((131, 127), (8, 8), "HW", order="*L *K"),
    "tiles": Case((301, 333, 3), (64, 64), "HWC", 32, "cover", order="L *K C", pad_mode="edge"),
    "layout change": Case((2, 24, 45, 47), (3, 3), "NCHW", padding=1, order="(N L) (K C)"),
    "layout change, back": Case((2, 45, 47, 24), (3, 3), "NHWC", padding=1, order="(C K) (N L)", flip=True),
    "audio frames": Case((2, 100_003), (400,), "NT", 160, 200, order="N L K", pad_mode="reflect"),
    "long frames": Case((200_000,), (4096,), "T", stride=1024),
    "volume": Case((1, 3, 21, 34, 35), (3, 3, 3), "NCDHW", padding=1),
}  # fmt: skip


@pytest.mark.parametrize("case", USUAL.values(), ids=USUAL)
def test_usual_shapes(rng, compiled_backend, case):
    for dtype in "uint8", "float16", "float32":
        image = cases.whole_numbers(rng, case.shape, dtype)
        cols = im2col(image, backend=compiled_backend, **case.options)
        assert_same_bits(cols, reference.fast_im2col(image, **case.options))
    cols = cases.whole_numbers(rng, case.cols_shape)
    out = Guarded(rng, np.full(case.shape, math.nan, np.float32))
    col2im(cols, case.shape, out=out.array, backend=compiled_backend, **case.options)
    assert_same_values(out.array, reference.fast_col2im(cols, case.shape, **case.options).astype(np.float32))
    assert out.intact()


@pytest.mark.parametrize("name", ["convolution", "stem, channels last", "one plane", "audio frames"])
def test_sums_are_the_same_for_any_number_of_threads(rng, name):

    case, threads = USUAL[name], numba.get_num_threads()
    cols = rng.standard_normal(case.cols_shape, np.float32)  # these sums depend on their order
    first = col2im(cols, case.shape, **case.options)
    try:
        for count in {1, min(3, threads), threads}:
            numba.set_num_threads(count)
            assert_same_bits(col2im(cols, case.shape, **case.options), first, count)
    finally:
        numba.set_num_threads(threads)


def test_sums_are_the_same_from_run_to_run(rng, compiled_backend):
    case = USUAL["convolution"]
    cols = rng.standard_normal(case.cols_shape, np.float32)
    first, *others = (col2im(cols, case.shape, backend=compiled_backend, **case.options) for _ in range(4))
    for other in others:
        assert_same_bits(other, first)
    expected = reference.fast_col2im(cols, case.shape, **case.options).astype(np.float32)
    assert_same_values(first, expected, roundings=8)
