"""Where the patches of an image lie, and which of them are run."""

import functools
import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from numcol.core import dtypes, indexmath, pad_modes
from numcol.core.layout import spatial_letters
from numcol.core.patch_dim import PatchDim, ended_before, one_each, started_before
from numcol.core.window import Shape, Steps, WindowDim, per_axis
from numcol.ops.columns.geometry import Geometry, Windows

Box = tuple[range, ...]  # of windows or of pixels: along N, and then along each spatial axis


def lengths(box: Box) -> Shape:
    return tuple(map(len, box))


def slices(box: Box, within: Box | None = None) -> tuple[slice, ...]:
    """Into the whole, or into an array that holds another box."""
    corner = [0] * len(box) if within is None else [run.start for run in within]
    return tuple(slice(run.start - at, run.stop - at) for run, at in zip(box, corner, strict=True))


def starts(dim: PatchDim, windows: range) -> np.ndarray:
    return np.minimum(dim.first + np.arange(windows.start, windows.stop) * dim.stride, dim.last)


def crossing(dims: Sequence[PatchDim], pixels: Box) -> Box:
    """The windows that span any of those pixels."""
    return tuple(
        range(ended_before(dim, run.start), started_before(dim, run.stop))
        for dim, run in zip(dims, pixels, strict=True)
    )


def any_within(mask: np.ndarray, bounds: Sequence[tuple[np.ndarray, np.ndarray]]) -> np.ndarray:
    """For each product of ranges, whether it has a true cell. An axis has its ranges' starts and stops."""
    for axis, (low, high) in enumerate(bounds):
        edges = np.unique(np.concatenate([[0], low, high]))
        edges = edges[edges < mask.shape[axis]]
        between = np.moveaxis(np.logical_or.reduceat(mask, edges, axis), axis, 0)
        counts = np.zeros((len(edges) + 1, *between.shape[1:]), np.int32)
        np.cumsum(between, 0, out=counts[1:])
        mask = np.moveaxis(counts[edges.searchsorted(high)] > counts[edges.searchsorted(low)], 0, axis)
    return mask


class Grid(NamedTuple):
    """Its tuples have an entry for N, even if the layout lacks it, and then one for each spatial axis."""

    layout: str
    dims: tuple[PatchDim, ...]  # without the halo, and without the windows that lie wholly in the padding
    halo: Shape
    borders: Shape
    skipped: Shape  # how many of those come first
    counts: Shape  # of all the windows
    chosen: np.ndarray | None = None  # over the spatial axes of `dims`: whether a window is run
    origin: Shape | None = None  # where the image lies in a larger one

    @property
    def letters(self) -> str:
        return "N" + spatial_letters(self.layout)

    @property
    def all_windows(self) -> Box:
        return tuple(range(dim.windows) for dim in self.dims)

    @property
    def with_halo(self) -> tuple[PatchDim, ...]:
        return _with_halo(self.dims, self.halo)

    def count(self, windows: Box) -> int:
        """How many of them are run."""
        if self.chosen is None:
            return math.prod(lengths(windows))
        return len(windows[0]) * int(np.count_nonzero(self.chosen[slices(windows[1:])]))


@functools.lru_cache(maxsize=16)
def _with_halo(dims: tuple[PatchDim, ...], halo: Shape) -> tuple[PatchDim, ...]:
    return tuple(
        dim._replace(
            kernel=dim.kernel + 2 * taps,
            first=dim.first - taps * dim.dilation,
            last=dim.last - taps * dim.dilation,
        )
        for dim, taps in zip(dims, halo, strict=True)
    )


def _on_image(dim: WindowDim, shifts: bool) -> tuple[PatchDim, int]:
    """With the number of windows that end before the image."""
    span = indexmath.span(dim.kernel, dim.dilation)
    skipped, stop = indexmath.steps_within(-dim.before, dim.stride, 1 - span, dim.size, dim.windows)
    first, last = (window * dim.stride - dim.before for window in (skipped, stop - 1))
    if shifts:
        stop, last = dim.windows, max(dim.size - span, 0)
    count = stop - skipped if dim.size else 0
    return PatchDim(*dim[:4], first, max(first, last), count), skipped


def _chosen(where: np.ndarray, dims: Sequence[PatchDim]) -> np.ndarray:
    """Of m cells over n pixels, cell j is the stretch from j * n / m to (j + 1) * n / m."""
    if where.ndim != len(dims) or (0 in where.shape and all(dim.size for dim in dims)):
        raise ValueError(
            f"where must have one axis for each of the {len(dims)} spatial axes, and none that is empty; "
            f"got shape {where.shape}"
        )
    if not dtypes.is_integer(dtypes.native(where.dtype)) and not np.isin(where, (0, 1)).all():
        raise TypeError(f"where must hold booleans, as from a comparison; got other {where.dtype} values")
    if not all(dim.windows for dim in dims):
        return np.zeros([dim.windows for dim in dims], bool)
    bounds = []
    for cells, dim in zip(where.shape, dims, strict=True):
        first = starts(dim, range(dim.windows)).astype(np.int64 if dim.size * cells < 2**63 else object)
        low, high = np.clip([first, first + indexmath.span(dim.kernel, dim.dilation)], 0, dim.size) * cells
        bounds.append(((low // dim.size).astype(np.int64), -(-high // dim.size).astype(np.int64)))
    return any_within(where.astype(bool, copy=False), bounds)


def laid_over(shape: Shape, windows: Windows, shifts: bool, halo: Steps, where: Any) -> Grid:
    """Under `shifts` the padding is "cover", which has as many windows."""
    geometry = Geometry(shape, windows)
    dims, skipped = zip(*(_on_image(dim, shifts) for dim in geometry.dims), strict=True)
    images = geometry.extents["N", 0]
    return Grid(
        geometry.layout,
        (one_each(images), *dims),
        (0, *per_axis("halo", halo, len(dims))),
        (indexmath.CONSTANT, *pad_modes.borders(windows.pad_mode, len(dims))),
        (0, *skipped),
        (images, *(dim.windows for dim in geometry.dims)),
        None if where is None else _chosen(where, dims),
    )
