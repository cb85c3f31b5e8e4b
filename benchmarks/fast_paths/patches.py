"""The fast paths of map_patches, on both devices."""

import functools
import operator
import sys
from typing import Any
from unittest import mock

import numcol
from benchmarks.fast_paths import Case, FastPath
from benchmarks.fast_paths.measures import ELAPSED
from numcol.cpu import backend
from numcol.cuda import paths
from numcol.tiling import recipe, sliding


def _case(shape: tuple[int, ...], kernel: int, **options: Any) -> Case:
    def build(device: Any) -> Any:
        image = device.random(shape, "float32")
        return functools.partial(numcol.map_patches, operator.neg, image, kernel, progress=False, **options)

    return Case(f"map_patches {kernel} on {'x'.join(map(str, shape))}", build, ELAPSED)


_TILES, _DENSE = _case((1, 3, 2048, 2048), 256, weights="gaussian"), _case((1024, 1024), 8, stride=1)


def _shared(table: dict[str, Any]) -> list[FastPath]:
    return [
        FastPath("patches: blend", lambda: mock.patch.dict(table, blend=[]), [_TILES]),
        FastPath(
            "patches: in the result", lambda: mock.patch.object(recipe, "_LEAST_RUN", sys.maxsize), [_TILES]
        ),
        FastPath(
            "patches: by rows", lambda: mock.patch.object(sliding, "LEAST_WINDOWS", sys.maxsize), [_DENSE]
        ),
    ]


ON_GPU = _shared(paths.PATHS)
ON_CPU = [
    *_shared(backend.PATHS),
    FastPath("patches: settle", lambda: mock.patch.dict(backend.PATHS, settle=[]), [_DENSE]),
]
