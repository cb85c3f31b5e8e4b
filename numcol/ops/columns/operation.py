"""im2col and col2im with their arguments checked, for one shape and dtype. Each keeps its kernels."""

import contextlib
import functools
import math
from typing import Any

import numpy as np

from numcol.core import dtypes, indexmath
from numcol.core.arguments import WindowKey, keyed_window
from numcol.core.dtypes import Reduction
from numcol.core.errors import check_choice
from numcol.core.window import Window
from numcol.ops.columns.geometry import Geometry
from numcol.ops.columns.plan import Kernel
from numcol.runtime.selector import Backend

Strides = tuple[int, ...]


class Operation:
    """What `dispatch.run` needs to know of a call."""

    shape: tuple[int, ...]  # of the result
    dtype: np.dtype
    accumulate = False

    def __init__(self) -> None:
        self.kernels: dict[tuple[Any, ...], Kernel] = {}

    def build(
        self, backend: Backend, source: Strides, target: Strides, alignment: int, device: int
    ) -> Kernel:
        raise NotImplementedError


class Im2col(Operation):
    def __init__(self, geometry: Geometry, dtype: np.dtype, pad: bytes) -> None:
        super().__init__()
        self.geometry, self.pad = geometry, pad
        self.shape, self.dtype = geometry.cols_shape, dtype

    def build(
        self, backend: Backend, source: Strides, target: Strides, alignment: int, device: int
    ) -> Kernel:
        plan = self.geometry.plan(source, target, self.dtype.itemsize, self.dtype.itemsize)
        return backend.im2col(plan, self.pad, alignment, device)


class Col2im(Operation):
    def __init__(self, geometry: Geometry, reduction: Reduction, fill: bytes) -> None:
        """`reduction` names the arrays' own dtypes, which may be complex; kernels get their real parts."""
        super().__init__()
        source, result = reduction.source, reduction.result
        self.geometry, self.shape, self.dtype = geometry, geometry.image_shape, result
        self.accumulate, self.complex_source = reduction.accumulate, dtypes.is_complex(source)
        real = reduction._replace(source=dtypes.real_part(source), result=dtypes.real_part(result))
        self.reduction = real.with_overlap(geometry.overlap)
        part = self.reduction.result.itemsize
        self.fills = [fill[start : start + part] for start in range(0, len(fill), part)]
        # The halves of complex numbers go in one pass if they are treated alike.
        self.parts = 2 if self.complex_source and self.fills[0] == self.fills[1] else 1
        self.weight_repeats = geometry.weight_repeats(self.parts)

    def build(
        self, backend: Backend, source: Strides, target: Strides, alignment: int, device: int
    ) -> Kernel:
        reduction = self.reduction
        pixel_bytes, cols_bytes = reduction.result.itemsize, reduction.source.itemsize
        weight_bytes = reduction.accumulator.itemsize if reduction.weighted else 0
        plan = self.geometry.plan(target, source, pixel_bytes, cols_bytes, weight_bytes, self.parts)
        if len(self.fills) == self.parts:
            return backend.col2im(plan, reduction, self.fills[0], alignment, device)

        alignment = min(alignment, pixel_bytes, cols_bytes)
        real = backend.col2im(plan, reduction, self.fills[0], alignment, device)
        reduction = reduction._replace(imaginary=not self.complex_source)
        imaginary = backend.col2im(plan, reduction, self.fills[1], alignment, device)
        cols_shift = cols_bytes if self.complex_source else 0

        def both(cols: int, image: int, weights: int, stream: int) -> None:
            real(cols, image, weights, stream)
            imaginary(cols + cols_shift, image + pixel_bytes, weights, stream)

        return both


@functools.lru_cache(maxsize=256)
def im2col_operation(
    shape: tuple[int, ...],
    dtype: np.dtype,
    window: WindowKey,
    layout: str | None,
    order: str | None,
    pad_mode: str,
    pad: bytes,
    flip: bool,
) -> Im2col:
    """An empty `pad` stands for zero."""
    dtypes.check_movable("image", dtype)
    geometry = Geometry(shape, keyed_window(window), layout, order, pad_mode, flip)
    if not pad or geometry.border != indexmath.CONSTANT:
        pad = bytes(dtype.itemsize)
    return Im2col(geometry, dtype, pad)


def _geometry_of_cols(cols_shape: tuple[int, ...], image_shape: tuple[int, ...], *arguments: Any) -> Geometry:
    """The image's geometry, which must yield these columns."""
    try:
        geometry = Geometry(image_shape, *arguments)
    except ValueError as error:
        if _completed_shape(cols_shape, image_shape, *arguments) is None:
            raise
        problem = str(error)
    else:
        if geometry.cols_shape == cols_shape:
            return geometry
        problem = (
            f"cols must have shape {geometry.cols_shape} for image_shape {image_shape}; got {cols_shape}"
        )
    whole = _completed_shape(cols_shape, image_shape, *arguments)
    if whole is not None:
        problem += (
            ". image_shape is the image's whole shape, not its spatial sizes alone as in PyTorch's fold: "
            f"pass {whole}"
        )
    raise ValueError(problem)


def _completed_shape(
    cols_shape: tuple[int, ...], sizes: tuple[int, ...], window: Window, layout: Any, *arguments: Any
) -> tuple[int, ...] | None:
    """The image shape that was meant, if `sizes` holds only the spatial sizes of a batch with channels."""
    letters = layout or "NC" + "abcdef"[: len(sizes)]
    spatial = [letter for letter in letters if letter not in "NGC"]
    if len(spatial) != len(sizes) or len(sizes) == len(letters) or not cols_shape:
        return None
    known = dict(zip(spatial, sizes, strict=True), N=cols_shape[0], G=1)

    def cols_shape_for(channels: int) -> tuple[int, ...]:
        known["C"] = channels
        return Geometry(tuple(map(known.__getitem__, letters)), window, layout, *arguments).cols_shape

    with contextlib.suppress(ValueError, ZeroDivisionError):
        if cols_shape_for(math.prod(cols_shape) // math.prod(cols_shape_for(1))) == cols_shape:
            return tuple(map(known.__getitem__, letters))
    return None


@functools.lru_cache(maxsize=256)
def col2im_operation(
    cols_shape: tuple[int, ...],
    image_shape: tuple[int, ...],
    window: WindowKey,
    layout: str | None,
    order: str | None,
    pad_mode: str,
    flip: bool,
    reduction: tuple[np.dtype, np.dtype, str, bool, bool],
    fill: bytes,
) -> Col2im:
    """An empty `fill` stands for zero."""
    source, result, reduce, weighted, accumulate = reduction
    check_choice("reduce", reduce, dtypes.REDUCTIONS)
    dtypes.check_summable("cols", source)
    dtypes.check_summable("the result (dtype or out)", result)
    if dtypes.is_complex(source) and not dtypes.is_complex(result):
        raise TypeError(f"dtype, or out's, must be complex for {source} cols; got {result}")
    if reduce in ("max", "min"):
        if dtypes.is_complex(source):
            raise TypeError(
                f"reduce={reduce!r} needs real cols, since complex numbers have no order; got {source}"
            )
        if weighted:
            raise ValueError(f'weights apply to reduce="sum" and "mean"; got reduce={reduce!r}')
    geometry = _geometry_of_cols(cols_shape, image_shape, keyed_window(window), layout, order, pad_mode, flip)
    if not fill or reduce == "sum":
        fill = bytes(result.itemsize)
    return Col2im(geometry, Reduction(source, result, reduce, weighted, accumulate), fill)
