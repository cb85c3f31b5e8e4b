"""The GPU's convolutions in order of preference. The simulator takes the same ones."""

import math

from numcol.core.indexmath import ceil_div
from numcol.cuda.conv.schedule import Schedule
from numcol.cuda.runtime.launch import Launch, Limits, Variant
from numcol.ops.conv import algorithm
from numcol.ops.conv.plan import ConvPlan


def general_conv(plan: ConvPlan, limits: Limits) -> Schedule:
    (batch, groups, filters), threads, launches = plan.result.shape[:3], limits.threads // 4, []
    first = algorithm.address_count(len(plan.operands))
    variant = Variant(
        ".conv.general_kernel", (algorithm.form(plan),), first + 2 + algorithm.most_words(len(plan.operands))
    )
    for dims in plan.passes:
        outputs = batch * groups * filters * math.prod(dim.windows for dim in dims)
        records = [outputs, groups * filters, algorithm.records(plan, dims)]
        launches.append(Launch(variant, ceil_div(outputs, threads), threads, 0, records, 4, first))
    return Schedule(launches)


def general_weight_gradient(plan: ConvPlan, limits: Limits) -> Schedule:
    return general_conv(plan.weight_gradient_as_forward(), limits)
