"""The time of a call whose `where` keeps a tenth of the patches, over that of the whole image."""

import argparse
import functools
import tempfile
from collections.abc import Callable
from typing import Any

import numpy as np

import numcol
from benchmarks import timing
from benchmarks.devices import Device
from benchmarks.patches import stores
from benchmarks.report import Report

_TILE = stores.CHUNKS[2]
_TILES = 24  # along each axis: 600 MB
_ROUNDS = 2
# np.sinc costs about as much as a small filter.
_MODELS = {"negation": stores.model, "sinc": np.sinc}


def _masks(tiles: int) -> dict[str, np.ndarray]:
    """With a cell for each tile."""
    distances = np.hypot(*(np.indices((tiles, tiles)) - 0.4 * tiles))
    scores = {"a disc": distances, "scattered": np.random.default_rng(0).random((tiles, tiles))}
    kept = max(1, round(tiles**2 / 10))
    return {name: each.argsort(None).argsort().reshape(each.shape) < kept for name, each in scores.items()}


def _check(result: Any, image: Any, model: Callable[..., Any], mask: np.ndarray) -> None:
    for row, cells in enumerate(mask):
        band = slice(row * _TILE, (row + 1) * _TILE)
        found, kept = result[band], cells.repeat(_TILE)
        assert not found[:, ~kept].any(), "a tile that the mask drops has values"
        assert np.allclose(found[::16, kept], model(image[band][::16, kept])), "a tile is wrong"


def _race(
    title: str, image: Any, model: Callable[..., Any], new_out: Callable[[], Any], report: Report
) -> None:
    call = functools.partial(numcol.map_patches, model, image, _TILE, stride=_TILE, progress=False)
    masks, times = _masks(len(range(0, image.shape[0], _TILE))), {}
    for name, mask in ({"all": None} | masks).items():
        everywhere = np.ones_like(masks["a disc"])
        _check(call(where=mask, out=new_out()), image, model, everywhere if mask is None else mask)
        times[name] = min(
            timing.seconds(functools.partial(call, where=mask, out=new_out())) for _ in range(_ROUNDS)
        )
    shares = "; ".join(f"{name}: {times[name] / times['all']:.2f}" for name in masks)
    report.conclude(title, f"{shares} of the whole image's {times['all'] * 1e3:.0f} ms")


def measure(device: Device, options: argparse.Namespace, report: Report) -> None:
    shape = (max(3, round(_TILES / options.shrink**0.5)) * _TILE,) * 2
    with tempfile.TemporaryDirectory() as folder:
        stores.fill(stored := stores.new_store(f"{folder}/image", shape))
        new_out = functools.partial(stores.new_store, f"{folder}/out", shape)
        _race(f"where, Zarr {shape}, negation", stored, stores.model, new_out, report)
        image = stored[:]
    for name, model in _MODELS.items():
        _race(f"where, in memory {shape}, {name}", image, model, lambda: None, report)
