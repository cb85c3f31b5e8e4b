"""Writes a call's table: for each kind of tile, an instruction for each combination of its axes' groups.

A tile also lists the cache lines that it touches, as a few streams, for the kernel to prefetch.
"""

import itertools
import math
from collections.abc import Iterable, Sequence
from typing import NamedTuple

import numpy as np

from numcol.core.indexmath import ceil_div
from numcol.core.tiles import Unsuitable
from numcol.cpu.columns.budget import Choice
from numcol.cpu.columns.partition import AxisTiles, all_tiles
from numcol.cpu.columns.shuffles import records
from numcol.cpu.columns.shuffles.loads import Bounds
from numcol.cpu.columns.shuffles.patterns import AxisPattern, Group, Kind, Pattern, PatternTable, Problem
from numcol.cpu.columns.shuffles.planning_time import PlanningTime
from numcol.cpu.columns.shuffles.records import PREFETCH_LINES
from numcol.cpu.runtime import threads
from numcol.cpu.runtime.compiler import Compiled
from numcol.jit import tables
from numcol.jit.host import CACHE_BYTES, LINE

_INSTRUCTION_CYCLES, _LINE_CYCLES = 90, 2.2  # as fitted to timings on Zen 3 and 4
_PIECE_CYCLES = 0 if records.VBMI else 25  # for each unbroken range that a tile sums from beyond the cache
_STREAMS = 4  # a list is cut into so many, which take turns: memory serves several faster than one
_PROGRAM_MICROSECONDS, _INSTRUCTION_MICROSECONDS = 200, 25  # to plan one

_Ranges = tuple[np.ndarray, np.ndarray]  # starts and stops


class _Planned(NamedTuple):
    record: records.Instruction
    steps: int
    cycles: float
    reach: tuple[int, ...]  # the ends of what it reads, if anything
    written: _Ranges


def _merged(starts: np.ndarray, stops: np.ndarray) -> _Ranges:
    """Sorts ranges, and merges those that are less than a line apart."""
    order = starts.argsort()
    starts, stops = starts[order], np.maximum.accumulate(stops[order])
    apart = starts[1:] >= stops[:-1] + LINE
    return np.concatenate([starts[:1], starts[1:][apart]]), np.concatenate([stops[:-1][apart], stops[-1:]])


def _element_ranges(itemsize: int, axes: Iterable[np.ndarray]) -> _Ranges:
    """The elements at every sum of one offset from each axis. An axis lists its offsets in order."""
    axes = list(axes)
    starts = np.array([sum(offsets[0] for offsets in axes if len(offsets) == 1)], np.int64)
    stops, longer = starts + itemsize, [offsets for offsets in axes if len(offsets) != 1]
    for offsets in sorted(longer, key=lambda own: len(own) and own[1] - own[0]):  # so that ranges merge early
        starts, stops = _merged(np.add.outer(offsets, starts).ravel(), np.add.outer(offsets, stops).ravel())
    return starts, stops


def _touched(starts: np.ndarray, stops: np.ndarray) -> np.ndarray:
    """The first of every `PREFETCH_LINES` lines of each range, wherever in a line the array starts."""
    first = starts // LINE
    counts = ceil_div(ceil_div(stops, LINE) + 1 - first, PREFETCH_LINES)
    before = counts.cumsum() - counts
    return PREFETCH_LINES * np.arange(counts.sum()) + (first - PREFETCH_LINES * before).repeat(counts)


def _line_list(source: _Ranges, target: _Ranges) -> np.ndarray:
    """Encoded as in `Tile.lines`. A line beyond 32 bits wraps round, which only wastes a prefetch."""
    lines = np.append(2 * _touched(*source), 2 * _touched(*target) + 1).astype(np.int32)
    return lines[(np.arange(len(lines)) % max(ceil_div(len(lines), _STREAMS), 1)).argsort(kind="stable")]


def _instruction(table: PatternTable, groups: Sequence[Group], bounds: Bounds | None) -> _Planned:
    axes = [group.pattern for group in groups]
    length = max(axis.length for axis in axes)
    if not all(axis.entries for axis in axes):
        axes = [AxisPattern(length, b"")]
    inner = tuple(axis for axis in axes if axis.length)
    taps, weight = table.taps(tuple(axis for axis in axes if not axis.length))
    sites, targets = table.sites(*(group.sites for group in groups))
    low, high = sites.low + taps.low, sites.high + taps.high

    def reach(pattern: Pattern) -> tuple[int, ...]:
        return (low + pattern.vectors.low, high + pattern.vectors.high) if pattern.loads else ()

    pattern = table.pattern(inner)
    if bounds and not all(bounds[0] <= end <= bounds[1] for end in reach(pattern)):
        pattern = table.pattern(inner, (bounds[0] - low, bounds[1] - high))
    if table.lanes.has_divisors:
        pattern = table.with_divisors(pattern, taps.length)
    lists = *pattern.vectors[:2], *pattern.interleave[:2]
    record = records.Instruction(pattern.mode, *lists, pattern.buffer_bytes, weight, *taps[:2], *sites[:2])
    cycles = _INSTRUCTION_CYCLES + sites.length * pattern.cycles(taps.length)
    steps = sites.length * pattern.steps(table.problem.copies)
    return _Planned(record, steps, cycles, reach(pattern), (targets, targets + length))


def launcher(
    kernel: Compiled, axes: Sequence[AxisTiles], problem: Problem, moved_bytes: int, time: PlanningTime
) -> Choice:
    """It gives up as soon as it would take as many cycles as the best path so far."""
    table = PatternTable(problem, time)
    piece_cycles = _PIECE_CYCLES * (not problem.copies) * min(max(moved_bytes / CACHE_BYTES - 1, 0), 1)

    def program(kinds: Sequence[Kind], bounds: Bounds | None = None) -> tuple[tuple[int, ...], float]:
        """A `Tile` that has the ends of what it reads in place of its offsets, and its cycles."""
        chosen = itertools.product(*(kind.groups for kind in kinds))
        found = [_instruction(table, groups, bounds) for groups in chosen]
        start, stop = table.add_list(np.array([each.record for each in found], np.int64))
        starts, stops = map(np.concatenate, zip(*(each.written for each in found), strict=True))
        read = _element_ranges(
            problem.lanes.source, (np.frombuffer(kind.fetched, np.int64) for kind in kinds)
        )
        lines = _line_list(read, _merged(starts, stops))
        tile = start // 8, stop // 8, sum(each.steps for each in found), *table.add_list(lines)
        reach = [end for each in found for end in each.reach] or [0]
        cycles = sum(each.cycles for each in found) + _LINE_CYCLES * PREFETCH_LINES * len(lines)
        cycles += piece_cycles * len(read[0])
        return (*tile, min(reach), max(reach)), cycles

    count = math.prod(len(axis.kinds) for axis in axes)
    instructions = math.prod(sum(len(kind.groups) for kind in axis.kinds) for axis in axes)
    time.spend(_PROGRAM_MICROSECONDS * count + _INSTRUCTION_MICROSECONDS * instructions)
    combinations = list(itertools.product(*(axis.kinds for axis in axes)))
    kind, offsets = all_tiles(axes, problem.origin)
    uses, programs, cycles = np.bincount(kind), np.zeros((count, len(records.Tile._fields)), np.int64), 0.0
    for index in np.argsort(-uses, kind="stable"):
        programs[index], each = program(combinations[index])
        cycles += uses[index] * each
        if cycles >= time.best_cycles:
            raise Unsuitable

    # Loads read past their entries, so tiles at the ends of the source need programs that stay inside it.
    tiles = programs[kind]
    (low, high), (first, end) = (tiles[:, -2:] + offsets[:, :1]).T, problem.bounds
    for index in np.flatnonzero((low < high) & ((low < first) | (high > end))):
        kinds, at = combinations[kind[index]], int(offsets[index, 0])
        time.spend(
            _PROGRAM_MICROSECONDS + _INSTRUCTION_MICROSECONDS * math.prod(len(each.groups) for each in kinds)
        )
        tiles[index], _ = program(kinds, (first - at, end - at))
    tiles[:, -2:] = offsets[:, :2]

    words = table.finish(
        records.Header(len(tiles), table.add(tiles) // 8, tables.element_words(problem.fill).low)
    )
    scratch = LINE + records.UNROLL * table.buffer_bytes
    return Choice(threads.launcher(kernel, words, scratch, len(tiles), moved_bytes), cycles)
