"""Turns named dimensions into the axes of a layout, and back. A layout has few axes for batches, so one
axis may merge several dimensions."""

import itertools
import math
from collections.abc import Hashable, Sequence
from typing import Any

import numpy as np

from numcol.interop.xarray.arguments import Dims, Sizes, check_known
from numcol.runtime import arrays, transfer

Axes = tuple[Dims, ...]  # for each axis, the dimensions that it merges, outermost first


def as_array(value: Any, name: str) -> Any:
    """An array that has NumPy's methods: in place if it is NumPy's, CuPy's or Dask's."""
    data = arrays.data_of(value, name)
    if hasattr(data, "__array_function__") and not isinstance(data, np.ndarray | np.generic):
        return data
    array = arrays.view(data, name)
    if name == "out":
        if array.library is not arrays.NUMPY:
            raise TypeError(f"out must be an array that a DataArray can hold; got {type(data).__name__}")
        array.library.check_writable(array, name)
    return array.owner if array.library is arrays.NUMPY else transfer.to_numpy(array)


def apart(dims: Dims) -> Axes:
    """An axis for each."""
    return tuple((dim,) for dim in dims)


def flattened(axes: Axes) -> Dims:
    return tuple(itertools.chain(*axes))


def transposed(data: Any, dims: Dims, wanted: Dims) -> Any:
    """A view. The dimensions that it lacks get length 1."""
    if dims == wanted:
        return data
    dims += tuple(dim for dim in wanted if dim not in dims)
    return data[(..., *[None] * (len(dims) - data.ndim))].transpose([dims.index(dim) for dim in wanted])


def merged(data: Any, dims: Dims, axes: Axes, sizes: Sizes) -> Any:
    """An array on those axes, broadcast to `sizes` along the dimensions that are among them."""
    data = transposed(data, dims, flat := flattened(axes))
    lengths = {dim: sizes.get(dim, length) for dim, length in zip(flat, data.shape, strict=True)}
    if (shape := tuple(lengths.values())) != data.shape:
        data = np.broadcast_to(data, shape)
    if len(axes) == len(flat):
        return data
    return data.reshape([math.prod(lengths[dim] for dim in axis) for axis in axes])


def split(data: Any, axes: Axes, dims: Dims, sizes: Sizes) -> Any:
    """The inverse of `merged`."""
    if len(flat := flattened(axes)) > len(axes):
        lengths = zip(axes, data.shape, strict=True)
        data = data.reshape([sizes[dim] if axis[1:] else length for axis, length in lengths for dim in axis])
    return transposed(data, flat, dims)


def _steps(data: Any, dims: Dims) -> Sizes:
    return dict(zip(dims, getattr(data, "strides", None) or [0] * len(dims), strict=True))


def merges_in_place(data: Any, dims: Dims, axis: Dims) -> bool:
    """Whether merging those dimensions gives a view. An array without strides, such as Dask's, has no say."""
    steps, sizes = _steps(data, dims), dict(zip(dims, data.shape, strict=True))
    long = [dim for dim in axis if sizes[dim] > 1]
    return all(steps[outer] == steps[inner] * sizes[inner] for outer, inner in itertools.pairwise(long))


def memory_order(data: Any, dims: Dims) -> Dims:
    """Outermost first. A result whose axes come in this order is written as the image is read."""
    steps = _steps(data, dims)
    return tuple(sorted(dims, key=lambda dim: -abs(steps[dim]) or -math.inf))


def batch_axes(data: Any, dims: Dims, batch: Sequence[Hashable], most: int) -> Axes:
    """At most so many axes for those dimensions. Neighbours that merge without a copy go together first."""
    axes: list[Dims] = [(dim,) for dim in batch]
    while len(axes) > most:
        free = (at for at in range(len(axes) - 1) if merges_in_place(data, dims, axes[at] + axes[at + 1]))
        at = next(free, 0)
        axes[at : at + 2] = [axes[at] + axes[at + 1]]
    return tuple(axes)


def over_window(name: str, value: Any, windowed: Dims, sizes: Sizes) -> Any:
    """An array with the window's dimensions in the dict's order. A DataArray that lacks one of them is
    repeated along it, to its length in `sizes` if it has one there."""
    if not arrays.is_xarray(value):
        return value
    data = arrays.data_of(value, name)
    check_known(name, value.dims, windowed, "the window's")
    lacking = {dim: size for dim, size in sizes.items() if dim not in value.dims}
    return merged(data, value.dims, apart(windowed), lacking)
