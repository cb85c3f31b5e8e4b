"""Sums of integers in as few bits as they need: a vector holds four times as many of 16 bits as of 64."""

import numpy as np

from numcol.core import dtypes
from numcol.cpu.columns import geometry
from numcol.ops.columns.plan import Col2imPlan

_MOST_TAPS = 1 << 15  # so many integers of 16 bits sum in 32


def with_narrow_sums(plan: Col2imPlan) -> Col2imPlan:
    """The result keeps its bits: the sums of a mean would be exact in floats too."""
    reduction, taps = plan.reduction, geometry.most_taps(plan.loops)
    source, is_mean = reduction.source, reduction.reduce == "mean"
    if (
        dtypes.is_float(source)
        or source.itemsize > 2
        or reduction.weighted
        or reduction.reduce in ("max", "min")
    ):
        return plan
    if not is_mean and source.kind == "u" and source == reduction.result:
        return plan._replace(reduction=reduction._replace(narrow_sums=source))
    if taps > _MOST_TAPS:
        return plan
    short = taps <= dtypes.SHORT_MEAN
    sums = np.int32 if source.itemsize == 2 or not short else np.uint16 if source.kind == "u" else np.int16
    rounds = is_mean and short and dtypes.is_integer(reduction.result) and not reduction.accumulate
    return plan._replace(reduction=reduction._replace(narrow_sums=np.dtype(sums), short_mean=rounds))
