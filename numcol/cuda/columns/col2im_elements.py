"""What a col2im thread takes as one pixel, and how it sums that: as wide and as cheaply as can be."""

import math
from typing import NamedTuple

import numpy as np

from numcol.core.dtypes import SHORT_MEAN, Reduction, is_integer
from numcol.core.indexmath import ceil_div, lattice
from numcol.cuda.columns import widening
from numcol.jit.arithmetic import INT32
from numcol.ops.columns.plan import Axis, Plan

MOST_WORDS = 16  # of sums; more would spill a thread's registers
_WORD, _HALFWORD = np.dtype(np.uint32), np.dtype(np.uint16)


class Elements(NamedTuple):
    plan: Plan
    reduction: Reduction
    fill: bytes
    parts: int  # neighbouring elements in a pixel

    @property
    def words(self) -> int:
        """The registers that a pixel's sums take, or its results if those are wider."""
        paired = self.reduction.narrow_sums == _HALFWORD
        sums = self.parts // 2 if paired else self.parts * _words(self.reduction)
        return max(sums, self.plan.pixel_bytes // 4)


def next_tap_step(axis: Axis) -> int:
    """In the columns, from one of a pixel's taps to the next."""
    steps = lattice(axis.stride, axis.dilation)
    return steps.period * axis.tap_step - steps.retreat * axis.window_step


def with_taps(reduction: Reduction, most: int) -> Reduction:
    """As `Reduction.with_taps`, but the mean of short integers is summed in integers too."""
    if reduction.reduce != "mean" or not reduction._replace(reduce="sum").with_taps(most).few_taps:
        return reduction.with_taps(most)
    short = most <= SHORT_MEAN and is_integer(reduction.result) and not reduction.accumulate
    return reduction._replace(narrow_sums=INT32, short_mean=short)


def _words(reduction: Reduction) -> int:
    return ceil_div(reduction.accumulator.itemsize, 4)


def widest(
    plan: Plan, reduction: Reduction, fill: bytes, alignment: int, most_words: int = MOST_WORDS
) -> Elements:
    """Padding that shows pixels can bring any number of taps to one."""
    taps = math.prod(axis.taps_on_a_pixel for axis in plan.spatial) if plan.is_constant else 2**31
    reduction, size = with_taps(reduction, taps), plan.cols_bytes
    plan, parts = widening.widened(plan, alignment, most_words // _words(reduction), rows=size < 4)
    copies = taps == 1 and reduction.only_copies and reduction.source.kind != "b"
    if copies and size < 4 <= plan.cols_bytes:  # the greatest of one word is that word, whatever it holds
        fill = bytes(4) if reduction.reduce == "sum" else fill * (4 // size)
        return Elements(plan, Reduction(_WORD, _WORD, "max", False, False), fill, plan.cols_bytes // 4)
    of_bytes = reduction.source == np.uint8 and reduction.accumulator in (INT32, _WORD)
    if of_bytes and not reduction.imaginary and taps <= SHORT_MEAN and parts % 4 == 0:
        reduction = reduction._replace(narrow_sums=_HALFWORD)
    return Elements(plan, reduction, fill, parts)
