"""Compensated (Kahan) summation, for long floating-point sums whose error must not grow with their length.

Terms are added plainly in short blocks. Each block is then added to the total, and the rounding error of that
addition, the *compensation*, starts the next block.
"""

import functools
from collections.abc import Callable
from typing import Any

import numba
import numpy as np
from numba.core import cgutils

from numcol.core import dtypes
from numcol.jit import scalars
from numcol.jit.primitives import Value, inlined, primitive, typed

_BLOCK = 16  # products that are added plainly: few enough to err little, enough to hide a compensation


def emit_compensation(builder: Any, before: Value, after: Value, block: Value) -> Value:
    """What `after = before + block` has lost, or zero if it is not finite. Of scalars or vectors."""
    lost = builder.fsub(block, builder.fsub(after, before))
    nothing = builder.fsub(lost, lost)
    return builder.select(builder.fcmp_ordered("ord", nothing, nothing), lost, lost.type(None))


@functools.cache
def compensator(dtype: np.dtype) -> Callable[[Any, Any, Any], Any]:
    """`emit_compensation` as a primitive, for a real or a complex dtype."""

    def emit(builder: Any, *numbers: Value) -> Value:
        if not dtypes.is_complex(dtype):
            return emit_compensation(builder, *numbers)
        parts = zip(*(cgutils.unpack_tuple(builder, number, 2) for number in numbers), strict=True)
        return cgutils.make_anonymous_struct(builder, [emit_compensation(builder, *part) for part in parts])

    @primitive(typed(*[numba.from_dtype(dtype)] * 4), emit)
    def compensation(before: Any, after: Any, block: Any) -> Any:
        with np.errstate(all="ignore"):
            return dtype.type(np.nan_to_num(block - (after - before), posinf=0, neginf=0))

    return compensation


@functools.cache
def dot_product(dtype: np.dtype) -> tuple[Any, ...]:
    """An empty sum, and `add_product(sum, a, b)`, `is_nan(sum)` and `value_of(sum)`.

    A sum is its total, its current block and its number of terms. A block's NaN shows when the block ends.
    """
    multiply_add, add, compensation = scalars.multiply_add(dtype), scalars.adder(dtype), compensator(dtype)
    real = dtype.kind == "f"

    def add_exactly(running: Any, first: Any, second: Any) -> Any:
        return running[0], multiply_add(first, second, running[1]), running[2]

    def add_in_blocks(running: Any, first: Any, second: Any) -> Any:
        total, block, count = running[0], multiply_add(first, second, running[1]), running[2] + 1
        if count & (_BLOCK - 1):
            return total, block, count
        after = add(total, block)
        return after, compensation(total, after, block), count

    def is_nan(running: Any) -> bool:
        return real and running[0] != running[0]

    def value_of(running: Any) -> Any:
        return add(running[0], running[1])

    add_product = add_exactly if dtypes.is_integer(dtype) else add_in_blocks
    inline: Any = inlined(dtype.name)
    return (dtype.type(0), dtype.type(0), 0), inline(add_product), inline(is_nan), inline(value_of)
