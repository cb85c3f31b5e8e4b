"""How long a running sum may grow before it must be split or compensated."""

from numcol.core import dtypes
from numcol.cuda.runtime.launch import INDEX_LIMIT
from numcol.ops.conv.plan import ConvPlan

# Adding n equal terms errs by about n / 10 ulp: at 576 terms of float32, by 7e-6 of the sum.
_SINGLE, _COARSE, _DOUBLE = 576, 1 << 14, 1 << 16


def longest(plan: ConvPlan) -> int:
    """In additions. More are allowed where the factors or the result are rounded far more coarsely."""
    accumulator = dtypes.real_part(plan.product.accumulator)
    if dtypes.is_integer(accumulator):
        return INDEX_LIMIT
    if accumulator != dtypes.FLOAT32:
        return _DOUBLE
    return _COARSE if plan.product.rounding or dtypes.is_small_float(plan.output_stage.result) else _SINGLE
