"""Long sums. Every so often a thread moves its sums into a second array, and keeps only what that addition
rounded away (Kahan's summation, by blocks). The error is then that of one block, whatever the depth."""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

from numcol.cuda.primitives import runs
from numcol.cuda.primitives.loops import unrolled
from numcol.jit import scalars
from numcol.jit.primitives import inlined

_BLOCK = 192  # additions


class Carrier(NamedTuple):
    new: Callable[[], list[Any]]
    period: int  # a power of two, in steps
    carry: Callable[[list[Any], list[Any]], None]  # (totals, carried)
    gather: Callable[[list[Any], list[Any]], None]  # at the end, into the totals


@functools.cache
def carrier(dtype: np.dtype, count: int, step_additions: int) -> Carrier:
    """For `count` sums. With none, it compiles to nothing."""
    add, zero = scalars.adder(dtype), dtype.type(0)

    @inlined(dtype, count)
    def carry(totals: list[Any], carried: list[Any]) -> None:
        for index in unrolled(count):
            joined = add(carried[index], totals[index])
            rest = totals[index] - (joined - carried[index])
            carried[index], totals[index] = joined, rest if rest - rest == zero else zero  # if it is finite

    @inlined(dtype, count)
    def gather(totals: list[Any], carried: list[Any]) -> None:
        for index in unrolled(count):
            totals[index] = add(carried[index], totals[index])

    return Carrier(
        runs.number_registers(dtype, count), 1 << (_BLOCK // step_additions).bit_length(), carry, gather
    )
