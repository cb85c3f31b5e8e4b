"""Writes the lists that moves refer to: patterns, taps and places."""

import functools
import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from numcol.core.indexmath import ceil_div
from numcol.cpu.columns.shuffles import loads as terms
from numcol.cpu.columns.shuffles import records
from numcol.cpu.columns.shuffles.loads import Bounds
from numcol.cpu.columns.shuffles.parts import Piece, thawed
from numcol.cpu.columns.shuffles.planning_time import Effort
from numcol.cpu.columns.shuffles.records import SHUFFLE_BYTES, TOGETHER, VBMI, VECTOR_BYTES, Lanes
from numcol.jit import tables
from numcol.jit.host import LINE

# In cycles for all places together, as fitted to timings on Zen 3 and 4.
_BLOCK_CYCLES, _VECTOR_CYCLES, _TERM_CYCLES = (7, 3, 6.2) if VBMI else (7, 5, 4.5)


class Job(NamedTuple):
    """What all the tiles of a call share."""

    lanes: Lanes
    fill: bytes
    copies: bool  # or else it reduces
    origin: tuple[int, int, int]  # the first offsets in the source, the target and the weights
    bounds: Bounds  # of the source
    phases: Sequence[
        tuple[int, int, int]
    ] = ()  # (step in elements, size, stride) of the axes to draft by phase


class Listed(NamedTuple):
    """Records in the table, and the offsets in the source that they reach."""

    start: int = 0
    stop: int = 0
    low: int = 0
    high: int = 0
    length: int = 0


class Pattern(NamedTuple):
    shuffled: bool
    vectors: Listed
    terms: int
    mixed: Listed = Listed()
    mixed_terms: int = 0
    draft: int = 0

    def steps(self, copies: bool) -> int:
        return self.vectors.length if copies else self.terms + self.mixed.length

    def cycles(self, taps: int) -> float:
        return (
            _BLOCK_CYCLES
            + _VECTOR_CYCLES * (self.vectors.length + self.mixed.length)
            + _TERM_CYCLES * (self.terms * taps + self.mixed_terms)
        )


def _sums(arrays: Sequence[np.ndarray], columns: int) -> np.ndarray:
    """Every sum of one row from each array."""
    total = np.zeros((1, columns), np.int64)
    for array in arrays:
        total = (array[:, None] + total).reshape(-1, columns)
    return total


class Lists:
    """A table that grows. Equal lists are worked out and stored once."""

    def __init__(self, job: Job, effort: Effort) -> None:
        self.job, self.effort = job, effort
        self.content = bytearray(8 * tables.words_in(records.Header))
        self.longest_draft = 0
        self._offsets: dict[bytes, int] = {}
        self.pattern = functools.cache(self._pattern)
        self.taps = functools.cache(self._taps)
        self.places = functools.cache(self._places)

    def _offset(self, content: bytes) -> int:
        found = self._offsets.get(content)
        if found is None:
            self.content += bytes(-len(self.content) % VECTOR_BYTES)  # so that no mask splits a line
            found = self._offsets[content] = len(self.content)
            self.content += content
        return found

    def _rows(self, array: np.ndarray) -> np.ndarray:
        self.effort.on_masks(len(array))
        content, step = array.tobytes(), array.shape[1] * array.itemsize
        return np.array(
            [self._offset(content[at : at + step]) for at in range(0, len(content), step)], np.int64
        )

    def add(self, array: np.ndarray) -> tuple[int, int]:
        """Where it starts and stops."""
        start = self._offset(array.tobytes())
        return start, start + array.nbytes

    def _vectors(self, cover: terms.Cover, lanes: Lanes, copies: bool) -> Listed:
        count, listed = len(cover.starts), np.stack([cover.source, self._rows(cover.masks), cover.weight], 1)
        cuts = self.add(listed)[0] + cover.vector.searchsorted(np.arange(count + 1)) * 8 * listed.shape[1]
        if copies:
            extra = (~cover.covered[:, :, None] * np.frombuffer(self.job.fill, np.uint8)).reshape(count, -1)
        else:
            overlaps = np.arange(count) * lanes.number - cover.starts
            extra = (
                -np.less_equal.outer(overlaps, np.arange(lanes.number)).repeat(lanes.total, 1).astype(np.int8)
            )
        vectors = np.stack([cover.starts * lanes.target, cuts[:-1], cuts[1:], self._rows(extra)], 1)
        low, high = (int(cover.source.min()), int(cover.source.max()) + cover.read) if len(listed) else (0, 0)
        start, stop = self.add(vectors[np.arange(-1, count - 1)])
        return Listed(start, stop, low, high, count)

    def _pattern(self, pieces: tuple[Piece, ...], bounds: Bounds | None = None) -> Pattern:
        """With `bounds`, it reads nothing outside them."""
        lanes, each = self.job.lanes, [thawed(piece.entries, 3) for piece in pieces]
        self.effort.on_entries(math.prod(map(len, each)))
        entries = (_sums(each, 3) // (lanes.target, 1, 1)).T
        length = max(piece.length for piece in pieces) // lanes.target
        if self.job.phases:
            return self._drafted(entries, length, bounds)
        cover = terms.cover(entries, length, lanes, bounds, self.effort)
        return Pattern(cover.shuffled, self._vectors(cover, lanes, self.job.copies), len(cover.source))

    def _drafted(self, entries: np.ndarray, length: int, bounds: Bounds | None) -> Pattern:
        """Pixels a stride apart have neighbouring taps, so a draft that joins them fills its terms."""
        lanes, copying, phase = self.job.lanes, records.copy_lanes(self.job.lanes.target), 0
        for step, size, stride in self.job.phases:
            phase = phase * stride + entries[0] // step % size % stride
        keys, entries[0] = np.unique(phase * length + entries[0], return_inverse=True)
        drafted = max(len(keys), lanes.number)
        room = ceil_div(drafted * lanes.target + SHUFFLE_BYTES, LINE) * LINE
        self.longest_draft = max(self.longest_draft, room)
        cover = terms.cover(entries, drafted, lanes, bounds, self.effort)
        moved = np.stack([keys % length, np.arange(len(keys)) * lanes.target, 0 * keys])
        mix = terms.cover(moved, length, copying, (0, room), self.effort)
        vectors, mixed = self._vectors(cover, lanes, False), self._vectors(mix, copying, True)
        return Pattern(cover.shuffled, vectors, len(cover.source), mixed, len(mix.source), room)

    def _taps(self, pieces: tuple[Piece, ...]) -> tuple[Listed, int]:
        """Those after the first, which lies at offset zero; and the offset of its weight."""
        each = [thawed(piece.entries, 3)[:, 1:] for piece in pieces]
        self.effort.on_taps(math.prod(map(len, each)))
        taps = _sums([*each, np.array([[0, self.job.origin[2]]])], 2)
        start, stop = self.add(taps[1:])
        return Listed(start, stop, 0, int(taps[:, 0].max()), len(taps)), int(taps[0, 1])

    def _places(self, *each: bytes) -> tuple[Listed, np.ndarray]:
        """In blocks, of which the last is filled up with repeats; and their offsets in the target."""
        places = _sums([thawed(places, 2) for places in each], 2)
        blocks = ceil_div(len(places), TOGETHER)
        order = places[:, 0].argsort().take(np.arange(blocks * TOGETHER), mode="clip")
        start, stop = self.add(places[order].reshape(blocks, TOGETHER, 2).transpose(0, 2, 1))
        return Listed(start, stop, int(places[:, 1].min()), int(places[:, 1].max()), blocks), places[:, 0]
