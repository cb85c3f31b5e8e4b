"""The thread map of the gather kernels: which thread writes which elements of a dense array.

A thread does its index math for one element, and then *iterates*, a fixed *delta* further on each time. The
delta is a whole number of steps along one axis, so no other coordinate changes.
"""

import math
from collections.abc import Iterable, Iterator, Sequence
from typing import Any, NamedTuple

from numcol.core.axes import LoopDim
from numcol.core.indexmath import ceil_div, round_up
from numcol.cuda.columns import costs
from numcol.cuda.runtime.launch import CACHE_LINE, SECTOR, Launch, Limits, Variant

THREADS = 256  # in a block
_BATCHES = 1, 2, 3, 4, 6, 8  # that a thread may have
# Cycles for each byte written in deltas of whole cache lines, of whole sectors, and of less.
_ALIGNMENTS = {CACHE_LINE: 0, SECTOR: 0.0005, 1: 0.032}
_SCATTERED = 1  # cycles for each piece that a warp moves, where a delta is shorter than a cache line
_SPREAD = 0.07  # what memory loses when the iterations double, and the writes spread further
_START, _LATE_START, _LATENCY = 700, 2600, 900  # cycles
_FEW_BLOCKS, _ONE_WAVE = 2.5, 5.5  # a multiprocessor: below, blocks are halved; between, none starts early


class Candidate(NamedTuple):
    """An axis to iterate along. A *run* is a contiguous part of the array that spans it once."""

    extent: int
    place: int  # elements in each of its steps
    quantum: int = 1  # the steps in a delta must be a multiple of this


class Work(NamedTuple):
    """The array, and a thread's part in it."""

    elements: int
    itemsize: int
    packet: int  # neighbouring elements that a thread owns
    batch: int  # iterations that are unrolled
    set_up: float  # a warp's cycles for its index math
    iteration: float  # and for each iteration
    read: int  # bytes
    lines: float = 0  # that all loads touch
    trips: float = 1  # to memory, one after another, in a batch
    tail: float = 0  # blocks' worth of time that a multiprocessor loses while its last ones finish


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


def options(candidates: Sequence[Candidate], work: Work, limits: Limits) -> Iterator[Iterations]:
    for index, (extent, place, quantum) in enumerate([*candidates, Candidate(1, work.elements)]):
        for line in _ALIGNMENTS if extent > 1 or index == len(candidates) else ():
            alignment = max(work.packet, line * limits.warp // 32 // work.itemsize)
            least, run = math.lcm(quantum, alignment // math.gcd(alignment, place)), extent * place
            for steps in sorted({ceil_div(extent, count * work.batch * least) * least for count in _BATCHES}):
                if run == work.elements or steps <= extent:
                    delta = min(steps * place, round_up(run, alignment))
                    yield Iterations(index, steps, delta, run, alignment)


def _starts_early(load: float, margin: float = 0) -> bool:
    return not _FEW_BLOCKS * (1 - margin) <= load < _ONE_WAVE * (1 + margin)


def cycles(chosen: Iterations, work: Work, limits: Limits) -> float:
    count, written = limits.multiprocessors, work.elements * work.itemsize
    ragged = chosen.alignment * (chosen.run % chosen.alignment > 0)
    threads = work.elements // chosen.run * (min(chosen.delta, chosen.run) + ragged) / work.packet / count
    iterations = ceil_div(chosen.run, chosen.delta)
    batches, moved = ceil_div(iterations, work.batch), written + work.read
    line = chosen.alignment * work.itemsize * 32 // limits.warp
    memory = costs.memory(work.read, written) * (1 + _SPREAD * costs.uncached(moved) * math.log2(iterations))
    memory += written * next(extra for least, extra in _ALIGNMENTS.items() if line >= least)
    delta_bytes = chosen.delta * work.itemsize * 32 // limits.warp
    memory += moved * _SCATTERED * max(0, 1 / delta_bytes - 1 / CACHE_LINE)
    issue = threads / limits.warp * (work.set_up + batches * work.batch * work.iteration)
    issue *= 1 + work.tail / max(threads / block_size(limits), _ONE_WAVE)
    start = _START + _LATE_START * (not _starts_early(threads / block_size(limits), 0.04))
    waiting = _LATENCY * batches * work.trips
    return start + costs.overlapped(issue, work.lines / count, memory / count, waiting)


def choose(candidates: Sequence[Candidate], work: Work, limits: Limits) -> Iterations:
    return min(options(candidates, work, limits), key=lambda option: cycles(option, work, limits))


def block_size(limits: Limits) -> int:
    return limits.threads * THREADS // 512


def launch(variant: Variant, threads: int, records: Iterable[Any], limits: Limits) -> Launch:
    block = block_size(limits)
    load = threads / block / limits.multiprocessors
    block //= 2 if load < _FEW_BLOCKS else 1
    return Launch(variant, ceil_div(threads, block), block, 0, records, early=_starts_early(load))
