"""NumPy's arrays, and whatever NumPy can make one of."""

import math
import sys
from typing import Any

import numpy as np

from numcol.core.errors import Traced
from numcol.internals.numpy import address_of
from numcol.jit.host import LINE
from numcol.runtime.arrays.base import HOST, Array, Library

_ALIGNED_FROM = 64 << 10  # bytes: for a smaller result, aligning takes longer than the stores that it spares


def empty_aligned(shape: tuple[int, ...], dtype: np.dtype) -> np.ndarray:
    """A new array that starts on a cache line. NumPy's own start on any multiple of 16 bytes."""
    block = np.empty(math.prod(shape) * dtype.itemsize + LINE, np.uint8)
    return np.ndarray(shape, dtype, block, -address_of(block) % LINE)


def block_bytes(shape: tuple[int, ...], dtype: np.dtype) -> int:
    """Of the block in which a new array is aligned, or 0 if it is too small for that."""
    size = math.prod(shape) * dtype.itemsize
    return size + LINE if size >= _ALIGNED_FROM else 0


def _converted(value: Any, name: str) -> np.ndarray:
    masked = sys.modules.get("numpy.ma")
    if masked and isinstance(value, masked.MaskedArray):
        raise TypeError(f"{name} is a masked array, whose mask would be lost: pass {name}.filled(value)")
    try:
        return np.asarray(value)
    except ValueError as error:
        raise ValueError(f"{name} must be an array; NumPy cannot make one of it: {error}") from None
    except getattr(sys.modules.get("jax.errors"), "TracerArrayConversionError", ()):  # in a list
        raise Traced.of(name, "pass concrete numbers") from None


class NumPy(Library):
    def view(self, value: Any, name: str) -> Array:
        if type(value) is not np.ndarray:
            if name == "out" and not isinstance(value, np.ndarray):
                raise TypeError(f"out must be an array; got {type(value).__name__}")
            value = _converted(value, name)
        return Array(value, self, address_of(value), value.shape, value.strides, value.dtype, HOST)

    def empty(self, shape: tuple[int, ...], dtype: np.dtype, like: Array) -> Array:
        large = math.prod(shape) * dtype.itemsize >= _ALIGNED_FROM
        value = empty_aligned(shape, dtype) if large else np.empty(shape, dtype)
        return Array(value, self, address_of(value), shape, value.strides, dtype, HOST)

    def zeros(self, shape: tuple[int, ...], dtype: np.dtype, like: Array) -> Array:
        return self.view(np.zeros(shape, dtype), "result")

    def check_writable(self, array: Array, name: str) -> None:
        if not array.owner.flags.writeable:
            raise ValueError(f"{name} must be writable; got a read-only array")


NUMPY = NumPy()
