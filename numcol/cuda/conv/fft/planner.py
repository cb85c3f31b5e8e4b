"""Lays out the blocks of an FFT convolution in the workspace, and queues its `steps` and transforms.

A *unit* is a block of one image and group, with all its channels. *Chunks* of units bound the memory.
"""

import itertools
import math
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from numcol.core import dtypes
from numcol.core.axes import contiguous_strides
from numcol.core.indexmath import ceil_div
from numcol.core.tiles import Unsuitable
from numcol.cuda.conv.fft import steps
from numcol.cuda.conv.fft.steps import AT_ONCE, FIELDS, Extent, Source, Spacing
from numcol.cuda.runtime.launch import Bound, Launch, Limits, Runtime, Variant, check_short
from numcol.jit import scalars
from numcol.jit.scalars import Conversion
from numcol.jit.tables import divisor, flatten
from numcol.ops.algorithm import Array, LoopNest, address_count, address_words
from numcol.ops.conv import algorithm, costs, overlap_save
from numcol.ops.conv.plan import ConvPlan, View
from numcol.ops.program import (
    FIRST_OPERAND,
    IMAGE,
    PACKED,
    RESULT,
    WEIGHT,
    WORKSPACE,
    Addresses,
    Packing,
    Program,
    aligned,
)

_THREADS, _MOST_TURNS = 256, 8
_BLOCKS_EACH = 8  # of threads, that keep a multiprocessor busy
_CHUNK_BYTES = 64 << 20  # of the blocks, before their transform


def _sliced(
    slot: int, view: View, slices: Sequence[tuple[int, int]], conversion: Conversion | None = None
) -> Array:
    """With each spatial axis from a first index on, in steps."""
    axes = list(zip(slices, view.strides[3:], strict=True))
    strides = *view.strides[:3], *(step * stride for (_, step), stride in axes)
    start = sum(first * stride for (first, _), stride in axes)
    return Array(slot, view.shape, strides, view.dtype, start, conversion, view.scalar)


def _channels_last(array: Array, conversion: Conversion) -> Array:
    strides = *array.strides[:2], *array.strides[3:], array.strides[2]
    return array._replace(strides=strides, conversion=conversion)


def _reshaped(array: Array, *shape: Any) -> Array:
    lengths = list(flatten(shape))
    return array._replace(shape=lengths, strides=contiguous_strides(lengths, array.dtype.itemsize))


class _Memory:
    """Hands out contiguous arrays from the address in one slot."""

    def __init__(self, slot: int) -> None:
        self.slot, self.size = slot, 0

    def array(self, dtype: np.dtype, *shape: Any) -> Array:
        start, self.size = self.size, self.size + aligned(math.prod(flatten(shape)) * dtype.itemsize)
        return _reshaped(Array(self.slot, (), (), dtype, start), shape)

    def summaries(self, *shape: Any) -> Array:
        return self.array(dtypes.FLOAT64, *shape, FIELDS)


class _Planner:
    def __init__(self, plan: ConvPlan, limits: Limits, runtime: Runtime) -> None:
        self.plan, self.limits, self.runtime = plan, limits, runtime
        (self.dims,), self.blocks = plan.passes, costs.cheapest_blocks(plan, True)[1]
        self.dtype, self.threads = plan.product.accumulator, min(_THREADS, limits.threads)
        self.spectrum = overlap_save.spectrum_dtype(self.dtype)
        every = [block.length for block in self.blocks]
        self.lengths, self.points = tuple(n for n in every if n > 1), math.prod(every)
        self.bins = math.prod(overlap_save.spectrum_shape(self.lengths, self.dtype))
        self.places = [*map(divisor, contiguous_strides(every, 1))]
        self.units = plan.image.shape[0], tuple(block.count for block in self.blocks), plan.image.shape[1]
        self.count, (self.filters, self.channels) = math.prod(flatten(self.units)), plan.weight.shape[1:3]
        reaches = (block.count * block.step + block.length for block in self.blocks)
        check_short(*(2 * n for n in (*plan.image.shape[3:], *reaches, *flatten(self.dims))))
        of_image, of_weight = scalars.factor_conversions(plan.product)
        self.image = _sliced(IMAGE, plan.image, [(0, 1)] * len(self.dims), of_image)
        self.weight = _sliced(
            WEIGHT, plan.weight, [(d.first_tap, d.tap_stride) for d in self.dims], of_weight
        )

    def _parts(self, points: int, blocks: int) -> tuple[int, Extent]:
        """How the points of so many blocks are shared out. Few blocks get short parts, to fill the GPU."""
        turns = ceil_div(points, self.threads * AT_ONCE)
        each = min(max(blocks * turns // (_BLOCKS_EACH * self.limits.multiprocessors), 1), _MOST_TURNS)
        parts = ceil_div(turns, each)
        return parts, Extent(points, ceil_div(turns, parts))

    def _step(
        self, step: Callable[..., Any], shape: tuple[Any, ...], summaries: Array | None, *arguments: Any,
        rows: range | None = None, threads: int = 0,
    ) -> Bound:  # fmt: skip
        """It runs for every index of `shape`, or for those of some units alone."""
        nest, threads = LoopNest(step, shape, (summaries or 0, arguments)), threads or self.threads
        check_short(nest.size)
        each = nest.size // self.count
        first, count = (rows.start * each, len(rows) * each) if rows else (0, nest.size)
        (signature, words), at = nest.encoded(), address_count(len(self.plan.operands))
        variant = Variant(".conv.fft.summary_kernel", (signature, at, bool(summaries)), at + 2 + len(words))
        return self.runtime.bind(
            Launch(variant, count, threads, 8 * FIELDS * threads, [first, threads, words], 0, at)
        )

    def _fold(self, source: Array, rows: int, target: Array) -> Bound:
        """The summaries of `source` lie in so many rows, each of which becomes one."""
        count = math.prod(source.shape) // (rows * FIELDS)
        threads = self.threads if count > self.threads else min(self.limits.warp, self.threads)
        arrays = _reshaped(target, rows, FIELDS), _reshaped(source, rows, count, FIELDS)
        return self._step(steps.fold, (rows,), *arrays, count, threads=threads)

    def _transform(self, source: Array, target: Array, count: int, inverse: bool, memory: _Memory) -> Bound:
        """Its own workspace goes at the end of `memory`."""
        size, transform = self.runtime.transforms(self.lengths, count, self.dtype, inverse)
        slot, work = memory.slot, memory.array(np.dtype(np.uint8), size).start
        return lambda at, stream: transform(
            at[slot] + source.start, at[slot] + target.start, at[slot] + work, stream
        )

    def _in_turn(self, kernels: Sequence[Bound]) -> Callable[[Addresses, int], None]:
        operands = self.plan.operands

        def run(addresses: Addresses, stream: int) -> None:
            words = address_words(operands, addresses)
            for kernel in kernels:
                kernel(words, stream)

        return run

    def packing(self) -> tuple[Packing, Array, Array]:
        """With the weight's spectra and their summary. Having no workspace, it packs all else there too."""
        memory, (start, taps) = _Memory(PACKED), overlap_save.distinct_taps(self.plan)
        kernels, count = taps.shape[:3], math.prod(taps.shape[:3])
        (parts, extent), (bin_parts, bin_extent) = (self._parts(n, count) for n in (self.points, self.bins))
        summary, spectra = memory.summaries(), memory.array(self.spectrum, kernels, self.bins)
        blocks = memory.array(self.dtype, kernels, self.points)
        staged, scaled = memory.summaries(kernels, parts), memory.summaries(kernels, bin_parts)
        axes = tuple(
            Spacing(place, divisor(dim.dilation), dim.kernel, dim.kernel)
            for place, dim in zip(self.places, self.dims, strict=True)
        )
        staging = self.weight, blocks, (0,) * len(axes), axes, extent
        totals = memory.summaries(kernels)
        scaling = spectra, totals, np.float64(1 / self.points), bin_extent
        run = self._in_turn([
            self._step(steps.stage_weight, (kernels, parts), staged, *staging),
            self._fold(staged, count, totals),
            self._transform(blocks, spectra, count, False, memory),
            self._step(steps.scale_spectrum, (kernels, bin_parts), scaled, *scaling),
            self._fold(scaled, 1, summary),
        ])  # fmt: skip
        key = "fft", start, taps, axes, self.lengths, self.weight.conversion
        shared = spectra._replace(strides=(spectra.strides[0] * (kernels[0] > 1), *spectra.strides[1:]))
        return Packing(key, memory.size, run), shared, summary

    def _sources(self) -> tuple[tuple[int, ...], tuple[Source, ...]]:
        """Three points along a block's diagonal, and its axes."""
        axes = list(zip(self.places, self.dims, self.blocks, self.plan.image.shape[3:], strict=True))
        samples = (sum(b.length * fifth // 5 * place.value for place, _, b, _ in axes) for fifth in (1, 2, 3))
        return (*samples,), tuple(
            steps.source(place, block.step, dim, size, self.plan.border) for place, dim, block, size in axes
        )

    def _outputs(self) -> tuple[Array, tuple[Array, ...], tuple[Spacing, ...]]:
        stage, slices = self.plan.output_stage, [(dim.first_output, dim.output_stride) for dim in self.dims]
        result = _sliced(RESULT, self.plan.result, slices, Conversion(stage.result, stage.returned))
        operands = (
            _sliced(slot, view, slices) for slot, view in enumerate(self.plan.operands, FIRST_OPERAND)
        )
        axes = zip(self.places, self.dims, self.blocks, strict=True)
        return (
            result,
            (*operands,),
            tuple(Spacing(p, divisor(d.stride), b.windows, d.windows) for p, d, b in axes),
        )

    def _chunks(self, memory: _Memory, weights: Array) -> tuple[list[Bound], Array]:
        """With their summaries, for each unit those of its channels and then of its filters."""
        units, channels, filters, most = (
            self.units,
            self.channels,
            self.filters,
            max(self.channels, self.filters),
        )
        room = max(_CHUNK_BYTES // (most * self.points * self.dtype.itemsize), 1)
        size = ceil_div(self.count, ceil_div(self.count, room))
        (parts, extent), (bin_parts, bin_extent) = (
            self._parts(n, size * most) for n in (self.points, self.bins)
        )
        blocks, offsets = (
            memory.array(self.dtype, size, most, self.points),
            memory.array(self.dtype, size, channels),
        )
        spectra = memory.array(self.spectrum, size, channels, self.bins)
        products = spectra if most == 1 else memory.array(self.spectrum, size, filters, self.bins)
        staged = memory.summaries(units, channels + filters, parts)
        finished = staged._replace(start=staged.start + channels * staged.strides[-3])
        before = memory.size
        forward = self._transform(blocks, spectra, size * channels, False, memory)
        after, memory.size = memory.size, before  # the two share their workspace
        inverse = self._transform(products, blocks, size * filters, True, memory)
        memory.size = max(memory.size, after)
        stage, multiply = steps.image_stager(self.dtype), steps.multiplier(self.spectrum)
        finish, points = (
            steps.finisher(self.plan.output_stage),
            dtypes.real_part(self.dtype).type(self.points),
        )

        def chunk(rows: range) -> list[Bound]:
            def held(array: Array, *inner: int) -> Array:
                """Indexed by the units of the whole call."""
                shift = rows.start * math.prod(inner) * array.dtype.itemsize
                return _reshaped(array, units, inner)._replace(start=array.start - shift)

            taken, factors = held(offsets, channels), (held(spectra, channels, self.bins), weights)
            staging = self.image, held(blocks, channels, self.points), taken, *self._sources(), extent
            multiplying = *factors, held(products, filters, self.bins), taken, points, channels, bin_extent
            finishing = held(blocks, filters, self.points), *self._outputs(), extent
            return [
                self._step(stage, (*units, channels, parts), staged, *staging, rows=rows),
                forward,
                self._step(multiply, (*units, filters, bin_parts), None, *multiplying, rows=rows),
                inverse,
                self._step(finish, (*units, filters, parts), finished, *finishing, rows=rows),
            ]

        chunks = (chunk(range(at, min(at + size, self.count))) for at in range(0, self.count, size))
        return [*itertools.chain(*chunks)], staged

    def _checks(self, memory: _Memory, summaries: Array, weight: Array) -> list[Bound]:
        plan, wide = self.plan, np.promote_types(self.dtype, dtypes.FLOAT64)
        blocks, verdict = memory.summaries(self.count), memory.summaries()
        errors, precision = memory.array(dtypes.FLOAT64, self.count), overlap_save.precision(self.dtype)
        judging = blocks, weight, errors, self.count, np.float64(self.points), (*map(np.float64, precision),)
        conversions = scalars.factor_conversions(plan.product, [wide] * 2)
        taps = tuple(
            algorithm.Axis(size, *dim[:4], plan.border, plan.real_zeros)
            for size, dim in zip(plan.image.shape[3:], self.dims, strict=True)
        )
        factors = *map(_channels_last, (self.image, self.weight), conversions), taps, self.channels
        busy, counts = _BLOCKS_EACH * self.limits.multiprocessors, [*flatten(self.units)]
        parts = min(ceil_div(self.points, self.threads), ceil_div(busy, self.filters))
        lanes = min(ceil_div(busy, parts * self.filters), self.count)
        places = zip(contiguous_strides(counts, 1), counts, strict=True)
        digits = tuple(Spacing(divisor(place), divisor(1), count, count) for place, count in places)
        search = steps.Search(
            lanes, self.count, digits, (0,) * len(digits), self.points, parts * self.threads
        )
        tolerance = np.float64(overlap_save.tolerance(self.dtype))
        repairing = errors, verdict, tolerance, search, factors, *self._outputs()
        return [
            self._fold(summaries, self.count, blocks),
            self._step(steps.judge, (1,), _reshaped(verdict, 1, FIELDS), *judging),
            self._step(
                steps.repairer(plan.output_stage, wide), (lanes, self.filters, parts), None, *repairing
            ),
        ]

    def program(self) -> Program:
        memory, (packing, spectra, weight) = _Memory(WORKSPACE), self.packing()
        kernels, summaries = self._chunks(memory, spectra)
        run = self._in_turn(kernels + self._checks(memory, summaries, weight))
        return Program(run, memory.size, packing)


def conv(plan: ConvPlan, limits: Limits, runtime: Runtime) -> Program:
    axes = [*range(3, len(plan.image.shape))]
    for axis in [axis for axis in plan.image.inward if axis in axes]:  # as they lie in the image
        plan = plan.with_last_axis(axes.index(axis))
        axes.append(axes.pop(axes.index(axis)))
    if costs.fft_seconds(plan, is_gpu=True) == math.inf:
        raise Unsuitable
    return _Planner(plan, limits, runtime).program()
