"""All the options of map_patches together, on small images that are cut into many regions."""

import zlib

import numpy as np
import pytest

from numcol.cuda import paths
from numcol.runtime import dispatch
from numcol.tiling import canvas, reading, recipe, sizes, sliding, stash
from tests.support import patches
from tests.support.cases import pick


@pytest.fixture
def rng(request):
    return np.random.default_rng([zlib.crc32(request.node.name.encode()), request.config.getoption("--seed")])


@pytest.fixture
def shrink(monkeypatch, rng):
    def draw():
        size = pick(rng, [1, 300, 3000, 1 << 20])
        for name in "_LEAST_BYTES", "_CACHED_BYTES", "_MOST_BYTES":
            monkeypatch.setattr(sizes, name, size)
        for name in "_HOST_BYTES", "_GPU_BYTES":
            monkeypatch.setattr(stash, name, pick(rng, [0, 200, 1 << 20]))
        monkeypatch.setattr(reading, "_BUSY_CORES", pick(rng, [0, 1000]))
        monkeypatch.setattr(canvas, "_LEAST_GAP", 0)
        monkeypatch.setattr(recipe, "_LEAST_RUN", pick(rng, [1, 1000]))
        monkeypatch.setattr(sliding, "LEAST_WINDOWS", pick(rng, [3, 1000, 1000, 1000]))

    return draw


@pytest.fixture
def count(request):
    return lambda usual: request.config.getoption("--geometries") or usual


def check_batches(call, seen, size, note, in_order):
    places, given = call.places(), [tuple(at) for batch in seen for at in batch.tolist()]
    if places:
        assert (given if in_order else sorted(given)) == places, note
        assert {len(batch) for batch in seen[:-1]} <= {size or len(seen[0])}, note


@pytest.mark.parametrize("dtype", ["float32", "int16"])
def test_in_memory(dtype, compiled_backend, rng, shrink, count):
    for _ in range(count(150 if dtype == "float32" else 20)):
        shrink()
        call, weights = patches.draw(rng, 40, dtype)
        _, seen, size, note = patches.check(rng, call, weights, backend=compiled_backend)
        check_batches(call, seen, size, note, in_order=note.endswith("False)") and compiled_backend == "cpu")


@pytest.mark.parametrize("reduce", ["mean", "max", "nearest", None])
@pytest.mark.parametrize("kernel", ["fast", "general"])
def test_in_the_simulator(kernel, reduce, rng, shrink, count, monkeypatch, request):
    if kernel == "general":
        monkeypatch.setitem(paths.PATHS, "blend", [])
    request.addfinalizer(dispatch.forget_plans)
    dispatch.forget_plans()
    for _ in range(count(20 if reduce == "mean" else 5)):
        shrink()
        patches.check(rng, *patches.draw(rng, 13, widest=5, reduce=reduce), backend="simulator")


def test_from_store_to_store(compiled_backend, rng, shrink, count):
    def stored(values):
        return patches.Counting(values, pick(rng, [None, tuple(rng.integers(1, 9, values.ndim))]))

    for _ in range(count(150)):
        shrink()
        call, weights = patches.draw(rng, 40)
        image, seen, size, note = patches.check(
            rng, call, weights, stored, stores=True, backend=compiled_backend
        )
        check_batches(call, seen, size, note, in_order=False)
        if size == 1 and "wrap" not in call.pad_mode:  # the first batch is read by itself
            assert image.reads.max() <= 2, note


def test_on_dask(rng, count):
    da = pytest.importorskip("dask.array")

    def lazy(values):
        return da.from_array(values, tuple(rng.integers(3, 14, values.ndim)))

    for _ in range(count(40)):
        patches.check(rng, *patches.draw(rng, 30), lazy)
