"""CuPy's arrays. Imported only once one has been seen."""

import math
from typing import Any

import cupy
import numpy as np

from numcol.core.errors import BackendError
from numcol.cuda.runtime import driver, graphs
from numcol.runtime.arrays.base import Array, Library

_ROCM = cupy.cuda.runtime.is_hip


class CuPy(Library):
    def view(self, value: Any, name: str) -> Array:
        if _ROCM:
            raise BackendError(
                f"{name} is on an AMD GPU, in a ROCm build of CuPy, and numcol's kernels run on NVIDIA's "
                f"alone: pass {name}.get() to compute on the CPU"
            )
        return Array(value, self, value.data.ptr, value.shape, value.strides, value.dtype, value.device.id)

    def empty(self, shape: tuple[int, ...], dtype: np.dtype, like: Array) -> Array:
        device, stream = like.device, self.stream(like)
        with like.owner.device:
            if driver.is_capturing(device, stream) and (size := math.prod(shape) * dtype.itemsize):
                loan = graphs.Loan(size, device, stream)  # CuPy's pool takes no notice of graphs
                memory = cupy.cuda.UnownedMemory(loan.address, size, loan, device)
                value = cupy.ndarray(shape, dtype, cupy.cuda.MemoryPointer(memory, 0))
            else:
                value = cupy.empty(shape, dtype)
        return Array(value, self, value.data.ptr, shape, value.strides, dtype, device)

    def stream(self, array: Array) -> int:
        return int(cupy.cuda.get_current_stream(array.device).ptr)


LIBRARY = CuPy()
