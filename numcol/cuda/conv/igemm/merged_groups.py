"""Merges small groups into one with block-diagonal weights, so that tensor cores can take them."""

from numcol.cuda.conv.igemm import op_classes
from numcol.cuda.conv.records import LINE, SIMT, GemmConfig
from numcol.cuda.runtime.launch import CHUNK, Limits
from numcol.ops.conv.plan import ConvPlan, View

_SMALL_GROUP = 8  # channels and filters: beyond that, a GEMM wastes little enough
_MOST_FILTERS = 64  # once merged: up to here, loading the image takes longer than multiplying


def _continues(view: View) -> bool:
    """Whether each group's channels follow the last one's."""
    return view.shape[2] == 1 or view.strides[1] == view.shape[2] * view.strides[2]


def count(plan: ConvPlan, gemm: GemmConfig) -> int:
    """How many groups to merge: enough to fill a line with their channels, if possible."""
    groups, filters, channels = plan.weight.shape[:3]
    views = plan.image, plan.result, *plan.operands
    if gemm.op_class == SIMT or gemm.tf32x3 or channels < 2 or not all(map(_continues, views)):
        return 1
    most = min(LINE // (channels * gemm.factors[0].itemsize), _MOST_FILTERS // filters)
    fitting = (n for n in range(most, 1, -1) if groups % n == 0)
    # Whole chunks only: staging would pad the merged channels, but packing each group's.
    return next((n for n in fitting if n * channels * gemm.factors[0].itemsize % CHUNK == 0), 1)


def are_small(plan: ConvPlan, gradient: bool, limits: Limits) -> bool:
    """Whether the groups are too small for a GEMM, and cannot be merged."""
    filters, channels = plan.weight.shape[1:3]
    small = 0 < channels <= _SMALL_GROUP and filters <= _SMALL_GROUP
    return small and count(plan, op_classes.gemm_config(plan.product, gradient, 0, limits)) == 1


def _merged(view: View, merge: int) -> View:
    (batch, groups, channels, *sizes), (step, group_step, channel_step, *steps) = view.shape, view.strides
    channel_step = channel_step if channels > 1 else group_step
    strides = step, group_step * merge * (groups > merge), channel_step, *steps
    return view._replace(shape=(batch, groups // merge, channels * merge, *sizes), strides=strides)


def applied(plan: ConvPlan, merge: int) -> ConvPlan:
    """The plan with every array merged but the weights, which packing makes block diagonal."""
    if merge == 1:
        return plan
    image, result, *operands = (_merged(view, merge) for view in (plan.image, plan.result, *plan.operands))
    return plan._replace(image=image, result=result, operands=tuple(operands))
