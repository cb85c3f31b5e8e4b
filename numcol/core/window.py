"""A window's arguments, and how it slides along each axis of an image."""

import operator
from collections.abc import Sequence
from typing import Any, NamedTuple, SupportsIndex

import numpy as np

from numcol.core import indexmath
from numcol.core.errors import check_choice

Sizes = SupportsIndex | Sequence[SupportsIndex] | np.ndarray
Padding = str | SupportsIndex | Sequence[SupportsIndex | Sequence[SupportsIndex]] | np.ndarray
# The same once checked, and fit to key a cache.
Steps = int | tuple[int, ...]
Pads = str | int | tuple[int | tuple[int, int], ...]
Shape = tuple[int, ...]
ByName = dict[Any, Any]  # an option with entries for some of a DataArray's dimensions

MAX_RANK = 6
# Kernels add a few places together and double a size; from here they cannot overflow 64 bits.
MAX_LENGTH = 2**60
_LONG_STEP = 2**31
PADDING_NAMES = ("valid", "same", "same_lower", "full", "cover")
_BY_NAME = (
    ". Only reduce_windows, map_windows, conv_separable and map_patches take dicts by dimension name, "
    "with a DataArray, and where kernel_size (or conv_separable's weights) is one too"
)


def integer(name: str, value: Any, least: int | None = None) -> int:
    try:
        if isinstance(value, bool | np.bool_):
            raise TypeError
        number = operator.index(value)
    except TypeError:
        advice = _BY_NAME if isinstance(value, dict) else ""
        raise TypeError(f"{name} takes integers; got {value!r}{advice}") from None
    if least is not None and number < least:
        raise ValueError(f"{name} must be at least {least}; got {number}")
    return number


def is_sequence(value: Any) -> bool:
    if isinstance(value, Sequence):
        return not isinstance(value, str | bytes)
    return getattr(value, "ndim", 0) > 0


def integers(name: str, value: Any, least: int, most_entries: int = MAX_RANK) -> int | tuple[int, ...]:
    """One integer, or a tuple of them."""
    if not is_sequence(value):
        return integer(name, value, least)
    if not 1 <= len(value) <= most_entries:
        raise ValueError(f"{name} must have 1 to {most_entries} entries; got {len(value)}")
    return tuple(integer(name, entry, least) for entry in value)


def _padding(value: Any) -> Any:
    if isinstance(value, str):
        return check_choice("padding", value, PADDING_NAMES)
    if not is_sequence(value):
        return integer("padding", value, 0)
    if not 1 <= len(value) <= MAX_RANK:
        raise ValueError(f"padding must have 1 to {MAX_RANK} entries; got {len(value)}")
    for entry in value:
        if is_sequence(entry) and len(entry) != 2:
            raise ValueError(f"an entry of padding must be an integer or (before, after); got {entry!r}")
    return tuple(integers("padding", entry, 0) for entry in value)


def per_axis(name: str, value: Any, rank: int) -> tuple[Any, ...]:
    if not isinstance(value, tuple):
        return (value,) * rank
    if len(value) != rank:
        raise ValueError(f"{name} must have one entry for each of {rank} spatial axes; got {value}")
    return value


def _padding_per_axis(padding: Any, rank: int) -> tuple[Any, ...]:
    if rank == 1 and isinstance(padding, tuple) and [type(entry) for entry in padding] == [int, int]:
        padding = (padding,)  # on one axis, a bare pair can only be (before, after)
    return tuple((pad, pad) if isinstance(pad, int) else pad for pad in per_axis("padding", padding, rank))


def _named_pads(name: str, size: int, stride: int, span: int) -> tuple[int, int]:
    if name == "valid":
        return 0, 0
    if name == "full":
        return span - 1, span - 1
    if name == "cover":
        return 0, max(span - size, (span - size) % stride)
    total = max(0, indexmath.reach(indexmath.ceil_div(size, stride), span, stride, 1) - size)
    less, more = total // 2, total - total // 2
    return (less, more) if name == "same" else (more, less)


class WindowSpec(NamedTuple):
    """A window's arguments, for an image of any size."""

    kernel_size: Steps
    stride: Steps
    padding: Pads
    dilation: Steps


class WindowDim(NamedTuple):
    """A window dimension: how a window slides along one axis of one image."""

    size: int
    kernel: int
    stride: int
    dilation: int
    before: int
    after: int
    windows: int


def _window_dim(axis: int, size: int, kernel: int, stride: int, dilation: int, padding: Any) -> WindowDim:
    span = indexmath.span(kernel, dilation)
    before, after = _named_pads(padding, size, stride, span) if isinstance(padding, str) else padding
    padded = before + size + after
    if span > padded:
        raise ValueError(
            f"kernel_size {kernel} with dilation {dilation} spans {span} pixels, but spatial axis {axis} "
            f"has only {padded} (size {size}, padding {before} and {after})"
        )
    if type(padded) is int and padded > MAX_LENGTH:  # a traced size is checked when its graph runs
        raise ValueError(
            f"spatial axis {axis} must have at most 2**60 pixels with its padding; "
            f"got size {size}, padding {before} and {after}"
        )
    windows = indexmath.window_count(padded, kernel, stride, dilation)
    return WindowDim(size, kernel, stride, dilation, before, after, windows)


def checked_window(kernel_size: Any, stride: Any, padding: Any, dilation: Any) -> WindowSpec:
    kernel: Any = integers("kernel_size", kernel_size, 1)
    steps = {"stride": integers("stride", stride, 1), "dilation": integers("dilation", dilation, 1)}
    pads = _padding(padding)
    if isinstance(kernel, tuple):  # the rank is known, so equal windows can get equal fields
        steps = {name: per_axis(name, step, len(kernel)) for name, step in steps.items()}
        pads = pads if isinstance(pads, str) else _padding_per_axis(pads, len(kernel))
    return WindowSpec(kernel, steps["stride"], pads, steps["dilation"])


def window_dims(window: WindowSpec, sizes: tuple[int, ...]) -> tuple[WindowDim, ...]:
    """Lays a checked window over an image's spatial sizes."""
    rank = len(sizes)
    steps = [per_axis(name, getattr(window, name), rank) for name in ("kernel_size", "stride", "dilation")]
    return tuple(map(_window_dim, range(rank), sizes, *steps, _padding_per_axis(window.padding, rank)))


def explicit_window(dims: Sequence[WindowDim], padded: bool = True) -> WindowSpec:
    """The window of those dimensions, in numbers for each axis. Unless `padded`, without its padding."""
    _, kernel, stride, dilation, *_ = zip(*dims, strict=True)
    pads = tuple((int(dim.before), int(dim.after)) if padded else (0, 0) for dim in dims)
    return WindowSpec(kernel, stride, pads, dilation)


def without_idle_steps(dim: WindowDim) -> WindowDim:
    """Shortens a huge step that is never taken, and refuses steps whose arithmetic would overflow."""
    if dim.windows == 1 and dim.stride >= _LONG_STEP:
        dim = dim._replace(stride=1)
    if dim.kernel == 1 and dim.dilation >= _LONG_STEP:
        dim = dim._replace(dilation=1)
    steps = indexmath.lattice(dim.stride, dim.dilation)
    if steps.period * max(steps.inverse, dim.dilation) > MAX_LENGTH:
        raise ValueError(f"stride {dim.stride} with dilation {dim.dilation} is too large to index")
    return dim
