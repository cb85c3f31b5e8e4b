"""Cuts a plan into tiles, and runs a path's passes on each."""

import array
import functools
import math
from collections.abc import Callable, Mapping, Sequence
from typing import NamedTuple

import numpy as np
from numba.extending import register_jitable

from numcol.core import indexmath
from numcol.core.indexmath import ceil_div, round_up
from numcol.core.tiles import Unsuitable
from numcol.cpu.runtime import threads
from numcol.cpu.runtime.compiler import Compiled, call_address, compile_function, on_words
from numcol.cpu.runtime.threads import launcher
from numcol.cpu.windows.tile import COUNT, FIRST, IN_PLACE, Cut, Header, Tile, table_of
from numcol.jit import host, memory, tables
from numcol.jit.graph.expression import Expression
from numcol.jit.graph.interpret import interpret
from numcol.jit.graph.nodes import Node
from numcol.jit.tables import word
from numcol.ops.algorithm import address_words
from numcol.ops.program import Addresses, Program
from numcol.ops.windows.plan import WindowsPlan

_MOST_SCRATCH = 256 << 20  # for the smallest tile
_MOST_PIXELS = 2**48  # of that tile, so that its sizes cannot overflow
_OP_BYTES = 4  # a vector instruction takes as long as moving so many bytes
_ROW_BYTES = 256  # starting a row takes as long as moving so many
_LEAST_TILE_WORK, _MOST_TILE_WORK = 192 << 10, 64 << 20  # in bytes moved
_DEAREST_CUT, _DEAREST_FOR_THREADS = 1.15, 1.6  # halving a tile may add so much work to its halos
_MOST_LINES = 64
_MOST_SPILLED = 2 << 20  # a tile up to this may stay too large for the cache
_MOST_PIXELS_PER_TAP = 16  # beyond that, most of a staged tile would be the gaps of strides and dilations
_USUAL_THREADS = 16  # for tiles that must not depend on the true number
_FIRST_EXTENT = len(Header._fields) + Cut._fields.index("extent")  # among the table's words


class Method(NamedTuple):
    """How a path computes a tile, for one outline."""

    passes: Sequence[Compiled]
    block: Sequence[int]  # the windows of one turn of its loops, which divide a tile's extents
    sizes: Expression  # of the scratch memory, and then whatever `extra` is called with
    ops: float  # vector instructions for each window
    scratch_bytes: int = 128 << 10  # that suit it
    growth: int = 4  # or for large windows, so many times those of the smallest tile
    in_place: bool = False  # whether its passes can do without staging where there is no padding
    extra: Callable[..., Sequence[int] | np.ndarray] = lambda: ()
    repeatable: bool = True  # whether the bits are the same however it is tiled
    longest: Mapping[int, int] = {}  # the most windows of a tile, along some axes


def sizes_of(tile: Tile, *more: Node) -> Expression:
    return Expression([tile.scratch_bytes, *more])


_put = on_words(memory.emit_store)


@register_jitable
def _set_windows(scratch: int, at: int, first: int, stop: int) -> None:
    _put(scratch + 8 * (FIRST + 2 * at), first)
    _put(scratch + 8 * (COUNT + 2 * at), stop - first)


_read_header, _read_cut = tables.reader(Header), tables.reader(Cut, first=len(Header._fields))


@register_jitable
def _run_passes(table: int, addresses: int, scratch: int, in_place: bool) -> None:
    _put(scratch + 8 * IN_PLACE, in_place)
    passes = _read_header(table, 0).passes
    while word(passes, 0):
        call_address(word(passes, 0), table, addresses, scratch)
        passes += 8


def _run_tiles(table: int, addresses: int, _: int, __: int, scratch: int, thread: int, threads: int) -> None:
    header = _read_header(table, 0)
    for tile in range(header.tiles * thread // threads, header.tiles * (thread + 1) // threads):
        rest, in_place = tile, True
        for at in range(header.rank - 1, -1, -1):
            cut = _read_cut(table, at)
            along = (cut.windows + cut.extent - 1) // cut.extent
            first, rest = rest % along * cut.extent, rest // along
            stop = min(first + cut.extent, cut.windows)
            _set_windows(scratch, at, first, stop)
            in_place &= min(stop, cut.high) - max(first, cut.low) >= cut.least
        for at in range(header.rank * in_place):  # its borders are peeled off, and staged
            cut, first = _read_cut(table, at), word(scratch, FIRST + 2 * at)
            stop = first + word(scratch, COUNT + 2 * at)
            if first < cut.low:
                _set_windows(scratch, at, first, cut.low)
                _run_passes(table, addresses, scratch, False)
            if cut.high < stop:
                _set_windows(scratch, at, cut.high, stop)
                _run_passes(table, addresses, scratch, False)
            _set_windows(scratch, at, max(first, cut.low), min(stop, cut.high))
        _run_passes(table, addresses, scratch, in_place)


@functools.cache
def _kernel() -> Compiled:
    return compile_function(_run_tiles, light=True)


def _interior(plan: WindowsPlan, method: Method) -> list[tuple[int, int]]:
    """The windows to read in place: whole blocks clear of the padding, if they are most of all."""
    found = []
    for axis, block in zip(plan.axes, method.block, strict=True):
        low, high = indexmath.steps_within(
            -axis.before, axis.stride, 0, axis.size - axis.reach(1) + 1, axis.windows
        )
        found.append((round_up(low, block), axis.windows - round_up(axis.windows - high, block)))
    pays = method.in_place and 4 * math.prod(max(high - low, 0) for low, high in found) >= 3 * plan.windows
    return found if pays else [(0, 0)] * len(found)


class _Tiler:
    def __init__(self, plan: WindowsPlan, method: Method) -> None:
        self.plan, self.method, self.interior = plan, method, _interior(plan, method)
        stored = sum(source.dtype.itemsize for source in plan.sources) * math.prod(
            min(axis.stride, axis.kernel) for axis in plan.axes
        )
        self.work = int(plan.windows * (stored + plan.result.dtype.itemsize + method.ops * _OP_BYTES))

    def cuts(self, extents: Sequence[int]) -> list[Cut]:
        given = zip(self.plan.axes, extents, self.interior, self.method.block, strict=True)
        return [
            Cut(axis.size, axis.before, axis.windows, extent, *inside, block)
            for axis, extent, inside, block in given
        ]

    def sizes(self, extents: Sequence[int]) -> list[int]:
        table = table_of(self.plan, Header(0, 0, 0, 0), self.cuts(extents))
        return [*map(int, interpret(self.method.sizes, [table, None, 0]))]

    def tiles(self, extents: Sequence[int]) -> int:
        return math.prod(
            ceil_div(axis.windows, extent) for axis, extent in zip(self.plan.axes, extents, strict=True)
        )

    def pixels(self, extents: Sequence[int]) -> int:
        return math.prod(axis.reach(extent) for axis, extent in zip(self.plan.axes, extents, strict=True))

    def cost(self, extents: Sequence[int]) -> float:
        """Of a window."""
        row = self.plan.axes[-1].reach(extents[-1]) * self.plan.sources[0].dtype.itemsize
        result = self.plan.result
        runs = [
            extent * step
            for extent, step in zip(extents[:-1], result.steps, strict=False)
            if step == result.dtype.itemsize
        ]
        return (
            self.pixels(extents) / math.prod(extents) * (1 + sum(_ROW_BYTES / each for each in (row, *runs)))
        )

    def _halved(self, extents: list[int], only_held: bool) -> list[int] | None:
        """Along the axis where that costs least. `only_held`, among those that the scratch grows with."""
        read = {node.detail[1] for node in self.method.sizes.nodes if node.op == "word"}
        ways = [
            [*extents[:at], round_up(ceil_div(extent, 2), block), *extents[at + 1 :]]
            for at, (extent, block) in enumerate(zip(extents, self.method.block, strict=True))
            if extent > block and (not only_held or _FIRST_EXTENT + at * len(Cut._fields) in read)
        ]
        return min(ways, key=self.cost, default=None)

    def _for_cache(self, extents: list[int]) -> list[int]:
        method = self.method
        least = math.inf if self.pixels(method.block) > _MOST_PIXELS else self.sizes(method.block)[0]
        if least > _MOST_SCRATCH:
            raise Unsuitable
        while (size := self.sizes(extents)[0]) > max(method.scratch_bytes, method.growth * least):
            halved = self._halved(extents, only_held=True)
            if not halved or (
                size <= _MOST_SPILLED and self.cost(halved) > _DEAREST_CUT * self.cost(extents)
            ):
                break
            extents = halved
        return extents

    def _for_threads(self, extents: list[int]) -> list[int]:
        count = threads.available() if self.method.repeatable else _USUAL_THREADS
        wanted = max(min(self.work // _LEAST_TILE_WORK, 4 * count), self.work // _MOST_TILE_WORK)
        while (tiles := self.tiles(extents)) < wanted and (halved := self._halved(extents, only_held=False)):
            if self.cost(halved) > (_DEAREST_FOR_THREADS if tiles < count else _DEAREST_CUT) * self.cost(
                extents
            ):
                break
            extents = halved
        return extents

    def extents(self) -> list[int]:
        plan, blocks = self.plan, self.method.block
        extents = [round_up(axis.windows, block) for axis, block in zip(plan.axes, blocks, strict=True)]
        if abs(plan.sources[0].steps[-1]) >= host.LINE:  # each pixel of a row has a line that later rows need
            extents[-1] = min(extents[-1], round_up(_MOST_LINES, blocks[-1]))
        extents = [min(extent, self.method.longest.get(at, extent)) for at, extent in enumerate(extents)]
        extents = self._for_threads(self._for_cache(extents))
        if self.pixels(extents) > _MOST_PIXELS_PER_TAP * plan.taps * math.prod(extents):
            raise Unsuitable
        return extents


def program(plan: WindowsPlan, method: Method) -> Program:
    tiler = _Tiler(plan, method)
    scratch_bytes, *sizes = tiler.sizes(extents := tiler.extents())
    passes = np.array([*(each.address for each in method.passes), 0], np.int64)
    extra, operands = np.asarray(method.extra(*sizes), np.int64), plan.operands
    header = Header(len(plan.axes), tiler.tiles(extents), passes.ctypes.data, extra.ctypes.data)
    table = np.array(table_of(plan, header, tiler.cuts(extents)), np.int64)
    launch = launcher(_kernel(), table, scratch_bytes, header.tiles, tiler.work)

    def run(addresses: Addresses, stream: int, keep_alive: object = (passes, extra)) -> None:
        held = array.array("q", address_words(operands, addresses) if operands else addresses)
        launch(held.buffer_info()[0], 0, 0, stream)

    return Program(run)
