"""The public window, and the arithmetic of one axis."""

from dataclasses import dataclass
from typing import Any, SupportsIndex

import numpy as np

from numcol.core import indexmath
from numcol.core.arguments import is_plain
from numcol.core.window import (
    Padding,
    Pads,
    Sizes,
    Steps,
    WindowDim,
    WindowSpec,
    checked_window,
    integer,
    integers,
    per_axis,
    window_dims,
)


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

    kernel_size: Steps
    stride: Steps
    padding: Pads
    dilation: Steps

    def __init__(
        self, kernel_size: Sizes, *, stride: Sizes = 1, padding: Padding = 0, dilation: Sizes = 1
    ) -> None:
        vars(self).update(checked_window(kernel_size, stride, padding, dilation)._asdict())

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


def window_dims_over(window: Window, image_size: Sizes) -> tuple[WindowDim, ...]:
    """Lays a window over spatial sizes as a user gives them."""
    sizes = integers("image_size", image_size, 0)
    rank = len(window.kernel_size) if isinstance(window.kernel_size, tuple) else None
    return window_dims(
        WindowSpec(*window_spec(window, 1, 0, 1)), per_axis("image_size", sizes, rank or np.size(sizes))
    )


def window_spec(kernel_size: Any, stride: Any, padding: Any, dilation: Any) -> tuple[Any, ...]:
    """The fields of a `WindowSpec`. Plain ones are checked only when their call is first seen."""
    fields = kernel_size, stride, padding, dilation
    if type(kernel_size) is type(stride) is type(padding) is type(dilation) is int or is_plain(fields):
        return fields
    if not isinstance(kernel_size, Window):
        return checked_window(*fields)
    for name, value, default in ("stride", stride, 1), ("padding", padding, 0), ("dilation", dilation, 1):
        if type(value) is not int or value != default:
            raise ValueError(f"{name}={value!r} was given beside a Window, which has its own: set it there")
    return kernel_size.kernel_size, kernel_size.stride, kernel_size.padding, kernel_size.dilation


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
    window = checked_window(*window_spec(kernel_size, stride, padding, dilation))
    return window_dims(window, (integer("size", size, 0),))[0].windows


def euclid_gcd(a: SupportsIndex, b: SupportsIndex) -> tuple[int, int, int]:
    """The greatest common divisor with Bezout's coefficients: ``(g, p, q)`` with ``a*p + b*q == g``.

    Examples
    --------
    >>> euclid_gcd(6, 4)
    (2, 1, -1)
    """
    return indexmath.bezout(integer("a", a), integer("b", b))
