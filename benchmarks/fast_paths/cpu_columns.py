"""The fast paths of im2col, col2im and blending on the CPU."""

import sys
from collections.abc import Callable
from contextlib import AbstractContextManager
from typing import Any
from unittest import mock

from benchmarks import cases
from benchmarks.fast_paths import FastPath, columns, patches, places
from numcol.core.tiles import Unsuitable
from numcol.cpu import backend
from numcol.cpu.columns import lines, narrowing, strips
from numcol.cpu.columns.shuffles import blocking, loads, records
from numcol.cpu.columns.shuffles import planner as shuffles
from numcol.cpu.columns.shuffles.patterns import PatternTable
from numcol.cpu.columns.strided import (
    copies,
    gather,
    im2col,
    instructions,
    scatter,
    streams,
    transpose,
    unfolding,
)

Off = Callable[[], AbstractContextManager[object]]
_NEVER = sys.maxsize
_run_axes, _cover, _TargetDim = gather._run_axes, loads._Queues.loads, blocking.TargetDim

# Those named by a number are drawn by `benchmarks.geometries`.
_STRIDE3 = cases.Case("6", 88, 3, (302, 130), 3, stride=3, padding=1)
_ATROUS = cases.Case("33", 3, 8, (129, 214), 3, padding=3, dilation=3, channels_last=True)
_VOLUME = cases.Case("80", 30, 1, (43, 16, 17), 3, padding=1)
_FRAMES = cases.Case("88", 17499, 1, (1873,), 200, stride=200, padding=100, channels_last=True)
_LONG_WINDOW = cases.Case("183", 1, 3, (18950,), 200, stride=2, padding=100, channels_last=True)
_PHOTO = cases.Case("photo", 1, 3, (1080, 1920), 8, stride=4, channels_last=True, reduce="mean")
_SCAN = cases.Case("scan", 1, 1, (64, 128, 128), 3, padding=1, channels_last=True)
_EIGHT_PHASES = cases.Case("8", 62, 5, (61, 446), (7, 16), stride=(7, 8), padding=(0, 8))
_UNPADDED = cases.Case("unpadded", 1, 1, (256, 256), 3, stride=2, channels_last=True)
_HALVING = cases.Case("halving", 8, 32, (112, 112), 3, stride=2, padding=1)
_LARGE_TILES = cases.Case("256x256 tile", 1, 3, (640, 640), 256, stride=128)
_WIDE_PADDING = cases.Case("wide padding", 1, 1, (500,), 16001, padding=8000)
_LONG_FRAMES = cases.Case("long frames", 1, 1, (16000,), 16001, stride=160, padding=8000, pad_mode="reflect")


def _setting(owner: object, name: str, value: object) -> Off:
    return lambda: mock.patch.object(owner, name, value)


def _without_row(table: str, path: object) -> Off:
    return lambda: mock.patch.dict(
        backend.PATHS, {table: [row for row in backend.PATHS[table] if row is not path]}
    )


def _needs_shuffles() -> str | None:
    return None if records.AVAILABLE else "no AVX2"


def _runs_of_one_phase(plan: Any) -> list[int]:
    axes = _run_axes(plan)
    if plan.axes[axes[0]].stride > 1:
        raise Unsuitable
    return axes


def _only_shuffled_loads(queues: Any, parts: int, skew: Any, *others: Any) -> Any:
    return _cover(queues, parts, skew, *others) if isinstance(skew, int) else None


def _cover_without_pairs(table: PatternTable, entries: Any, length: int, bounds: Any) -> Any:
    return loads.cover(entries, length, table.lanes._replace(modes=(records.SHUFFLED,)), bounds, table.time)


PATHS = [
    FastPath("im2col tiled", _without_row("im2col", im2col.tiled), [columns("im2col", "vit16")]),
    FastPath("im2col joined rows", _setting(im2col, "_LONG_ROW", 0), [columns("im2col", "late7x7")]),
    FastPath(
        "im2col subsampling",
        _setting(im2col, "_subsampled", lambda axis: (axis, 0)),
        [columns("im2col", "gcd2", "uint8", channels_last=True)],
    ),
    FastPath(
        "im2col small tiles",
        _setting(im2col, "_SMALL_TILE_GAIN", 0),
        [columns("im2col", "resnet3x3"), columns("im2col", _FRAMES, "uint8")],
    ),
    FastPath(
        "im2col padding before phases",
        _setting(im2col, "_PHASE_BYTES", 0),
        [columns("im2col", _LARGE_TILES)],
    ),
    FastPath(
        "streaming stores",
        _setting(copies, "_LEAST_STREAMED", _NEVER),
        [columns("im2col", "atrous", channels_last=True), columns("im2col", "patches8")],
    ),
    FastPath(
        "interleaved streams",
        _setting(streams, "LEAST_BYTES", _NEVER),
        [columns("im2col", "patches8", "float16"), columns("im2col", "stem7x7", order="N C *L *K")],
    ),
    FastPath(
        "overrunning stores",
        _setting(copies, "_LEAST_OVERRUNS", _NEVER),
        [columns("im2col", "late7x7", order="N *L C *K")],
    ),
    FastPath(
        "im2col levels",
        _setting(unfolding, "_candidates", lambda *given: ()),
        [columns("im2col", _SCAN, "uint8")],
    ),
    FastPath(
        "register transposes",
        _setting(transpose, "choose", lambda across, along, itemsize: None),
        [columns("im2col", "vit16", "uint8")],
    ),
    FastPath(
        "loop interchange",
        _setting(instructions, "_TINY_RUN", 0),
        [columns("im2col", _UNPADDED), columns("im2col", _UNPADDED, "uint8")],
    ),
    FastPath("im2col by lines", _without_row("im2col", lines.by_lines), [columns("im2col", _LONG_FRAMES)]),
    FastPath("col2im disjoint", _without_row("col2im", scatter.disjoint), [columns("col2im", "vit16")]),
    FastPath(
        "col2im gather",
        _without_row("col2im", gather.gathered),
        [columns("col2im", "resnet3x3"), columns("col2im", "late7x7")],
    ),
    FastPath("col2im gather of planes", _setting(gather, "_SMALL_PLANE", 0), [columns("col2im", "late7x7")]),
    FastPath(
        "col2im gather of two phases",
        _setting(gather, "_run_axes", _runs_of_one_phase),
        [columns("col2im", "gcd2"), columns("col2im", _HALVING, "float16")],
    ),
    FastPath(
        "col2im gather's ordered prefetch",
        _setting(gather, "_SHORT_RUN", 0),
        [columns("col2im", _ATROUS, "float64")],
    ),
    FastPath("col2im scatter", _without_row("col2im", scatter.tiled), [columns("col2im", "audio", "uint8")]),
    FastPath(
        "col2im scatter of skewed blocks",
        _setting(scatter, "_LEAST_SKEWED", _NEVER),
        [columns("col2im", _LONG_WINDOW)],
    ),
    FastPath(
        "col2im levels",
        _setting(unfolding, "_candidates", lambda *given: ()),
        [columns("col2im", "patches8", "uint8", channels_last=True)],
    ),
    FastPath(
        "shuffles' paired loads",
        _setting(PatternTable, "_cover", _cover_without_pairs),
        [columns("col2im", _SCAN, "uint8")],
        _needs_shuffles,
    ),
    FastPath("col2im strips", _without_row("col2im", strips.in_strips), [columns("col2im", _WIDE_PADDING)]),
    FastPath(
        "col2im narrow sums",
        _setting(narrowing, "with_narrow_sums", lambda plan: plan),
        [columns("col2im", "stem7x7", "uint8"), columns("col2im", _PHOTO, "uint8")],
    ),
    FastPath(
        "im2col shuffles",
        _without_row("im2col", shuffles.im2col),
        [columns("im2col", _STRIDE3, "uint8")],
        _needs_shuffles,
    ),
    FastPath(
        "col2im shuffles",
        _without_row("col2im", shuffles.col2im),
        [columns("col2im", "stem7x7", "float16"), columns("col2im", _PHOTO, "uint8")],
        _needs_shuffles,
    ),
    FastPath(
        "col2im shuffles by phase",
        _setting(
            blocking, "TargetDim", lambda loop, period, phases, **others: _TargetDim(loop, period, **others)
        ),
        [columns("col2im", _EIGHT_PHASES, "float16")],
        _needs_shuffles,
    ),
    FastPath(
        "shuffles' masked loads",
        _setting(loads._Queues, "loads", _only_shuffled_loads),
        [columns("col2im", _VOLUME, "float16")],
        _needs_shuffles,
    ),
    *patches.ON_CPU,
    *places.ON_CPU,
]
