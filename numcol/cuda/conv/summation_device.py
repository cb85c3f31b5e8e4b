"""Compensated summation of a thread's sums. Every few hundred additions they move into a second array of
registers, and what rounding lost starts the next block (Kahan)."""

import functools
from typing import Any

import numpy as np

from numcol.cuda.primitives import vectors
from numcol.cuda.primitives.loops import no_op, unrolled
from numcol.jit import kahan, scalars
from numcol.jit.primitives import inlined

_BLOCK = 384  # additions between compensations, at most; the steps are a power of two, so often 256


@functools.cache
def running_sums(dtype: np.dtype, count: int, compensated: bool, step_additions: int) -> tuple[Any, ...]:
    """The makers of both arrays, the steps between compensations, and two functions of the arrays: one to
    compensate, and one to add them up after the last step."""
    makers = [vectors.number_registers(dtype, length) for length in (count, count * compensated)]
    period = 1 << (_BLOCK // step_additions).bit_length() - 1
    if not compensated:
        return *makers, period, no_op, no_op
    add, rest = scalars.adder(dtype), kahan.compensator(dtype)

    @inlined(dtype, count)
    def compensate(totals: list[Any], earlier: list[Any]) -> None:
        for index in unrolled(count):
            joined = add(earlier[index], totals[index])
            earlier[index], totals[index] = joined, rest(earlier[index], joined, totals[index])

    @inlined(dtype, count)
    def conclude(totals: list[Any], earlier: list[Any]) -> None:
        for index in unrolled(count):
            totals[index] = add(earlier[index], totals[index])

    return *makers, period, compensate, conclude
