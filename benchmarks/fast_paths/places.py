"""The fast paths of windows at chosen places, on both devices."""

import sys
from typing import Any
from unittest import mock

from benchmarks.fast_paths import Case, FastPath
from benchmarks.places import Assembly, Extraction
from numcol.cpu import backend
from numcol.cuda import paths
from numcol.cuda.places import col2im
from numcol.ops.places import operation


def _case(kind: type[Extraction], width: int, count: int, transposed: bool = False) -> Case:
    job = kind("HW", "float32", (2048, 2048), width, 1, count, transposed)
    return Case(job.label, lambda device: job.ours(device, job.image(device)))


def _shared(table: dict[str, Any]) -> list[FastPath]:
    small, large = _case(Assembly, 5, 500_000), _case(Assembly, 32, 10_000)
    never = dict.fromkeys(operation._LEAST_TRANSPOSED_BYTES, sys.maxsize)
    return [
        FastPath(
            "places: im2col",
            lambda: mock.patch.dict(table, im2col_at=[]),
            [_case(Extraction, 5, 500_000), _case(Extraction, 32, 10_000, transposed=True)],
        ),
        FastPath("places: sort", lambda: mock.patch.dict(table, sort_places=[]), [small]),
        FastPath("places: col2im", lambda: mock.patch.dict(table, col2im_at=[]), [small, large]),
        FastPath(
            "places: transposed first",
            lambda: mock.patch.dict(operation._LEAST_TRANSPOSED_BYTES, never),
            [_case(Assembly, 32, 40_000, transposed=True)],
        ),
    ]


ON_CPU = _shared(backend.PATHS)
ON_GPU = [
    *_shared(paths.PATHS),
    FastPath(
        "places: rows of a thread",
        lambda: mock.patch.object(col2im, "_BLOCKS_FOR_ROWS", sys.maxsize),
        [_case(Assembly, 5, 400), _case(Assembly, 32, 40_000)],
    ),
]
