"""Programs of moves. A move applies one action to a strided box; a tile's program is a few of them.

Planning happens here, in Python and once for each shape, so the compiled kernels stay small and serve every
window, rank and layout.
"""

import itertools
import math
from collections.abc import Callable, Iterable, Sequence
from typing import Any, NamedTuple

import numpy as np

from numcol.core.indexmath import ceil_div
from numcol.core.tiles import Unsuitable
from numcol.cpu.columns import budget
from numcol.jit import tables
from numcol.jit.host import LINE, VECTOR_BYTES

# Where a move's operands lie.
SOURCE, TARGET, WEIGHTS, SCRATCH, TABLE = range(5)
Place = tuple[int, int]  # a buffer, and an offset in bytes

# What it does. `extra` is a third operand; a SPLAT action reads one element of it for each run.
COPY, COPY_MASKED, STREAM, FILL, REDUCE, REDUCE_SPLAT, MERGE, MERGE_SPLAT, FINISH = range(9)
GATHER, GATHER_MASKED, GATHER_PAIRS, FIRST_TRANSPOSE = range(9, 13)
_SPLAT_TWIN = {REDUCE: REDUCE_SPLAT, MERGE: MERGE_SPLAT}

INNER_LOOPS = 3  # those that a microkernel runs by itself
FIXED_LOOPS = INNER_LOOPS + 1  # those that every move has; further ones cost a division for each turn
_LOOKAHEAD = 2048  # bytes of work between a prefetch and its use: about memory's latency times its rate
_LONGEST_LOOKAHEAD = 16 << 10  # what is fetched earlier leaves the first-level cache unused
# A few turns of so short a copy cost less than starting their loop, so a longer loop goes inside it.
_TINY_RUN, _FEW_TURNS = 16, 5
MOVE_MICROSECONDS = 25  # to plan one
_MOST_PROGRAMS = 1024
_MOST_WORDS = 1 << 19


class Loop(NamedTuple):
    """One axis of a box: a count, and each operand's step in bytes."""

    times: int
    target: int
    source: int = 0
    extra: int = 0


class Move(NamedTuple):
    """In the table, its loops follow it, innermost first."""

    action: int
    run: int  # neighbouring elements, inside all the loops
    target_buffer: int
    target: int
    source_buffer: int
    source: int
    extra_buffer: int
    extra: int
    target_ahead: int  # how far from each access to prefetch
    source_ahead: int
    taps: int  # where a gather's list lies in the table
    run_growth: int  # for each turn of the last fixed loop
    loop_growth: int  # the same, of the first loop
    outer_loops: int
    outer_times: int


class Tile(NamedTuple):
    """A program in the table, and the offsets at which to run it."""

    setup: int  # moves from here to `start` are needed only after a tile with another program
    start: int
    stop: int
    source: int
    target: int
    weights: int


class Header(NamedTuple):
    tiles: int
    first_tile: int
    element: int  # the pad value, or the fill value; 16 bytes
    element_high: int
    identity: int
    one: int


MOVE_WORDS, LOOP_WORDS, TILE_WORDS = (len(record._fields) for record in (Move, Loop, Tile))
_FIRST_DATUM = tables.FIRST_RECORD + len(Header._fields)
ELEMENT, IDENTITY, ONE = (
    (TABLE, 8 * (tables.FIRST_RECORD + Header._fields.index(name))) for name in ("element", "identity", "one")
)


def coalesced(loops: Iterable[Loop], by_source: bool) -> list[Loop]:
    """Innermost first in the source or the target, less idle loops, merged where one continues another."""
    loops = list(loops)
    budget.spend(3 + len(loops))
    merged: list[Loop] = []
    side = 2 if by_source else 1
    for loop in sorted((loop for loop in loops if loop.times > 1), key=lambda loop: abs(loop[side])):
        if merged and loop[1:] == tuple(step * merged[-1].times for step in merged[-1][1:]):
            loop = merged[-1]._replace(times=merged.pop().times * loop.times)
        merged.append(loop)
    return merged


def _lookahead(loops: Iterable[tuple[int, int]], work: int) -> int:
    """How far an operand moves in the time of a prefetch, given its (times, step) in the order of the loops.

    The innermost turn handles `work` bytes. Where the operand comes in short pieces, the distance follows a
    loop that leaps the gaps between them, if most of the prefetches then land inside that loop.
    """
    distance, covered = 0, 0
    for times, step in loops:
        if work > _LONGEST_LOOKAHEAD:
            break
        turns = ceil_div(_LOOKAHEAD, work)
        continues = 0 < covered <= step <= covered * 9 // 8
        leaps = step != 0 and not continues and (distance == 0 or times >= 4 * turns)
        if leaps:
            distance = turns * step
        covered, work = times * step if leaps or continues else 0, times * work
    return distance


def _cycles(
    action: int, run: int, loops: Sequence[Loop], sizes: Sequence[int], work: int, growth: tuple[int, int]
) -> float:
    """Of a move, as fitted to timings on Zen 3 and 4. The arguments are those of `Program.append`."""
    first, *others = (loop.times for loop in loops)
    run, first = (
        count + more * (others[2] - 1) // 2 for count, more in zip((run, first), growth, strict=True)
    )
    starts, size = math.prod(others), max(sizes)
    vectors = ceil_div(run * size, VECTOR_BYTES)
    if action >= FIRST_TRANSPOSE:
        each = 0.07 + 1.4 * size / VECTOR_BYTES
        if first == 2:  # a block takes both turns, and many of the next loop
            first, starts = first * others[0], starts // others[0]
    elif action in (GATHER, GATHER_MASKED, GATHER_PAIRS):
        vectors = ceil_div(run * max(2 * sizes[1], 4) if sizes[1] < 4 else run * sizes[1], VECTOR_BYTES)
        blocks = ceil_div(vectors, 4) if vectors > 3 else ceil_div(vectors, 2)
        taps = (work - sizes[0]) / sizes[1]
        streams = 0.11 * min(taps, 32) * run * sizes[1] / LINE  # the more at once, the slower each
        each = 3.5 * blocks + taps * (2.2 * blocks + 0.5 * vectors + streams)
    elif action in (FILL, FINISH, MERGE, MERGE_SPLAT):
        each = 4 + (1 + (action == FINISH)) * (
            vectors if vectors > 1 else ceil_div(run, 4) if run > 4 else run
        )
    else:
        # A load waits for the store before it, unless it matches that one exactly.
        waits = action in (REDUCE, REDUCE_SPLAT) and first > 1 and 0 < abs(loops[0].target) < run * size
        each = 1.6 * vectors + 5 * waits * (vectors < 8)
    return 50 * math.prod(others[INNER_LOOPS - 1 :]) + starts * (3 + first * each)


class Data:
    """Masks, lists and moves that the programs of one table share."""

    def __init__(self) -> None:
        self.content = bytearray()
        self.sweeps: dict[object, tuple[list[int], float]] = {}  # their words and cycles, wherever they start
        self._offsets: dict[bytes, int] = {}

    def add(self, values: np.ndarray) -> int:
        """Their offset in the table, in bytes."""
        content = values.tobytes()
        if content not in self._offsets:
            self.content += bytes(-(8 * _FIRST_DATUM + len(self.content)) % LINE)
            self._offsets[content] = 8 * _FIRST_DATUM + len(self.content)
            self.content += content + bytes(-len(content) % 8)
            if len(self.content) > 8 * _MOST_WORDS:
                raise Unsuitable
        return self._offsets[content]


class Program:
    def __init__(self, data: Data, stream_unit: int) -> None:
        self.data, self.stream_unit = data, stream_unit
        self.words: list[int] = []
        self.start, self.cycles = 0, 0.0

    def end_setup(self) -> None:
        self.start, self.cycles = len(self.words), 0.0

    def append(
        self,
        action: int,
        run: int,
        places: Sequence[Place],
        loops: Sequence[Loop],
        sizes: Sequence[int] = (0, 0),
        work: int = 0,
        taps: int = 0,
        growth: tuple[int, int] = (0, 0),
    ) -> None:
        """A move exactly as given. `places` are the target's, the source's and the extra operand's.

        For prefetching, `sizes` are the operands' steps along a run, and `work` is the bytes for each step.
        """
        budget.spend(MOVE_MICROSECONDS)
        ahead = [0, 0]
        for side, ((buffer, _), size) in enumerate(zip(places[:2], sizes, strict=False)):
            if buffer in (SOURCE, TARGET) and size:
                dim = [(run, size), *((loop.times, loop[1 + side]) for loop in loops)]
                ahead[side] = _lookahead(dim, work or size)
        loops = [*loops, *[Loop(1, 0)] * (FIXED_LOOPS - len(loops))]
        outer = loops[FIXED_LOOPS:]
        self.cycles += _cycles(action, run, loops, sizes, work, growth)
        operands = [*itertools.chain(*places), *[TABLE, 0] * (3 - len(places))]
        self.words += [action, run, *operands, *ahead, taps, *growth]
        self.words += [len(outer), math.prod(loop.times for loop in outer), *itertools.chain(*loops)]
        if len(self.words) > _MOST_WORDS:
            raise Unsuitable

    def sweep(
        self,
        action: int,
        places: Sequence[Place],
        loops: Iterable[Loop],
        sizes: Sequence[int],
        growth: int = 0,
    ) -> None:
        """A move in runs, along the loop that is contiguous in every operand if there is one.

        `sizes` are the operands' element sizes, with 0 for one that the action does not step through. The
        first loop gains `growth` turns with each turn of the second.
        """
        loops = list(loops)
        key = (
            action,
            growth,
            *sizes,
            *[buffer for buffer, _ in places],
            *[x for x in loops if growth or x.times > 1],
        )
        start, before = len(self.words), self.cycles
        if known := self.data.sweeps.get(key):
            budget.spend(MOVE_MICROSECONDS + 3 + len(loops))
            self.words += known[0]
            self.words[start + 2 : start + 2 + 2 * len(places)] = itertools.chain(*places)
            self.cycles += known[1]
        else:
            self._plan_sweep(action, places, loops, sizes, growth)
            self.data.sweeps[key] = self.words[start:], self.cycles - before

    def _plan_sweep(
        self, action: int, places: Sequence[Place], loops: list[Loop], sizes: Sequence[int], growth: int
    ) -> None:
        nest = coalesced(loops[2:] if growth else loops, by_source=action == REDUCE)
        if growth:
            nest.insert(0, loops[0])
        run, along, steps = 1, None, (*sizes, 0, 0)[:3]
        for index, loop in enumerate(nest):
            splat = action in _SPLAT_TWIN and steps[2] and loop[1:] == (*steps[:2], 0)
            if splat or loop[1:] == steps:
                action, run, along = _SPLAT_TWIN[action] if splat else action, nest.pop(index).times, index
                break
        if growth:
            nest += [Loop(1, 0)] * (INNER_LOOPS - len(nest))
            nest.insert(INNER_LOOPS, loops[1])
        elif (
            action == COPY
            and run < _TINY_RUN
            and len(nest) > 1
            and nest[0].times < min(nest[1].times, _FEW_TURNS)
        ):
            nest[:2] = nest[1], nest[0]
        self.append(action, run, places, nest, sizes, growth=(growth, 0) if along == 0 else (0, growth))


class AxisTiles(NamedTuple):
    """The tiles along one axis. Those of a kind differ only in their offsets."""

    kinds: list[Any]
    kind: np.ndarray
    offsets: np.ndarray  # (tile, source or target or weights)


def all_tiles(axes: Sequence[AxisTiles], origin: Sequence[int]) -> tuple[np.ndarray, np.ndarray]:
    """In the target's order: each one's combination of kinds, counted row-major, and its offsets."""
    kind, offsets = np.zeros(1, np.int64), np.array([origin], np.int64)
    for axis in axes:
        kind = np.add.outer(kind * len(axis.kinds), axis.kind).ravel()
        offsets = (offsets[:, None] + axis.offsets).reshape(-1, 3)
    order = np.argsort(offsets[:, 1], kind="stable")
    return kind[order], offsets[order]


class Table(NamedTuple):
    words: np.ndarray
    tiles: int
    cycles: float


def assemble(
    axes: Sequence[AxisTiles],
    write: Callable[[Program, Sequence[Any]], None],
    constants: Sequence[int],
    origin: Sequence[int],
    stream_unit: int = 1,
    costly_setup: bool = False,
) -> Table:
    """The table: a program for each combination of kinds, then the tiles in the target's order."""
    if math.prod(len(axis.kinds) for axis in axes) > _MOST_PROGRAMS:
        raise Unsuitable
    if stream_unit > 1:
        stream_unit = math.gcd(stream_unit, origin[1], *(np.gcd.reduce(axis.offsets[:, 1]) for axis in axes))
    words: list[int] = []
    programs, cycles, data = [], [], Data()
    for kinds in budget.paced([*itertools.product(*(axis.kinds for axis in axes))], 0.5):
        budget.spend(MOVE_MICROSECONDS)
        program, at = Program(data, stream_unit), len(words)
        write(program, kinds)
        words += program.words
        programs.append((at, at + program.start, at + len(program.words)))
        cycles.append(program.cycles)
        if len(words) > _MOST_WORDS:
            raise Unsuitable

    kind, offsets = all_tiles(axes, origin)
    order = np.arange(len(kind))
    if costly_setup:  # like tiles go together, but only nearby ones, so that threads keep to their own pages
        order = np.lexsort((kind, order * 16 // len(order)))
    first_move = _FIRST_DATUM + len(data.content) // 8
    tiles = np.hstack([np.array(programs, np.int64)[kind] + first_move, offsets])[order]
    header = [0] * tables.FIRST_RECORD + [len(tiles), first_move + len(words), *constants]
    parts = header, np.frombuffer(data.content, np.int64), words, tiles.ravel()
    table = on_a_line(np.concatenate([np.asarray(part, np.int64) for part in parts]))
    return Table(table, len(tiles), np.array(cycles)[kind].sum())


def on_a_line(words: np.ndarray) -> np.ndarray:
    """A copy that starts a cache line, so that the masks in it do."""
    room = np.empty(len(words) + LINE // 8, np.int64)
    aligned = room[-room.ctypes.data % LINE // 8 :][: len(words)]
    aligned[:] = words
    return aligned
