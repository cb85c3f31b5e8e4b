"""How many additions one running sum may take. Beyond that it is split, or its kernel *carries*."""

from numcol.core import dtypes
from numcol.cuda.runtime.launch import INDEX_LIMIT
from numcol.ops.conv.plan import ConvPlan

# Adding n equal terms errs by about n / 10 last places: for the first limit, by 7e-6 of the sum.
_SINGLE, _COARSE, _DOUBLE = 576, 1 << 14, 1 << 16


def longest(plan: ConvPlan) -> int:
    """Errors may grow where the factors or the result are rounded far more."""
    accumulator = dtypes.real_part(plan.product.accumulator)
    if dtypes.is_integer(accumulator):
        return INDEX_LIMIT
    if accumulator != dtypes.FLOAT32:
        return _DOUBLE
    return _COARSE if plan.product.rounding or dtypes.is_small_float(plan.output_stage.result) else _SINGLE
