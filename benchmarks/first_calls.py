"""Times first calls in a process of its own, and prints them as JSON: ``first_calls DEVICE cold|cached``."""

import json
import sys
import time
from collections.abc import Callable
from typing import Any

import numpy as np

import numcol
from numcol import cache

NEW_SIZE = "new image size"
# The image's shape, the kernel and the options. Each step follows the one before it in one process.
_STEPS: dict[str, tuple[tuple[int, ...], int, dict[str, Any]]] = {
    "first call": ((4, 16, 56, 56), 3, {"padding": 1}),
    NEW_SIZE: ((3, 16, 75, 61), 3, {"padding": 1}),
    "new window": ((4, 16, 56, 56), 5, {"stride": 2, "padding": 2}),
    "4096-sample frame": ((2, 1, 65536), 4096, {"stride": 1024, "layout": "NCW"}),
    "256x256 tile": ((1, 3, 640, 640), 256, {"stride": 128}),
}


def _arrays(device: str) -> tuple[Callable[[np.ndarray], Any], Callable[[], None]]:
    """How to put an array on the device, and how to wait for it."""
    if device == "cpu":
        return np.asarray, lambda: None
    import torch

    return lambda array: torch.from_numpy(array).cuda(), torch.cuda.synchronize


def _cache_files() -> int:
    return sum(path.is_file() for path in cache.directory().rglob("*"))


def main(device: str, state: str) -> None:
    place, wait = _arrays(device)
    figures: dict[str, dict[str, tuple[float, int]]] = {}
    for step, (shape, kernel, options) in list(_STEPS.items())[: None if state == "cold" else 1]:
        data = place(np.random.default_rng(0).random(shape, np.float32))
        wait()
        for operation, arguments in ("im2col", (kernel,)), ("col2im", (shape, kernel)):
            files, start = _cache_files(), time.perf_counter()
            data = getattr(numcol, operation)(data, *arguments, **options)
            wait()
            figures.setdefault(step, {})[operation] = time.perf_counter() - start, _cache_files() - files
    print(json.dumps(figures))


if __name__ == "__main__":
    main(*sys.argv[1:])
