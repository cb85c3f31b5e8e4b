"""Zarr to Zarr, in float32 with Zarr's default compression. This module must not import PyTorch."""

import argparse
import functools
import itertools
import math
import sys
import tempfile
import time
import timeit
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import numpy as np

import numcol
from benchmarks.patches import resident
from benchmarks.report import Report, say

Region = tuple[slice, ...]

CHUNKS = {2: 512, 3: 64}  # by rank, the side of a chunk: 1 MB
TILINGS = {
    "blended": {
        2: {"kernel_size": (512,) * 2, "stride": 384, "weights": "gaussian"},
        3: {"kernel_size": (96,) * 3, "stride": 72, "weights": "gaussian"},
    },
    "with a halo": {2: {"kernel_size": (512,) * 2, "halo": 32}, 3: {"kernel_size": (64,) * 3, "halo": 8}},
}
_REGION_CHUNKS = {2: 8, 3: 4}  # along each axis of a region that is read or written at once: 64 MB
_THREADS = 4  # that read or write regions; Zarr spreads each region's chunks over threads of its own
_SAMPLES = 24


def model(batch: np.ndarray) -> np.ndarray:
    return -batch


def new_store(path: str, shape: tuple[int, ...]) -> Any:
    import zarr

    chunks = (CHUNKS[len(shape)],) * len(shape)
    return zarr.create_array(path, shape=shape, chunks=chunks, dtype=np.float32, overwrite=True)


def shape_of(rank: int, gigabytes: float) -> tuple[int, ...]:
    return (max(CHUNKS[rank], round((gigabytes * 1e9 / 4) ** (1 / rank))),) * rank


def _over_regions(store: Any, action: Callable[[Region], object]) -> float:
    """The seconds that an action takes on all of a store, by large regions of whole chunks."""
    side = CHUNKS[store.ndim] * _REGION_CHUNKS[store.ndim]
    cuts = ([slice(at, min(at + side, size)) for at in range(0, size, side)] for size in store.shape)
    start = time.perf_counter()
    with ThreadPoolExecutor(_THREADS) as pool:
        list(pool.map(action, itertools.product(*cuts)))
    return time.perf_counter() - start


def fill(store: Any) -> float:
    """With noise, the same in each region. Returns the seconds that writing took."""
    side = min(CHUNKS[store.ndim] * _REGION_CHUNKS[store.ndim], max(store.shape))
    noise = np.random.default_rng(0).random((side,) * store.ndim, np.float32)

    def write(region: Region) -> None:
        store[region] = noise[tuple(slice(cut.stop - cut.start) for cut in region)]

    return _over_regions(store, write)


def _check(image: Any, out: Any) -> None:
    """Every chunk is there. Two corners, and regions across chunks at random, hold the model's values."""
    assert out.nchunks_initialized == out.nchunks, "chunks are missing"
    side = CHUNKS[image.ndim]
    last = np.subtract(image.shape, side)
    for start in 0 * last, last, *np.random.default_rng(0).integers(0, last + 1, (_SAMPLES, image.ndim)):
        region = tuple(slice(at, at + side) for at in start.tolist())
        np.testing.assert_allclose(out[region], model(image[region]), rtol=1e-5)


def warm_up(folder: str, rank: int, tiling: str) -> None:
    """Compiles the kernels, or loads them."""
    image, out = (
        new_store(f"{folder}/small_{name}", (2 * CHUNKS[rank] + 1,) * rank) for name in ("in", "out")
    )
    fill(image)
    numcol.map_patches(model, image, out=out, progress=False, **TILINGS[tiling][rank])


def streamed(folder: str, rank: int, tiling: str) -> tuple[float, float, int]:
    """The seconds of the call, those of the model alone on as many patches, and the process's peak."""
    import zarr

    warm_up(folder, rank, tiling)
    image, out = (zarr.open_array(f"{folder}/{name}", mode="r+") for name in ("image", "out"))
    shapes = []

    def counting(batch: np.ndarray) -> np.ndarray:
        shapes.append(batch.shape)
        return model(batch)

    start = time.perf_counter()
    numcol.map_patches(counting, image, out=out, progress=False, **TILINGS[tiling][rank])
    seconds, peak = time.perf_counter() - start, resident.peak_bytes()
    assert "torch" not in sys.modules
    once = min(timeit.repeat(functools.partial(model, np.ones(shapes[0], np.float32)), number=1, repeat=5))
    return seconds, once * sum(shape[0] for shape in shapes) / shapes[0][0], peak


def _race(shape: tuple[int, ...], tilings: list[str], report: Report) -> None:
    title = f"Zarr {shape}, {4 * math.prod(shape) / 1e9:.2g} GB"
    with tempfile.TemporaryDirectory() as folder:
        image = new_store(f"{folder}/image", shape)
        writing, reading = fill(image), _over_regions(image, lambda region: image[region].size)
        say(f"{title}: written in {writing:.2f} s, read in {reading:.2f} s")
        for tiling in tilings:
            with report.attempt(f"{title}, {tiling}"):
                warm_up(folder, len(shape), tiling)  # here too, so that the new process compiles nothing
                out = new_store(f"{folder}/out", shape)
                seconds, alone, peak = resident.in_new_process(streamed, folder, len(shape), tiling)
                _check(image, out)
                ratio = seconds / (writing + reading + alone)
                report.conclude(
                    f"{title}, {tiling}",
                    f"peak {peak / 1e6:.0f} MB; {seconds:.2f} s, {ratio:.2f} times "
                    f"reading, writing and the model's {alone:.2f} s",
                )


def measure(device: Any, options: argparse.Namespace, report: Report) -> None:
    for (turn, gigabytes), rank in itertools.product(enumerate(options.gigabytes), CHUNKS):
        _race(shape_of(rank, gigabytes / options.shrink), ["blended"] if turn else list(TILINGS), report)
