"""Reorders the loops of a copy so that a few distant parts of its target take turns.

A core's prefetcher runs only so far ahead of each stream, so memory serves four of them faster than one.
"""

import itertools
from collections.abc import Sequence

from numcol.core.axes import LoopDim
from numcol.jit import host

LEAST_BYTES = host.CACHE_BYTES * 3 // 2  # a call that moves less is served mostly by the cache
_COUNTS = (4, 3, 5, 6, 2, 7)  # of streams, best first
_LEAST_GAP = 8 << 10  # between streams
_LEAST_TURN, _TURN, _LONGEST_TURN = 64, 384, 1024  # the bytes of one stream before it is the next one's turn


def interleaved(run: int, loops: Sequence[LoopDim], ordered: int) -> tuple[int, Sequence[LoopDim]]:
    """The bytes of a run and the loops round it, which come in the target's order. The first `ordered` of
    those stay whole."""
    nest, length = list(loops), run
    turns = run // _TURN
    if run > _LONGEST_TURN and run % turns <= _LEAST_TURN:  # the pieces overlap by the remainder
        nest.insert(0, LoopDim(turns, (run // turns,) * 3))
        length = run // turns + run % turns
    inner = int(bool(nest) and nest[0].extent * length <= _LONGEST_TURN)
    if _LEAST_TURN <= length * (nest[0].extent if inner else 1) <= 2 * _LONGEST_TURN:
        for count, index in itertools.product(_COUNTS, reversed(range(max(inner, ordered), len(nest)))):
            extent, steps = nest[index]
            share = extent // count
            if extent % count == 0 and abs(steps[0]) * share >= _LEAST_GAP:
                nest[index : index + 1] = [LoopDim(share, steps)] * (share > 1)
                nest.insert(inner, LoopDim(count, tuple(step * share for step in steps)))
                return length, nest
    return run, loops
