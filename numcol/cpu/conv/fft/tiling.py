"""A *tile* is as many neighbouring blocks as make NumPy's calls worth their start and still fit the cache.

The batch and the groups count as two more axes without taps. The channels, or the filters, come before all.
So an array of blocks has the axes (channels, *blocks, *points).
"""

import functools
import itertools
import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from numcol.core.indexmath import ceil_div, round_up
from numcol.core.tiles import shrink
from numcol.cpu.conv.common import epilogue, schedule
from numcol.cpu.conv.common.schedule import Run, Strided
from numcol.cpu.conv.fft.slabs import Slab, Slabs
from numcol.jit import host
from numcol.ops.conv import overlap_save
from numcol.ops.conv.costs import CORES, LINES
from numcol.ops.conv.overlap_save import BlockDim
from numcol.ops.conv.plan import ConvPlan, PassDim, View, bytes_in
from numcol.ops.program import FIRST_OPERAND, IMAGE, RESULT

Tile = tuple[range, ...]  # its windows along each axis
# Of a tile, and of a slab. With many cores, tiles queue for the GIL, which costs more than missing the cache.
_LEAST_POINTS, _MOST_POINTS, _USUAL_TILES = (1 << 17, 1 << 20, 8) if CORES >= 8 else (1 << 16, 1 << 18, 20)
_SAMPLES = 256  # NumPy keeps the GIL over so few
_LONG_ROW = 16  # of an innermost axis without taps: such rows stay as they lie
_CHANNELS_FIRST = 2, 0, 1


class Piece(NamedTuple):
    """A box of a tile's sums that belongs to the result."""

    blocks: Slab
    slab: Slab  # of those
    sample: Slab  # a few of its sums, which mostly show that the tile is accurate
    corner: list[int]  # its first filter and windows, within the tile
    finish: Run  # the epilogue, which takes the sums for its image


class Form(NamedTuple):
    """The memory of the tiles of one size."""

    size: int
    arrays: list[tuple[View, int]]  # with their offsets: pixels, their blocks, spectra, products and sums
    pieces: list[Piece]


def _laid_out(shape: Sequence[int], order: Sequence[int], dtype: np.dtype) -> View:
    """`order` starts with the outermost axis."""
    return View(tuple(shape), schedule.dense_steps(shape, order[::-1], dtype.itemsize)[0], dtype)


def _sample(shape: Sequence[int]) -> Slab:
    counts = shrink(shape, lambda counts: math.prod(counts) <= _SAMPLES, max)
    return tuple(slice(None, None, ceil_div(size, count)) for size, count in zip(shape, counts, strict=True))


class Tiling:
    def __init__(self, plan: ConvPlan, blocks: Sequence[BlockDim]) -> None:
        self.plan, self.image = plan, plan.image.transposed(*_CHANNELS_FIRST)
        self.filters, self.channels = plan.weight.shape[1:3]
        self.dims = *(PassDim(1, 1, 1, 0, size) for size in plan.image.shape[:2]), *plan.passes[0]
        self.blocks = *(BlockDim(1, 1, 1, size) for size in plan.image.shape[:2]), *blocks
        self.lengths = [block.length for block in self.blocks]
        self.ends = self.channels, *(overlap_save.reach_of(dim) - dim.before for dim in self.dims)

        rank, inward = len(self.dims), [axis - 1 for axis in self.image.inward if axis]
        taps = [axis for axis in inward if self.lengths[axis] > 1]
        each = math.prod(max(b.length, b.step) for b in self.blocks) * (self.channels + self.filters) // 2
        self.total = each * math.prod(block.count for block in self.blocks)  # of points
        self.slabs = Slabs(min(max(self.total // _USUAL_TILES, _LEAST_POINTS), _MOST_POINTS))
        least = LINES if len(taps) == 1 or self.channels > 1 else 1
        counts = self._counts(inward, max(self.slabs.points // each, least))
        self.points = math.prod(self.lengths) * math.prod(counts) * (self.channels + self.filters) // 2
        self.tiles = self._tiles(counts)

        is_summed, within = self.blocks[taps[0]].is_summed, [1 + rank + axis for axis in taps]
        self.summed = (within[0], self.dims[taps[0]]) if is_summed else None
        self.axes = within[is_summed:]  # that are transformed
        self.transform_points = math.prod(self.lengths[axis] for axis in taps[is_summed:])
        rows = [a for a in inward[-1:] if a not in taps and counts[a] >= _LONG_ROW and not is_summed]
        inner = [*(1 + axis for axis in taps), *within, *(1 + axis for axis in rows)]
        self._block_order = [*(axis for axis in range(1 + 2 * rank) if axis not in inner), *inner]
        self._pixel_order = [0, *(1 + axis for axis in sorted(inward, key=(taps + rows).__contains__))]

        slots = RESULT, *range(FIRST_OPERAND, FIRST_OPERAND + len(plan.operands))
        self.outputs = [*map(self._output, slots, (plan.result, *plan.operands))]
        self.form, self._finisher = functools.cache(self._form), functools.cache(self._finish)

    def _counts(self, inward: Sequence[int], room: int) -> list[int]:
        """A tile's blocks along each axis, of about so many in all."""
        counts = [1] * len(inward)
        for axis in reversed(inward):
            count = self.blocks[axis].count
            counts[axis] = min(count, schedule.even_extent(count, room, LINES if room >= LINES else 1))
            room = max(room // counts[axis], 1)
        return counts

    def _tiles(self, counts: Sequence[int]) -> list[Tile]:
        steps = (count * block.windows for count, block in zip(counts, self.blocks, strict=True))
        axes = (
            [range(dim.windows)[at : at + step] for at in range(0, dim.windows, step)]
            for dim, step in zip(self.dims, steps, strict=True)
        )
        return [*itertools.product(*axes)]

    def _output(self, slot: int, view: View) -> Strided:
        """The result or an operand, as (filters, *windows)."""
        first, *strides = view.transposed(*_CHANNELS_FIRST).strides
        axes = list(zip(self.dims, strides, strict=True))
        start = sum(dim.first_output * step for dim, step in axes)
        return Strided(slot, start, (first, *(dim.output_stride * step for dim, step in axes)))

    def pixels(self, extents: Sequence[int], dtype: np.dtype) -> View:
        return _laid_out([self.channels, *extents], self._pixel_order, dtype)

    def _blocks(self, first: int, counts: Sequence[int], dtype: np.dtype) -> View:
        return _laid_out([first, *counts, *self.lengths], self._block_order, dtype)

    def _spectra(self, shape: list[int], dtype: np.dtype) -> View:
        last = self.axes[-1]
        (shape[last],) = overlap_save.spectrum_shape([shape[last]], dtype)
        return _laid_out(shape, self._block_order, overlap_save.spectrum_dtype(dtype))

    def weight_spectra(self, dtype: np.dtype) -> View:
        """Its first axis counts the channels and the filters."""
        groups = overlap_save.distinct_taps(self.plan)[1].shape[0]
        shape = [self.channels * self.filters, 1, groups, *[1] * (len(self.dims) - 2), *self.lengths]
        if self.summed:
            shape[self.summed[0]] = overlap_save.span_of(self.summed[1])
        return self._spectra(shape, dtype)

    def _form(self, windows: tuple[int, ...], dtype: np.dtype) -> Form:
        """The sums take the place of the pixels, and one filter's products that of one channel's spectra."""
        counts = [ceil_div(count, block.windows) for count, block in zip(windows, self.blocks, strict=True)]
        extents = [(n - 1) * block.step + block.length for n, block in zip(counts, self.blocks, strict=True)]
        pixels, sums = self.pixels(extents, dtype), self._blocks(self.filters, counts, dtype)
        first, *steps = pixels.strides
        jumps = (block.step * step for block, step in zip(self.blocks, steps, strict=True))
        blocks = View((self.channels, *counts, *self.lengths), (first, *jumps, *steps), dtype)
        spectra, products = (
            self._spectra([n, *counts, *self.lengths], dtype) for n in (self.channels, self.filters)
        )
        second = round_up(max(map(bytes_in, (pixels, sums))), host.LINE)
        third = second + round_up(bytes_in(spectra), host.LINE) * (self.channels * self.filters > 1)
        arrays = [(pixels, 0), (blocks, 0), (spectra, second), (products, third), (sums, 0)]
        pieces = self._pieces(windows, self._blocks(self.filters, counts, self.plan.product.accumulator))
        return Form(third + bytes_in(products), arrays, pieces)

    def _pieces(self, windows: Sequence[int], sums: View) -> list[Piece]:
        """Each axis has whole blocks, and perhaps a part of one."""
        axes, pieces = [], []
        for count, block, dim in zip(windows, self.blocks, self.dims, strict=True):
            whole, rest = divmod(count, block.windows)
            parts = (slice(0, whole), block.windows * bool(whole)), (slice(whole, whole + 1), rest)
            axes.append([(blocks, slice(0, n * dim.stride, dim.stride)) for blocks, n in parts if n])
        # It is only sliced, for its shapes and strides.
        outline = np.lib.stride_tricks.as_strided(np.empty(1, sums.dtype), sums.shape, sums.strides)
        for box in itertools.product(*axes):
            blocks, points = zip(*box, strict=True)
            kept = outline[at := (slice(None), *blocks, *points)]
            for slab in self.slabs.of(kept):
                filter, *starts = (own.start or 0 for own in slab)
                moves = zip(blocks, self.blocks, starts, starts[len(windows) :], strict=False)
                corner = [filter, *((own.start + i) * block.windows + j for own, block, i, j in moves)]
                shape, strides = kept[slab].shape, kept[slab].strides
                pieces.append(Piece(at, slab, _sample(shape), corner, self._finisher(shape, strides)))
        return pieces

    def _finish(self, shape: tuple[int, ...], strides: tuple[int, ...]) -> Run:
        outputs, sums = [], Strided(IMAGE, 0, strides)
        for slot, _, (first, *steps) in self.outputs:
            jumps = (block.windows * step for block, step in zip(self.blocks, steps, strict=True))
            outputs.append(Strided(slot, 0, (first, *jumps, *steps)))
        # Without work to share, it stays on the thread that calls it.
        return epilogue.of_sums(self.plan, shape, outputs, lambda _, box: sums.within(box), sums, terms=0)
