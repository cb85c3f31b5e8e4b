"""Runs a weight of low rank as separable terms, where the image lets them keep the bound of `fastmath`."""

import functools
import math
from collections.abc import Callable

import numpy as np

from numcol.core import dtypes
from numcol.core.tiles import Unsuitable
from numcol.cpu.conv.common.geometry import windows_inside
from numcol.cpu.conv.common.host_arrays import array_at, standalone, taps_at
from numcol.cpu.conv.common.schedule import Run
from numcol.cpu.conv.fft import transforms
from numcol.cpu.conv.fft.slabs import Slabs
from numcol.internals.numpy import address_of
from numcol.ops.conv import overlap_save
from numcol.ops.conv.plan import ConvPlan, View
from numcol.ops.program import IMAGE, WEIGHT, Addresses, Program
from numcol.ops.separable import low_rank
from numcol.ops.separable.plan import SeparablePlan

_LEAST_SAMPLES, _MOST_SAMPLES, _SAMPLED_TAPS = 8, 128, 1 << 16
_SCAN = Slabs(1 << 20)


@functools.lru_cache(maxsize=16)
def _terms(
    data: bytes, shape: tuple[int, ...], given: np.dtype, most: int, dtype: np.dtype
) -> low_rank.Terms | None:
    return low_rank.split(np.frombuffer(data, given).reshape(shape), most, dtype)


def _sampler(plan: ConvPlan) -> Callable[[int], np.ndarray]:
    """From the image's address to the pixels of a few scattered windows that have no tap in the padding."""
    (dims,), (shape, strides, dtype, *_) = plan.passes, plan.image
    axes = list(zip(dims, shape[3:], strides[3:], strict=True))
    inside = [range(*windows_inside(dim, size - overlap_save.span_of(dim) + 1)) for dim, size, _ in axes]
    starts = zip(axes, inside, strict=True)
    first = sum((own.start * dim.stride - dim.before) * step for (dim, _, step), own in starts)
    counts, kernel = (*shape[:3], *map(len, inside)), tuple(dim.kernel for dim in dims)
    if not all(counts):
        return lambda address: np.empty((0, *kernel), dtype)
    steps = (*(dim.stride * step for dim, _, step in axes), *(dim.dilation * step for dim, _, step in axes))
    windows = View((*counts, *kernel), (*strides[:3], *steps), dtype)
    count = min(max(_SAMPLED_TAPS // math.prod(kernel), _LEAST_SAMPLES), _MOST_SAMPLES)
    chosen = tuple(np.random.default_rng(0).integers(counts, size=(count, len(counts))).T)
    return lambda address: array_at(address + first, windows)[chosen]


def _largest_pixel(image: np.ndarray) -> float:
    if image.dtype.itemsize == 1 and image.dtype.kind in "iu":
        return dtypes.integer_range(image.dtype)[1] + 1
    return max(_SCAN.map(lambda at: transforms.peak(image[at]), image))


def conv(plan: ConvPlan, otherwise: Program, separable: Callable[[SeparablePlan], Program]) -> Program:
    """It looks at the weight in every call. `otherwise` runs those that do not split."""
    if not (most := low_rank.most_terms(plan, is_gpu=False)):
        return otherwise
    dtype, sampler = plan.product.accumulator, functools.cache(lambda: _sampler(plan))
    most_checked = low_rank.most_terms(plan, is_gpu=False, checked=True)

    @functools.cache
    def summed(count: int) -> Run | None:
        try:
            return standalone(low_rank.program(plan, count, separable))
        except Unsuitable:
            return None

    @np.errstate(all="ignore")
    def serve(terms: low_rank.Terms, taps: np.ndarray, address: int) -> bool:
        """Terms may cancel, or miss a weight's tails. The largest sum is at least that of the samples."""
        if terms.is_safe or len(terms.taps) > most_checked:
            return terms.is_safe
        products = sampler()(address) * taps[0, 0].astype(float)
        largest = np.abs(products.sum(tuple(range(1, products.ndim)))).max(initial=0)
        allowed = overlap_save.tolerance(dtype) * largest
        return bool(terms.error * _largest_pixel(array_at(address, plan.image)) < allowed < np.inf)

    def or_else(other: Run) -> Run:
        def run(addresses: Addresses, stream: int) -> None:
            taps = taps_at(plan, addresses)
            terms = _terms(taps.tobytes(), taps.shape, taps.dtype, most, dtype)
            if terms and serve(terms, taps, addresses[IMAGE]) and (own := summed(len(terms.taps))):
                return own([addresses[IMAGE], address_of(terms.taps), *addresses[WEIGHT + 1 :]], stream)
            return other(addresses, stream)

        return run

    # A function does not pack a weight that splits.
    unpacked = otherwise.unpacked or (otherwise.packing and standalone(otherwise))
    return otherwise._replace(run=or_else(otherwise.run), unpacked=or_else(unpacked) if unpacked else None)
