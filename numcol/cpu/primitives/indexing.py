"""Arrays at addresses, for loops that LLVM is to vectorise."""

import functools
from collections.abc import Callable
from typing import Any

import numba
import numpy as np
from numba import types

from numcol.internals.numba import data_model
from numcol.jit.primitives import Value, compiled_only, typed


@functools.cache
def indexing(dtype: np.dtype) -> tuple[Callable[[int, int], Any], Callable[[int, int, Any], None]]:
    """Loads and stores by index, in a form whose pattern LLVM's vectoriser can see."""
    number = numba.from_dtype(dtype)
    model = data_model(number)

    def element(builder: Any, address: Value, index: Value) -> Value:
        first = builder.inttoptr(address, model.get_data_type().as_pointer())
        return builder.gep(first, [index], inbounds=True)

    def emit_load(builder: Any, address: Value, index: Value) -> Value:
        return model.from_data(builder, builder.load(element(builder, address, index), align=1))

    def emit_store(builder: Any, address: Value, index: Value, value: Value) -> None:
        builder.store(model.as_data(builder, value), element(builder, address, index), align=1)

    load = compiled_only(typed(number, types.int64, types.int64), emit_load)
    return load, compiled_only(typed(types.none, types.int64, types.int64, number), emit_store)
