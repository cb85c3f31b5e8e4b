"""Covers the entries of a pattern with few vector loads, greedily.

However they are covered, the entries of one element are summed in one order: by weight, then by address.
"""

import math
from typing import NamedTuple

import numpy as np

from numcol.core.indexmath import ceil_div
from numcol.core.tiles import Unsuitable
from numcol.cpu.columns.shuffles.planning_time import PlanningTime
from numcol.cpu.columns.shuffles.records import SHUFFLE_BYTES, VBMI, VECTOR_BYTES, Lanes

Bounds = tuple[int, int]  # the first byte, and the end

_END = 1 << 62  # after the last entry of a lane


class Cover(NamedTuple):
    shuffled: bool
    read: int  # the bytes of a load
    starts: np.ndarray  # the first element of each vector
    covered: np.ndarray  # (vector, lane): whether an entry goes there
    # For each load, in the order of the vectors:
    masks: np.ndarray
    vector: np.ndarray
    source: np.ndarray
    weight: np.ndarray


class _Loads(NamedTuple):
    vector: np.ndarray
    source: np.ndarray
    weight: np.ndarray
    offsets: np.ndarray  # (load, lane): of the entry from the load's source, less the skew; or -1


class _Queues:
    """The entries of each lane of each vector, in the order in which they are summed."""

    def __init__(
        self, slot: np.ndarray, source: np.ndarray, weight: np.ndarray, shape: tuple[int, int]
    ) -> None:
        # One key orders by both, and keeps entries of different weights too far apart to share a load.
        self.weights, rank = np.unique(weight, return_inverse=True)
        self.low = source.min(initial=0) - VECTOR_BYTES
        self.period = source.max(initial=0) - self.low + VECTOR_BYTES
        keys = rank * self.period + source - self.low
        stops = np.bincount(slot, minlength=math.prod(shape)).cumsum()
        self.keys = np.insert(keys[np.lexsort((keys, slot))], stops, _END)
        self.heads = np.append(0, stops[:-1] + np.arange(1, len(stops))).reshape(shape)
        self.filled = self.keys[self.heads] != _END

    def loads(self, skew: np.ndarray | int, slack: int, most: float, time: PlanningTime) -> _Loads | None:
        """None if more than `most` are needed. In each round, every vector loads from its lowest entry on.

        A lane takes its next entry if that lies from `skew` to `skew + slack` bytes into the load.
        """
        heads, count, rounds = self.heads.copy(), 0, []
        while True:
            time.spend(15 + 0.02 * heads.size)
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
        return _Loads(vector, source + self.low, self.weights[rank], offsets)


def _indices(offsets: np.ndarray, lanes: Lanes) -> np.ndarray:
    """The shuffles' control bytes."""
    indices = np.full((*offsets.shape, lanes.shuffled), -1, np.int8)
    offsets = offsets[..., None]
    element = np.where(offsets < 0, -1, offsets + np.arange(lanes.source))
    indices[..., lanes.shift : lanes.shift + lanes.source] = element
    return indices.reshape(-1, lanes.number * lanes.shuffled) ^ (-128 if VBMI else 0)


def cover(entries: np.ndarray, length: int, lanes: Lanes, bounds: Bounds | None, time: PlanningTime) -> Cover:
    """`entries` has three rows: the target's element, and the offsets of the source and the weight.

    With `bounds`, the loads are shuffled ones, which can be shifted so as to read nothing outside them.
    """
    if length < lanes.number or (bounds and bounds[1] - bounds[0] < SHUFFLE_BYTES):
        raise Unsuitable
    element, source, weight = entries
    starts = np.minimum(np.arange(ceil_div(length, lanes.number)) * lanes.number, length - lanes.number)
    vector = element // lanes.number
    slot = vector * lanes.number + element - starts[vector]
    queues = _Queues(slot, source, weight, (len(starts), lanes.number))

    loads = queues.loads(0, SHUFFLE_BYTES - lanes.source, math.inf, time)
    assert loads is not None
    if bounds:
        excess = np.maximum(loads.source + SHUFFLE_BYTES - bounds[1], 0)
        offsets = loads.offsets + excess[:, None] * (loads.offsets >= 0)
        loads = loads._replace(source=loads.source - excess, offsets=offsets)
    elif masked := queues.loads(np.arange(lanes.number) * lanes.source, 0, len(loads.source), time):
        masks = -(masked.offsets == 0).astype(np.int8).repeat(lanes.total, 1)
        return Cover(False, lanes.number * lanes.source, starts, queues.filled, masks, *masked[:3])
    return Cover(True, SHUFFLE_BYTES, starts, queues.filled, _indices(loads.offsets, lanes), *loads[:3])
