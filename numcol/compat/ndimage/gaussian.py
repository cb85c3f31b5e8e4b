"""The Gaussian filter, and its derivatives."""

import numbers
from typing import Any

import numpy as np

from numcol.compat.ndimage import arguments
from numcol.compat.ndimage.precision import Task
from numcol.compat.ndimage.running import filtered
from numcol.compat.ndimage.separable import separable
from numcol.compat.ndimage.steps import Step
from numcol.core import dtypes

_LEAST_SIGMA = 1e-15  # an axis with no more is left as it is


def _weights(sigma: float, order: Any, truncate: Any, radius: Any) -> np.ndarray:
    """To correlate with. A Gaussian's nth derivative is the Gaussian times Hermite's nth polynomial."""
    if radius is None:
        radius = int(arguments.number("truncate", truncate) * sigma + 0.5)
    if not isinstance(radius, numbers.Integral) or radius < 0:
        raise ValueError(f"radius, or truncate * sigma, must be an integer from 0 up; got {radius!r}")
    if (order := arguments.whole("order", order)) < 0:
        raise ValueError(f"order must not be negative; got {order}")
    if not sigma:
        raise ZeroDivisionError("sigma must not be 0")
    places = np.arange(-int(radius), int(radius) + 1) / sigma
    bell = np.exp(-0.5 * places**2)
    return bell / bell.sum() * np.polynomial.hermite_e.hermeval(places, [0] * order + [1]) / sigma**order


def _blurred(task: Task, weights: dict[int, np.ndarray], modes: dict[int, Any], cval: Any) -> list[Step]:
    is_complex = dtypes.is_complex(task.dtype)
    spans = {axis: arguments.span_of(len(each), 0, modes[axis]) for axis, each in weights.items()}
    return separable(
        task.with_complex_result(is_complex), spans, weights, arguments.number("cval", cval, is_complex)
    )


def _along_axis(
    task: Task, sigma: Any, axis: Any, order: Any, mode: Any, cval: Any, truncate: Any, radius: Any
) -> list[Step]:
    axis, weights = (
        arguments.one_axis(axis, task.ndim),
        _weights(arguments.number("sigma", sigma), order, truncate, radius),
    )
    return _blurred(task, {axis: weights}, {axis: mode}, cval)


def _along_axes(
    task: Task, sigma: Any, order: Any, mode: Any, cval: Any, truncate: Any, radius: Any, axes: Any
) -> list[Step]:
    axes, named = (
        arguments.chosen_axes(axes, task.ndim),
        {"sigma": sigma, "order": order, "radius": radius, "mode": mode},
    )
    sigmas, orders, radii, modes = (
        dict(zip(axes, arguments.for_each(*each, len(axes)), strict=True)) for each in named.items()
    )
    weights = {
        axis: _weights(width, orders[axis], truncate, radii[axis])
        for axis in axes
        if (width := arguments.number("sigma", sigmas[axis])) > _LEAST_SIGMA
    }
    return _blurred(task, weights, modes, cval)


def gaussian_filter1d(
    input: Any,
    sigma: float,
    axis: int = -1,
    order: int = 0,
    output: Any = None,
    mode: str = "reflect",
    cval: Any = 0.0,
    truncate: float = 4.0,
    *,
    radius: int | None = None,
) -> Any:
    """`gaussian_filter` along one axis."""
    return filtered(_along_axis, input, output, (sigma, axis, order, mode, cval, truncate, radius))


def gaussian_filter(
    input: Any,
    sigma: Any,
    order: Any = 0,
    output: Any = None,
    mode: Any = "reflect",
    cval: Any = 0.0,
    truncate: float = 4.0,
    *,
    radius: Any = None,
    axes: Any = None,
) -> Any:
    """Convolves with a Gaussian, or with one of its derivatives.

    Parameters
    ----------
    sigma : number, or one for each axis
        The standard deviation, in pixels. 0 leaves an axis as it is.
    order : int, or one for each axis
        Of the derivative.
    truncate : number
        The window ends so many standard deviations from its centre.
    radius : int, or one for each axis, optional
        In place of `truncate`: the window ends so many pixels from its centre.

    Examples
    --------
    >>> import numpy as np
    >>> gaussian_filter(np.uint8([0, 0, 100, 0, 0]), 1).tolist()
    [6, 24, 40, 24, 6]
    """
    return filtered(_along_axes, input, output, (sigma, order, mode, cval, truncate, radius, axes))
