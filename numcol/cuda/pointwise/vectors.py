"""Plans `vectors_kernel`."""

import math
from typing import NamedTuple

from numcol.core.indexmath import ceil_div, round_up
from numcol.core.tiles import Unsuitable
from numcol.cuda.pointwise import access
from numcol.cuda.pointwise.access import Access
from numcol.cuda.runtime.launch import CHUNK, Limits, Schedule, check_short
from numcol.jit.tables import divisor
from numcol.ops.pointwise.applying import Applied
from numcol.ops.pointwise.plan import PointwisePlan

_REPEATS = 4  # vectors of a thread, whose loads are under way together
_MOST_ELEMENTS = 32  # of a thread
_SHORT = 4  # a thread that transposes takes the whole of a loop that is no longer
_RESIDENT = 4  # of the largest blocks, on a multiprocessor
_MOST_IDLE = 1.15  # the factor by which repeats may round a loop up


class Form(NamedTuple):
    """A thread has `length` neighbours along the innermost loop, `repeats` times along `loop`."""

    applied: Applied
    accesses: tuple[Access, ...]
    length: int
    repeats: int
    loop: int
    crossed: tuple[
        bool, ...
    ]  # for each array, whether its accesses go along `loop`. If any do, repeats touch
    threads: int


def vector_length(plan: PointwisePlan) -> int:
    """The widest array that does not broadcast moves 16 bytes at a time, if the run allows that."""
    sizes = [
        buffer.dtype.itemsize
        for at, buffer in enumerate(plan.buffers)
        if all(dim.steps[at] or dim.extent == 1 for dim in plan.dims)
    ]
    return math.gcd(plan.dims[0].extent, CHUNK // max(sizes, default=4))


def _transposing(plan: PointwisePlan) -> tuple[int, int, int] | None:
    """A tile that a thread reads along one loop and writes along the other."""
    if (crossing := plan.crossing()) is None:
        return None
    at, loop = crossing
    along, across = plan.dims[0].extent, plan.dims[loop].extent
    repeats = across if across <= _SHORT else math.gcd(across, CHUNK // plan.buffers[at].dtype.itemsize)
    most = min(CHUNK // plan.buffers[-1].dtype.itemsize, 1 << (_MOST_ELEMENTS // repeats).bit_length() - 1)
    if along <= _SHORT and plan.dims[loop].steps[-1] != along * plan.dims[0].steps[-1]:
        return (
            None  # with gaps between such short runs, neighbouring threads had better write neighbouring runs
        )
    return (along if along <= _SHORT else math.gcd(along, most), repeats, loop) if repeats > 1 else None


def _repeated(plan: PointwisePlan, limits: Limits) -> tuple[int, int, int]:
    """Along the loop on which most arrays stay still, so that the repeats share their loads."""
    length = vector_length(plan)
    if plan.size <= length * limits.multiprocessors * _RESIDENT * limits.threads:
        return length, 1, 0
    repeats = _REPEATS * (2 if length < _REPEATS else 1)
    counts = [plan.dims[0].extent // length, *(dim.extent for dim in plan.dims[1:])]

    def merit(loop: int) -> tuple[float, ...]:
        idle = round_up(counts[loop], repeats) / counts[loop]
        cuts_sectors = not loop and counts[loop] < repeats * limits.warp
        return -max(idle, _MOST_IDLE), not cuts_sectors, plan.dims[loop].steps.count(0), counts[loop]

    return length, repeats, max(range(len(counts)), key=merit)


def schedule(plan: PointwisePlan, limits: Limits) -> Schedule:
    if not plan.size:
        raise Unsuitable
    dims, tile = plan.dims, _transposing(plan)
    length, repeats, loop = tile or _repeated(plan, limits)
    crossed = tuple(
        bool(tile) and dims[loop].steps[at] == each.dtype.itemsize for at, each in enumerate(plan.buffers)
    )
    owned = [(0, length), (loop, repeats)] if tile else [(0, length)]
    accesses = tuple(
        access.access_of(buffer, at, dims, owned[::-1] if crossed[at] else owned)
        for at, buffer in enumerate(plan.buffers)
    )
    counts = [dims[0].extent // length, *(dim.extent for dim in dims[1:])]
    extent, counts[loop] = counts[loop], ceil_div(counts[loop], repeats)
    check_short(total := math.prod(counts), *(dim.extent // 2 for dim in dims))
    threads = limits.threads // 4
    form = Form(
        Applied.of(plan.formula, plan.buffers[-1].dtype), accesses, length, repeats, loop, crossed, threads
    )
    records = [total, extent, counts[loop], [*map(divisor, counts[:-1])], access.words_of(plan.buffers, dims)]
    return Schedule(
        [access.launch(".pointwise.vectors_kernel", form, ceil_div(total, threads), threads, 0, records)]
    )
