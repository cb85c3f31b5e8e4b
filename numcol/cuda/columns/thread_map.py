"""The thread map of the gather kernels: which thread writes which elements of a dense array.

A thread does its index math for one element, and then *iterates*, a fixed *delta* further on each time. The
delta is a whole number of steps along one axis, so no other coordinate changes.
"""

import math
from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple

from numcol.core.axes import LoopDim
from numcol.core.indexmath import ceil_div
from numcol.cuda.runtime.launch import CACHE_LINE, SECTOR, Launch, Limits, Variant

THREADS = 256  # in a block
_BYTES_PER_THREAD = 72  # pay for its index math; with many more, the writes spread too far over memory
_SET_UP = 0.5  # what the index math costs, in unrolled batches of iterations
# The merit of a delta of whole cache lines, of whole sectors, and of one that gives a sector two writers.
_ALIGNMENTS = {CACHE_LINE: 1.0, SECTOR: 0.96, 1: 0.6}
_SHORT_DELTA_BYTES = 64  # what it costs to start writing at a new place
_FEW_BLOCKS, _ONE_WAVE = 2.5, 5.5  # a multiprocessor: below, blocks are halved; between, none starts early


class Candidate(NamedTuple):
    """An axis to iterate along. A *run* is a contiguous part of the array that spans it once."""

    extent: int
    place: int  # elements in each of its steps
    quantum: int = 1  # the steps in a delta must be a multiple of this
    worth: float = 1.0


class Work(NamedTuple):
    """The array, and a thread's part in it."""

    elements: int
    itemsize: int
    packet: int  # neighbouring elements that a thread owns
    batch: int  # iterations that are unrolled
    batch_bytes: float  # that those read and write
    written: float = 1.0  # the array's share of all that is moved


class Iterations(NamedTuple):
    candidate: int  # one past the last for a single iteration
    steps: int  # in a delta
    delta: int  # in elements, as are the next two
    run: int
    alignment: int  # divides the delta


def places(dims: Sequence[LoopDim], itemsize: int) -> list[int] | None:
    """Each dimension's place value in an element's flat index; None unless the array is dense."""
    found, place = [1] * len(dims), 1
    for index, (extent, (step,)) in sorted(enumerate(dims), key=lambda each: each[1].steps):
        if extent > 1:
            if step != place * itemsize:
                return None
            found[index], place = place, place * extent
    return found


def _batches(work: Work) -> int:
    return max(1, round(_BYTES_PER_THREAD / work.batch_bytes))


def choose(candidates: Sequence[Candidate], work: Work, limits: Limits) -> Iterations:
    def options() -> Iterable[tuple[float, Iterations]]:
        for index, (extent, place, quantum, worth) in enumerate([*candidates, Candidate(1, work.elements)]):
            for line, merit in _ALIGNMENTS.items():
                alignment = max(work.packet, line * limits.warp // 32 // work.itemsize)
                least = math.lcm(quantum, alignment // math.gcd(alignment, place))
                for batches in range(1, _batches(work) + 1):
                    steps = ceil_div(extent, batches * work.batch * least) * least
                    delta, run = steps * place, extent * place
                    busy = extent / (steps * work.batch * (ceil_div(extent, steps * work.batch) + _SET_UP))
                    whole = delta / (delta + _SHORT_DELTA_BYTES / work.itemsize * (run != work.elements))
                    if run == work.elements or run >= delta:
                        score = worth * merit**work.written * busy * whole
                        yield score, Iterations(index, steps, delta, run, alignment)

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
