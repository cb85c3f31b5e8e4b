"""Compensated summation of a thread's sums. Every few hundred additions they move into a second array of
registers, and what rounding lost starts the next block (Kahan)."""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

from numcol.cuda.primitives import vectors
from numcol.cuda.primitives.loops import no_op, unrolled
from numcol.jit import kahan, scalars
from numcol.jit.primitives import inlined

_BLOCK = 384  # additions between compensations, at most; the steps are a power of two, so often 256


class Compensator(NamedTuple):
    new: Callable[[], list[Any]]
    period: int  # steps between compensations
    compensate: Callable[[list[Any], list[Any]], None]  # (totals, earlier)
    conclude: Callable[[list[Any], list[Any]], None]  # after the last step, adds them into the totals


@functools.cache
def compensator(dtype: np.dtype, count: int, step_additions: int) -> Compensator:
    """For `count` sums. With none, it compiles to nothing."""
    new, period = vectors.number_registers(dtype, count), 1 << (_BLOCK // step_additions).bit_length() - 1
    if not count:
        return Compensator(new, period, no_op, no_op)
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

    return Compensator(new, period, compensate, conclude)
