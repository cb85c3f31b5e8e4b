"""Which of a thread's evenly spaced indices are in range."""

import functools
from collections.abc import Callable
from typing import Any

from llvmlite import ir
from numba.core import cgutils

from numcol.cuda.primitives.int32 import Int32
from numcol.jit.memory import Opaque
from numcol.jit.primitives import I32, Value, primitive, typed


def _each_within(builder: Any, start: Value, step: Value, stop: Value, count: int) -> list[Value]:
    return [
        builder.icmp_unsigned("<", builder.add(start, builder.mul(step, I32(i))), stop) for i in range(count)
    ]


@functools.cache
def mask_within(count: int) -> Callable[[int, int, int], int]:
    """Its primitive sets bit i if 0 <= start + i * step < stop, for `count` bits."""

    def emit(builder: Any, start: Value, step: Value, stop: Value) -> Value:
        mask = I32(0)
        for bit, inside in enumerate(_each_within(builder, start, step, stop, count)):
            mask = builder.or_(mask, builder.select(inside, I32(1 << bit), I32(0)))
        return mask

    @primitive(typed(Int32, Int32, Int32, Int32), emit)
    def within(start: int, step: int, stop: int) -> int:
        return sum(1 << bit for bit in range(count) if 0 <= start + bit * step < stop)

    return within


@functools.cache
def flags_within(count: int) -> tuple[Callable[[int, int, int], int], Any]:
    """As `mask_within`, but each bit stays in a predicate of its own; and the type of those."""
    flags = Opaque(ir.ArrayType(ir.IntType(1), count))

    def emit(builder: Any, start: Value, step: Value, stop: Value) -> Value:
        return cgutils.pack_array(builder, _each_within(builder, start, step, stop, count))

    @primitive(typed(flags, Int32, Int32, Int32), emit)
    def within(start: int, step: int, stop: int) -> int:
        return mask_within(count)(start, step, stop)

    return within, flags
