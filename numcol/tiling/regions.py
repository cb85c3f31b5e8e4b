"""Divides an image into regions, which are worked in row-major order. A window belongs where it starts."""

import bisect
import itertools
import math
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np

from numcol.core.indexmath import round_up, span
from numcol.core.patch_dim import PatchDim, start_of, started_before
from numcol.tiling.grid import Box, Grid

Index = tuple[int, ...]  # of a region


class Budget(NamedTuple):
    pixel_bytes: float  # that a region needs for each of its pixels
    wanted: float  # bytes in a region
    most: float  # where so few would be mostly skirt
    keeps_order: bool  # of the windows, which is row-major if regions are whole along the later axes
    prefers_blocks: bool  # to such slabs


def _skirt(dim: PatchDim) -> int:
    """By how much a region's windows reach into the next."""
    return max(span(dim.kernel, dim.dilation) - dim.stride, 0)


def _extents(dims: Sequence[PatchDim], chunks: Sequence[int], budget: Budget) -> list[int]:
    """In pixels. They are whole chunks, and grow where that saves the most skirt."""
    sizes, skirts = [max(dim.size, 1) for dim in dims], [*map(_skirt, dims)]

    def cost(extents: Sequence[int]) -> float:
        return budget.pixel_bytes * math.prod(map(min, sizes, map(sum, zip(extents, skirts, strict=True))))

    extents = [
        round_up(max(skirt, min(dim.stride, dim.kernel)), chunk if chunk > 1 else min(dim.stride, dim.kernel))
        for dim, skirt, chunk in zip(dims, skirts, chunks, strict=True)
    ]
    slab = [*extents[:2], *sizes[2:]]
    if budget.keeps_order or (not budget.prefers_blocks and cost(slab) <= budget.most):
        extents = slab
    while True:
        partial = [axis for axis, size in enumerate(sizes) if extents[axis] < size]
        partial = [axis for axis in partial if axis] or partial  # images do not overlap
        for axis in sorted(partial, key=lambda axis: ((skirts[axis] + 1) / extents[axis], axis))[::-1]:
            larger = [*extents[:axis], 2 * extents[axis], *extents[axis + 1 :]]
            if cost(larger) <= (budget.most if extents[axis] < 2 * skirts[axis] else budget.wanted):
                extents = larger
                break
        else:
            return extents


class Regions:
    def __init__(self, edges: Sequence[Sequence[int]], windows: Sequence[Sequence[range]]) -> None:
        """Along each axis, the pixels at which regions meet, and the windows of each region."""
        self.edges, self.windows = edges, windows

    def __iter__(self) -> Iterator[Index]:
        return itertools.product(*(range(len(each)) for each in self.windows))


def divided(grid: Grid, chunks: Sequence[int], budget: Budget, blends: bool) -> Regions:
    """Unless it `blends`, no pixel has a result, and so no region is without a window."""
    edges, windows = [], []
    for dim, extent in zip(grid.dims, _extents(grid.with_halo, chunks, budget), strict=True):
        own: Sequence[int] = range(extent, dim.size, extent)
        if not blends and dim.stride > extent:
            own = [round_up(max(start_of(dim, window), 0) + 1, extent) for window in range(dim.windows - 1)]
        edges.append(own)
        windows.append(runs([0, *(started_before(dim, edge) for edge in own), dim.windows]))
    return Regions(edges, windows)


def only(windows: Box) -> Regions:
    return Regions([()] * len(windows), [[run] for run in windows])


def runs(edges: Sequence[int]) -> list[range]:
    return list(itertools.starmap(range, itertools.pairwise(edges)))


def full_boxes(mask: np.ndarray, edges: Sequence[Sequence[int]]) -> Iterator[Box]:
    """They make up the true cells of a mask."""
    if not mask.ndim:
        yield from [()] * bool(mask)
        return
    rows = mask.reshape(len(mask), -1)
    for run in runs([0, *1 + np.flatnonzero((rows[1:] != rows[:-1]).any(1)), len(mask)]):
        for rest in full_boxes(mask[run.start], edges[1:]):
            yield range(edges[0][run.start], edges[0][run.stop]), *rest


def box_at(along: Sequence[Sequence[range]], index: Index) -> Box:
    """`along` has, for each axis, a range for each region."""
    return tuple([each[at] for each, at in zip(along, index, strict=True)])


class Cells:
    """Cuts space at the ends of some boxes, so that two of them share only whole cells."""

    def __init__(self, *families: Sequence[Sequence[range]]) -> None:
        self.edges = [
            sorted({end for run in itertools.chain(*axis) for end in (run.start, run.stop)})
            for axis in zip(*families, strict=True)
        ]

    def along(self, box: Box) -> list[list[int]]:
        return [
            edges[bisect.bisect_left(edges, run.start) : bisect.bisect(edges, run.stop)]
            for edges, run in zip(self.edges, box, strict=True)
        ]

    def of(self, box: Box) -> Iterator[Box]:
        return itertools.product(*map(runs, self.along(box)))
