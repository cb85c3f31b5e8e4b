"""The arithmetic of overlap-save, on arrays of blocks. Large ones go in *slabs*, for threads to share."""

import functools
import math
from collections.abc import Callable, Sequence

import numpy as np

from numcol.core import dtypes
from numcol.core.indexmath import ceil_div, round_up
from numcol.cpu.runtime.workers import Mapper
from numcol.ops.conv.costs import LINES

Slab = tuple[slice, ...]
_SLAB_POINTS = 1 << 16
_SAFE_TO_SQUARE = 1e-15, 1e15
# NumPy takes float32 through float64, at five times the cost, unless it has a factor to scale by.
_NORM = "ortho"


@functools.lru_cache(maxsize=256)
def _slabs(
    shape: tuple[int, ...], strides: tuple[int, ...], whole: tuple[int, ...], points: int
) -> list[Slab]:
    count = math.prod(shape) // points
    others = [axis for axis in range(len(shape)) if axis not in whole]
    if count < 3 or not others:
        return [(slice(None),) * len(shape)]
    axis = max(others, key=lambda axis: (min(shape[axis], LINES * count), abs(strides[axis])))
    step = round_up(ceil_div(shape[axis], count), LINES)
    return [
        tuple(slice(at, at + step) if each == axis else slice(None) for each in range(len(shape)))
        for at in range(0, shape[axis], step)
    ]


def slabs(array: np.ndarray, *whole: int, points: int = 0) -> list[Slab]:
    """They cut an outer axis, other than those that must stay `whole`, whatever the number of threads."""
    return _slabs(array.shape, array.strides, whole, points or _SLAB_POINTS)


def _along(
    transform: Callable[..., object], source: np.ndarray, target: np.ndarray, axis: int, each: Mapper
) -> None:
    length = max(source.shape[axis], target.shape[axis])
    each(lambda at: transform(source[at], length, axis, _NORM, target[at]), slabs(source, axis))


def forward(blocks: np.ndarray, spectra: np.ndarray, axes: Sequence[int], each: Mapper) -> None:
    """`blocks` may be short along all axes but the last, if `spectra` holds zeros."""
    filled = [slice(length) if axis in axes[:-1] else slice(None) for axis, length in enumerate(blocks.shape)]
    first = np.fft.fft if dtypes.is_complex(blocks.dtype) else np.fft.rfft
    _along(first, blocks, spectra[tuple(filled)], axes[-1], each)
    for axis in reversed(axes[:-1]):
        filled[axis] = slice(None)
        _along(np.fft.fft, spectra[tuple(filled)], spectra[tuple(filled)], axis, each)


def inverse(spectra: np.ndarray, sums: np.ndarray, axes: Sequence[int], each: Mapper) -> None:
    """It overwrites `spectra`."""
    for axis in axes[:-1]:
        _along(np.fft.ifft, spectra, spectra, axis, each)
    _along(np.fft.ifft if dtypes.is_complex(sums.dtype) else np.fft.irfft, spectra, sums, axes[-1], each)


def multiply(spectra: np.ndarray, weights: np.ndarray, products: np.ndarray, each: Mapper) -> None:
    """Of (channels, ...) and (channels, filters, ...), into (filters, ...). One channel may be in place."""
    if len(cuts := slabs(products)) > 1:
        weights = np.broadcast_to(weights, (len(spectra), *products.shape))

    def add_channels(at: Slab) -> None:
        total, term = products[at], None
        np.multiply(spectra[0][at[1:]], weights[0][at], total)
        for channel, weight in zip(spectra[1:], weights[1:], strict=True):
            total += (term := np.multiply(channel[at[1:]], weight[at], term))

    each(add_channels, cuts)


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
