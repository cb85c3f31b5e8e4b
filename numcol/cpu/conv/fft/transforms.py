"""The arithmetic of overlap-save, on arrays of blocks."""

import math
from collections.abc import Callable, Sequence
from typing import Final

import numpy as np

from numcol.core import dtypes
from numcol.cpu.conv.fft.slabs import Slab, Slabs

_LEAST_SQUARES = 1e-25  # beside so large a sum, those that underflow do not count
# NumPy takes float32 through float64, at five times the cost, unless it has a factor to scale by.
_NORM: Final = "ortho"


def _forward(source: np.ndarray, target: np.ndarray, axis: int) -> None:
    (np.fft.fft if source.dtype.kind == "c" else np.fft.rfft)(source, None, axis, _NORM, target)


def _inverse(source: np.ndarray, target: np.ndarray, axis: int) -> None:
    (np.fft.ifft if target.dtype.kind == "c" else np.fft.irfft)(
        source, target.shape[axis], axis, _NORM, target
    )


def _along(
    transform: Callable[..., None], source: np.ndarray, target: np.ndarray, axis: int, slabs: Slabs
) -> None:
    slabs.map(lambda at: transform(source[at], target[at], axis), source, axis)


def forward(blocks: np.ndarray, spectra: np.ndarray, axes: Sequence[int], slabs: Slabs) -> None:
    """`blocks` may be short along all of the axes but the last, if `spectra` holds zeros."""
    filled = [slice(length) if axis in axes[:-1] else slice(None) for axis, length in enumerate(blocks.shape)]
    for axis in reversed(axes):
        filled[axis] = slice(None)
        part = spectra[tuple(filled)]
        _along(_forward, blocks if axis == axes[-1] else part, part, axis, slabs)


def inverse(spectra: np.ndarray, sums: np.ndarray, axes: Sequence[int], slabs: Slabs) -> float:
    """It overwrites `spectra`, and returns the sums' `peak`."""

    def last_axis(at: Slab) -> float:
        _inverse(spectra[at], sums[at], axes[-1])
        return peak(sums[at])

    for axis in axes[:-1]:
        _along(_inverse, spectra, spectra, axis, slabs)
    return max(slabs.map(last_axis, sums, axes[-1]))


def convolve(arrays: Sequence[np.ndarray], weights: np.ndarray, axes: Sequence[int], slabs: Slabs) -> float:
    """From blocks through spectra and products to sums, whose `peak` it returns.

    `weights` are (channels, filters, ...). The sums may lie where the blocks do, and for one channel and
    filter the products where the spectra do.
    """
    (blocks, spectra, products, sums), (first, *others) = arrays, axes
    if len(slabs.of(products, 0, first)) > 1:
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

    forward(blocks, spectra, others, slabs)
    slabs.map(there_and_back, products, 0, first)
    return inverse(products, sums, others or axes, slabs)


def _parts(array: np.ndarray) -> tuple[np.ndarray, ...]:
    return (array.real, array.imag) if dtypes.is_complex(array.dtype) else (array,)


def peak(array: np.ndarray) -> float:
    """The largest magnitude of a real or an imaginary part; infinite if any is NaN."""
    ends = [abs(float(end)) for part in _parts(array) for end in (part.min(), part.max())]
    return math.inf if math.isnan(sum(ends)) else max(ends)


def norm(array: np.ndarray, apart: Sequence[int]) -> float:
    """The largest 2-norm, over all axes but those kept `apart`. Infinite if any number is NaN.

    It is only an upper bound where squares leave the dtype's range.
    """
    axes, parts = [*range(array.ndim)], _parts(array)
    squares = sum(float(np.einsum(part, axes, part, axes, [*apart]).max()) for part in parts)
    is_sound = _LEAST_SQUARES < squares < math.inf
    return math.sqrt(squares) if is_sound else peak(array) * math.sqrt(array.size * len(parts))
