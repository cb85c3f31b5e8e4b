"""Composable Kernel's image to column, column to image and grouped convolution, in its layouts."""

from collections.abc import Collection
from typing import Any

import numpy as np

import numcol
from numcol.compat.buffers import check_alike, writable
from numcol.compat.element_ops import (
    add_clamp,
    add_relu,
    add_relu_add,
    as_epilogue,
    bilinear,
    scale,
    scale_add,
    scale_add_scale_add_relu,
)
from numcol.core import dtypes
from numcol.core.errors import check_choice
from numcol.core.window import Sizes, integers, per_axis
from numcol.runtime import arrays
from numcol.runtime.arrays import Array

__all__ = [
    "add_clamp",
    "add_relu",
    "add_relu_add",
    "bilinear",
    "column_to_image",
    "grouped_conv_fwd",
    "host_col2im",
    "image_to_column",
    "scale",
    "scale_add",
    "scale_add_scale_add_relu",
]

_SPATIAL = "W", "HW", "DHW"
_ORDERS = {
    layout.format(axes): order
    for layout, order in (("GN{}C", "G (N L) (K C)"), ("N{}GC", "(N L) G (K C)"))
    for axes in _SPATIAL
}
_WEIGHT_LAYOUTS = {
    layout.format(axes): f"GO{axes}I" for layout in ("GN{}C", "N{}GC", "NGC{}") for axes in _SPATIAL
}


def _rank(layout: str, choices: Collection[str]) -> int:
    return len(check_choice("layout", layout, choices)) - len("GNC")


def _sizes(name: str, value: Sizes, least: int, rank: int) -> tuple[int, ...]:
    return per_axis(name, integers(name, value, least), rank)


def _window(rank: int, strides: Sizes, dilations: Sizes, left: Sizes, right: Sizes) -> dict[str, Any]:
    """Composable Kernel's arguments for a window, as numcol's keywords."""
    pads = _sizes("left_pads", left, 0, rank), _sizes("right_pads", right, 0, rank)
    return {
        "stride": _sizes("strides", strides, 1, rank),
        "dilation": _sizes("dilations", dilations, 1, rank),
        "padding": tuple(zip(*pads, strict=True)),
    }


def _check_tensors(**tensors: Array) -> None:
    for name, tensor in tensors.items():
        if 0 in tensor.shape:
            raise ValueError(f"{name} must have no axis of length 0; got shape {tensor.shape}")
    check_alike(tensors)


def image_to_column(
    image: Any, filter_lengths: Sizes, strides: Sizes, dilations: Sizes, left_pads: Sizes, right_pads: Sizes,
    *, layout: str, out: Any = None, backend: str | None = None,
) -> Any:  # fmt: skip
    """Cuts a batch of grouped images into a matrix with one row for each window.

    Parameters
    ----------
    image : array
        Any that `numcol.im2col` takes, with no axis of length 0.
    filter_lengths, strides, dilations, left_pads, right_pads : sequence of int
        One for each spatial axis, or one integer for all.
    layout : {"GNHWC", "NHWGC"}
        Or either with ``W`` or ``DHW`` for ``HW``. C counts the channels of one group.
    out : array, optional
        Receives the result.
    backend : {"auto", "cpu", "cuda", "simulator"}, optional
        As for `numcol.im2col`.

    Returns
    -------
    array
        (G, M, taps * C) for ``"GNHWC"`` and (M, G, taps * C) for ``"NHWGC"``, where M is N times the windows
        of an image. In a row, the channels of a tap lie together.

    Examples
    --------
    >>> image = np.float32([1, 2, 3]).reshape(1, 1, 3, 1)
    >>> image_to_column(image, [2], [1], [1], [1], [0], layout="GNWC").tolist()
    [[[0.0, 1.0], [1.0, 2.0], [2.0, 3.0]]]
    """
    rank = _rank(layout, _ORDERS)
    _check_tensors(image=arrays.view(image, "image"))
    return numcol.im2col(
        image, _sizes("filter_lengths", filter_lengths, 1, rank), layout=layout, order=_ORDERS[layout],
        out=out, backend=backend, **_window(rank, strides, dilations, left_pads, right_pads),
    )  # fmt: skip


def column_to_image(
    columns: Any, image: Any, filter_lengths: Sizes, strides: Sizes, dilations: Sizes, left_pads: Sizes,
    right_pads: Sizes, *, layout: str, backend: str | None = None,
) -> Any:  # fmt: skip
    """Adds each entry of `columns` to the pixel of `image` that `image_to_column` would take it from.

    Parameters
    ----------
    columns : array
        Shaped as `image_to_column` returns them.
    image : array
        Written in place. It has the dtype and the device of `columns`; integer sums saturate.
    filter_lengths, strides, dilations, left_pads, right_pads, layout, backend
        As for `image_to_column`.

    Returns
    -------
    array
        `image`.

    Examples
    --------
    >>> columns, image = np.ones((1, 2, 2), np.float32), np.full((1, 1, 3, 1), 10, np.float32)
    >>> column_to_image(columns, image, [2], [1], [1], [0], [0], layout="GNWC").ravel().tolist()
    [11.0, 12.0, 11.0]
    """
    rank, target = _rank(layout, _ORDERS), writable(image, "image")
    _check_tensors(columns=arrays.view(columns, "columns"), image=target)
    return numcol.col2im(
        columns, target.shape, _sizes("filter_lengths", filter_lengths, 1, rank), layout=layout,
        order=_ORDERS[layout], out=image, accumulate=True, backend=backend,
        **_window(rank, strides, dilations, left_pads, right_pads),
    )  # fmt: skip


def grouped_conv_fwd(
    image: Any, weight: Any, strides: Sizes, dilations: Sizes, left_pads: Sizes, right_pads: Sizes,
    *, layout: str, ds: tuple[Any, ...] = (), element_op: Any = None, compute_dtype: Any = None,
    dtype: Any = None, out: Any = None, backend: str | None = None,
) -> Any:  # fmt: skip
    """A grouped forward convolution, with an element-wise operation on its result.

    Parameters
    ----------
    image, weight : array
        Of one dtype, on one device. The weight is ``(G, K, *filter_lengths, C)`` in every layout, where K
        and C count the filters and the channels of one group.
    strides, dilations, left_pads, right_pads, backend
        As for `image_to_column`.
    layout : {"GNHWC", "NHWGC", "NGCHW"}
        Or any of them with ``W`` or ``DHW`` for ``HW``.
    ds : tuple of arrays or numbers
        The D tensors. Each broadcasts to the result.
    element_op : callable, optional
        ``element_op(value, *d_values)``: one of this module's, or any epilogue of `numcol.conv`.
    compute_dtype : str, optional
        ``"f8"`` rounds both inputs to ``float8_e4m3fnuz``: unscaled, to nearest even, saturating at 240, with
        infinity becoming NaN. The formats of `numcol.conv` work too.
    dtype, out : optional
        As for `numcol.conv`. Without them, int8 inputs give int32.

    Returns
    -------
    array
        In the image's layout, with K for C.

    Examples
    --------
    >>> image, weight = np.float32([1, 2, 3]).reshape(1, 1, 3, 1), np.ones((1, 1, 2, 1), np.float32)
    >>> result = grouped_conv_fwd(image, weight, [1], [1], [0], [1], layout="GNWC", element_op=scale(10))
    >>> result.ravel().tolist()
    [30.0, 50.0, 30.0]
    """
    rank = _rank(layout, _WEIGHT_LAYOUTS)
    _check_tensors(image=arrays.view(image, "image"), weight=arrays.view(weight, "weight"))
    if not isinstance(ds, tuple | list):
        raise TypeError(f"ds must be a tuple, such as (bias,); got {type(ds).__name__}")
    if ds and element_op is None:
        raise ValueError("ds need an element_op that is a function of them; got element_op=None")
    if isinstance(compute_dtype, str) and compute_dtype == "f8":
        compute_dtype = "float8_e4m3fnuz"
    epilogue, operands = as_epilogue(element_op, tuple(ds))
    return numcol.conv(
        image, weight, layout=layout, weight_layout=_WEIGHT_LAYOUTS[layout], epilogue=epilogue,
        operands=operands, compute_dtype=compute_dtype, dtype=dtype, out=out, backend=backend,
        **_window(rank, strides, dilations, left_pads, right_pads),
    )  # fmt: skip


def host_col2im(
    in_eb: Any, in_nchw: Any, filter_sizes: Sizes, output_sizes: Sizes, strides: Sizes, dilations: Sizes,
    left_pads: Sizes, right_pads: Sizes, *, backend: str | None = None,
) -> None:  # fmt: skip
    """Overwrites an image with the sum of its columns, added in float64 and rounded once.

    Parameters
    ----------
    in_eb : array
        The columns, (C * Y * X, N * Ho * Wo).
    in_nchw : array
        The image, of the same dtype and on the same device.
    filter_sizes, output_sizes : pair of int
        (Y, X) and (Ho, Wo). The latter must be what the other arguments give.
    strides, dilations, left_pads, right_pads, backend
        As for `image_to_column`.

    Examples
    --------
    >>> image = np.empty((1, 1, 1, 3), np.float32)
    >>> host_col2im(np.ones((2, 2), np.float32), image, [1, 2], [1, 2], [1, 1], [1, 1], [0, 0], [0, 0])
    >>> image.ravel().tolist()
    [1.0, 2.0, 1.0]
    """
    target = writable(in_nchw, "in_nchw")
    _check_tensors(in_eb=arrays.view(in_eb, "in_eb"), in_nchw=target)
    if len(target.shape) != len("NCHW"):
        raise ValueError(f"in_nchw must have the 4 axes NCHW; got shape {target.shape}")
    window = numcol.Window(
        _sizes("filter_sizes", filter_sizes, 1, 2), **_window(2, strides, dilations, left_pads, right_pads)
    )
    given, windows = _sizes("output_sizes", output_sizes, 1, 2), window.output_size(target.shape[2:])
    if given != windows:
        raise ValueError(f"output_sizes must be {windows}, as the other arguments give; got {given}")
    wide = np.complex128 if dtypes.is_complex(dtypes.native(target.dtype)) else np.float64
    sums = numcol.col2im(in_eb, target.shape, window, order="(C K) (N L)", dtype=wide, backend=backend)
    # A window of one tap only casts, and does so on any device.
    numcol.col2im(sums, target.shape, (1, 1), order="N (C K) *L", out=in_nchw, backend=backend)
