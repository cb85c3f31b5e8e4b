"""Checks of a call's arrays, and shaped views of the flat buffers that C interfaces take."""

import math
from types import SimpleNamespace
from typing import Any

import numpy as np

from numcol.core import dtypes
from numcol.core.axes import contiguous_strides
from numcol.core.window import integer
from numcol.runtime import arrays
from numcol.runtime.arrays import NUMPY, Array


def check_alike(named: dict[str, Array]) -> None:
    """All must have the dtype and the device of the first."""
    (model, first), *others = named.items()
    for name, array in others:
        if dtypes.native(array.dtype) != dtypes.native(first.dtype):
            raise TypeError(f"{name} must have dtype {first.dtype}, like {model}; got {array.dtype}")
        if array.device != first.device:
            raise ValueError(f"{name} must be on {first.where}, like {model}; got an array on {array.where}")


def writable(value: Any, name: str) -> Array:
    """The view of an argument that is written in place."""
    array = arrays.view(value, name)
    if array.library is NUMPY and not isinstance(value, np.ndarray):  # a copy would get the result
        raise TypeError(f"{name} must be an array, since it is written; got {type(value).__name__}")
    array.library.check_writable(array, name)
    return array


def _is_row_major(array: Array) -> bool:
    packed = contiguous_strides(array.shape, array.dtype.itemsize)
    axes = zip(array.shape, array.strides, packed, strict=True)
    return array.strides == packed or 0 in array.shape or all(n == 1 or a == b for n, a, b in axes)


class Region:
    """The elements of a flat buffer that a call addresses: from an offset on, as many as `shape` holds."""

    def __init__(
        self, name: str, buffer: Any, offset: Any, shape: tuple[int, ...], *, written: bool = False
    ) -> None:
        self.name, self.shape = name, shape
        self.start = integer(f"{name}_offset", offset, 0)
        self.stop = self.start + math.prod(shape)
        self.array = writable(buffer, name) if written else arrays.view(buffer, name)
        if not _is_row_major(self.array):
            raise ValueError(
                f"{name} must be contiguous, in row-major order; "
                f"got shape {self.array.shape} with strides {self.array.strides}"
            )
        self.capacity = math.prod(self.array.shape)
        self._buffer = self.array.owner if self.array.library is NUMPY else buffer

    def view(self) -> Any:
        """An array of the buffer's library, so that work goes on its stream. Check `capacity` first."""
        library = self.array.library
        if library.simulated:
            return type(self._buffer)(self._slice(self.array.numpy()))
        if library.own_streams:
            return self._interface()
        return self._slice(self._buffer)

    def _slice(self, buffer: Any) -> Any:
        return buffer.reshape(-1)[self.start : self.stop].reshape(self.shape)

    def _interface(self) -> SimpleNamespace:
        """Through the CUDA Array Interface: Numba's reshape drops the stream, and others may lack one."""
        whole = self._buffer.__cuda_array_interface__
        data = self.array.address + self.start * self.array.dtype.itemsize, whole["data"][1]
        part = {**whole, "shape": self.shape, "strides": None, "data": data}
        return SimpleNamespace(__cuda_array_interface__=part, dtype=self.array.dtype, owner=self._buffer)
