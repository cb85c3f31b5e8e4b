"""Decides whether patterns are worth planning, and for how much of the call's budget."""

import math

from numcol.core.tiles import Unsuitable
from numcol.cpu.columns import budget
from numcol.ops.columns.plan import Plan

# Patterns take at least this many cycles for each byte moved, and should gain a few tens of microseconds.
_LEAST_CYCLES, _LEAST_GAIN = 0.06, 50_000
_MOST_TAPS = 1 << 10  # of a window; a larger one has long runs
_MOST_KINDS = 24  # along all axes together; more come from wide padding, where patterns seldom win
_USUAL_RANK = 4  # with more spatial axes every step takes longer, and there is time for only one plan
_MOST_CALLS, _CYCLES_IN_A_MICROSECOND = 100, 3000  # planning may take as long as so many calls on one core


class Effort:
    def __init__(self, plan: Plan, rival: float, moved_bytes: int) -> None:
        """`rival` is the cycles of the best path so far."""
        taps = math.prod(axis.kernel for axis in plan.spatial)
        if rival < _LEAST_CYCLES * moved_bytes + _LEAST_GAIN or taps > _MOST_TAPS:
            raise Unsuitable
        if len(plan.spatial) > _USUAL_RANK and rival < math.inf:
            raise Unsuitable
        self.rival, self._left = rival, _MOST_CALLS * rival / _CYCLES_IN_A_MICROSECOND
        self._slowness, self._kinds = max(len(plan.spatial) - _USUAL_RANK, 1), 0

    def _spend(self, microseconds: float) -> None:
        microseconds *= self._slowness
        self._left -= microseconds
        if self._left < 0:
            raise Unsuitable
        budget.spend(microseconds)

    def on_kinds(self, count: int) -> None:
        """Of tile, along one axis."""
        self._kinds += count
        if self._kinds > _MOST_KINDS and self.rival < math.inf:
            raise Unsuitable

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
