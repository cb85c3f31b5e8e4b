"""Each of the GPU's convolution kernels, on each op class that the GPU can run."""

import numpy as np
import pytest

import numcol
from numcol.cuda import backend as cuda_backend
from numcol.cuda import paths
from numcol.cuda.runtime import driver
from numcol.cuda.runtime.launch import Launch
from numcol.runtime import dispatch
from tests.support import conv_checks, conv_problems
from tests.support.cuda.conv_cases import (
    AMPERE,
    BY_NAME,
    CASES,
    HOPPER,
    TURING,
    features,
    layer,
    small_gpu,
    steer,
)


def by_name(case):
    return case.name


@pytest.fixture(autouse=True)
def fresh_programs():
    dispatch.forget_plans()
    yield
    dispatch.forget_plans()


@pytest.fixture(params=[HOPPER, (8, 9), AMPERE, TURING], ids=["wgmma", "mma with float8", "mma", "simt"])
def op_class(request, gpu, monkeypatch):
    """Plans as for an older GPU, whose kernels a newer one runs too."""
    real, capability = driver.device(driver.current_device()), request.param
    if real.capability < capability or (capability == HOPPER != real.capability):
        pytest.skip(f"needs compute capability {capability}")
    limits = small_gpu(capability)
    limits = limits._replace(most_shared_bytes=min(limits.most_shared_bytes, real.most_shared_bytes))
    monkeypatch.setattr(cuda_backend, "limits", lambda device: limits)
    # So that a block that stays takes several tiles.
    blocks = Launch.blocks
    monkeypatch.setattr(Launch, "blocks", lambda launch, resident: blocks(launch, 2))


@pytest.mark.parametrize("case", CASES, ids=by_name)
def test_a_case_is_planned_as_it_says(case):
    assert set(case.has.split()) <= features(case.launches(HOPPER))
    on_ampere, on_turing = (features(case.launches(older)) for older in (AMPERE, TURING))
    assert not {"wgmma", "general"} & on_ampere
    assert ("mma" in on_ampere) == (not {"simt", "direct"} & set(case.has.split()))
    assert not {"wgmma", "mma", "general"} & on_turing


@pytest.mark.parametrize("case", CASES, ids=by_name)
def test_a_case(case, op_class, rng, monkeypatch):
    steer(monkeypatch, case.has)
    conv_checks.check(rng, case.operation, case.problem, "cuda", case.dtype, **case.options)


@pytest.mark.parametrize("operation", ["conv", "conv_grad_weight"])
def test_channel_and_filter_counts(operation, op_class, rng):
    for channels in 1, 3, 17, 65:
        for filters in 1, 3, 17, 65:
            conv_checks.check(rng, operation, layer(channels, filters), "cuda", "float16")


@pytest.mark.parametrize(
    "name",
    [
        "merged groups",
        "row reuse in boxes",
        "float32",
        "phases",
        "stem",
        "short stem",
        "row reuse past the end",
        "pointwise",
        "float32 gradient",
        "merged gradient",
        "skipped taps",
        "stem's phases",
        "depthwise phases",
        "taps past the kernel",
        "gradient by rows",
    ],
)
def test_infinities_reach_only_their_own_sums(name, op_class, rng, monkeypatch):
    """These multiply zeros that are not in the true sums, or split each factor."""
    case = BY_NAME[name]
    keywords = case.problem.keywords(case.operation)
    steer(monkeypatch, case.has)
    for spoilt in 0, 1:
        factors = case.problem.factors(rng, case.operation, case.dtype)
        factors[spoilt].flat[[0, *rng.integers(factors[spoilt].size, size=2)]] = np.inf, -np.inf, np.nan
        exact, slack = conv_checks.expect(case.operation, *factors, **keywords)
        assert np.isfinite(exact).any() and np.isinf(exact).any()
        conv_checks.assert_close(
            getattr(numcol, case.operation)(*factors, backend="cuda", **keywords), exact, slack
        )


def test_an_epilogue_divides_exactly(op_class, rng):
    image, weight = rng.integers(-9, 9, (2, 20, 20, 64)), rng.integers(-9, 9, (64, 1, 1, 64))
    divisors = np.float32([0, -0.0, np.inf, np.nan, 1e-42, 3e38, 3, 7, *rng.standard_normal(56)])
    result = numcol.conv(
        np.float16(image), np.float16(weight), layout="NHWC", dtype="float32", backend="cuda",
        epilogue=lambda value, divisor: value / divisor, operands=(divisors,),
    )  # fmt: skip
    with np.errstate(all="ignore"):
        expected = np.float32(image @ weight[:, 0, 0].T) / divisors
    np.testing.assert_array_equal(result[..., 6:], expected[..., 6:])
    np.testing.assert_allclose(result, expected, rtol=3e-7, atol=1e-44)


@pytest.mark.parametrize("operation", conv_problems.OPERATIONS)
@pytest.mark.parametrize("name", ["simulator", "cuda"])
def test_the_general_kernel(operation, name, rng, monkeypatch, request):
    if name == "cuda":
        request.getfixturevalue("gpu")
    monkeypatch.setitem(paths.PATHS, "conv", [])
    monkeypatch.setitem(paths.PATHS, "conv_spaced", [])
    monkeypatch.setitem(paths.PATHS, "conv_grad_weight", [])
    for _ in range(5):
        conv_checks.check(rng, operation, conv_problems.draw(rng, 2000), name, biased=True, strided=0.5)


@pytest.mark.parametrize(
    ("operation", "problem", "dtype"),
    [
        ("conv", layer(12, 9, (4, 4), "NCHW", batch=2), "float32"),
        ("conv", layer(14, 9, (3, 3), batch=3), "float16"),
        ("conv_grad_weight", layer(7, 9, (3, 4), "NCHW", batch=3), "float32"),
    ],
)
def test_staging_in_slices(operation, problem, dtype, rng, monkeypatch):
    from numcol.cuda.conv.igemm import staging

    monkeypatch.setattr(staging, "slice_length", lambda batch, *sizes: batch - 1)
    conv_checks.check(rng, operation, problem, "simulator", dtype)
