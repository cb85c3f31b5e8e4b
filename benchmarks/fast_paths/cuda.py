"""The GPU's fast paths. Those of `wgmma` and TMA need compute capability 9.0."""

import contextlib
from collections.abc import Callable, Iterator
from typing import Any
from unittest import mock

import torch

import numcol
from benchmarks import cases
from benchmarks.contest import Job
from benchmarks.conv.layers import Layer
from benchmarks.devices import Device
from benchmarks.fast_paths import (
    Case,
    FastPath,
    columns,
    convolution,
    fastmath,
    patches,
    places,
    pointwise,
    pytorch,
)
from benchmarks.filters.dense import Dense, random_weight
from benchmarks.filters.gaussians import Gaussian, width_of
from benchmarks.timing import Call
from benchmarks.windows.mapped import Mapped
from benchmarks.windows.reductions import Reduction
from numcol.core.tiles import Unsuitable
from numcol.cuda import paths
from numcol.cuda.columns import (
    col2im_boxes,
    col2im_boxes_shape,
    col2im_elements,
    col2im_gather,
    col2im_staged,
    im2col_gather,
    im2col_staged,
    im2col_tiles,
    selection,
    widening,
)
from numcol.cuda.conv import direct, packing, taps_last
from numcol.cuda.conv.igemm import (
    bulk_store,
    filters,
    gradient_loop,
    launching,
    mainloop,
    merged_groups,
    op_classes,
    ring,
    row_reuse,
    space_to_depth,
    staging,
    tiles,
)
from numcol.cuda.conv.igemm import tiled as tiled_factors
from numcol.cuda.runtime.launch import INDEX_LIMIT, Launch
from numcol.cuda.separable import forms, fused, passes, shared_filter, toeplitz
from numcol.cuda.windows import boxes, footprints, selecting, tiled
from numcol.cuda.windows import direct as direct_windows

Patch = tuple[object, str, object]  # an owner, one of its attributes, and what replaces that


def _off(*patches: Patch) -> Callable[[], Any]:
    @contextlib.contextmanager
    def off() -> Iterator[None]:
        with contextlib.ExitStack() as stack:
            for owner, name, value in patches:
                stack.enter_context(mock.patch.object(owner, name, value))
            yield

    return off


def _gives(owner: object, name: str, result: object) -> Patch:
    return owner, name, lambda *arguments, **keywords: result


def _declines(owner: object, name: str) -> Patch:
    """The plan goes on to the next row of the table."""
    return owner, name, mock.Mock(side_effect=Unsuitable)


def _wraps(owner: object, name: str, wrapper: Callable[..., Any]) -> Patch:
    """`wrapper` gets the real function, and then the arguments."""
    real = getattr(owner, name)
    return owner, name, lambda *arguments, **keywords: wrapper(real, *arguments, **keywords)


def _without_rotation(shape_of: Any, *arguments: Any) -> Any:
    shape = shape_of(*arguments)
    return shape._replace(rotates=(False,) * len(shape.rotates))


def _without_cells(in_cells: Any, *arguments: Any) -> Any:
    plan, members = in_cells(*arguments)
    if members:
        raise Unsuitable
    return plan, members


_NO_HOPPER: Patch = op_classes, "HOPPER", None
_NO_TMA = _gives(op_classes, "has_tma", False)
_NO_TF32X3: Patch = op_classes, "_FAST_TF32", ()


def _by_mma(case: Case) -> Case:
    """Planned as on the GPUs that lack `wgmma`."""

    def make(device: Device) -> Call:
        return _off(_NO_HOPPER)()(case.make(device))

    return case._replace(label=f"{case.label}, without wgmma", make=make)


def _needs_hopper() -> str | None:
    return None if torch.cuda.get_device_capability() == (9, 0) else "the compute capability is not 9.0"


def _half(layer: str | Layer, **section: Any) -> Case:
    return convolution(layer, "float16", **section)


def _gradient(layer: str | Layer, dtype: str = "float16", **section: Any) -> Case:
    return convolution(layer, dtype, operation="grad-weight", **section)


_ROWS = "N L (K C)"  # of a channels-first image, a transposition
_COLUMN_WINDOWS = cases.Case("7x1", 32, 64, (64, 64), (7, 1), padding=(3, 0))
_WIDE_WINDOWS = cases.Case("11x11", 1, 48, (12, 191), 11, padding=5)
_POINTWISE = cases.Case("1x1", 64, 256, (56, 56), 1)
_SMALL_BATCH = cases.Case("stem7x7, batch 8", 8, 3, (224, 224), 7, stride=2, padding=3)
_EXPAND = Layer("expand", 128, 24, 144, (56, 56), 1)
_WIDEN = Layer("widen", 32, 256, 1024, (32, 32), 1)
_ODD = Layer("odd", 32, 64, 192, (35, 35), 1)
_RAGGED = Layer("ragged", 32, 24, 58, (56, 56), 1)
_STRIDED_DEPTHWISE = Layer("strided depthwise", 32, 576, 576, (14, 14), 3, stride=2, groups=576)
_GREY = Layer("grey", 8, 1, 32, (256, 256), 3)
_PHOTO = 8192, 8192
_LATE = Layer("late", 1, 512, 512, (7, 7), 3)

_COLUMNS = [
    FastPath(
        "im2col gather",
        _off(_declines(im2col_gather, "_terms")),
        [columns("im2col", "late7x7"), columns("im2col", "vit16"), columns("im2col", cases.TINY)],
    ),
    FastPath(
        "im2col gather: words of narrow entries",
        _off((im2col_gather, "WORD_BYTES", 1)),
        [columns("im2col", _SMALL_BATCH, dtype) for dtype in ("uint8", "float16")],
    ),
    FastPath(
        "im2col gather: taps share a block",
        _off(_gives(im2col_gather, "_tap_rows", (0, 1))),
        [columns("im2col", name) for name in ("resnet3x3", "stem7x7", "volume", "patches8")],
    ),
    FastPath(
        "im2col: streamed stores",
        _off(_gives(selection, "_streams", False)),
        [columns("im2col", name, "uint8") for name in ("late7x7", "patches8")],
    ),
    FastPath(
        "im2col staged",
        _off(_declines(im2col_staged, "tiles")),
        [columns("im2col", name, "float16") for name in ("resnet3x3", "late7x7", "gcd2")],
    ),
    FastPath(
        "im2col tiles",
        _off(_declines(im2col_tiles, "_Tile")),
        [columns("im2col", "resnet3x3", order=_ROWS), columns("im2col", "audio", "float16")],
    ),
    FastPath(
        "im2col tiles: packet reads",
        _off(_gives(im2col_tiles._Tile, "_align_reads", False)),
        [
            columns("im2col", "audio", "float16"),
            columns("im2col", "resnet3x3", "uint8", order=_ROWS),
        ],
    ),
    FastPath(
        "im2col tiles: contiguous packets",
        _off(_gives(im2col_tiles, "_is_contiguous", False)),
        [
            columns("im2col", "audio", "uint8"),
            columns("im2col", "resnet3x3", "uint8", order=_ROWS),
        ],
    ),
    FastPath(
        "col2im gather",
        _off(_declines(col2im_gather, "_shape")),
        [
            columns("col2im", "late7x7"),
            columns("col2im", "resnet3x3", "float16"),
            columns("col2im", cases.TINY),
        ],
    ),
    FastPath(
        "col2im gather: rotated taps",
        _off(_wraps(col2im_gather, "_shape", _without_rotation)),
        [columns("col2im", name, channels_last=True) for name in ("stem7x7", "audio")],
    ),
    FastPath(
        "col2im gather: taps of several axes together",
        _off((col2im_gather, "_MANY_TAPS", INDEX_LIMIT)),
        [columns("col2im", _WIDE_WINDOWS), columns("col2im", "volume", "float16")],
    ),
    FastPath(
        "col2im staged",
        _off(_declines(col2im_staged, "choose")),
        [columns("col2im", name, "uint8") for name in ("atrous", "patches8", "audio")],
    ),
    FastPath(
        "col2im: sums of bytes in pairs",
        _off((col2im_elements, "SHORT_MEAN", 0)),
        [columns("col2im", name, "uint8", channels_last=True) for name in ("resnet3x3", "audio")],
    ),
    FastPath(
        "col2im boxes",
        _off(_declines(col2im_boxes, "_shape")),
        [columns("col2im", "resnet3x3", order=_ROWS), columns("col2im", "audio", "float16")],
    ),
    FastPath(
        "col2im boxes: rotated taps",
        _off(_gives(col2im_boxes_shape, "rotates", False)),
        [columns("col2im", "patches8", channels_last=True)],
    ),
    FastPath(
        "col2im boxes: cells",
        _off(_wraps(col2im_boxes, "_in_cells", _without_cells)),
        [columns("col2im", "gcd2", dtype) for dtype in ("uint8", "float16")],
    ),
    FastPath(
        "wide channels",
        _off(_gives(widening, "widen_channels", None)),
        [columns(operation, "atrous", "float16", channels_last=True) for operation in cases.OPERATIONS],
    ),
    FastPath(
        "wide rows",
        _off(_gives(widening, "widen_rows", None)),
        [columns(operation, "audio", "float16", channels_last=True) for operation in cases.OPERATIONS],
    ),
    FastPath(
        "pointwise axes as plain ones",
        _off((widening, "without_pointwise", lambda plan: plan)),
        [columns("col2im", _POINTWISE, "float16"), columns("im2col", _COLUMN_WINDOWS, "uint8")],
    ),
]
_CONV = [
    FastPath("direct", _off(_declines(direct, "_check_suits")), [_half("depthwise"), _gradient("depthwise")]),
    FastPath("direct: vectors", _off(_gives(direct, "_lanes", 1)), [_half("depthwise")]),
    FastPath("direct: split-K", _off(_gives(direct._Pass, "splits", 1)), [_gradient("depthwise")]),
    FastPath(
        "implicit GEMM",
        _off(_declines(mainloop, "candidates"), _declines(gradient_loop, "candidates")),
        [_half("single"), _gradient("single")],
    ),
    FastPath(
        "mma",
        _off(_gives(op_classes, "_tensor_factors", None), _NO_TF32X3),
        [_by_mma(_half("resnet56"))],
    ),
    FastPath(
        "wgmma without TMA",
        _off(_NO_HOPPER),
        [
            _gradient("stem"),
        ],
        _needs_hopper,
    ),
    FastPath(
        "TMA",
        _off(_NO_TMA),
        [_half("resnet14"), _half("resnet56"), _gradient("resnet14")],
        _needs_hopper,
    ),
    FastPath(
        "TMA: row reuse",
        _off(_gives(row_reuse, "shared_taps", [])),
        [_half("resnet56"), _half("stem"), _gradient("resnet56")],
        _needs_hopper,
    ),
    FastPath(
        "TMA: resident weights",
        _off(_wraps(ring, "rings", lambda real, *given: real(*given[:3], 0, *given[4:]))),
        [_half(layer) for layer in ("resnet56", "pointwise", _EXPAND)],
        _needs_hopper,
    ),
    FastPath(
        "TMA: space-to-depth", _off(_gives(space_to_depth, "choose", None)), [_half("stem")], _needs_hopper
    ),
    FastPath(
        "merged groups", _off(_gives(merged_groups, "count", 1)), [_half("grouped"), _gradient("grouped")]
    ),
    FastPath("3xTF32", _off(_NO_TF32X3), [convolution("resnet56"), _gradient("resnet56", "float32")]),
    FastPath(
        "3xTF32 by wgmma",
        _off(_NO_TMA),
        [convolution("resnet56"), convolution("resnet14")],
        _needs_hopper,
    ),
    FastPath(
        "split-K",
        _off(_wraps(tiles, "choices", lambda real, gemm, problem, _, limits: real(gemm, problem, 1, limits))),
        [_gradient("resnet56"), _half(_LATE)],
    ),
    FastPath(
        "staging",
        _off(_gives(staging, "slice_length", 0)),
        [_half("resnet56", channels_last=False), _half("resnet14", channels_last=False)],
    ),
    FastPath(
        "weights in place",
        _off(_gives(filters.Filters, "for_tma", None)),
        [_half("single"), _half(_LATE), _half(_LATE, operation="grad-image")],
    ),
    FastPath(
        "TMA: channels first in place",
        _off(_gives(tiled_factors, "channels_first", None)),
        [_half("pointwise", channels_last=False), _gradient("pointwise", channels_last=False)],
        _needs_hopper,
    ),
    FastPath(
        "TMA: stores",
        _off(_gives(bulk_store, "of", None)),
        [_half(_WIDEN, channels_last=False)],
        _needs_hopper,
    ),
    FastPath(
        "TMA: residuals",
        _off((bulk_store, "_MOST_FETCHED", 0)),
        [_half(_WIDEN, operation="fused")],
        _needs_hopper,
    ),
    FastPath(
        "exchanged stores",
        _off(_gives(launching, "_exchange", "")),
        [_half("resnet56", channels_last=False), _half(_ODD, channels_last=False), _half(_RAGGED)],
    ),
    FastPath(
        "transposes in one launch",
        lambda: mock.patch.dict(paths.PATHS, conv_spaced=[]),
        [_half(layer, operation="grad-image") for layer in ("stride2", "stem", _STRIDED_DEPTHWISE)],
    ),
    FastPath(
        "skipped taps", _off(_gives(tiles, "_live_taps", ())), [_half("stride2", operation="grad-image")]
    ),
    FastPath(
        "taps last", _off((taps_last, "_LEAST_WEIGHTS", INDEX_LIMIT)), [_gradient(_LATE, channels_last=False)]
    ),
    FastPath(
        "packing: several rows",
        _off((packing, "_BUSY_THREADS", INDEX_LIMIT)),
        [_half("resnet56", channels_last=False), _half(_ODD, channels_last=False)],
    ),
    FastPath("direct: one channel", _off((direct, "_SINGLE_CHANNEL", 0)), [_half(_GREY)]),
    FastPath(
        "early launch",
        _off((Launch, "early", False)),
        [columns("im2col", cases.TINY), _half(_LATE)],
        _needs_hopper,
    ),
]


def _windows(job: Job) -> Case:
    """On a tensor, since the runner captures PyTorch's stream."""
    return Case(job.label, lambda device: job.ours(device, torch.from_dlpack(job.image(device))))


def _reduction(
    name: str, dtype: str, width: int, shape: tuple[int, ...] = _PHOTO, disk: bool = False
) -> Case:
    return _windows(Reduction(name, dtype, shape, width, "CuPy", disk))


def _without(*rows: Any) -> Callable[[], Any]:
    return lambda: mock.patch.dict(
        paths.PATHS, {name: [row for row in table if row not in rows] for name, table in paths.PATHS.items()}
    )


_WINDOWS = [
    FastPath(
        "windows: direct",
        _without(direct_windows.small_windows, direct_windows.any_windows),
        [_reduction("max", "uint8", 3), _reduction("median", "float32", 3)],
    ),
    FastPath(
        "windows: direct, in vectors",
        _off(_gives(direct_windows._Blocks, "_can_widen", False)),
        [_reduction("mean", "uint8", 3), _reduction("max", "uint16", 3, (2**26 - 1,))],
    ),
    FastPath(
        "windows: minima and maxima of words",
        _off(_gives(selecting, "has_instructions", False)),
        [_reduction("median", "uint8", 5), _reduction("median", "float32", 3)],
        _needs_hopper,
    ),
    FastPath(
        "windows: boxes",
        _without(boxes.schedule),
        [_reduction("max", "uint8", 15), _reduction("var", "float32", 9)],
    ),
    FastPath(
        "windows: boxes, by the totals of runs",
        _off((boxes, "_LEAST_RUNS_IN_CORE", INDEX_LIMIT)),
        [_reduction("max", "float32", 1001, (2**26,))],
    ),
    FastPath(
        "windows: footprints", _without(footprints.schedule), [_reduction("max", "float32", 31, disk=True)]
    ),
    FastPath(
        "windows: tiled",
        _without(tiled.schedule),
        [_reduction("median", "float32", 7), _windows(Mapped("range", "float32", _PHOTO, 15))],
    ),
    FastPath(
        "windows: tiled, several for a thread",
        _off((tiled, "_MOST_WINDOWS", 1)),
        [_reduction("median", "float32", 7), _windows(Mapped("range", "float32", _PHOTO, 15))],
    ),
]


def _gaussian(dtype: str, sigma: int, shape: tuple[int, ...] = _PHOTO, channels: int = 0) -> Case:
    """Sums that round differently may fall on either side of a half, so bytes may differ by one."""
    case = _windows(Gaussian("gaussian", dtype, shape, width_of(sigma), channels))
    return case._replace(tolerance=0.01) if dtype == "uint8" else case


def _dense(width: int, shape: tuple[int, ...], channels: int = 0) -> Case:
    """Without fastmath, under which the FFT would take the large ones."""

    def make(device: Device) -> Call:
        image, weight = (
            torch.from_dlpack(job.image(device)),
            torch.from_numpy(random_weight(job.kernel)).cuda(),
        )
        layouts = {"layout": job.layout, "weight_layout": job.layout.removesuffix("C")}
        return lambda: numcol.conv(image, weight, padding="same", **layouts)

    job = Dense("dense", "float32", shape, width, channels)
    return Case(job.label, make)


_FILTERS = [
    FastPath(
        "filters: dense",
        _without(shared_filter.conv),
        [_dense(3, _PHOTO), _dense(15, (2048, 2048), 3), _dense(63, (2048, 2048)), _dense(4001, (2**22,))],
    ),
    FastPath(
        "filters: separable",
        _without(passes.schedule),
        [_gaussian("float32", 2), _gaussian("uint8", 1, (4096, 4096), 3), _gaussian("float32", 5)],
    ),
    FastPath(
        "filters: through the planes", _off((fused, "_WALKED", 0)), [_gaussian("float32", 1, (512,) * 3)]
    ),
    FastPath(
        "filters: bytes on tensor cores",
        _off(_gives(toeplitz, "_suits", False)),
        [_gaussian("uint8", 2), _gaussian("uint8", 4), _gaussian("uint8", 4, (4096, 4096), 3)],
    ),
    FastPath(
        "filters: long ones in passes",
        _off((passes, "_WIDEST_HALO", INDEX_LIMIT)),
        [_gaussian("float32", 20, (2048, 2048), 3)],
    ),
    FastPath(
        "filters: stores through shared memory",
        _off((forms, "_DIRECT_BYTES", INDEX_LIMIT)),
        [_gaussian("float32", 1, (8191, 8191))],
    ),
]
PATHS = _COLUMNS + _CONV + _WINDOWS + _FILTERS + fastmath.ON_GPU + places.ON_GPU + patches.ON_GPU
PATHS += pointwise.ON_GPU + pytorch.ON_GPU
