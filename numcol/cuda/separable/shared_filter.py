"""A convolution with one filter, which all its channels share."""

import math

from numcol.core.tiles import Unsuitable
from numcol.cuda.conv import direct
from numcol.cuda.runtime.launch import Limits, Schedule
from numcol.cuda.separable import dense, fused
from numcol.cuda.separable.problem import Axis, Problem, arrays_of, in_roles, innermost_first, plain_axes
from numcol.ops.conv.plan import ConvPlan

# Below these, `direct` is faster.
_LEAST_RESULTS = 16  # for each multiprocessor: it splits the sums among more threads
_LEAST_IN_PLANE = 400  # results in the rows and columns of a tile
_LEAST_OVERLAP = 3  # windows on a pixel
_LEAST_STRIDED_TAPS = 100  # where many channels come last, so that a row's pixels lie far apart


def _axes(plan: ConvPlan, axes: list[Axis]) -> list[Axis]:
    (dims,), steps = plan.passes, plan.weight.strides[3:]
    first = sum(dim.first_tap * step for dim, step in zip(dims, steps, strict=True))
    for at, (dim, step) in enumerate(zip(dims, steps, strict=True), 3):
        if not dim.kernel or (dim.first_output, dim.output_stride, dim.windows) != (0, 1, axes[at].windows):
            raise Unsuitable
        if not plan.real_zeros and dim.is_padded(axes[at].size):
            raise Unsuitable
        axes[at] = axes[at]._replace(
            kernel=dim.kernel * (dim.kernel > 1), stride=dim.stride, dilation=dim.dilation, before=dim.before,
            border=plan.border, weight_step=dim.tap_stride * step, first_weight=first,
        )  # fmt: skip
    return innermost_first(axes)


def _check_gains(plan: ConvPlan, problem: Problem, limits: Limits) -> None:
    _, rows, columns = problem.axes
    overlap = math.prod(dim.kernel / dim.stride for dim in plan.passes[0])
    in_plane = rows.windows * columns.windows * problem.channels.size
    if (
        plan.result.size < _LEAST_RESULTS * limits.multiprocessors
        or in_plane < _LEAST_IN_PLANE
        or overlap < _LEAST_OVERLAP
    ):
        raise Unsuitable


def _batch_as_groups(plan: ConvPlan) -> ConvPlan:
    """`direct` takes neighbouring groups in vectors."""
    image, result, *operands = (
        view.transposed(1, 0, 2) for view in (plan.image, plan.result, *plan.operands)
    )
    weight = plan.weight._replace(shape=(image.shape[1], *plan.weight.shape[1:]))
    return plan._replace(image=image, weight=weight, result=result, operands=tuple(operands))


def conv(plan: ConvPlan, limits: Limits) -> Schedule:
    (arrays, views), weight = arrays_of(plan), plan.weight
    if len(plan.passes) > 1 or weight.shape[1:3] != (1, 1) or weight.strides[0]:
        raise Unsuitable
    axes = _axes(plan, plain_axes(views))
    if not (filtered := [axis for axis in axes if axis.kernel]):
        raise Unsuitable
    is_short_line = len(filtered) == 1 and filtered[0].kernel <= fused.LONGEST
    problem = Problem(
        *in_roles(axes, None if is_short_line else filtered[0]), arrays, weight.dtype, plan.output_stage
    )
    _check_gains(plan, problem, limits)
    if is_short_line:
        return Schedule([fused.launch(problem, limits)])
    if problem.has_batch_inside and math.prod(axis.kernel for axis in filtered) < _LEAST_STRIDED_TAPS:
        is_last = plan.image.shape[0] > 1 and abs(plan.image.strides[0]) == abs(axes[0].steps[0])
        return direct.conv(_batch_as_groups(plan) if is_last else plan, limits)
    return Schedule([dense.launch(problem, limits)])
