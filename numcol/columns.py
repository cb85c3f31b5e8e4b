"""im2col and col2im: the public functions."""

from typing import Any

from numcol.core import dtypes
from numcol.core.arguments import as_number, check_flag, check_options, whole_shape
from numcol.core.errors import check_choice
from numcol.core.pad_modes import PadMode
from numcol.core.window import Padding, Sizes
from numcol.interop import routing
from numcol.ops.columns.geometry import Windows
from numcol.ops.columns.operation import Col2im, Col2imSpec, Im2col, Im2colSpec
from numcol.ops.places.operation import Col2imAt, Im2colAt
from numcol.window import Window, window_spec

_record = tuple.__new__  # half the time of a NamedTuple's constructor


@routing.public()
def im2col(
    image: Any,
    kernel_size: Sizes | Window,
    *,
    stride: Sizes = 1,
    padding: Padding = 0,
    dilation: Sizes = 1,
    layout: str | None = None,
    order: str | None = None,
    pad_mode: PadMode = "constant",
    pad_value: Any = 0,
    flip: bool = False,
    at: Any = None,
    out: Any = None,
    backend: str | None = None,
) -> Any:
    """Cuts an image into sliding windows.

    Parameters
    ----------
    image : array
        NumPy (or what ``numpy.asarray`` takes), PyTorch, CuPy, JAX or a Numba device array, of any numeric
        dtype, with 1 to 6 spatial axes. A Dask array gives a lazy result.
    kernel_size : int, sequence of int or Window
        Taps along each spatial axis.
    stride, padding, dilation
        As for `Window`.
    layout : str, optional
        One capital letter for each axis: ``N`` batch, ``G`` group, ``C`` channel, any other spatial.
        By default the image is all spatial, or ``NC...`` if it has two axes more than the window.
    order : str, optional
        The axes of the result, from ``N``, ``G``, ``C``, ``K`` (taps) and ``L`` (windows). Parentheses merge
        axes; ``*K`` and ``*L`` keep one for each spatial axis. By default ``"N G (C K) L"``, or
        ``"N G L (K C)"`` where the layout ends in ``C``, less the letters that the layout lacks.
    pad_mode : {"constant", "edge", "reflect", "symmetric", "wrap"}, or a sequence of them
        As for ``numpy.pad``; one for all spatial axes, or one for each.
    pad_value : number
        What a tap holds outside any ``"constant"`` axis. The image's dtype must be able to hold it.
    flip : bool
        Reverses the taps along every axis.
    at : array of int, optional
        Puts the windows at chosen places, in place of `stride` and `padding`: shape (L, n) for n spatial
        axes, or (N, L, n) for places of each image's own. A place is the pixel at which a window starts.
        Places may repeat, and may lie outside the image, where `pad_mode` supplies the taps. ``*L`` is then
        one axis. `at` may be on any device; the image must be in memory.
    out : array, optional
        Receives the result. It has the image's dtype and device; it may be strided, and overlap the image.
    backend : {"auto", "cpu", "cuda", "simulator"}, optional
        By default that of `use_backend`, then ``NUMCOL_BACKEND``, then the one where the data is.

    Returns
    -------
    array
        `out`, or a new array of the image's kind, dtype and device. An (N, C, H, W) image gives
        (N, C * kh * kw, windows).

    Examples
    --------
    >>> im2col([1, 2, 3], 3, padding=1, pad_mode="edge", order="L K").tolist()
    [[1, 1, 2], [1, 2, 3], [2, 3, 3]]
    >>> import numpy as np
    >>> im2col(np.zeros((8, 3, 32, 32)), 4, stride=4).shape
    (8, 48, 64)
    >>> im2col([1, 2, 3, 4], 2, at=[[2], [-1], [2]], order="L K").tolist()
    [[3, 4], [0, 1], [3, 4]]
    """
    window = window_spec(kernel_size, stride, padding, dilation)
    pad_mode = check_options(layout, order, pad_mode, flip)
    windows = _record(Windows, (*window, layout, order, pad_mode, flip))
    spec = _record(Im2colSpec, (as_number("pad_value", pad_value), windows))
    if at is not None:
        return routing.call(Im2colAt, spec, (image, at), None, out, backend)
    return routing.call(Im2col, spec, (image,), None, out, backend)


@routing.public()
def col2im(
    cols: Any,
    image_shape: Sizes,
    kernel_size: Sizes | Window,
    *,
    stride: Sizes = 1,
    padding: Padding = 0,
    dilation: Sizes = 1,
    layout: str | None = None,
    order: str | None = None,
    pad_mode: PadMode = "constant",
    flip: bool = False,
    reduce: str = "sum",
    weights: Any = None,
    fill_value: Any = 0,
    at: Any = None,
    dtype: Any = None,
    out: Any = None,
    accumulate: bool = False,
    backend: str | None = None,
) -> Any:
    """Puts sliding windows back into an image.

    The result is the same from run to run, and for any number of threads.

    Parameters
    ----------
    cols : array
        Columns, shaped as `im2col` returns them for the same arguments. A Dask array gives a lazy result.
    image_shape : sequence of int
        The image's whole shape, with its batch and channel axes.
    kernel_size, stride, padding, dilation, layout, order, pad_mode, flip, at, backend
        As for `im2col`. Under a `pad_mode` other than ``"constant"``, a padded tap goes back to the pixel
        that it came from.
    reduce : {"sum", "mean", "max", "min"}
        How the taps on a pixel combine. ``"sum"`` is the adjoint of `im2col`; the others invert it.
    weights : array or {"hann", "gaussian"}, optional
        One real number for each tap, in the window's shape and in the order of the taps in `cols`. It scales
        the taps under ``"sum"``, and makes ``"mean"`` a weighted mean.
    fill_value : number
        For a pixel that no window covers, or whose weights sum to zero. Under ``"sum"`` those get 0.
    dtype : dtype, optional
        By default that of `out`, else what NumPy's reduction gives. Floats under 32 bits accumulate in
        float32 and round once. A cast to integers rounds to nearest and saturates.
    out : array, optional
        Receives the result. It may be strided, and overlap `cols`.
    accumulate : bool
        Adds the result to `out`.

    Returns
    -------
    array
        `out`, or a new array of shape `image_shape`, of the kind of `cols` and on its device.

    Examples
    --------
    >>> import numpy as np
    >>> image = np.arange(1, 10).reshape(3, 3)
    >>> cols = im2col(image, 2)
    >>> col2im(cols, image.shape, 2).tolist()
    [[1, 4, 3], [8, 20, 12], [7, 16, 9]]
    >>> np.array_equal(col2im(cols, image.shape, 2, reduce="mean"), image)
    True
    """
    window = window_spec(kernel_size, stride, padding, dilation)
    pad_mode = check_options(layout, order, pad_mode, flip)
    if type(reduce) is not str:
        check_choice("reduce", reduce, dtypes.REDUCTIONS)
    if accumulate is not False:
        check_flag("accumulate", accumulate)
        if accumulate and out is None:
            raise ValueError("accumulate=True adds to out, so it needs one; got out=None")
    windows = _record(Windows, (*window, layout, order, pad_mode, flip))
    shape = whole_shape("image_shape", image_shape)
    taper, given = (
        (weights, (cols,)) if weights is None or isinstance(weights, str) else (None, (cols, weights))
    )
    fill = 0 if reduce == "sum" else as_number("fill_value", fill_value)
    spec = _record(Col2imSpec, (shape, reduce, windows, taper, fill, bool(accumulate)))
    if at is not None:
        return routing.call(Col2imAt, spec, (cols, at, *given[1:]), dtype, out, backend)
    return routing.call(Col2im, spec, given, dtype, out, backend)
