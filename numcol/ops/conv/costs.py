"""The cost model by which `fastmath` chooses an algorithm, and the lengths of an FFT's blocks.

Costs are rough seconds on one core, or on a large GPU, and serve only to be compared. They depend on the
machine but not on the threads that a call gets, since the algorithms round differently.
"""

import functools
import math
from collections.abc import Callable, Sequence
from typing import NamedTuple

import numba
import numpy as np

from numcol.core import dtypes
from numcol.core.indexmath import ceil_div, round_up
from numcol.jit import host
from numcol.ops.conv import overlap_save
from numcol.ops.conv.overlap_save import BlockDim, block_dim
from numcol.ops.conv.plan import ConvPlan, PassDim


class _Machine(NamedTuple):
    """Seconds for float32, unless the name says otherwise."""

    product: float  # in a direct filter
    matrix_product: float  # in a direct convolution of many channels
    tap: float  # at least, where one thread sums all of a window
    copy: float  # of a number, through memory
    split_start: float  # to look at a weight in each call
    fft_start: float  # for each call
    fft_copy: float  # of a point, into a block or out of it
    fft_crossing: float  # more for that, where the image's rows cross the blocks
    fft_axis: float  # of a point, along one axis that fits the fastest memory
    fft_product: float  # of a point, with one channel of one filter
    quick_length: int  # the longest such axis
    steepness: float  # of the slowdown beyond it
    odd_charge: float  # for a length that is not a power of two
    cached_points: int  # larger blocks come from slower memory
    most_axes: int


CORES = numba.config.NUMBA_DEFAULT_NUM_THREADS  # the machine's, whatever the number of threads in use
_LANES = host.VECTOR_BYTES // 4
# The CPU's FFT is driven from Python, so it gains less from many cores than a direct kernel does.
_GIL_CHARGE = min(max(math.sqrt(CORES / 4), 1), 2)
_CPU = _Machine(
    product=0.2e-9 / _LANES, matrix_product=0.17e-9 / _LANES, tap=0, copy=0.45e-9, split_start=5e-5,
    fft_start=2e-4, fft_copy=1.2e-9, fft_crossing=1e-9, fft_axis=1.8e-9, fft_product=0.6e-9,
    quick_length=256, steepness=1, odd_charge=1.04, cached_points=1 << 17, most_axes=6,
)  # fmt: skip
_GPU = _Machine(
    product=4e-14, matrix_product=2e-14, tap=6e-9, copy=2.5e-12, split_start=0,
    fft_start=9e-5, fft_copy=4e-12, fft_crossing=1.2e-11, fft_axis=3.5e-12, fft_product=2e-12,
    quick_length=8192, steepness=4, odd_charge=1.4, cached_points=1 << 18, most_axes=3,
)  # fmt: skip
_ODD_FACTORS = 1, 3, 5, 9, 15  # of the lengths that both libraries are quick at
_LEAST_LENGTH = 16
_BLOCK_START = 256  # points: a block takes as long as so many more
LINES = 4  # NumPy transforms so many at once, in the time of one
SUMMED_ROWS = 6  # of spectra, whose sums fill the CPU's registers
_SUMMED_PRODUCTS = 2.5  # of a direct filter, for a point and a tap of a summed axis
_MOST_SUMMED_TAPS = 160  # the rows of more no longer stay in the cache
_CLEAR_GAIN = 0.8  # of separable terms, whose costs are the roughest
_MANY_FILTERS = 16  # that fill a matrix product's tiles
_FEW_WINDOWS = 256  # as in a weight gradient, whose long sums the threads share
_FEW_CHANNELS = 4  # that come last, and hardly slow a copy
_TENSOR_CORE_GAIN = 6  # on 16-bit floats
_SMALL_BYTES, _MOST_GROWTH = 128 << 20, 4  # blocks and spectra may take this, or so many times the arrays
_USUAL_BLOCK = 2.25  # kernels along each axis: so much is allowed in any case
_MOST_POINTS = 1 << 29  # in a block, with all its channels: the GPU counts them in 32 bits


def _machine(is_gpu: bool) -> _Machine:
    return _GPU if is_gpu else _CPU


def _width(dtype: np.dtype) -> float:
    return dtype.itemsize / dtypes.FLOAT32.itemsize


def direct_seconds(plan: ConvPlan, is_gpu: bool) -> float:
    machine, dtype, (_, filters, channels, *_) = _machine(is_gpu), plan.product.accumulator, plan.weight.shape
    terms = channels * sum(math.prod(dim.kernel * dim.windows for dim in dims) for dims in plan.passes)
    each = machine.product
    if filters >= _MANY_FILTERS:
        halves = is_gpu and plan.image.dtype.itemsize == plan.weight.dtype.itemsize == 2
        each = machine.matrix_product / (_TENSOR_CORE_GAIN if halves else 1)
    products = math.prod(plan.result.shape[:3]) * terms * (1 + dtypes.is_complex(dtype))
    is_split = filters >= _MANY_FILTERS or math.prod(plan.result.shape[3:]) < _FEW_WINDOWS
    latency = 0 if is_split else math.prod(plan.weight.shape[3:]) * machine.tap
    return max(_width(dtype) * (products * each + plan.result.size * machine.copy), latency)


def separable_seconds(outputs: int, kernel: Sequence[int], dtype: np.dtype, is_gpu: bool) -> float:
    """Of one separable filter with so many taps along each axis, and sums of `dtype`."""
    machine = _machine(is_gpu)
    return _width(dtype) * outputs * (sum(kernel) * machine.product + machine.copy)


def _lengths(dim: PassDim, whole: int) -> list[int]:
    """Those worth trying for a block, rising to one that holds the whole axis."""
    if dim.kernel == 1:
        return [1]
    least = overlap_save.span_of(dim)
    every = sorted(odd << shift for odd in _ODD_FACTORS for shift in range(1, whole.bit_length() + 1))
    return [n for n in every if max(least, _LEAST_LENGTH) <= n < whole] + [n for n in every if n >= whole][:5]


def _summed(dim: PassDim) -> list[BlockDim]:
    """The blocks worth trying for an axis that is not transformed. They cut it evenly."""
    counts = dict.fromkeys(
        ceil_div(dim.windows, SUMMED_ROWS * n) for n in (1, 2, 4, 8, 12, 16, 24, 32, 48, 64)
    )
    return [
        BlockDim(each + overlap_save.span_of(dim) - 1, each, each, ceil_div(dim.windows, each), True)
        for each in (round_up(ceil_div(dim.windows, count), SUMMED_ROWS) for count in counts)
    ]


class _FftCosts:
    def __init__(self, plan: ConvPlan, is_gpu: bool) -> None:
        self.machine, self.is_gpu, self.width = _machine(is_gpu), is_gpu, _width(plan.product.accumulator)
        self.images, self.kernels = math.prod(plan.image.shape[:2]), overlap_save.kernel_count(plan)
        (self.filters, self.channels), (self.dims,) = plan.weight.shape[1:3], plan.passes
        inner, kernel = plan.image.inward[-1], (1, 1, 1, *(dim.kernel for dim in plan.passes[0]))
        crosses = kernel[inner] == 1 and plan.image.shape[inner] > _FEW_CHANNELS
        self.copy = self.machine.fft_copy + crosses * self.machine.fft_crossing
        given = plan.image.size + plan.weight.size + plan.result.size
        arrays = self.kernels + 2 * (self.channels + self.filters)  # of a block's size, at one time
        taps = math.prod(_USUAL_BLOCK * dim.kernel for dim in plan.passes[0] if dim.kernel > 1)
        small = _SMALL_BYTES / plan.product.accumulator.itemsize
        self.most_points = max(max(small, _MOST_GROWTH * given) / arrays, taps)

    def _axis(self, length: int) -> float:
        machine = self.machine
        slowdown = max(1, math.log(length, machine.quick_length)) ** machine.steepness
        return machine.fft_axis * slowdown * (machine.odd_charge if length & (length - 1) else 1)

    def seconds(self, blocks: Sequence[BlockDim]) -> float:
        machine, ends = self.machine, self.channels + self.filters
        lengths = [block.length for block in blocks if block.length > 1 and not block.is_summed]
        points = math.prod(block.length for block in blocks)
        count = self.images * math.prod(block.count for block in blocks)
        if points > self.most_points or (self.is_gpu and points * ends > _MOST_POINTS):
            return math.inf
        lines = LINES if points in lengths and not self.is_gpu else 1
        transforms: float = round_up(count, lines) * ends + round_up(self.kernels, lines)
        product = self.channels * self.filters * machine.fft_product
        for block, dim in zip(blocks, self.dims, strict=True):
            if block.is_summed:  # only its windows are summed, and transformed back
                share = block.windows / block.length
                transforms = count * (1 + share) + 1 - share
                product = share * dim.kernel * _SUMMED_PRODUCTS * machine.product
        each = transforms * (self.copy + sum(map(self._axis, lengths))) + count * product
        each *= 1 + max(0, math.log2(lines * points * ends / 2 / machine.cached_points)) / 10
        staged = count * self.channels * math.prod(max(block.length, block.step) for block in blocks)
        moving = staged * machine.copy / 4  # a long stride makes this more than the blocks' points
        return machine.fft_start + self.width * ((points + _BLOCK_START) * each + moving)


def _cheapest(
    choices: Sequence[list[BlockDim]], seconds: Callable[[list[BlockDim]], float]
) -> list[BlockDim]:
    """One axis is improved at a time. From the shortest blocks, the first axis would take all the room."""
    usual = [next((b for b in each if 2 * b.step >= b.length), each[-1]) for each in choices]
    single = [next(block for block in each if block.count == 1 or block is each[-1]) for each in choices]
    best = min(usual, single, [each[0] for each in choices], key=seconds)
    for axis in [*reversed(range(len(choices)))] * min(len(choices), 2):
        best = min(([*best[:axis], block, *best[axis + 1 :]] for block in choices[axis]), key=seconds)
    return best


@functools.lru_cache(maxsize=64)
def cheapest_blocks(plan: ConvPlan, is_gpu: bool) -> tuple[float, tuple[BlockDim, ...]]:
    """The seconds of overlap-save, and its blocks. They are infinite where it does not apply."""
    dims, exact = plan.passes[0], dtypes.is_integer(plan.product.accumulator) or plan.product.rounding
    axes = sum(dim.kernel > 1 for dim in dims)
    if exact or len(plan.passes) > 1 or not plan.image.size or not 0 < axes <= _machine(is_gpu).most_axes:
        return math.inf, ()
    if not all(dim.kernel for dim in dims):
        return math.inf, ()
    seconds = _FftCosts(plan, is_gpu).seconds
    choices = []
    for dim, size in zip(dims, plan.image.shape[3:], strict=True):
        whole = overlap_save.whole_length(dim, size, plan.border)
        choices.append([block_dim(dim, length, whole) for length in _lengths(dim, whole)])
    best = _cheapest(choices, seconds)
    outer = next(axis - 3 for axis in plan.image.inward if axis >= 3 and dims[axis - 3].kernel > 1)
    is_short = dims[outer].kernel <= _MOST_SUMMED_TAPS
    if not is_gpu and axes > 1 and is_short and overlap_save.kernel_count(plan) == dims[outer].stride == 1:
        choices[outer] = _summed(dims[outer])
        best = min(best, _cheapest(choices, seconds), key=seconds)
    return seconds(best) * (1 if is_gpu else _GIL_CHARGE), tuple(best)


def fft_seconds(plan: ConvPlan, is_gpu: bool) -> float:
    return cheapest_blocks(plan, is_gpu)[0]


def prefers_fft(plan: ConvPlan, is_gpu: bool) -> bool:
    """Most small windows are ruled out without a search for blocks."""
    machine, direct = _machine(is_gpu), direct_seconds(plan, is_gpu)
    each = 2 * machine.fft_axis + plan.weight.shape[2] * machine.fft_product
    return machine.fft_start + plan.result.size * each < direct and fft_seconds(plan, is_gpu) < direct


def affordable_terms(plan: ConvPlan, is_gpu: bool, checked: bool) -> int:
    """How many separable terms clearly beat the other algorithms. The image is `checked` first, or not."""
    machine, dtype = _machine(is_gpu), plan.product.accumulator
    rival = (fft_seconds if prefers_fft(plan, is_gpu) else direct_seconds)(plan, is_gpu)
    dims, copy = [dim for dim in plan.passes[0] if dim.kernel > 1], _width(dtype) * machine.copy
    strided = math.prod(min(dim.stride, dim.kernel) for dim in dims[1:])  # the first pass makes more sums
    each = separable_seconds(plan.result.size * strided, [dim.kernel for dim in dims], dtype, is_gpu)
    start = machine.split_start + checked * (machine.fft_start + plan.image.size * copy)
    between = 2 * plan.result.size * copy  # two terms, for the partial sums
    return max(int((_CLEAR_GAIN * rival - start + between) / (each + between)), 0)
