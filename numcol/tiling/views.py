"""Parts of any library's arrays, as arguments of numcol's own functions, and memory to work in."""

import functools
import math
import tempfile
from typing import Any

import numpy as np

from numcol.core.axes import contiguous_strides
from numcol.runtime import streams, transfer
from numcol.runtime.arrays import HOST, NUMPY, Array, Library

_MOST_HEAP_BYTES = 64 << 20  # a larger buffer on the host is a temporary file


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
    library = array.library if isinstance(array.library, _Borrowed) else _borrowed(array.library)
    return Array(array.owner, library, array.address, array.shape, array.strides, array.dtype, array.device)


def restrided(array: Array, shape: Any, strides: Any, offset: int = 0) -> Array:
    address = array.address + offset
    return Array(array.owner, array.library, address, tuple(shape), tuple(strides), array.dtype, array.device)


def retyped(array: Array, dtype: np.dtype) -> Array:
    return Array(array.owner, array.library, array.address, array.shape, array.strides, dtype, array.device)


def cut(array: Array, axis: int, start: int, stop: int) -> Array:
    shape = *array.shape[:axis], stop - start, *array.shape[axis + 1 :]
    return restrided(array, shape, array.strides, start * array.strides[axis])


def in_order(array: Array, letters: str, wanted: str) -> Array:
    """With its axes, which `letters` names, in another order. Those that it lacks have length 1."""
    axes = dict(zip(letters, zip(array.shape, array.strides, strict=True), strict=True))
    shape, strides = zip(*[axes.get(letter, (1, 0)) for letter in wanted], strict=True)
    return restrided(array, shape, strides)


def scratch(shape: tuple[int, ...], dtype: np.dtype, like: Array) -> Array:
    size = math.prod(shape) * dtype.itemsize
    if like.device != HOST:  # as bytes, since JAX may have no 64-bit dtypes
        block = retyped(like.library.empty((size,), np.dtype(np.uint8), like), dtype)
        return restrided(block, shape, contiguous_strides(shape, dtype.itemsize))
    if size <= _MOST_HEAP_BYTES:
        return like.library.empty(shape, dtype, like)
    with tempfile.TemporaryFile() as file:
        return whole(NUMPY.view(np.memmap(file, dtype, "w+", shape=shape), "scratch"))


def from_host(values: np.ndarray, like: Array) -> Array:
    """A copy, on the device of `like`."""
    if like.device == HOST:
        return whole(NUMPY.view(np.array(values, order="C"), "values"))
    there = scratch((values.size,), values.dtype, like)
    transfer.copy(NUMPY.view(values.ravel(), "values"), there)
    return restrided(there, values.shape, contiguous_strides(values.shape, values.itemsize))


def clear(array: Array) -> None:
    if array.device == HOST:
        array.numpy()[...] = 0
    elif 0 not in array.shape:
        zero = from_host(np.zeros((), array.dtype), array)
        copy(restrided(zero, array.shape, [0] * len(array.shape)), array)


def copy(source: Array, target: Array) -> None:
    """On a GPU the work is only queued."""
    if target.device == HOST:
        transfer.queue_copy(source, target, 0)
    elif 0 not in target.shape:
        streams.run_in_order(source, [target], functools.partial(transfer.queue_copy, source, target))
