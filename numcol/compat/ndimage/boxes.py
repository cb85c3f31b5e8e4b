"""The uniform, minimum and maximum filters, which over a box go one axis at a time."""

import math
from typing import Any

import numpy as np

from numcol.compat.ndimage import arguments, precision, steps
from numcol.compat.ndimage.arguments import Spans
from numcol.compat.ndimage.arrangement import arranged, in_passes
from numcol.compat.ndimage.precision import Task
from numcol.compat.ndimage.running import filtered
from numcol.compat.ndimage.steps import Step
from numcol.core import dtypes
from numcol.core.window import MAX_RANK
from numcol.ops.windows.base import MOST_TAPS


def reduced(
    task: Task, reduce: str, spans: Spans, cval: Any, mask: np.ndarray | None = None, **options: Any
) -> list[Step]:
    """The steps of any of `reduce_windows`' reductions."""
    is_complex = dtypes.is_complex(task.dtype)
    task, cval = task.with_complex_result(is_complex), arguments.number("cval", cval, is_complex)
    selects = reduce in ("min", "max", "quantile")
    if selects:  # rounding keeps the order, so it may come first
        cval = precision.saturated(cval, task.result)
    found, task, cval = steps.padded_with(task, spans, cval)
    is_separable = mask is None and reduce in ("min", "max", "mean") and not options
    most = MAX_RANK if math.prod(span.size for span in spans.values()) <= MOST_TAPS else 1
    *earlier, last = in_passes(task.shape, spans, most) if is_separable else [spans]
    for each in earlier:
        between = task.dtype if selects else task.between_passes
        found.append(steps.reduction(arranged(task.shape, each), reduce, cval, None, between))
    return [*found, steps.reduction(arranged(task.shape, last), reduce, cval, mask, task.result, **options)]


def _along_axis(
    task: Task, reduce: str, size: Any, axis: Any, mode: Any, cval: Any, origin: Any
) -> list[Step]:
    if reduce != "mean":
        arguments.check_real(task.dtype)
    return reduced(task, reduce, arguments.line(task.ndim, size, axis, origin, mode), cval)


def _uniform(task: Task, size: Any, mode: Any, cval: Any, origin: Any, axes: Any) -> list[Step]:
    return reduced(
        task, "mean", arguments.box(arguments.chosen_axes(axes, task.ndim), size, origin, mode), cval
    )


def _extreme(
    task: Task, reduce: str, size: Any, footprint: Any, mode: Any, cval: Any, origin: Any, axes: Any
) -> list[Step]:
    arguments.check_real(task.dtype)
    axes, mask = arguments.chosen_axes(axes, task.ndim), None
    if footprint is not None or size is None:
        size, mask = arguments.window_of(size, footprint, len(axes))
        if not footprint.any():
            raise ValueError("footprint must be true at one tap or more")
    if mask is None:
        return reduced(task, reduce, arguments.box(axes, size, origin, mode), cval)
    return reduced(
        task, reduce, arguments.block("footprint", size, axes, task.ndim, origin, mode), cval, mask
    )


def uniform_filter1d(
    input: Any,
    size: int,
    axis: int = -1,
    output: Any = None,
    mode: str = "reflect",
    cval: Any = 0.0,
    origin: int = 0,
) -> Any:
    """The mean of each `size` neighbours along one axis."""
    return filtered(_along_axis, input, output, ("mean", size, axis, mode, cval, origin))


def uniform_filter(
    input: Any,
    size: Any = 3,
    output: Any = None,
    mode: Any = "reflect",
    cval: Any = 0.0,
    origin: Any = 0,
    *,
    axes: Any = None,
) -> Any:
    """The mean of a box round each pixel. A NaN reaches only the boxes that hold it.

    Examples
    --------
    >>> uniform_filter([3.0, 0.0, 6.0, 0.0], 3, mode="wrap").tolist()
    [1.0, 3.0, 2.0, 3.0]
    """
    return filtered(_uniform, input, output, (size, mode, cval, origin, axes))


def minimum_filter1d(
    input: Any,
    size: int,
    axis: int = -1,
    output: Any = None,
    mode: str = "reflect",
    cval: Any = 0.0,
    origin: int = 0,
) -> Any:
    """The least of each `size` neighbours along one axis."""
    return filtered(_along_axis, input, output, ("min", size, axis, mode, cval, origin))


def maximum_filter1d(
    input: Any,
    size: int,
    axis: int = -1,
    output: Any = None,
    mode: str = "reflect",
    cval: Any = 0.0,
    origin: int = 0,
) -> Any:
    """The greatest of each `size` neighbours along one axis."""
    return filtered(_along_axis, input, output, ("max", size, axis, mode, cval, origin))


def minimum_filter(
    input: Any,
    size: Any = None,
    footprint: Any = None,
    output: Any = None,
    mode: Any = "reflect",
    cval: Any = 0.0,
    origin: Any = 0,
    *,
    axes: Any = None,
) -> Any:
    """The least tap of the window round each pixel, or NaN if it holds one."""
    footprint = arguments.footprint_of(size, footprint)
    return filtered(_extreme, input, output, ("min", size, footprint, mode, cval, origin, axes))


def maximum_filter(
    input: Any,
    size: Any = None,
    footprint: Any = None,
    output: Any = None,
    mode: Any = "reflect",
    cval: Any = 0.0,
    origin: Any = 0,
    *,
    axes: Any = None,
) -> Any:
    """The greatest tap of the window round each pixel, or NaN if it holds one.

    Examples
    --------
    >>> maximum_filter([1, 5, 2, 0, 3], footprint=[1, 0, 1], mode="constant").tolist()
    [5, 2, 5, 3, 0]
    """
    footprint = arguments.footprint_of(size, footprint)
    return filtered(_extreme, input, output, ("max", size, footprint, mode, cval, origin, axes))
