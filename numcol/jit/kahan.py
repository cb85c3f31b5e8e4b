"""Long floating-point sums, whose error does not grow with their length.

Terms are added up in short blocks. After each, the block's sum is *carried* into the total, and what the
total could not take starts the next block: Kahan's compensation, once a block.
"""

import functools
from collections.abc import Callable
from typing import Any

import numba
import numpy as np
from numba.core import cgutils

from numcol.core import dtypes
from numcol.jit.primitives import Value, primitive, typed


def emit_compensation(builder: Any, before: Value, after: Value, block: Value) -> Value:
    """What `after = before + block` has lost, or zero if it is not finite. Of scalars or vectors."""
    rest = builder.fsub(block, builder.fsub(after, before))
    nothing = builder.fsub(rest, rest)
    return builder.select(builder.fcmp_ordered("ord", nothing, nothing), rest, rest.type(None))


@functools.cache
def compensator(dtype: np.dtype) -> Callable[[Any, Any, Any], Any]:
    """`emit_compensation` as a primitive, for a real or a complex dtype."""

    def emit(builder: Any, *numbers: Value) -> Value:
        if not dtypes.is_complex(dtype):
            return emit_compensation(builder, *numbers)
        parts = zip(*(cgutils.unpack_tuple(builder, number, 2) for number in numbers), strict=True)
        return cgutils.make_anonymous_struct(builder, [emit_compensation(builder, *part) for part in parts])

    @primitive(typed(*[numba.from_dtype(dtype)] * 4), emit)
    def rest(before: Any, after: Any, block: Any) -> Any:
        with np.errstate(all="ignore"):
            return dtype.type(np.nan_to_num(block - (after - before), posinf=0, neginf=0))

    return rest
