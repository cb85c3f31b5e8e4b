"""Counts through the taps that read one pixel, along a run-time number of axes, as an odometer does.

Each axis has a wheel of four words in scratch memory: its pixel, and the position, tap and window it is at.
"""

from typing import Any, NamedTuple

import numba
from numba.extending import register_jitable

from numcol.jit import tables
from numcol.jit.primitives import I64, compiled_only, typed
from numcol.ops.columns import algorithm
from numcol.ops.columns.algorithm import taps_reading
from numcol.ops.columns.plan import Axis

STATE_WORDS = 4 * 10  # for six spatial axes and four plain ones


class Record(NamedTuple):
    axis: Axis
    window: algorithm.Axis


read_record, RECORD_WORDS = tables.reader(Record), tables.words_in(Record)
wheels_at = compiled_only(
    typed(numba.types.CPointer(numba.int64), numba.int64),
    lambda builder, address: builder.inttoptr(address, I64.as_pointer()),
)


@register_jitable
def seek(record: Record, state: Any, at: int, start: int) -> bool:
    """Moves one axis to its pixel's first tap from position `start` on, if there is one."""
    state[at + 1], state[at + 2], state[at + 3], count = taps_reading(state[at], start, record.window)
    return count > 0


@register_jitable
def advance(record: Record, state: Any, at: int) -> bool:
    """Moves one axis to its pixel's next tap; after the last, back to the first, and returns False."""
    state[at + 2] += record.window.lattice.period
    state[at + 3] -= record.window.lattice.retreat
    if state[at + 2] < record.axis.kernel and state[at + 3] >= 0:
        return True
    if seek(record, state, at, state[at + 1] + 1):
        return True
    seek(record, state, at, -record.axis.before)
    return False
