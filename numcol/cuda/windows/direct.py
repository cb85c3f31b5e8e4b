"""A thread computes a small block of windows straight from the image, and loads each of their pixels once.

Along the *vector axis*, the image's innermost, it loads and stores up to 16 bytes at a time. The first-level
cache serves the overlap between threads. No thread branches: a block that would reach past the last window
moves back, and computes some of its neighbour's windows again.
"""

import functools
import itertools
import math
from collections.abc import Sequence

import numpy as np

from numcol.core.dtypes import UINT64
from numcol.core.indexmath import CONSTANT, ceil_div
from numcol.core.tiles import Unsuitable
from numcol.cuda.runtime.launch import CHUNK, Limits, Schedule, check_short
from numcol.cuda.windows import jamming, packed, selecting
from numcol.cuda.windows.kernel_graph import Place, ThreadWindow
from numcol.jit.graph.nodes import INT32, UINT32, Node
from numcol.ops.windows.plan import Axis, Strided, WindowsPlan
from numcol.ops.windows.statistic import VALUE, Statistic

Results = dict[tuple[int, ...], tuple[Node, Node | None]]
_MOST_NODES = 3000  # of all a thread's windows: more take too long to compile
_ROWS, _WINDOWS = 4, 16  # of a thread. Short vectors get more rows, to make up so many windows
_MOST_LOADED_BYTES = 320  # by a thread
_MOST_TAPS = 64
_MOST_OVERLAP = 27  # windows on a pixel
_LIGHT_BYTES = 36  # of a window, for which half the registers do, so that twice the threads run
_THREADS, _REGISTERS = 128, 128


def _alignment(plan: WindowsPlan, array: Strided, dense: Sequence[int]) -> int:
    """In bytes, of the start of each run along the `dense` axes."""
    axes = plan.axes_of(array)
    steps = (step for at, step in enumerate(array.steps) if at not in dense and axes[at].size > 1)
    return math.gcd(CHUNK, plan.alignment, array.start, *steps)


class _Blocks:
    """How many windows a thread owns along each axis."""

    def __init__(self, plan: WindowsPlan, limits: Limits, single: bool = False) -> None:
        axes, result = plan.axes, plan.result
        self.phases = [at for at in range(len(axes)) if plan.is_phase(at)]
        self.extents = [axis.windows if at in self.phases else 1 for at, axis in enumerate(axes)]
        others = [at for at in range(len(axes)) if at not in self.phases]
        if not others:
            raise Unsuitable
        self.vector, self.repeats = others.pop(), 1
        self.dense: list[int] = []  # the axes along which the result has no gaps, outermost first
        for at in range(len(axes) - 1, self.vector - 1, -1):
            if result.steps[at] != result.dtype.itemsize * math.prod(self.extents[at + 1 :]):
                break
            self.dense.insert(0, at)
        if single or plan.windows < 4 * limits.threads * limits.multiprocessors:
            return  # a small call needs all the threads that it can get
        function = jamming.Function(packed.PackedGraph(plan, limits))
        most = (
            1
            if function.has_loops
            else _MOST_NODES // function.size * (1 + selecting.takes_pairs(plan, limits))
        )
        while 2 * math.prod(self.extents) <= most and self._can_widen(plan):
            self.extents[self.vector] *= 2
        others = [at for at in others if axes[at].windows > 2]
        rows = [at for at in others if axes[at].kernel > axes[at].stride] or others[-1:]
        most_rows = max(_ROWS, _WINDOWS // math.prod(self.extents))
        for at in (rows[::-1] * most_rows)[: most_rows.bit_length() - 1]:
            grown = [extent * (1 + (each == at)) for each, extent in enumerate(self.extents)]
            loaded = math.prod(min(a.reach(n), a.kernel * n) for a, n in zip(axes, grown, strict=True))
            fits = loaded * plan.sources[0].dtype.itemsize <= _MOST_LOADED_BYTES and math.prod(grown) <= most
            if fits and axes[at].windows >= 2 * grown[at] - 1:
                self.extents = grown
        if not others:  # a lone row: several blocks keep enough loads under way
            self.repeats = max(min(most // math.prod(self.extents), most_rows), 1)

    def _can_widen(self, plan: WindowsPlan) -> bool:
        axis, count = plan.axes[self.vector], 2 * self.extents[self.vector]
        loaded = count * ceil_div(axis.stride, 2)
        stored = count * plan.result.steps[self.vector]
        return (
            self.vector in self.dense
            and axis.windows % count == 0
            and stored <= _alignment(plan, plan.result, self.dense)
            and loaded * plan.sources[0].dtype.itemsize <= CHUNK
        )


class _Block:
    """The windows of one thread. `first` is the place of the first."""

    def __init__(self, graph: packed.PackedGraph, blocks: _Blocks, first: Place) -> None:
        self.graph, self.plan, self.blocks, self.first = graph, graph.plan, blocks, first
        # Windows ask for the same pixels again and again.
        self.pixel, self.piece = functools.cache(self._pixel), functools.cache(self._piece)
        self.words = functools.cache(self._words)

    def _is_always_inside(self, axis: Axis, at: int, low: int, high: int) -> bool:
        """Whether the pixels at these offsets from a block's first are in the image, for every block."""
        last = (axis.windows - self.blocks.extents[at]) * axis.stride
        return low >= axis.before and last + high - axis.before < axis.size

    def _piece(self, source: Strided, axis: Axis, offset: int) -> range:
        """The offsets along the vector axis that are loaded together with this one."""
        at, size = self.blocks.vector, source.dtype.itemsize
        count = self.blocks.extents[at]
        if source.steps[at] != size or count == 1:
            return range(offset, offset + 1)
        width = math.gcd(count * axis.stride, max(_alignment(self.plan, source, [at]) // size, 1))
        needed = {n * axis.stride + tap * axis.dilation for n in range(count) for tap in range(axis.kernel)}
        piece = range(start := offset - (offset - axis.before) % width, start + width)
        while len(piece) > 1:
            half, other = piece[: len(piece) // 2], piece[len(piece) // 2 :]
            half, other = (half, other) if offset in half else (other, half)
            is_whole = axis.border == CONSTANT and axis.size % len(piece) == 0  # in the image, or outside
            if not needed.isdisjoint(other) and (
                is_whole or self._is_always_inside(axis, at, piece[0], piece[-1])
            ):
                break
            piece = half
        return piece

    def _words(self, index: int, offsets: tuple[Node, ...], count: int) -> tuple[list[Node], Node]:
        """Of so many pixels along the vector axis, and whether they are in the image."""
        graph, source = self.graph, self.plan.sources[index]
        pixels, inside = [], graph.true
        for at, (axis, offset) in enumerate(zip(self.plan.axes_of(source), offsets, strict=True)):
            pixel = self.first[at] * axis.stride + offset
            if axis.before or axis.padded:
                pixel -= graph.given(("before", at), axis.before)
            low, more = offset.known, (count - 1) * (at == self.blocks.vector)
            if axis.padded and (
                low is None or not self._is_always_inside(axis, at, int(low), int(low) + more)
            ):
                pixel, is_inside = graph.in_image(at, pixel)
                inside &= is_inside
            pixels.append(pixel)
        address, size = graph.place(source, pixels), count * source.dtype.itemsize
        if size < 4:
            return [graph.load(address, np.dtype(f"u{size}")).astype(UINT32)], inside
        return graph.load_words(address, size // 4), inside

    def _pixel(self, index: int, *offsets: Node) -> Node:
        """At some offsets from the block's first."""
        graph, source, vector = self.graph, self.plan.sources[index], self.blocks.vector
        along, at, count = offsets[vector], 0, 1
        if along.known is not None:
            piece = self.piece(source, self.plan.axes_of(source)[vector], int(along.known))
            along, at, count = along.like(piece[0]), piece.index(int(along.known)), len(piece)
        words, inside = self.words(index, (*offsets[:vector], along, *offsets[vector + 1 :]), count)
        if source.dtype.itemsize == 8:
            bits = inside.where(packed.extracted(words, at, source.dtype), graph.pad(index, UINT64))
        else:
            word, at = divmod(at, 4 // source.dtype.itemsize)
            bits = packed.extracted([inside.where(words[word], graph.pad(index, UINT32))], at, source.dtype)
        return bits.decoded(source.dtype)

    def results(self) -> Results:
        """By their places in the block."""
        vector = self.blocks.vector
        found: Results = {}
        rows = itertools.product(
            *(range(1 if at == vector else n) for at, n in enumerate(self.blocks.extents))
        )
        for row in rows:
            places = [(*row[:vector], at, *row[vector + 1 :]) for at in range(self.blocks.extents[vector])]
            windows = [_Window(self, place) for place in places]
            found |= dict(zip(places, selecting.built(self.graph, windows), strict=True))
        return found

    def stores(self, results: Results) -> list[Node]:
        graph, result, blocks = self.graph, self.plan.result, self.blocks
        run = math.prod(blocks.extents[at] for at in blocks.dense)
        count = math.gcd(run, max(_alignment(self.plan, result, blocks.dense) // result.dtype.itemsize, 1))
        places, stores = sorted(results), graph.noted([fault for _, fault in results.values()])
        for start in range(0, len(places), count):
            address = graph.place(result, [a + b for a, b in zip(self.first, places[start], strict=True)])
            elements = [results[place][0] for place in places[start : start + count]]
            stores.append(graph.store(address, *packed.joined(elements)))
        return stores


class _Window(ThreadWindow):
    def __init__(self, block: _Block, place: Sequence[int]) -> None:
        super().__init__(
            block.graph, [a + b for a, b in zip(block.first, place, strict=True)], block.graph.true
        )
        self.block, self.place = block, place

    def tap(self, source: int, index: Place) -> Node:
        axes = self.graph.plan.axes_of(self.graph.plan.sources[source])
        offsets = zip(self.offsets(axes, index), self.place, axes, strict=True)
        return self.block.pixel(source, *(offset + at * axis.stride for offset, at, axis in offsets))


def _schedule(plan: WindowsPlan, limits: Limits, blocks: _Blocks, skipped: int = 0) -> Schedule:
    """Of all windows but the first `skipped` along the vector axis."""
    graph, threads = packed.PackedGraph(plan, limits), min(limits.threads, _THREADS)
    counted = [at for at in range(len(plan.axes)) if at not in blocks.phases]
    counts = [ceil_div(plan.axes[at].windows, blocks.extents[at]) for at in counted]
    counts[-1] -= skipped
    check_short(total := math.prod(counts))
    owned = []
    for turn in range(blocks.repeats):
        flat = (graph.block * blocks.repeats + turn) * threads + graph.thread
        digits = graph.digits(flat.minimum(graph.given("last", total - 1)), counts)
        first = [graph.constant(0, INT32)] * len(plan.axes)
        for at, digit in zip(counted, digits, strict=True):
            first[at] = digit * (extent := blocks.extents[at])
            if extent > 1 and at != blocks.vector:
                first[at] = first[at].minimum(graph.given(("last", at), plan.axes[at].windows - extent))
        if skipped:
            first[blocks.vector] += graph.given("skipped", skipped)
        owned.append(_Block(graph, blocks, first))
    results = [block.results() for block in owned]  # before any store, which no load could move past
    stores = [store for block, each in zip(owned, results, strict=True) for store in block.stores(each)]
    is_light = (
        isinstance(plan.function, Statistic)
        and plan.taps * max(plan.sources[0].dtype.itemsize, 4) <= _LIGHT_BYTES
    )
    registers = _REGISTERS // 2 if is_light else _REGISTERS
    return graph.schedule([stores], ceil_div(total, threads * blocks.repeats), threads, registers)


def any_windows(plan: WindowsPlan, limits: Limits) -> Schedule:
    """Where rows are aligned but end within a vector, their ends get a launch of their own."""
    plan = plan.with_channels_in_rows()
    blocks = _Blocks(plan, limits)
    at, axes = blocks.vector, list(plan.axes)
    if (whole := axes[at].windows // CHUNK * CHUNK) and whole < axes[at].windows:
        axes[at] = axes[at]._replace(windows=whole)
        wider = _Blocks(most := plan._replace(axes=tuple(axes)), limits)
        if wider.extents[at] > blocks.extents[at]:
            ends = _schedule(plan, limits, _Blocks(plan, limits, single=True), whole)
            return Schedule([*_schedule(most, limits, wider).launches, *ends.launches])
    return _schedule(plan, limits, blocks)


def _slides_faster(plan: WindowsPlan) -> bool:
    """Whether `boxes` wins though the box is small: 5x5 of wide numbers, or with the search for a winner."""
    function = plan.function
    if not isinstance(function, Statistic) or function.is_rank or function.footprint.packed:
        return False
    long_axes = sum(axis.kernel > 4 * axis.stride for axis in plan.axes)
    return long_axes > 1 and (function.source.itemsize >= 4 or function.output != VALUE)


def small_windows(plan: WindowsPlan, limits: Limits) -> Schedule:
    """Those that overlap too little to be worth staging."""
    overlap = math.prod(max(axis.kernel / axis.stride, 1) for axis in plan.axes)
    if overlap > _MOST_OVERLAP or plan.taps > _MOST_TAPS or _slides_faster(plan):
        raise Unsuitable
    return any_windows(plan, limits)
