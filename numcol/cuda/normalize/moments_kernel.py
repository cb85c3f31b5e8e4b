"""Means and variances. Each thread sums its share of the terms, and a block adds those in a fixed tree."""

import functools
from collections.abc import Sequence
from typing import Any

import numpy as np

from numcol.core.dtypes import FLOAT32, FLOAT64, INT64
from numcol.cuda.normalize.moments import LOADS, RADIX, RESIDENT, Form
from numcol.cuda.pointwise.access import first_record
from numcol.cuda.pointwise.cursor_device import Cursor, unravelled
from numcol.cuda.separable.block_graph import BlockGraph, divide
from numcol.jit.graph.nodes import Node
from numcol.jit.tables import Divisor
from numcol.ops.normalize import sums

_SIZE = FLOAT64.itemsize


class _Kernel(BlockGraph):
    """Shared memory has a row for each lane, with a sum for each power, member and slot."""

    def __init__(self, form: Form) -> None:
        super().__init__(first_record(form.accesses))
        self.form, self.is_partial = form, form.accesses[0].dtype == FLOAT64
        self.outputs, self.terms, self.lanes, self.turns, self.levels = (self.record(int) for _ in range(5))
        self.source_plane, self.result_plane, self.split_step, self.member_step = (
            self.record(np.int64) for _ in range(4)
        )
        self.share, self.eps = self.record(FLOAT64), self.record(FLOAT32)
        side, self.slots, self.splits = (self.record(Divisor) for _ in range(3))
        divisors = [self.record(Divisor) for _ in form.accesses[0].moves[2:]]
        self.reduced, self.kept = divisors[: form.reduced - 1], divisors[form.reduced - 1 :]
        self.source, self.result = (Cursor(self, each) for each in form.accesses)
        near, self.slot, far = unravelled(self.thread, [side, self.slots])
        self.own_lane, (self.group, self.split) = far * side.value + near, divide(self.block, self.splits)
        self.pitch = self.slots.value * (form.members * form.powers)

    def address(self, cursor: Cursor, slot: Node, term: Node) -> Node:
        output = (self.group * self.slots.value + slot).minimum(self.outputs - 1)
        index = unravelled(term, self.reduced) + unravelled(output, self.kept)
        return cursor.at(index, range(self.form.reduced))

    def vector(self, term: Node, power: int = 0) -> list[list[Node]]:
        """The terms of each member."""
        address = self.address(self.source, self.slot, term.minimum(self.terms - 1))
        numbers, together = self.source.read([address + self.source_plane * power]), self.form.together
        return [numbers[at : at + together] for at in range(0, len(numbers), together)]

    def own_sums(self) -> list[list[Node]]:
        """Of each member, in float64."""
        form, first, stride = (
            self.form,
            self.split * self.lanes + self.own_lane,
            self.splits.value * self.lanes,
        )
        anchors = [sums.pairwise(each) * (1 / form.together) for each in self.vector(first)]

        def powers(term: Node) -> list[Node]:
            if self.is_partial:
                return [
                    (term < self.terms).where(self.vector(term, power)[0][0], 0)
                    for power in range(form.powers)
                ]
            found: list[Node] = []
            for numbers, anchor in zip(self.vector(term), anchors, strict=True):
                deviations = [
                    (term < self.terms).where(x - anchor if form.powers > 1 else x, 0) for x in numbers
                ]
                found += map(
                    sums.pairwise, zip(*(sums.powers_of(x, form.powers) for x in deviations), strict=True)
                )
            return found

        def add(turn: Node, state: list[Node]) -> Sequence[Node]:
            terms = [first + (turn * LOADS + at) * stride for at in range(LOADS)]
            counts = [(term < self.terms).where(state[0].like(form.together), 0) for term in terms]
            found = [counts, *zip(*map(powers, terms), strict=True)]
            return [sum(new, old) for old, new in zip(state, found, strict=True)]

        zeros = [self.integer(0), *[anchors[0].like(0)] * (form.members * form.powers)]
        count, *totals = self.repeat(self.turns, zeros, add)
        each = [totals[at : at + form.powers] for at in range(0, len(totals), form.powers)]
        return (
            each
            if self.is_partial
            else [sums.widened(*pair, count) for pair in zip(each, anchors, strict=True)]
        )

    def shared(self, place: Node) -> Node:
        return self.read(place * _SIZE, FLOAT64, shared=True)[0]

    def in_turns(self, count: Node, body: Any) -> None:
        """Shares `body(item)` out among the threads."""
        self.repeat(count, [], lambda item, _: body(item) or (), self.thread, self.slots.value * self.lanes)

    def add_rows(self, _: Node, state: list[Node]) -> list[Node]:
        """One level of the tree."""
        left = (state[0] + (RADIX - 1)) // RADIX
        end, step = state[0] * self.pitch, left * self.pitch

        def add(item: Node) -> None:
            places = [item + step * at for at in range(RADIX)]
            terms = [
                (place < end).where(self.shared((place < end).where(place, item)), 0) for place in places
            ]
            self.write(item * _SIZE, sums.pairwise(terms), shared=True)

        self.in_turns(step, add)
        self.barrier()
        return [left]

    def store_result(self, item: Node) -> None:
        form, slots = self.form, self.slots.value
        slot, member = item // form.members, item % form.members
        totals = [self.shared((member + power * form.members) * slots + slot) for power in range(form.powers)]
        numbers = (
            totals if self.result.access.dtype == FLOAT64 else sums.finished(totals, self.share, self.eps)
        )
        address = self.address(self.result, slot, self.integer(0)) + member.astype(INT64) * self.member_step
        address += self.split.astype(INT64) * self.split_step
        for power, number in enumerate(numbers):
            self.result.write(
                [address + self.result_plane * power], [number], [self.group * slots + slot < self.outputs]
            )


@functools.cache
def build(form: Form) -> Any:
    graph = _Kernel(form)
    slots, row = graph.slots.value, graph.own_lane * graph.pitch + graph.slot
    for member, totals in enumerate(graph.own_sums()):
        for power, total in enumerate(totals):
            graph.write((row + slots * (power * form.members + member)) * _SIZE, total, shared=True)
    graph.barrier()
    graph.repeat(graph.levels, [graph.lanes], graph.add_rows)
    graph.in_turns(slots * form.members, graph.store_result)
    return graph.kernel(form.threads, RESIDENT)
