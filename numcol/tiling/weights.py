"""The weights of a mean, and their sum on each pixel: its *share*."""

import functools
import itertools
import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from numcol.core import dtypes
from numcol.core.patch_dim import PatchDim, start_of
from numcol.core.window import Shape
from numcol.ops.blend.plan import Factor
from numcol.ops.columns import weights as tapers
from numcol.tiling import grid as grids

_MODEST = 2.0**20  # larger or smaller weights are scaled, so that float32 holds their products


class Weights(NamedTuple):
    """The product of a taper along each axis, N first, and of an array if they are given as one."""

    tapers: list[np.ndarray]
    array: np.ndarray | None = None
    least: float = 1  # of the array's entries
    smallest: float = 1  # of their magnitudes but zero, over the largest

    @property
    def has_zeros(self) -> bool:
        return self.array is not None and self.least <= 0 and not self.array.all()

    def product(self) -> np.ndarray | None:
        """Over the spatial axes; None if it is all ones."""
        weights = functools.reduce(np.multiply.outer, self.tapers)[0] * (
            1 if self.array is None else self.array
        )
        return None if (weights == 1).all() else weights

    def scaled(self, factor: float) -> "Weights":
        return self._replace(tapers=[self.tapers[0] * factor, *self.tapers[1:]])


def even(dims: Sequence[PatchDim]) -> Weights:
    return Weights([np.ones(dim.kernel) for dim in dims])


def _stretched(array: np.ndarray, shape: Shape) -> np.ndarray:
    """Each entry is that under its centre."""
    return array[
        np.ix_(
            *(
                (2 * np.arange(new) + 1) * old // (2 * new)
                for old, new in zip(array.shape, shape, strict=True)
            )
        )
    ]


def weights_for(given: Any, dims: Sequence[PatchDim], kernel: Shape) -> Weights:
    """An array has the spatial shape of a returned patch, or `kernel`. No weight comes to more than 1."""
    shape, ones = tuple(dim.kernel for dim in dims[1:]), even(dims)
    if given is None:
        return ones
    if isinstance(given, str):
        return Weights([ones.tapers[0], *(tapers.taper(given, (size,), dtypes.FLOAT64) for size in shape)])
    array = _stretched(given, shape) if given.shape == kernel != shape else given
    if array.dtype != dtypes.FLOAT32 or array.shape != shape:
        array = tapers.checked_weights(array, shape, dtypes.FLOAT64)
    least, most = float(array.min()), float(array.max())
    if not math.isfinite(least) or not math.isfinite(most):
        tapers.checked_weights(array, shape, array.dtype)
    largest = max(most, -least) or 1.0
    smallest = least if least > 0 else float(np.abs(array).min(initial=largest, where=array != 0))
    exponent = math.frexp(largest)[1]  # a power of two changes no digit, and no mean
    if not 1 / _MODEST <= largest <= _MODEST:
        array, exponent = np.ldexp(array.astype(float), -exponent), 0
    return Weights(ones.tapers, array, least, smallest / largest).scaled(0.5**exponent)


def axis_shares(dim: PatchDim, taper: np.ndarray, pixels: range) -> np.ndarray:
    (windows,) = grids.crossing([dim], (pixels,))
    if not windows:
        return np.zeros(len(pixels))
    low = min(start_of(dim, windows[0]), pixels.start)
    places, offsets = grids.starts(dim, windows) - low, np.arange(dim.kernel) * dim.dilation
    shares = np.zeros(max(places[-1] + offsets[-1] + 1, pixels.stop - low))
    if len(windows) < dim.kernel:
        for place in places:
            shares[place + offsets] += taper
    else:
        for offset, weight in zip(offsets, taper, strict=True):
            shares[places + offset] += weight
    return shares[pixels.start - low : pixels.stop - low]


def _normalised(dim: PatchDim, taper: np.ndarray) -> np.ndarray:
    """(windows, taps): each one's part in its pixel's mean. Every pixel must be covered."""
    pixels = np.add.outer(grids.starts(dim, range(dim.windows)), np.arange(dim.kernel))
    return taper / axis_shares(dim, taper, range(dim.size))[pixels.clip(0, dim.size - 1)]


def factors(
    weights: Weights, dims: Sequence[PatchDim], normalised: bool, parts: int, dtype: np.dtype
) -> tuple[np.ndarray, tuple[Factor, ...]]:
    """One table for all axes, and where each has its own. The last repeats an entry for `parts` elements."""
    tables = [taper[None] for taper in weights.tapers]
    if normalised:
        tables = [np.ones((1, 1)), *map(_normalised, dims[1:], weights.tapers[1:])]
    tables[-1] = tables[-1].repeat(parts, 1)
    size = dtype.itemsize
    starts = itertools.accumulate((table.size * size for table in tables), initial=0)
    found = tuple(
        Factor(start, table.shape[1] * size * (len(table) > 1), table.shape[1] // dim.kernel * size)
        for start, table, dim in zip(starts, tables, dims, strict=False)
    )
    return np.concatenate(tables, axis=None, dtype=dtype), found
