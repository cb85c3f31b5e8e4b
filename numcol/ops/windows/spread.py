"""The window functions of `reduce_windows_grad`. Their windows slide over the gradient."""

import functools
import math
import operator
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from numcol.core import indexmath
from numcol.core.dtypes import INT64
from numcol.jit.graph import folds
from numcol.jit.graph.folds import Index, State
from numcol.jit.graph.nodes import BOOL, INT32, UINT8, Node
from numcol.ops.windows import padding
from numcol.ops.windows.footprint import Footprint
from numcol.ops.windows.plan import PLAIN, Window

WINNERS, COUNTS = "winners", "counts"  # what a plan's second source may hold for each window


class Reach(NamedTuple):
    """How the reduction's windows reach the pixels of a cell, along one axis."""

    kernel: int
    dilation: int
    offset: int  # of the cell's first pixel, in the first of those windows
    step: int  # in pixels, from one of them to the next
    windows: int
    phase: int = PLAIN  # the number of the axis that counts the cell's pixels, if it has several


class Clipping(NamedTuple):
    """An axis whose padding does not count. A plan's numbers have a `Frame` for each axis."""

    axis: int
    kernel: int
    stride: int
    dilation: int


class Sharing(NamedTuple):
    """What each tap gets of its window's gradient."""

    mean: bool = False
    least: int = 1  # a window with fewer taps that count hands nothing back
    taps: int = 1  # that count, along the axes that are not clipped
    clipped: tuple[Clipping, ...] = ()


def _plus(first: State, second: State) -> State:
    """Unrolled taps that miss the pixel are constant zeros."""
    return first if second[0].known == 0 else second if first[0].known == 0 else [first[0] + second[0]]


class Spread(NamedTuple):
    """A pixel's gradient: the sum of its shares in the windows that reach it."""

    reaches: tuple[Reach, ...]
    accumulator: np.dtype
    result: np.dtype
    sharing: Sharing
    second: str | None = None
    footprint: Footprint | None = None  # the constant has a byte for each of its taps
    short: bool = True  # whether positions fit 32 bits

    @property
    def can_fault(self) -> bool:
        return False

    @property
    def constant_bytes(self) -> int:
        return math.prod(self.footprint.shape) if self.footprint else 0

    @property
    def _counts_differ(self) -> bool:
        return self.second == COUNTS or bool(self.sharing.clipped)

    def build(self, windows: Sequence[Window]) -> list[tuple[Node, Node | None]]:
        return [(self._total(window).encoded(self.result), None) for window in windows]

    def _total(self, window: Window) -> Node:
        zero, shape = window.graph.constant(0, self.accumulator), [reach.windows for reach in self.reaches]
        (total,) = folds.reduced(
            window.graph, shape, lambda index: [self._share(window, index)], _plus, [zero]
        )
        if self._counts_differ:
            return total
        return self._divided(total, window.graph.constant(self.sharing.taps, INT32))

    def _divided(self, value: Node, count: Node) -> Node:
        share = value / count.astype(value.dtype) if self.sharing.mean else value
        return (count >= min(self.sharing.least, 2**31 - 1)).where(share, 0)

    def _share(self, window: Window, index: Index) -> Node:
        tap, hits = self._tap_on_pixel(window, index)
        phases = sum(reach.phase != PLAIN for reach in self.reaches)
        index = *index, *[window.graph.constant(0, INT32)] * phases
        value = window.tap(0, index).astype(self.accumulator)
        if self.second == WINNERS:
            hits &= window.tap(1, index).astype(INT32).equals(tap)
        if self._counts_differ:
            value = self._divided(value, self._count(window, index))
        if self.footprint:
            hits &= self._is_in_footprint(window, hits.where(tap, 0))
        return hits.where(value, 0)

    def _tap_on_pixel(self, window: Window, index: Index) -> tuple[Node, Node]:
        """Which tap of one of the reduction's windows lies on the pixel, and whether any does."""
        graph, kind = window.graph, INT32 if self.short else INT64
        tap, hits = graph.constant(0, INT32), graph.constant(True, BOOL)
        for reach, at in zip(self.reaches, index, strict=True):
            offset = reach.offset - at.astype(kind) * reach.step
            if reach.phase != PLAIN:
                offset += window.position(reach.phase, kind)
            hits &= offset.is_below(indexmath.span(reach.kernel, reach.dilation))
            if reach.dilation > 1:
                hits &= (offset % reach.dilation).equals(0)
            tap = tap * reach.kernel + (offset // reach.dilation).astype(INT32)
        return tap, hits

    def _is_in_footprint(self, window: Window, tap: Node) -> Node:
        if tap.known is not None:
            return window.graph.constant(self.footprint.mask.flat[tap.known], BOOL)  # type: ignore[union-attr]
        return window.graph.load(window.constants + tap.astype(INT64), UINT8).differs(0)

    def _count(self, window: Window, index: Index) -> Node:
        if self.second == COUNTS:
            return window.tap(1, index).astype(INT32)
        count, kind = window.graph.constant(self.sharing.taps, INT32), INT32 if self.short else INT64
        for axis, kernel, stride, dilation in self.sharing.clipped:
            first, size = (window.number(2 * axis + field, kind) for field in range(2))
            first += window.position(axis, kind) * stride + index[axis].astype(kind) * self.reaches[axis].step
            count *= padding.taps_inside(first, size, kernel, dilation)
        return count


class Scatter(NamedTuple):
    """Stands in for a window function, on the CPU alone. Its plan has the reduction's own axes: the gradient
    and the winning taps have an element for each window, and the result one for each pixel."""

    kernel: tuple[int, ...]


class Presence(NamedTuple):
    """1 for a pixel that counts, and 0 for one that is skipped."""

    rank: int
    parts: int  # of each pixel, in which to look for a NaN

    can_fault, constant_bytes = False, 0  # type: ignore[misc]

    def build(self, windows: Sequence[Window]) -> list[tuple[Node, Node | None]]:
        graph = windows[0].graph
        index, true = (graph.constant(0, INT32),) * self.rank, graph.constant(True, BOOL)
        numbers = ([~window.tap(part, index).is_nan() for part in range(self.parts)] for window in windows)
        return [(functools.reduce(operator.and_, each, true).astype(UINT8), None) for each in numbers]
