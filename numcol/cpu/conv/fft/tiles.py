"""A *tile* is as many neighbouring blocks as make NumPy's calls worth their start and still fit the cache.

The batch and the groups count as two more axes without taps. The channels, or the filters, come before all.
"""

import functools
import itertools
import math
from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple

import numpy as np

from numcol.core.indexmath import CONSTANT, ceil_div, reach, round_up
from numcol.cpu.conv.common import epilogue, schedule
from numcol.cpu.conv.common.host_arrays import array_at
from numcol.cpu.conv.common.schedule import Run, Strided
from numcol.cpu.conv.fft import staging, transforms
from numcol.cpu.runtime.workers import Mapper
from numcol.internals.numpy import address_of
from numcol.jit import host
from numcol.ops.conv import overlap_save
from numcol.ops.conv.overlap_save import BlockDim
from numcol.ops.conv.plan import ConvPlan, PassDim, View
from numcol.ops.program import FIRST_OPERAND, IMAGE, RESULT, WEIGHT, Addresses

Tile = tuple[range, ...]  # its windows along each axis
_LEAST_POINTS, _MOST_POINTS, _USUAL_TILES = 1 << 15, 1 << 17, 32
_LINES = 4  # NumPy transforms so many at once
_LONG_ROW = 16  # of an innermost axis without taps: such rows stay as they lie
_IMAGE_AXES = 2, 0, 1


class Spectra(NamedTuple):
    """Of the weight, with what `block_error` needs to know of it."""

    values: np.ndarray
    norm: float
    gain: float


class Outcome(NamedTuple):
    error: float  # at most
    largest: float  # of the tile's sums, at least


def _view_of(array: np.ndarray) -> View:
    steps = tuple(step * (size > 1) for step, size in zip(array.strides, array.shape, strict=True))
    return View(array.shape, steps, array.dtype, array.itemsize)


class Tiling:
    def __init__(self, plan: ConvPlan, blocks: Sequence[BlockDim]) -> None:
        self.plan, self.image = plan, plan.image.transposed(*_IMAGE_AXES)
        self.channels, self.filters = plan.weight.shape[2], plan.weight.shape[1]
        self.dims = *(PassDim(1, 1, 1, 0, size) for size in plan.image.shape[:2]), *plan.passes[0]
        self.blocks = *(BlockDim(1, 1, 1, size) for size in plan.image.shape[:2]), *blocks
        self.ends = self.channels, *(overlap_save.reach_of(dim) - dim.before for dim in self.dims)
        rank, strides = len(self.dims), self.image.strides[1:]
        inward = sorted(range(rank), key=lambda axis: -abs(strides[axis]) or -math.inf)
        taps = sorted(overlap_save.transformed(self.blocks), key=inward.index)
        self.counts = self._counts(inward, len(taps))
        rows = [a for a in inward[-1:] if a not in taps and self.counts[a] >= _LONG_ROW]
        outer = [axis for axis in inward if axis not in taps + rows]
        # An array of blocks is (channels, *blocks, *points). These orders of axes start with the outermost.
        self.axes = [1 + rank + axis for axis in taps]
        inner = [*(1 + a for a in taps), *self.axes, *(1 + a for a in rows)]
        self._block_order = [*(a for a in range(1 + 2 * rank) if a not in inner), *inner]
        self._staged_order = [0, *(1 + axis for axis in outer + taps + rows)]
        self.lengths = [block.length for block in self.blocks]
        self.points = math.prod(self.lengths) * math.prod(self.counts) * (self.channels + self.filters) // 2
        self._outputs = [view.transposed(*_IMAGE_AXES) for view in (plan.result, *plan.operands)]
        self._finisher = functools.cache(self._plan_finish)

    def _counts(self, inward: Sequence[int], transformed: int) -> list[int]:
        """A tile's blocks along each axis."""
        each = math.prod(max(b.length, b.step) for b in self.blocks) * (self.channels + self.filters) // 2
        total = each * math.prod(block.count for block in self.blocks)
        room = min(max(total // _USUAL_TILES, _LEAST_POINTS), _MOST_POINTS) // each
        room, counts = max(room, _LINES if transformed == 1 or self.channels > 1 else 1), [1] * len(inward)
        for axis in reversed(inward):
            count = self.blocks[axis].count
            counts[axis] = min(count, schedule.even_extent(count, room, _LINES if room >= _LINES else 1))
            room = max(room // counts[axis], 1)
        return counts

    @functools.cached_property
    def tiles(self) -> list[Tile]:
        steps = (count * block.windows for count, block in zip(self.counts, self.blocks, strict=True))
        axes = (
            [range(at, min(at + step, dim.windows)) for at in range(0, dim.windows, step)]
            for dim, step in zip(self.dims, steps, strict=True)
        )
        return [*itertools.product(*axes)]

    def spectrum_view(self, shape: Sequence[int], dtype: np.dtype) -> View:
        """That of an array of blocks of this shape and dtype."""
        shape, last, kind = [*shape], self.axes[-1], overlap_save.spectrum_dtype(dtype)
        (shape[last],) = overlap_save.spectrum_shape([shape[last]], dtype)
        return _laid_out(shape, self._block_order, kind)

    def weight_view(self, dtype: np.dtype) -> View:
        """Of its spectra, as (channels and filters, *blocks, *points)."""
        groups = overlap_save.distinct_taps(self.plan)[1].shape[0]
        blocks = [1, groups, *[1] * (len(self.dims) - 2)]
        return self.spectrum_view([self.channels * self.filters, *blocks, *self.lengths], dtype)

    def transform_weight(
        self, taps: np.ndarray, values: np.ndarray, dtype: np.dtype, each: Mapper
    ) -> Spectra:
        """Fills `values`, an array of the `weight_view`."""
        kernels = taps.transpose(2, 1, 0, *range(3, taps.ndim)).astype(dtype)
        kernels = kernels.reshape(*values.shape[: 3 + len(self.dims)], *taps.shape[3:])
        # A cross-correlation multiplies by the conjugate spectrum of the conjugate weight.
        kernels = kernels if self.plan.product.conjugated == "weight" else kernels.conj()
        shape = [*kernels.shape[: 1 + len(self.dims)], *map(overlap_save.span_of, self.dims)]
        shape[self.axes[-1]] = self.lengths[self.axes[-1] - 1 - len(self.dims)]
        spread = np.zeros(shape, dtype)
        places = (slice(0, overlap_save.span_of(dim), dim.dilation) for dim in self.dims)
        spread[(*[slice(None)] * (1 + len(self.dims)), *places)] = kernels * math.sqrt(
            math.prod(self.lengths)
        )
        each(lambda at: values[at].fill(0), transforms.slabs(values))
        transforms.forward(spread, values, self.axes, each)
        gains = each(lambda at: np.abs(np.conj(values[at], values[at])).max(), transforms.slabs(values))
        magnitudes, largest = np.abs(kernels, dtype=float), np.abs(kernels).max() or 1
        norm = largest * np.sqrt(np.square(magnitudes / largest).sum(tuple(self.axes)).max())
        return Spectra(values, float(norm), float(np.max(gains)))

    def _stage(self, staged: np.ndarray, tile: Tile, addresses: Addresses, each: Mapper) -> float:
        """Returns a bound on the root of any block's mean square, summed over the channels."""
        image = array_at(addresses[IMAGE], self.image)
        starts = 0, *(own.start * dim.stride - dim.before for own, dim in zip(tile, self.dims, strict=True))

        def copy(at: transforms.Slab) -> tuple[float, float]:
            part, corner = (
                staged[at],
                [start + (own.start or 0) for start, own in zip(starts, at, strict=True)],
            )
            staging.stage(part, image, corner, self.ends, self.plan.border)
            if self.plan.product.conjugated == "image":
                np.conj(part, part)
            return (largest := transforms.peak(part)), transforms.norm(part, largest)

        peaks, norms = zip(*each(copy, transforms.slabs(staged)), strict=True)
        most = max(peaks) * math.sqrt(self.channels * (1 + np.iscomplexobj(staged)))
        return min(most, math.hypot(*norms) / math.sqrt(math.prod(self.lengths)))

    def convolve(self, tile: Tile, addresses: Addresses, weight: Spectra, each: Mapper) -> Outcome:
        """In the precision of the weight's spectra. It writes nothing if a number is not finite."""
        is_real = self.plan.product.accumulator.kind == "f"
        dtype = weight.values.real.dtype if is_real else weight.values.dtype
        counts = [ceil_div(len(own), block.windows) for own, block in zip(tile, self.blocks, strict=True)]
        extents = [(n - 1) * block.step + block.length for n, block in zip(counts, self.blocks, strict=True)]
        shapes = [[first, *counts, *self.lengths] for first in (self.channels, self.filters)]
        pixels = _laid_out([self.channels, *extents], self._staged_order, dtype)
        frequencies = [[self.spectrum_view(shape, dtype)] for shape in shapes]
        (staged, sums), (spectra,), *others = _allocate(
            [pixels, _laid_out(shapes[1], self._block_order, dtype)],
            *frequencies[: 1 if self.channels == self.filters == 1 else 2],
        )
        if not math.isfinite(rms := self._stage(staged, tile, addresses, each)):
            return Outcome(math.inf, 0)
        jumps = (block.step * step for block, step in zip(self.blocks, staged.strides[1:], strict=True))
        steps = staged.strides[0], *jumps, *staged.strides[1:]
        transforms.forward(
            array_at(address_of(staged), View((*shapes[0],), steps, dtype)), spectra, self.axes, each
        )
        products, weights = others[0][0] if others else spectra, weight.values
        weights = weights[:, :, tile[1].start : tile[1].stop] if weights.shape[2] > 1 else weights
        transforms.multiply(spectra, weights.reshape(self.channels, -1, *weights.shape[1:]), products, each)
        transforms.inverse(products, sums, self.axes, each)
        peak = max(each(lambda at: transforms.peak(sums[at]), transforms.slabs(sums)))
        error = overlap_save.block_error(rms, peak, weight.norm, weight.gain, *overlap_save.precision(dtype))
        if not math.isfinite(error):
            return Outcome(math.inf, 0)
        largest = max(each(lambda piece: self._finish(addresses, *piece), [*self._kept(sums, tile)]))
        return Outcome(error, largest - error)

    def _kept(self, sums: np.ndarray, tile: Tile) -> Iterator[tuple[np.ndarray, list[int]]]:
        """Boxes of the sums that belong to the result, each with its first filter and windows there."""
        axes = []
        for own, block, dim in zip(tile, self.blocks, self.dims, strict=True):
            whole, rest = divmod(len(own), block.windows)
            axes.append(
                [
                    (slice(low, high), slice(0, n * dim.stride, dim.stride), own.start + low * block.windows)
                    for low, high, n in ((0, whole, block.windows), (whole, whole + 1, rest))
                    if high > low and n
                ]
            )
        for box in itertools.product(*axes):
            blocks, points, firsts = zip(*box, strict=True)
            kept = sums[(slice(None), *blocks, *points)]
            for at in transforms.slabs(kept):
                filter, *corner = (own.start or 0 for own in at)
                moves = zip(firsts, self.blocks, corner, corner[len(tile) :], strict=False)
                yield kept[at], [filter, *(first + b.windows * i + j for first, b, i, j in moves)]

    def _moved(self, addresses: Addresses, image: np.ndarray, corner: Sequence[int]) -> list[int]:
        """A call's addresses for another image, and for the outputs from `corner` on."""
        moved = [address_of(image), *addresses[IMAGE + 1 :]]
        for slot, view in zip([RESULT, *range(FIRST_OPERAND, len(moved))], self._outputs, strict=False):
            moved[slot] += corner[0] * view.strides[0]
            for at, dim, step in zip(corner[1:], self.dims, view.strides[1:], strict=True):
                moved[slot] += (dim.first_output + at * dim.output_stride) * step
        return moved

    def _finish(self, addresses: Addresses, sums: np.ndarray, corner: Sequence[int]) -> float:
        """Runs the epilogue, and returns the largest sum."""
        sums = sums.astype(self.plan.product.accumulator, copy=False)
        self._finisher(sums.shape, sums.strides)(self._moved(addresses, sums, corner), 0)
        return transforms.peak(sums)

    def _plan_finish(self, shape: tuple[int, ...], strides: tuple[int, ...]) -> Run:
        outputs = []
        for slot, view in zip(itertools.chain([RESULT], itertools.count(FIRST_OPERAND)), self._outputs):
            steps = [dim.output_stride * step for dim, step in zip(self.dims, view.strides[1:], strict=True)]
            jumps = (block.windows * step for block, step in zip(self.blocks, steps, strict=True))
            outputs.append(Strided(slot, 0, (view.strides[0], *jumps, *steps)))
        source = Strided(IMAGE, 0, strides)
        # Without work to share, it stays on the thread that calls it.
        return epilogue.of_sums(self.plan, shape, outputs, lambda _, box: source.within(box), source, terms=0)

    def convolve_directly(
        self, tile: Tile, addresses: Addresses, runner: Callable[[ConvPlan], Run], each: Mapper
    ) -> None:
        plan, dtype = self.plan, self.plan.product.accumulator
        extents = [reach(len(own), *dim[:3]) for own, dim in zip(tile, self.dims, strict=True)]
        ((staged,),) = _allocate([_laid_out([self.channels, *extents], self._staged_order, dtype)])
        self._stage(staged, tile, addresses, each)
        shape = len(tile[0]), len(tile[1]), self.filters, *map(len, tile[2:])
        steps = 1, 1, 1, *(dim.output_stride for dim in self.dims[2:])

        def part(view: View, shape: tuple[int, ...], steps: Sequence[int]) -> View:
            strides = (step * own * (n > 1) for step, own, n in zip(steps, view.strides, shape, strict=True))
            return view._replace(
                shape=shape, strides=(*strides,), alignment=math.gcd(view.alignment, *view.strides)
            )

        dims = tuple(
            dim._replace(before=0, windows=len(own), first_output=0, output_stride=1)
            for own, dim in zip(tile[2:], self.dims[2:], strict=True)
        )
        conjugated = plan.product.conjugated if plan.product.conjugated == "weight" else None
        alone = ConvPlan(
            _view_of(staged).transposed(1, 2, 0),
            part(plan.weight, (len(tile[1]), *plan.weight.shape[1:]), [1] * len(shape)),
            part(plan.result, shape, steps),
            tuple(part(view, shape, steps) for view in plan.operands),
            (dims,), CONSTANT, True, plan.product._replace(image=dtype, conjugated=conjugated), plan.output_stage,
        )  # fmt: skip
        moved = self._moved(addresses, staged, [0, *(own.start for own in tile)])
        moved[WEIGHT] += tile[1].start * plan.weight.strides[0]
        runner(alone)(moved, 0)


def _laid_out(shape: Sequence[int], order: Sequence[int], dtype: np.dtype) -> View:
    return View(tuple(shape), schedule.dense_steps(shape, order[::-1], dtype.itemsize)[0], dtype)


def _allocate(*groups: Sequence[View]) -> list[list[np.ndarray]]:
    """The arrays of a group share their memory. One allocation serves all: malloc keeps that mapped."""
    sizes = [round_up(max(map(schedule.bytes_in, views)), host.LINE) for views in groups]
    memory = np.empty(sum(sizes) + host.LINE, np.uint8)
    starts = itertools.accumulate(sizes, initial=-address_of(memory) % host.LINE)
    return [
        [np.ndarray(view.shape, view.dtype, memory, start, view.strides) for view in views]
        for views, start in zip(groups, starts, strict=False)
    ]
