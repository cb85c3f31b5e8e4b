"""A convolution's plan: all that a backend learns of a call, and what it hands back.

Layouts and groups have become strides. Flip and transposition have become *passes*: plain cross-correlations,
each of some of the taps into some of the outputs. Along one axis, a pass computes

    result[first_output + window * output_stride] = the sum over the channels, and the taps, of
        image[window * stride + tap * dilation - before] * weight[first_tap + tap * tap_stride]
"""

import math
from typing import Any, NamedTuple

import numpy as np

from numcol.core import indexmath
from numcol.core.axes import ordered_strides
from numcol.jit.arithmetic import OutputStage, Product


class View(NamedTuple):
    """An array's axes: three plain ones, then the spatial ones. Strides are in bytes, and 0 along an axis
    of length 1. Elements are in native byte order, and aligned if the backend needs it."""

    shape: tuple[int, ...]
    strides: tuple[int, ...]
    dtype: np.dtype
    alignment: int = 16  # divides its address; at most 16
    scalar: bool = False  # an operand that is one number, in host memory whatever the backend

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    @property
    def inward(self) -> list[int]:
        """Its axes as they lie in memory, the outermost first."""
        return sorted(range(len(self.shape)), key=lambda axis: -abs(self.strides[axis]) or -math.inf)

    def dense(self, shape: tuple[int, ...], dtype: np.dtype) -> "View":
        """An array without gaps, whose axes lie in the order of this one's."""
        steps = ordered_strides(shape, self.inward, dtype.itemsize)
        return View(shape, tuple(step * (size > 1) for step, size in zip(steps, shape, strict=True)), dtype)

    def transposed(self, *plain: int) -> "View":
        """With the three plain axes in another order."""
        order = *plain, *range(3, len(self.shape))
        return self._replace(
            shape=tuple(self.shape[axis] for axis in order),
            strides=tuple(self.strides[axis] for axis in order),
        )


def bytes_in(*arrays: View) -> int:
    return sum(array.size * array.dtype.itemsize for array in arrays)


class PassDim(NamedTuple):
    """One spatial axis of one pass."""

    kernel: int  # taps; with none, the sums are zero
    stride: int
    dilation: int
    before: int  # negative where the first pixels are passed over
    windows: int
    first_tap: int = 0
    tap_stride: int = 1  # may be negative
    first_output: int = 0
    output_stride: int = 1  # may be negative
    spacing: int = 1  # places from one pixel to the next, with no taps between: only in a `Spaced` plan

    def is_padded(self, size: int) -> bool:
        """Whether any tap falls outside an axis of `size` pixels."""
        reach = indexmath.reach(self.windows, self.kernel, self.stride, self.dilation)
        return self.kernel > 0 and (self.before > 0 or reach - self.before > size)


Pass = tuple[PassDim, ...]


class ConvPlan(NamedTuple):
    """The array that is written is never empty, and overlaps no other. Those that are read may be empty."""

    image: View  # (batch, groups, channels, *pixels)
    weight: View  # (groups, filters, channels, *taps)
    result: View  # (batch, groups, filters, *outputs)
    operands: tuple[View, ...]  # each broadcast to the result's shape; the bias is the first
    passes: tuple[Pass, ...]  # in order: only a first one, without taps, shares outputs with others
    border: int
    # Whether taps in constant padding multiply zeros, so that an infinite weight makes NaN there. In a
    # transposed convolution they do not exist, and must add nothing whatever the weight.
    real_zeros: bool
    product: Product
    output_stage: OutputStage
    fastmath: bool = False

    def with_last_axis(self, axis: int) -> "ConvPlan":
        """The same convolution, with one spatial axis counted after the others."""

        def moved(values: tuple[Any, ...], at: int) -> tuple[Any, ...]:
            return *values[:at], *values[at + 1 :], values[at]

        image, weight, result, *operands = (
            view._replace(shape=moved(view.shape, 3 + axis), strides=moved(view.strides, 3 + axis))
            for view in (*self[:3], *self.operands)
        )
        passes = tuple(moved(dims, axis) for dims in self.passes)
        return self._replace(
            image=image, weight=weight, result=result, operands=tuple(operands), passes=passes
        )

    def without_unread_pixels(self) -> "ConvPlan":
        """A strided axis of one tap becomes a view at stride 1, so that a copy takes no more than is read."""
        if len(self.passes) > 1:
            return self
        (dims,), shape, strides = map(list, self.passes), list(self.image.shape), list(self.image.strides)
        for axis, dim in enumerate(dims, 3):
            if dim.kernel == 1 < dim.stride and not dim.before and not dim.is_padded(shape[axis]):
                shape[axis], strides[axis] = dim.windows, strides[axis] * dim.stride * (dim.windows > 1)
                dims[axis - 3] = dim._replace(stride=1)
        image = self.image._replace(shape=tuple(shape), strides=tuple(strides))
        return self._replace(image=image, passes=(tuple(dims),))

    def weight_gradient_as_forward(self) -> "ConvPlan":
        """A weight gradient's plan has the forward one's geometry, and one pass; but it reads `result`, which
        holds the gradient, and writes `weight`. That is a convolution too, of the image with the gradient:
        the batch trades places with the channels, and the windows with the taps."""
        (dims,) = self.passes
        swapped = tuple(
            PassDim(c.windows, c.dilation, c.stride, c.before, c.kernel, 0, 1, c.first_tap, c.tap_stride)
            for c in dims
        )
        return self._replace(
            image=self.image.transposed(2, 1, 0),
            weight=self.result.transposed(1, 2, 0),
            result=self.weight.transposed(2, 0, 1),
            passes=(swapped,),
        )
