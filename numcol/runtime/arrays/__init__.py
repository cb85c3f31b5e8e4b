"""Foreign arrays in and out. To add a library, write its `Library` and name its array class below."""

import contextlib
import importlib
import math
import sys
from typing import Any

import numpy as np

from numcol.core import floors
from numcol.core.errors import Lazy
from numcol.internals.numba import SIMULATED_ARRAY
from numcol.runtime.arrays.base import HOST, Array, Library
from numcol.runtime.arrays.numpy import NUMPY

# (their module, their class, our module, its Library). A library counts only once the user has imported it.
_KNOWN = (
    ("torch", "Tensor", "torch", "LIBRARY"),
    ("cupy", "ndarray", "cupy", "LIBRARY"),
    ("jax", "Array", "jax", "LIBRARY"),
    (*SIMULATED_ARRAY, "numba", "SIMULATED"),
)
_libraries: dict[type, Library] = {np.ndarray: NUMPY}
_PLAUSIBLE_BYTES = 1 << 30


def _library_of(value: Any, name: str) -> Library:
    for theirs, kind, ours, attribute in _KNOWN:
        if isinstance(value, getattr(sys.modules.get(theirs), kind, ())):
            if theirs in floors.FLOORS:
                floors.require(theirs)
            library: Library = getattr(importlib.import_module(f"{__name__}.{ours}"), attribute)
            return _libraries.setdefault(type(value), library)
    if hasattr(value, "__cuda_array_interface__"):
        library = importlib.import_module(f"{__name__}.numba").LIBRARY
        return library
    if hasattr(value, "__dask_graph__") and value.__dask_graph__() is not None:
        raise Lazy(
            f"{name} must be in memory; got a Dask collection: call its compute() first. Only im2col, "
            "col2im, conv, Conv and map_patches are lazy, and only where the image or cols is a Dask array"
        )
    return NUMPY


def register(kind: type, library: Library) -> None:
    """For an array class of numcol's own."""
    _libraries[kind] = library


def is_tensor(value: Any) -> bool:
    return isinstance(value, getattr(sys.modules.get("torch"), "Tensor", ()))


def is_dask(value: Any) -> bool:
    return isinstance(value, getattr(sys.modules.get("dask.array"), "Array", ()))


def view(value: Any, name: str) -> Array:
    """An argument as it lies in memory."""
    return (_libraries.get(type(value)) or _library_of(value, name)).view(value, name)


def read(value: Any, name: str) -> Array:
    """An input, in the machine's byte order."""
    array = (_libraries.get(type(value)) or _library_of(value, name)).view(value, name)
    if array.dtype.isnative:
        return array
    if array.library is not NUMPY:
        raise TypeError(f"{name} must be in native byte order unless it is a NumPy array; got {array.dtype}")
    return NUMPY.view(array.owner.astype(array.dtype.newbyteorder("=")), name)


def _most_bytes(device: int) -> int:
    """More than this cannot be filled, though a system that overcommits would promise it."""
    if device == HOST:
        with contextlib.suppress(OSError, KeyError, ValueError), open("/proc/meminfo") as lines:
            kibibytes = dict(line.split()[:2] for line in lines)
            return (int(kibibytes["MemTotal:"]) + int(kibibytes["SwapTotal:"])) << 10
    return 1 << 44


def allocate(shape: tuple[int, ...], dtype: np.dtype, like: Array) -> Array:
    """A result of the same kind as `like`, on its device."""
    size = math.prod(shape) * dtype.itemsize
    try:
        if size > _PLAUSIBLE_BYTES and size > _most_bytes(like.device):
            raise MemoryError
        return like.library.empty(shape, dtype, like)
    except MemoryError as error:
        raise MemoryError(
            f"the result, {dtype} of shape {shape}, needs {size:,} bytes ({size / 2**30:,.1f} GiB), "
            f"more than {like.where} can give: use a smaller kernel_size, a larger stride or fewer images"
        ) from error.__cause__
