"""Tests several positions against their bounds at once, as the fields of one 64-bit *counter*.

A counter has a step along each dimension, like an address, so a kernel finds it by the same loop. The top
bit of a field is its *guard*: it is set while the position is not negative.
"""

import math
from collections.abc import Sequence
from typing import NamedTuple

from numba.extending import register_jitable

from numcol.core.tiles import Unsuitable
from numcol.jit.tables import Long


class Fields(NamedTuple):
    sizes: Long = 0
    guards: Long = 0


@register_jitable
def is_inside(counter: int, fields: Fields) -> bool:
    return counter & ~(counter - fields.sizes) & fields.guards == fields.guards


class Bounds(NamedTuple):
    start: int = 0  # the counter at index 0
    fields: Fields = Fields()
    grains: tuple[tuple[int, int], ...] = ()  # each field's unit, and the runs that are in or out together

    def plus(self, first: int, size: int, dims: Sequence[tuple[int, int]]) -> tuple["Bounds", int]:
        """With a position that must lie in `range(size)`. It starts at `first`, and moves along `dims`, each
        an extent and a step. Also returns the counter's step for one place, or 0 if it never leaves."""
        moves = [(extent - 1) * step for extent, step in dims]
        least, most = first + sum(min(move, 0) for move in moves), first + sum(max(move, 0) for move in moves)
        if least >= 0 and most < size:
            return self, 0
        unit = 1 << self.fields.guards.bit_length()
        guard = unit << max(most, size - min(least, 0)).bit_length()
        if guard >= 1 << 62:
            raise Unsuitable
        steps = sorted(abs(step) for extent, step in dims if extent > 1)
        grain = math.gcd(first, size, *steps[1:])
        fields = Fields(self.fields.sizes + size * unit, self.fields.guards + guard)
        return Bounds(self.start + guard + first * unit, fields, (*self.grains, (unit, grain))), unit

    def run(self, extent: int, step: int) -> int:
        """How many aligned neighbours along a dimension are all inside or all outside."""
        return math.gcd(extent, dict(self.grains).get(step, 1)) if step else extent
