"""Chooses a filter's tiles, by the cost of their halos, the cache and the number of threads."""

import math
from collections.abc import Sequence
from typing import NamedTuple

from numcol.core.indexmath import CONSTANT, ceil_div
from numcol.core.tiles import Unsuitable
from numcol.cpu.conv.common import vectors
from numcol.cpu.runtime import threads
from numcol.cpu.separable.microkernel import BLOCK
from numcol.cpu.separable.problem import LINE, PLANES, Problem

# Cycles for a vector to go through scratch memory, by the size of that: in each level of the cache.
_PASSAGES = (384 << 10, 1.5), (2 << 20, 3), (8 << 20, 5), (math.inf, 12)
_LINE_CYCLES, _TILE_CYCLES = 200, 600  # to start on a line of the image, and on a tile
_MOST_SCRATCH, _MOST_TILE_CYCLES = 256 << 20, 1 << 28  # Ctrl-C is seen only between tiles
_SMALL_CYCLES = 1 << 15  # no more are worth cutting up
_MOST_GAPS = 8  # pixels staged for each tap: more are mostly the gaps of strides and dilations
_BYTES_PER_CYCLE = 4  # as `threads` counts work


class Tiling(NamedTuple):
    """Along the planes, the rows and the line."""

    tiles: Sequence[int]
    units: Sequence[int]
    least: Sequence[int]  # windows of a tile
    most: Sequence[int]
    # Whether the axis is padded only when its stage comes, so that the earlier stages skip its halo.
    pads_late: Sequence[bool]
    work: int


class _Tiler:
    def __init__(self, problem: Problem) -> None:
        self.problem, self.stages, dtype = problem, problem.stages, problem.product.accumulator
        self.lanes, self.itemsize, self.channels = (
            vectors.lanes_of(dtype),
            dtype.itemsize,
            problem.channels.size,
        )
        self.outer = math.prod(dim.windows for dim in problem.outer)
        self.taps = [math.prod(problem.dims[at].kernel for at in axes) for axes in self.stages]
        planes = 1 if problem.dims[PLANES].kernel == 1 else BLOCK
        units = planes, BLOCK, BLOCK * self.lanes // math.gcd(self.lanes, self.channels)
        self.units = [min(unit, dim.windows) for unit, dim in zip(units, problem.dims, strict=True)]

    def pads_late(self, tiles: Sequence[int]) -> list[bool]:
        """A pad value other than zero would have to pass through the earlier stages."""
        problem = self.problem
        return [
            count == 1 and dim.is_padded and not (dim.border == CONSTANT and any(problem.pad))
            for count, dim in zip(tiles, problem.dims, strict=True)
        ]

    def cost(self, tiles: Sequence[int]) -> tuple[float, int]:
        """A tile's cycles, and its scratch memory."""
        dims, late = self.problem.dims, self.pads_late(tiles)
        counts = [ceil_div(dim.windows, count) for dim, count in zip(dims, tiles, strict=True)]
        sizes = [
            dim.size if own else dim.reach(count) for dim, count, own in zip(dims, counts, late, strict=True)
        ]
        products = moved = held = lines = 0.0
        for axes, taps in zip(self.stages, self.taps, strict=True):
            staged = [dims[at].reach(counts[at]) if at in axes else size for at, size in enumerate(sizes)]
            sizes = [counts[at] if at in axes else size for at, size in enumerate(sizes)]
            products += math.prod(sizes) * taps / 2
            moved += math.prod(staged) + math.prod(sizes)
            lines = lines or math.prod(staged[:LINE])
            held += math.prod(staged[at] for at in {*axes, LINE}) + math.prod(sizes) * (
                axes != self.stages[-1]
            )
        size = int(held * self.channels * self.itemsize)
        passage = next(cycles for most, cycles in _PASSAGES if size <= most)
        return (
            products + moved * passage
        ) * self.channels / self.lanes + lines * _LINE_CYCLES + _TILE_CYCLES, size

    def time(self, tiles: Sequence[int]) -> float:
        (cycles, size), count = self.cost(tiles), math.prod(tiles) * self.outer
        sharing = (
            threads.available() if threads.is_worth_sharing(int(cycles * count * _BYTES_PER_CYCLE)) else 1
        )
        excess = max(size / _MOST_SCRATCH, cycles / _MOST_TILE_CYCLES, 1)
        return cycles * ceil_div(count, sharing) * excess

    def tiles(self) -> list[int]:
        """Doubles them along the axis where that costs least, and keeps the best on the way."""
        limits = [dim.windows // unit for dim, unit in zip(self.problem.dims, self.units, strict=True)]
        tiles = [1, 1, 1]
        best = self.time(tiles), tiles
        while tiles != limits and (cost := self.cost(tiles))[0] > _SMALL_CYCLES:
            if cost[1] <= _PASSAGES[0][0] and math.prod(tiles) * self.outer >= 8 * threads.available():
                break
            ways = ([*tiles[:at], min(2 * tiles[at], limits[at]), *tiles[at + 1 :]] for at in range(3))
            found = min((self.time(way), way) for way in ways if way != tiles)
            best, tiles = min(best, found), found[1]
        return best[1]


def choose(problem: Problem) -> Tiling:
    tiler = _Tiler(problem)
    if any(dim.reach(dim.windows) > _MOST_GAPS * dim.kernel * dim.windows for dim in problem.dims):
        raise Unsuitable
    tiles = tiler.tiles()
    cycles, size = tiler.cost(tiles)
    if size > _MOST_SCRATCH:
        raise Unsuitable
    axes = list(zip(problem.dims, tiles, tiler.units, strict=True))
    least = [dim.windows if count == 1 else dim.windows // unit // count * unit for dim, count, unit in axes]
    most = [ceil_div(dim.windows // unit, count) * unit + dim.windows % unit for dim, count, unit in axes]
    work = int(cycles * math.prod(tiles) * tiler.outer * _BYTES_PER_CYCLE)
    return Tiling(tiles, tiler.units, least, most, tiler.pads_late(tiles), work)
