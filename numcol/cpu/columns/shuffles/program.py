"""Writes a call's table: for each kind of tile, an instruction for each combination of its axes' groups."""

import functools
import itertools
import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from numcol.core.tiles import Unsuitable
from numcol.cpu.columns.budget import Choice
from numcol.cpu.columns.partition import AxisTiles, all_tiles
from numcol.cpu.columns.shuffles import axis_patterns, prefetch, records
from numcol.cpu.columns.shuffles.axis_patterns import AxisPattern, Group, Kind
from numcol.cpu.columns.shuffles.loads import Bounds
from numcol.cpu.columns.shuffles.patterns import Pattern, PatternTable, Problem
from numcol.cpu.columns.shuffles.planning_time import PlanningTime
from numcol.cpu.runtime import threads
from numcol.cpu.runtime.compiler import Compiled
from numcol.jit import tables

_INSTRUCTION_CYCLES, _LINE_CYCLES = 90, 2.2  # as fitted to timings on Zen 3 and 4
_PROGRAM_MICROSECONDS, _INSTRUCTION_MICROSECONDS = 200, 25  # to plan one


class _Planned(NamedTuple):
    record: records.Instruction
    steps: int
    cycles: float
    reach: tuple[int, ...]  # the ends of what it reads, if anything
    written: prefetch.Ranges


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
    lists = *pattern.vectors[:2], *pattern.interleave[:2]
    record = records.Instruction(
        pattern.shuffled, *lists, pattern.buffer_bytes, weight, *taps[:2], *sites[:2]
    )
    cycles = _INSTRUCTION_CYCLES + sites.length * pattern.cycles(taps.length)
    steps = sites.length * pattern.steps(table.problem.copies)
    return _Planned(record, steps, cycles, reach(pattern), (targets, targets + length))


def launcher(
    kernel: Compiled, axes: Sequence[AxisTiles], problem: Problem, moved_bytes: int, time: PlanningTime
) -> Choice:
    """It gives up as soon as it would take as many cycles as the best path so far."""
    table, sources = PatternTable(problem, time), functools.cache(axis_patterns.sources)

    def program(kinds: Sequence[Kind], bounds: Bounds | None = None) -> tuple[tuple[int, ...], float]:
        """A `Tile` that has the ends of what it reads in place of its offsets, and its cycles."""
        found = [_instruction(table, groups, bounds) for groups in itertools.product(*kinds)]
        start, stop = table.add_list(np.array([each.record for each in found], np.int64))
        starts, stops = map(np.concatenate, zip(*(each.written for each in found), strict=True))
        read = prefetch.element_ranges(problem.lanes.source, map(sources, kinds))
        lines = prefetch.line_list(read, prefetch.merged(starts, stops))
        tile = start // 8, stop // 8, sum(each.steps for each in found), *table.add_list(lines)
        reach = [end for each in found for end in each.reach] or [0]
        return (*tile, min(reach), max(reach)), sum(
            each.cycles for each in found
        ) + _LINE_CYCLES * lines.nbytes

    count = math.prod(len(axis.kinds) for axis in axes)
    instructions = math.prod(sum(map(len, axis.kinds)) for axis in axes)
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
        time.spend(_PROGRAM_MICROSECONDS + _INSTRUCTION_MICROSECONDS * math.prod(map(len, kinds)))
        tiles[index], _ = program(kinds, (first - at, end - at))
    tiles[:, -2:] = offsets[:, :2]

    words = table.finish(
        records.Header(len(tiles), table.add(tiles) // 8, tables.element_words(problem.fill).low)
    )
    scratch = records.UNROLL * table.buffer_bytes
    return Choice(threads.launcher(kernel, words, scratch, len(tiles), moved_bytes), cycles)
