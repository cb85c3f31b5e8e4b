"""A monoid's states in scratch memory, with an array for each field."""

import functools
import math
from collections.abc import Sequence
from typing import Protocol

from numcol.core.dtypes import INT64
from numcol.cpu.windows.staging import Places, Staged
from numcol.cpu.windows.tile import Lanes, Tile
from numcol.jit import host
from numcol.jit.graph.folds import State
from numcol.jit.graph.nodes import BOOL, INT32, Node, Operand
from numcol.ops.windows.monoids import Monoid, Winner
from numcol.ops.windows.plan import PLAIN, WindowsPlan


def monoid_of(plan: WindowsPlan, longest_chain: int) -> Monoid:
    monoid: Monoid = plan.function.monoid(1, longest_chain)
    monoid.idempotent = plan.function.overlaps(monoid)
    return monoid


def lanes_for(monoid: Monoid, most_bytes: int) -> int:
    """Whole vectors, with at most so many bytes of states if that allows one."""
    vectors = most_bytes // (host.VECTOR_BYTES * len(monoid.fields))
    return (host.VECTOR_BYTES << max(vectors.bit_length() - 1, 0)) // monoid.fields[0].itemsize


def ops_of(monoid: Monoid) -> float:
    """About how many instructions a lane needs to load a state and combine it."""
    return len(monoid.fields) ** 2 * monoid.fields[0].itemsize / host.VECTOR_BYTES


def counts_in_row(tile: Tile, places: Places) -> Node:
    """Whether each lane's pixel is no padding that does not count."""
    statistic, inside = tile.outline.function, tile.constant(True, BOOL)
    for at, (axis, place) in enumerate(zip(tile.axes, places, strict=True)):
        if axis.spatial != PLAIN:
            whole = tile.along(
                at,
                tile.first[at] * axis.stride + place,
                INT32 if statistic.short and axis.channels == 1 else INT64,
            )
            inside &= statistic.is_inside(Lanes(tile, places), axis.spatial, whole)
    return inside


def _tap_number(tile: Tile, places: Places, lane_step: int) -> Node:
    """Of a pixel, such that within any window it is the tap's number plus a constant."""
    shape, number = tile.outline.function.footprint.shape, tile.constant(0, INT32)
    for at, (axis, place) in enumerate(zip(tile.axes, places, strict=True)):
        if axis.spatial != PLAIN:
            steps = tile.along(at, place, INT32, lane_step) // (axis.dilation // axis.channels)
            number += steps * math.prod(shape[axis.spatial + 1 :])
    return number


class Readable(Protocol):
    def load(self, offset: Node, taps: Operand, every: int = 1) -> State:
        """A vector of states. Each has so many `taps`, if all of them count."""


class States:
    def __init__(self, tile: Tile, monoid: Monoid, length: Node) -> None:
        self.tile, self.counts = tile, tile.outline.function.counts_taps
        slack = tile.lanes * (2 + tile.axes[-1].stride)
        self.fields = [
            (dtype, tile.take((length + slack) * dtype.itemsize))
            for dtype in [INT32] * self.counts + [*monoid.fields]
        ]

    def load(self, offset: Node, taps: Operand, every: int = 1) -> State:
        tile = self.tile
        fields = [
            tile.read(start + offset * dtype.itemsize, dtype, every * dtype.itemsize)
            for dtype, start in self.fields
        ]
        return fields if self.counts else [tile.integer(taps).astype(INT32), *fields]

    def store(self, offset: Node, state: State) -> None:
        for (dtype, start), field in zip(self.fields, state[not self.counts :], strict=True):
            self.tile.write_lanes(start + offset * dtype.itemsize, field)


class Pixels:
    """The states of single taps, along the axes from `start` on.

    They are made of the staged pixels at each load, unless that needs their places, or they are to be
    `stored`. Then they are lifted once into `states`, which has room for so many times as many.
    """

    def __init__(self, tile: Tile, monoid: Monoid, start: int, stored: int = 0, slots: int = 1) -> None:
        self.tile, self.monoid, self.statistic = tile, monoid, tile.outline.function
        self.parts = [Staged(tile, part, start, slots=slots) for part in range(self.statistic.parts)]
        self.pitches, self.length = self.parts[0].pitches, self.parts[0].length
        self.slot_pitch = self.parts[0].slot_pitch
        stored = stored or slots * (self.statistic.counts_taps or isinstance(monoid, Winner))
        self.states = States(tile, monoid, self.slot_pitch * stored) if stored else None

    def fill(self, outer: Places = (), slot: Operand = 0) -> None:
        for part in self.parts:
            part.fill(outer, self._lift_row if self.states and part is self.parts[-1] else None, slot)

    def _lifted(self, offset: Node, inside: Node, every: int = 1, *number: Node) -> State:
        parts = [part.numbers(offset, every).astype(self.statistic.number) for part in self.parts]
        return self.monoid.lift([*parts, *number], self.statistic.counts(parts, inside))

    def _lift_row(self, offset: Node, places: Places) -> None:
        tile = self.tile
        assert self.states
        with tile.loop(tile.reach(0, tile.last, tile.count[-1]), step=tile.lanes) as place:
            inside, number = counts_in_row(tile, [*places, place]), _tap_number(tile, [*places, place], 1)
            state = self._lifted(offset + place, inside, 1, *[number] * isinstance(self.monoid, Winner))
            self.states.store(offset + place, state)

    def load(self, offset: Node, taps: Operand, every: int = 1) -> State:
        if self.states:
            return self.states.load(offset, taps, every)
        return self._lifted(offset, self.tile.constant(True, BOOL), every)


def combined(monoid: Monoid, states: Sequence[State]) -> State:
    return functools.reduce(monoid.combine, states)


def write_result(tile: Tile, monoid: Monoid, index: Sequence[Node], state: State) -> None:
    statistic, window = tile.outline.function, Lanes(tile, index)
    if isinstance(monoid, Winner):
        places = [each * axis.stride for each, axis in zip(index, tile.axes, strict=True)]
        tap = state[2] - _tap_number(tile, places, tile.axes[-1].stride)
        tile.write_result(index, statistic.bits_of_winner(window, tap, statistic.count_of(window, state)))
    else:
        tile.write_result(index, statistic.bits_of(window, monoid, state))
