"""A loop over a row of any length, in LLVM code."""

from collections.abc import Callable
from typing import Any

import numpy as np
from llvmlite import ir

from numcol.cpu.primitives.loops import fold
from numcol.jit import casts
from numcol.jit.host import LINE
from numcol.jit.memory import emit_load
from numcol.jit.primitives import I64, Value


def along(builder: Any, count: Value, widest: int, body: Callable[[Value, int], Any]) -> None:
    """Calls `body(index, lanes)` for cache lines of elements of `widest` bytes, and then for the rest."""
    line, at = LINE // widest, I64(0)
    for lanes in sorted({line, max(line // 2, 1), max(line // 4, 1), 1}, reverse=True):
        stop = builder.and_(count, I64(-lanes))
        if lanes in (line, 1):
            fold(builder, at, stop, lanes, [], lambda index, lanes=lanes: body(index, lanes) or [])
        else:
            with builder.if_then(builder.icmp_signed("!=", at, stop)):
                body(at, lanes)
        at = stop


def element(builder: Any, row: Value, index: Value, dtype: np.dtype) -> Value:
    """Its address."""
    return builder.add(row, builder.mul(index, I64(dtype.itemsize)))


def numbers(builder: Any, address: Value, dtype: np.dtype, lanes: int) -> Value:
    return casts.decode(
        builder, emit_load(builder, address, ir.VectorType(casts.bits_type(dtype), lanes)), dtype
    )


def saturated(builder: Any, value: Value, dtype: np.dtype, *terms: Value) -> Value:
    """A float that overflowed although its terms are finite becomes the largest one."""

    def pick(comparison: str, one: Value, other: Value) -> Value:
        return builder.select(builder.fcmp_ordered(comparison, one, other), one, other)

    largest = float(np.finfo(dtype).max)
    top, bottom = (value.type([limit] * value.type.count) for limit in (largest, -largest))
    for term in terms:
        top, bottom = pick(">", term, top), pick("<", term, bottom)
    return pick(">", bottom, pick("<", top, value))
