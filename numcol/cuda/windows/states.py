"""A statistic's monoid on a tile: the states of its pixels, and how shared memory holds states."""

import functools
import math
import operator
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from numcol.core.dtypes import FLOAT32, INT64
from numcol.core.tiles import Unsuitable
from numcol.cuda.runtime.launch import Limits
from numcol.cuda.windows import selecting
from numcol.cuda.windows.kernel_graph import Place, ThreadWindow
from numcol.cuda.windows.tiles import Buffer, Stores, Tile, reaches
from numcol.jit.graph import folds, selection
from numcol.jit.graph.folds import State
from numcol.jit.graph.nodes import INT32, UINT32, Node
from numcol.ops.windows import monoids
from numcol.ops.windows.plan import PLAIN, WindowsPlan
from numcol.ops.windows.statistic import VALUE, Statistic

_WORDS = 2  # of a state, from which on runs are shorter


class _FloatExtreme(monoids.Monoid):
    """Needs no keys."""

    def __init__(self, name: str) -> None:
        self.fields, self.neutral = [FLOAT32], math.inf if name == "min" else -math.inf
        self.instruction = selecting.instruction(name, FLOAT32)

    def _fields_of(self, parts: Sequence[Node]) -> State:
        return parts

    def combine(self, first: State, second: State) -> State:
        return first[0] + second[0], first[1].ptx(self.instruction, second[1])

    def bits(self, state: State, result: np.dtype) -> Node:
        return state[1].encoded(result)


class _Winner(monoids.Monoid):
    """The pixel of a minimum or maximum, as the largest of int64s: a key, and below it the pixel's number in
    the tile. That counts down, so that the first of equals wins."""

    _NAN = 2**31 - 1

    def __init__(self, statistic: Statistic) -> None:
        self.fields, self.neutral, self.statistic = [INT64], -(2**63), statistic

    def _fields_of(self, parts: Sequence[Node]) -> State:
        (value, pixel), least = parts, self.statistic.name == "min"
        key = selection.to_key(value + 0.0, least) if value.is_float else value.astype(INT32)  # -0.0 is 0.0
        key = key ^ -(2**31) if value.dtype == UINT32 else key
        key = value.is_nan().where(self._NAN, ~key if least else key)
        return [key.astype(INT64) << 32 | self._counted(value.is_nan(), pixel).view(UINT32).astype(INT64)]

    def _counted(self, is_nan: Node, pixel: Node) -> Node:
        return (is_nan & self.statistic.last_nan).where(pixel, ~pixel)

    def combine(self, first: State, second: State) -> State:
        return first[0] + second[0], first[1].maximum(second[1])

    def pixel(self, state: State) -> Node:
        is_nan = (state[1] >> 32).astype(INT32).equals(self._NAN) & (self.statistic.number == FLOAT32)
        return self._counted(is_nan, state[1].astype(INT32))


class States:
    """`checked` is as for `Tile`. A state's count is stored only where it can differ between windows."""

    def __init__(self, plan: WindowsPlan, limits: Limits, longest_chain: int) -> None:
        statistic = plan.function
        if not isinstance(statistic, Statistic) or statistic.is_rank:
            raise Unsuitable
        if not statistic.taps or statistic.is_blank:
            raise Unsuitable  # the result is a constant
        self.plan, self.statistic = plan, statistic
        if statistic.output != VALUE and statistic.number.itemsize > 4:
            raise Unsuitable
        self.monoid = statistic.monoid(4, longest_chain) if statistic.output == VALUE else _Winner(statistic)
        self._spatial = sorted(
            (at for at, axis in enumerate(plan.axes) if axis.spatial != PLAIN),
            key=lambda at: plan.axes[at].spatial,
        )
        self._stored = list(self.monoid.fields)
        if isinstance(self.monoid, monoids.Extreme):
            self._stored = [selection.key_dtype(statistic.number)]
            if statistic.number == FLOAT32 and selecting.has_instructions(FLOAT32, limits):
                self.monoid, self._stored = _FloatExtreme(statistic.name), [FLOAT32]
        self.words = sum(dtype.itemsize for dtype in self.monoid.fields) // 4 + statistic.skipna
        # Of windows in a thread's run, whose suffixes it holds in registers.
        self.longest_run = max(limits.warp >> (self.words // _WORDS).bit_length(), 2)

    def fields(self, taps: int) -> list[np.dtype]:
        """Of a buffer of states of up to so many taps."""
        return self._stored + [np.min_scalar_type(taps)] * self.statistic.counts_taps

    def varies(self, checked: bool) -> bool:
        return self.statistic.skipna or (self.statistic.counts_taps and checked)

    def _is_inside(self, tile: Tile, place: Place) -> Node:
        """Whether a pixel is not padding that does not count."""
        window: Any = ThreadWindow(tile.graph, tile.first, tile.graph.true)
        inside = [
            self.statistic.is_inside(window, axis.spatial, (first * axis.stride + at) // axis.channels)
            for axis, first, at in zip(self.plan.axes, tile.first, place, strict=True)
            if axis.spatial != PLAIN and self.statistic.masks(axis.spatial)
        ]
        return functools.reduce(operator.and_, inside, tile.graph.true)

    def restrict(self, tile: Tile) -> None:
        """A tile is inner only if all its pixels count: in a block of a larger image, some are padding."""
        reach = reaches(self.plan, tile.extents)
        for corner in [0] * len(reach), [each - 1 for each in reach]:
            tile.is_inner &= self._is_inside(tile, [tile.graph.constant(at, INT32) for at in corner])

    def each_way(self, tile: Tile, loops: Callable[[bool, Node | None], Stores]) -> Stores:
        """Loops over stored states, built twice if only those of inner tiles have a known count."""
        return loops(True, None) if self.varies(True) == self.varies(False) else tile.both_ways(loops)

    def of_pixel(self, tile: Tile, place: Place, checked: bool) -> State:
        parts = [
            tile.pixel(at, place, checked).decoded(source.dtype).astype(self.statistic.number)
            for at, source in enumerate(self.plan.sources)
        ]
        counts = self.statistic.counts(parts, self._is_inside(tile, place) if checked else tile.graph.true)
        if isinstance(self.monoid, _Winner):
            parts.append(
                folds.flat_index(tile.graph, self._numbering(tile), tuple(place[at] for at in self._spatial))
            )
        return self.monoid.lift(parts, counts)

    def _numbering(self, tile: Tile) -> list[int]:
        """The extents by which a tile's pixels are numbered, in the order of the window's axes."""
        return [1 << (self.plan.axes[at].reach(tile.extents[at]) - 1).bit_length() for at in self._spatial]

    def stored(self, buffer: Buffer, state: State, checked: bool) -> list[Node]:
        values = [*state[1:], state[0]] if self.varies(checked) else state[1:]
        return [value.astype(dtype) for value, dtype in zip(values, buffer.fields, strict=False)]

    def stage(self, tile: Tile, buffer: Buffer) -> Stores:
        return tile.stage(
            buffer, lambda at, checked: self.stored(buffer, self.of_pixel(tile, at, checked), checked)
        )

    def loaded(self, buffer: Buffer, place: Place, taps: int, checked: bool) -> State:
        """`taps` is the count of a state whose taps all count."""
        fields = [buffer.load(at, place).astype(dtype) for at, dtype in enumerate(self.monoid.fields)]
        count = buffer.load(len(fields), place).astype(INT32) if self.varies(checked) else place[0].like(taps)
        return count, *fields

    def bits(self, tile: Tile, place: Place, state: State) -> Node:
        """The result of the window at that place."""
        window: Any = ThreadWindow(tile.graph, *tile.window(place))
        if not isinstance(self.monoid, _Winner):
            return self.statistic.bits_of(window, self.monoid, state)
        pixel, axes = folds.unravelled(self._numbering(tile), self.monoid.pixel(state)), self.plan.axes
        index = [
            (each - place[at] * axes[at].stride) // axes[at].dilation
            for each, at in zip(pixel, self._spatial, strict=True)
        ]
        tap = folds.flat_index(tile.graph, self.statistic.footprint.shape, tuple(index))
        return self.statistic.bits_of_winner(window, tap, state[0])
