"""Reads SciPy's arguments. A mistake raises the type of exception that it does in SciPy."""

import numbers
import operator
import warnings
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from numcol.core import dtypes
from numcol.core.arguments import item
from numcol.core.window import Shape
from numcol.runtime import arrays, transfer

_PAD_MODES = {
    "reflect": "symmetric", "grid-mirror": "symmetric", "mirror": "reflect", "nearest": "edge",
    "wrap": "wrap", "grid-wrap": "wrap", "constant": "constant", "grid-constant": "constant",
}  # fmt: skip


class Span(NamedTuple):
    """A window along one axis."""

    size: int
    before: int  # taps ahead of the one that lies on the pixel
    pad_mode: str


Spans = dict[int, Span]  # by the axes that are filtered, in the order of SciPy's passes


def whole(name: str, value: Any) -> int:
    try:
        return operator.index(value)
    except TypeError:
        raise TypeError(f"{name} is {value!r}, which cannot be interpreted as an integer") from None


def number(name: str, value: Any, may_be_complex: bool = False) -> Any:
    """Python's own. An integer stays one, so that all 64 bits count."""
    if arrays.is_tensor(value):
        arrays.view(value, name)  # which refuses one that requires grad
    plain = item(name, value)
    if not isinstance(plain, numbers.Complex if may_be_complex else numbers.Real):
        raise TypeError(f"{name} must be a {'' if may_be_complex else 'real '}number; got {value!r}")
    return plain if isinstance(plain, int | complex) else float(plain)  # type: ignore[arg-type]


def on_host(name: str, value: Any) -> np.ndarray:
    """The values of a small array of any library."""
    if type(value) is np.ndarray:
        return value
    if arrays.is_tensor(value := arrays.data_of(value, name)):
        value = value.detach()
    return transfer.to_numpy(arrays.read(value.compute() if arrays.is_dask(value) else value, name))


def is_several(value: Any) -> bool:
    return not isinstance(value, str) and np.iterable(value)


def for_each(name: str, value: Any, count: int) -> list[Any]:
    entries = list(value) if is_several(value) else [value] * count
    if len(entries) != count:
        raise RuntimeError(
            f"{name} has {len(entries)} entries for {count} filtered axes: a sequence argument must have "
            "length equal to input rank, or to len(axes)"
        )
    return entries


def one_axis(axis: Any, ndim: int) -> int:
    return int(np.lib.array_utils.normalize_axis_index(whole("axis", axis), ndim))


def chosen_axes(axes: Any, ndim: int) -> list[int]:
    if axes is None:
        return list(range(ndim))
    several: Any = [axes] if np.isscalar(axes) else axes
    if not np.iterable(several):
        raise ValueError(f"axes must be an integer, a sequence of integers or None; got {axes!r}")
    given = [whole("one of axes", axis) for axis in several]
    if not all(-ndim <= axis < ndim for axis in given):
        raise ValueError(f"one of axes is out of range for an input with {ndim} axes; got {given}")
    if len({axis % ndim for axis in given}) < len(given):
        raise ValueError(f"axes must be unique; got {given} for an input with {ndim} axes")
    return [axis % ndim for axis in given]


def pad_mode_of(mode: Any) -> str:
    if is_several(mode):
        raise RuntimeError(f"mode must be one name, since this filter is not separable; got {mode!r}")
    if not isinstance(mode, str) or mode not in _PAD_MODES:
        raise RuntimeError(f"mode must be one of {', '.join(map(repr, _PAD_MODES))}; got {mode!r}")
    return _PAD_MODES[mode]


def span_of(size: int, origin: Any, mode: Any) -> Span:
    if not 0 <= (before := size // 2 + whole("origin", origin)) < size:
        raise ValueError(
            f"origin must be from {-(size // 2)} to {(size - 1) // 2} for {size} taps; got {origin}"
        )
    return Span(size, before, pad_mode_of(mode))


def line(ndim: int, size: Any, axis: Any, origin: Any, mode: Any) -> Spans:
    axis = one_axis(axis, ndim)
    if whole("size", size) < 1:
        raise RuntimeError(f"size must be at least 1; got {size}")
    return {axis: span_of(int(size), origin, mode)}


def box(axes: Sequence[int], size: Any, origin: Any, mode: Any) -> Spans:
    """Of a separable filter, which passes over an axis whose size is 1 or less."""
    sizes = [number("size", each) for each in for_each("size", size, len(axes))]
    given = zip(
        axes, sizes, for_each("origin", origin, len(axes)), for_each("mode", mode, len(axes)), strict=True
    )
    return {axis: span_of(int(length), *rest) for axis, length, *rest in given if length > 1}


def block(name: str, shape: Shape, axes: Sequence[int], ndim: int, origin: Any, mode: Any) -> Spans:
    """Of a filter that is not separable. As in SciPy, its axes are the input's in ascending order, whatever
    that of `axes`. The origins follow `axes`, unless that names them all."""
    if len(shape) != len(axes):
        raise RuntimeError(f"{name}.ndim ({len(shape)}) must match len(axes) ({len(axes)})")
    if 0 in shape:
        raise RuntimeError(f"{name} must have a tap along each axis; got shape {shape}")
    order = axes if len(axes) < ndim else sorted(axes)
    origins = dict(zip(order, for_each("origin", origin, len(axes)), strict=True))
    spans = {axis: span_of(size, origins[axis], mode) for axis, size in zip(sorted(axes), shape, strict=True)}
    return {axis: span for axis, span in spans.items() if span.size > 1}


def window_of(size: Any, footprint: Any, count: int) -> tuple[Shape, np.ndarray | None]:
    """Its shape along so many axes, and a mask unless all its taps count."""
    if footprint is not None:
        mask = np.array(footprint, bool)
        return mask.shape, None if mask.all() else mask
    if size is None:
        raise RuntimeError("size or footprint must be given")
    shape = tuple(whole("size", each) for each in for_each("size", size, count))
    if min(shape, default=0) < 0:
        raise ValueError(f"size must not be negative; got {size}")
    return shape, None


def footprint_of(size: Any, footprint: Any) -> np.ndarray | None:
    """For a public function to call, so that the warning names its caller."""
    if footprint is None:
        return None
    if size is not None:
        warnings.warn("ignoring size because footprint is set", UserWarning, stacklevel=3)
    return on_host("footprint", footprint)


def check_real(dtype: np.dtype) -> None:
    if dtypes.is_complex(dtype):
        raise TypeError(f"input must be real for this filter; got {dtype}")
