"""Numba's device arrays, real and simulated, and other arrays with the CUDA Array Interface."""

import math
import sys
from typing import Any

import numpy as np

from numcol.core.axes import contiguous_strides
from numcol.cuda.runtime import driver, graphs, toolchain
from numcol.internals.numba_cuda import is_device_array, memory_of
from numcol.runtime.arrays.base import Array, Library
from numcol.runtime.arrays.numpy import NUMPY


def _lasting_stream(value: Any, handle: int) -> Any:
    """An array's stream as Numba takes it, such that whoever holds it keeps the stream alive."""
    own = getattr(value, "stream", None) if is_device_array(value) else None
    if own is not None and (not getattr(own, "external", False) or hasattr(own, "kept_by")):
        return own
    if handle <= driver.PER_THREAD_STREAM:
        return handle and toolchain.stream_kept_by(None, handle)
    # The CUDA Array Interface promises a stream for as long as the array that names it. CuPy's arrays name
    # the current stream, and do not keep it.
    cupy = sys.modules.get("cupy")
    if cupy and (current := cupy.cuda.get_current_stream()).ptr == handle:
        return toolchain.stream_kept_by((value, current), handle)
    return toolchain.stream_kept_by(value, handle)


class DeviceArrays(Library):
    own_streams = True

    def view(self, value: Any, name: str) -> Array:
        interface = value.__cuda_array_interface__
        if interface.get("mask") is not None:
            raise TypeError(f"{name} is a masked array, whose mask would be lost")
        own = getattr(value, "dtype", None)  # the interface has no name for bfloat16 or float8
        dtype = own if isinstance(own, np.dtype) else np.dtype(interface["typestr"])
        shape, address = tuple(interface["shape"]), interface["data"][0]
        strides = tuple(interface.get("strides") or contiguous_strides(shape, dtype.itemsize))
        if (device := driver.device_of(address)) is None:
            raise ValueError(
                f"{name} must be in a GPU's memory; its own has been freed, as by numba.cuda.close(), "
                "or is the host's"
            )
        return Array(value, self, address, shape, strides, dtype, device)

    def empty(self, shape: tuple[int, ...], dtype: np.dtype, like: Array) -> Array:
        handle, size = self.stream(like), math.prod(shape) * dtype.itemsize
        with driver.using(like.device):  # Numba takes the current context
            driver.check_usable(like.device, handle)
            stream = _lasting_stream(like.owner, handle)
            if size and driver.is_capturing(like.device, handle):
                value = toolchain.array_over(graphs.Loan(size, like.device, handle), shape, dtype, stream)
            else:
                value = toolchain.device_array(shape, dtype, stream)
            return self.view(value, "result")  # here, since an empty array is on the current device

    def check_writable(self, array: Array, name: str) -> None:
        if array.owner.__cuda_array_interface__["data"][1]:
            raise ValueError(f"{name} must be writable; got a read-only array")

    def stream(self, array: Array) -> int:
        return int(array.owner.__cuda_array_interface__.get("stream") or 0)


class SimulatedArrays(Library):
    simulated = True

    def view(self, value: Any, name: str) -> Array:
        array = NUMPY.view(memory_of(value), name)
        array.owner, array.library = value, self
        return array

    def empty(self, shape: tuple[int, ...], dtype: np.dtype, like: Array) -> Array:
        return self.view(type(like.owner)(np.empty(shape, dtype)), "result")

    def check_writable(self, array: Array, name: str) -> None:
        NUMPY.check_writable(NUMPY.view(memory_of(array.owner), name), name)


LIBRARY = DeviceArrays()
SIMULATED = SimulatedArrays()
