"""Copies a box of the padded image into a dense array."""

import functools
import itertools
from collections.abc import Sequence

import numpy as np

from numcol.core.indexmath import CONSTANT, EDGE, WRAP, source_pixel

_Run = tuple[slice, slice | None]  # in the target, and in the image unless it is zeros


@functools.lru_cache(maxsize=1024)
def _runs(positions: range, end: int, size: int, border: int) -> list[_Run]:
    """Stretches of an axis whose pixels rise, fall or repeat."""
    runs: list[_Run] = []
    at, stop = positions.start, min(positions.stop, end)
    while at < stop:
        pixel, following = source_pixel(at, size, border), source_pixel(at + 1, size, border)
        if not 0 <= at < size and border in (CONSTANT, EDGE):
            count = (min(stop, 0) if at < 0 else stop) - at
            source = slice(pixel, pixel + 1) if border == EDGE else None
        elif following == pixel - 1 and border not in (CONSTANT, WRAP):
            count = min(pixel + 1, stop - at)
            source = slice(pixel, pixel - count if count <= pixel else None, -1)
        else:
            count = stop - at if size == 1 and border != CONSTANT else min(size - pixel, stop - at)
            count = 1 if following == pixel and size > 1 else count
            source = slice(pixel, pixel + count)
        runs.append((slice(at - positions.start, at - positions.start + count), source))
        at += count
    return [*runs, (slice(at - positions.start, None), None)] if at < positions.stop else runs


def stage(
    target: np.ndarray, image: np.ndarray, starts: Sequence[int], ends: Sequence[int], border: int
) -> None:
    """From the positions `starts`. Those from `ends` on are in no window, and become zeros."""
    copied = []
    for axis, (start, end) in enumerate(zip(starts, ends, strict=True)):
        runs = _runs(range(start, start + target.shape[axis]), end, image.shape[axis], border)
        copied.append([run for run in runs if run[1]])
        for place, source in runs:
            if not source:
                target[(slice(None),) * axis + (place,)] = 0
    for box in itertools.product(*copied):
        places, sources = zip(*box, strict=True)
        target[places] = image[sources]
