"""XLA's buffers as numcol's arrays, for as long as one callback lasts."""

import ctypes
import math
from typing import Any, NamedTuple

import numpy as np

from numcol.core.axes import contiguous_strides
from numcol.core.window import Shape
from numcol.runtime import transfer
from numcol.runtime.arrays import Array, Library

_contents = ctypes.PYFUNCTYPE(ctypes.POINTER(ctypes.c_size_t), ctypes.py_object, ctypes.c_char_p)(
    ("PyCapsule_GetPointer", ctypes.pythonapi)
)


def address_of(buffer: Any) -> int:
    """By DLPack, which alone serves both devices and every dtype. A tensor's first field is its address."""
    capsule = buffer.__dlpack__()  # a name keeps the tensor alive
    return int(_contents(capsule, b"dltensor")[0])


class Execution(NamedTuple):
    """The owner of a callback's arrays."""

    stream: int
    spare: list[tuple[int, int]]  # the address and size of the workspace, until it is taken


class _Buffers(Library):
    def stream(self, array: Array) -> int:
        return int(array.owner.stream)

    def empty(self, shape: tuple[int, ...], dtype: np.dtype, like: Array) -> Array:
        """A callback must not call JAX. So what was not foreseen is numcol's own memory."""
        spare = like.owner.spare
        if spare and math.prod(shape) * dtype.itemsize <= spare[0][1]:
            return view(like.owner, spare.pop()[0], shape, dtype, like.device)
        return transfer.empty(shape, dtype, like.device)


_LIBRARY = _Buffers()


def view(owner: Execution, address: int, shape: Shape, dtype: np.dtype, device: int) -> Array:
    """XLA gives a callback its arrays in row-major order."""
    return Array(owner, _LIBRARY, address, shape, contiguous_strides(shape, dtype.itemsize), dtype, device)
