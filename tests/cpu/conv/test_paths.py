"""The CPU's fast convolutions against the reference.

Each is forced in turn, and the tuning constants shrink at random, so that small arrays get many tiles.
"""

import math
import os
import subprocess
import sys
import tracemalloc
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numba
import numpy as np
import pytest

import numcol
from numcol.cpu.conv.common import packing, staging
from numcol.cpu.conv.common.configs import ALONG_FILTERS, ALONG_GROUPS, ALONG_PIXELS
from numcol.cpu.conv.direct import planner as direct
from numcol.cpu.conv.direct import selection
from numcol.cpu.conv.winograd import planner as winograd
from numcol.cpu.runtime import threads
from numcol.jit import host
from numcol.runtime import dispatch
from tests.support import conv_checks, conv_problems, conv_reference
from tests.support.cases import Guarded, assert_same_bits, pick, random_bits
from tests.support.conv_problems import Problem, random_values
from tests.support.cpu.conv import LANES, check, layer, placed, tuned


def some_problems(rng, count):
    return [layer(rng) if index % 2 else conv_problems.draw(rng, 100_000, 500) for index in range(count)]


@pytest.mark.parametrize("along", LANES)
@pytest.mark.parametrize("operation", ["conv", "conv_transpose"])
def test_direct(rng, operation, along):
    for problem in some_problems(rng, 40):
        with tuned(rng, along=LANES[along]):
            check(rng, operation, problem)


@pytest.mark.skipif(not selection._HAS_HALF_VECTORS, reason="needs AVX-512")
def test_filters_that_end_in_half_a_vector(rng, monkeypatch):
    every = selection.candidates
    monkeypatch.setattr(selection, "candidates", lambda plan: [s for s in every(plan) if s.shape.half_tail])
    for _ in range(20):
        with tuned(rng):
            check(rng, "conv", layer(rng, filters=24))


@pytest.mark.parametrize("along", ["filters", "groups"])
def test_weight_gradient(rng, along):
    for problem in some_problems(rng, 40):
        with tuned(rng, along=LANES[along]):
            check(rng, "conv_grad_weight", problem)


@pytest.mark.parametrize(
    ("dtype", "options"),
    [
        ("float16", {}),
        ("float32", {"second": "bfloat16", "compute_dtype": "float8_e4m3fn"}),
        ("float64", {}),
        ("complex64", {}),
        ("int8", {"second": "uint8", "result": "int32"}),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_dtypes(rng, dtype, options):
    for along in LANES.values():
        for operation in "conv", "conv_grad_image", *["conv_grad_weight"] * (along != ALONG_PIXELS):
            for _ in range(2):
                with tuned(rng, along=along):
                    check(rng, operation, layer(rng, filters=3), dtype, **options)


@pytest.mark.parametrize(("operation", "stride"), [("conv", 1), ("conv", 2), ("conv_grad_image", 1)])
def test_winograd(rng, operation, stride):
    for _ in range(25):
        problem = layer(rng, kernel=(3, 3), stride=stride, dilation=1)
        values, keywords = problem.factors(rng, operation), problem.keywords(operation)
        exact = getattr(conv_reference, operation)(*values, **keywords)
        out = Guarded(rng, random_bits(rng, exact.shape, "float32"), rng.random() < 0.15)
        with tuned(rng, winograd.conv):
            arrays = (placed(rng, array) for array in values)
            getattr(numcol, operation)(*arrays, out=out.array, fastmath=True, **keywords)
        conv_checks.assert_close(out.array, exact, 5e-5 * np.abs(exact).max(), problem)
        assert out.intact(), problem


def test_winograd_rounds_alike_whoever_packs(rng):
    problem = Problem("NHWC", (9, 14), (3, 3), 65, 17, padding=1)
    (image, weight), options = problem.factors(rng, "conv"), problem.options | {"fastmath": True}
    with tuned(rng, winograd.conv), pytest.MonkeyPatch.context() as patch:
        patch.setattr(winograd, "_MOST_PACKINGS", 1 << 20)
        assert_same_bits(numcol.conv(image, weight, **options), numcol.Conv(weight, **options)(image))


@pytest.mark.parametrize("fastmath", [False, True])
def test_tiles_that_would_pack_their_own_weights_may_prove_unsuitable(rng, monkeypatch, fastmath):
    problem = Problem("NHWC", (12, 12), (3, 3), 96, 64, padding=1, pad_mode="reflect")
    (image, weight), options = problem.factors(rng, "conv"), problem.options | {"backend": "cpu"}
    dispatch.forget_plans()
    packed = numcol.Conv(weight, fastmath=fastmath, **options)(image)
    monkeypatch.setattr(staging, "_MOST_SEGMENTS", 0)
    result = numcol.conv(image, weight, fastmath=fastmath, **options)
    conv_checks.assert_close(result, packed, 1e-4 * np.abs(packed).max(), problem)


@pytest.mark.parametrize("along", LANES)
def test_a_function_with_operands(rng, along):
    for problem in some_problems(rng, 12):
        values = *problem.factors(rng, "conv"), random_values(rng, problem.bias_shape("conv"))
        exact, slack = conv_checks.expect("conv", *values, **problem.options)
        residual = random_values(rng, exact.shape, "float16")
        sign = rng.choice([-1, 1], [pick(rng, [1, size]) for size in exact.shape]).astype(np.int8)
        with tuned(rng, along=LANES[along]):
            result = numcol.conv(
                *values, **problem.options, operands=(placed(rng, residual), placed(rng, sign)),
                epilogue=lambda value, residual, sign: max(value + residual, 0) * sign,
            )  # fmt: skip
        conv_checks.assert_close(result, np.maximum(exact + residual, 0) * sign, slack + 1e-6, problem)


@pytest.mark.parametrize(
    ("name", "function"),
    [
        ("gelu", lambda x: x * np.vectorize(math.erfc)(-x / math.sqrt(2)) / 2),
        ("silu", lambda x: x / (1 + np.exp(-x))),
        ("sigmoid", lambda x: 1 / (1 + np.exp(-x))),
        ("tanh", np.tanh),
    ],
)
def test_activations_err_by_a_few_last_places(rng, name, function):
    sizes = np.concatenate([np.geomspace(1e-30, 500, 20_000), rng.uniform(0, 15, 50_000)])
    values = np.float32([*sizes, *-sizes, 0, np.nan, np.inf, -np.inf])
    with tuned(rng):
        result = numcol.conv(values, np.float32([1]), epilogue=name)
    np.testing.assert_allclose(
        result[:-3], function(values[:-3].astype(float)), rtol=6 * 2.0**-23, atol=1e-36
    )
    limits = {"sigmoid": [1, 0], "tanh": [1, -1]}.get(name, [np.inf, 0])
    np.testing.assert_array_equal(result[-3:], [np.nan, *limits])


@pytest.mark.parametrize("along", LANES)
@pytest.mark.parametrize("operation", ["conv", "conv_grad_image"])
def test_what_is_not_finite_stays_in_its_windows(rng, operation, along):
    for index in range(12):
        problem = layer(rng, 300_000, pad_mode="constant")
        values = problem.factors(rng, operation)
        values[index % 2].flat[rng.integers(values[index % 2].size)] = pick(rng, [np.inf, np.nan])
        exact, slack = conv_checks.expect(operation, *values, **problem.keywords(operation))
        with tuned(rng, along=LANES[along]):
            result = getattr(numcol, operation)(*values, **problem.keywords(operation))
        conv_checks.assert_close(result, exact, slack, problem)


@pytest.mark.skipif(numba.config.NUMBA_NUM_THREADS < 2, reason="needs two threads")
@pytest.mark.parametrize("operation", ["conv", "conv_grad_weight"])
def test_same_bits_for_any_number_of_threads(rng, operation, monkeypatch):
    before = numba.get_num_threads()
    for _ in range(12):
        problem, seed, results = layer(rng), rng.integers(1 << 30), []
        values = problem.factors(rng, operation)
        try:
            for count, planned in (1, 1), (2, 64):
                numba.set_num_threads(count)
                monkeypatch.setattr(threads, "available", lambda planned=planned: planned)
                with tuned(np.random.default_rng(seed)):
                    results.append(getattr(numcol, operation)(*values, **problem.keywords(operation)))
        finally:
            numba.set_num_threads(before)
        assert_same_bits(*results, problem)


@pytest.mark.parametrize("operation", ["conv", "conv_grad_weight"])
def test_python_threads_share_a_program(rng, operation):
    problem = Problem("NCHW", (30, 30), (3, 3), 17, 17, batch=3, padding=1)
    inputs = [problem.factors(rng, operation) for _ in range(4)] * 8

    def call(values):
        return getattr(numcol, operation)(*values, **problem.keywords(operation), backend="cpu")

    with tuned(rng), ThreadPoolExecutor(4) as pool:
        for together, values in zip(list(pool.map(call, inputs)), inputs, strict=True):
            assert_same_bits(together, call(values))


@pytest.mark.parametrize(
    ("problem", "along"),
    [
        (Problem("NHWC", (56, 56), (3, 3), 64, 64), ALONG_FILTERS),
        (Problem("NCHW", (224, 224), (7, 7), 3, 64, stride=2), ALONG_FILTERS),
        (Problem("NHWC", (56, 56), (3, 3), groups=128), ALONG_GROUPS),
        (Problem("NCHW", (256, 256), (7, 7), 3), ALONG_PIXELS),
    ],
)
def test_usual_layers_take_their_own_paths(rng, problem, along, monkeypatch):
    chosen, plain = [], packing.plain
    monkeypatch.setattr(
        packing, "plain", lambda plan, config: chosen.append(config.along) or plain(plan, config)
    )
    monkeypatch.setattr(packing, "by_algorithm", None)
    monkeypatch.setattr(direct, "_layers", {})
    dispatch.forget_plans()
    numcol.conv(*problem.factors(rng, "conv"), **problem.options, backend="cpu")
    assert chosen == [along]


@pytest.mark.parametrize("operation", ["conv", "conv_grad_image", "conv_grad_weight"])
def test_extra_memory_is_less_than_the_inputs(rng, operation):
    problem = Problem("NCHW", (28, 28), (3, 3), 64, 64, batch=8 * numba.get_num_threads(), padding=1)
    values = problem.factors(rng, operation)

    def peak():
        dispatch.forget_plans()
        tracemalloc.start()
        try:
            result = getattr(numcol, operation)(*values, **problem.keywords(operation), backend="cpu")
            return tracemalloc.get_traced_memory()[1] - result.nbytes
        finally:
            tracemalloc.stop()

    getattr(numcol, operation)(*values, **problem.keywords(operation), backend="cpu")  # compiles
    with ThreadPoolExecutor(1) as pool:  # a new thread has no scratch memory yet
        assert pool.submit(peak).result() < sum(array.nbytes for array in values)


@pytest.mark.skipif(not host.IS_X86, reason="compiles for an x86 processor")
@pytest.mark.parametrize("width", [16, 64])
def test_other_vector_widths(width):
    """With 16 bytes it has nothing but SSE2. LLVM splits vectors that are wider than the registers."""
    tests = "test_direct[conv-filters]", "test_direct[conv-groups]", "test_winograd[conv-1]"
    gradient = (
        Path(__file__).with_name("test_kinds_of_layer.py"),
        "test_depthwise[conv_grad_weight-kernel0-1]",
    )
    start = (
        f"import sys, pytest, numcol.jit.host as host; host.VECTOR_BYTES = {width}; sys.exit(pytest.main())"
    )
    bare = {"NUMBA_CPU_NAME": "x86-64", "NUMBA_CPU_FEATURES": "+sse,+sse2"} if width == 16 else {}
    child = subprocess.run(
        [
            sys.executable,
            "-c",
            start,
            "-q",
            "-p",
            "no:cacheprovider",
            *(f"{__file__}::{test}" for test in tests),
            "{}::{}".format(*gradient),
        ],
        cwd=Path(__file__).parents[3],
        env=os.environ | bare,
        capture_output=True,
        text=True,
        timeout=300,
    )
    assert child.returncode == 0, child.stdout[-3000:] + child.stderr[-3000:]
