"""Writes the lists that instructions refer to: patterns, taps and sites.

An *entry* says that an element of the source, perhaps with a weight, goes to an element of the target. A
whole pattern's entries are the outer sum of its axes'. Arrays are held as bytes, so that they can be keys.
"""

import functools
import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from numcol.core.indexmath import ceil_div, round_up
from numcol.cpu.columns.shuffles import loads, records
from numcol.cpu.columns.shuffles.blocking import TargetDim
from numcol.cpu.columns.shuffles.loads import Bounds
from numcol.cpu.columns.shuffles.planning_time import PlanningTime
from numcol.cpu.columns.table import Table
from numcol.cpu.offsets import outer_sum
from numcol.jit import quotients
from numcol.jit.host import LINE

# For `UNROLL` sites together, as fitted to timings on Zen 3 and 4.
_SITE_CYCLES, _VECTOR_CYCLES = 7, 3 if records.VBMI else 6.5


class AxisPattern(NamedTuple):
    length: int  # the bytes of the target that it spans, or 0 if the axis lies outside the patterns
    entries: bytes  # rows of (target, source, weight) offsets


class Group(NamedTuple):
    pattern: AxisPattern
    sites: bytes  # rows of (target, source) offsets


class Kind(NamedTuple):
    """A kind of tile along one axis."""

    groups: tuple[Group, ...]  # its sites, by their share of a pattern
    fetched: bytes  # the offsets in the source that are prefetched for it, sorted


class Problem(NamedTuple):
    """What all the tiles of a call share."""

    lanes: records.Lanes
    fill: bytes
    copies: bool  # or else it reduces
    origin: tuple[int, int, int]  # the first offsets in the source, the target and the weights
    bounds: Bounds  # of the source
    phased: Sequence[TargetDim] = ()  # the dimensions that patterns split into phases
    taps: int = 1  # on a usual pixel, along the axes outside the patterns


class RecordList(NamedTuple):
    start: int = 0  # in the table
    stop: int = 0
    low: int = 0  # the range of offsets in the source that the records reach
    high: int = 0
    length: int = 0


class Pattern(NamedTuple):
    mode: int
    vectors: RecordList
    loads: int
    interleave: RecordList = RecordList()
    interleave_loads: int = 0
    buffer_bytes: int = 0
    counts: bytes = b""  # of the entries in each lane

    def steps(self, copies: bool) -> int:
        return self.vectors.length if copies else self.loads + self.interleave.length

    def cycles(self, taps: int) -> float:
        vectors = self.vectors.length + self.interleave.length
        each, interleaving = loads.load_cycles(self.mode, taps), loads.load_cycles(records.SHUFFLED, 1)
        return (
            _SITE_CYCLES + _VECTOR_CYCLES * vectors + each * self.loads + interleaving * self.interleave_loads
        )


def _rows(content: bytes, columns: int) -> np.ndarray:
    return np.frombuffer(content, np.int64).reshape(-1, columns)


class PatternTable(Table):
    """Equal lists are worked out and stored once."""

    def __init__(self, problem: Problem, time: PlanningTime) -> None:
        super().__init__(len(records.Header._fields), records.VECTOR_BYTES)
        self.problem, self.time, self.buffer_bytes = problem, time, 0
        self.lanes = problem.lanes
        self.pattern = functools.cache(self._pattern)
        self.with_divisors = functools.cache(self._with_divisors)
        self.taps = functools.cache(self._taps)
        self.sites = functools.cache(self._sites)

    def add_list(self, array: np.ndarray) -> tuple[int, int]:
        """Where it starts and stops."""
        start = self.add(array)
        return start, start + array.nbytes

    def _add_masks(self, masks: np.ndarray) -> np.ndarray:
        self.time.spend(0.8 * len(masks))
        content, step = masks.tobytes(), masks.shape[1] * masks.itemsize
        return np.array(
            [self.intern(content[at : at + step]) for at in range(0, len(content), step)], np.int64
        )

    def _vectors(self, cover: loads.Cover, lanes: records.Lanes, copies: bool) -> RecordList:
        count = len(cover.starts)
        listed = np.stack(
            [cover.source[:, 0], self._add_masks(cover.masks), cover.weight, cover.source[:, -1]], 1
        )
        cuts = self.add(listed) + cover.vector.searchsorted(np.arange(count + 1)) * 8 * listed.shape[1]
        if copies:
            extra = ((cover.counts == 0)[:, :, None] * np.frombuffer(self.problem.fill, np.uint8)).reshape(
                count, -1
            )
        else:
            own = np.less_equal.outer(np.arange(count) * lanes.number - cover.starts, np.arange(lanes.number))
            extra = -own.repeat(lanes.total, 1).astype(np.int8)
        vectors = np.stack([cover.starts * lanes.target, cuts[:-1], cuts[1:], self._add_masks(extra)], 1)
        low, high = (int(cover.source.min()), int(cover.source.max()) + cover.read) if len(listed) else (0, 0)
        return RecordList(*self.add_list(vectors[np.arange(-1, count - 1)]), low, high, count)

    def _cover(self, entries: np.ndarray, length: int, bounds: Bounds | None) -> loads.Cover:
        """The first pattern settles the mode of shuffles for all, since they differ only at the borders."""
        cover = loads.cover(entries, length, self.lanes, bounds, self.time, self.problem.taps)
        if entries.size:
            modes = self.lanes.modes[-1:] if cover.mode == records.MASKED else (cover.mode,)
            self.lanes = self.lanes._replace(modes=modes)
        return cover

    def _pattern(self, axes: tuple[AxisPattern, ...], bounds: Bounds | None = None) -> Pattern:
        """With `bounds`, it reads nothing outside them."""
        lanes, each = self.problem.lanes, [_rows(axis.entries, 3) for axis in axes]
        self.time.spend_sorting(math.prod(map(len, each)))
        entries = (outer_sum(each[::-1], 3) // (lanes.target, 1, 1)).T
        length = max(axis.length for axis in axes) // lanes.target
        if self.problem.phased:
            return self._by_phase(entries, length, bounds)
        cover = self._cover(entries, length, bounds)
        return Pattern(
            cover.mode,
            self._vectors(cover, lanes, self.problem.copies),
            len(cover.source),
            counts=cover.counts.tobytes(),
        )

    def _by_phase(self, entries: np.ndarray, length: int, bounds: Bounds | None) -> Pattern:
        """Pixels a stride apart have neighbouring taps, so sorting the pixels by phase fills the loads."""
        lanes, copying, phase = self.problem.lanes, records.copy_lanes(self.problem.lanes.target), 0
        for dim in self.problem.phased:
            extent, (step,) = dim.loop
            phase = phase * dim.phases + entries[0] // (step // lanes.target) % extent % dim.phases
        keys, entries[0] = np.unique(phase * length + entries[0], return_inverse=True)
        buffered = max(len(keys), lanes.number)
        room = round_up(buffered * lanes.target + records.SHUFFLE_BYTES, LINE)
        self.buffer_bytes = max(self.buffer_bytes, room)
        first = self._cover(entries, buffered, bounds)
        moves = np.stack([keys % length, np.arange(len(keys)) * lanes.target, 0 * keys])
        second = loads.cover(moves, length, copying._replace(modes=(records.SHUFFLED,)), (0, room), self.time)
        vectors, interleave = self._vectors(first, lanes, False), self._vectors(second, copying, True)
        return Pattern(
            first.mode,
            vectors,
            len(first.source),
            interleave,
            len(second.source),
            room,
            first.counts.tobytes(),
        )

    def _with_divisors(self, pattern: Pattern, taps: int) -> Pattern:
        """For a mean whose loads have so many taps. A division would hold up the kernel."""
        self.time.spend(25)
        start, stop, *others = pattern.vectors
        vectors = _rows(bytes(self.content[start:stop]), len(records.Vector._fields)).copy()
        counts = np.roll(_rows(pattern.counts, self.lanes.number), 1, 0) * taps
        divisors = np.hstack([counts, quotients.reciprocals(counts)]).astype(np.uint16)
        vectors[:, records.Vector._fields.index("extra")] = self._add_masks(divisors)
        return pattern._replace(vectors=RecordList(*self.add_list(vectors), *others))

    def _taps(self, axes: tuple[AxisPattern, ...]) -> tuple[RecordList, int]:
        """The first tap lies at offset zero and is not stored: the offset of its weight is returned."""
        each = [_rows(axis.entries, 3)[:, 1:] for axis in axes]
        self.time.spend(20 + 0.1 * math.prod(map(len, each)))
        taps = outer_sum(each[::-1], 2) + np.array([0, self.problem.origin[2]])
        start, stop = self.add_list(taps[1:])
        return RecordList(start, stop, 0, int(taps[:, 0].max()), len(taps)), int(taps[0, 1])

    def _sites(self, *axes: bytes) -> tuple[RecordList, np.ndarray]:
        """In blocks of `UNROLL`, the last filled up with repeats; and their offsets in the target."""
        sites = outer_sum([_rows(axis, 2) for axis in axes[::-1]], 2)
        blocks = ceil_div(len(sites), records.UNROLL)
        order = sites[:, 0].argsort().take(np.arange(blocks * records.UNROLL), mode="clip")
        start, stop = self.add_list(sites[order].reshape(blocks, records.UNROLL, 2).transpose(0, 2, 1))
        return RecordList(start, stop, int(sites[:, 1].min()), int(sites[:, 1].max()), blocks), sites[:, 0]
