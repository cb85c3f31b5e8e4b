"""Sums, variances and extremes over a footprint, such as a disk.

Each run of its taps is a few *terms*: windows whose length is a power of two. Those are stored for the whole
tile, in a *level* for each length.
"""

import functools

import numpy as np

from numcol.core.dtypes import INT64
from numcol.core.tiles import Unsuitable
from numcol.cpu.windows import tiling
from numcol.cpu.windows.outline import along_lanes, mask_of, outline_of, statistic_of
from numcol.cpu.windows.states import Pixels, lanes_for, monoid_of, ops_of, write_result
from numcol.cpu.windows.tile import Tile
from numcol.jit import host
from numcol.jit.graph.folds import MOST_UNROLLED, State
from numcol.jit.graph.nodes import Node
from numcol.ops.program import Program
from numcol.ops.windows.footprint import runs_of
from numcol.ops.windows.plan import WindowsPlan

_LEVEL_COST = 4  # in loads


def _axis_of_runs(outline: WindowsPlan) -> int:
    return max(at for at, axis in enumerate(outline.axes) if axis.kernel > 1)


@functools.lru_cache(maxsize=16)
def _terms(outline: WindowsPlan) -> np.ndarray:
    """A row for each: the index of its first tap, and its level."""
    at = _axis_of_runs(outline)
    runs = runs_of(np.moveaxis(mask_of(outline), at, -1))
    lengths, found = runs[:, -1].astype(np.int64), []
    for level in range(int(lengths.max()).bit_length()):
        if monoid_of(outline, 1).idempotent:  # two that overlap
            ways = [
                (lengths >> level == 1, 0 * lengths),
                ((lengths >> level == 1) & (lengths != 1 << level), lengths - (1 << level)),
            ]
        else:
            ways = [(lengths >> level & 1 == 1, lengths >> level + 1 << level + 1)]
        for has, skipped in ways:
            index = np.insert(runs[has, :-2], at, runs[has, -2] + skipped[has], axis=1)
            found.append(np.column_stack([index, np.full(len(index), level)]))
    return np.concatenate(found)


@functools.lru_cache(maxsize=256)
def _method(outline: WindowsPlan) -> tiling.Method:
    terms, at = _terms(outline), _axis_of_runs(outline)
    monoid, levels = monoid_of(outline, len(terms)), int(terms[:, -1].max()) + 1
    tile = Tile(outline, lanes_for(monoid, 4 * host.VECTOR_BYTES))
    pixels = Pixels(tile, monoid, 0, stored=levels)
    pixels.fill()
    states, length, step = pixels.states, pixels.length, pixels.pitches[at] * outline.axes[at].dilation
    assert states
    with tile.loop(levels - 1) as level:
        start, taps = level * length, tile.integer(1) << level
        with tile.loop(start + length - (2 * taps - 1) * step, start, tile.lanes) as offset:
            states.store(
                offset + length,
                monoid.combine(states.load(offset, taps), states.load(offset + taps * step, taps)),
            )
    with tile.vectors() as index:
        corner = sum(
            each * axis.stride * pitch
            for each, axis, pitch in zip(index, tile.axes, pixels.pitches, strict=True)
        )

        def add(term: Node, total: State) -> State:
            offset, taps = (tile.load(tile.extra + term * 16 + field, INT64) for field in (0, 8))
            return monoid.combine(total, states.load(corner + offset, taps, tile.axes[-1].stride))

        write_result(tile, monoid, index, tile.fold(tile.integer(len(terms)), monoid.identity(tile), add))

    def table(*pitches: int) -> np.ndarray:
        steps = np.multiply(pitches, [*(axis.dilation for axis in outline.axes), 1])
        found = np.column_stack([terms @ steps, 1 << terms[:, -1]])
        return found[np.argsort(found[:, 0])].ravel()

    ops = (len(terms) + levels * _LEVEL_COST) * ops_of(monoid)
    sizes = tiling.sizes_of(tile, *pixels.pitches, length)
    return tiling.Method(
        [tile.compile()], [1] * tile.last + [tile.lanes], sizes, ops, 384 << 10, 2, extra=table
    )


def runs(plan: WindowsPlan) -> Program:
    statistic = statistic_of(plan, ranks=False)
    if not statistic.footprint.packed or statistic.taps <= MOST_UNROLLED // 2:
        raise Unsuitable
    outline = outline_of(plan := along_lanes(plan))
    terms, pixels = _terms(outline), np.prod([axis.reach(axis.windows) for axis in plan.axes], dtype=float)
    if len(terms) + (terms[:, -1].max() + 1) * _LEVEL_COST * pixels / plan.windows >= statistic.taps:
        raise Unsuitable
    return tiling.program(plan, _method(outline))
