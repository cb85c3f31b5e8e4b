"""im2col and col2im with `at`, against NumPy, on every backend."""

import ml_dtypes
import numba
import numpy as np
import pytest

import numcol
from numcol.cpu import backend as cpu
from numcol.cuda import paths
from numcol.ops.places import operation
from numcol.runtime import call, dispatch
from tests.support import places, reference
from tests.support.cases import assert_same_values, whole_numbers

INTEGERS = [f"{kind}{size}" for kind in "iu" for size in (1, 2, 4, 8)]


@pytest.fixture
def replanned():
    dispatch.forget_plans()
    yield
    dispatch.forget_plans()


@pytest.mark.parametrize("rank", [1, 2, 3, 6])
def test_random_calls(rng, backend, simulated, rank):
    for turn in range({"cpu": 40, "cuda": 4}[backend] if not simulated else 4):
        shape, options = places.draw(rng, rank, *(40, 100) if simulated else (3000, 6000))
        places.check(rng, shape, options, backend, ("float32", "uint8")[turn % 2])


def test_the_algorithm_alone(rng, backend, monkeypatch, replanned):
    for name in ("im2col_at", "col2im_at", "sort_places")[: 2 + (backend != "cpu")]:
        monkeypatch.setitem((cpu if backend == "cpu" else paths).PATHS, name, [])
    for mode in places.MODES:
        options = {"kernel_size": (3,), "dilation": 2, "layout": "NTC", "pad_mode": mode, "flip": True}
        places.check(rng, (2, 7, 2), options | {"at": rng.integers(-12, 12, (2, 5, 1))}, backend, reduction=2)


@pytest.mark.parametrize("shape", [(70,), (19, 5), (9, 2, 3)])
def test_a_gpu_thread_that_owns_rows(rng, backend, monkeypatch, replanned, shape):
    monkeypatch.setattr("numcol.cuda.places.col2im._BLOCKS_FOR_ROWS", 0)
    at = rng.integers(-2, shape, (9, len(shape)))
    options = {
        "kernel_size": (3,) * len(shape),
        "layout": "DHW"[: len(shape)],
        "at": at,
        "flip": len(shape) == 2,
    }
    places.check(rng, shape, options, backend, reduction=len(shape) % 2)


def test_columns_that_are_transposed_first(rng, backend, monkeypatch, replanned):
    monkeypatch.setattr(operation, "_LEAST_TRANSPOSED_BYTES", {True: 0, False: 0})
    for flip in False, True:
        options = {
            "kernel_size": (2, 3),
            "layout": "NCHW",
            "flip": flip,
            "at": rng.integers(-2, 5, (2, 5, 2)),
        }
        places.check(rng, (2, 2, 4, 5), options, backend, reduction=2)


def test_known_values(backend):
    image, at = np.arange(1, 10).reshape(3, 3), [[1, 1], [-1, 2], [1, 1]]
    cols = numcol.im2col(image, 2, at=at, order="*L *K", pad_value=-1, backend=backend)
    assert cols.tolist() == [[[5, 6], [8, 9]], [[-1, -1], [3, -1]], [[5, 6], [8, 9]]]
    back = numcol.col2im(cols, (3, 3), 2, at=at, order="*L *K", backend=backend)
    assert (back.tolist(), back.dtype) == ([[0, 0, 3], [0, 10, 12], [0, 16, 18]], np.int64)


@pytest.mark.parametrize("mode", places.MODES)
def test_the_places_of_a_grid_give_sliding_windows(rng, mode):
    image, at = whole_numbers(rng, (2, 3, 5, 4), "float32"), np.argwhere(np.ones((11, 6))) * (2, 3) - 9
    options = {"kernel_size": (2, 3), "dilation": (2, 1), "layout": "NCHW", "pad_mode": mode}
    cols = numcol.im2col(image, at=at, **options)
    assert_same_values(cols, reference.fast_im2col(image, stride=(2, 3), padding=(9, (9, 5)), **options))


@pytest.mark.parametrize("mode", places.MODES)
def test_places_of_any_dtype_and_distance(rng, backend, mode):
    for dtype in map(np.dtype, [*INTEGERS, ">i4"]):
        low, high = np.iinfo(dtype).min, np.iinfo(dtype).max
        at = np.array([[low], [low + 1], [high], [high // 2 + 1], [high - 2], [2]], dtype)
        for size in (7, 1)[: 1 + (dtype.itemsize == 8)]:
            options = {"kernel_size": (4,), "layout": "T", "pad_mode": mode, "at": at}
            places.check(rng, (size,), options, backend, reduction=0)


def test_strided_arrays(rng, backend):
    at = np.asfortranarray(rng.integers(-1, 4, (2, 10, 2)))[::-1, ::2, ::-1]
    options = {"kernel_size": (2, 3), "layout": "NHWC", "at": at}
    image = whole_numbers(rng, (2, 8, 4, 2), "float32")[:, ::-2, :, ::-1]
    cols = numcol.im2col(image, out=np.empty((24, 5, 2), np.float32)[::-2].T, backend=backend, **options)
    assert_same_values(cols, places.im2col(image, **options))
    numcol.col2im(cols, image.shape, out=image, backend=backend, **options)
    np.testing.assert_array_equal(image, places.col2im(cols, image.shape, **options))


@pytest.mark.parametrize("dtype", ["bool", "bfloat16", "float64", "complex128"])
def test_im2col_moves_bits(rng, backend, simulated, dtype):
    dtype, width = np.dtype(getattr(ml_dtypes, dtype, dtype)), 2 if simulated else 17
    image = rng.integers(0, 2 if dtype.kind == "b" else 256, (20, 20, dtype.itemsize), np.uint8)
    at = rng.integers(-2, 20, (width, 2))
    for order in "K L", "L K":
        cols = numcol.im2col(image.view(dtype)[..., 0], width, at=at, order=order, backend=backend)
        expected = places.im2col(image, (width, width), at=at, layout="HWC", order=order + " C")
        assert (cols.dtype, cols.tobytes()) == (dtype, expected.tobytes())


@pytest.mark.parametrize(
    ("source", "result", "extra"),
    [
        ("uint8", "uint64", {}),
        ("uint8", "uint8", {"reduce": "mean", "fill_value": 9, "dtype": "uint8"}),
        ("int16", "int16", {"reduce": "min", "fill_value": 9}),
        ("float16", "float16", {}),
        ("complex64", "complex64", {}),
        ("complex64", "complex64", {"reduce": "mean", "weights": [[1, 0], [3, 4]], "fill_value": 2j}),
        ("float32", "complex64", {"dtype": "complex64"}),
    ],
)
def test_col2im_in_other_dtypes(rng, backend, source, result, extra):
    options = {"kernel_size": (2, 2), "layout": "HWC", "at": rng.integers(-1, 3, (8, 2))}
    cols = whole_numbers(rng, (8, 8), source)
    image = numcol.col2im(cols, (5, 4, 2), backend=backend, **options, **extra)
    exact = places.col2im(
        cols, (5, 4, 2), **options, **{name: extra[name] for name in extra.keys() - {"dtype"}}
    )
    assert_same_values(image, reference.rounded(exact, result))


def test_a_taper_and_accumulate(backend):
    out, options = np.ones(6, np.float32), {"at": [[0], [1]], "order": "L K", "backend": backend}
    cols = np.array([[1, 2, 3], [8, 8, 8]], np.float32)
    numcol.col2im(
        cols, 6, 3, reduce="mean", weights="hann", fill_value=-1, out=out, accumulate=True, **options
    )
    np.testing.assert_allclose(out, [2, 1 + 6 / 1.5, 1 + 9.5 / 1.5, 9, 0, 0], rtol=1e-6)


@pytest.mark.parametrize("at", [[], np.empty((0, 2), np.uint8), np.empty((2, 0, 2), int)])
def test_no_places(backend, at):
    cols = numcol.im2col(np.ones((2, 1, 3, 4), np.float32), 2, at=at, backend=backend)
    assert cols.shape == (2, 4, 0)
    for reduce, value in ("sum", 0), ("max", 7):
        image = numcol.col2im(cols, (2, 1, 3, 4), 2, at=at, reduce=reduce, fill_value=7, backend=backend)
        assert_same_values(image, np.full((2, 1, 3, 4), value, np.float32))


def test_an_empty_image_is_all_padding(backend):
    cols = numcol.im2col(np.ones((0, 3), np.float32), 2, at=[[0, 0]], pad_value=5, backend=backend)
    assert cols.tolist() == [[5]] * 4
    assert numcol.col2im(cols, (0, 3), 2, at=[[0, 0]], backend=backend).shape == (0, 3)


def test_a_million_places_on_one_pixel(compiled_backend):
    cols, at = np.full((1, 10**6), 0.1, np.float32), np.broadcast_to([700, 3], (10**6, 2))
    image = numcol.col2im(cols, (1000, 1000), 1, at=at, backend=compiled_backend)
    assert image[700, 3] == np.float32(1e5) and np.count_nonzero(image) == 1


def test_a_huge_dilation(rng, backend):
    options = {"kernel_size": (2, 3), "dilation": (2**58, 10**6), "layout": "HW", "pad_mode": "wrap"}
    places.check(rng, (3, 7), options | {"at": rng.integers(-9, 9, (3, 2))}, backend, reduction=2)


def test_the_bits_are_the_same_in_every_run_and_for_any_threads(
    rng, compiled_backend, monkeypatch, replanned
):
    at, found = rng.integers(-9, 300, (30_000, 2)), set()
    cols = (rng.choice([1e30, -1e30, 1], (len(at), 25)) * rng.integers(1, 3, 25)).astype(np.float32)
    for threads in 1, numba.get_num_threads():
        monkeypatch.setattr("numcol.cpu.runtime.threads.available", lambda count=threads: 3 * count - 2)
        dispatch.forget_plans()
        numba.set_num_threads(threads)
        for _ in range(2):
            image = numcol.col2im(cols, (300, 300), 5, at=at, order="L K", backend=compiled_backend)
            found.add(image.tobytes())
    assert len(found) == 1


def test_new_places_are_not_planned_again(rng):
    image, misses = whole_numbers(rng, (30, 30), "float32"), []
    for _ in range(2):
        places.check(
            rng,
            image.shape,
            {"kernel_size": (3, 3), "layout": "HW", "at": rng.integers(-5, 40, (9, 2))},
            "cpu",
            reduction=0,
        )
        misses.append((dispatch.prepared.cache_info().misses, call.compiled.cache_info().misses))
    assert misses[0] == misses[1]
