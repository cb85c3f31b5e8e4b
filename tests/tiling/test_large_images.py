"""Seeded calls of map_patches at real sizes. ``--geometries 3000 --seed 1`` draws many more."""

import pytest

import numcol
from tests.support.large_images import check_map_patches, for_each_dtype, generators

# Each dtype compiles kernels of its own, so the suite has one for each way of summing.
COMMON_DTYPES = ("float32", "float64", "float16", "uint8", "int64", "complex64")


def pytest_generate_tests(metafunc):
    for_each_dtype(metafunc, COMMON_DTYPES)


@pytest.fixture
def draws(request, dtype):
    return generators(request, dtype)


def test_map_patches(draws, dtype, compiled_backend):
    with numcol.use_backend(compiled_backend):
        for rng in draws:
            check_map_patches(rng, dtype, numcol.map_patches)
