"""Seeded calls on Dask arrays at real sizes, against plain NumPy in float64.

``--geometries 3000 --seed 1`` draws many more, and gives every dtype to every operation.
"""

import functools

import numpy as np
import pytest

import numcol
from tests.support import conv_reference, reference
from tests.support.cases import (
    assert_same_bits,
    assert_same_values,
    pick,
    whole_numbers,
)
from tests.support.large_images import (
    MOST_ENTRIES,
    as_users_have_it,
    check_map_patches,
    draw_call,
    for_each_dtype,
    generators,
)


def pytest_generate_tests(metafunc):
    for_each_dtype(metafunc, ["float32"])


@pytest.fixture
def draws(request, dtype):
    return generators(request, dtype)


@pytest.fixture
def lazily():
    """Calls a function on an array in chunks, and checks what the lazy result declares of each block."""
    da = pytest.importorskip("dask.array")

    def call(rng, function, array, *arguments, **options):
        sides = [
            pick(rng, [size, size // 2 + 1, size // 3 or 1, 1 << size.bit_length() >> 2 or 1])
            for size in array.shape
        ]
        for axis in rng.permutation(array.ndim)[3:]:
            sides[axis] = -1
        lazy = function(da.from_array(array, chunks=sides, name=False), *arguments, **options)
        lazy = lazy.persist(scheduler="synchronous")
        for index in np.ndindex(*lazy.numblocks):
            block, declared = lazy.dask[lazy.name, *index], map(tuple.__getitem__, lazy.chunks, index)
            assert (block.shape, block.dtype) == (tuple(declared), lazy.dtype)
        return lazy.compute(scheduler="synchronous")

    return call


FILTERS = {1: (3, 10, 31), 2: (1, 2, 3, 4, 7, 14), 3: (2, 3)}


def test_dask_map_patches(draws, dtype, lazily):
    for rng in draws[::2]:

        def run(func, image, *arguments, rng=rng, **options):
            return lazily(rng, functools.partial(numcol.map_patches, func), image, *arguments, **options)

        check_map_patches(rng, dtype, run)


def test_dask_columns(draws, dtype, lazily):
    for rng in draws[::2]:
        image, kernel, options = draw_call(rng, dtype, FILTERS, MOST_ENTRIES // 4)
        options["order"] = pick(rng, [None, " ".join([*sorted({*"NC"} & {*options["layout"]}), "*L *K"])])
        note = image.shape, image.strides, kernel, options
        cols = lazily(rng, numcol.im2col, image, kernel, **options)
        assert_same_bits(cols, reference.fast_im2col(image.astype(dtype), kernel, **options), note)

        cols = as_users_have_it(rng, whole_numbers(rng, cols.shape, dtype))
        options["reduce"], wide = pick(rng, ["sum", "mean"]), np.result_type(np.float64, cols.dtype)
        back = lazily(rng, numcol.col2im, cols, image.shape, kernel, dtype=wide, **options)
        assert_same_values(back, reference.fast_col2im(cols, image.shape, kernel, **options), note, 2)


def test_dask_conv(draws, dtype, lazily):
    for rng in draws[::2]:
        image, kernel, options = draw_call(rng, dtype, FILTERS)
        layout = options["layout"]
        plain = (pick(rng, [1, 3, 8]), image.shape[layout.index("C")]) if "C" in layout else ()
        options["weight_layout"] = "OI"[: len(plain)] + layout.replace("N", "").replace("C", "")
        weight = as_users_have_it(rng, rng.integers(0, 2, (*plain, *kernel)).astype(dtype))
        result = lazily(rng, numcol.conv, image, weight, **options)
        exact = conv_reference.conv(image, weight, **options)
        if result.dtype.kind in "iu":
            exact = exact.clip(np.iinfo(result.dtype).min, np.iinfo(result.dtype).max)
        assert_same_values(result, exact.astype(result.dtype), (image.shape, image.strides, kernel, options))
