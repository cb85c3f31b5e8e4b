"""Overlap-save convolution under `fastmath`: its geometry, its bound, and what it does with NaN."""

import concurrent.futures
import math

import ml_dtypes
import numba
import numpy as np
import pytest

import numcol
from numcol.cpu.conv.fft import planner as cpu_planner
from numcol.cpu.conv.fft import tiling
from numcol.cuda.conv.fft import planner as gpu_planner
from numcol.ops.conv import costs
from numcol.runtime import dispatch
from tests.support import conv_problems, conv_reference
from tests.support.cases import Guarded, assert_same_bits, pick, random_bits
from tests.support.conv_checks import FASTMATH_BOUND, assert_within_bound
from tests.support.conv_problems import OPERATIONS, Problem, random_values

signal = pytest.importorskip("scipy.signal")


def _forget_plans():
    dispatch.forget_plans()
    costs.cheapest_blocks.cache_clear()


@pytest.fixture
def chosen(monkeypatch):
    """Lists the cost model's answers, on whether to take the FFT."""
    answers, prefers = [], costs.prefers_fft
    monkeypatch.setattr(costs, "prefers_fft", lambda *args: answers.append(prefers(*args)) or answers[-1])
    _forget_plans()
    return answers


@pytest.fixture
def forced(monkeypatch, request):
    """Small problems take the FFT, in many blocks, tiles, slabs and chunks."""
    lengths, simulated = (
        costs._lengths,
        "backend" in request.fixturenames and request.getfixturevalue("simulated"),
    )
    monkeypatch.setattr(costs, "prefers_fft", lambda *args: costs.fft_seconds(*args) < math.inf)
    monkeypatch.setattr(costs, "_LEAST_LENGTH", 4)
    monkeypatch.setattr(costs, "_lengths", lambda *axis: lengths(*axis)[:3])
    monkeypatch.setattr(tiling, "_MOST_POINTS", 64)
    monkeypatch.setattr(cpu_planner, "_THREAD_POINTS", 1)
    monkeypatch.setattr(gpu_planner, "_CHUNK_BYTES", 256 if simulated else 2048)
    if simulated:  # the twins' barriers are quicker than those of Numba's simulator
        monkeypatch.setenv("NUMCOL_SIMULATE", "9.0")
        monkeypatch.setattr(gpu_planner, "_THREADS", 4)
    _forget_plans()
    yield
    _forget_plans()


def check(rng, operation, problem, backend, dtype="float32", second=None, result=None):
    values, keywords = [*problem.factors(rng, operation, dtype, second)], problem.keywords(operation)
    if operation in ("conv", "conv_transpose") and rng.random() < 0.5:
        values.append(random_values(rng, problem.bias_shape(operation), second or dtype))
    exact = getattr(conv_reference, operation)(*values, **keywords)
    arrays = *values, random_bits(rng, exact.shape, result or dtype)
    *inputs, out = (Guarded(rng, array, rng.random() < 0.3) for array in arrays)
    function = getattr(numcol, operation)
    function(*(each.array for each in inputs), out=out.array, fastmath=True, backend=backend, **keywords)
    assert_within_bound(
        out.array, exact, 1e-10 if dtype in ("float64", "complex128") else FASTMATH_BOUND, problem
    )
    assert out.intact(), problem


def exactly(image, weight):
    """The windows that lie within the image, by SciPy's FFT in float64."""
    return signal.correlate(image.astype(float), weight.astype(float), "valid", "fft")


@pytest.mark.parametrize("operation", OPERATIONS)
def test_random_geometries(rng, backend, forced, most, rounds, operation):
    for _ in range(rounds):
        steps = {} if operation in ("conv", "conv_grad_weight") else {"stride": 1}
        check(rng, operation, conv_problems.draw(rng, most, most // 10, **steps), backend)


@pytest.mark.parametrize(
    ("dtype", "second", "result"),
    [
        ("uint8", "float32", "uint8"),
        ("uint16", "float32", "float32"),
        ("float16", "float16", "float16"),
        (ml_dtypes.bfloat16, "float32", "float32"),
        ("float64", "float64", "float64"),
        ("complex64", "complex64", "complex64"),
        ("complex128", "float64", "complex128"),
    ],
)
def test_dtypes(rng, backend, forced, dtype, second, result):
    problem = Problem("HWC", (7, 6), (3, 2), groups=2, weight_layout="HW", padding="same", pad_mode="reflect")
    check(rng, "conv", problem, backend, dtype, second, result)


@pytest.mark.parametrize("kernel", [(1, 5), (5, 1)])
def test_one_filtered_axis(rng, compiled_backend, forced, kernel):
    check(rng, "conv", Problem("HW", (70, 90), kernel, padding="same", pad_mode="edge"), compiled_backend)


@pytest.mark.parametrize("dtype", ["float32", "float64", "complex64"])
def test_an_axis_that_is_summed_between_the_transforms(rng, forced, monkeypatch, dtype):
    monkeypatch.setattr(costs, "_SUMMED_PRODUCTS", -100)
    for _ in range(8):
        problem = conv_problems.draw(
            rng, 50_000, 5000, pick(rng, [2, 3]), channels=1, filters=1, groups=1, stride=1
        )
        check(rng, "conv", problem, "cpu", dtype)


@pytest.mark.parametrize("operation", ["conv_grad_image", "conv_grad_weight"])
def test_a_complex_gradient_is_conjugated(rng, backend, forced, operation):
    check(rng, operation, Problem("NCW", (9,), (3,), 2, 2, padding=1), backend, "complex64")


@pytest.mark.parametrize("pad_mode", ["constant", "edge", "reflect", "symmetric", "wrap"])
@pytest.mark.parametrize("size", [1, 2, 5])
def test_padding_wider_than_the_image(rng, backend, forced, pad_mode, size):
    check(rng, "conv", Problem("W", (size,), (9,), padding=((13, 17),), pad_mode=pad_mode), backend)


@pytest.mark.parametrize("spoiled", ["image", "weight"])
@pytest.mark.parametrize("value", [np.nan, np.inf])
def test_what_is_not_finite_goes_no_further_than_its_windows(rng, backend, forced, spoiled, value):
    problem = Problem("CW", (23,), (4,), 2, 2, groups=2, padding=2, flip=True, stride=pick(rng, [1, 2]))
    factors = dict(zip(("image", "weight"), problem.factors(rng, "conv"), strict=True))
    factors[spoiled].flat[-3] = value
    result = numcol.conv(**factors, fastmath=True, backend=backend, **problem.options)
    assert_within_bound(result, conv_reference.conv(**factors, **problem.options))


def test_a_huge_pixel_in_the_margin(rng, backend, forced):
    image, weight = random_values(rng, 40), np.float32([0, 1e-30, 1, 2, 1])
    image[:2] = 1e30, 1e12
    assert_within_bound(
        numcol.conv(image, weight, fastmath=True, backend=backend),
        conv_reference.conv(image, weight, layout="W"),
    )


@pytest.mark.parametrize("offset", [0, 1e5])
def test_the_gpu_needs_no_repair_for_an_offset(rng, forced, monkeypatch, offset):
    monkeypatch.setenv("NUMCOL_SIMULATE", "9.0")
    monkeypatch.setattr(gpu_planner._Planner, "_checks", lambda *arguments: [])
    image, weight = random_values(rng, 40) + offset, np.float32([1, -3, 3, -1])
    result = numcol.conv(image, weight, fastmath=True, backend="simulator")
    assert_within_bound(result, conv_reference.conv(image, weight, layout="W"))


def test_an_epilogue_through_a_conv_object(rng, backend, forced):
    problem = Problem("NCW", (17,), (5,), 2, 3, padding="same")
    weight, bias = random_values(rng, problem.weight_shape), random_values(rng, 3)
    options = {"epilogue": lambda v, d, s: max(v + d, 0) * s, "fastmath": True, "backend": backend}
    layer = numcol.Conv(weight, bias, **options, **problem.options)
    for size in 17, 6:
        image, residual = random_values(rng, (1, 2, size)), random_values(rng, (3, size))
        exact = np.maximum(conv_reference.conv(image, weight, bias, **problem.options) + residual, 0) * 0.5
        assert_within_bound(layer(image, residual, 0.5), exact)


@pytest.mark.parametrize(
    ("size", "kernel"),
    [
        ((1300, 1100), (83, 67)),
        ((600, 700), (255, 255)),
        ((2_000_000,), (4001,)),
        ((100, 110, 120), (25, 27, 29)),
    ],
)
def test_large_windows_take_the_fft(rng, compiled_backend, chosen, size, kernel):
    image, weight = random_values(rng, size), random_values(rng, kernel)
    result = numcol.conv(image, weight, layout="DHW"[-len(size) :], fastmath=True, backend=compiled_backend)
    assert chosen and all(chosen)
    assert_within_bound(result, exactly(image, weight))


@pytest.mark.parametrize(("dtype", "width"), [("float32", 3), ("int16", 41)])
def test_small_windows_and_integers_stay_direct(rng, chosen, dtype, width):
    image, weight = random_values(rng, (200, 200), dtype), random_values(rng, (width, width), dtype)
    assert_same_bits(numcol.conv(image, weight, fastmath=True), numcol.conv(image, weight))
    assert chosen and not any(chosen)


def _offset(rng, image, weight):
    return image + 1e5, weight - weight.mean()


def _ramp(rng, image, weight):
    return image + 100 * np.arange(image.shape[1]), weight + weight[::-1, ::-1] - 2 * weight.mean()


def _hot_corner(rng, image, weight):
    image[0, 0] = 1e9
    squares = np.add.outer(*(np.linspace(-6, 6, count) ** 2 for count in weight.shape))
    return image, np.exp(-squares / 2) * (2 + weight / 4)


def _stop_band(rng, image, weight):
    stripes = 1e4 * (-1) ** np.arange(image.shape[1])
    return image + stripes, signal.convolve(np.round(8 * weight[:, 1:]), [[1, 1]])


def _near_underflow(rng, image, weight):
    return image * 1e-25, weight * 1e-12


def _near_overflow(rng, image, weight):
    return (image + 5) * 1e35, weight / 100


@pytest.mark.parametrize("spoil", [_offset, _ramp, _hot_corner, _stop_band, _near_underflow, _near_overflow])
@pytest.mark.parametrize(
    ("compiled_backend", "rows"), [("cpu", 35), ("cpu", 151), ("cuda", 151)], indirect=["compiled_backend"]
)
def test_the_bound_where_an_fft_would_lose_it(rng, compiled_backend, chosen, spoil, rows):
    """With few rows of taps, the CPU transforms along one axis only."""
    factors = spoil(rng, rng.standard_normal((600, 700)), rng.standard_normal((rows, 151)))
    image, weight = (each.astype(np.float32) for each in factors)
    result = numcol.conv(image, weight, fastmath=True, backend=compiled_backend)
    assert chosen[0]
    assert_within_bound(result, exactly(image, weight))


def test_a_nan_stays_local_at_a_real_size(rng, compiled_backend, chosen):
    image, weight = random_values(rng, (1000, 1200)), random_values(rng, (91, 91))
    exact = exactly(image, weight)
    image[500, 20], exact[410:501, :21] = np.nan, np.nan
    assert_within_bound(numcol.conv(image, weight, fastmath=True, backend=compiled_backend), exact)
    assert chosen[0]


@pytest.mark.parametrize("width", [41, 255])
def test_the_bits_depend_on_no_threads(rng, compiled_backend, width):
    image, weight = random_values(rng, (700, 800)), random_values(rng, (width, width))

    def convolve(threads):
        numba.set_num_threads(min(threads, numba.config.NUMBA_NUM_THREADS))
        return numcol.conv(image, weight, fastmath=True, backend=compiled_backend)

    with concurrent.futures.ThreadPoolExecutor(3) as pool:
        first, *others = pool.map(convolve, [1, 2, 64])
    for other in others:
        assert_same_bits(other, first)
