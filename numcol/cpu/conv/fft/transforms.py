"""The arithmetic of overlap-save, on arrays of blocks. Large ones go in *slabs*, for threads to share."""

import functools
import math
from collections.abc import Callable, Sequence
from typing import Final

import numpy as np

from numcol.core import dtypes
from numcol.core.indexmath import ceil_div, round_up
from numcol.cpu.runtime.workers import Mapper
from numcol.ops.conv.costs import LINES

Slab = tuple[slice, ...]
_SLAB_POINTS = 1 << 16
_LEAST_RUN, _LARGEST_NUMBER = 32, 16  # the numbers of a slab along the innermost axis, and the bytes of one
_SAFE_TO_SQUARE = 1e-15, 1e15
# NumPy takes float32 through float64, at five times the cost, unless it has a factor to scale by.
_NORM: Final = "ortho"


@functools.lru_cache(maxsize=256)
def _slabs(
    shape: tuple[int, ...], strides: tuple[int, ...], whole: tuple[int, ...], points: int
) -> list[Slab]:
    count = math.prod(shape) // points
    others = [axis for axis in range(len(shape)) if axis not in whole]
    if count < 3 or not others:
        return [(slice(None),) * len(shape)]
    least = [_LEAST_RUN if abs(step) <= _LARGEST_NUMBER else LINES for step in strides]
    cuts = {axis: max(min(shape[axis] // least[axis], count), 1) for axis in others}
    axis = max(others, key=lambda axis: (cuts[axis], abs(strides[axis])))
    step = round_up(ceil_div(shape[axis], cuts[axis]), LINES)
    return [
        tuple(slice(at, at + step) if each == axis else slice(None) for each in range(len(shape)))
        for at in range(0, shape[axis], step)
    ]


def slabs(array: np.ndarray, *whole: int, points: int = 0) -> list[Slab]:
    """They cut an outer axis, other than those that must stay `whole`, whatever the number of threads."""
    return _slabs(array.shape, array.strides, whole, points or _SLAB_POINTS)


def _forward(source: np.ndarray, target: np.ndarray, axis: int) -> None:
    (np.fft.fft if source.dtype.kind == "c" else np.fft.rfft)(source, None, axis, _NORM, target)


def _inverse(source: np.ndarray, target: np.ndarray, axis: int) -> None:
    (np.fft.ifft if target.dtype.kind == "c" else np.fft.irfft)(
        source, target.shape[axis], axis, _NORM, target
    )


def _along(
    transform: Callable[..., None], source: np.ndarray, target: np.ndarray, axis: int, each: Mapper
) -> None:
    each(lambda at: transform(source[at], target[at], axis), slabs(source, axis))


def forward(blocks: np.ndarray, spectra: np.ndarray, axes: Sequence[int], each: Mapper) -> None:
    """`blocks` may be short along all of the axes but the last, if `spectra` holds zeros."""
    filled = [slice(length) if axis in axes[:-1] else slice(None) for axis, length in enumerate(blocks.shape)]
    for axis in reversed(axes):
        filled[axis] = slice(None)
        part = spectra[tuple(filled)]
        _along(_forward, blocks if axis == axes[-1] else part, part, axis, each)


def convolve(arrays: Sequence[np.ndarray], weights: np.ndarray, axes: Sequence[int], each: Mapper) -> float:
    """From blocks through spectra and products to sums, whose `peak` it returns.

    `weights` are (channels, filters, ...). The sums may lie where the blocks do, and for one channel and
    filter the products where the spectra do.
    """
    (blocks, spectra, products, sums), (first, *others) = arrays, axes
    if len(cuts := slabs(products, 0, first)) > 1:
        weights = np.broadcast_to(weights, (len(spectra), *products.shape))

    def there_and_back(at: Slab) -> None:
        """Along the first axis, while the slab is in the cache."""
        channels, total, term = spectra[at], products[at], None
        _forward(channels if others else blocks[at], channels, first)
        np.multiply(channels[0], weights[0][at], total)
        for channel in range(1, len(channels)):
            total += (term := np.multiply(channels[channel], weights[channel][at], term))
        if others:
            _inverse(total, total, first)

    def last_axis(at: Slab) -> float:
        _inverse(products[at], sums[at], axes[-1])
        return peak(sums[at])

    forward(blocks, spectra, others, each)
    each(there_and_back, cuts)
    for axis in others[:-1]:
        _along(_inverse, products, products, axis, each)
    return float(max(each(last_axis, slabs(sums, axes[-1]))))


def _parts(array: np.ndarray) -> tuple[np.ndarray, ...]:
    return (array.real, array.imag) if dtypes.is_complex(array.dtype) else (array,)


def peak(array: np.ndarray) -> float:
    """The largest magnitude of a real or an imaginary part; infinite if any is NaN."""
    ends = [abs(float(end)) for part in _parts(array) for end in (part.min(), part.max())]
    return math.inf if math.isnan(sum(ends)) else max(ends)


def norm(array: np.ndarray, largest: float) -> float:
    """The 2-norm, or an upper bound where squares would leave the dtype's range. `largest` is its `peak`."""
    if not _SAFE_TO_SQUARE[0] < largest < _SAFE_TO_SQUARE[1]:
        return largest * math.sqrt(array.size * len(_parts(array)))
    axes = [*range(array.ndim)]
    return math.sqrt(sum(float(np.einsum(part, axes, part, axes, [])) for part in _parts(array)))
