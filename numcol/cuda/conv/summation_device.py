"""`jit.kahan` for a thread's sums, which it carries into a second array of registers."""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

from numcol.cuda.primitives import runs
from numcol.cuda.primitives.loops import unrolled
from numcol.jit import kahan, scalars
from numcol.jit.primitives import inlined

_BLOCK = 192  # additions


class Carrier(NamedTuple):
    new: Callable[[], list[Any]]
    period: int  # a power of two, in steps
    carry: Callable[[list[Any], list[Any]], None]  # (totals, carried)
    gather: Callable[[list[Any], list[Any]], None]  # at the end, into the totals


@inlined()
def _leave(totals: list[Any], carried: list[Any]) -> None:
    pass


@functools.cache
def carrier(dtype: np.dtype, count: int, step_additions: int) -> Carrier:
    """For `count` sums. With none, it compiles to nothing."""
    new, period = runs.number_registers(dtype, count), 1 << (_BLOCK // step_additions).bit_length()
    if not count:
        return Carrier(new, period, _leave, _leave)
    add, rest = scalars.adder(dtype), kahan.compensator(dtype)

    @inlined(dtype, count)
    def carry(totals: list[Any], carried: list[Any]) -> None:
        for index in unrolled(count):
            joined = add(carried[index], totals[index])
            carried[index], totals[index] = joined, rest(carried[index], joined, totals[index])

    @inlined(dtype, count)
    def gather(totals: list[Any], carried: list[Any]) -> None:
        for index in unrolled(count):
            totals[index] = add(carried[index], totals[index])

    return Carrier(new, period, carry, gather)
