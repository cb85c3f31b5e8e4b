"""`map_windows` gives what its function gives in Python, on a NumPy window."""

import functools
import math

import ml_dtypes
import numba
import numpy as np
import pytest
from numpy.lib.stride_tricks import sliding_window_view

from numcol import map_windows
from tests.support import cases, random_programs, window_functions
from tests.support.window_functions import FILTERS, LANGUAGE, WIDENING, check, draw_image

FUNCTIONS = pytest.mark.parametrize("func", FILTERS + LANGUAGE, ids=lambda func: func.__name__)
UNROLLED, ROLLED = (3, 3), (5, 17)


def image_for(rng, kernel, dtype, backend, wild=False):
    """Rows of several vectors and a remainder; for the simulator, a few windows."""
    more = (0, 2) if backend == "simulator" else (1, 70)
    return draw_image(rng, tuple(np.add(kernel, more)), dtype, wild)


@FUNCTIONS
def test_compiled(rng, compiled_backend, func):
    """The CPU has time for half of the functions with each window; the simulator takes the other half."""
    is_odd = (FILTERS + LANGUAGE).index(func) % 2
    for kernel in [(UNROLLED, ROLLED)[is_odd]] if compiled_backend == "cpu" else [UNROLLED, ROLLED]:
        dtype = cases.pick(rng, ["uint8", "float32"])
        for wild in False, func not in window_functions.NEED_SMALL_VALUES:
            image = image_for(rng, kernel, dtype, compiled_backend, wild)
            check(func, image, kernel, backend=compiled_backend, may_widen=func in WIDENING)


@FUNCTIONS
def test_in_the_simulator(rng, func):
    """It takes no function that has no graph, so each of these runs on vectors and on a GPU."""
    kernel = (ROLLED, UNROLLED)[(FILTERS + LANGUAGE).index(func) % 2]
    dtype = cases.pick(rng, ["int8", "uint16", "int32", "float64"])
    image = image_for(rng, kernel, dtype, "simulator", func not in window_functions.NEED_SMALL_VALUES)
    check(func, image, kernel, backend="simulator", may_widen=func in WIDENING)


def test_random_programs(request, compiled_backend):
    option = request.config.getoption
    for number in range(option("--sweep") or 12):
        rng = np.random.default_rng([option("--seed"), number])
        kernel = cases.pick(rng, [(3, 3), (2, 5), (6, 7), (3, 18)])
        func, source = random_programs.draw(rng, kernel, depth=2)
        print(source)
        check(func, image_for(rng, kernel, "int16", compiled_backend), kernel, backend=compiled_backend)


def arithmetic(w):
    a, b = w
    return a + b, a * b, a - b, a // b, a % b, -a, abs(a), a**2, a + 1, a * 0.5, a / b, a < b, a == 200


def bitwise(w):
    a, b = w
    return a & b, a | 1, a ^ b, ~a, a << (b & 15), a >> b % 80, a > -1, int(a) < int(b) // 2, np.fmod(a, b)


def ufuncs(w):
    a, b = w
    return (
        np.maximum(a, b), np.fmin(a, b), max(a, b), min(a, b), np.sign(a), np.clip(a, 1, 2), np.isfinite(a),
        np.floor(a), np.round(a), np.where(a, a, 0.1), np.logical_xor(a, b), np.copysign(1.0, a), np.tanh(a),
        np.sqrt(a), np.exp(a), np.log(a), np.arctan2(a, b), np.hypot(a, b), np.logaddexp(a, b), abs(a) ** b,
    )  # fmt: skip


@pytest.mark.parametrize(
    ("func", "dtype"),
    [
        *((arithmetic, dtype) for dtype in ("uint8", "int16", "uint32", "int64", "uint64", "float32")),
        *((bitwise, dtype) for dtype in ("int8", "uint16", "int32", "int64")),
        *((ufuncs, dtype) for dtype in ("float32", "float64")),
    ],
    ids=lambda value: getattr(value, "__name__", value),
)
def test_numbers_wrap_and_promote_as_numpys_do(rng, func, dtype):
    check(func, draw_image(rng, (24,), dtype, wild=True), (2,), backend="simulator")


@numba.njit
def jitted_sums(w):
    total = 0
    for value in w:
        total += value
    return total, w[0] + w[1], (w * 300).max(), w.max()


def test_in_a_function_that_is_jitted_integers_widen_as_in_numba():
    image = np.uint8([200, 250, 3, 255])
    check(lambda w: (*jitted_sums(w), jitted_sums(w)[3] + 200), image, (3,), backend="simulator")
    assert map_windows(jitted_sums, image, 3, backend="simulator")[0].tolist() == [453, 508]


@pytest.mark.parametrize("dtype", ["bool", "uint64", "float64"])
def test_reductions_of_other_dtypes(rng, dtype):
    check(window_functions.reductions, draw_image(rng, (4, 5), dtype, wild=True), (4, 3), backend="simulator")


def test_integers_of_both_signs_compare_by_value():
    signed, unsigned = np.int64([-1, -1, 2**63 - 1, 5]), np.uint64([2**64 - 1, 0, 2**63, 5])
    check(lambda a, b: (a[0] < b[0], a[0] == b[0]), (signed, unsigned), (1,), backend="simulator")


@pytest.mark.parametrize("dtype", [np.float16, ml_dtypes.bfloat16])
def test_small_floats_are_computed_in_float32_and_rounded_once(rng, dtype):
    image = rng.normal(size=40).astype(dtype)
    wide = image.astype(np.float32)
    result = map_windows(lambda w: w[0] + w[1] - w[2], image, 3)
    cases.assert_same_bits(result, (wide[:-2] + wide[1:-1] - wide[2:]).astype(dtype))


def test_where_python_would_raise_a_kernel_gives_numpys_answer():
    def func(w):
        return 1 / int(w[0]), 7 // int(w[0]), math.sqrt(w[0] - 1), math.log(w[0])

    result = map_windows(func, np.zeros(1), 1, backend="simulator")
    np.testing.assert_array_equal(np.concatenate(result), [np.inf, 0, np.nan, -np.inf])


def test_a_long_sum_outgrows_32_bits(compiled_backend):
    def func(w):
        total = 0
        for i in range(len(w)):
            for j in range(w.shape[1]):
                total += int(w[i, j]) * 100
        return total

    result = map_windows(func, np.full((19, 40), 65535, np.uint16), 19, backend=compiled_backend)
    assert result.tolist() == [[6553500 * 361] * 22]


def weighted(w):
    return (w.ravel() * np.arange(w.size)).sum() + w.flat[w.argmax() - 1]


@pytest.mark.parametrize("rank", [1, 2, 3, 4])
def test_any_geometry(rng, backend, simulated, rank):
    case = cases.draw(rng, most=60 if simulated else 3000, rank=rank, order="N G C *L *K", flip=False)
    image, options = cases.whole_numbers(rng, case.shape, "int16"), case.options
    del options["flip"], options["order"]
    taps = cases.reference.im2col(image, **case.options, pad_value=3)
    taps = taps.reshape(*taps.shape[:-rank], math.prod(case.kernel_size))
    named = "NGC" + "".join(letter for letter in case.layout if letter not in "NGC")
    expected = np.einsum(f"{named}->{case.layout}", np.apply_along_axis(weighted, -1, taps))
    cases.assert_same_values(map_windows(weighted, image, pad_value=3, backend=backend, **options), expected)


def test_a_tuple_of_images(rng, backend):
    first, second = rng.random((4, 6), np.float32), rng.integers(0, 99, (6, 4)).astype(">i2").T
    check(window_functions.correlation, (first, second), (3, 4), backend=backend)


def test_operands_broadcast(rng, backend):
    def func(w, row, full, scale, flag, strong):
        return (w[0, 0] > row) * full * scale if flag else w.max() + strong

    operands = rng.random(4, np.float32), rng.integers(0, 9, (2, 1), np.uint8), 0.5, True, np.float64(2)
    check(func, rng.random((3, 5), np.float32), (2, 2), operands, backend)


def test_a_numpy_function_or_a_partial_will_do(rng):
    image = draw_image(rng, (9,), "uint8")
    for func in np.median, max, functools.partial(lambda w, at: w[at], at=1):
        check(func, image, (4,), backend="simulator")


def test_tuples_of_results_go_to_outs_that_may_overlap_the_image(backend):
    block = np.arange(12.0) ** 2
    windows = sliding_window_view(block.copy(), 3)
    outs = block[:10], np.zeros(10, np.uint8)
    results = map_windows(lambda w: (w.sum(), w[2] * 2.5), block, 3, out=outs, backend=backend)
    assert results[0] is outs[0] and results[1] is outs[1]
    np.testing.assert_array_equal(outs[0], windows.sum(1))
    np.testing.assert_array_equal(outs[1], np.rint(windows[:, 2] * 2.5).clip(0, 255))


SCALE, WEIGHTS = 1.0, np.ones(20)


def scaled(value):
    return value * SCALE


def test_what_is_captured_is_read_at_every_call(rng, compiled_backend, monkeypatch):
    image, taps, places = rng.random(60), np.ones(2), [0, 1]

    def func(w, bias, power=1):
        return scaled(w[places[0]] ** power) + (w[:2] * taps).sum() + sum(w * WEIGHTS) * limit + bias

    for limit in 1, 2, 2.5, 1:
        monkeypatch.setitem(globals(), "SCALE", limit / 4)
        monkeypatch.setitem(globals(), "WEIGHTS", rng.random(20))
        taps[0] += 1
        places[0], func.__defaults__ = int(limit), (int(limit),)
        check(func, image, (20,), (limit * 3.0,), compiled_backend)


def test_new_captured_values_compile_nothing(rng, monkeypatch):
    image = rng.random((9, 40), np.float32)

    def run():
        kernel, limit = rng.random((3, 3), np.float32), rng.random()
        check(lambda w, bias: (w * kernel).sum() + (w[0, 0] > limit) + bias, image, (3, 3), (rng.random(),))

    run()
    monkeypatch.setattr("numba.njit", None)
    monkeypatch.setattr("numcol.jit.cache.read", None)
    run()
