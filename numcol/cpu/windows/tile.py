"""The graph of the passes over one tile. A pass is a function of (table, addresses, scratch).

The table has a `Header`, a `Cut` for each axis, the words of each array, and the plan's numbers. The scratch
memory starts with what the tile's loop tells its passes.
"""

import contextlib
import functools
import operator
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np

from numcol.core.indexmath import CONSTANT
from numcol.cpu.runtime.compiler import Compiled, compile_function, on_words
from numcol.cpu.windows.outline import VARIES, dense_across_lanes
from numcol.jit import host, tables
from numcol.jit.graph.emit import emit
from numcol.jit.graph.expression import Expression
from numcol.jit.graph.folds import Index
from numcol.jit.graph.nodes import BOOL, INT32, Node, Operand, bits_dtype
from numcol.jit.graph.procedure import Procedure
from numcol.jit.primitives import rename
from numcol.ops.algorithm import address_place
from numcol.ops.program import WEIGHT
from numcol.ops.windows import padding
from numcol.ops.windows.plan import Axis, WindowsPlan

_ADDRESSES, _SCRATCH = 1, 2  # among a pass's arguments
RESULT_ARRAY = -1  # it follows the sources
# Words of the scratch memory: whether the tile is read in place; then for each axis, its windows.
IN_PLACE, FIRST, COUNT, FIRST_FREE = 0, 1, 2, 64


class Header(NamedTuple):
    rank: int
    tiles: int
    passes: int  # the address of a list of their addresses, which ends with 0
    extra: int  # that of a table of the path's own


class Cut(NamedTuple):
    """How an axis is cut into tiles."""

    size: Any
    before: Any
    windows: Any
    extent: Any  # of a tile, in windows
    low: Any  # the windows from `low` to `high` may be read in place, if there are at least `least`
    high: Any
    least: Any


def table_of(plan: WindowsPlan, header: Header, cuts: Sequence[Cut]) -> list[int]:
    arrays = [
        (each.start, tables.element_words(each.pad or b"").low, each.steps)
        for each in (*plan.sources, plan.result)
    ]
    return [*tables.flatten([header, cuts, arrays, plan.numbers])]


@functools.cache
def _compiled(expression: Expression, lanes: int) -> Compiled:
    run = on_words(lambda builder, *words: emit(builder, expression, words, lanes))

    def tile_pass(table: int, addresses: int, scratch: int) -> None:
        run(table, addresses, scratch)

    return compile_function(rename(tile_pass, expression, lanes), light=True)


class Tile(Procedure):
    """An *index* counts windows from the tile's first, and a *place* pixels from that window's first tap."""

    def __init__(self, outline: WindowsPlan, lanes: int) -> None:
        super().__init__()
        self.outline, self.axes, self.lanes = outline, outline.axes, lanes
        self.arrays, self.last = (*outline.sources, outline.result), len(outline.axes) - 1
        words = map(self.word, range(2**31))
        self.extra = [next(words) for _ in Header._fields][-1]
        self.cuts = [Cut(*(next(words) for _ in Cut._fields)) for _ in self.axes]
        self._words = [[next(words) for _ in range(2 + len(self.axes))] for _ in self.arrays]
        self._numbers = [next(words) for _ in outline.numbers]
        self.in_place = self.word(IN_PLACE, table=_SCRATCH).differs(0)
        self.first, self.count = (
            [self.word(field + 2 * at, table=_SCRATCH) for at in range(len(self.axes))]
            for field in (FIRST, COUNT)
        )
        self.scratch_bytes = self.integer(8 * FIRST_FREE)
        self._result_steps = [self.step(RESULT_ARRAY, at) for at in range(len(self.axes))]
        self._result = sum(map(operator.mul, self.first, self._result_steps), self.start(RESULT_ARRAY))
        self._hand_over: Callable[[], None] | None = None
        self._has_results = False
        if (across := dense_across_lanes(outline)) is not None:
            self._hand_over = functools.partial(self._transpose, across, self._result, self._result_steps)
            self._result, self._result_steps = self._result_buffer()

    def _result_buffer(self) -> tuple[Node, list[Node]]:
        size = self.outline.result.dtype.itemsize
        steps = [
            self.integer(size),
            ((self.cuts[-1].extent * size + (host.LINE - 1)) // host.LINE | 1) * host.LINE,
        ]
        for cut in reversed(self.cuts[:-1]):
            steps.append(steps[-1] * cut.extent)
        return self.take(steps.pop()), steps[::-1]

    def _transpose(self, across: int, result: Node, steps: Sequence[Node]) -> None:
        """Copies the buffer to the result, in the result's order."""
        order = sorted(range(len(self.axes)), key=lambda at: at == across)
        with self.nested([self.count[at] for at in order], [1] * len(order)) as found:
            index = [found[order.index(at)] for at in range(len(order))]
            bits = self.read(self.result_at(index), bits_dtype(self.outline.result.dtype))
            self.write(sum(map(operator.mul, index, steps), result), bits)

    def compile(self, lanes: int = 0) -> Compiled:
        """The statements since the last call, as a pass."""
        if self._hand_over and self._has_results:
            self._hand_over()
        return _compiled(self.finish(), lanes or self.lanes)

    def take(self, size: Node) -> Node:
        """An odd number of cache lines, so that arrays fall into different sets of the cache."""
        address = self.argument(_SCRATCH) + self.scratch_bytes
        self.scratch_bytes += ((size + (host.LINE - 1)) // host.LINE | 1) * host.LINE
        return address

    def address(self, slot: int) -> Node:
        return self.word(address_place(slot), table=_ADDRESSES)

    def start(self, array: int) -> Node:
        return self.address(self.arrays[array].slot) + self._words[array][0]

    def pad(self, source: int) -> Node:
        return self._words[source][1].astype(bits_dtype(self.arrays[source].dtype))

    def step(self, array: int, at: int) -> Node:
        known = self.arrays[array].steps[at]
        return self._words[array][2 + at] if known == VARIES else self.integer(known)

    def number(self, place: int, dtype: np.dtype) -> Node:
        return self._numbers[place].astype(bits_dtype(dtype)).decoded(dtype)

    def axis(self, source: int, at: int) -> Axis:
        """An operand has one pixel for each window."""
        axis = self.axes[at]
        return axis if self.arrays[source].pad is not None else axis._replace(kernel=1, stride=1, before=0)

    def reach(self, source: int, at: int, windows: Node) -> Node:
        axis = self.axis(source, at)
        return (windows - 1) * axis.stride + axis.reach(1)

    def corner(self, source: int, at: int) -> Node:
        """The position of the tile's first tap."""
        start = self.first[at] * self.axis(source, at).stride
        return start if self.arrays[source].pad is None else start - self.cuts[at].before

    def pixel(self, source: int, at: int, place: Node) -> tuple[Node, Node]:
        """The offset in bytes of the pixel that a place shows, and whether it shows one."""
        axis, position, size = self.axis(source, at), self.corner(source, at) + place, self.cuts[at].size
        if not axis.padded:
            return position * self.step(source, at), self.constant(True, BOOL)
        shows = position.is_below(size) | (axis.border != CONSTANT)
        return padding.source_along(axis, position, size) * self.step(source, at), shows

    def along(self, at: int, start: Node, dtype: np.dtype, lane_step: int = 1) -> Node:
        """A window's or a pixel's number in each lane, without any channels."""
        start = start.astype(dtype)
        return (start + self.lane().astype(dtype) * lane_step if at == self.last else start) // self.axes[
            at
        ].channels

    @contextlib.contextmanager
    def nested(self, counts: Sequence[Operand], steps: Sequence[int]) -> Iterator[list[Node]]:
        with contextlib.ExitStack() as loops:
            yield [
                loops.enter_context(self.blocks(count, step))
                for count, step in zip(counts, steps, strict=True)
            ]

    def vectors(self) -> contextlib.AbstractContextManager[list[Node]]:
        """Loops over the tile's windows, a vector at a time."""
        return self.nested(self.count, [1] * self.last + [self.lanes])

    def result_at(self, index: Sequence[Node]) -> Node:
        self._has_results = True
        return sum(map(operator.mul, index, self._result_steps), self._result)

    def write_result(self, index: Sequence[Node], *bits: Node, wanted: Node | None = None) -> None:
        """Of a vector of windows, or of several that interleave."""
        count, step = self.count[-1] - index[-1], self._result_steps[-1]
        self.write_lanes(
            self.result_at(index), *bits, count=count if wanted is None else wanted.where(count, 0),
            step=None if step.known == len(bits) * self.outline.result.dtype.itemsize else step,
        )  # fmt: skip


class Lanes:
    """A `Window` for each lane. `index` is that of the first, and `taps(source, index)` reads them."""

    least_itemsize = 1

    def __init__(
        self, tile: Tile, index: Sequence[Node], taps: Callable[[int, Index], Node] | None = None
    ) -> None:
        self.graph, self.index, self.number = tile, index, tile.number
        self.tap: Any = taps
        self.constants = tile.address(WEIGHT)

    @property
    def live(self) -> Node:
        tile = self.graph
        live = tile.lane() < (tile.count[-1] - self.index[-1]).minimum(tile.lanes).astype(INT32)
        for index, count in zip(self.index[:-1], tile.count, strict=False):
            live &= index < count
        return live

    def position(self, spatial: int, dtype: np.dtype) -> Node:
        tile = self.graph
        at = [axis.spatial for axis in tile.axes].index(spatial)
        is_whole = tile.axes[at].windows > 1  # an axis of phases, which no tile cuts
        return tile.along(at, self.index[at] if is_whole else tile.first[at] + self.index[at], dtype)
