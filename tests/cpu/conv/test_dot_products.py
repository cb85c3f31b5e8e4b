"""The CPU's dot-product instructions against the reference."""

import ml_dtypes
import numpy as np
import pytest

import numcol
from numcol.cpu.conv.common import configs, dot_products
from numcol.cpu.conv.direct import amx, selection
from numcol.jit import host
from tests.support import conv_checks
from tests.support.cpu.conv import check, layer, tuned

pytestmark = pytest.mark.skipif(not host.IS_X86, reason="needs an x86 processor")
HAS_BFLOAT16 = host.VECTOR_BYTES == 64 and "avx512bf16" in host.FEATURES
needs_amx = pytest.mark.skipif(not amx.is_available(), reason="needs AMX")
needs_bfloat16 = pytest.mark.skipif(not HAS_BFLOAT16, reason="needs AVX-512 for bfloat16")
PAIRS = [("int8", "int8"), ("uint8", "int8"), ("int8", "uint8"), ("uint8", "uint8")]


@pytest.fixture(autouse=True, params=[configs.IGEMM, pytest.param(configs.AMX, marks=needs_amx)])
def _bundled(monkeypatch, request):
    """One shape of the microkernel is enough, and each is a compile."""
    every = selection.candidates

    def bundling(plan):
        return [s for s in every(plan) if s.depth > 1 and s.kernel == request.param and s.shape.vectors == 2]

    monkeypatch.setattr(selection, "candidates", bundling)
    monkeypatch.setattr(dot_products, "_has_fast_bfloat16", lambda: HAS_BFLOAT16)


def check_layers(rng, *dtypes):
    for channels in 2, 3, 4, 17, 32, 65, 130:
        for operation in "conv", "conv_grad_image":
            with tuned(rng):
                problem = layer(rng, channels=channels, filters=max(channels % 48, 2), pad_mode="constant")
                check(rng, operation, problem, *dtypes)


@pytest.mark.parametrize(("image", "weight"), PAIRS)
def test_integers(rng, image, weight):
    check_layers(rng, image, weight, "int32")


@needs_bfloat16
@pytest.mark.parametrize(("dtype", "compute_dtype"), [("bfloat16", None), ("float32", "float8_e4m3fn")])
def test_floats(rng, dtype, compute_dtype):
    check_layers(rng, dtype, None, None, compute_dtype)


@needs_bfloat16
@pytest.mark.parametrize("operation", ["conv", "conv_grad_image"])
def test_what_is_not_finite_stays_in_its_windows(rng, operation):
    for index in range(12):
        problem = layer(rng, 300_000, channels=5, filters=5, pad_mode="constant")
        values = [each.astype(ml_dtypes.bfloat16) for each in problem.factors(rng, operation)]
        values[index % 2].flat[rng.integers(values[index % 2].size)] = np.inf if index % 4 < 2 else np.nan
        exact, slack = conv_checks.expect(operation, *values, **problem.keywords(operation))
        with tuned(rng):
            result = getattr(numcol, operation)(*values, **problem.keywords(operation))
        conv_checks.assert_close(result, exact, slack, problem)


@pytest.mark.parametrize(("image", "weight"), PAIRS)
def test_extremes_do_not_saturate(rng, image, weight):
    pixels, weights = (
        np.array([[info.min] * 64, [info.max] * 64], info.dtype) for info in map(np.iinfo, (image, weight))
    )
    with tuned(rng):
        result = numcol.conv(pixels[None], weights[:, None], layout="NWC")
    np.testing.assert_array_equal(result[0], pixels.astype(int) @ weights.T.astype(int))
