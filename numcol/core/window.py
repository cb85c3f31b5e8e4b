"""The window: its arguments, checked once, and the geometry that follows from them."""

import operator
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple, SupportsIndex

import numpy as np

from numcol.core import indexmath
from numcol.core.errors import check_choice

Sizes = SupportsIndex | Sequence[SupportsIndex] | np.ndarray
Padding = str | SupportsIndex | Sequence[SupportsIndex | Sequence[SupportsIndex]] | np.ndarray

MAX_RANK = 6
# Kernels add a few places together and double a size; from here they cannot overflow 64 bits.
MAX_LENGTH = 2**60
PADDING_NAMES = ("valid", "same", "same_lower", "full", "cover")


def integer(name: str, value: Any, least: int | None = None) -> int:
    try:
        if isinstance(value, bool | np.bool_):
            raise TypeError
        number = operator.index(value)
    except TypeError:
        raise TypeError(f"{name} takes integers; got {value!r}") from None
    if least is not None and number < least:
        raise ValueError(f"{name} must be at least {least}; got {number}")
    return number


def _is_sequence(value: Any) -> bool:
    if isinstance(value, Sequence):
        return not isinstance(value, str | bytes)
    return getattr(value, "ndim", 0) > 0


def integers(name: str, value: Any, least: int, most_entries: int = MAX_RANK) -> int | tuple[int, ...]:
    """One integer, or a tuple of them."""
    if not _is_sequence(value):
        return integer(name, value, least)
    if not 1 <= len(value) <= most_entries:
        raise ValueError(f"{name} must have 1 to {most_entries} entries; got {len(value)}")
    return tuple(integer(name, entry, least) for entry in value)


def _padding(value: Any) -> Any:
    if isinstance(value, str):
        return check_choice("padding", value, PADDING_NAMES)
    if not _is_sequence(value):
        return integer("padding", value, 0)
    if not 1 <= len(value) <= MAX_RANK:
        raise ValueError(f"padding must have 1 to {MAX_RANK} entries; got {len(value)}")
    for entry in value:
        if _is_sequence(entry) and len(entry) != 2:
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


class WindowDim(NamedTuple):
    """A window's course along one axis of one image."""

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


@dataclass(frozen=True, init=False)
class Window:
    """A sliding window. It is frozen and hashable, and can stand in for any ``kernel_size``.

    In a notebook with Matplotlib, a window of one or two axes draws itself.

    Parameters
    ----------
    kernel_size, stride, dilation : int or sequence of int
        Positive; one for all spatial axes, or one for each.
    padding : int, sequence or str
        One integer; an integer or ``(before, after)`` for each axis; or ``"valid"``, ``"same"``,
        ``"same_lower"``, ``"full"`` or ``"cover"``.

    Examples
    --------
    >>> window = Window(3, stride=2, padding="same")
    >>> window.output_size((5, 6)), window.pads((5, 6))
    ((3, 3), ((1, 1), (0, 1)))
    >>> window.coverage((5,))
    array([1, 2, 1, 2, 1])
    """

    kernel_size: int | tuple[int, ...]
    stride: int | tuple[int, ...]
    padding: str | int | tuple[int | tuple[int, int], ...]
    dilation: int | tuple[int, ...]

    def __init__(
        self, kernel_size: Sizes, *, stride: Sizes = 1, padding: Padding = 0, dilation: Sizes = 1
    ) -> None:
        kernel = integers("kernel_size", kernel_size, 1)
        steps = {"stride": integers("stride", stride, 1), "dilation": integers("dilation", dilation, 1)}
        pads = _padding(padding)
        if isinstance(kernel, tuple):  # the rank is known, so equal windows can get equal fields
            steps = {name: per_axis(name, step, len(kernel)) for name, step in steps.items()}
            pads = pads if isinstance(pads, str) else _padding_per_axis(pads, len(kernel))
        self.__dict__.update(kernel_size=kernel, padding=pads, **steps)

    def output_size(self, image_size: Sizes) -> tuple[int, ...]:
        """The number of windows along each axis. `image_size` holds the spatial sizes alone."""
        return tuple(dim.windows for dim in window_dims_over(self, image_size))

    def pads(self, image_size: Sizes) -> tuple[tuple[int, int], ...]:
        """The padding of each axis, as ``(before, after)``."""
        return tuple((dim.before, dim.after) for dim in window_dims_over(self, image_size))

    def coverage(self, image_size: Sizes) -> np.ndarray:
        """How many taps land on each pixel: an int64 array of shape `image_size`."""
        dims = window_dims_over(self, image_size)
        counts = np.ones([dim.size for dim in dims], np.int64)
        for axis, dim in enumerate(dims):
            np.moveaxis(counts, axis, -1)[...] *= _axis_coverage(dim)
        return counts


def _axis_coverage(dim: WindowDim) -> np.ndarray:
    counts = np.zeros(dim.size, np.int64)
    # Windows and taps play the same part, so loop over whichever are fewer.
    (few, jump), (many, step) = sorted([(dim.windows, dim.stride), (dim.kernel, dim.dilation)])
    for index in range(*indexmath.steps_within(-dim.before, jump, -(many - 1) * step, dim.size, few)):
        start = index * jump - dim.before
        first, stop = indexmath.steps_within(start, step, 0, dim.size, many)
        if first < stop:
            counts[start + first * step : start + stop * step : step] += 1
    return counts


def window_dims(window: Window, sizes: tuple[int, ...]) -> tuple[WindowDim, ...]:
    """Lays a window over an image's spatial sizes."""
    rank = len(sizes)
    steps = [per_axis(name, getattr(window, name), rank) for name in ("kernel_size", "stride", "dilation")]
    return tuple(map(_window_dim, range(rank), sizes, *steps, _padding_per_axis(window.padding, rank)))


def window_dims_over(window: Window, image_size: Sizes) -> tuple[WindowDim, ...]:
    """The same for sizes as a user gives them."""
    sizes = integers("image_size", image_size, 0)
    rank = len(window.kernel_size) if isinstance(window.kernel_size, tuple) else None
    return window_dims(window, per_axis("image_size", sizes, rank or np.size(sizes)))


def as_window(kernel_size: Any, stride: Any, padding: Any, dilation: Any) -> Window:
    if not isinstance(kernel_size, Window):
        return Window(kernel_size, stride=stride, padding=padding, dilation=dilation)
    for name, value, default in ("stride", stride, 1), ("padding", padding, 0), ("dilation", dilation, 1):
        if type(value) is not int or value != default:
            raise ValueError(f"{name}={value!r} was given beside a Window, which has its own: set it there")
    return kernel_size


def output_size(
    size: SupportsIndex,
    kernel_size: Sizes | Window,
    *,
    stride: Sizes = 1,
    padding: Padding = 0,
    dilation: Sizes = 1,
) -> int:
    """The number of windows along one axis. `padding` is an integer, ``(before, after)`` or a name.

    Examples
    --------
    >>> output_size(224, 7, stride=2, padding=3)
    112
    """
    return window_dims(as_window(kernel_size, stride, padding, dilation), (integer("size", size, 0),))[
        0
    ].windows


def euclid_gcd(a: SupportsIndex, b: SupportsIndex) -> tuple[int, int, int]:
    """The greatest common divisor with Bezout's coefficients: ``(g, p, q)`` with ``a*p + b*q == g``.

    Examples
    --------
    >>> euclid_gcd(6, 4)
    (2, 1, -1)
    """
    return indexmath.bezout(integer("a", a), integer("b", b))
