"""Reads the arguments that go by dimension name, and checks them against the image."""

from collections.abc import Collection, Hashable, Mapping, Sequence
from typing import Any

from numcol.core.window import MAX_RANK, WindowDim, WindowSpec, checked_window, per_axis, window_dims
from numcol.runtime import arrays

Dims = tuple[Hashable, ...]
Sizes = Mapping[Hashable, int]


def check_known(name: str, given: Collection[Hashable], known: Collection[Hashable], whose: str) -> None:
    for dim in given:
        if dim not in known:
            raise ValueError(f"{name} has the dimension {dim!r}, which is not among {whose}, {tuple(known)}")


def check_call(image: Any, name: str, named: Mapping[Hashable, Any], layout: Any) -> None:
    """`named` is the dict that gives the window, and `name` its argument."""
    if not arrays.is_xarray(image):
        raise TypeError(
            f"{name} may be a dict by dimension name only if image is an xarray.DataArray; "
            f"got {type(image).__name__}: pass a tuple with an entry for each spatial axis"
        )
    arrays.refuse_dataset(image, "image")
    if layout is not None:
        raise ValueError(f"layout was given beside a dict for {name}, which names the axes: leave it out")
    if len(set(image.dims)) < image.ndim:
        raise ValueError(f"image must have dimensions of distinct names; got {image.dims}")
    check_known(name, named, image.dims, "the image's")


def check_rank(name: str, windowed: Dims) -> None:
    if not 1 <= len(windowed) <= MAX_RANK:
        raise ValueError(f"{name} must give a window along 1 to {MAX_RANK} dimensions; got {len(windowed)}")


def in_order(name: str, value: Any, windowed: Dims, default: Any) -> Any:
    """An option that goes by axis, as a call without names takes it. `default` may go by axis too."""
    if not isinstance(value, Mapping):
        return value
    check_known(name, value, windowed, "the window's")
    return tuple(map(value.get, windowed, per_axis(name, default, len(windowed))))


def laid_over(window: WindowSpec, windowed: Dims, sizes: Sizes) -> dict[Hashable, WindowDim]:
    try:
        return dict(zip(windowed, window_dims(window, tuple(sizes[dim] for dim in windowed)), strict=True))
    except ValueError as error:
        raise ValueError(f"{error}; the spatial axes are {windowed}") from None


def padding_in_order(value: Any, default: Any, window: WindowSpec, windowed: Dims, sizes: Sizes) -> Any:
    """Only a dict can give a padding's name to some of the axes, so that name becomes numbers here."""
    if not isinstance(value, Mapping):
        return value
    pads = list(in_order("padding", value, windowed, default))
    if all(isinstance(pad, str) and pad == pads[0] for pad in pads):
        return pads[0]
    for axis, pad in enumerate(pads):
        if not isinstance(pad, str):
            continue
        if pad == "shift":
            raise ValueError(f'padding "shift" must hold for all of {windowed}, or for none; got {value}')
        kernel, stride, _, dilation = (
            per_axis("", each, len(pads))[axis] for each in window._replace(padding=0)
        )
        (dim,) = laid_over(
            checked_window(kernel, stride, pad, dilation), windowed[axis : axis + 1], sizes
        ).values()
        pads[axis] = dim.before, dim.after
    return pads


def dims_of(name: str, value: Any, shape: Sequence[int], dims: Dims, whose: str) -> Dims:
    """Those of another array. One without names has the last of `dims`, as NumPy would broadcast it."""
    if arrays.is_xarray(value):
        check_known(name, value.dims, dims, whose)
        return tuple(value.dims)
    if len(shape) > len(dims):
        raise ValueError(f"{name} must have at most the axes {dims}; got shape {tuple(shape)}")
    return dims[len(dims) - len(shape) :]


def check_sizes(name: str, own: Sizes, sizes: Sizes, broadcasts: bool = True) -> None:
    for dim, size in sizes.items():
        if own.get(dim, 1) != size and not (broadcasts and own.get(dim, 1) == 1):
            raise ValueError(f"{name} must have length {size} along {dim!r}; got the sizes {dict(own)}")


def check_aligned(name: str, value: Any, dims: Collection[Hashable], *references: Any) -> None:
    """Arrays meet by position, so one whose labels say otherwise is refused. Any reference may match."""
    for dim, index in value.indexes.items() if arrays.is_xarray(value) else ():
        known = [each.indexes[dim] for each in references if dim in each.indexes]
        if dim in dims and len(index) > 1 and known and not any(map(index.equals, known)):
            raise ValueError(
                f"{name} has other coordinates along {dim!r} than the image: align it first, "
                f"or pass {name}.drop_vars({dim!r}) to go by position"
            )
