"""What is read from the arguments when the call is made, long before its tasks run."""

import math
from typing import Any

import dask.array as da
import numpy as np
from dask.array.utils import meta_from_array

from numcol.core import dtypes
from numcol.runtime import selector as backends
from numcol.runtime import transfer
from numcol.runtime.arrays import HOST, NUMPY, Array


def outline(array: Any, name: str, out: Any = None) -> Array:
    """A Dask array's shape and dtype, for the checks that in-memory calls make. It has no memory to read."""
    if out is not None:
        raise TypeError("out cannot receive a lazy result: use the result's store or to_zarr")
    if type(chunk := meta_from_array(array)) is not np.ndarray:
        raise TypeError(f"{name} must have plain NumPy chunks; got {type(chunk).__name__} ones")
    if any(map(math.isnan, array.shape)):
        raise ValueError(f"{name} must have a known shape; got {array.shape}: call its compute_chunk_sizes()")
    shape = tuple(map(int, array.shape))
    return Array(array, NUMPY, 0, shape, (0,) * len(shape), dtypes.native(array.dtype), HOST)


def host_copy(array: Array) -> np.ndarray:
    """Later changes to the caller's array must not reach the tasks."""
    return transfer.to_numpy(array).copy()


def as_dask(array: Array) -> da.Array:
    """From an `outline`, or an array in memory."""
    return array.owner if isinstance(array.owner, da.Array) else da.from_array(host_copy(array), chunks=-1)


def backend_in_force(name: Any, data: Array) -> str:
    """A worker has neither the caller's `use_backend` nor its environment."""
    chosen = backends.select(name, data)
    return next(name for name in ("cpu", "simulator", "cuda") if backends.load(name) is chosen)
