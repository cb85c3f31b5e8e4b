"""Plans `taps_last_kernel`, for weight gradients whose taps are innermost, as PyTorch's are by default.

A tile of a GEMM has one tap's channels, and would store each into a sector of its own. So the GEMM writes
each filter with the channels innermost, and a second kernel transposes the filter where it lies.
"""

import math

from numcol.core.axes import contiguous_strides
from numcol.cuda.conv.records import TapsLastHeader
from numcol.cuda.runtime.launch import CHUNK, INDEX_LIMIT, Launch, Limits, Variant
from numcol.jit.tables import divisor, words_in
from numcol.ops.conv.plan import ConvPlan
from numcol.ops.program import FIRST_OPERAND

_LEAST_WEIGHTS = 1 << 18  # fewer are stored more quickly than a kernel starts


def after(plan: ConvPlan, limits: Limits) -> tuple[ConvPlan, list[Launch]]:
    """For a `weight_gradient_as_forward`: the plan that the GEMM should take, and what must follow it."""
    result, itemsize = plan.result, plan.result.dtype.itemsize
    (channels, groups, filters, *sizes), steps = result.shape, result.strides
    taps, whole = math.prod(sizes), contiguous_strides((groups, filters, channels, *sizes), itemsize)
    given = zip((groups, filters, channels, *sizes), (*steps[1:3], steps[0], *steps[3:]), whole, strict=True)
    is_dense = all(size == 1 or step == dense for size, step, dense in given)
    line = channels * itemsize
    pitch = line + (4 if line % 8 == 0 else 0)  # neighbouring taps then lie in neighbouring banks
    is_worth = taps > 1 and _LEAST_WEIGHTS <= result.size < INDEX_LIMIT and itemsize <= 4
    if (
        not (is_dense and is_worth)
        or math.gcd(result.alignment, line) < CHUNK
        or taps * pitch > limits.most_shared_bytes
    ):
        return plan, []
    *tap_steps, _ = contiguous_strides((*sizes, channels), itemsize)
    strides = itemsize, *steps[1:3], *(step * (size > 1) for step, size in zip(tap_steps, sizes, strict=True))
    header = TapsLastHeader(taps * line // CHUNK, divisor(line // CHUNK), divisor(taps), pitch)
    variant = Variant(".conv.taps_last_kernel", (itemsize,), FIRST_OPERAND + words_in(TapsLastHeader))
    launch = Launch(
        variant, groups * filters, limits.threads // 2, taps * pitch, [header], first_record=FIRST_OPERAND
    )
    return plan._replace(result=result._replace(strides=strides)), [launch]
