"""Launches loop nests with integers of 32 bits, and gives threads their coordinates."""

import functools
import math
from collections.abc import Sequence
from typing import Any, get_type_hints

import numpy as np

from numcol.core.indexmath import ceil_div
from numcol.cuda.runtime.launch import Launch, Limits, Schedule, Variant, check_short
from numcol.jit.tables import Long, TableDim, table_dim
from numcol.ops.algorithm import Array, LoopNest, Signature, address_count, encode
from numcol.ops.places import sorting
from numcol.ops.places.plan import WORD, Loops, SortPlan

THREADS = 128
_WAVES = 16  # so that the blocks of a crowded region do not end long after the others


@functools.cache
def _long_fields(kind: type) -> list[bool]:
    hints = get_type_hints(kind, include_extras=True)
    return [hint == Long for hint in hints.values()]


def _with_longs(value: Any) -> Any:
    """`encode` keeps NumPy's integers 64 bits wide."""
    if type(value) is tuple:
        return tuple(map(_with_longs, value))
    if not isinstance(value, tuple) or isinstance(value, Array):
        return value
    fields = zip(value, _long_fields(type(value)), strict=True)
    return tuple.__new__(
        type(value), [np.int64(each) if is_long else _with_longs(each) for each, is_long in fields]
    )


def check_positions(loops: Loops) -> None:
    """A tap's position is at most twice the size, and a span."""
    check_short(loops.places.images, loops.places.length, *(axis.size + axis.span for axis in loops.axes))


def thread_dims(extents: Sequence[int], keys: Sequence[Any]) -> tuple[list[TableDim], int]:
    """Neighbouring threads differ along the loop of the least key. Also returns their number."""
    check_short(math.prod(extents))
    dims, place = {}, 1
    for index in sorted(range(len(extents)), key=keys.__getitem__):
        dims[index], place = table_dim(place, extents[index]), place * extents[index]
    return [dims[index] for index in range(len(extents))], place


def launch(nest: LoopNest, limits: Limits) -> Launch:
    """Of a nest with a single loop."""
    words: list[int] = []
    signature = Signature(nest.body, encode(_with_longs(nest.arguments), words))
    first, threads = address_count(len(nest.operands)), min(THREADS, limits.threads // 4)
    variant = Variant(".places.narrow_kernel", (signature, first), first + 1 + len(words))
    return Launch(variant, ceil_div(nest.size, threads), threads, 0, [nest.size, words], _WAVES, first)


def sort(plan: SortPlan, limits: Limits) -> Schedule:
    """The algorithm itself, which is several times as fast in 32 bits."""
    check_positions(plan.loops)
    check_short(plan.pieces * WORD, plan.cells)
    return Schedule([launch(nest, limits) for nest in sorting.sort(plan) if nest.size])
