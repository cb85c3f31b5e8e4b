"""Which of a thread's evenly spaced indices are in range."""

import functools
from collections.abc import Callable
from typing import Any

from llvmlite import ir
from numba.core import cgutils

from numcol.cuda.primitives.int32 import Int32
from numcol.jit.memory import Opaque
from numcol.jit.primitives import I32, Value, primitive, typed


def flags_type(count: int) -> Any:
    return Opaque(ir.ArrayType(ir.IntType(1), count))


@functools.cache
def mask_within(count: int, as_flags: bool = False) -> Callable[[int, int, int], int]:
    """Its primitive sets bit i if 0 <= start + i * step < stop. `as_flags`, each stays in a predicate."""

    def emit(builder: Any, start: Value, step: Value, stop: Value) -> Value:
        indices = (builder.add(start, builder.mul(step, I32(bit))) for bit in range(count))
        flags, mask = [builder.icmp_unsigned("<", index, stop) for index in indices], I32(0)
        if as_flags:
            return cgutils.pack_array(builder, flags)
        for bit, inside in enumerate(flags):
            mask = builder.or_(mask, builder.select(inside, I32(1 << bit), I32(0)))
        return mask

    @primitive(typed(flags_type(count) if as_flags else Int32, Int32, Int32, Int32), emit)
    def within(start: int, step: int, stop: int) -> int:
        return sum(1 << bit for bit in range(count) if 0 <= start + bit * step < stop)

    return within
