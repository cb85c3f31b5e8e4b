"""Plans `moments_kernel`: once, or where long sums are split among blocks, twice."""

import math
from collections.abc import Sequence
from typing import NamedTuple

from numcol.core.axes import LoopDim
from numcol.core.dtypes import FLOAT32, FLOAT64
from numcol.core.indexmath import ceil_div
from numcol.core.tiles import Unsuitable
from numcol.cuda.pointwise import access
from numcol.cuda.pointwise.access import Access
from numcol.cuda.runtime.launch import CHUNK, Launch, Limits, Schedule, check_short
from numcol.jit.tables import divisor
from numcol.ops.normalize.plan import MomentsPlan
from numcol.ops.normalize.sums import word_of
from numcol.ops.pointwise.plan import size_of

LOADS = 4  # of a thread, under way together
RADIX = 4  # of the tree in which a block adds its threads' sums
_MOST_LOADS = 64  # that one float32 sum takes
_FEW_LOADS = 16  # they take less time than a second kernel
# Vectors that neighbouring threads read side by side, the best first. Only a small call gains by few.
_WIDTHS, _NARROW = (32, 16, 8), (4, 2)
_BUSY_BLOCKS, RESIDENT = 1.5, 4  # on each multiprocessor


class Form(NamedTuple):
    """A vector has `together` terms of each of `members` sums."""

    accesses: tuple[Access, ...]
    together: int
    members: int
    reduced: int  # how many of the loops are. They come first
    powers: int
    threads: int


class _Grid(NamedTuple):
    """A block has `slots` kept vectors, and `lanes` threads for each. Of those, `side` are neighbours."""

    slots: int
    lanes: int
    side: int
    splits: int  # blocks that share a sum


def _in_vectors(dims: Sequence[LoopDim], length: int) -> list[LoopDim]:
    first = LoopDim(dims[0].extent // length, tuple(step * length for step in dims[0].steps))
    return [first, *dims[1:]] if first.extent > 1 or len(dims) == 1 else list(dims[1:])


def _vector(plan: MomentsPlan) -> tuple[int, int]:
    """`together` and `members`, of the widest that is always aligned."""
    size, (run, *_), (kept, *_) = plan.source.dtype.itemsize, plan.reduced, plan.kept
    most = 1 if plan.source.dtype == FLOAT64 else math.gcd(CHUNK, plan.source.alignment) // size
    while most > 1:
        together = math.gcd(run.extent, most) if run.steps[0] == size else 1
        members = math.gcd(kept.extent, most // together) if kept.steps[0] == together * size else 1
        dims = _in_vectors(plan.reduced, together) + _in_vectors(plan.kept, members)
        if not any(dim.steps[0] % (together * members * size) for dim in dims if dim.extent > 1):
            return together, members
        most //= 2
    return 1, 1


def _grid(kept: Sequence[LoopDim], reduced: Sequence[LoopDim], may_split: bool, limits: Limits) -> _Grid:
    threads, outputs, terms = limits.threads // 2, size_of(kept), size_of(reduced)
    run = reduced[0].extent if kept[0].extent == 1 or abs(reduced[0].steps[0]) < abs(kept[0].steps[0]) else 1
    filling = ceil_div(2 * RESIDENT * limits.multiprocessors * threads, outputs)
    wanted = max(min(filling, ceil_div(terms, LOADS)), ceil_div(terms, _MOST_LOADS))  # threads for each sum

    def shaped(width: int) -> _Grid:
        slots = ceil_div(kept[0].extent, ceil_div(kept[0].extent, max(min(width, threads) // run, 1)))
        lanes = min(threads // slots, max(wanted, min(run, width // 4)))
        lanes -= lanes % (side := min(run, lanes))
        return _Grid(min(threads // lanes // slots * slots, outputs), lanes, side, 1)

    for grid in map(shaped, _WIDTHS):
        is_busy = outputs >= _BUSY_BLOCKS * limits.multiprocessors * grid.slots
        if is_busy and terms <= grid.lanes * _MOST_LOADS:
            return grid
    for grid in map(shaped, _WIDTHS + _NARROW):
        if terms <= grid.lanes * 2 * LOADS:
            return grid
    if terms <= grid.lanes * _FEW_LOADS or not may_split:
        return grid
    grid = shaped(_WIDTHS[0])
    in_one_wave = RESIDENT * limits.multiprocessors // ceil_div(outputs, grid.slots)
    least, most = (ceil_div(terms, grid.lanes * loads) for loads in (_MOST_LOADS, LOADS))
    return grid._replace(splits=max(min(in_one_wave, most), least))


def _stage(plan: MomentsPlan, limits: Limits) -> tuple[Launch, MomentsPlan | None]:
    """With the plan of what it leaves to do."""
    together, members = _vector(plan)
    kept, reduced = _in_vectors(plan.kept, members), _in_vectors(plan.reduced, together)
    check_short(size_of(plan.kept), terms := size_of(reduced))
    slots, lanes, side, splits = _grid(kept, reduced, plan.source.dtype != FLOAT64, limits)
    result, planes, following, apart, member = plan.result, plan.planes, None, 0, plan.kept[0].steps[1]
    if splits > 1:
        last = LoopDim(splits, (0, 0))  # outermost
        (*steps, apart), following = plan.through_partial_sums(plan.kept, [last])
        partial = [
            LoopDim(dim.extent, (dim.steps[0], step)) for dim, step in zip(plan.kept, steps, strict=True)
        ]
        kept, member = _in_vectors(partial, members), steps[0]
        result, planes = following.source, (planes[0], following.planes[0])
    dims, buffers = [*reduced, *kept], (plan.source, result)
    accesses = (
        Access(plan.source.slot, plan.source.dtype, (True,) * len(dims), together * members),
        Access(result.slot, result.dtype, (False,) * len(reduced) + (True,) * len(kept), 1),
    )
    form = Form(accesses, together, members, len(reduced), plan.powers, limits.threads // 2)
    levels = ceil_div((lanes - 1).bit_length(), RADIX.bit_length() - 1)
    records = [
        (size_of(kept), terms, lanes, ceil_div(terms, splits * lanes * LOADS), levels),
        (*planes, apart, member, word_of(1 / plan.terms, FLOAT64), word_of(plan.eps or 0, FLOAT32)),
        [*map(divisor, (side, slots, splits))],
        [divisor(dim.extent) for dim in (*reduced[:-1], *kept[:-1])],
        access.words_of(buffers, dims),
    ]
    blocks, threads = ceil_div(size_of(kept), slots) * splits, slots * lanes
    check_short(blocks)
    shared = threads * members * plan.powers * FLOAT64.itemsize
    return access.launch(".normalize.moments_kernel", form, blocks, threads, shared, records), following


def schedule(plan: MomentsPlan, limits: Limits) -> Schedule:
    if not plan.terms * size_of(plan.kept):
        raise Unsuitable
    first, following = _stage(plan, limits)
    if following is None:
        return Schedule([first])
    return Schedule([first, _stage(following, limits)[0]], following.workspace_bytes)
