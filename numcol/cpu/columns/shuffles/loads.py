"""Covers the entries of a piece of the target with as few terms as it can.

An *entry* says that an element of the source, perhaps with a weight, goes to an element of the piece. However
they are covered, the entries of one element are summed in one order: by weight, then by address.
"""

import math
from collections.abc import Iterable
from typing import NamedTuple

import numpy as np

from numcol.core.indexmath import ceil_div
from numcol.core.tiles import Unsuitable, contiguous_bytes
from numcol.cpu.columns.shuffles.planning_time import Effort
from numcol.cpu.columns.shuffles.records import SHUFFLE_BYTES, VBMI, VECTOR_BYTES, Lanes

Bounds = tuple[int, int]  # the first byte, and the end

_END = 1 << 62  # after the last entry of a lane


class Cover(NamedTuple):
    shuffled: bool
    read: int  # the bytes of a term
    starts: np.ndarray  # the first element of each vector
    covered: np.ndarray  # (vector, lane): whether an entry goes there
    # For each term, in the order of the vectors:
    masks: np.ndarray
    vector: np.ndarray
    source: np.ndarray
    weight: np.ndarray


class _Terms(NamedTuple):
    vector: np.ndarray
    source: np.ndarray
    weight: np.ndarray
    offsets: np.ndarray  # (term, lane): of the entry from the term's source, less the skew; or -1


class _Queues:
    """The entries of each lane of each vector, in the order in which they are summed."""

    def __init__(
        self, slot: np.ndarray, source: np.ndarray, weight: np.ndarray, shape: tuple[int, int]
    ) -> None:
        # One key orders by both, and keeps entries of different weights too far apart to share a term.
        self.weights, rank = np.unique(weight, return_inverse=True)
        self.low = source.min(initial=0) - VECTOR_BYTES
        self.period = source.max(initial=0) - self.low + VECTOR_BYTES
        keys = rank * self.period + source - self.low
        stops = np.bincount(slot, minlength=math.prod(shape)).cumsum()
        self.keys = np.insert(keys[np.lexsort((keys, slot))], stops, _END)
        self.heads = np.append(0, stops[:-1] + np.arange(1, len(stops))).reshape(shape)
        self.filled = self.keys[self.heads] != _END

    def terms(self, skew: np.ndarray | int, slack: int, most: float, effort: Effort) -> _Terms | None:
        """Unless it takes more than `most`. A lane takes an entry that lies up to `slack` past its `skew`.

        In each round, every vector starts a term at its lowest entry.
        """
        heads, count, rounds = self.heads.copy(), 0, []
        while True:
            effort.on_a_round(heads.size)
            keys = self.keys[heads] - skew
            first = keys.min(1, keepdims=True)
            live = first < _END // 2
            taken = (keys <= first + slack) & live
            rounds.append(np.where(taken, keys, _END))
            heads += taken
            count += (more := int(np.count_nonzero(live)))
            if count > most:
                return None
            if not more:
                break
        keys = np.stack(rounds, 1)
        first = keys.min(2)
        vector, turn = np.nonzero(first != _END)
        keys, first = keys[vector, turn], first[vector, turn]
        rank, source = np.divmod(first, self.period)
        offsets = np.where(keys != _END, keys - first[:, None], -1)
        return _Terms(vector, source + self.low, self.weights[rank], offsets)


def _indices(offsets: np.ndarray, lanes: Lanes) -> np.ndarray:
    indices = np.full((*offsets.shape, lanes.shuffled), -1, np.int8)
    offsets = offsets[..., None]
    element = np.where(offsets < 0, -1, offsets + np.arange(lanes.source))
    indices[..., lanes.shift : lanes.shift + lanes.source] = element
    return indices.reshape(-1, lanes.number * lanes.shuffled) ^ (-128 if VBMI else 0)


def cover(entries: np.ndarray, length: int, lanes: Lanes, bounds: Bounds | None, effort: Effort) -> Cover:
    """`entries` has three rows: the element, and the offsets of the source and of the weight.

    With `bounds`, the terms are shuffled ones, which can be moved so as to read nothing outside them.
    """
    if length < lanes.number or (bounds and bounds[1] - bounds[0] < SHUFFLE_BYTES):
        raise Unsuitable
    element, source, weight = entries
    starts = np.minimum(np.arange(ceil_div(length, lanes.number)) * lanes.number, length - lanes.number)
    vector = element // lanes.number
    slot = vector * lanes.number + element - starts[vector]
    queues = _Queues(slot, source, weight, (len(starts), lanes.number))

    terms = queues.terms(0, SHUFFLE_BYTES - lanes.source, math.inf, effort)
    assert terms is not None
    if bounds:
        excess = np.maximum(terms.source + SHUFFLE_BYTES - bounds[1], 0)
        offsets = terms.offsets + excess[:, None] * (terms.offsets >= 0)
        terms = terms._replace(source=terms.source - excess, offsets=offsets)
    elif masked := queues.terms(np.arange(lanes.number) * lanes.source, 0, len(terms.source), effort):
        masks = -(masked.offsets == 0).astype(np.int8).repeat(lanes.total, 1)
        return Cover(False, lanes.number * lanes.source, starts, queues.filled, masks, *masked[:3])
    return Cover(True, SHUFFLE_BYTES, starts, queues.filled, _indices(terms.offsets, lanes), *terms[:3])


def dense_bounds(start: int, itemsize: int, indices: Iterable[tuple[int, int]]) -> Bounds:
    """Of a source with (count, step) for each index. Terms read between entries, so it must have no gaps."""
    indices = [(count, step) for count, step in indices if count > 1]
    size = math.prod(count for count, _ in indices) * itemsize
    if contiguous_bytes(itemsize, sorted((abs(step), count) for count, step in indices)) != size:
        raise Unsuitable
    low = start + sum((count - 1) * min(step, 0) for count, step in indices)
    return low, low + size
