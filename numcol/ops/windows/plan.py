"""A plan for a function of windows: all that a backend learns of a call."""

import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, Protocol

import numpy as np

from numcol.core import indexmath
from numcol.core.indexmath import CONSTANT
from numcol.jit.graph.folds import Index
from numcol.jit.graph.nodes import Graph, Node
from numcol.ops.program import FIRST_OPERAND

PLAIN = -1
_MOST_MERGED_CHANNELS = 15
_MOST_PHASES = 4  # of a gradient's stride, for a kernel to unroll them


class Axis(NamedTuple):
    """An axis of the image. Along a batch or the channels, each window is one pixel."""

    size: int
    kernel: int
    stride: int
    dilation: int
    before: int  # the padding; negative if the first window starts inside the image
    windows: int
    border: int = CONSTANT
    spatial: int = PLAIN  # which of the window's axes it is
    channels: int = 1  # that lie interleaved along it, and that all the numbers above count in

    def reach(self, windows: int) -> int:
        return indexmath.reach(windows, self.kernel, self.stride, self.dilation)

    @property
    def padded(self) -> bool:
        return self.before > 0 or self.reach(self.windows) - self.before > self.size


def plain_axis(size: int) -> Axis:
    return Axis(size, 1, 1, 1, 0, size)


class Strided(NamedTuple):
    """An array of the call: an image, an operand or the result."""

    slot: int
    steps: tuple[int, ...]  # in bytes, along each of the plan's axes
    dtype: np.dtype
    pad: bytes | None = None  # an image's pad value. The others have one element for each window
    start: int = 0
    scalar: bool = False  # always false, since the function holds any numbers


class Window(Protocol):
    """One window, as a kernel shows it to a window function."""

    graph: Graph
    least_itemsize: int  # narrower integers are no faster

    def tap(self, source: int, index: Index) -> Node:
        """A number of one of the plan's sources. An operand takes no index."""

    def position(self, spatial: int, dtype: np.dtype) -> Node:
        """Which window it is along an axis."""

    def number(self, place: int, dtype: np.dtype) -> Node:
        """One of `WindowsPlan.numbers`."""

    @property
    def constants(self) -> Node:
        """The address of the operation's constant."""

    @property
    def live(self) -> Node:
        """False where a lane or a thread has no window."""


class WindowFunction(Protocol):
    constant_bytes: int
    can_fault: bool

    def build(self, windows: Sequence[Window]) -> list[tuple[Node, Node | None]]:
        """For each of some windows in a row: the result's bits, and any fault: an int32, 0 for none."""


class WindowsPlan(NamedTuple):
    axes: tuple[Axis, ...]  # outermost first in the first image's memory
    sources: tuple[Strided, ...]
    result: Strided
    function: Any  # a `WindowFunction`
    numbers: tuple[int, ...]  # that the function reads at run time
    alignment: int  # divides every address

    @property
    def operands(self) -> list[Strided]:
        """The further inputs, in the order of their addresses."""
        return list({each.slot: each for each in self.sources if each.slot >= FIRST_OPERAND}.values())

    @property
    def windows(self) -> int:
        return math.prod(axis.windows for axis in self.axes)

    @property
    def taps(self) -> int:
        return math.prod(axis.kernel for axis in self.axes)

    @property
    def has_pixels(self) -> bool:
        return all(axis.size for axis in self.axes)

    def is_phase(self, at: int) -> bool:
        """Whether an axis has a few windows with the same taps, so that only their positions differ."""
        axis = self.axes[at]
        is_short = axis.spatial != PLAIN and axis.kernel == 1 and 1 < axis.windows <= _MOST_PHASES
        return is_short and not any(source.steps[at] for source in self.sources)

    def axes_of(self, array: Strided) -> tuple[Axis, ...]:
        return self.axes if array.pad is not None else tuple(plain_axis(axis.windows) for axis in self.axes)

    def with_rank(self, least: int) -> "WindowsPlan":
        """With axes of one pixel in front."""
        extra = max(least - len(self.axes), 0)
        *sources, result = (
            each._replace(steps=(0,) * extra + each.steps) for each in (*self.sources, self.result)
        )
        return self._replace(axes=(plain_axis(1),) * extra + self.axes, sources=tuple(sources), result=result)

    def with_innermost(self, index: int) -> "WindowsPlan":
        def moved(values: tuple[Any, ...]) -> tuple[Any, ...]:
            return *values[:index], *values[index + 1 :], values[index]

        *sources, result = (each._replace(steps=moved(each.steps)) for each in (*self.sources, self.result))
        return self._replace(axes=moved(self.axes), sources=tuple(sources), result=result)

    def with_channels_in_rows(self) -> "WindowsPlan":
        """Merges a few channels that come last with the axis before them, so that rows are long and dense."""
        *outer, row, last = self.with_rank(2).axes
        arrays, count = (*self.sources, self.result), last.size
        if len(self.axes) < 2 or last.spatial != PLAIN or count > _MOST_MERGED_CHANNELS or row.stride > 1:
            return self
        if any(each.steps[-2] != count * each.steps[-1] for each in arrays):
            return self
        lengths = {name: count * getattr(row, name) for name in ("size", "dilation", "before", "windows")}
        *sources, result = (each._replace(steps=each.steps[:-2] + each.steps[-1:]) for each in arrays)
        axes = *outer, row._replace(channels=count, **lengths)
        return self._replace(axes=axes, sources=tuple(sources), result=result)


class Words:
    """Gathers a kernel's run-time numbers as its graph is built. `read(place, dtype)` makes nodes."""

    def __init__(self, read: Callable[[int, np.dtype], Node], *first: int) -> None:
        self.read, self.values = read, list(first)

    def add(self, value: int, dtype: np.dtype) -> Node:
        self.values.append(value)
        return self.read(len(self.values) - 1, dtype)
