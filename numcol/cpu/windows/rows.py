"""Combines the taps of windows along a row, where lanes cannot pass a running sum to each other.

A window is put together from a few shorter ones, which are stored, and those from still shorter ones. A very
long one is made of windows a vector long: those lie in one lane, and any number of them costs the same.
"""

import functools
from typing import NamedTuple

from numcol.core.indexmath import ceil_div
from numcol.cpu.windows.states import Readable, States, combined
from numcol.cpu.windows.tile import Tile
from numcol.jit.graph.folds import State
from numcol.jit.graph.nodes import Node
from numcol.ops.windows.monoids import Moments, Monoid

_SWEEP_COST, _MOST_PARTS = 7, 8


@functools.cache
def _cheapest(length: int, overlaps: bool, store_cost: int) -> tuple[int, int]:
    ways = [(length, 1)]
    for parts in range(2, min(length // 2, _MOST_PARTS) + 1):
        part, left = (ceil_div(length, parts), 0) if overlaps else divmod(length, parts)
        ways.append((_cheapest(part, overlaps, store_cost)[0] + store_cost + parts + left, part))
    return min(ways)


def _split(length: int, monoid: Monoid) -> tuple[int, int]:
    """The cheapest way to a window: its cost in loads, and the length of its parts."""
    return _cheapest(
        length, monoid.idempotent, 0 if isinstance(monoid, Moments) else 2
    )  # whose sums hide stores


def cost(length: int, lanes: int, monoid: Monoid) -> int:
    rest = min(length % lanes, 1) if monoid.idempotent else _split(length % lanes, monoid)[0]
    swept = _split(lanes, monoid)[0] + _SWEEP_COST + 3 + rest
    return min(_split(length, monoid)[0], swept)


def is_swept(length: int, lanes: int, monoid: Monoid) -> bool:
    return length >= 2 * lanes and cost(length, lanes, monoid) < _split(length, monoid)[0]


class _Term(NamedTuple):
    source: Readable
    start: Node  # of the row in it
    first: int  # tap of the window
    length: int


class Row:
    """The row's states start at an offset in `source`, and each has so many `taps`."""

    def __init__(self, tile: Tile, monoid: Monoid, source: Readable, start: Node, taps: int) -> None:
        self.tile, self.monoid, self.axis, self.taps = tile, monoid, tile.axes[-1], taps
        self.single = _Term(source, start, 0, 1)
        self.room, self.pixels = (
            tile.reach(0, tile.last, count) for count in (tile.cuts[-1].extent, tile.count[-1])
        )
        length, lanes = self.axis.kernel, tile.lanes
        if not is_swept(length, lanes, monoid):
            self.terms = self._terms(length)
            return
        most = self._swept(self._stored(lanes), length // lanes)
        rest = (
            [most._replace(first=length - most.length)]
            if monoid.idempotent
            else [term._replace(first=most.length + term.first) for term in self._terms(length % lanes)]
        )
        self.terms = [most, *rest]

    def window(self, place: Node, every: int = 1) -> State:
        return self._joined(self.terms, place, every)

    def _joined(self, terms: list[_Term], place: Node, every: int = 1) -> State:
        step = self.axis.dilation
        states = [
            each.source.load(each.start + place + each.first * step, each.length * self.taps, every)
            for each in terms
        ]
        return combined(self.monoid, states)

    def _starts(self, length: int) -> Node:
        """How many windows of a length the row has."""
        return self.pixels - (length - 1) * self.axis.dilation

    def _terms(self, length: int) -> list[_Term]:
        part = _split(length, self.monoid)[1]
        term, whole = self._stored(part) if part > 1 else self.single, length // part * part
        terms = [term._replace(first=first) for first in range(0, whole, part)]
        if self.monoid.idempotent:
            return terms + [term._replace(first=length - part)] * (whole < length)
        return terms + [self.single._replace(first=first) for first in range(whole, length)]

    def _stored(self, length: int) -> _Term:
        tile, terms = self.tile, self._terms(length)
        states = States(tile, self.monoid, self.room)
        with tile.loop(self._starts(length), step=tile.lanes) as place:
            states.store(place, self._joined(terms, place))
        return _Term(states, tile.integer(0), 0, length)

    def _swept(self, part: _Term, parts: int) -> _Term:
        """Van Herk's method: a suffix of one block of parts, and a prefix of the next."""
        tile, monoid, taps = self.tile, self.monoid, part.length * self.taps
        states, pitch = States(tile, monoid, self.room), part.length * self.axis.dilation
        starts = self._starts(parts * part.length)
        with (
            tile.loop(starts, step=parts * pitch) as block,
            tile.loop((block + pitch).minimum(starts), block, tile.lanes) as first,
        ):
            with tile.loop(-1, parts - 1, -1) as at:
                state = self._running(part.source.load(first + at * pitch, taps))
                states.store(first + at * pitch, state)
            with tile.loop(((starts - first + (pitch - 1)) // pitch).minimum(parts), 1) as at:
                prefix = self._running(part.source.load(first + (at + (parts - 1)) * pitch, taps))
                states.store(
                    first + at * pitch,
                    monoid.combine(states.load(first + at * pitch, (parts - at) * taps), prefix),
                )
        return _Term(states, tile.integer(0), 0, parts * part.length)

    def _running(self, new: State) -> State:
        """Combines a state from each turn of the innermost loop."""
        before = [self.tile.carry(field) for field in self.monoid.identity(self.tile)]
        for variable, field in zip(before, after := self.monoid.combine(before, new), strict=True):
            self.tile.advance(variable, field)
        return after
