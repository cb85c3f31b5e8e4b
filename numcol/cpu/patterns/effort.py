"""Decides whether patterns are worth planning, and for how much of the call's budget."""

import math

from numcol.cpu import budget
from numcol.plan import Plan
from numcol.tiling import Unsuitable

# Patterns take at least this many cycles for each byte moved, and should gain a few tens of microseconds.
_LEAST_CYCLES, _LEAST_GAIN = 0.06, 50_000
_MOST_TAPS = 1 << 10  # of a window; a larger one has long runs
_MOST_CALLS, _CYCLES_IN_A_MICROSECOND = 100, 3000  # planning may take as long as so many calls on one core


class Effort:
    def __init__(self, plan: Plan, rival: float, moved_bytes: int) -> None:
        """`rival` is the cycles of the best path so far."""
        taps = math.prod(axis.kernel for axis in plan.spatial)
        if rival < _LEAST_CYCLES * moved_bytes + _LEAST_GAIN or taps > _MOST_TAPS:
            raise Unsuitable
        self.rival, self._left = rival, _MOST_CALLS * rival / _CYCLES_IN_A_MICROSECOND

    def _spend(self, microseconds: float) -> None:
        self._left -= microseconds
        if self._left < 0:
            raise Unsuitable
        budget.spend(microseconds)

    def on_entries(self, count: int) -> None:
        """Sorting those of a pattern, or of a tile along one axis."""
        self._spend(180 + 0.2 * count)

    def on_a_round(self, lanes: int) -> None:
        """Finding one term for each vector of a pattern."""
        self._spend(15 + 0.02 * lanes)

    def on_masks(self, count: int) -> None:
        self._spend(0.8 * count)

    def on_taps(self, count: int) -> None:
        self._spend(20 + 0.1 * count)

    def on_programs(self, programs: int, moves: int) -> None:
        self._spend(200 * programs + 25 * moves)
