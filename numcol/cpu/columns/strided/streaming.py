"""When a copy should bypass the cache. An ordinary store reads its line first; a streamed one does not."""

import math
from collections.abc import Iterable

from numcol.core.tiles import contiguous_bytes
from numcol.cpu.columns.strided import instructions as moves
from numcol.cpu.columns.strided.instructions import Loop, Place, Program
from numcol.cpu.columns.strided.microkernels import STREAMED_VECTOR, STREAMED_WORD
from numcol.jit import host

_LEAST_MOVED = host.CACHE_BYTES * 3 // 4  # a call that moves more cannot leave its result in the cache
_SAVED_CYCLES = 0.085  # for each byte that is not read first
_LEAST_RUN = 64  # of whole vectors
_LEAST_RAGGED_RUN = 256  # whose ends go a word at a time
_LEAST_PIECE = 1024  # the lines at its two ends are only partly filled, which is slow


def unit(moved_bytes: int, alignment: int) -> int:
    """What a program may assume to divide the target's address. One byte rules streaming out."""
    return alignment if moved_bytes > _LEAST_MOVED else 1


def suits(run: int, divisor: int) -> bool:
    """Whether runs of so many bytes can be streamed to addresses that are multiples of `divisor`."""
    divisor = math.gcd(run, divisor)
    return divisor % STREAMED_WORD == 0 and run >= (
        _LEAST_RAGGED_RUN if divisor % STREAMED_VECTOR else _LEAST_RUN
    )


def streamed(program: Program, target: Place, source: Place, loops: Iterable[Loop], itemsize: int) -> bool:
    """Writes a copy as a stream, if that pays."""
    if target[0] != moves.TARGET or program.stream_unit < STREAMED_WORD:
        return False
    run, *nest = moves.coalesced([Loop(itemsize, 1, 1), *loops], by_source=False) or [Loop(1, 0)]
    piece = contiguous_bytes(run.times, [(loop.target, loop.times) for loop in nest if loop.target > 0])
    divisor = math.gcd(program.stream_unit, target[1], *(loop.target for loop in nest))
    if (run.target, run.source) != (1, 1) or piece < _LEAST_PIECE or not suits(run.times, divisor):
        return False
    program.append(moves.STREAM, run.times, [target, source], nest, (0, 1))
    program.cycles -= _SAVED_CYCLES * run.times * math.prod(loop.times for loop in nest)
    return True
