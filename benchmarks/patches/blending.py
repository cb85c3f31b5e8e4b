"""Cutting and blending alone, on the CPU: the heap's peak, growth with the image, and speed beside peers.

Memory is tracemalloc's peak beside the input and the result; NumPy reports its arrays there.
"""

import argparse
import functools
import tempfile
import tracemalloc
from pathlib import Path
from typing import Any

import numpy as np
import torch

import numcol
from benchmarks import cases, timing
from benchmarks import peers as column_peers
from benchmarks.devices import Device
from benchmarks.report import Report, say

_check = functools.partial(np.testing.assert_allclose, rtol=1e-5, atol=1e-6)


def _identity(batch: Any) -> Any:
    return batch


def _photo(*shape: int) -> np.ndarray:
    return np.random.default_rng(0).random(shape, np.float32)


def _traced(image: np.ndarray, out: np.ndarray, kernel: int, stride: int | None) -> tuple[float, float]:
    """Megabytes and seconds."""
    call = functools.partial(numcol.map_patches, _identity, kernel_size=kernel, stride=stride, progress=False)
    call(image[: 4 * kernel])
    tracemalloc.start()
    call(image, out=out)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    seconds = min(timing.seconds(lambda: call(image, out=out)) for _ in range(2))
    for start in range(0, len(image), 1024):
        _check(out[start : start + 1024], image[start : start + 1024])
    return peak / 1e6, seconds


def dense(device: Device, options: argparse.Namespace, report: Report) -> None:
    image = _photo(4096 // options.shrink, 4096)
    megabytes, seconds = _traced(image, np.empty_like(image), 8, 1)
    report.conclude("8x8 at stride 1", f"{megabytes:.0f} MB, {seconds:.2f} s")


def mapped(device: Device, options: argparse.Namespace, report: Report) -> None:
    each = []
    with tempfile.TemporaryDirectory() as folder:
        for side in 4096, 12953:
            image, out = (
                np.memmap(
                    Path(folder, f"{name}{side}"), np.float32, "w+", shape=(side // options.shrink, side)
                )
                for name in "ab"
            )
            for start in range(0, len(image), 1024):
                image[start : start + 1024] = _photo(*image[start : start + 1024].shape) + start
            megabytes, seconds = _traced(image, out, 256, None)
            each.append(seconds / image.size)
            say(f"map {image.shape}: {megabytes:.0f} MB, {seconds:.2f} s, {each[-1] * 1e9:.1f} ns a pixel")
    report.conclude("a large memory map", f"{megabytes:.0f} MB")
    report.conclude("its time for a pixel, over the small one's", f"{each[1] / each[0]:.2f}")


def _race(name: str, ours: timing.Call, peers: dict[str, timing.Call], report: Report) -> None:
    expected = np.asarray(ours())
    for peer in peers.values():
        _check(expected, np.asarray(peer()))
    times = timing.even_race({"numcol": ours, **peers})
    speeds = {peer: times[peer] / times["numcol"] for peer in sorted(peers, key=times.__getitem__)}
    measured = "; ".join(f"{speed:.1f} over {peer}" for peer, speed in speeds.items())
    report.conclude(name, f"{measured}; numcol takes {times['numcol'] * 1e3:.1f} ms")


def small_patches(device: Device, options: argparse.Namespace, report: Report) -> None:
    from sklearn.feature_extraction.image import extract_patches_2d, reconstruct_from_patches_2d

    image = _photo(512 // options.shrink, 512)
    case, tensor = cases.Case("patches", 1, 1, image.shape, 8), torch.from_numpy(image)[None, None]

    def there_and_back(way: str, values: torch.Tensor) -> torch.Tensor:
        cols = getattr(column_peers, f"{way}_im2col")(case, values)
        return getattr(column_peers, f"{way}_col2im")(case, cols)[0, 0]

    counts = there_and_back("strided", torch.ones_like(tensor))
    peers = {
        "PyTorch's fold": lambda: there_and_back("torch", tensor) / counts,
        "PyTorch's views": lambda: there_and_back("strided", tensor) / counts,
        "scikit-learn": lambda: reconstruct_from_patches_2d(extract_patches_2d(image, (8, 8)), image.shape),
    }
    ours = functools.partial(numcol.map_patches, _identity, image, 8, stride=1, progress=False)
    _race("8x8 on 512x512", ours, peers, report)


def monai(device: Device, options: argparse.Namespace, report: Report) -> None:
    from monai.inferers import SlidingWindowInferer

    for shape, tile in (
        ((1, 3, 2048 // options.shrink, 2048), (256, 256)),
        ((1, 1, 256, 256 // min(options.shrink, 4), 256), (64, 64, 64)),
    ):
        image = torch.from_numpy(_photo(*shape))
        peers = {
            f"batch {batch}": functools.partial(
                SlidingWindowInferer(tile, batch, 0.5, "gaussian", cache_roi_weight_map=True),
                image,
                torch.neg,
            )
            for batch in (1, 4, 16)
        }
        ours = functools.partial(
            numcol.map_patches, torch.neg, image, tile, weights="gaussian", progress=False
        )
        _race(f"MONAI, {len(tile)}-D", ours, peers, report)
