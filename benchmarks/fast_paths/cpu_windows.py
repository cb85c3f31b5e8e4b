"""The fast paths of functions of windows on the CPU."""

import functools
import sys
from collections.abc import Callable
from contextlib import AbstractContextManager, ExitStack
from unittest import mock

from benchmarks.contest import Job
from benchmarks.fast_paths import Case, FastPath
from benchmarks.windows.mapped import Mapped
from benchmarks.windows.pooling import Pooling
from benchmarks.windows.reductions import Reduction
from numcol.cpu import backend
from numcol.cpu.windows import boxes, histogram, insertion, ranks, rows, runs, stencil
from numcol.cpu.windows.tile import Tile
from numcol.jit import host
from numcol.ops.windows import gathering

_PHOTO, _SMALL, _SERIES = (2048, 2048), (512, 512), (1 << 22,)


def _off(owner: object, name: str, value: object) -> Callable[[], AbstractContextManager[object]]:
    """Graphs are cached by their outline, so they are built anew meanwhile."""

    def patched() -> ExitStack:
        stack = ExitStack()
        stack.enter_context(mock.patch.object(owner, name, value))
        for path in boxes, stencil:
            stack.enter_context(mock.patch.object(path, "_method", path._method.__wrapped__))
        return stack

    return patched


def _without(path: object) -> Callable[[], AbstractContextManager[object]]:
    tables = {name: [row for row in table if row is not path] for name, table in backend.PATHS.items()}
    return functools.partial(mock.patch.dict, backend.PATHS, tables)


def _case(job: Job) -> list[Case]:
    return [Case(job.label, lambda device: job.ours(device, job.image(device)))]


def _reduction(
    name: str, dtype: str, width: int, shape: tuple[int, ...] = _PHOTO, disk: bool = False
) -> list[Case]:
    return _case(Reduction(name, dtype, shape, width, "OpenCV", disk))


def _narrowing_nothing(outline: object, lanes: int) -> Tile:
    return Tile(outline, lanes)


def _always_swept(axis: object, monoid: object, way: Callable[..., str] = boxes._way) -> str:
    return boxes._SWEPT if axis.kernel > 1 else way(axis, monoid)


PATHS = [
    FastPath("stencil", _without(stencil.stencil), _case(Mapped("sigma", "float32", _SMALL, 5))),
    FastPath(
        "stencil in place",
        _off(stencil, "_reads_in_place", lambda *_: False),
        _reduction("mean", "float32", 3)
        + _case(Pooling("vgg", "float32", (16, 256, 56, 56), 2, False, "forward")),
    ),
    FastPath("stencil's shared rows", _off(stencil, "ROWS", 1), _reduction("median", "float32", 5)),
    FastPath(
        "stencil's wide rows",
        _off(stencil, "_ROW_BYTES", host.VECTOR_BYTES),
        _case(Mapped("sigma", "float32", _SMALL, 15)) + _case(Mapped("bilateral", "float32", _SMALL, 5)),
    ),
    FastPath(
        "narrow integers",
        _off(stencil, "_tile", _narrowing_nothing),
        _case(Mapped("life", "uint8", _PHOTO, 3)),
    ),
    FastPath("boxes", _without(boxes.boxes), _reduction("max", "uint8", 15)),
    FastPath(
        "boxes, anew and running",
        _off(boxes, "_way", _always_swept),
        _reduction("max", "uint8", 5) + _reduction("var", "uint16", 31),
    ),
    FastPath(
        "swept rows", _off(rows, "is_swept", lambda *_: False), _reduction("var", "float32", 20001, _SERIES)
    ),
    FastPath("runs", _without(runs.runs), _reduction("max", "float32", 31, _SMALL, disk=True)),
    FastPath("insertion", _without(insertion.insertion), _reduction("median", "float32", 51, _SERIES)),
    FastPath("histogram", _without(histogram.histogram), _reduction("median", "uint8", 31, _SMALL)),
    FastPath(
        "scatter",
        _off(gathering, "_LEAST_SCATTERED", sys.maxsize),
        _case(Pooling("yolo", "float32", (16, 256, 20, 20), 5, True, "backward")),
    ),
    FastPath("ranks", _without(ranks.ranks), _reduction("median", "float32", 15, _SMALL)),
]
