"""Plans a weight gradient as implicit GEMMs. A row is a tap's channel, and a column a filter. The depth runs
through all the windows of the batch, and is split among the blocks."""

import contextlib
import math
from collections.abc import Iterator

from numcol.core.axes import LoopDim
from numcol.core.indexmath import ceil_div, round_up
from numcol.core.tiles import Unsuitable
from numcol.cuda.conv import space, taps_last
from numcol.cuda.conv.igemm import bulk_store, gradient_loop, launching, op_classes, staging, tiles
from numcol.cuda.conv.igemm.costs import Around, Problem
from numcol.cuda.conv.igemm.factors import Factor
from numcol.cuda.conv.igemm.gradient_loop import Copies, GradientLoop
from numcol.cuda.conv.igemm.launching import PAIR
from numcol.cuda.conv.igemm.staging import LEAST_ROOM
from numcol.cuda.conv.igemm.tiles import Choice
from numcol.cuda.conv.space import Space
from numcol.cuda.conv.split_k import Partials, filled
from numcol.cuda.runtime.launch import Limits, Schedule
from numcol.ops.conv.plan import ConvPlan, bytes_in

_SUMS_SHARE = 3  # partial sums may take one part in so many of the room, though the staged copies fill it


def _as_multiplied(where: Space, channels: int, shared: int) -> Space:
    """With the GEMM's rows: a tap has `channels`, and so many taps count before those."""
    where = where.lengthened(0, channels)
    if shared == 1:
        return where
    where = where.lengthened(1, round_up(where.rows[1].extent, shared))
    own, (taps, steps), *others = where.rows
    runs = LoopDim(taps // shared, tuple(step * shared for step in steps))
    return where._replace(rows=[LoopDim(shared, steps), own, runs, *others])


class _Candidate:
    """One way, within the room that the call has. Raises `Unsuitable` if there is too little."""

    def __init__(self, loop: GradientLoop) -> None:
        self.loop, self.batch = loop, loop.plan.result.shape[0]
        self.room = staging.room_for(loop.plan.image, loop.plan.result)
        whole_bytes = bytes_in(*(copy.view for _, copy in loop.staged(loop.wholes)[1].values()))
        self.length = length = staging.slice_length(self.batch, whole_bytes, self.room)  # images at a time
        if not length:
            raise Unsuitable
        self.swapped = swapped = loop.plan.weight_gradient_as_forward()
        self.slices, self.staged_bytes = ceil_div(self.batch, length), self._slice(0)[2]
        where = space.of_pass(swapped, swapped.passes[0], batch_first=True)
        self.partials = Partials.of_gradient(
            swapped, where, self.staged_bytes, loop.channels, loop.merge, loop.way.taps
        )
        self.may_finish, self.bulk = self.slices == loop.merge == 1, None
        if self.may_finish:
            self.finished, self.last = taps_last.after(swapped, loop.limits)
            self.where = _as_multiplied(
                space.of_pass(self.finished, swapped.passes[0], True), loop.channels, loop.way.taps
            )
            self.bulk = (
                bulk_store.of(self.where, swapped.result) if loop.by_tma and not loop.recomputes else None
            )

    def _slice(self, first: int) -> tuple[list[Factor], Copies, int]:
        return self.loop.staged([whole.some_images(first, self.length) for whole in self.loop.wholes])

    def _problem(self, images: int) -> Problem:
        loop, written, slices = self.loop, self.partials.written, self.slices
        moved = bytes_in(loop.plan.image, loop.plan.result) // slices + bytes_in(loop.plan.weight)
        around = Around(slices, slices, self.staged_bytes, 0, not self.may_finish, moved)
        return Problem(
            written.row_count, written.column_count, written.groups.extent, images * loop.image_depth,
            op_classes.longest_sum(self.swapped), loop.by_tma, loop.gathers, around, loop.lines,
            bulk=self.bulk, taps=math.prod(loop.plan.weight.shape[3:]),
        )  # fmt: skip

    def choices(self) -> Iterator[Choice]:
        room = max(self.room - self.staged_bytes, LEAST_ROOM, self.room // _SUMS_SHARE)
        most_splits = room // (self.partials.split_bytes * self.slices)
        return tiles.choices(self.loop.gemm, self._problem(self.length), most_splits, self.loop.limits)

    def schedule(self, choice: Choice) -> Schedule:
        loop, partials, launches = self.loop, self.partials, []
        alone, bulk = self.may_finish and choice.splits == 1, None
        for index, first in enumerate(range(0, self.batch, self.length)):
            (image, grad), copied, _ = self._slice(first)
            if alone:
                choice, stored, bulk = launching.finished(
                    self.finished, partials.dims, self.where, choice, False, loop.recomputes
                )
            else:
                stored = partials.stored(PAIR, index * choice.splits)
            problem, loaded = self._problem(image.view.shape[0]), loop.loaded(image, grad, choice.gemm)
            launches += [*loop.staging(copied), launching.launch(choice, problem, *loaded, stored, bulk)]
        if alone:
            return Schedule(launches + self.last, self.staged_bytes)
        splits = self.slices * choice.splits
        launches.append(partials.reduction(splits, loop.recomputes, loop.limits))
        return Schedule(launches, self.staged_bytes + splits * partials.split_bytes)


def weight_gradient(plan: ConvPlan, limits: Limits) -> Schedule:
    if not plan.result.shape[0]:
        swapped = plan.weight_gradient_as_forward()
        return Schedule([filled(swapped, swapped.passes[0], limits)])
    found: list[tuple[Choice, _Candidate]] = []
    for loop in gradient_loop.candidates(plan, limits):
        with contextlib.suppress(Unsuitable):
            candidate = _Candidate(loop)
            found += [(choice, candidate) for choice in candidate.choices()]
    choice, candidate = tiles.cheapest(found, limits)
    return candidate.schedule(choice)
