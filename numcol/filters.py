"""Functions of windows: the public functions."""

import numbers
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from numcol.core import dtypes
from numcol.core.arguments import as_number, check_flag, check_options, fixed, item
from numcol.core.errors import check_choice
from numcol.core.window import ByName, Padding, Sizes, integer
from numcol.interop import routing, xarray
from numcol.ops.conv.spec import as_operands
from numcol.ops.windows.base import Sliding
from numcol.ops.windows.derivatives import DIFFERENTIABLE
from numcol.ops.windows.footprint import Footprint
from numcol.ops.windows.gradient import ReduceWindowsGrad
from numcol.ops.windows.map import FunctionOfWindows, MapSpec, MapWindows
from numcol.ops.windows.reduce import REDUCTIONS, ReduceSpec, ReduceWindows
from numcol.ops.windows.statistic import INDEX
from numcol.runtime import arrays, dispatch, transfer
from numcol.window import Window, window_spec


def _sliding(
    kernel_size: Any, stride: Any, padding: Any, dilation: Any, layout: Any, pad_mode: Any
) -> Sliding:
    pad_mode = check_options(layout, None, pad_mode, False)
    return tuple.__new__(Sliding, (*window_spec(kernel_size, stride, padding, dilation), layout, pad_mode))


def _footprint(given: Any) -> Any:
    mask = transfer.to_numpy(arrays.read(given, "footprint"))
    if mask.dtype.kind not in "biuf" or (mask.dtype != bool and not np.isin(mask, (0, 1)).all()):
        raise TypeError(f"footprint must hold booleans, or only 0 and 1; got other {mask.dtype} values")
    return mask.shape, Footprint.pack(mask.astype(bool))


def _real(name: str, value: Any, most: float) -> float:
    number = value if type(value) is int else item(name, value)
    if not isinstance(number, numbers.Real) or isinstance(number, bool):
        raise TypeError(f"{name} must be one real number; got {value!r}")
    if not 0 <= number <= most:  # type: ignore[operator]
        raise ValueError(f"{name} must be from 0 to {most}; got {value!r}")
    return float(number)


def _reduce_spec(
    sliding: Sliding,
    reduce: Any,
    pad_value: Any,
    footprint: Any,
    skipna: Any,
    min_count: Any,
    q: Any,
    ddof: Any,
) -> ReduceSpec:
    if callable(reduce):
        raise TypeError(
            f"reduce must be one of {', '.join(map(repr, REDUCTIONS))}: for a function, call map_windows"
        )
    check_choice("reduce", reduce, REDUCTIONS)
    check_flag("skipna", skipna)
    if (q is None) == (reduce == "quantile"):
        raise ValueError(f'q goes with reduce="quantile", which needs it; got q={q!r} and reduce={reduce!r}')
    if (ddof := _real("ddof", ddof, 2**31)) and reduce not in ("var", "std"):
        raise ValueError(f'ddof applies to reduce="var" and "std"; got reduce={reduce!r}')
    return ReduceSpec(
        sliding, reduce, None if pad_value is None else as_number("pad_value", pad_value),
        None if footprint is None else _footprint(footprint), bool(skipna),
        integer("min_count", min_count, 0), (), False, 0.5 if q is None else _real("q", q, 1), ddof,
    )  # fmt: skip


def _apart_from(outs: Sequence[Any], inputs: Sequence[Any]) -> list[Any]:
    """Results are computed one after the other, so an input that one of them overwrites is copied first."""
    targets = [arrays.view(out, "out") for out in outs if out is not None]
    if not targets or arrays.is_dask(inputs[0]):
        return list(inputs)
    views = [arrays.read(value, "image") for value in inputs]
    return [
        transfer.copied(view, view.device) if any(target.overlaps(view) for target in targets) else value
        for value, view in zip(inputs, views, strict=True)
    ]


@routing.public()
def reduce_windows(
    image: Any,
    kernel_size: Sizes | Window | ByName,
    reduce: str,
    *,
    stride: Sizes | ByName = 1,
    padding: Padding | ByName = 0,
    dilation: Sizes | ByName = 1,
    layout: str | None = None,
    pad_mode: str | Sequence[str] | ByName = "constant",
    pad_value: Any = None,
    footprint: Any = None,
    skipna: bool = False,
    min_count: int = 1,
    q: float | None = None,
    ddof: float = 0,
    return_indices: bool = False,
    dtype: Any = None,
    out: Any = None,
    backend: str | None = None,
) -> Any:
    """Reduces each window of each channel to one number: a filter, a moving statistic or a pooling.

    The value is that of NumPy's function of the same name, on the taps that count. It depends on the
    window's own taps alone: a NaN or a huge value leaves no trace once the window has passed it.

    Parameters
    ----------
    image, kernel_size, stride, padding, dilation, layout, backend
        As for `im2col`. To take in the channels, make their axis spatial. With an ``xarray.DataArray``,
        `kernel_size` and the options that go by axis may be dicts by dimension name, for a DataArray result.
    reduce : {"sum", "mean", "var", "std", "min", "max", "median", "quantile"}
        What to compute.
    pad_mode : str or sequence of str
        As for `im2col`, or one for each spatial axis.
    pad_value : number, optional
        The padding under ``"constant"``. By default that padding does not count.
    footprint : array of bool, optional
        Of the window's shape. Only the taps where it is true count.
    skipna : bool
        NaNs do not count.
    min_count : int
        A window with fewer taps that count gives NaN, or 0 in an integer result.
    q : float
        From 0 to 1, for ``"quantile"``.
    ddof : number
        For ``"var"`` and ``"std"``, whose divisor is the count less this.
    return_indices : bool
        For ``"min"`` and ``"max"``: also returns where each came from, as an int64 index into the image's
        flattened spatial axes. That is -1 for constant padding, or too few taps. Of equal taps the
        first wins.
    dtype : dtype, optional
        By default that of `out`; else NumPy's for the first four reductions, and the image's for the others.
        A cast to integers rounds to nearest and saturates.
    out : array, optional
        Receives the values. It may be strided, and overlap the image.

    Returns
    -------
    array, or (values, indices)
        In the image's layout, of its kind and on its device.

    Examples
    --------
    >>> reduce_windows([1, 5, 2, 8, 3], 3, "median", padding="same", pad_mode="edge").tolist()
    [1, 2, 5, 3, 3]
    >>> values, indices = reduce_windows([1, 5, 2, 8], 2, "max", stride=2, return_indices=True)
    >>> values.tolist(), indices.tolist()
    ([5, 8], [1, 3])
    """
    if isinstance(kernel_size, dict):
        return xarray.reduce_windows(reduce_windows, **locals())
    sliding = _sliding(kernel_size, stride, padding, dilation, layout, pad_mode)
    spec = _reduce_spec(sliding, reduce, pad_value, footprint, skipna, min_count, q, ddof)
    check_flag("return_indices", return_indices)
    if not return_indices:
        return routing.call(ReduceWindows, spec, (image,), dtype, out, backend)
    if reduce not in ("min", "max"):
        raise ValueError(f'return_indices applies to reduce="min" and "max"; got reduce={reduce!r}')
    # First, since `out` may overwrite the image. An index has no gradient.
    source, wide = routing.without_gradient(image), arrays.own_dtype(image, dtypes.INT64)
    indices = routing.call(ReduceWindows, spec._replace(output=INDEX), (source,), wide, None, backend)
    return routing.call(ReduceWindows, spec, (image,), dtype, out, backend), indices


@routing.public()
def reduce_windows_grad(
    grad: Any,
    image: Any,
    kernel_size: Sizes | Window,
    reduce: str,
    *,
    stride: Sizes = 1,
    padding: Padding = 0,
    dilation: Sizes = 1,
    layout: str | None = None,
    pad_mode: str | Sequence[str] = "constant",
    pad_value: Any = None,
    footprint: Any = None,
    skipna: bool = False,
    min_count: int = 1,
    dtype: Any = None,
    out: Any = None,
    backend: str | None = None,
) -> Any:
    """The gradient of `reduce_windows` with respect to its image.

    Each window hands its gradient back to the taps that count: to all for a sum, in equal shares for a mean,
    and to the first of the best for a minimum or maximum. A window with too few taps hands nothing back. It
    uses no atomics, so the result is the same from run to run.

    Parameters
    ----------
    grad : array
        With respect to the result of `reduce_windows`, and of its shape.
    image : array
        What was reduced. A sum or a mean reads its values only under `skipna`.
    reduce : {"sum", "mean", "min", "max"}
        What was computed.
    kernel_size, stride, padding, dilation, layout, pad_mode, pad_value, footprint, skipna, min_count, backend
        As for `reduce_windows`. A tap in padding that is not constant goes back to the pixel that it shows.
    dtype : dtype, optional
        By default that of `out`, else of `grad`. Integers give what `numpy.sum` would, or for a mean float64.
    out : array, optional
        Receives the result. It may be strided, and overlap an input.

    Returns
    -------
    array
        Of the image's shape, and of the kind and on the device of `grad`.

    Examples
    --------
    >>> reduce_windows_grad([1.0, 2.0, 4.0], [1, 5, 5, 8], 2, "max").tolist()
    [0.0, 3.0, 0.0, 4.0]
    >>> reduce_windows_grad([1.0, 2.0, 4.0], [1, 5, 5, 8], 2, "mean").tolist()
    [0.5, 1.5, 3.0, 2.0]
    """
    sliding = _sliding(kernel_size, stride, padding, dilation, layout, pad_mode)
    check_choice("reduce", reduce, DIFFERENTIABLE)
    spec = _reduce_spec(sliding, reduce, pad_value, footprint, skipna, min_count, None, 0)
    return routing.call(ReduceWindowsGrad, spec, (grad, image), dtype, out, backend)


@routing.public(array_at=1)
def map_windows(
    func: Callable[..., Any],
    image: Any,
    kernel_size: Sizes | Window | ByName,
    *,
    stride: Sizes | ByName = 1,
    padding: Padding | ByName = 0,
    dilation: Sizes | ByName = 1,
    layout: str | None = None,
    pad_mode: str | Sequence[str] | ByName = "constant",
    pad_value: Any = 0,
    operands: Sequence[Any] = (),
    dtype: Any = None,
    out: Any = None,
    backend: str | None = None,
) -> Any:
    """Calls a plain Python function on each window of each channel, compiled into a vectorised kernel.

    Parameters
    ----------
    func : callable
        ``func(window, *operand_values)`` returns a number, or a tuple of numbers. The window acts as a
        read-only NumPy array. Indexing, loops, branches, arithmetic, the common ufuncs and NumPy's reductions
        run on vectors and on a GPU. Whatever else ``numba.njit`` compiles runs on the CPU, more slowly.
    image : array, or tuple of arrays
        With a tuple of images of one shape, `func` gets a window of each.
    kernel_size, stride, padding, dilation, layout, pad_value, backend
        As for `im2col`. With an ``xarray.DataArray``, `kernel_size` and the options that go by axis may be
        dicts by dimension name. The window's axes are then in the dict's order, and the result a DataArray.
    pad_mode : str or sequence of str
        As for `im2col`, or one for each spatial axis.
    operands : tuple of arrays or numbers
        They broadcast to the result, and `func` gets their values at its window.
    dtype : dtype, or tuple of them, optional
        By default that of `out`, else of what `func` returns. A cast to integers rounds and saturates.
    out : array, or tuple of them, optional
        Receives the result. It may be strided, and overlap an input.

    Returns
    -------
    array, or tuple of arrays
        In the image's layout, of its kind and on its device.

    Raises
    ------
    IndexError
        If `func` reads outside its window.
    TypeError
        If `func` cannot be compiled. The message has its line.

    Examples
    --------
    >>> map_windows(lambda w: w.max() - w.min(), [1, 5, 2, 8, 3], 3).tolist()
    [4, 6, 6]
    >>> def peak(w, least):
    ...     return w[0] < w[1] > w[2] and w[1] >= least
    >>> map_windows(peak, [1, 5, 2, 8, 3], 3, padding=1, operands=(6,)).tolist()
    [False, False, False, True, False]
    """
    if isinstance(kernel_size, dict):
        return xarray.map_windows(map_windows, **locals())
    has_several = type(image) is tuple and bool(image) and all(getattr(each, "ndim", 0) for each in image)
    given, numbers_given = list(image) if has_several else [image], []
    images = len(given)
    for index, operand in enumerate(as_operands(operands)):
        is_number = dispatch.is_number(operand := fixed(operand))
        numbers_given.append(
            as_number(f"operands[{index}]", operand[()] if type(operand) is np.ndarray else operand)
            if is_number
            else None
        )
        given += [operand] * (not is_number)
    sliding = _sliding(kernel_size, stride, padding, dilation, layout, pad_mode)
    spec = MapSpec(
        sliding, FunctionOfWindows.of(func), as_number("pad_value", pad_value), images, tuple(numbers_given)
    )
    counts = {len(each) for each in (out, dtype) if type(each) is tuple}
    if not counts:
        return routing.call(
            MapWindows, spec if out is None else spec._replace(outputs=0), given, dtype, out, backend
        )
    count = min(counts)
    if len(counts) > 1 or not count or not (out is None or type(out) is tuple):
        raise ValueError("out and dtype must each have one entry for each number that func returns")
    outs, wanted = (each if type(each) is tuple else (each,) * count for each in (out, dtype))
    given = _apart_from(outs[:-1], given)
    return tuple(
        routing.call(
            MapWindows, spec._replace(output=at, outputs=count), given, wanted[at], outs[at], backend
        )
        for at in range(count)
    )
