"""Decides whether patterns are worth planning, and for how long.

The steps of planning are counted at their usual times. No clock is read, so a plan never depends on one.
"""

from numcol.tiling import Unsuitable

# Patterns take at least this many cycles for each byte moved, and should gain a few tens of microseconds.
_LEAST_CYCLES, _LEAST_GAIN = 0.06, 50_000
_MOST_MICROSECONDS = 100_000
_MOST_CALLS, _CYCLES_IN_A_MICROSECOND = 100, 3000  # planning may take as long as so many calls on one core


class Effort:
    def __init__(self, rival: float, moved_bytes: int) -> None:
        """`rival` is the cycles of the best path so far."""
        if rival < _LEAST_CYCLES * moved_bytes + _LEAST_GAIN:
            raise Unsuitable
        self.rival, self._left = (
            rival,
            min(_MOST_CALLS * rival / _CYCLES_IN_A_MICROSECOND, _MOST_MICROSECONDS),
        )

    def _spend(self, microseconds: float) -> None:
        self._left -= microseconds
        if self._left < 0:
            raise Unsuitable

    def on_entries(self, count: int) -> None:
        """Sorting those of a pattern, or of a tile along one axis."""
        self._spend(180 + 0.2 * count)

    def on_a_round(self) -> None:
        """Finding one term for each vector of a pattern."""
        self._spend(15)

    def on_taps(self, count: int) -> None:
        self._spend(20 + 0.1 * count)

    def on_programs(self, programs: int, moves: int) -> None:
        self._spend(200 * programs + 25 * moves)
