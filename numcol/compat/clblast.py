"""CLBlast's im2col, col2im and convgemm: flat buffers with offsets, written in place."""

import enum
import math
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

import numcol
from numcol.compat.buffers import Region, check_alike
from numcol.core import dtypes, indexmath
from numcol.core.window import integer
from numcol.runtime import arrays

__all__ = [
    "CLBlastError",
    "KernelMode",
    "StatusCode",
    "cblas_ccol2im",
    "cblas_cim2col",
    "cblas_dcol2im",
    "cblas_dim2col",
    "cblas_scol2im",
    "cblas_sim2col",
    "cblas_zcol2im",
    "cblas_zim2col",
    "col2im",
    "convgemm",
    "im2col",
]

_PRECISIONS = {
    "h": np.dtype(np.float16),
    "s": np.dtype(np.float32),
    "d": np.dtype(np.float64),
    "c": np.dtype(np.complex64),
    "z": np.dtype(np.complex128),
}


class KernelMode(enum.IntEnum):
    """Whether a kernel's taps run forwards, or backwards as under ``flip=True``."""

    CROSS_CORRELATION = 151
    CONVOLUTION = 152


class StatusCode(enum.IntEnum):
    """Why a call was refused, by CLBlast's name and number."""

    kInvalidDimension = -1017
    kInsufficientMemoryA = -1011
    kInsufficientMemoryB = -1010
    kInsufficientMemoryC = -1009
    kInvalidBatchCount = -2049


class CLBlastError(ValueError):
    """An error for which CLBlast has a status code.

    Attributes
    ----------
    status : StatusCode
    """

    def __init__(self, status: StatusCode, message: str) -> None:
        super().__init__(status, message)  # both, so that it survives pickling
        self.status = StatusCode(status)

    def __str__(self) -> str:
        return f"{self.status.name} ({self.status.value}): {self.args[1]}"


_STATUS_WHEN_SHORT = {
    "im": StatusCode.kInsufficientMemoryA,
    "col": StatusCode.kInsufficientMemoryB,
    "kernel": StatusCode.kInsufficientMemoryB,
    "result": StatusCode.kInsufficientMemoryC,
}


def _count(name: str, value: Any, status: StatusCode = StatusCode.kInvalidDimension) -> int:
    number = integer(name, value)
    if number < 1:
        raise CLBlastError(status, f"{name} must be at least 1; got {number}")
    return number


def _flips(kernel_mode: Any) -> bool:
    mode = integer("kernel_mode", kernel_mode)
    if mode not in (KernelMode.CROSS_CORRELATION, KernelMode.CONVOLUTION):
        raise ValueError(f"kernel_mode must be CROSS_CORRELATION (151) or CONVOLUTION (152); got {mode}")
    return mode == KernelMode.CONVOLUTION


def _pads_and_windows(size: int, kernel: int, pad: int, stride: int, dilation: int) -> tuple[Any, int]:
    """A kernel larger than the padded axis gets the further zeros that its one window needs."""
    after = max(pad, indexmath.span(kernel, dilation) - size - pad)
    return (pad, after), indexmath.window_count(pad + size + after, kernel, stride, dilation)


class _Geometry(NamedTuple):
    image: tuple[int, int, int]
    kernel: tuple[int, int]
    windows: tuple[int, int]
    options: dict[str, Any]  # the keywords that numcol's three functions share

    @property
    def columns(self) -> tuple[int, int]:
        return self.image[0] * math.prod(self.kernel), math.prod(self.windows)


def _geometry(
    channels: int, height: int, width: int, kernel_h: int, kernel_w: int, pad_h: int, pad_w: int,
    stride_h: int, stride_w: int, dilation_h: int, dilation_w: int, kernel_mode: int,
) -> _Geometry:  # fmt: skip
    image = _count("channels", channels), _count("height", height), _count("width", width)
    kernel = _count("kernel_h", kernel_h), _count("kernel_w", kernel_w)
    pads = integer("pad_h", pad_h, 0), integer("pad_w", pad_w, 0)
    stride = _count("stride_h", stride_h), _count("stride_w", stride_w)
    dilation = _count("dilation_h", dilation_h), _count("dilation_w", dilation_w)
    (rows, down), (columns, across) = map(_pads_and_windows, image[1:], kernel, pads, stride, dilation)
    options = {"stride": stride, "padding": (rows, columns), "dilation": dilation}
    return _Geometry(image, kernel, (down, across), options | {"flip": _flips(kernel_mode)})


def _views(*regions: Region) -> list[Any]:
    first = regions[0]
    if dtypes.native(first.array.dtype) not in _PRECISIONS.values():
        names = ", ".join(map(str, _PRECISIONS.values()))
        raise TypeError(f"{first.name} must have one of the dtypes {names}; got {first.array.dtype}")
    check_alike({region.name: region.array for region in regions})
    for region in regions:
        if region.capacity < region.stop:
            raise CLBlastError(
                _STATUS_WHEN_SHORT[region.name],
                f"{region.name} must have at least {region.stop} elements, for shape {region.shape} at "
                f"offset {region.start}; got {region.capacity}",
            )
    return [region.view() for region in regions]


def im2col(
    channels: int, height: int, width: int, kernel_h: int, kernel_w: int, pad_h: int, pad_w: int,
    stride_h: int, stride_w: int, dilation_h: int, dilation_w: int,
    im: Any, im_offset: int, col: Any, col_offset: int,
    *, kernel_mode: int = KernelMode.CROSS_CORRELATION, backend: str | None = None,
) -> None:  # fmt: skip
    """Overwrites `col` with the sliding windows of `im`.

    Parameters
    ----------
    channels, height, width, kernel_h, kernel_w : int
        The sizes of the image and of the kernel.
    pad_h, pad_w : int
        Zeros on both sides of each axis. A kernel larger than the padded axis gives one window, with zeros
        past the edge.
    stride_h, stride_w, dilation_h, dilation_w : int
        The steps between windows, and between taps.
    im, col : array
        Contiguous NumPy, PyTorch, CuPy or Numba device arrays of any shape, read as flat, on one device. They
        share one dtype: float16, float32, float64, complex64 or complex128. `im` holds (channels, height,
        width), and `col` (channels, kernel_h, kernel_w, windows down, windows across).
    im_offset, col_offset : int
        Where in the buffers those start, in elements. Nothing outside them is touched.
    kernel_mode : KernelMode
        ``CONVOLUTION`` reverses the taps.
    backend : {"auto", "cpu", "cuda", "simulator"}, optional
        As for `numcol.im2col`.

    Raises
    ------
    CLBlastError
        For a size, stride or dilation under 1, or a buffer that is too short. Like any other error, it comes
        before anything is written.

    Examples
    --------
    >>> col = np.zeros(5, np.float32)
    >>> im2col(1, 1, 3, 1, 2, 0, 0, 1, 1, 1, 1, np.float32([1, 2, 3]), 0, col, 1)
    >>> col.tolist()
    [0.0, 1.0, 2.0, 2.0, 3.0]
    """
    geometry = _geometry(
        channels, height, width, kernel_h, kernel_w, pad_h, pad_w, stride_h, stride_w, dilation_h, dilation_w,
        kernel_mode,
    )  # fmt: skip
    image, columns = _views(
        Region("im", im, im_offset, geometry.image),
        Region("col", col, col_offset, geometry.columns, written=True),
    )
    numcol.im2col(image, geometry.kernel, layout="CHW", out=columns, backend=backend, **geometry.options)


def col2im(
    channels: int, height: int, width: int, kernel_h: int, kernel_w: int, pad_h: int, pad_w: int,
    stride_h: int, stride_w: int, dilation_h: int, dilation_w: int,
    col: Any, col_offset: int, im: Any, im_offset: int,
    *, kernel_mode: int = KernelMode.CROSS_CORRELATION, backend: str | None = None,
) -> None:  # fmt: skip
    """Adds each entry of `col` to the pixel of `im` that `im2col` would take it from.

    The parameters and the errors are those of `im2col`, with the columns first. Zero `im` beforehand to get
    the plain sum.

    Examples
    --------
    >>> im = np.float32([10, 10, 10])
    >>> col2im(1, 1, 3, 1, 2, 0, 0, 1, 1, 1, 1, np.ones(4, np.float32), 0, im, 0)
    >>> im.tolist()
    [11.0, 12.0, 11.0]
    """
    geometry = _geometry(
        channels, height, width, kernel_h, kernel_w, pad_h, pad_w, stride_h, stride_w, dilation_h, dilation_w,
        kernel_mode,
    )  # fmt: skip
    image, columns = _views(
        Region("im", im, im_offset, geometry.image, written=True),
        Region("col", col, col_offset, geometry.columns),
    )
    numcol.col2im(
        columns, geometry.image, geometry.kernel, layout="CHW", out=image, accumulate=True, backend=backend,
        **geometry.options,
    )  # fmt: skip


def convgemm(
    channels: int, height: int, width: int, kernel_h: int, kernel_w: int, pad_h: int, pad_w: int,
    stride_h: int, stride_w: int, dilation_h: int, dilation_w: int, num_kernels: int, batch_count: int,
    im: Any, im_offset: int, kernel: Any, kernel_offset: int, result: Any, result_offset: int,
    *, kernel_mode: int = KernelMode.CROSS_CORRELATION, backend: str | None = None,
) -> None:  # fmt: skip
    """Overwrites `result` with the convolution of a batch of images.

    Parameters
    ----------
    channels, height, width, kernel_h, kernel_w, pad_h, pad_w, stride_h, stride_w, dilation_h, dilation_w
        As for `im2col`.
    num_kernels, batch_count : int
        How many filters, and how many images.
    im, kernel, result : array
        Buffers, as for `im2col`. They hold (batch_count, channels, height, width), (num_kernels, channels,
        kernel_h, kernel_w) and (batch_count, num_kernels, windows down, windows across).
    im_offset, kernel_offset, result_offset, kernel_mode, backend
        As for `im2col`.

    Raises
    ------
    CLBlastError
        As `im2col` does, and where there are no images (checked first) or no kernels.

    Examples
    --------
    >>> im, kernel, result = np.float32([1, 2, 3]), np.float32([1, 10]), np.empty(2, np.float32)
    >>> convgemm(1, 1, 3, 1, 2, 0, 0, 1, 1, 1, 1, 1, 1, im, 0, kernel, 0, result, 0)
    >>> result.tolist()
    [21.0, 32.0]
    """
    batch = _count("batch_count", batch_count, StatusCode.kInvalidBatchCount)
    filters = _count("num_kernels", num_kernels)
    geometry = _geometry(
        channels, height, width, kernel_h, kernel_w, pad_h, pad_w, stride_h, stride_w, dilation_h, dilation_w,
        kernel_mode,
    )  # fmt: skip
    image, weight, out = _views(
        Region("im", im, im_offset, (batch, *geometry.image)),
        Region("kernel", kernel, kernel_offset, (filters, geometry.image[0], *geometry.kernel)),
        Region("result", result, result_offset, (batch, filters, *geometry.windows), written=True),
    )
    numcol.conv(image, weight, out=out, backend=backend, **geometry.options)


def _netlib_pair(letter: str) -> tuple[Callable[..., None], Callable[..., None]]:
    """`im2col` and `col2im` for one precision, without offsets."""
    precision = _PRECISIONS[letter]

    def check_precision(im: Any) -> None:
        if dtypes.native(dtype := arrays.view(im, "im").dtype) != precision:
            raise TypeError(f"im must have dtype {precision}, which {letter!r} stands for; got {dtype}")

    def to_columns(
        channels: int, height: int, width: int, kernel_h: int, kernel_w: int, pad_h: int, pad_w: int,
        stride_h: int, stride_w: int, dilation_h: int, dilation_w: int, im: Any, col: Any,
        *, kernel_mode: int = KernelMode.CROSS_CORRELATION, backend: str | None = None,
    ) -> None:  # fmt: skip
        check_precision(im)
        im2col(
            channels, height, width, kernel_h, kernel_w, pad_h, pad_w, stride_h, stride_w, dilation_h,
            dilation_w, im, 0, col, 0, kernel_mode=kernel_mode, backend=backend,
        )  # fmt: skip

    def to_image(
        channels: int, height: int, width: int, kernel_h: int, kernel_w: int, pad_h: int, pad_w: int,
        stride_h: int, stride_w: int, dilation_h: int, dilation_w: int, col: Any, im: Any,
        *, kernel_mode: int = KernelMode.CROSS_CORRELATION, backend: str | None = None,
    ) -> None:  # fmt: skip
        check_precision(im)
        col2im(
            channels, height, width, kernel_h, kernel_w, pad_h, pad_w, stride_h, stride_w, dilation_h,
            dilation_w, col, 0, im, 0, kernel_mode=kernel_mode, backend=backend,
        )  # fmt: skip

    for function, name in (to_columns, "im2col"), (to_image, "col2im"):
        function.__name__ = function.__qualname__ = f"cblas_{letter}{name}"
        function.__doc__ = f"`{name}` on {precision} buffers, each from its first element."
    return to_columns, to_image


cblas_sim2col, cblas_scol2im = _netlib_pair("s")
cblas_dim2col, cblas_dcol2im = _netlib_pair("d")
cblas_cim2col, cblas_ccol2im = _netlib_pair("c")
cblas_zim2col, cblas_zcol2im = _netlib_pair("z")
