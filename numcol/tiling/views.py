"""Parts of any library's arrays, as arguments of numcol's own functions.

In *standard order*, an image's axes are (G, C, N, *pixels), and those of a batch (G, C, patch, *taps).
"""

import functools
import operator
from collections.abc import Sequence
from typing import Any

import numpy as np

from numcol.core.axes import contiguous_strides
from numcol.core.layout import spatial_letters
from numcol.runtime.arrays import HOST, NUMPY, Array, Library
from numcol.tiling.grid import Box

PLAIN = 2  # axes before N


class _Borrowed(Library):
    """Another library's arrays, which are known to be writable if they are written."""

    def __init__(self, library: Library) -> None:
        self.lender = library
        self.simulated, self.own_streams, self.waits = library.simulated, library.own_streams, library.waits

    def empty(self, shape: tuple[int, ...], dtype: np.dtype, like: Array) -> Array:
        return whole((NUMPY if like.device == HOST else self.lender).empty(shape, dtype, like))

    def stream(self, array: Array) -> int:
        return self.lender.stream(array)


_borrowed = functools.cache(_Borrowed)


def whole(array: Array) -> Array:
    if isinstance(array.library, _Borrowed):
        return array
    library = _borrowed(array.library)
    return Array(array.owner, library, array.address, array.shape, array.strides, array.dtype, array.device)


def of_numpy(values: np.ndarray) -> Array:
    return whole(NUMPY.view(values, "values"))


def restrided(array: Array, shape: Any, strides: Any, offset: int = 0) -> Array:
    address = array.address + offset
    return Array(array.owner, array.library, address, tuple(shape), tuple(strides), array.dtype, array.device)


def reshaped(array: Array, shape: Sequence[int]) -> Array:
    """Of a contiguous array, or of its first elements."""
    return restrided(array, shape, contiguous_strides(shape, array.dtype.itemsize))


def retyped(array: Array, dtype: np.dtype) -> Array:
    return Array(array.owner, array.library, array.address, array.shape, array.strides, dtype, array.device)


def cut(array: Array, axis: int, start: int, stop: int) -> Array:
    shape = *array.shape[:axis], stop - start, *array.shape[axis + 1 :]
    return restrided(array, shape, array.strides, start * array.strides[axis])


def boxed(array: Array, box: Box, within: Box | None = None) -> Array:
    """A box of an image in standard order, which may hold only another box."""
    corner = [run.start for run in box]
    if within is not None:
        corner = [at - run.start for at, run in zip(corner, within, strict=True)]
    offset = sum(map(operator.mul, corner, array.strides[PLAIN:]))
    return restrided(array, (*array.shape[:PLAIN], *map(len, box)), array.strides, offset)


@functools.cache
def _sources(letters: str, wanted: str) -> Any:
    return [*map(letters.find, wanted)]


def in_order(array: Array, letters: str, wanted: str) -> Array:
    """With its axes, which `letters` names, in another order. Those that it lacks have length 1."""
    axes, shape, strides = _sources(letters, wanted), (*array.shape, 1), (*array.strides, 0)
    return restrided(array, [shape[at] for at in axes], [strides[at] for at in axes])


@functools.cache
def standard_letters(layout: str) -> str:
    return "GCN" + spatial_letters(layout)


def standard(array: Array, layout: str) -> Array:
    return in_order(whole(array), layout, standard_letters(layout))
