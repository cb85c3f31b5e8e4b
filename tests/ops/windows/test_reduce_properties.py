"""reduce_windows against NumPy on random calls, and the laws that its results obey."""

import numpy as np
import pytest

from numcol import reduce_windows
from tests.support import cases, memory_layouts
from tests.support import windows_reference as reference
from tests.support.windows_reference import REDUCTIONS


@pytest.mark.parametrize("reduce", REDUCTIONS)
def test_random_calls(rng, backend, simulated, reduce):
    for _ in range(2 if simulated else 8):
        size = {"most": 40, "longest": 3} if simulated else {"most": 3000}
        reference.draw(rng, reduce=reduce, **size).run(rng, backend)


@pytest.mark.parametrize("reduce", REDUCTIONS)
def test_random_calls_with_large_windows(rng, compiled_backend, reduce):
    for _ in range(2):
        call = reference.draw(rng, most=150_000, least=40_000, longest=21, reduce=reduce)
        call.run(rng, compiled_backend, most_taps=300_000)


@pytest.mark.parametrize(
    ("shape", "source", "width", "reduce", "pad_mode"),
    [
        ((40, 2048), "uint8", 5, "var", "wrap"),
        ((40, 2048), "int16", 15, "sum", "edge"),
        ((12, 40, 128), "uint16", 7, "mean", "edge"),
        ((40, 2048), "float32", 17, "max", "reflect"),
        ((40, 2048), "uint16", 9, "median", "symmetric"),
    ],
)
def test_rows_of_whole_vectors_over_several_tiles(
    rng, compiled_backend, shape, source, width, reduce, pad_mode
):
    options = {"padding": "same", "pad_mode": pad_mode}
    reference.Call(shape, source, (width,) * len(shape), reduce, options).run(rng, compiled_backend)


@pytest.mark.parametrize("dtype", cases.DTYPES)
def test_every_dtype_in_and_out(rng, compiled_backend, dtype):
    reduce = cases.pick(rng, REDUCTIONS[:4] if "complex" in dtype else REDUCTIONS)
    plain = {"rank": 1, "longest": 4, "footprint": None, "return_indices": None}
    reference.draw(rng, reduce=reduce, source=dtype, dtype=None, **plain).run(rng, compiled_backend)
    reference.draw(rng, source="float32", dtype=dtype, **plain).run(rng, compiled_backend)


@pytest.mark.parametrize("reduce", ["mean", "var", "min", "median"])
def test_a_pixel_leaves_no_trace_outside_its_windows(rng, compiled_backend, reduce):
    image = rng.standard_normal((90, 150), np.float32)
    options = {"padding": 4, "pad_mode": "edge", "backend": compiled_backend}
    clean, seen = reduce_windows(image, 9, reduce, **options), np.zeros(image.shape, bool)
    seen[16:25, 26:35] = True
    for value in np.nan, np.inf, -np.inf, 3e38, -1e15:
        image[20, 30] = value
        spoiled = reduce_windows(image, 9, reduce, **options)
        cases.assert_same_bits(spoiled[~seen], clean[~seen], value)
        assert np.isnan(spoiled[seen]).all() or not np.isnan(value)


@pytest.mark.parametrize(("dtype", "offset"), [("float32", 1e6 + 0.3), ("float64", 1e15), ("uint16", 65530)])
def test_a_variance_ignores_an_offset_and_is_never_negative(rng, compiled_backend, dtype, offset):
    image = np.full((60, 140), offset, dtype)
    image[:, 70:] += rng.integers(0, 4, (60, 70)).astype(dtype)
    variance = reduce_windows(image, 7, "var", backend=compiled_backend)
    assert not variance[:, :64].any()
    assert (variance >= 0).all()
    reference.check(variance, image - image.min(), (7, 7), "var")


def test_an_index_points_at_its_value(rng, compiled_backend):
    image = rng.integers(0, 5, (2, 3, 17, 19)).astype(np.float32)
    values, indices = reduce_windows(
        image,
        3,
        "max",
        stride=2,
        padding=2,
        pad_mode="reflect",
        return_indices=True,
        backend=compiled_backend,
    )
    found = np.take_along_axis(image.reshape(2, 3, -1), indices.reshape(2, 3, -1), 2)
    cases.assert_same_bits(found.reshape(values.shape), values)


@pytest.mark.parametrize("memory", memory_layouts.READABLE)
def test_any_memory_gives_the_same_result(rng, memory):
    image = rng.integers(0, 999, (6, 7)).astype(np.int16)
    result = reduce_windows(
        memory_layouts.READABLE[memory](image), [np.int8(2), 3], "max", padding=np.int64(1)
    )
    reference.check(result, image, (2, 3), "max", padding=1)


@pytest.mark.parametrize("at_end", [False, True])
@pytest.mark.parametrize("reduce", ["sum", "max", "median"])
def test_nothing_is_read_beyond_the_image(rng, reduce, at_end):
    image = cases.fenced(rng.integers(0, 256, (37, 83), np.uint8), at_end)
    reference.check(reduce_windows(image, 5, reduce), image, (5, 5), reduce)


def test_out_may_be_the_image(rng, backend):
    image = rng.standard_normal((5, 6), np.float32)
    original, options = image.copy(), {"padding": 1, "return_indices": True}
    result = reduce_windows(image, 3, "min", out=image, backend=backend, **options)
    assert result[0] is image
    reference.check(result, original, (3, 3), "min", **options)
