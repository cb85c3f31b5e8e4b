"""Quantiles of bytes in large rectangles, from histograms of the columns (Perreault and Hébert, 2007).

The histograms are cumulative, and each is one vector of 256 lanes. So a quantile is the number of lanes that
its rank reaches, and nothing branches.
"""

import functools

import numpy as np

from numcol.core import dtypes
from numcol.core.tiles import Unsuitable
from numcol.cpu.windows import tiling
from numcol.cpu.windows.outline import along_lanes, outline_of, statistic_of, suits_network
from numcol.cpu.windows.staging import Staged
from numcol.cpu.windows.tile import Tile
from numcol.jit import host
from numcol.jit.graph.nodes import BOOL, INT32, UINT8, Node
from numcol.ops.program import Program
from numcol.ops.windows.plan import WindowsPlan

_BINS = 256
_OPS = 10  # on each vector of bins, for a window


def _sweep(tile: Tile, staged: Staged, down: int) -> None:
    statistic, height, across = tile.outline.function, tile.axes[down].kernel, tile.axes[-1]
    in_column, in_window = (
        np.min_scalar_type(-height - 1),
        np.min_scalar_type(statistic.taps if statistic.taps < _BINS else -statistic.taps - 1),
    )
    size, width = _BINS * in_column.itemsize, tile.reach(0, tile.last, tile.count[-1])
    columns = (
        tile.take((tile.reach(0, tile.last, tile.cuts[-1].extent) + 1) * size) + size
    )  # after an empty one
    least, count = dtypes.integer_range(statistic.number)[0], tile.constant(statistic.taps, INT32)
    bins, rank = (tile.lane() + least).astype(statistic.number), statistic.rank(count)[0].astype(in_window)

    def column(place: Node) -> Node:
        return tile.read(columns + place * size, in_column, in_column.itemsize)

    def counted(row: Node, place: Node) -> Node:
        pixel = tile.read(corner + row * staged.pitches[down] + place, UINT8).decoded(statistic.source)
        return (bins >= pixel.astype(statistic.number)).astype(in_column)

    with tile.nested(
        [1 if at == down else each for at, each in enumerate(tile.count[:-1])], [1] * tile.last
    ) as outer:
        corner = sum(
            (each * pitch for each, pitch in zip(outer, staged.pitches, strict=False)), staged.address
        )
        tile.write_lanes(columns - size, tile.constant(0, in_column))
        with tile.loop(width) as place:  # the first row stands in for the one before it
            (total,) = tile.fold(
                tile.integer(height),
                [tile.constant(0, in_column)],
                lambda row, sums: [sums[0] + counted((row - 1).maximum(0), place)],
            )
            tile.write_lanes(columns + place * size, total)
        with (
            tile.loop(tile.count[down]) as row,
            tile.loop(across.dilation) as phase,
            tile.loop(width, phase, across.dilation) as place,
        ):
            new = column(place) + counted(row + (height - 1), place) - counted((row - 1).maximum(0), place)
            first = place - (across.reach(1) - 1)
            before = tile.carry(tile.constant(0, in_window))
            tile.advance(
                before,
                window := before + (new - column((first - across.dilation).maximum(-1))).astype(in_window),
            )
            tile.write_lanes(columns + place * size, new)
            low, high = (
                ((window <= at).count_lanes() + least).astype(statistic.number) for at in (rank, rank + 1)
            )
            index = [row if at == down else each for at, each in enumerate(outer)]
            bits = statistic.between(low, high, count, tile.constant(False, BOOL))
            tile.write(tile.result_at([*index, first]), bits, wanted=first >= 0)


@functools.lru_cache(maxsize=256)
def _method(outline: WindowsPlan, down: int) -> tiling.Method:
    tile = Tile(outline, host.VECTOR_BYTES)
    (staged := Staged(tile, 0)).fill()
    staging = tile.compile()
    _sweep(tile, staged, down)
    ops = _OPS * _BINS / host.VECTOR_BYTES
    return tiling.Method(
        [staging, tile.compile(_BINS)], [1] * len(outline.axes), tiling.sizes_of(tile), ops, 384 << 10
    )


def histogram(plan: WindowsPlan) -> Program:
    statistic = statistic_of(plan, ranks=True)
    plan = along_lanes(plan).with_rank(2)
    if (
        statistic.number.itemsize > 1
        or statistic.counted
        or statistic.footprint.packed
        or suits_network(plan)
    ):
        raise Unsuitable
    down = max(range(len(plan.axes) - 1), key=lambda at: (plan.axes[at].kernel, at))
    if plan.axes[down].kernel * plan.axes[-1].kernel < plan.taps or plan.axes[down].dilation > 1:
        raise Unsuitable
    if any(axis.stride > 1 for axis in plan.axes):
        raise Unsuitable
    return tiling.program(plan, _method(outline_of(plan), down))
