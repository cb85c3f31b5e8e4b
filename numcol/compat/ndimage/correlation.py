"""Correlation and convolution with the user's weights."""

from typing import Any

import numpy as np

from numcol.compat.ndimage import arguments
from numcol.compat.ndimage.arguments import Span, Spans
from numcol.compat.ndimage.dense import dense, learned
from numcol.compat.ndimage.precision import Task
from numcol.compat.ndimage.running import filtered
from numcol.compat.ndimage.separable import separable
from numcol.compat.ndimage.steps import Step
from numcol.core import dtypes
from numcol.runtime import arrays


def _with_weights(weights: Any, *options: Any) -> tuple[tuple[Any, ...], Any]:
    """The arguments of `_along_axis` or `_along_axes`, and the tensor itself if it requires grad."""
    if type(weights) is np.ndarray:
        return (weights, *options, 0), None
    is_tracked = False
    if arrays.is_tensor(weights):
        from numcol.runtime.arrays.torch import tracks_gradients

        is_tracked = tracks_gradients(weights)
    return (arguments.on_host("weights", weights), *options, int(is_tracked)), weights if is_tracked else None


def _checked_cval(task: Task, weights: np.ndarray, cval: Any) -> Any:
    is_complex = dtypes.is_complex(task.dtype)
    if weights.dtype.kind == "c" and not is_complex and np.iscomplexobj(cval):
        raise ValueError(f"cval must be real, as the input is; got {cval!r}")
    return arguments.number("cval", cval, is_complex)


def _oriented(task: Task, spans: Spans, weights: np.ndarray, flip: int) -> tuple[Task, Spans, np.ndarray]:
    """As a correlation without a conjugate, in double precision."""
    is_complex = weights.dtype.kind == "c"
    weights = weights.astype(np.complex128 if is_complex else np.float64).ravel()
    if flip:
        spans = {axis: Span(size, size - 1 - before, mode) for axis, (size, before, mode) in spans.items()}
    task = task.with_complex_result(is_complex or dtypes.is_complex(task.dtype))
    return task, spans, weights[::-1].copy() if flip else weights.conj()


def _along_axis(
    task: Task, weights: np.ndarray, axis: Any, mode: Any, cval: Any, origin: Any, flip: int, is_learned: int
) -> list[Step]:
    cval = _checked_cval(task, weights, cval)
    if weights.ndim != 1 or not weights.size:
        raise RuntimeError(f"weights must be 1-D, with a tap or more; got shape {weights.shape}")
    spans = arguments.line(task.ndim, len(weights), axis, origin, mode)
    task, spans, weights = _oriented(task, spans, weights, flip)
    if is_learned:
        return learned(task, spans, weights, cval, bool(flip))
    return separable(task, spans, dict.fromkeys(spans, weights), cval)


def _along_axes(
    task: Task, weights: np.ndarray, axes: Any, mode: Any, cval: Any, origin: Any, flip: int, is_learned: int
) -> list[Step]:
    axes = arguments.chosen_axes(axes, task.ndim)
    spans = arguments.block("weights", weights.shape, axes, task.ndim, origin, mode)
    given = *_oriented(task, spans, weights, flip), _checked_cval(task, weights, cval)
    return learned(*given, bool(flip)) if is_learned else dense(*given)


def correlate1d(
    input: Any,
    weights: Any,
    axis: int = -1,
    output: Any = None,
    mode: str = "reflect",
    cval: Any = 0.0,
    origin: int = 0,
) -> Any:
    """`correlate` with 1-D weights, along one axis. Here a weight of zero does not hide a NaN."""
    return filtered(_along_axis, input, output, *_with_weights(weights, axis, mode, cval, origin, 0))


def convolve1d(
    input: Any,
    weights: Any,
    axis: int = -1,
    output: Any = None,
    mode: str = "reflect",
    cval: Any = 0.0,
    origin: int = 0,
) -> Any:
    """`convolve` with 1-D weights, along one axis. Here a weight of zero does not hide a NaN."""
    return filtered(_along_axis, input, output, *_with_weights(weights, axis, mode, cval, origin, 1))


def correlate(
    input: Any,
    weights: Any,
    output: Any = None,
    mode: str = "reflect",
    cval: Any = 0.0,
    origin: Any = 0,
    *,
    axes: Any = None,
) -> Any:
    """The sum of each window's taps times the `weights`, which are conjugated if they are complex.

    A tap under a weight of zero does not count, even if it is NaN. The `weights` may be on any device.

    Examples
    --------
    >>> correlate([1, 2, 3], [1, 10, 100], mode="constant").tolist()
    [210, 321, 32]
    """
    return filtered(_along_axes, input, output, *_with_weights(weights, axes, mode, cval, origin, 0))


def convolve(
    input: Any,
    weights: Any,
    output: Any = None,
    mode: str = "reflect",
    cval: Any = 0.0,
    origin: Any = 0,
    *,
    axes: Any = None,
) -> Any:
    """As `correlate`, with the window reversed along every axis, and no conjugate.

    Examples
    --------
    >>> convolve([1, 2, 3], [1, 10, 100], mode="constant").tolist()
    [12, 123, 230]
    """
    return filtered(_along_axes, input, output, *_with_weights(weights, axes, mode, cval, origin, 1))
