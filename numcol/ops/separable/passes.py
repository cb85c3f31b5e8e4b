"""A separable convolution as one ordinary convolution for each axis, with whole images between them.

It serves the plans that no fused kernel takes, and long filters under `fastmath`.
"""

import math
from collections.abc import Iterator

import numpy as np

from numcol.core.indexmath import CONSTANT
from numcol.jit.arithmetic import OutputStage
from numcol.ops.conv import costs, padding
from numcol.ops.conv.base import Convolution
from numcol.ops.conv.plan import ConvPlan, PassDim, View
from numcol.ops.operation import Compiler
from numcol.ops.program import FIRST_OPERAND, IMAGE, RESULT, WEIGHT, Chain, Place, Program
from numcol.ops.separable.plan import SeparablePlan

_CLEAR_GAIN = 0.8  # whole images between the passes take memory too


def _scratch(
    chain: Chain, like: View, source: View, dims: list[PassDim], dtype: np.dtype
) -> tuple[Place, View]:
    """A dense array for a pass's sums, whose axes lie in the order of `like`."""
    sums = like.dense((*source.shape[:3], *(dim.windows for dim in dims)), dtype)
    return chain.scratch(sums.size * dtype.itemsize), sums


def _depthwise(view: View, has_groups: bool) -> View:
    """The channels become groups of one. Any groups become a spatial axis."""

    def moved(values: tuple[int, ...], unit: int) -> tuple[int, ...]:
        batch, groups, channels, *spatial = values
        return (batch, channels, unit, groups, *spatial) if has_groups else (batch, channels, unit, *spatial)

    return view._replace(shape=moved(view.shape, 1), strides=moved(view.strides, 0))


def _conv_plan(
    plan: SeparablePlan, dims: list[PassDim], source: View, target: View, is_last: bool
) -> ConvPlan:
    groups, channels = source.shape[1:3]
    dims = [PassDim(1, 1, 1, 0, groups)] * (groups > 1) + dims
    step = plan.weights.strides[0]
    weight = View(
        (channels, 1, 1, *(dim.kernel for dim in dims)),
        (0, 0, 0, *(step * (dim.kernel > 1) for dim in dims)),
        plan.weights.dtype,
        math.gcd(plan.weights.alignment, step),
    )
    image, result, *operands = (
        _depthwise(each, groups > 1) for each in (source, target, *plan.operands * is_last)
    )
    stage = plan.output_stage if is_last else OutputStage(target.dtype, target.dtype)
    product = plan.product._replace(image=source.dtype)
    return ConvPlan(
        image, weight, result, tuple(operands), (tuple(dims),), CONSTANT, True, product, stage, plan.fastmath
    )


def _passes(plan: SeparablePlan) -> Iterator[tuple[int, list[PassDim]]]:
    """Each filtered axis, with its pass. The first also strides along the axes that have no weights."""
    axes, sizes = plan.axes, plan.image.shape[3:]
    order = [at for at, axis in enumerate(axes) if axis.is_filtered]
    order.sort(key=lambda at: axes[at].windows / max(sizes[at], 1))  # the least work
    dims = [
        PassDim(1, 1, 1, 0, size) if a.is_filtered else PassDim(*a[:5])
        for a, size in zip(axes, sizes, strict=True)
    ]
    befores = [axis.before for axis in axes]
    for at in order[1:]:
        # The earlier passes would change a pad value, unless it is zero: so the first one pads.
        if axes[at].border == CONSTANT and any(plan.pad):
            dims[at], befores[at] = PassDim(1, 1, 1, befores[at], axes[at].reach(axes[at].windows)), 0
    for at in order:
        axis = axes[at]
        first_tap = (axis.kernel - 1) * (axis.tap_stride < 0)
        dims[at] = PassDim(*axis[:3], befores[at], axis.windows, first_tap, axis.tap_stride)
        yield at, dims
        dims = [PassDim(1, 1, 1, 0, dim.windows) for dim in dims]


def prefers_fft(plan: SeparablePlan, is_gpu: bool) -> bool:
    """Whether the passes, some of them by FFT, take less time than a fused kernel."""
    if not plan.fastmath:
        return False
    seconds, source = 0.0, plan.image
    for _, dims in _passes(plan):
        _, target = _scratch(Chain(), plan.result, source, dims, plan.product.accumulator)
        step, source = _conv_plan(plan, dims, source, target, False), target
        seconds += (costs.fft_seconds if costs.prefers_fft(step, is_gpu) else costs.direct_seconds)(
            step, is_gpu
        )
    kernel = [axis.kernel for axis in plan.axes if axis.is_filtered]
    fused = costs.separable_seconds(plan.result.size, kernel, plan.product.accumulator, is_gpu)
    return seconds < _CLEAR_GAIN * fused


def one_axis_at_a_time(compile: Compiler, plan: SeparablePlan) -> Program:
    chain, place, source, pad = Chain(), (IMAGE, 0), plan.image, plan.pad
    every = list(_passes(plan))
    for at, dims in every:
        next_place, target, is_last = (RESULT, 0), plan.result, at == every[-1][0]
        if not is_last:
            next_place, target = _scratch(chain, plan.result, source, dims, plan.product.accumulator)
        axes = zip(plan.axes, dims, source.shape[3:], strict=True)
        found = [axis.border if dim.is_padded(size) else None for axis, dim, size in axes]
        usual = next((border for border in found if border is not None), CONSTANT)
        borders = [usual] * (source.shape[1] > 1) + [usual if each is None else each for each in found]
        step = _conv_plan(plan, dims, source, target, is_last)._replace(border=usual)
        taps = WEIGHT, ((plan.axes[at].first_tap or 0) - dims[at].first_tap) * plan.weights.strides[0]
        operands = [(FIRST_OPERAND + index, 0) for index in range(len(step.operands))]
        chain.add(
            padding.program(compile, Convolution, step, borders, pad), place, taps, next_place, *operands
        )
        place, source, pad = next_place, target, bytes(target.dtype.itemsize)
    return chain.program()
