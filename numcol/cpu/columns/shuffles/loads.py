"""Covers the entries of a pattern with few vector loads, greedily.

However they are covered, the entries of one element are summed in one order: by weight, then by address.
"""

import math
from typing import NamedTuple

import numpy as np

from numcol.core.indexmath import ceil_div
from numcol.core.tiles import Unsuitable
from numcol.cpu.columns.shuffles.planning_time import PlanningTime
from numcol.cpu.columns.shuffles.records import (
    MASKED,
    PAIRED,
    PERMUTED,
    SHUFFLE_BYTES,
    SHUFFLED,
    VBMI,
    VECTOR_BYTES,
    Lanes,
)

Bounds = tuple[int, int]  # the first byte, and the end

# For `UNROLL` sites together, as fitted to timings on Zen 3 and 4.
_LOAD_CYCLES = (
    {MASKED: 6.2, SHUFFLED: 6.2} if VBMI else {MASKED: 4.8, SHUFFLED: 5.3, PAIRED: 7, PERMUTED: 8.5}
)
_TAP_CYCLES = 4  # for each further tap of a load that sums them before it masks or permutes
_END = 1 << 62  # after the last entry of a lane


class Cover(NamedTuple):
    mode: int
    read: int  # the bytes of a load
    starts: np.ndarray  # the first element of each vector
    counts: np.ndarray  # (vector, lane): how many entries go there
    # For each load, in the order of the vectors:
    masks: np.ndarray
    vector: np.ndarray
    source: np.ndarray  # (load, window)
    weight: np.ndarray


class _Loads(NamedTuple):
    vector: np.ndarray
    source: np.ndarray  # (load, window)
    weight: np.ndarray
    offsets: np.ndarray  # (load, window, lane): of the entry from the window's source, less the skew; or -1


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
        self.counts = np.bincount(slot, minlength=math.prod(shape)).reshape(shape)
        stops = self.counts.cumsum()
        self.keys = np.insert(keys[np.lexsort((keys, slot))], stops, _END)
        self.heads = np.append(0, stops[:-1] + np.arange(1, len(stops))).reshape(shape)

    def loads(
        self, parts: int, skew: np.ndarray | int, slack: int, most: float, time: PlanningTime
    ) -> _Loads | None:
        """None if more than `most` are needed. In each round, every vector loads from its lowest entry on.

        A lane takes its next entry if that lies from `skew` to `skew + slack` bytes into the load.
        Each vector counts as so many `parts`, with loads of their own.
        """
        heads, count, rounds = self.heads.reshape(len(self.heads) * parts, -1).copy(), 0, []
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
        return _Loads(vector, source[:, None] + self.low, self.weights[rank], offsets[:, None])


def load_cycles(mode: int, taps: int) -> float:
    return _LOAD_CYCLES[mode] + (taps - 1) * (
        _TAP_CYCLES if mode in (MASKED, PERMUTED) else _LOAD_CYCLES[mode]
    )


def _indices(offsets: np.ndarray, lanes: Lanes) -> np.ndarray:
    """The shuffles' control bytes."""
    indices = np.full((*offsets.shape, lanes.shuffled), -1, np.int8)
    offsets = offsets[..., None]
    element = np.where(offsets < 0, -1, offsets + np.arange(lanes.source))
    indices[..., lanes.shift : lanes.shift + lanes.source] = element
    return indices.reshape(-1, lanes.number * lanes.shuffled) ^ (-128 if VBMI else 0)


def _paired(halves: _Loads) -> _Loads:
    """Joins the loads of each vector's two halves. A half that has fewer keeps nothing of the rest."""
    vector, half = np.divmod(halves.vector, 2)
    turn = np.arange(len(half)) - halves.vector.searchsorted(halves.vector)
    _, first, pair = np.unique(vector * len(turn) + turn, return_index=True, return_inverse=True)
    sources = halves.source[first].repeat(2, 1)
    offsets = np.full((len(first), 2, halves.offsets.shape[2]), -1)
    sources[pair, half], offsets[pair, half] = halves.source[:, 0], halves.offsets[:, 0]
    return _Loads(vector[first], sources, halves.weight[first], offsets)


def _permutation(offsets: np.ndarray, lanes: Lanes) -> np.ndarray:
    """The control words, each the index of a word. Those of a lane without an entry are negative."""
    words, offsets = lanes.total // 4, offsets[..., None]
    indices = np.where(offsets < 0, -1, offsets // lanes.source * words + np.arange(words))
    return indices.astype(np.int32).reshape(-1, lanes.number * words)


def cover(
    entries: np.ndarray, length: int, lanes: Lanes, bounds: Bounds | None, time: PlanningTime, taps: int = 1
) -> Cover:
    """`entries` has three rows: the target's element, and the offsets of the source and the weight.

    With `bounds`, the loads are not masked ones, and so can be shifted to read nothing outside them.
    Each will be repeated for about so many `taps`.
    """
    whole = lanes.number * lanes.source
    windows = {MASKED: whole, PERMUTED: whole, SHUFFLED: SHUFFLE_BYTES, PAIRED: SHUFFLE_BYTES}
    if length < lanes.number or (
        bounds and bounds[1] - bounds[0] < max(windows[each] for each in lanes.modes)
    ):
        raise Unsuitable
    element, source, weight = entries
    starts = np.minimum(np.arange(ceil_div(length, lanes.number)) * lanes.number, length - lanes.number)
    vector = element // lanes.number
    slot = vector * lanes.number + element - starts[vector]
    queues = _Queues(slot, source, weight, (len(starts), lanes.number))

    cycles = math.inf
    for each in *lanes.modes, *[MASKED] * (bounds is None):
        most = cycles / load_cycles(each, taps)
        if each == MASKED:
            found = queues.loads(1, np.arange(lanes.number) * lanes.source, 0, most, time)
        else:
            found = queues.loads(1 + (each == PAIRED), 0, windows[each] - lanes.source, most, time)
        if found:
            mode, loads = each, _paired(found) if each == PAIRED else found
            cycles = len(loads.vector) * load_cycles(mode, taps)

    excess = np.maximum(loads.source + windows[mode] - bounds[1], 0) if bounds else 0 * loads.source
    offsets = (loads.offsets + excess[..., None] * (loads.offsets >= 0)).reshape(-1, lanes.number)
    if mode == MASKED:
        masks = -(offsets == 0).astype(np.int8).repeat(lanes.total, 1)
    else:
        masks = (_permutation if mode == PERMUTED else _indices)(offsets, lanes)
    return Cover(
        mode, windows[mode], starts, queues.counts, masks, loads.vector, loads.source - excess, loads.weight
    )
