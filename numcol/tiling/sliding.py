"""Small patches by the row: `im2col` and `col2im` vectorise across windows, which kernels for single patches
cannot. They plan for each shape, so they get only whole rows of windows, whose shapes recur."""

import functools
import math
from collections.abc import Sequence

import numpy as np

from numcol.core.axes import contiguous_strides
from numcol.core.indexmath import BORDERS, CONSTANT, EDGE, WRAP
from numcol.core.layout import SPATIAL_LETTERS
from numcol.core.patch_dim import PatchDim, end_of, start_of
from numcol.core.window import Shape
from numcol.cpu.columns import budget
from numcol.ops.columns.geometry import Windows
from numcol.ops.columns.operation import Col2im, Col2imSpec, Im2col, Im2colSpec
from numcol.runtime.arrays import Array
from numcol.tiling import views
from numcol.tiling.grid import Box, Grid, lengths
from numcol.tiling.site import Site
from numcol.tiling.views import PLAIN

LEAST_WINDOWS = 1 << 10  # in a box: fewer do not repay its plan
_MOST_TAPS = 1 << 10


def suits(grid: Grid) -> bool:
    return (
        grid.chosen is None
        and grid.count(grid.all_windows) >= LEAST_WINDOWS
        and (
            math.prod(dim.kernel for dim in grid.dims) <= _MOST_TAPS
            or any(dim.dilation > 1 for dim in grid.dims)
        )
    )


def batch_size(grid: Grid, most: int) -> int:
    """Of at most so many patches: whole rows, and if possible as many as divide a plane."""
    size = 1
    for dim in grid.dims[::-1]:
        if size * dim.windows > most:
            count = most // size
            return size * next((n for n in range(count, count // 2, -1) if dim.windows % n == 0), count)
        size *= dim.windows
    return size


@functools.lru_cache(maxsize=256)
def _placed(
    dims: tuple[PatchDim, ...], borders: Shape, windows: Box, held: Box
) -> tuple[Box, Windows] | None:
    """The pixels under some windows, and those windows over just these pixels, if they are evenly spaced."""
    pixels, pads = [], []
    for dim, border, run, own in zip(dims, borders, windows, held, strict=True):
        low, high = start_of(dim, run[0]), end_of(dim, run[-1])
        pixels.append(inside := range(max(low, own.start), min(high, own.stop)))
        pads.append((inside.start - low, high - inside.stop))
        shown = (
            math.inf
            if border in (CONSTANT, EDGE) or inside == own
            else 0
            if border == WRAP
            else len(inside) - 1
        )
        if not inside or start_of(dim, run[-1]) - low != (len(run) - 1) * dim.stride or max(pads[-1]) > shown:
            return None
    _, kernel, stride, dilation, *_ = zip(*dims[1:], strict=True)
    modes, layout = (
        tuple(list(BORDERS)[border] for border in borders[1:]),
        "GCN" + SPATIAL_LETTERS[: len(kernel)],
    )
    return tuple(pixels), Windows(kernel, stride, tuple(pads[1:]), dilation, layout, "G C N *L *K", modes)


def _as_windows(patches: Array, first: int, windows: Box) -> Array:
    counts, (*plain, step), taps = lengths(windows), patches.strides[: PLAIN + 1], slice(PLAIN + 1, None)
    shape = *patches.shape[:PLAIN], *counts, *patches.shape[taps]
    return views.restrided(
        patches, shape, (*plain, *contiguous_strides(counts, step), *patches.strides[taps]), first * step
    )


def _repeats(dims: Sequence[PatchDim], windows: Box) -> int:
    return math.prod(dim.windows for dim in dims) // math.prod(lengths(windows))


def cut(
    site: Site, grid: Grid, windows: Box, image: Array, held: Box, pad_value: object, batch: Array, first: int
) -> bool:
    """Into a batch from its patch `first` on, if it can. The image has the pixels `held`."""
    if (placed := _placed(grid.with_halo, grid.borders, windows, held)) is None:
        return False
    spec, image = Im2colSpec(pad_value, placed[1]), views.boxed(image, placed[0], held)  # type: ignore[arg-type]
    with budget.repeated(_repeats(grid.dims, windows)):
        site.dispatch(Im2col, spec, [image], _as_windows(batch, first, windows))
    return True


def add(
    site: Site, dims: tuple[PatchDim, ...], windows: Box, canvas: Array, held: Box,
    weights: np.ndarray | None, patches: Array, first: int,
) -> bool:  # fmt: skip
    """The same for sums."""
    if (placed := _placed(dims, (CONSTANT,) * len(dims), windows, held)) is None:
        return False
    sums, cols = views.boxed(canvas, placed[0], held), _as_windows(patches, first, windows)
    spec = Col2imSpec(sums.shape, "sum", placed[1], accumulate=True)
    with budget.repeated(_repeats(dims, windows)):
        site.dispatch(Col2im, spec, [cols] if weights is None else [cols, weights], sums)
    return True
