"""Stored arrays: the real libraries, what is read and written, the memory, and an end by an error."""

import threading
import tracemalloc

import numpy as np
import pytest

from numcol import map_patches
from numcol.tiling import sizes, stash
from tests.support.patches import Counting


@pytest.fixture(autouse=True)
def small_regions(monkeypatch):
    for name in "_LEAST_BYTES", "_CACHED_BYTES", "_MOST_BYTES":
        monkeypatch.setattr(sizes, name, 64 << 10)
    monkeypatch.setattr(stash, "_HOST_BYTES", 32 << 10)


def our_threads():
    return [thread for thread in threading.enumerate() if thread.name.startswith("numcol-")]


@pytest.fixture(params=["zarr", "zarr in shards", "hdf5", "contiguous hdf5"])
def create(request, tmp_path):
    if "zarr" in request.param:
        zarr, sharded = pytest.importorskip("zarr"), "shards" in request.param
        yield lambda name, values, chunks: zarr.create_array(
            tmp_path / name,
            data=values,
            chunks=chunks,
            shards=tuple(2 * n for n in chunks) if sharded else None,
        )
        return
    with pytest.importorskip("h5py").File(tmp_path / "file.h5", "w") as file:
        is_chunked = request.param == "hdf5"
        yield lambda name, values, chunks: file.create_dataset(
            name, data=values, chunks=chunks if is_chunked else None
        )


def test_labels_from_store_to_store(create, rng):
    photo = rng.integers(0, 1000, (150, 170, 3)).astype(">u2")
    image, out = (
        create("image", photo, (40, 48, 2)),
        create("out", np.full((150, 170), 9, np.uint8), (32, 50)),
    )
    options = {"layout": "HWC", "halo": 4, "stride": 24, "padding": "shift", "batch_size": 4}
    assert (
        map_patches(np.negative, image, 32, finish=lambda scores: scores.argmax(-1), out=out, **options)
        is out
    )
    np.testing.assert_array_equal(out[...], (-photo).argmax(-1))
    assert not our_threads()


def test_a_dask_image_goes_to_a_store(create, rng):
    values = 100 * rng.random((70, 90), np.float32)
    image = pytest.importorskip("dask.array").from_array(create("image", values, (16, 16)), (25, 40))
    out = create("out", np.zeros((70, 90), np.int8), (16, 24))
    made = map_patches(lambda batch: {"a": -batch, "b": batch}, image, 8, halo=1, out={"a": out})
    assert made["a"] is out and (made["b"].compute() == values).all()
    np.testing.assert_array_equal(out[...], -np.rint(values))


def test_a_tiled_tiff_gives_a_numpy_array(tmp_path, rng):
    tifffile, zarr = pytest.importorskip("tifffile"), pytest.importorskip("zarr")
    photo = rng.integers(0, 256, (200, 150, 3), np.uint8)
    tifffile.imwrite(tmp_path / "slide.tif", photo, tile=(64, 48), compression="zlib")
    with tifffile.imread(tmp_path / "slide.tif", aszarr=True) as store:
        result = map_patches(np.invert, zarr.open(store, mode="r"), 32, layout="HWC", batch_size=4)
    np.testing.assert_array_equal(result, ~photo, strict=True)


def test_a_stored_out_is_checked(tmp_path):
    zarr, image = pytest.importorskip("zarr"), np.ones((8, 8), np.float32)
    out = zarr.create_array(tmp_path, shape=(8, 8), dtype="uint8")
    with pytest.raises(ValueError, match="out must be writable"):
        map_patches(np.negative, image, 4, out=zarr.open(tmp_path, mode="r"))
    with pytest.raises(ValueError, match=r"out must have shape \(8, 7\)"):
        map_patches(np.negative, image[:, 1:], 4, out=out)
    with pytest.raises(TypeError, match="out must have dtype float32"):
        map_patches(np.negative, image, 4, dtype="float32", out=out)


@pytest.mark.parametrize(
    ("shape", "chunks"), [((300, 400), (50, 64)), ((300, 400), (1, 400)), ((60, 70, 80), (16, 16, 16))]
)
def test_each_chunk_is_read_and_written_once(shape, chunks, rng):
    image, out = (
        Counting(rng.random(shape, np.float32), chunks),
        Counting(np.zeros(shape, np.float32), chunks),
    )
    map_patches(np.negative, image, (16,) * len(shape), stride=12, halo=3, batch_size=1, out=out)
    np.testing.assert_allclose(out.values, -image.values, 1e-6)
    image.reads[tuple(slice(-(-19 // chunk)) for chunk in chunks)] -= 1  # the first batch reads its own
    assert (image.reads == 1).all() and (out.writes == 1).all()
    assert threading.current_thread() not in out.threads and image.threads - {threading.current_thread()}


@pytest.mark.parametrize("chunks", [None, (16, 16)])
@pytest.mark.parametrize("lazy", [False, True])
def test_what_where_leaves_out_is_not_read(chunks, lazy, rng):
    image, where = Counting(1 + rng.random((256, 320), np.float32), chunks), rng.random((16, 20)) < 0.1
    where[:, :10] = False
    given = pytest.importorskip("dask.array").from_array(image, 32, meta=image.values) if lazy else image
    result = np.asarray(map_patches(np.negative, given, 16, stride=16, where=where, batch_size=3))
    kept = where.repeat(16, 0).repeat(16, 1)
    np.testing.assert_array_equal(result, np.where(kept, -image.values, 0))
    if lazy:
        where = where.reshape(8, 2, 10, 2).any((1, 3)).repeat(2, 0).repeat(2, 1)
    np.testing.assert_array_equal(image.reads > 0, where if chunks else where.repeat(16, 0).repeat(16, 1))


@pytest.mark.parametrize(("before", "fill"), [(None, 0), (None, -0.0), (None, np.nan), (5, 0)])
def test_the_background_of_a_zarr_array(before, fill, tmp_path, rng):
    image, where = rng.random((100, 130, 2), np.float32), rng.random((5, 7)) < 0.2
    out = pytest.importorskip("zarr").create_array(
        tmp_path, shape=image.shape, chunks=(16, 24, 1), dtype="f4"
    )
    if before:
        out[...] = before
    options = {"layout": "HWC", "stride": 8, "where": where, "fill_value": fill}
    map_patches(np.negative, image, 8, out=out, **options)
    np.testing.assert_array_equal(out[...], map_patches(np.negative, image, 8, **options))
    assert np.signbit(out[...]).all() == (str(fill) == "-0.0")


@pytest.mark.parametrize("stride", [8, 16, 23])
def test_out_may_be_the_stored_image(stride, rng):
    image, options = (
        Counting(rng.random((300, 400), np.float32), (32, 32)),
        {"stride": stride, "halo": 5, "batch_size": 3},
    )
    expected = map_patches(lambda batch: batch[:, ::-1], image.values, 16, **options)
    with pytest.raises(ValueError, match="wrap"):
        map_patches(np.negative, image, 16, pad_mode="wrap", out=image)
    map_patches(lambda batch: batch[:, ::-1], image, 16, out=image, **options)
    np.testing.assert_allclose(image.values, expected, 1e-6)


def test_a_function_may_reuse_the_memory_of_its_result(rng):
    image, memory = Counting(rng.random((100, 900), np.float32), (32, 32)), np.empty((40, 32, 32), np.float32)
    result = map_patches(lambda batch: np.negative(batch, memory[: len(batch)]), image, 32, batch_size=40)
    np.testing.assert_allclose(result, -image.values, 1e-6)


class Endless:
    """A store without memory."""

    def __init__(self, shape, dtype):
        self.shape, self.dtype, self.chunks, self.total = shape, np.dtype(dtype), (32,) * len(shape), 0

    def __getitem__(self, key):
        return np.ones([each.stop - each.start for each in key], self.dtype)

    def __setitem__(self, key, values):
        self.total += int(values.sum())


def test_a_few_patches_of_a_vast_image():
    means = map_patches(
        lambda b: b.mean((1, 2)), Endless((10**9,) * 2, "u1"), 8, stride=10**8, reduce=None, batch_size=4
    )
    np.testing.assert_array_equal(means, np.pad(np.ones((10, 10)), (0, 1)))


def test_memory_grows_with_neither_the_image_nor_its_scores():
    def scores(batch):
        return batch[..., None] * np.arange(12, dtype=np.float32)

    options = {"stride": 24, "batch_size": 2, "finish": lambda region: region.argmax(-1)}
    map_patches(scores, Endless((64, 64), "f4"), 32, out=Endless((64, 64), "u1"), **options)  # compiles
    out = Endless((128, 4000), "u1")
    tracemalloc.start()
    try:
        map_patches(scores, Endless(out.shape, "f4"), 32, out=out, **options)
        assert tracemalloc.get_traced_memory()[1] < 32 * 4000 * 12 * 4 / 4  # of a row of patches
    finally:
        tracemalloc.stop()
    assert out.total == 11 * 128 * 4000


@pytest.mark.parametrize("error", [ZeroDivisionError, KeyboardInterrupt])
@pytest.mark.parametrize("stored", [False, True])
def test_an_error_names_the_patch_and_leaves_only_final_values(error, stored, rng):
    values, result = 1 + rng.random((300, 400), np.float32), np.zeros((300, 400), np.float32)
    image, out = (Counting(values, (32, 32)), Counting(result, (32, 32))) if stored else (values, result)

    def func(batch, at):
        if [208, 160] in at.tolist():
            raise error
        return -batch

    with pytest.raises(error) as raised:
        map_patches(func, image, 32, weights="hann", pass_at=True, batch_size=2, out=out)
    assert "(208, 160)" in raised.value.__notes__[0] and not our_threads()
    assert result[:64].all() and not result[208:, 160:].any()
    np.testing.assert_allclose(result[result != 0], -values[result != 0], 1e-6)


@pytest.mark.parametrize("method", ["__getitem__", "__setitem__"])
def test_an_error_of_a_store_reaches_the_caller(method):
    def fail(self, key, *values):
        if key[0].start > 200:
            raise OSError("the disk is gone")
        return getattr(Endless, method)(self, key, *values)

    store = type("Failing", (Endless,), {method: fail})
    with pytest.raises(OSError, match="the disk is gone"):
        map_patches(np.negative, store((300, 400), "f4"), 32, batch_size=2, out=store((300, 400), "f4"))
    assert not our_threads()
