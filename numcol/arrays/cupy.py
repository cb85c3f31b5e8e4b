"""CuPy's arrays. Imported only once one has been seen."""

from typing import Any

import cupy
import numpy as np

from numcol.arrays.base import Array, Library


class CuPy(Library):
    def view(self, value: Any, name: str) -> Array:
        return Array(value, self, value.data.ptr, value.shape, value.strides, value.dtype, value.device.id)

    def empty(self, shape: tuple[int, ...], dtype: np.dtype, like: Array) -> Array:
        with like.owner.device:
            return self.view(cupy.empty(shape, dtype), "result")

    def stream(self, array: Array) -> int:
        return int(cupy.cuda.get_current_stream(array.device).ptr)


LIBRARY = CuPy()
