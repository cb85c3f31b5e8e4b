"""Plans a convolution as implicit GEMMs: one for each pass, and for each slice of a staged batch."""

import contextlib
import math
from collections.abc import Iterator

from numcol.core.indexmath import ceil_div, round_up
from numcol.core.tiles import Unsuitable
from numcol.cuda.conv import packing
from numcol.cuda.conv.igemm import launching, mainloop, merged_groups, staging, tiles
from numcol.cuda.conv.igemm.costs import Around
from numcol.cuda.conv.igemm.factors import Factor
from numcol.cuda.conv.igemm.launching import PAIR
from numcol.cuda.conv.igemm.mainloop import Mainloop
from numcol.cuda.conv.igemm.product import Product
from numcol.cuda.conv.igemm.staging import LEAST_ROOM
from numcol.cuda.conv.igemm.tiles import Choice
from numcol.cuda.conv.records import FILTER_BLOCK
from numcol.cuda.conv.split_k import Partials, filled
from numcol.cuda.runtime.launch import Launch, Limits, Schedule
from numcol.ops.conv.plan import ConvPlan, View, bytes_in
from numcol.ops.program import aligned

_LEAST_LIVE_SHARE = 0.65


def _distinct_bytes(view: View) -> int:
    return view.dtype.itemsize * math.prod(
        size for size, step in zip(view.shape, view.strides, strict=True) if step
    )


class _Candidate:
    """One way, within the room that the call has. Raises `Unsuitable` if there is too little."""

    def __init__(self, loop: Mainloop) -> None:
        self.loop, plan, self.batch = loop, loop.plan, loop.plan.result.shape[0]
        room, self.is_staged = staging.room_for(plan.image, plan.weight), loop.is_staged
        self._arrange()
        self.slice, self.staged_bytes = self.batch, 0  # images at a time
        if self.is_staged:
            whole_bytes = bytes_in(loop.staged(loop.image).view)
            taken = min(self.packed_bytes, bytes_in(plan.weight) * loop.gemm.weight_terms)  # less their zeros
            if length := staging.slice_length(self.batch, whole_bytes, room, taken):
                self.slice, self.staged_bytes = length, aligned(whole_bytes // self.batch * length)
            elif loop.by_tma:
                raise Unsuitable
            else:
                self.is_staged = False
                self._arrange()
        optional = loop.gemm.weight_terms > 1 or loop.cells[0].phases > 1  # the weights could be fewer
        if optional and self.packed_bytes > room + LEAST_ROOM:
            raise Unsuitable
        self.room = max(room - self.packed_bytes - self.staged_bytes, LEAST_ROOM)
        slices = ceil_div(self.batch, self.slice)
        repeats, moved = slices * len(self.products), bytes_in(plan.image, plan.weight, plan.result)
        moved += sum(map(_distinct_bytes, plan.operands))
        self.around = Around(repeats, slices, self.staged_bytes, self.packed_bytes, False, moved // repeats)

    def _loaded(self, image: Factor) -> Factor:
        return self.loop.staged(image) if self.is_staged else image

    def _arrange(self) -> None:
        self.products: list[Product] = []
        self.packed_bytes = 0
        for index in range(len(self.loop.passes)):
            self.products.append(Product(self.loop, index, self._loaded(self.loop.image), self.packed_bytes))
            self.packed_bytes += aligned(self.products[-1].packed_bytes)

    def choices(self, index: int = 0) -> Iterator[Choice]:
        """For one of the passes."""
        product = self.products[index]
        problem, itemsize = product.problem(self.slice, self.around), product.gemm.accumulator.itemsize
        split_bytes = aligned(problem.rows * problem.columns * problem.groups * itemsize)
        return tiles.choices(product.gemm, problem, self.room // split_bytes, self.loop.limits)

    def _launches(
        self, product: Product, choice: Choice, image: Factor, first: int
    ) -> tuple[list[Launch], int]:
        """Of one pass, and the bytes of its partial sums."""
        plan, count, splits = self.loop.plan, image.view.shape[0], choice.splits
        where, problem = product.of_images(first, count), product.problem(count, self.around)
        if splits == 1:
            choice, stored, bulk = launching.finished(
                plan, product.given, where, choice, product.may_interleave, product.recomputes
            )
            return [launching.launch(choice, problem, *product.loaded(image, choice.gemm), stored, bulk)], 0
        rows_first = 0 < abs(where.rows[0].steps[0]) < abs(where.columns[0].steps[0])
        partials = Partials.beside(plan, product.given, where, self.staged_bytes, rows_first)
        launch = launching.launch(choice, problem, *product.loaded(image, choice.gemm), partials.stored(PAIR))
        return [
            launch,
            partials.reduction(splits, product.recomputes, self.loop.limits),
        ], splits * partials.split_bytes

    def _packing(self) -> list[Launch]:
        loop, jobs = self.loop, [product.job for product in self.products if product.job]
        if loop.s2d:
            return [loop.s2d.packing(loop.plan.weight, round_up(loop.columns, FILTER_BLOCK), loop.limits)]
        return packing.launches(jobs, loop.to_weight, loop.limits, loop.gemm.weight_terms)

    def schedule(self, choice: Choice) -> Schedule:
        loop, plan, limits, most = self.loop, self.loop.plan, self.loop.limits, 0
        others = (
            tiles.cheapest(((each, None) for each in self.choices(index)), limits)[0]
            for index in range(1, len(self.products))
        )
        chosen = list(zip(self.products, (choice, *others), strict=True))
        launches = [filled(plan, each, limits) for each in plan.passes if each not in loop.passes]
        for first in range(0, self.batch, self.slice):
            image = loop.image.some_images(first, self.slice)
            launches += loop.staging(image) if self.is_staged else []
            for product, its_choice in chosen:
                more, partial_bytes = self._launches(product, its_choice, self._loaded(image), first)
                launches, most = launches + more, max(most, partial_bytes)
        return Schedule(launches, self.staged_bytes + most, self._packing(), self.packed_bytes)


def _cheapest(plan: ConvPlan, limits: Limits) -> tuple[Choice, _Candidate]:
    found: list[tuple[Choice, _Candidate]] = []
    for loop in mainloop.candidates(plan.without_unread_pixels(), limits):
        with contextlib.suppress(Unsuitable):
            candidate = _Candidate(loop)
            found += [(choice, candidate) for choice in candidate.choices()]
    return tiles.cheapest(found, limits)


def conv(plan: ConvPlan, limits: Limits) -> Schedule:
    if not plan.image.shape[2] or not any(all(c.kernel for c in dims) for dims in plan.passes):
        return Schedule([filled(plan, dims, limits) for dims in plan.passes])
    choice, candidate = _cheapest(plan, limits)
    return candidate.schedule(choice)


def by_cells(plan: ConvPlan, limits: Limits) -> Schedule:
    """Of a `Spaced` plan. A pass for each phase is better for small groups, and where one fills the GPU
    and has no zeros to multiply."""
    if plan.image.shape[1] > 1 and merged_groups.are_small(plan, False, limits):
        raise Unsuitable
    choice, candidate = _cheapest(plan, limits)
    (cells,), tile = candidate.loop.cells, choice.gemm.tile
    is_wide = plan.result.shape[2] >= tile.columns
    is_large = plan.result.size >= cells.phases * tile.rows * tile.columns * limits.multiprocessors
    if is_wide and is_large and not choice.gemm.skips and cells.live_share < _LEAST_LIVE_SHARE:
        raise Unsuitable
    return candidate.schedule(choice)
