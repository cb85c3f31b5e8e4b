"""Arrays that are not in memory, and are read and written by slicing: Zarr, HDF5, netCDF and their like."""

import contextlib
import threading
from typing import Any

import numpy as np

from numcol.core import dtypes
from numcol.core.window import Shape
from numcol.runtime import arrays
from numcol.runtime.arrays import Array

# The C libraries behind netCDF and HDF5 must not be entered by two threads at once, even for two files.
_one_at_a_time = threading.RLock()


def _lengths(chunks: Any, rank: int) -> Shape | None:
    """Dask's chunks list every length; the first one stands for all."""
    if not isinstance(chunks, tuple | list) or len(chunks) != rank:
        return None
    return tuple(max(int(np.ravel(each or 1)[0]), 1) for each in chunks)


def opened(value: Any, name: str) -> "Array | Store":
    """A Dask array that comes here is an operand of an image that is not lazy: its regions are computed."""
    if not (arrays.is_stored(value) or (arrays.is_dask(value) and not name.startswith("out"))):
        return arrays.view(value, name)
    return Store(value, name)


class Store:
    def __init__(self, value: Any, name: str) -> None:
        self.value, self.name, self.shape = value, name, tuple(map(int, value.shape))
        try:
            self.dtype = dtypes.native(np.dtype(value.dtype))
        except TypeError:
            raise TypeError(f"{name} must have a dtype that NumPy has too; got {value.dtype!r}") from None
        rank = len(self.shape)
        self.chunks = _lengths(getattr(value, "chunks", None), rank) or (1,) * rank  # 1 where it has none
        self.written_chunks = _lengths(getattr(value, "shards", None), rank) or self.chunks
        self.is_thread_safe = type(value).__module__.partition(".")[0] in ("zarr", "dask")
        self._lock: Any = contextlib.nullcontext() if self.is_thread_safe else _one_at_a_time

    def check_receives(self, shape: Shape, dtype: np.dtype) -> None:
        if not hasattr(self.value, "__setitem__") or getattr(self.value, "read_only", False) is True:
            raise ValueError(f"{self.name} must be writable; got a read-only {type(self.value).__name__}")
        if self.shape != shape:
            raise ValueError(f"{self.name} must have shape {shape}; got {self.shape}")
        if self.dtype != dtype:
            raise TypeError(f"{self.name} must have dtype {dtype}; got {self.dtype}")

    def read(self, key: tuple[slice, ...]) -> np.ndarray:
        with self._lock:
            values = np.asarray(self.value[key])
        if values.shape != (shape := tuple(each.stop - each.start for each in key)):
            raise ValueError(
                f"{self.name} must slice as NumPy does: {key} gave shape {values.shape}, not {shape}"
            )
        return values.astype(self.dtype, copy=False)

    def write(self, key: tuple[slice, ...], values: np.ndarray) -> None:
        with self._lock:
            self.value[key] = values
