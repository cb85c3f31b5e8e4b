"""A block's tile of windows: its extents and pixels, its arrays in shared memory, and loops over them."""

import contextlib
import functools
import math
import operator
from collections.abc import Callable, Sequence

import numpy as np

from numcol.core.indexmath import ceil_div
from numcol.core.tiles import Extents, Unsuitable, shrink
from numcol.cuda.runtime.launch import CACHE_LINE, CHUNK, Limits, Schedule
from numcol.cuda.windows.kernel_graph import KernelGraph, Place
from numcol.jit.graph import folds
from numcol.jit.graph.nodes import INT32, Node, bits_dtype
from numcol.ops.windows.plan import WindowsPlan

Stores = list[Node]
_BANK_BYTES = 4
_WINDOWS = 8  # of a tile, for each thread that a block may have
_COPIED = 8  # elements that a thread has under way at once
# Multiples of `Limits.shared_bytes` with which three blocks, two and one fit a large multiprocessor, and how
# much slower each runs for that.
_ROOMS = (2.85, 1), (4.3, 1.15), (math.inf, 1.6)


def reaches(plan: WindowsPlan, extents: Extents) -> list[int]:
    return [axis.reach(extent) for axis, extent in zip(plan.axes, extents, strict=True)]


def read_bytes(plan: WindowsPlan, pixels: Extents) -> int:
    """What reading a box of pixels costs: each row starts and ends within a cache line."""
    return math.prod(pixels[:-1]) * (pixels[-1] * max(plan.sources[0].dtype.itemsize, 4) + CACHE_LINE)


def fitted(
    counts: Extents,
    limits: Limits,
    shared_bytes: Callable[[Extents], int],
    cost: Callable[[Extents], float],
    growth: int,
) -> list[int]:
    """Powers of two, so that only an image smaller than a tile has a kernel of its own. With more room than
    usual, a tile may have `growth` times the windows."""

    def within(room: float, most: int) -> list[int]:
        full = [min(1 << (count - 1).bit_length(), most) for count in counts]
        return shrink(full, lambda each: math.prod(each) <= most and shared_bytes(each) <= room, cost)

    found = []
    for multiple, slowness in _ROOMS:
        with contextlib.suppress(Unsuitable):
            room = min(multiple * limits.shared_bytes, limits.most_shared_bytes)
            extents = within(room, _WINDOWS * limits.threads * (growth if slowness > 1 else 1))
            found.append((cost(extents) * slowness, extents))
    if not found:
        raise Unsuitable
    return min(found)[1]


class Buffer:
    """A box in shared memory, as an array for each field. Neighbouring rows start in different banks."""

    def __init__(
        self, extents: Extents, fields: Sequence[np.dtype], start: int = 0, alignment: int = 0
    ) -> None:
        """Its rows may need an `alignment` in bytes."""
        self.extents, self.fields, self.start, self.end = list(extents), fields, start, start
        self._arrays: list[tuple[int, list[int]]] = []  # their starts and steps
        for dtype in fields:
            unit = max(dtype.itemsize, _BANK_BYTES, alignment)
            row = (ceil_div(extents[-1] * dtype.itemsize, unit) | 1) * unit
            steps = [row * math.prod(extents[at + 1 : -1]) for at in range(len(extents) - 1)]
            self._arrays.append((self.end, [*steps, dtype.itemsize]))
            self.end += ceil_div(row * math.prod(extents[:-1]), CHUNK) * CHUNK

    def address(self, field: int, place: Place) -> Node:
        start, steps = self._arrays[field]
        return functools.reduce(operator.add, map(operator.mul, place, steps)) + start

    def load(self, field: int, place: Place) -> Node:
        return place[0].graph.load(self.address(field, place), self.fields[field], shared=True)

    def store(self, place: Place, values: Sequence[Node], wanted: Node | None = None) -> Stores:
        return [
            value.graph.store(self.address(field, place), value, wanted=wanted, shared=True)
            for field, value in enumerate(values)
        ]


def moved(place: Place, at: int, distance: Node | int) -> list[Node]:
    return [each + distance if axis == at else each for axis, each in enumerate(place)]


class Tile:
    """Places count from its first window, or from that window's first pixel.

    Most tiles lie wholly inside the image. Loops over pixels are built twice, and those skip every check.
    """

    def __init__(self, graph: KernelGraph, extents: Extents, threads: int) -> None:
        self.graph, self.plan, self.extents, self.threads = graph, graph.plan, extents, threads
        axes = self.plan.axes
        self.counts = [ceil_div(axis.windows, extent) for axis, extent in zip(axes, extents, strict=True)]
        self.first = list(map(operator.mul, graph.digits(graph.block, self.counts), extents))
        self.windows = [graph.given(("windows", at), axis.windows) for at, axis in enumerate(axes)]
        self.corner = [
            self.first[at] * axis.stride - graph.given(("before", at), axis.before)
            for at, axis in enumerate(axes)
        ]
        self.is_inner = graph.true
        for at, (axis, reach) in enumerate(zip(axes, reaches(self.plan, extents), strict=True)):
            self.is_inner &= self.corner[at].is_below(
                graph.given(("inner", at), max(axis.size - reach + 1, 0))
            )

    def pixel(self, index: int, place: Place, checked: bool) -> Node:
        """Its bits. Past the last window's pixels, it gives some other pixel's."""
        graph, source = self.graph, self.plan.sources[index]
        pixels, inside = list(map(operator.add, self.corner, place)), graph.true
        for at, axis in enumerate(self.plan.axes if checked else ()):
            if self.extents[at] > 1:
                last = axis.reach(axis.windows) - axis.before - 1
                pixels[at] = pixels[at].minimum(graph.given(("last", at), last))
            if axis.padded:
                pixels[at], is_inside = graph.in_image(at, pixels[at])
                inside &= is_inside
        bits = graph.load(graph.place(source, pixels), bits_dtype(source.dtype))
        return bits if inside.known else inside.where(bits, graph.pad(index, bits.dtype))

    def window(self, place: Place) -> tuple[list[Node], Node]:
        """Its index in the plan, and whether there is such a window."""
        index = list(map(operator.add, self.first, place))
        exists = (
            each < stop for each, stop, n in zip(index, self.windows, self.extents, strict=True) if n > 1
        )
        return index, functools.reduce(operator.and_, exists, self.graph.true)

    def store(self, place: Place, bits: Node, wanted: Node | None = None) -> Stores:
        """Of a window's result."""
        index, exists = self.window(place)
        address = self.graph.place(self.plan.result, index)
        return [self.graph.store(address, bits, wanted=exists if wanted is None else exists & wanted)]

    def sweep(self, counts: Extents, body: Callable[[Place], Stores], only: Node | None = None) -> Stores:
        """Shares a box among the threads, neighbours along its last axis."""
        graph, total = self.graph, math.prod(counts)
        stop = graph.constant(total, INT32)
        outermost = next((at for at, count in enumerate(counts) if count > 1), len(counts) - 1)

        def at_index(flat: Node) -> Stores:
            digits = folds.unravelled(counts[outermost:], flat)
            return body([*[flat >> 30] * outermost, *digits])  # zeros, whose uses stay behind the guard

        step = self.threads * (total > self.threads)
        return [
            graph.each_in_range(graph.thread, stop if only is None else only.where(stop, 0), step, at_index)
        ]

    def copy(
        self, extents: Extents, body: Callable[[Place], Callable[[Node], Stores]], only: Node | None = None
    ) -> Stores:
        """A sweep in which a thread takes several places at once. `body(place)` loads, and returns the
        function that stores if a node is true."""
        tall = [at for at, extent in enumerate(extents[:-1]) if extent >= _COPIED // 2]
        at = tall[-1] if tall else len(extents) - 1
        gap = ceil_div(extents[at], _COPIED)
        gap += 0 if tall else -gap % self.graph.limits.warp

        def several(place: Place) -> Stores:
            loaded = []
            for start in range(0, extents[at], gap):
                own, wanted = moved(place, at, start), self.graph.true
                if start + gap > extents[at]:
                    own[at], wanted = own[at].minimum(extents[at] - 1), own[at] < extents[at]
                loaded.append((body(own), wanted))
            return [each for store, wanted in loaded for each in store(wanted)]

        return self.sweep(
            [gap if axis == at else extent for axis, extent in enumerate(extents)], several, only
        )

    def both_ways(self, loops: Callable[[bool, Node], Stores]) -> Stores:
        """`loops(checked, only)`, for the inner tiles and for the others."""
        return loops(False, self.is_inner) + loops(True, ~self.is_inner)

    def stage(self, buffer: Buffer, fields: Callable[[Place, bool], Sequence[Node]]) -> Stores:
        """Fills a buffer with `fields(place, checked)`."""

        def body(checked: bool, place: Place) -> Callable[[Node], Stores]:
            return functools.partial(buffer.store, place, fields(place, checked))

        return self.both_ways(
            lambda checked, only: self.copy(buffer.extents, functools.partial(body, checked), only)
        )

    def schedule(self, phases: Sequence[Stores], registers: int, shared_bytes: int) -> Schedule:
        return self.graph.schedule(phases, math.prod(self.counts), self.threads, registers, shared_bytes)


def staged_tile(graph: KernelGraph, fields: Sequence[np.dtype], alignment: int = 0) -> tuple[Tile, Buffer]:
    """A tile whose pixels all fit a buffer with those fields."""
    plan, limits, threads = graph.plan, graph.limits, graph.limits.threads // 2

    def cost(extents: Extents) -> float:
        rows_in_warp = max(limits.warp / extents[-1], 1)  # whose threads may meet in a bank
        return read_bytes(plan, reaches(plan, extents)) / math.prod(extents) * rows_in_warp

    def buffer(extents: Extents) -> Buffer:
        return Buffer(reaches(plan, extents), fields, 0, alignment)

    extents = fitted([axis.windows for axis in plan.axes], limits, lambda each: buffer(each).end, cost, 1)
    staged = buffer(extents)
    if math.prod(extents) < limits.warp or math.prod(staged.extents) > plan.taps * math.prod(extents):
        raise Unsuitable  # most threads would idle, or most pixels be staged in vain
    return Tile(graph, extents, threads), staged
