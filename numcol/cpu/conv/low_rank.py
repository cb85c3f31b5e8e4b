"""Runs a weight of low rank as separable terms, where the image lets them keep the bound of `fastmath`."""

import functools
from collections.abc import Callable

import numpy as np

from numcol.core import dtypes
from numcol.core.tiles import Unsuitable
from numcol.cpu.conv.common.geometry import windows_inside
from numcol.cpu.conv.common.host_arrays import array_at, standalone, taps_at
from numcol.cpu.conv.common.schedule import Run
from numcol.cpu.conv.fft import transforms
from numcol.cpu.runtime.workers import in_parallel
from numcol.internals.numpy import address_of
from numcol.ops.conv import overlap_save
from numcol.ops.conv.plan import ConvPlan
from numcol.ops.program import IMAGE, WEIGHT, Addresses, Program
from numcol.ops.separable import low_rank
from numcol.ops.separable.plan import SeparablePlan

_SAMPLES = 32
_SCAN_POINTS = 1 << 19  # for a thread to look through


@functools.lru_cache(maxsize=16)
def _terms(
    data: bytes, shape: tuple[int, ...], given: np.dtype, most: int, dtype: np.dtype
) -> low_rank.Terms | None:
    return low_rank.split(np.frombuffer(data, given).reshape(shape), most, dtype)


def _samples(plan: ConvPlan) -> list[tuple[int | slice, ...]]:
    """The pixels of a few scattered windows that have no tap in the padding."""
    rng, axes = np.random.default_rng(0), []
    for dim, size in zip(plan.passes[0], plan.image.shape[3:], strict=True):
        span = overlap_save.span_of(dim)
        low, high = windows_inside(dim, size - span + 1)
        starts = rng.integers(low, high, _SAMPLES) * dim.stride - dim.before if high > low else ()
        axes.append([slice(start, start + span, dim.dilation) for start in starts])
    plain = rng.integers(plan.image.shape[:3], size=(_SAMPLES, 3)).tolist()
    return [(*first, *others) for first, *others in zip(plain, *axes, strict=False)]


def _largest_pixel(image: np.ndarray) -> float:
    if image.dtype.itemsize == 1 and image.dtype.kind in "iu":
        return dtypes.integer_range(image.dtype)[1] + 1
    return max(
        in_parallel(lambda at: transforms.peak(image[at]), transforms.slabs(image, points=_SCAN_POINTS))
    )


def conv(plan: ConvPlan, otherwise: Program, separable: Callable[[SeparablePlan], Program]) -> Program:
    """It looks at the weight in every call. `otherwise` runs those that do not split."""
    if not (most := low_rank.most_terms(plan, is_gpu=False)):
        return otherwise
    dtype, samples = plan.product.accumulator, functools.cache(lambda: _samples(plan))

    @functools.cache
    def summed(count: int) -> Run | None:
        try:
            return standalone(low_rank.program(plan, count, separable))
        except Unsuitable:
            return None

    @np.errstate(all="ignore")
    def keeps_bound(error: float, taps: np.ndarray, addresses: Addresses) -> bool:
        """Terms may cancel, or miss a weight's tails. The largest sum is at least that of the samples."""
        image, weight = array_at(addresses[IMAGE], plan.image), taps[0, 0, 0].astype(float)
        largest = np.abs([(image[window] * weight).sum() for window in samples()]).max(initial=0)
        return bool(error * _largest_pixel(image) < overlap_save.tolerance(dtype) * largest < np.inf)

    def or_else(other: Run) -> Run:
        def run(addresses: Addresses, stream: int) -> None:
            taps = taps_at(plan, addresses)
            terms = _terms(taps.tobytes(), taps.shape, taps.dtype, most, dtype)
            if (
                terms
                and (terms.is_safe or keeps_bound(terms.error, taps, addresses))
                and (own := summed(len(terms.taps)))
            ):
                return own([addresses[IMAGE], address_of(terms.taps), *addresses[WEIGHT + 1 :]], stream)
            return other(addresses, stream)

        return run

    # A function does not pack a weight that splits.
    unpacked = otherwise.unpacked or (otherwise.packing and standalone(otherwise))
    return otherwise._replace(run=or_else(otherwise.run), unpacked=or_else(unpacked) if unpacked else None)
