"""Arrays that are not in memory, and are read and written by slicing: Zarr, HDF5, netCDF and their like."""

import contextlib
import threading
from collections.abc import Iterator
from typing import Any

import numpy as np

from numcol.core import dtypes
from numcol.core.window import Shape
from numcol.runtime import arrays
from numcol.runtime.arrays import Array
from numcol.tiling.grid import Box, slices
from numcol.tiling.regions import full_boxes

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
        self._blank: np.ndarray | None = None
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

    def spare_blanks(self) -> None:
        """A Zarr array without chunks holds its fill value already, so chunks of that need no writing."""
        value = self.value
        if (
            type(value).__module__.startswith("zarr.")
            and value.fill_value is not None
            and not value.nchunks_initialized
        ):
            self._blank = np.array(value.fill_value, self.dtype)

    def write(self, key: tuple[slice, ...], values: np.ndarray) -> None:
        """It is whole chunks."""
        within = tuple(range(each.start, each.stop) for each in key)
        for box in [within] if self._blank is None else self._differing(within, values):
            with self._lock:
                self.value[slices(box)] = values[slices(box, within)]

    def _differing(self, box: Box, values: np.ndarray) -> Iterator[Box]:
        """The chunks that are not blank, bit for bit."""
        bits = np.dtype(f"u{self.dtype.itemsize}" if self.dtype.itemsize < 16 else "V16")
        edges = [[*run[::chunk], run.stop] for run, chunk in zip(box, self.written_chunks, strict=True)]
        differs = values[tuple(slice(None if step else 1) for step in values.strides)].view(
            bits
        ) != np.asarray(self._blank).view(bits)
        for axis, own in enumerate(edges):
            if differs.shape[axis] > 1:
                differs = np.stack(
                    [part.any(axis) for part in np.split(differs, np.subtract(own[1:-1], own[0]), axis)], axis
                )
        return full_boxes(np.broadcast_to(differs, [len(own) - 1 for own in edges]), edges)
