"""Separable convolution: the public function."""

from typing import Any

from numcol.core.arguments import as_number, check_flag, check_options, is_plain
from numcol.core.pad_modes import PadMode
from numcol.core.window import ByName, Padding, Sizes, checked_window
from numcol.interop import filters, routing, xarray
from numcol.ops.conv.spec import as_epilogue, as_operands
from numcol.ops.separable.operation import Separable
from numcol.ops.separable.spec import Options, SeparableSpec


@routing.public()
def conv_separable(
    image: Any,
    weights: Any,
    *,
    stride: Sizes | ByName = 1,
    padding: Padding | ByName = 0,
    dilation: Sizes | ByName = 1,
    layout: str | None = None,
    pad_mode: PadMode | ByName = "constant",
    pad_value: Any = 0,
    flip: bool = False,
    epilogue: Any = None,
    operands: tuple[Any, ...] = (),
    fastmath: bool = False,
    dtype: Any = None,
    out: Any = None,
    backend: str | None = None,
) -> Any:
    """Filters each channel with one 1-D filter along each spatial axis, as for a Gaussian blur.

    The result is that of `conv` with the filters' outer product, rounded once. It costs the sum of their
    lengths for each pixel, not the product.

    Parameters
    ----------
    image : array
        NumPy (or what ``numpy.asarray`` takes), PyTorch, CuPy, JAX, Numba or Dask.
    weights : sequence of 1-D arrays or None
        One for each spatial axis. None is the filter ``[1]``. They need not be on the image's device.
        With an ``xarray.DataArray``, this and the options that go by axis may be dicts by dimension name,
        for a DataArray result.
    stride, padding, dilation
        As for `Window`.
    layout : str, optional
        As for `im2col`. By default all spatial, or ``NC...`` for an image with two axes more than `weights`.
    pad_mode : {"constant", "edge", "reflect", "symmetric", "wrap"}, or one for each spatial axis
        As for ``numpy.pad``.
    pad_value : number
        Of constant padding.
    flip, epilogue, operands
        As for `conv`.
    fastmath : bool
        Allows the FFT, which pays from some hundreds of taps on. See `conv` for its accuracy.
    dtype : dtype, optional
        By default that of `out`, else as for `conv`: float64 weights make the sums float64, at half the
        speed of float32. Integer results round to nearest, and saturate.
    out, backend
        As for `conv`.

    Returns
    -------
    array
        `out`, or a new array of the image's kind, device and layout.

    Examples
    --------
    >>> import numpy as np
    >>> photo = np.zeros((3, 5, 3), np.uint8)
    >>> photo[1, 2] = 160
    >>> blur = np.float32([0.25, 0.5, 0.25])
    >>> conv_separable(photo, (blur, blur), padding="same", layout="HWC", dtype=np.uint8)[..., 0].tolist()
    [[0, 10, 20, 10, 0], [0, 20, 40, 20, 0], [0, 10, 20, 10, 0]]
    """
    if isinstance(weights, dict):
        return xarray.conv_separable(conv_separable, **locals())
    window: Any = stride, padding, dilation
    if not is_plain(window):
        window = checked_window(1, *window)[1:]
    pad_mode = check_options(layout, None, pad_mode, flip)
    if type(fastmath) is not bool:
        check_flag("fastmath", fastmath)
    taps, starts, lengths = filters.joined(weights)
    options = Options._make((*window, layout, pad_mode, as_number("pad_value", pad_value), flip, fastmath))
    spec = SeparableSpec(starts, lengths, options, as_epilogue(epilogue))
    return routing.call(Separable, spec, (image, taps, None, *as_operands(operands)), dtype, out, backend)
