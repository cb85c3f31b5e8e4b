"""A result's coordinates: the image's, sampled where its pixels lie."""

from collections.abc import Hashable, Mapping
from typing import Any

import numpy as np

from numcol.core import indexmath
from numcol.core.window import WindowDim
from numcol.interop.xarray.arguments import Dims

Places = Mapping[Hashable, np.ndarray]  # along some dimensions, where a result's pixels lie in the image


def centres(dim: WindowDim) -> np.ndarray:
    return np.arange(dim.windows) * dim.stride - dim.before + indexmath.span(dim.kernel, dim.dilation) // 2


def _as_slice(pixels: np.ndarray) -> Any:
    """Where one will do: coordinates then stay views, and an index keeps its frequency."""
    step = int(pixels[1] - pixels[0]) if len(pixels) > 1 else 1
    is_regular = len(pixels) and step > 0 and (np.diff(pixels) == step).all()
    return slice(int(pixels[0]), int(pixels[-1]) + 1, step) if is_regular else pixels


def _has_distances(variable: Any) -> bool:
    """Numbers and times do. Text, flags and categories do not."""
    if variable.dtype.kind == "O" and isinstance(data := variable.data, np.ndarray) and data.size:
        return hasattr(data.flat[0], "calendar")  # cftime's dates
    return variable.dtype.kind in "iufcmM"


def _interpolated(variable: Any, dim: Hashable, places: np.ndarray, nearest: np.ndarray) -> tuple[Any, ...]:
    """Linear between neighbours, and beyond the ends. Returns dimensions, data and attributes."""
    data, axis = variable.data, variable.get_axis_num(dim)
    if isinstance(data.dtype, np.dtype) and data.dtype.kind in "iu":  # so that none wraps
        data = data.astype(np.int64)
    towards = np.sign(places - nearest).astype(np.int64)
    towards[(nearest + towards < 0) | (nearest + towards >= variable.sizes[dim])] *= -1
    start, neighbour = (data[(*[slice(None)] * axis, pixels)] for pixels in (nearest, nearest + towards))
    shares = ((places - nearest) * towards).reshape(-1, *[1] * (variable.ndim - axis - 1))
    values = start + (neighbour - start) * shares
    return (
        variable.dims,
        values.astype(data.dtype) if data.dtype.kind in "fc" else values,
        dict(variable.attrs),
    )


def _sampled(coords: Any, dim: Hashable, places: np.ndarray) -> Any:
    """`coords` is a Dataset that has nothing else."""
    size = coords.sizes[dim]
    if not size:  # all is padding, which nothing labels
        return coords.drop_dims([dim])
    nearest = np.clip(np.floor(places + 0.5).astype(np.int64), 0, size - 1)
    found = coords.isel({dim: _as_slice(nearest)})
    if size == 1 or (nearest == places).all():
        return found
    moved = {
        name: _interpolated(variable, dim, places, nearest)
        for name, variable in coords.variables.items()
        if dim in variable.dims
        and not (name in coords.xindexes and coords.xindexes.is_multi(name))
        and _has_distances(variable)
    }
    return found.assign_coords(moved)


def coordinates(image: Any, places: Places, without: Dims = ()) -> Any:
    """Less those along the dimensions `without`."""
    coords = image.coords.to_dataset().drop_dims(list(without), errors="ignore")
    for dim, along in places.items():
        coords = _sampled(coords, dim, along) if dim in coords.dims else coords
    return coords.coords


def labelled(image: Any, data: Any, dims: Dims, coords: Any) -> Any:
    import xarray

    result = xarray.DataArray(data, coords, dims, attrs=dict(image.attrs))
    result.name = image.name  # without one, the constructor would take a Dask array's
    return result
