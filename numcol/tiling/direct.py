"""Blends large patches on the CPU without a band: where the result can hold the sums itself."""

import math
from collections.abc import Sequence

import numpy as np

from numcol.core import dtypes, indexmath
from numcol.core.window import WindowDim
from numcol.cpu import blend
from numcol.internals.numpy import address_of
from numcol.runtime.arrays import NUMPY, Array
from numcol.tiling.canvas import accumulator, axis_shares, overlap
from numcol.tiling.cutting import PLAIN, Box

_LEAST_RUN = 32  # elements in a row of a patch: shorter ones are col2im's
_MOST_SHARES = 1 << 21  # along one axis


def _parts(result: Array) -> int:
    """The channels that lie beside each other in a row."""
    return result.shape[2] if result.strides[2] == result.dtype.itemsize else 1


def _has_rows(array: Array, parts: int) -> bool:
    size = array.dtype.itemsize
    return array.strides[-1] == parts * size and (parts == 1 or array.strides[2] == size)


def suits(result: Array, dims: Sequence[WindowDim], given: np.dtype) -> bool:
    """Every pixel must be covered, by windows without gaps."""
    parts = _parts(result)
    return (
        given == result.dtype
        and given in (dtypes.FLOAT32, dtypes.FLOAT64)
        and given == accumulator(given, given, overlap(dims))
        and _has_rows(result, parts)
        and dims[-1].kernel * parts >= _LEAST_RUN
        and all(
            dim.dilation == 1
            and dim.stride <= dim.kernel
            and indexmath.reach(dim.windows, dim.kernel, dim.stride, 1) >= dim.before + dim.size
            and dim.windows * dim.kernel * parts <= _MOST_SHARES
            for dim in dims
        )
    )


def _tap_shares(dim: WindowDim, taper: np.ndarray) -> np.ndarray:
    """(windows, taps): each one's part in its pixel's mean."""
    pixels = np.add.outer(np.arange(dim.windows) * dim.stride - dim.before, np.arange(dim.kernel))
    return taper / axis_shares(dim, taper)[pixels.clip(0, dim.size - 1)]


class DirectCanvas:
    """As `Canvas`."""

    def __init__(
        self, result: Array, dims: Sequence[WindowDim], tapers: Sequence[np.ndarray], extents: Sequence[int]
    ) -> None:
        self.result, self.dims, self.parts = result, dims, _parts(result)
        self.shares = [_tap_shares(*both).astype(result.dtype) for both in zip(dims, tapers, strict=True)]
        self.shares[-1] = self.shares[-1].repeat(self.parts, 1)
        self.ones = np.ones(max(result.shape[:PLAIN]), result.dtype)
        # The images, and those of the groups and the channels that are not parts of a row.
        self.plain = [axis for axis in range(PLAIN - (self.parts > 1)) if not axis or result.shape[axis] > 1]
        entries = math.prod([*extents, *result.shape[1:PLAIN], *(dim.kernel for dim in dims)])
        self.blender = blend.Blender(len(dims) + len(self.plain), result.dtype, entries)
        self._axes: dict[tuple[object, ...], blend.Axis] = {}  # most recur from box to box

    def _plain(self, index: int, images: range, patches: Array) -> blend.Axis:
        first, count = 0 if index else images.start, patches.shape[index]
        steps = self.result.strides[index], patches.strides[index], 0
        return blend.Axis(first, count, 0, first, 1, 1, count, *steps, address_of(self.ones))

    def _spatial(self, index: int, windows: range, patches: Array) -> blend.Axis:
        dim, shares, rank = self.dims[index], self.shares[index], len(self.dims)
        start = windows.start * dim.stride - dim.before
        reached = start - dim.stride + dim.kernel if windows.start else 0
        first = max(start, 0)
        stop = min(start + indexmath.reach(len(windows), dim.kernel, dim.stride, 1), dim.size)
        lengths = first, max(stop - first, 0), max(reached, first), start, dim.stride, dim.kernel
        steps = self.result.strides[PLAIN + index], *patches.strides[PLAIN + index :: rank]
        scale = self.parts if index == rank - 1 else 1
        return blend.Axis._make(
            (*(n * scale for n in lengths), len(windows), *steps, address_of(shares[windows.start :]))
        )

    def add(self, box: Box, patches: Array) -> None:
        if not _has_rows(patches, self.parts):
            shape = *patches.shape[:2], *patches.shape[PLAIN:], patches.shape[2]
            rows = (
                np.moveaxis(np.empty(shape, patches.dtype), -1, 2)
                if self.parts > 1
                else np.empty(patches.shape, patches.dtype)
            )
            rows[...] = patches.numpy()
            patches = NUMPY.view(rows, "patches")
        axes = []
        for index, windows in enumerate(box.windows):
            if (key := (index, windows, patches.strides)) not in self._axes:
                self._axes[key] = self._spatial(index, windows, patches)
            axes.append(self._axes[key])
        axes = [self._plain(index, box.images, patches) for index in self.plain] + axes
        self.blender.add(axes[::-1], patches.address, self.result.address)

    def finish(self) -> None:
        """The sums are the result."""
