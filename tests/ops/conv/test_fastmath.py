"""`fastmath` may round differently, within its bound."""

import dataclasses

import numpy as np
import pytest

import numcol
from tests.support import conv_reference
from tests.support.cases import Guarded, assert_same_bits
from tests.support.conv_checks import assert_within_bound
from tests.support.conv_problems import OPERATIONS, Problem, random_values

LAYER = Problem("NHWC", (19, 22), (3, 3), 65, 65, batch=2, padding=1)
VARIANTS = {
    "plain": {},
    "deep": {"channels": 256, "filters": 64, "size": (14, 14)},
    "thin": {"channels": 3, "filters": 17},
    "one pixel": {"size": (1, 1)},
    "channels first": {"layout": "NCHW"},
    "unpadded": {"padding": 0},
    "uneven and flipped": {"padding": ((0, 5), (2, 1)), "flip": True},
    "reflected": {"pad_mode": "reflect"},
    "grouped": {"groups": 2, "channels": 32, "filters": 33},
    "strided and dilated": {"stride": (1, 2), "dilation": (2, 1)},
}


@pytest.mark.parametrize("operation", OPERATIONS)
@pytest.mark.parametrize("changes", VARIANTS.values(), ids=VARIANTS)
def test_the_bound(rng, compiled_backend, operation, changes):
    problem = dataclasses.replace(LAYER, **changes)
    factors, keywords = problem.factors(rng, operation), problem.keywords(operation)
    exact = getattr(conv_reference, operation)(*factors, **keywords)
    out = Guarded(rng, np.full(exact.shape, np.nan, np.float32))
    getattr(numcol, operation)(*factors, fastmath=True, out=out.array, backend=compiled_backend, **keywords)
    assert_within_bound(out.array, exact)
    assert out.intact()


def test_the_bound_where_the_image_is_all_positive(rng, compiled_backend):
    image, weight = LAYER.factors(rng, "conv")
    image = np.abs(image) + 1
    result = numcol.conv(image, weight, fastmath=True, backend=compiled_backend, **LAYER.options)
    assert_within_bound(result, conv_reference.conv(image, weight, **LAYER.options))


def test_through_conv_objects_with_an_epilogue(rng, compiled_backend):
    weight, bias = random_values(rng, LAYER.weight_shape), random_values(rng, LAYER.filters)
    options = {"epilogue": lambda v, d: max(v + d, 0), "fastmath": True, "backend": compiled_backend}
    layer = numcol.Conv(weight, bias, **options, **LAYER.options)
    for size in (19, 22), (2, 3), (30, 9):
        image, residual = random_values(rng, (2, 1, *size, 65))
        exact = np.maximum(conv_reference.conv(image, weight, bias, **LAYER.options) + residual, 0)
        assert_within_bound(layer(image, residual), exact)


@pytest.mark.parametrize("dtype", ["int8", "float64"])
def test_it_changes_nothing_where_nothing_applies(rng, compiled_backend, dtype):
    factors, options = LAYER.factors(rng, "conv", dtype), LAYER.options | {"backend": compiled_backend}
    assert_same_bits(numcol.conv(*factors, fastmath=True, **options), numcol.conv(*factors, **options))
