"""Writes a call's table: for each kind of tile, a move for each combination of its axes' parts."""

import functools
import itertools
import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from numcol.core.tiles import Unsuitable
from numcol.cpu.columns.budget import Choice
from numcol.cpu.columns.shuffles import parts, prefetch, records
from numcol.cpu.columns.shuffles.loads import Bounds
from numcol.cpu.columns.shuffles.parts import Kind, Part, Piece
from numcol.cpu.columns.shuffles.patterns import Job, Listed, Lists, Pattern
from numcol.cpu.columns.shuffles.planning_time import Effort
from numcol.cpu.columns.strided import instructions as moves
from numcol.cpu.columns.strided.instructions import AxisTiles
from numcol.cpu.runtime import threads
from numcol.cpu.runtime.compiler import Compiled
from numcol.jit import tables

_MOVE_CYCLES, _LINE_CYCLES = 90, 2.2  # as fitted to timings on Zen 3 and 4


class _Move(NamedTuple):
    record: records.Move
    steps: int
    cycles: float
    reach: tuple[int, ...]  # the ends of what it reads, if anything
    written: prefetch.Ranges


class _Program(NamedTuple):
    tile: tuple[int, ...]  # a `Tile` less its offsets
    low: int
    high: int
    cycles: float


def _move(lists: Lists, chosen: Sequence[Part], bounds: Bounds | None) -> _Move:
    pieces = [part.piece for part in chosen]
    length = max(piece.length for piece in pieces)
    if not all(piece.entries for piece in pieces):
        pieces = [Piece(length, b"")]
    inner = tuple(piece for piece in pieces if piece.length)
    taps, weight = lists.taps(tuple(piece for piece in pieces if not piece.length))
    places, targets = lists.places(*(part.places for part in chosen))
    low, high = places.low + taps.low, places.high + taps.high

    def reach(pattern: Pattern) -> tuple[int, ...]:
        return (low + pattern.vectors.low, high + pattern.vectors.high) if pattern.terms else ()

    def ends(listed: Listed) -> tuple[int, int]:
        return listed.start, listed.stop

    pattern = lists.pattern(inner)
    if bounds and not all(bounds[0] <= end <= bounds[1] for end in reach(pattern)):
        pattern = lists.pattern(inner, (bounds[0] - low, bounds[1] - high))
    record = records.Move(
        pattern.shuffled, *ends(pattern.vectors), *ends(pattern.mixed), pattern.draft, weight, *ends(taps),
        *ends(places),
    )  # fmt: skip
    cycles = _MOVE_CYCLES + places.length * pattern.cycles(taps.length)
    steps = places.length * pattern.steps(lists.job.copies)
    return _Move(record, steps, cycles, reach(pattern), (targets, targets + length))


class _Writer:
    def __init__(self, lists: Lists) -> None:
        self.lists, self._sources = lists, functools.cache(parts.sources)

    def program(self, kinds: Sequence[Kind], bounds: Bounds | None = None) -> _Program:
        """With `bounds`, it reads nothing outside them."""
        lists = self.lists
        found = [_move(lists, chosen, bounds) for chosen in itertools.product(*kinds)]
        start, stop = lists.add(np.array([move.record for move in found], np.int64))
        starts, stops = map(np.concatenate, zip(*(move.written for move in found), strict=True))
        read = prefetch.of_elements(lists.job.lanes.source, map(self._sources, kinds))
        touched = prefetch.listed(read, prefetch.joined(starts, stops))
        tile = start // 8, stop // 8, sum(move.steps for move in found), *lists.add(touched)
        reach = [end for move in found for end in move.reach] or [0]
        return _Program(
            tile, min(reach), max(reach), sum(move.cycles for move in found) + _LINE_CYCLES * touched.nbytes
        )


def launcher(
    kernel: Compiled, axes: Sequence[AxisTiles], job: Job, moved_bytes: int, effort: Effort
) -> Choice:
    """It gives up as soon as it would take as many cycles as its rival."""
    effort.on_programs(
        math.prod(len(axis.kinds) for axis in axes), math.prod(sum(map(len, axis.kinds)) for axis in axes)
    )
    lists = Lists(job, effort)
    writer, combinations = _Writer(lists), list(itertools.product(*(axis.kinds for axis in axes)))
    kind, offsets = moves.all_tiles(axes, job.origin)
    counts, programs, cycles = (
        np.bincount(kind),
        np.zeros((len(combinations), len(records.Tile._fields)), np.int64),
        0.0,
    )
    for index in np.argsort(-counts, kind="stable"):
        program = writer.program(combinations[index])
        programs[index] = *program.tile, program.low, program.high
        cycles += counts[index] * program.cycles
        if cycles >= effort.rival:
            raise Unsuitable

    # Terms read past their entries. At the ends of the source, that needs programs of their own.
    tiles = programs[kind]
    (low, high), (first, end) = (tiles[:, -2:] + offsets[:, :1]).T, job.bounds
    for index in np.flatnonzero((low < high) & ((low < first) | (high > end))):
        kinds, at = combinations[kind[index]], int(offsets[index, 0])
        effort.on_programs(1, math.prod(map(len, kinds)))
        tiles[index, :-2] = writer.program(kinds, (first - at, end - at)).tile
    tiles[:, -2:] = offsets[:, :2]

    header = records.Header(len(tiles), lists.add(tiles)[0] // 8, tables.element_words(job.fill).low)
    table = moves.on_a_line(np.frombuffer(lists.content, np.int64))
    table[: len(header)] = header
    scratch = records.TOGETHER * lists.longest_draft
    return Choice(threads.launcher(kernel, table, scratch, len(tiles), moved_bytes), cycles)
