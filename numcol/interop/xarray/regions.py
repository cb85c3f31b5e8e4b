"""Shows `map_patches` an array on other axes without reading it."""

import math
from collections.abc import Iterator
from typing import Any

import numpy as np

from numcol.interop.xarray import axes
from numcol.interop.xarray.arguments import Dims, Sizes
from numcol.interop.xarray.axes import Axes
from numcol.runtime import arrays

Chunks = tuple[int, ...]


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

    def _boxes(self, key: tuple[slice, ...]) -> Iterator[dict[Any, range]]:
        """The region, as boxes of the dimensions that follow each other along the first axis."""
        first, *others = (range(size)[each] for size, each in zip(self.shape, key, strict=True))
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

    def __getitem__(self, key: tuple[slice, ...]) -> np.ndarray:
        parts = []
        for box in self._boxes(key):
            lengths = {dim: len(run) for dim, run in box.items()}
            parts.append(axes.merged(np.asarray(self.stored[self._key(box)]), self.dims, self.axes, lengths))
        if not parts:
            return np.broadcast_to(np.zeros((), self.dtype), self.shape)[key].copy()
        return parts[0] if len(parts) == 1 else np.concatenate(parts)

    def __setitem__(self, key: tuple[slice, ...], values: np.ndarray) -> None:
        for box in self._boxes(key):
            lengths = {dim: len(run) for dim, run in box.items()}
            part, values = np.split(values, [lengths[self.axes[0][-1]]])
            self.stored[self._key(box)] = axes.split(part, self.axes, self.dims, lengths)


def unread(value: Any, name: str) -> tuple[Any, Chunks | None]:
    """A stored array with its chunks, or () if it has none. Or an array with NumPy's methods, and None."""
    if arrays.is_stored(value):
        shards = getattr(value, "shards", None) if name == "out" else None  # each is written as a whole
        return value, tuple(shards or getattr(value, "chunks", None) or ())
    if not _is_in_file(value, name):
        return axes.as_array(value, name), None
    chunks = tuple(map(value.encoding.get("preferred_chunks", {}).get, value.dims))
    return value.variable, chunks if all(isinstance(each, int) for each in chunks) else ()


def _is_in_file(value: Any, name: str) -> bool:
    if not arrays.is_xarray(value) or name == "out":
        return False
    from numcol.internals.xarray import is_in_file

    arrays.refuse_dataset(value, name)
    return bool(value.ndim) and is_in_file(value)


def on_axes(data: Any, chunks: Chunks | None, dims: Dims, wanted: Axes, sizes: Sizes) -> Any:
    """What `unread` gave, on other axes. Nothing is read, and no NumPy array is copied."""
    flat = axes.flattened(wanted)
    if chunks is None:
        unmerged = axes.merged(data, dims, axes.apart(flat), sizes)
        if type(data) is not np.ndarray or axes.merges_in_place(unmerged, flat, wanted[0]):
            return axes.merged(data, dims, wanted, sizes)
    regions = Regions(data, dims, wanted, sizes, dict(zip(dims, chunks or (), strict=False)))
    # `map_patches` knows which libraries may be read while they are written, but not through a wrapper.
    is_same = wanted == axes.apart(dims) and (regions.shape, regions.chunks) == (
        data.shape,
        getattr(data, "chunks", None),
    )
    return data if is_same else regions


def unloaded(value: Any, name: str) -> Any:
    """As `arrays.data_of`, but a DataArray that lies in a file becomes a stored array."""
    if not _is_in_file(value, name):
        return arrays.data_of(value, name)
    return on_axes(*unread(value, name), value.dims, axes.apart(value.dims), {})
