"""Reads a stored image region by region, and each of its chunks once.

Along each axis a region reads on to the end of the chunk that its last window ends in. What later regions
need of that waits in a stash.
"""

import bisect
import functools
import itertools
import os
from collections.abc import Generator, Iterator, Sequence

import numpy as np

from numcol.core.indexmath import CONSTANT, EDGE, WRAP, round_up, span
from numcol.core.patch_dim import PatchDim, end_of, start_of
from numcol.runtime import dispatch, transfer
from numcol.runtime.arrays import Array
from numcol.tiling import background, views
from numcol.tiling import grid as grids
from numcol.tiling.grid import Box, Grid
from numcol.tiling.regions import Cells, Index, Regions, box_at, full_boxes, runs
from numcol.tiling.site import Site
from numcol.tiling.stash import Stash
from numcol.tiling.stored import Store

_BUSY_CORES = 4  # so many are taken by the function, the writer and the codecs


def _unrolls(dim: PatchDim, border: int) -> bool:
    """Whether a region holds a wrapped axis's padding as pixels, rather than the whole axis."""
    return border == WRAP and dim.size > span(dim.kernel, dim.dilation)


def _shown(dim: PatchDim, border: int, low: int, high: int) -> tuple[int, int]:
    """The pixels that some positions show. Padding them gives what padding the whole axis would."""
    if border == WRAP:
        return (low, high) if _unrolls(dim, border) else (0, dim.size)
    if border not in (CONSTANT, EDGE):
        low, high = min(low, 2 * dim.size - high - 1), max(high, 1 - low)
    return max(low, 0), min(high, dim.size)


def _needed(dim: PatchDim, border: int, windows: Sequence[range]) -> list[range]:
    found = [
        _shown(dim, border, start_of(dim, run[0]), end_of(dim, run[-1])) if run else None for run in windows
    ]
    ends = [end for pair in found if pair for end in pair] or [0]
    # Neither end may go back from one region to the next.
    lows = itertools.accumulate((pair[0] if pair else max(ends) for pair in found[::-1]), min)
    highs = itertools.accumulate((pair[1] if pair else min(ends) for pair in found), max)
    return list(map(range, list(lows)[::-1], highs))


def needed(grid: Grid, regions: Regions) -> list[list[range]]:
    """Along each axis, the pixels that each region's patches are cut from."""
    return list(map(_needed, grid.with_halo, grid.borders, regions.windows))


def _reads(needs: Sequence[range], edges: Sequence[int], chunk: int) -> list[range]:
    """What each region reads along one axis. That takes in its own pixels, so that `out` may be the image."""
    found, done, end = [], needs[0].start, needs[-1].stop
    for need, edge in zip(needs, [*edges, end], strict=True):
        stop = min(round_up(max(need.stop, edge), chunk), end)
        found.append(range(max(done, need.start - need.start % chunk), stop))
        done = max(done, stop)
    return found


def _periods(run: range, size: int) -> list[range]:
    return runs(sorted({run.start, *range(round_up(run.start, size), run.stop, size), run.stop}))


def regions_of(image: Array | Store, grid: Grid, regions: Regions) -> Generator[Array | None, None, None]:
    """For each region, the pixels `needed`, in standard order. One that runs no patch may get None."""
    if isinstance(image, Store):
        yield from _Reader(image, grid, regions)
    elif WRAP in grid.borders:
        yield from _Reader(Store(transfer.to_numpy(image), "image"), grid, regions)
    else:
        whole, needs = views.standard(image, grid.layout), needed(grid, regions)
        yield from (views.boxed(whole, box_at(needs, index)) for index in regions)


class _Reader:
    def __init__(self, store: Store, grid: Grid, regions: Regions) -> None:
        self.store, self.grid, self.regions, self.needs = store, grid, regions, needed(grid, regions)
        self.host, self.dims = Site(dispatch.ON_HOST, "cpu"), grid.with_halo
        self.chunks = [
            dict(zip(grid.layout, store.chunks, strict=True)).get(letter, 1) for letter in grid.letters
        ]
        self.reads = list(map(_reads, self.needs, regions.edges, self.chunks))
        self.cells, self.lows = (
            Cells(self.needs, self.reads),
            [[run.start for run in each] for each in self.needs],
        )
        self.slab_axis = next((axis for axis, each in enumerate(self.needs) if len(each) > 1), 0)
        gaps = any(dim.stride > span(dim.kernel, dim.dilation) for dim in self.dims)
        self.is_sparse = gaps or grid.chosen is not None

    def __iter__(self) -> Iterator[Array | None]:
        """For each region that runs a patch, its pixels in standard order; and None for the others.

        With cores to spare, the next block is read while one is taken apart.
        """
        with Stash(self.host) as stash, background.reader() as thread:
            tasks = (functools.partial(self._block, box_at(self.reads, index)) for index in self.regions)
            has_cores = (os.cpu_count() or 1) > _BUSY_CORES
            blocks = (thread.submit(task).result if has_cores else task for task in tasks)
            following = next(blocks)
            for index in self.regions:
                (block, fresh), following = following(), next(blocks, following)
                yield self._region(index, stash, block, fresh)

    def _region(self, index: Index, stash: Stash, block: Array | None, fresh: set[Box]) -> Array | None:
        read, need = box_at(self.reads, index), box_at(self.needs, index)
        pixels = None
        if self.grid.count(box_at(self.regions.windows, index)):
            pixels = block if need == read else self._empty(need)
        for cell in self.cells.of(need):
            if pixels and pixels is not block and block and cell in fresh:
                self.host.copy(views.boxed(block, cell, read), views.boxed(pixels, cell, need))
            elif pixels and cell in stash:
                stash.get(cell, views.boxed(pixels, cell, need))
            if self._last_user(cell) == index:
                stash.drop(cell)
        for cell in fresh:
            if block and (last := self._last_user(cell)) > index:
                stash.put(cell, views.boxed(block, cell, read), last[self.slab_axis] > index[self.slab_axis])
        return pixels

    def _last_user(self, cell: Box) -> Index:
        """The last region that may need a cell, or () if none does."""
        last = tuple(bisect.bisect(lows, run.start) - 1 for lows, run in zip(self.lows, cell, strict=True))
        return (
            last
            if all(run.start in need for run, need in zip(cell, box_at(self.needs, last), strict=True))
            else ()
        )

    def _shape(self, box: Box) -> list[int]:
        sizes = dict(zip(self.grid.letters, grids.lengths(box), strict=True))
        return [
            sizes.get(letter, size) for letter, size in zip(self.grid.layout, self.store.shape, strict=True)
        ]

    def _empty(self, box: Box) -> Array:
        return views.standard(self.host.empty(self._shape(box), self.store.dtype), self.grid.layout)

    def _block(self, box: Box) -> tuple[Array | None, set[Box]]:
        """Reads those chunks of a box that some patch needs. Also tells which cells have any of them."""
        if not all(box):
            return None, set()
        parts, cells = [box], list(self.cells.of(box))
        if self.is_sparse:
            if not (wanted := self._wanted(box, self.cells.along(box))).any():
                return None, set()
            grains = [self._grains(axis, run) for axis, run in enumerate(box)]
            parts = list(full_boxes(self._wanted(box, grains), grains))
            cells = list(itertools.compress(cells, wanted.flat))
        sizes = [dim.size for dim in self.dims]
        parts = [each for part in parts for each in itertools.product(*map(_periods, part, sizes))]
        if parts == [box]:
            return self._read(box), set(cells)
        block = self._empty(box)
        for part in parts:
            self.host.copy(self._read(part), views.boxed(block, part, box))
        return block, set(cells)

    def _read(self, box: Box) -> Array:
        lows = {
            letter: run.start % dim.size
            for letter, run, dim in zip(self.grid.letters, box, self.dims, strict=True)
        }
        key = (
            slice(lows.get(letter, 0), lows.get(letter, 0) + size)
            for letter, size in zip(self.grid.layout, self._shape(box), strict=True)
        )
        return views.standard(views.of_numpy(self.store.read(tuple(key))), self.grid.layout)

    def _reaches(self, axis: int, run: range) -> tuple[range, np.ndarray, np.ndarray]:
        """Windows, among which are all that need some pixels of a run, with the ends of what each needs."""
        dim, border, own = self.dims[axis], self.grid.borders[axis], self.regions.windows[axis]
        reach = span(dim.kernel, dim.dilation)
        (near,) = grids.crossing([dim], (range(run.start - 2 * reach, run.stop + 2 * reach),))
        windows = range(max(near.start, own[0].start), min(near.stop, own[-1].stop))
        low = grids.starts(dim, windows)
        high = low + reach
        for at in np.flatnonzero((low < 0) | (high > dim.size) | (border == WRAP and dim.size <= reach)):
            low[at], high[at] = _shown(dim, border, int(low[at]), int(high[at]))
        return windows, np.minimum.accumulate(low[::-1])[::-1], np.maximum.accumulate(high)

    def _grains(self, axis: int, run: range) -> list[int]:
        """Where a read may start or stop: at a chunk's edge, or without chunks at a patch's."""
        chunk = self.chunks[axis]
        inside = (
            np.arange(round_up(run.start, chunk), run.stop, chunk)
            if chunk > 1
            else np.concatenate(self._reaches(axis, run)[1:])
        )
        return np.unique(np.r_[run.start, inside, run.stop].clip(run.start, run.stop)).tolist()

    def _wanted(self, box: Box, edges: Sequence[Sequence[int]]) -> np.ndarray:
        """For the cells between some edges, whether a patch that is run needs any of their pixels."""
        windows, lows, highs = zip(*map(self._reaches, itertools.count(), box), strict=True)
        if not all(windows):
            return np.zeros([len(each) - 1 for each in edges], bool)
        chosen = True if self.grid.chosen is None else self.grid.chosen[grids.slices(windows[1:])]
        bounds = [
            (high.searchsorted(each[:-1], "right"), low.searchsorted(each[1:]))
            for low, high, each in zip(lows, highs, edges, strict=True)
        ]
        return grids.any_within(np.broadcast_to(chosen, grids.lengths(windows)), bounds)
