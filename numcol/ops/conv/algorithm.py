"""Convolution as plain loops. This is the code that the CPU and the GPU compile as their general path.

    result[n, y, x, group, filter] = the sum, over the taps (i, j) and the channels c, of
        image[n, group, y * stride + i * dilation - before, x * ..., c] * weight[group, filter, i, j, c]

A flipped or transposed convolution, and a gradient, is one or several of these: see `plan`.
"""

import functools
import math
from collections.abc import Callable
from typing import Any, NamedTuple

from numcol.core.indexmath import source_pixel
from numcol.jit import kahan, scalars
from numcol.jit.arguments import View, elements_at
from numcol.jit.arithmetic import OutputStage
from numcol.jit.primitives import inlined, rename
from numcol.jit.scalars import Conversion
from numcol.ops.algorithm import Array, LoopNest, in_threes
from numcol.ops.conv.plan import ConvPlan, Pass
from numcol.ops.program import FIRST_OPERAND, IMAGE, RESULT, WEIGHT


class Axis(NamedTuple):
    size: int
    kernel: int
    stride: int
    dilation: int
    before: int  # the padding
    border: int  # the pad mode
    real_zeros: int  # whether constant padding is multiplied, so that an infinite weight makes NaN there
    spacing: int = 1


Axes = tuple[Axis, ...]


@functools.cache
def product_adder(dtype: Any, up_to: Callable[[int], range], spaced: bool = False) -> Callable[..., Any]:
    (_, add_product, is_nan, _), zero = kahan.dot_product(dtype), dtype.type(0)

    @inlined(dtype, up_to.__name__, spaced)
    def add_products(
        total: Any, window: Any, image: View, weight: View, axes: Axes, channels: int, inside: bool
    ) -> Any:
        """Loops over the taps of one axis, and calls itself for the others: Numba nests the loops."""
        if len(axes) == 0:
            for channel in up_to(channels):
                total = add_product(total, image[channel] if inside else zero, weight[channel])
            return total
        axis = axes[0]
        for tap in up_to(axis.kernel):
            position = window[0] * axis.stride + tap * axis.dilation - axis.before
            if spaced:
                position = -1 if position % axis.spacing != 0 else position // axis.spacing
            pixel = source_pixel(position, axis.size, axis.border)  # -1 in constant padding
            if pixel >= 0 or axis.real_zeros != 0:
                within = inside and pixel >= 0
                total = add_products(total, window[1:], image[pixel], weight[tap], axes[1:], channels, within)
            if len(axes) > 1 and is_nan(total):  # NaN stays NaN. The innermost loop is spared the test
                break
        return total

    return add_products


@functools.cache
def conv_output(
    stage: OutputStage, up_to: Callable[[int], range] = range, spaced: bool = False
) -> Callable[..., None]:
    """Tensor-core kernels recompute NaNs with this. For `up_to` they bring a `range` of 32 bits."""
    start, *_, value_of = kahan.dot_product(stage.accumulator)
    add_products, bias_and_epilogue = (
        product_adder(stage.accumulator, up_to, spaced),
        scalars.activator(stage),
    )

    def convolve(
        index: Any, image: View, weight: View, result: View, operands: Any, axes: Axes, channels: int
    ) -> None:
        n, window, group, filter = index
        total = add_products(start, window, image[n, group], weight[group, filter], axes, channels, True)
        result[index] = bias_and_epilogue(value_of(total), elements_at(operands, index))

    return rename(convolve, stage, up_to.__name__, spaced)


# What remains tells the backends what to run these loops on.


def conv(plan: ConvPlan) -> list[LoopNest]:
    return [one_pass(plan, dims) for dims in plan.passes]


def weight_gradient(plan: ConvPlan) -> list[LoopNest]:
    """The image convolved with the result's gradient, into the weight's."""
    forward = plan.weight_gradient_as_forward()
    return [one_pass(forward, forward.passes[0], slots=(RESULT, WEIGHT))]


def one_pass(plan: ConvPlan, dims: Pass, slots: tuple[int, int] = (WEIGHT, RESULT)) -> LoopNest:
    """`slots` are those of the weight and the result."""
    stage, channels = plan.output_stage, plan.image.shape[2]
    pixels = [(0, 1, size) for size in plan.image.shape[3:]]
    taps = [(dim.first_tap, dim.tap_stride, dim.kernel) for dim in dims]
    outputs = [(dim.first_output, dim.output_stride, dim.windows) for dim in dims]
    of_image, of_weight = scalars.factor_conversions(plan.product)
    image = _array(IMAGE, plan.image, 2, pixels, of_image)
    weight = _array(slots[0], plan.weight, 2, taps, of_weight)
    result = _array(slots[1], plan.result, 1, outputs, Conversion(stage.result, stage.returned))
    operands = tuple(_array(slot, view, 1, outputs) for slot, view in enumerate(plan.operands, FIRST_OPERAND))
    axes = [
        Axis(
            size,
            d.kernel if channels else 0,
            d.stride,
            d.dilation,
            d.before,
            plan.border,
            plan.real_zeros,
            d.spacing,
        )
        for size, d in zip(plan.image.shape[3:], dims, strict=True)
    ]
    arguments = image, weight, result, operands, in_threes(axes, Axis(1, 1, 1, 1, 0, 0, 0)), channels
    batch, *windows, groups, filters = result.shape
    products = math.prod(result.shape) * math.prod(weight.shape[2:])
    return LoopNest(conv_output(stage), (batch, tuple(windows), groups, filters), arguments, products)


def _array(slot: int, view: Any, at: int, slices: list[tuple[int, int, int]], numbers: Any = None) -> Array:
    """Slices each spatial axis by (first, step, count), and moves them before the plain axis `at`."""
    start, spatial, dims = 0, [], list(zip(view.shape[:3], view.strides[:3], strict=True))
    for (first, step, count), stride in zip(slices, view.strides[3:], strict=True):
        start += first * stride
        spatial.append((count, step * stride if count > 1 else 0))
    dims[at:at] = in_threes(spatial, (1, 0))
    shape, strides = zip(*dims, strict=True)
    return Array(slot, shape, strides, view.dtype, start, numbers, view.scalar)
