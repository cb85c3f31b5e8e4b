"""How the gathering kernels deal a dense array to their threads.

A thread does its index math for one place. Then it *repeats* its work a fixed *jump* further on, again and
again. The jump is a whole number of steps along one axis, so that on the others nothing changes.
"""

import math
from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple

from numcol.core.indexmath import ceil_div
from numcol.cuda.runtime.launch import Launch, Limits, Variant

THREADS = 256  # in a block
_BYTES_PER_THREAD = 72  # pay for its index math; many more, and the threads' streams spread over memory
_SET_UP = 0.5  # what the index math costs, in batches of repeats
# Jumps of whole cache lines are best, then of whole sectors: the others share a sector between two writers.
_ALIGNMENTS = {128: 1.0, 32: 0.96, 1: 0.6}
_SHORT_JUMP_BYTES = 64  # what it costs to start a piece of memory
_FEW_BLOCKS, _ONE_WAVE = 2.5, 5.5  # on a multiprocessor


class Candidate(NamedTuple):
    """An axis to repeat along. A *run* is the part of the array that it spans."""

    extent: int
    place: int  # elements in each of its steps
    quantum: int = 1  # the steps in a jump must be a multiple of this
    worth: float = 1.0


class Work(NamedTuple):
    """The array, and a thread's part in it."""

    elements: int
    itemsize: int
    group: int  # neighbouring elements that a thread owns
    batch: int  # repeats that it works on at a time
    batch_bytes: float  # that those move
    written: float = 1.0  # the array's share of all that is moved


class Repeats(NamedTuple):
    candidate: int  # past the last if there is but one repeat
    steps: int  # in a jump
    jump: int  # in elements, as are the next two
    run: int
    alignment: int  # divides the jump


def places(digits: Sequence[tuple[int, int]], itemsize: int) -> list[int] | None:
    """From (extent, step) to the place value of each digit of an element's index; None unless it is dense."""
    found, place = [1] * len(digits), 1
    for index, (extent, step) in sorted(enumerate(digits), key=lambda digit: digit[1][1]):
        if extent > 1:
            if step != place * itemsize:
                return None
            found[index], place = place, place * extent
    return found


def _batches(work: Work) -> int:
    return max(1, round(_BYTES_PER_THREAD / work.batch_bytes))


def choose(candidates: Sequence[Candidate], work: Work, limits: Limits) -> Repeats:
    def options() -> Iterable[tuple[float, Repeats]]:
        for index, (extent, place, quantum, worth) in enumerate([*candidates, Candidate(1, work.elements)]):
            for line, merit in _ALIGNMENTS.items():
                alignment = max(work.group, line * limits.warp // 32 // work.itemsize)
                least = math.lcm(quantum, alignment // math.gcd(alignment, place))
                for batches in range(1, _batches(work) + 1):
                    steps = ceil_div(extent, batches * work.batch * least) * least
                    jump, run = steps * place, extent * place
                    busy = extent / (steps * work.batch * (ceil_div(extent, steps * work.batch) + _SET_UP))
                    whole = 1 if run == work.elements else jump / (jump + _SHORT_JUMP_BYTES / work.itemsize)
                    if run == work.elements or run >= jump:
                        yield (
                            worth * merit**work.written * busy * whole,
                            Repeats(index, steps, jump, run, alignment),
                        )

    return max(options(), key=lambda option: option[0])[1]


def block_size(limits: Limits) -> int:
    return limits.threads * THREADS // 512


def launch(variant: Variant, threads: int, records: Iterable[Any], limits: Limits) -> Launch:
    block = block_size(limits)
    load = threads / block / limits.multiprocessors
    block //= 2 if load < _FEW_BLOCKS else 1
    return Launch(
        variant, ceil_div(threads, block), block, 0, records, early=not _FEW_BLOCKS <= load < _ONE_WAVE
    )
