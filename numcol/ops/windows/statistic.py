"""The window function of `reduce_windows`."""

import functools
import math
import operator
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from numcol.core import dtypes
from numcol.core.dtypes import FLOAT32, FLOAT64, INT64
from numcol.core.indexmath import CONSTANT
from numcol.jit.arithmetic import working
from numcol.jit.graph import folds, selection
from numcol.jit.graph.folds import Index, State
from numcol.jit.graph.nodes import BOOL, INT32, UINT8, Node
from numcol.ops.windows import monoids, padding, quantiles
from numcol.ops.windows.footprint import Footprint
from numcol.ops.windows.plan import Window

VALUE, INDEX, TAP = (
    "value",
    "index",
    "tap",
)  # of a minimum or maximum: it, its pixel, or its number in the window


class Frame(NamedTuple):
    """Where a plan's windows lie in the whole image, along one axis. These are the plan's numbers."""

    first: Any  # the position of the first window's first tap
    size: Any


class Slide(NamedTuple):
    stride: int
    dilation: int
    border: int
    masked: bool  # whether some taps lie in padding that does not count


class Statistic(NamedTuple):
    name: str
    source: np.dtype  # of a complex image, that of each part, and the same for the result
    result: np.dtype
    footprint: Footprint
    slides: tuple[Slide, ...]
    skipna: bool
    min_count: int
    q: float
    ddof: float
    output: str
    short: bool  # whether positions fit 32 bits
    parts: int = 1  # of each tap: the plan has a source for each
    part: int = 0  # of the result
    last_nan: bool = False  # of several NaNs the last wins, not the first
    nth: int | None = None  # the rank to select: no q need land on it exactly

    can_fault: bool = False

    @property
    def taps(self) -> int:
        return self.footprint.taps

    @property
    def constant_bytes(self) -> int:
        return 0 if self.footprint.table is None else self.footprint.table.nbytes

    @property
    def number(self) -> np.dtype:
        return UINT8 if self.source == BOOL else working(self.source)

    @property
    def masked(self) -> bool:
        return any(slide.masked for slide in self.slides)

    @property
    def counted(self) -> bool:
        """Whether windows differ in how many of their taps count."""
        return self.skipna or self.masked

    def masks(self, axis: int) -> bool:
        """Whether taps must be told from padding along an axis. Its zeros leave plain sums as they are."""
        adds = self.name in ("sum", "mean") or (self.name in ("var", "std") and self._has_power_sums)
        return self.slides[axis].masked and not (adds and not self.skipna and not self.footprint.packed)

    @property
    def counts_taps(self) -> bool:
        """Whether each tap must be asked if it counts."""
        return self.skipna or any(map(self.masks, range(len(self.slides))))

    @property
    def _has_power_sums(self) -> bool:
        return (
            dtypes.is_integer(self.source)
            and self.source.itemsize <= 2
            and self.taps <= monoids.PowerSums.MOST_TAPS
        )

    def overlaps(self, monoid: monoids.Monoid) -> bool:
        """Whether a window may be put together from parts that overlap, which would count some taps twice."""
        return monoid.idempotent and (self.min_count <= 1 or not self._counts_by_state)

    @property
    def _counts_by_state(self) -> bool:
        """Whether a window's position does not tell how many of its taps count."""
        return self.skipna or (self.masked and bool(self.footprint.packed))

    @property
    def is_blank(self) -> bool:
        """Whether it is the imaginary part of a real result."""
        return bool(self.part) and (self.parts == 1 or self.name not in ("sum", "mean"))

    @property
    def is_rank(self) -> bool:
        return self.name in ("median", "quantile")

    def monoid(self, least_itemsize: int, longest_chain: int) -> monoids.Monoid:
        """`longest_chain` is the most terms that are added one after the other."""
        wide = (
            FLOAT64 in (self.source, self.result)
            or longest_chain > dtypes.LONGEST_FLOAT32_SUM
            or self.taps > 2**24
        )
        floats = FLOAT64 if wide or not dtypes.is_float(self.source) else FLOAT32
        if self.name in ("min", "max"):
            return monoids.Extreme(self, least_itemsize) if self.output == VALUE else monoids.Winner(self)
        if self.name in ("sum", "mean"):
            return monoids.Sum(self, floats, least_itemsize)
        return monoids.PowerSums(self) if self._has_power_sums else monoids.Moments(self, floats)

    def build(self, windows: Sequence[Window]) -> list[tuple[Node, Node | None]]:
        if self.is_blank:
            return [(window.graph.constant(0, self.result).encoded(self.result), None) for window in windows]
        if self.is_rank:
            return [(bits, None) for bits in quantiles.bits_of(self, windows)]
        way = self._by_monoid if self.output == VALUE else self._winner
        return [(way(window), None) for window in windows]

    def counts(self, parts: Sequence[Node], inside: Node) -> Node:
        return functools.reduce(operator.and_, [~part.is_nan() for part in parts if self.skipna], inside)

    def finished(self, bits: Node, count: Node) -> Node:
        """Replaces the result of a window with too few taps that count."""
        least = max(self.min_count, self.name != "sum")
        if not self.counted and self.taps >= least:
            return bits
        missing = bits.graph.constant(math.nan if dtypes.is_float(self.result) else 0, FLOAT32).encoded(
            self.result
        )
        return (count >= min(least, 2**31 - 1)).where(bits, missing if self.output == VALUE else -1)

    def _frame(self, window: Window, axis: int) -> Frame:
        kind = INT32 if self.short else INT64
        return Frame._make(window.number(2 * axis + field, kind) for field in range(2))

    def _position(self, window: Window, axis: int, tap: Node) -> tuple[Node, Node]:
        """Of a tap in the whole image, and that image's size."""
        slide, frame = self.slides[axis], self._frame(window, axis)
        start = window.position(axis, frame.size.dtype) * slide.stride + frame.first
        return start + tap.astype(start.dtype) * slide.dilation, frame.size

    def is_inside(self, window: Window, axis: int, place: Node) -> Node:
        """Whether a pixel may count, so far from the first tap of the plan's first window along an axis."""
        first, size = self._frame(window, axis)
        return (place.astype(first.dtype) + first).is_below(size) | (not self.masks(axis))

    def tap(self, window: Window, index: Index) -> tuple[list[Node], Node]:
        """Its parts, and whether it counts."""
        parts, inside = (
            [window.tap(part, index).astype(self.number) for part in range(self.parts)],
            window.graph.constant(True, BOOL),
        )
        for axis in filter(self.masks, range(len(index))):
            inside &= Node.is_below(*self._position(window, axis, index[axis]))
        return parts, self.counts(parts, inside)

    def _count_along(self, window: Window, axis: int) -> Node:
        length, step = self.footprint.shape[axis], self.slides[axis].dilation
        if not self.slides[axis].masked:
            return window.graph.constant(length, INT32)
        start, size = self._position(window, axis, window.graph.constant(0, INT32))
        return padding.taps_inside(start, size, length, step)

    def taps_counted(self, window: Window) -> Node:
        graph, footprint = window.graph, self.footprint
        if not self.counted:
            return graph.constant(self.taps, INT32)
        if not self._counts_by_state:
            return functools.reduce(
                operator.mul, [self._count_along(window, axis) for axis in range(len(self.slides))]
            )
        return footprint.reduced(
            window, lambda index: [self.tap(window, index)[1].astype(INT32)],
            lambda a, b: [a[0] + b[0]], [graph.constant(0, INT32)],
        )[0]  # fmt: skip

    def count_of(self, window: Window, state: State) -> Node:
        """Of the taps that count, given the state of a whole window."""
        return state[0] if self._counts_by_state else self.taps_counted(window)

    def bits_of(self, window: Window, monoid: monoids.Monoid, state: State) -> Node:
        """The result, from the state of a whole window."""
        count = self.count_of(window, state)
        return self.finished(monoid.bits([count, *state[1:]], self.result), count)

    def _by_monoid(self, window: Window) -> Node:
        monoid = self.monoid(window.least_itemsize, max(self.footprint.shape))
        if window.graph.for_vectors and monoid.idempotent and self.number.kind == "f":
            monoid = monoids.FloatExtreme(self)
        state = self.footprint.reduced(
            window,
            lambda index: monoid.lift(*self.tap(window, index)),
            monoid.combine,
            monoid.identity(window.graph),
        )
        return self.bits_of(window, monoid, state)

    def _winner(self, window: Window) -> Node:
        graph, shape = window.graph, self.footprint.shape

        def step(state: State, index: Index) -> State:
            ((value,), counts), (best, tap, found) = self.tap(window, index), state
            beats = selection.beats(value, best, self.name == "min")
            if self.last_nan:
                beats = (value < best if self.name == "min" else value > best) | value.is_nan()
            wins = counts & (~found | beats)
            return (
                wins.where(value, best),
                wins.where(folds.flat_index(graph, shape, index), tap),
                found | counts,
            )

        start = [graph.constant(0, dtype) for dtype in (self.number, INT32, BOOL)]
        return self.bits_of_winner(
            window, self.footprint.scanned(window, start, step)[1], self.taps_counted(window)
        )

    def bits_of_winner(self, window: Window, tap: Node, count: Node) -> Node:
        graph, shape = window.graph, self.footprint.shape
        flat, inside = graph.constant(0, INT64), graph.constant(True, BOOL)
        for axis, (slide, at) in enumerate(zip(self.slides, folds.unravelled(shape, tap), strict=True)):
            position, size = self._position(window, axis, at)
            inside &= position.is_below(size) | (slide.border != CONSTANT)
            flat = flat * size.astype(INT64) + padding.source_pixel(position, size, slide.border).astype(
                INT64
            )
        found = tap.astype(self.result) if self.output == TAP else inside.where(flat, -1)
        return self.finished(found.encoded(self.result), count)

    def rank(self, count: Node) -> tuple[Node, Node]:
        """The rank at or below the quantile, and how far beyond it that lies."""
        if self.nth is not None:
            return count.graph.constant(self.nth, INT32), count.graph.constant(0, FLOAT64)
        place = (count - 1).maximum(0).astype(FLOAT64) * self.q
        return place.astype(INT32), place - place.astype(INT32).astype(FLOAT64)

    def between(self, low: Node, high: Node, count: Node, has_nan: Node) -> Node:
        """The result's bits, from the values of that rank and of the next."""
        fraction = self.rank(count)[1]
        if low.is_float:
            low, high = (
                each.astype(FLOAT64 if self.result == FLOAT64 else each.dtype) for each in (low, high)
            )
            value = has_nan.where(
                math.nan, selection.interpolated(low, high, fraction, self.name == "median")
            )
            return self.finished(value.encoded(self.result), count)
        inexact = selection.interpolated(low, high, fraction, self.name == "median").encoded(self.result)
        return self.finished(
            (fraction.equals(0) | low.equals(high)).where(low.encoded(self.result), inexact), count
        )
