"""Blends one head, region by region.

A region's *canvas* has its own pixels and the *skirt* by which its patches reach into later regions. When the
region is done, its own pixels are final, and the skirt is handed on. A new result that can hold the sums
itself is the canvas of every region.
"""

import itertools
import math
from collections.abc import Sequence

import numpy as np

from numcol.core import dtypes
from numcol.core.axes import contiguous_strides
from numcol.core.patch_dim import PatchDim, pixels_under, start_of
from numcol.core.window import Shape
from numcol.ops.blend.plan import SLOT, Piece, has_rows, row_parts
from numcol.runtime.arrays import Array
from numcol.tiling import grid as grids
from numcol.tiling import kernels, shares, sliding, views
from numcol.tiling import weights as weighing
from numcol.tiling.grid import Box, Grid
from numcol.tiling.kernels import Blender, Filler, Longs
from numcol.tiling.recipe import Recipe
from numcol.tiling.regions import Cells, Index, Regions, box_at, runs
from numcol.tiling.sink import Sink
from numcol.tiling.stash import Stash
from numcol.tiling.tour import Stretch, Tour

_LEAST_SLAB = 16  # patches: a smaller canvas stays in memory, however many channels they have
_LEAST_GAP = 1 << 16  # elements: to pass over fewer is quicker than another launch


def _own_pixels(
    dim: PatchDim, given: PatchDim, edges: Sequence[int], windows: Sequence[range], chunk: int
) -> list[range]:
    """Of each region along one axis: whole chunks, which no later window reaches."""
    ends = [0]
    for edge, later in zip(edges, windows[1:], strict=True):
        end = min(dim.first - (given.first - edge) * dim.stride // given.stride, dim.size)
        end = min(end, start_of(dim, later.start)) if later.start < dim.windows else end
        ends.append(max(end - end % chunk, ends[-1]))
    return runs([*ends, dim.size])


def _with_skirts(dim: PatchDim, own: Sequence[range], windows: Sequence[range]) -> list[range]:
    reached = (pixels_under(dim, range(run.stop)).stop if run.stop else 0 for run in windows)
    return [range(run.start, max(run.stop, end)) for run, end in zip(own, reached, strict=True)]


def _low_halves(integers: Array) -> Array:
    halves = views.retyped(integers, np.dtype(np.int32))
    return views.restrided(halves, halves.shape, halves.strides, 0 if np.little_endian else 4)


def is_in_place(sink: Sink, recipe: Recipe) -> bool:
    """A user's `out` must never hold a partial sum, since an error would leave it there."""
    result = sink.direct
    return (
        result is not None
        and result.dtype == recipe.dtype
        and (sink.is_new or (recipe.covers and recipe.method.reduce in ("copy", "nearest")))
        and (sink.site.backend.is_gpu or row_parts(kernels.in_parts(result)) > 0)
    )


class Canvas:
    """Each region is opened, gets its patches, and is closed."""

    def __init__(self, sink: Sink, recipe: Recipe, grid: Grid, regions: Regions) -> None:
        self.sink, self.recipe, self.grid, self.site = sink, recipe, grid, sink.site
        self.head, self.dims, site = sink.head, sink.head.dims, sink.site
        self.own = list(map(_own_pixels, self.dims, grid.dims, regions.edges, regions.windows, sink.chunks))
        self.reached = list(map(_with_skirts, self.dims, self.own, regions.windows))
        self.cells, self.stash = Cells(self.own, self.reached), Stash(site)
        self.slab_axis = next((axis for axis, each in enumerate(self.own) if len(each) > 1), 0)
        self.in_place = is_in_place(sink, recipe)
        sink.is_zero &= not (self.in_place and any(recipe.start))
        self.held: Box = tuple(range(dim.size) for dim in self.dims)
        largest = [max(map(len, each)) for each in self.reached]
        self.taps = math.prod([*self.head.channels, *(dim.kernel for dim in self.dims)])
        is_slab = math.prod([*self.head.channels, *largest]) > _LEAST_SLAB * self.taps
        self.layers = (
            [sink.direct]
            if sink.direct and self.in_place
            else [self._empty(largest, recipe.dtype, is_slab) for _ in range(1 + recipe.is_long)]
        )
        chosen = None if grid.chosen is None else site.table(grid.chosen.astype(SLOT) - 1)
        self.blender = Blender(site, recipe.method, self.dims, self.layers[0], chosen)
        self.parts = 0 if site.backend.is_gpu else row_parts(kernels.in_parts(self.layers[0]))
        self.taper = recipe.method.weights.product() if recipe.slides else None
        self._patches: dict[tuple[Shape, Shape], tuple[Shape, Shape, int]] = {}  # views, by a batch's form
        self.clear = Filler(site, recipe.start, recipe.dtype)

        # Shares divide a sum, and tell which pixels no patch has served.
        self.shares: shares.Product | shares.Summed | None = None
        is_filled = recipe.covers or not any(sink.fill.element + recipe.start)
        if recipe.divides or not is_filled:
            weights = recipe.method.weights if recipe.divides else weighing.even(self.dims)
            real = dtypes.real_part(recipe.dtype) if recipe.divides else dtypes.FLOAT32
            if weights.array is None and chosen is None:
                self.shares = shares.Product(site, weights, self.dims, real)
            else:
                self.shares = shares.Summed(site, weights, self.dims, real, chosen, largest, recipe.covers)

    def _empty(self, lengths: Sequence[int], dtype: np.dtype, may_page: bool = False) -> Array:
        """With the channels last if the result has them so."""
        groups, channels = self.head.channels
        if self.head.layout[-1] != "C":
            return self.site.empty((groups, channels, *lengths), dtype, may_page)
        memory = self.site.empty((groups, *lengths, channels), dtype, may_page)
        strides = memory.strides[0], dtype.itemsize, *memory.strides[1:-1]
        return views.restrided(memory, (groups, channels, *lengths), strides)

    def patches(self, batch: Array) -> Array:
        """What the function has returned, as the kernels want it."""
        batch = self.site.taken(batch)
        if (known := self._patches.get(form := (batch.shape, batch.strides))) is not None:
            return views.restrided(batch, *known)
        dense = contiguous_strides(batch.shape, batch.dtype.itemsize)
        if self.head.reduce is None and batch.strides[1:] != dense[1:]:
            self.site.copy(batch, batch := self.site.empty(batch.shape, batch.dtype))
        patches = self.head.patches(batch)
        if self.parts and not has_rows(kernels.in_parts(patches), self.parts):
            return self.copied(patches)
        if batch.strides == form[1]:
            self._patches[form] = patches.shape, patches.strides, patches.address - batch.address
        return patches

    def copied(self, patches: Array) -> Array:
        self.site.copy(patches, copy := self._empty(patches.shape[views.PLAIN :], patches.dtype))
        return copy

    def _is_served(self, box: Box) -> bool:
        return all(box) and (self.recipe.covers or self.grid.count(grids.crossing(self.dims, box)) > 0)

    def _served(self, box: Box) -> list[Box]:
        """A few boxes that hold all the pixels of one that a patch has served."""
        if self.grid.chosen is None:
            return [box]
        _, *windows = grids.crossing(self.dims, box)
        chosen, along = self.grid.chosen[grids.slices(tuple(windows))], []
        for axis, (dim, run, pixels) in enumerate(zip(self.dims[1:], windows, box[1:], strict=True)):
            used = run.start + np.flatnonzero(chosen.any(tuple(set(range(chosen.ndim)) - {axis})))
            gap = _LEAST_GAP * len(pixels) // math.prod([*self.head.channels, *grids.lengths(box)])
            apart = (np.diff(used) - 1) * dim.stride > gap + dim.kernel * dim.dilation
            groups = (
                np.split(used, 1 + np.flatnonzero(apart & (axis == chosen.ndim - 1))) if len(used) else []
            )
            under = (pixels_under(dim, range(int(each[0]), int(each[-1]) + 1)) for each in groups)
            along.append([range(max(own.start, pixels.start), min(own.stop, pixels.stop)) for own in under])
        return list(itertools.product(box[:1], *along))

    def _part(self, layer: Array, box: Box) -> Array:
        return views.boxed(layer, box, self.held)

    def open(self, index: Index, tour: Tour) -> None:
        if self.in_place:
            self._clear_new_pixels(index)
            return
        self.held = box_at(self.reached if tour else self.own, index)
        is_used = bool(tour) or self._is_served(self.held)
        for number, layer in enumerate(self.layers):
            if is_used and not self.recipe.method.overwrites:
                self.clear(self._part(layer, self.held))
            for cell in self.cells.of(self.held):
                if is_used and (number, cell) in self.stash:
                    self.stash.get((number, cell), self._part(layer, cell))
                self.stash.drop((number, cell))

    def _clear_new_pixels(self, index: Index) -> None:
        """Those that no earlier region has reached. Untouched zeros are written too where they will be read,
        or the system would map each page twice."""
        new = tuple(
            range(each[at - 1].stop if at else 0, each[at].stop)
            for each, at in zip(self.reached, index, strict=True)
        )
        if self.recipe.method.overwrites or not all(new):
            return
        for box in self._served(new) if self.sink.is_zero else [new]:
            self.clear(self._part(self.layers[0], box))

    def add(self, patches: Array, stretch: Stretch) -> None:
        self._add(patches, stretch, self.layers[0])
        if self.recipe.is_long:
            self._add(self.copied(_low_halves(patches)), stretch, self.layers[1])

    def _add(self, patches: Array, stretch: Stretch, layer: Array) -> None:
        if not self.recipe.slides:
            self._gather(patches, stretch, layer)
            return
        tour, first, stop, offset = stretch
        for low, high, box in tour.by_rows(first, stop, sliding.LEAST_WINDOWS):
            at = offset + low - first
            if not (
                box and sliding.add(self.site, self.dims, box, layer, self.held, self.taper, patches, at)
            ):
                self._gather(patches, Stretch(tour, low, high, at), layer)

    def _gather(self, patches: Array, stretch: Stretch, layer: Array) -> None:
        tour, first, stop, offset = stretch
        if tour.is_masked and "slots" not in tour.tables:
            tour.tables["slots"] = self.site.table(tour.slots())
        for low, high, windows in tour.compact(first, stop, self.taps) if self.taps else ():
            piece, pixels = (
                Piece(low, high, first - offset, tour.is_masked),
                tuple(map(pixels_under, self.dims, windows)),
            )
            self.blender.add(patches, piece, tour.tables.get("slots"), tour.box, pixels, layer, self.held)

    def close(self, index: Index) -> None:
        own = box_at(self.own, index)
        if not self.taps:  # there are no channels
            return
        if self.in_place and self.sink.fill.element == self.recipe.start:
            for box in self._served(own) if self.shares and all(own) else ():
                self._settle(box)
        elif self._is_served(own):
            self._settle(own)
        elif all(own):
            self.sink.blank(own)
        for cell in () if self.in_place else self.cells.of(self.held):
            beyond = [run.start >= mine.stop for run, mine in zip(cell, own, strict=True)]
            for number, layer in enumerate(self.layers if any(beyond) and self._is_served(cell) else ()):
                self.stash.put((number, cell), self._part(layer, cell), beyond[self.slab_axis])

    def _settle(self, own: Box) -> None:
        recipe = self.recipe
        with self.sink.region(own) as result:
            if self.shares is None and not self.in_place:
                kernels.settle(self.site, self._part(self.layers[0], own), result)
            for box, found in self.shares.over(own) if self.shares else ():
                sums, *lows = (self._part(layer, box) for layer in self.layers)
                longs = Longs(lows[0], recipe.terms, self.head.patch_dtype.kind == "i") if lows else None
                target = views.boxed(result, box, own)
                kernels.settle(self.site, sums, target, found, self.sink.fill.element, recipe.divides, longs)
