"""Shows `map_patches` an array on other axes without reading it."""

import contextlib
import math
import threading
from collections.abc import Iterator
from typing import Any

import numpy as np

from numcol.interop.xarray import axes
from numcol.interop.xarray.arguments import Dims, Sizes
from numcol.interop.xarray.axes import Axes
from numcol.runtime import arrays


class Regions:
    """A stored array on the axes `wanted`, of which only the first may merge dimensions. As for
    `axes.merged`, it is broadcast to `sizes`."""

    def __init__(self, stored: Any, dims: Dims, wanted: Axes, sizes: Sizes, chunks: Sizes) -> None:
        self.stored, self.dims, self.axes, self.dtype = stored, dims, wanted, stored.dtype
        self.own = dict(zip(dims, stored.shape, strict=True))
        self.sizes = {dim: sizes.get(dim, self.own.get(dim, 1)) for dim in axes.flattened(wanted)}
        self.shape = tuple(math.prod(self.sizes[dim] for dim in axis) for axis in wanted)
        self.ndim = len(wanted)
        self.chunks = tuple(chunks.get(axis[-1], 1) for axis in wanted) if chunks else None
        # Regions that share none of these chunks may still share the store's, across a merged axis.
        self._writing = threading.Lock() if wanted[0][1:] else contextlib.nullcontext()

    def _boxes(self, key: Any) -> Iterator[dict[Any, range]]:
        """The region, as boxes of the dimensions that follow each other along the first axis."""
        slices = (*(key if isinstance(key, tuple) else (key,)), *[slice(None)] * self.ndim)
        first, *others = (range(size)[each] for size, each in zip(self.shape, slices, strict=False))
        length, start = self.sizes[self.axes[0][-1]], first.start
        while start < first.stop:
            *rows, at = map(int, np.unravel_index(start, [self.sizes[dim] for dim in self.axes[0]]))
            run = range(at, min(length, at + first.stop - start))
            runs = *(range(row, row + 1) for row in rows), run, *others
            yield dict(zip(self.sizes, runs, strict=True))
            start += len(run)

    def _key(self, box: dict[Any, range]) -> tuple[slice, ...]:
        return tuple(
            slice(box[dim].start, box[dim].stop) if size != 1 else slice(None)
            for dim, size in self.own.items()
        )

    def __getitem__(self, key: Any) -> np.ndarray:
        parts = []
        for box in self._boxes(key):
            lengths = {dim: len(run) for dim, run in box.items()}
            parts.append(axes.merged(np.asarray(self.stored[self._key(box)]), self.dims, self.axes, lengths))
        return parts[0] if len(parts) == 1 else np.concatenate(parts)

    def __setitem__(self, key: Any, values: np.ndarray) -> None:
        for box in self._boxes(key):
            lengths = {dim: len(run) for dim, run in box.items()}
            part, values = np.split(values, [lengths[self.axes[0][-1]]])
            with self._writing:
                self.stored[self._key(box)] = axes.split(part, self.axes, self.dims, lengths)


def unread(value: Any, name: str) -> tuple[Any, tuple[int, ...] | None]:
    """An array with NumPy's methods and None; or a stored array and its chunks, () if it has none."""
    if arrays.is_xarray(value):
        from numcol.internals.xarray import is_in_file

        arrays.refuse_dataset(value, name)
        if name != "out" and value.ndim and is_in_file(value):
            preferred = value.encoding.get("preferred_chunks", {})
            chunks = tuple(preferred.get(dim) for dim in value.dims)
            return value.variable, chunks if all(isinstance(each, int) for each in chunks) else ()
    elif is_stored(value):
        return value, tuple(getattr(value, "shards", None) or getattr(value, "chunks", None) or ())
    return axes.as_array(value, name), None


def is_stored(value: Any) -> bool:
    is_sliced = all(hasattr(value, name) for name in ("shape", "dtype", "__getitem__"))
    in_memory = "__array_function__", "__dlpack__", "__cuda_array_interface__"
    return is_sliced and not any(hasattr(value, name) for name in in_memory)


def on_axes(data: Any, chunks: tuple[int, ...] | None, dims: Dims, wanted: Axes, sizes: Sizes) -> Any:
    """What `unread` gave, for `map_patches`. Nothing is read, and no NumPy array copied."""
    if chunks is None:
        unmerged = axes.merged(data, dims, axes.apart(axes.flattened(wanted)), sizes)
        if type(data) is not np.ndarray or axes.merges_in_place(unmerged, axes.flattened(wanted), wanted[0]):
            return axes.merged(data, dims, wanted, sizes)
    return Regions(data, dims, wanted, sizes, dict(zip(dims, chunks or (), strict=False)))
