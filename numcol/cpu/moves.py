"""Programs of moves. A move applies one action to a strided box; a tile's program is a few of them.

Planning happens here, in Python and once for each shape, so the compiled kernels stay small and serve every
window, rank and layout.
"""

import itertools
import math
from collections.abc import Callable, Iterable, Sequence
from typing import Any, NamedTuple

import numpy as np

from numcol import tables
from numcol.tiling import Unsuitable

# Where a move's operands lie.
SOURCE, TARGET, WEIGHTS, SCRATCH, TABLE = range(5)
Place = tuple[int, int]  # a buffer, and an offset in bytes

# What it does. `extra` is a third operand; a SPLAT action reads one element of it for each run.
COPY, STREAM, FILL, PREFETCH, REDUCE, REDUCE_SPLAT, MERGE, MERGE_SPLAT, FINISH, FIRST_TRANSPOSE = range(10)
_SPLAT_TWIN = {REDUCE: REDUCE_SPLAT, MERGE: MERGE_SPLAT}

INNER_LOOPS = 3  # those that a microkernel runs by itself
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
_FIRST_MOVE = tables.FIRST_RECORD + len(Header._fields)
ELEMENT, IDENTITY, ONE = (
    (TABLE, 8 * (tables.FIRST_RECORD + Header._fields.index(name))) for name in ("element", "identity", "one")
)


def coalesced(loops: Iterable[Loop], by_source: bool) -> list[Loop]:
    """Innermost first in the source or the target, without idle loops, and merged where one continues another."""
    merged: list[Loop] = []
    side = 2 if by_source else 1
    for loop in sorted((loop for loop in loops if loop.times > 1), key=lambda loop: abs(loop[side])):
        if merged and loop[1:] == tuple(step * merged[-1].times for step in merged[-1][1:]):
            loop = merged[-1]._replace(times=merged.pop().times * loop.times)
        merged.append(loop)
    return merged


class Program:
    def __init__(self) -> None:
        self.words: list[int] = []
        self.start = 0

    def end_setup(self) -> None:
        self.start = len(self.words)

    def append(self, action: int, run: int, places: Sequence[Place], loops: Sequence[Loop]) -> None:
        """A move exactly as given. `places` are the target's, the source's and the extra operand's."""
        loops = [*loops, *[Loop(1, 0)] * (INNER_LOOPS - len(loops))]
        outer = loops[INNER_LOOPS:]
        operands = [*itertools.chain(*places), *[TABLE, 0] * (3 - len(places))]
        self.words += [action, run, *operands, len(outer), math.prod(loop.times for loop in outer)]
        self.words += itertools.chain(*loops)
        if len(self.words) > _MOST_WORDS:
            raise Unsuitable

    def sweep(
        self, action: int, places: Sequence[Place], loops: Iterable[Loop], sizes: Sequence[int]
    ) -> None:
        """A move in runs, along the loop that is contiguous in every operand if there is one.

        `sizes` are the operands' element sizes, with 0 for one that the action does not step through.
        """
        nest = coalesced(loops, by_source=len(places) > 1 and places[1][0] == SOURCE and action != COPY)
        steps = (*sizes, 0, 0)[:3]
        for loop in nest:
            splat = action in _SPLAT_TWIN and steps[2] and loop[1:] == (*steps[:2], 0)
            if splat or loop[1:] == steps:
                nest.remove(loop)
                return self.append(_SPLAT_TWIN[action] if splat else action, loop.times, places, nest)
        return self.append(action, 1, places, nest)


class AxisTiles(NamedTuple):
    """The tiles along one axis. Those of a kind differ only in their offsets."""

    kinds: list[Any]
    kind: np.ndarray
    offsets: np.ndarray  # (tile, source or target or weights)


def assemble(
    axes: Sequence[AxisTiles],
    write: Callable[[Sequence[Any]], Program],
    constants: Sequence[int],
    origin: Sequence[int],
    costly_setup: bool = False,
) -> np.ndarray:
    """The table for all tiles: one program for each combination of kinds, and the tiles in the target's order."""
    if math.prod(len(axis.kinds) for axis in axes) > _MOST_PROGRAMS:
        raise Unsuitable
    words: list[int] = []
    programs = []
    for kinds in itertools.product(*(axis.kinds for axis in axes)):
        program, at = write(kinds), _FIRST_MOVE + len(words)
        words += program.words
        programs.append((at, at + program.start, at + len(program.words)))
        if len(words) > _MOST_WORDS:
            raise Unsuitable

    kind, offsets = np.zeros(1, np.int64), np.array([origin], np.int64)
    for axis in axes:
        kind = np.add.outer(kind * len(axis.kinds), axis.kind).ravel()
        offsets = (offsets[:, None] + axis.offsets).reshape(-1, 3)
    order = np.argsort(offsets[:, 1], kind="stable")
    if costly_setup:  # like tiles go together, but only nearby ones, so that threads keep to their own pages
        order = order[np.lexsort((kind[order], np.arange(len(order)) * 16 // len(order)))]
    tiles = np.hstack([np.array(programs, np.int64)[kind], offsets])[order]
    header = [0] * tables.FIRST_RECORD + [len(tiles), _FIRST_MOVE + len(words), *constants]
    return np.concatenate([np.array(header + words, np.int64), tiles.ravel()])


def tile_count(table: np.ndarray) -> int:
    return int(table[tables.FIRST_RECORD])
