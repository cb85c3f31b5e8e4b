"""Decides whether shuffles are worth planning, and for how much of the call's budget."""

import math

from numcol.core.tiles import Unsuitable
from numcol.cpu.columns import budget
from numcol.ops.columns.plan import Plan

# Shuffles take at least this many cycles for each byte moved, and should gain a few tens of microseconds.
_LEAST_CYCLES, _LEAST_GAIN = 0.06, 50_000
_MOST_TAPS = 1 << 10  # of a window; a larger one has long runs
_MOST_KINDS = 24  # along all axes together; more come from wide padding, where shuffles seldom win
_USUAL_RANK = 4  # with more spatial axes every step takes longer, and there is time for only one plan
_MOST_CALLS, _CYCLES_IN_A_MICROSECOND = 100, 3000  # planning may take as long as so many calls on one core


class PlanningTime:
    def __init__(self, plan: Plan, best_cycles: float, moved_bytes: int) -> None:
        """`best_cycles` are those of the path to beat, and infinite if no other has taken the plan."""
        taps = math.prod(axis.kernel for axis in plan.spatial)
        if best_cycles < _LEAST_CYCLES * moved_bytes + _LEAST_GAIN or taps > _MOST_TAPS:
            raise Unsuitable
        if len(plan.spatial) > _USUAL_RANK and best_cycles < math.inf:
            raise Unsuitable
        self.best_cycles, self._left = best_cycles, _MOST_CALLS * best_cycles / _CYCLES_IN_A_MICROSECOND
        self._slowness, self._kinds = max(len(plan.spatial) - _USUAL_RANK, 1), 0

    def spend(self, microseconds: float) -> None:
        microseconds *= self._slowness
        self._left -= microseconds
        if self._left < 0:
            raise Unsuitable
        budget.spend(microseconds)

    def spend_sorting(self, entries: int) -> None:
        self.spend(180 + 0.2 * entries)

    def count_kinds(self, kinds: int) -> None:
        self._kinds += kinds
        if self._kinds > _MOST_KINDS and self.best_cycles < math.inf:
            raise Unsuitable
