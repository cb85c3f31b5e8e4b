"""How the gathering kernels deal a dense array to their threads.

A thread does its index math for one place. Then it *repeats* its work a fixed *jump* further on, again and
again. The jump is a whole number of steps along one axis, so that on the others nothing changes.
"""

from collections.abc import Iterable, Sequence
from typing import NamedTuple

from numcol.cuda.launch import Limits
from numcol.indexmath import ceil_div

_THREADS_PER_MULTIPROCESSOR = 4096  # a few waves of them, for an even finish
_LEAST_THREADS = 1024  # on a multiprocessor: fewer would not keep the memory busy
_SET_UP = 1.0  # what the index math costs, in batches of repeats
_MOST_BATCHES = 8
# Jumps of whole cache lines are best, then of whole sectors: the others share a sector between two writers.
_ALIGNMENTS = {128: 1.0, 32: 0.98, 1: 0.85}
_SHORT_JUMP_BYTES = 64  # what it costs to start a piece of memory


class Candidate(NamedTuple):
    """An axis to repeat along. A *run* is the part of the array that it spans."""

    extent: int
    place: int  # elements in each of its steps
    quantum: int = 1  # the steps in a jump must be a multiple of this
    worth: float = 1.0


class Repeats(NamedTuple):
    candidate: int
    steps: int  # in a jump
    jump: int  # in elements, as are the next two
    run: int
    alignment: int  # divides the jump


def places(counts_and_steps: Sequence[tuple[int, int]], itemsize: int) -> list[int] | None:
    """The place value of each digit of an element's index; None unless the array is dense."""
    found, place = [1] * len(counts_and_steps), 1
    for index, (count, step) in sorted(enumerate(counts_and_steps), key=lambda digit: digit[1][1]):
        if count > 1:
            if step != place * itemsize:
                return None
            found[index], place = place, place * count
    return found


def _batches(in_all: int, limits: Limits) -> int:
    """For each thread."""
    share = in_all / limits.multiprocessors * 512 / limits.threads
    return min(
        round(max(share / _THREADS_PER_MULTIPROCESSOR, min(share / _LEAST_THREADS, 2), 1)), _MOST_BATCHES
    )


def choose(
    candidates: Sequence[Candidate], elements: int, itemsize: int, group: int, batch: int, limits: Limits
) -> Repeats:
    """For threads that own `group` neighbouring elements, and work on a `batch` of repeats at a time."""
    batches = _batches(elements // (group * batch), limits)

    def options() -> Iterable[tuple[float, Repeats]]:
        for index, (count, place, quantum, worth) in enumerate(candidates):
            for line, merit in _ALIGNMENTS.items():
                alignment = max(group, line * limits.warp // 32 // itemsize)
                least = next(
                    n for n in range(quantum, quantum * alignment + 1, quantum) if n * place % alignment == 0
                )
                for wanted in range(1, batches + 1):
                    steps = ceil_div(count, wanted * batch * least) * least
                    jump, run, done = steps * place, count * place, ceil_div(count, steps * batch)
                    busy = count / (steps * batch * (done + _SET_UP))
                    whole = 1 if run == elements else jump / (jump + _SHORT_JUMP_BYTES / itemsize)
                    if run == elements or run >= jump:
                        yield worth * merit * busy * whole, Repeats(index, steps, jump, run, alignment)

    return max(options(), key=lambda option: option[0])[1]
