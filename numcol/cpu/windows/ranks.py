"""Quantiles in large windows, for any dtype and footprint. `ranks_kernel` selects them."""

import functools
import math

import numpy as np

from numcol.core import dtypes
from numcol.core.dtypes import INT64, UINT64
from numcol.core.tiles import Unsuitable
from numcol.cpu.windows import ranks_kernel, tiling
from numcol.cpu.windows.outline import along_lanes, mask_of, outline_of, statistic_of, suits_network
from numcol.cpu.windows.ranks_kernel import DROPPED, NAN, RANKED, Arrays, Move
from numcol.cpu.windows.staging import Places, Staged
from numcol.cpu.windows.states import counts_in_row
from numcol.cpu.windows.tile import Tile
from numcol.jit import tables
from numcol.jit.graph import selection
from numcol.jit.graph.nodes import INT32, UINT8, Node, bits_dtype
from numcol.ops.program import Program
from numcol.ops.windows.plan import WindowsPlan

_LANES = 8
_SORT_OPS, _MOVE_OPS = 150, 3


def _moves(
    outline: WindowsPlan, pitches: list[int], result_pitches: list[int]
) -> tuple[list[Move], np.ndarray]:
    """One along each axis, cheapest last, and their offsets, which follow those of the whole window."""
    index = np.argwhere(mask_of(outline))
    taps = index @ [axis.dilation * pitch for axis, pitch in zip(outline.axes, pitches, strict=True)]
    moves, offsets = [], [taps]
    for at, axis in enumerate(outline.axes):
        moved = taps + (step := axis.stride * pitches[at])
        pairs = np.column_stack([np.setdiff1d(taps, moved, True), np.setdiff1d(moved, taps, True)])
        moves.append(Move(at, step, result_pitches[at], sum(map(len, offsets)), len(pairs)))
        offsets.append(pairs.ravel())
    return sorted(moves, key=lambda move: -move.pairs), np.concatenate(offsets)


@functools.lru_cache(maxsize=256)
def _method(outline: WindowsPlan) -> tiling.Method:
    tile, statistic, rank = Tile(outline, _LANES), outline.function, len(outline.axes)
    staged, signed = Staged(tile, 0), selection.key_dtype(statistic.number)
    length, least = staged.length, dtypes.integer_range(signed)[0]
    pitches, windows = [tile.integer(1)] * rank, tile.cuts[-1].extent
    for at in reversed(range(rank - 1)):
        pitches[at], windows = windows, windows * tile.cuts[at].extent
    arrays = Arrays(
        *(tile.take((length + 2 * ranks_kernel.BLOCK) * size) for size in (8, 1, 8, 8, 4, 1)),
        *(tile.take((windows + _LANES) * 8) for _ in range(3)),
        *(tile.take(tile.integer(size)) for size in (ranks_kernel.SPARE_BYTES, 8)),
    )  # fmt: skip

    def make_keys(offset: Node, places: Places) -> None:
        width = tile.reach(0, tile.last, tile.count[-1])
        with tile.loop(width, step=_LANES) as place:
            number = staged.numbers(offset + place).astype(statistic.number)
            counts = statistic.counts([number], counts_in_row(tile, [*places, place]))
            counts &= tile.lane() < (width - place).minimum(_LANES).astype(INT32)
            key = (selection.to_key(number) - least).view(bits_dtype(signed))
            tile.write_lanes(arrays.keys + (offset + place) * 8, key.astype(UINT64))
            kind = counts.where(number.is_nan().where(NAN, tile.constant(RANKED, UINT8)), DROPPED)
            tile.write_lanes(arrays.kinds + offset + place, kind)

    with tile.loop(length, step=_LANES) as offset:
        tile.write_lanes(arrays.kinds + offset, tile.constant(DROPPED, UINT8))
    staged.fill(after_row=make_keys)
    tile.write(
        arrays.reached,
        tile.integer(math.prod(tile.reach(0, at, count) for at, count in enumerate(tile.count))),
    )
    staging = tile.compile()
    with tile.vectors() as index:
        offset = sum(each * pitch for each, pitch in zip(index, pitches, strict=True)) * tile.integer(8)
        *keys, count = (
            tile.read(start + offset, INT64, 8) for start in (arrays.low, arrays.high, arrays.counts)
        )
        low, high = (selection.from_key(key.astype(signed) + least, statistic.number) for key in keys)
        taps = abs(count).astype(INT32) if statistic.counted else tile.constant(statistic.taps, INT32)
        tile.write_result(index, statistic.between(low, high, taps, count < 0))

    def table(length: int, *sizes: int) -> np.ndarray:
        moves, offsets = _moves(outline, [*sizes[:rank]], [*sizes[rank : 2 * rank]])
        quantile = int(np.float64(statistic.q).view(INT64)), -1 if statistic.nth is None else statistic.nth
        own = Arrays(*sizes[2 * rank :])
        header = ranks_kernel.Header(length, signed.itemsize, statistic.taps, *quantile, own)
        return np.concatenate([[*tables.flatten([header, moves])], offsets])

    ops = _SORT_OPS + _MOVE_OPS * statistic.taps / max(axis.kernel for axis in outline.axes)
    sizes = tiling.sizes_of(tile, length, *staged.pitches, *pitches, *arrays)
    passes = [staging, ranks_kernel.compiled(), tile.compile()]
    return tiling.Method(passes, [1] * rank, sizes, ops, 192 << 10, 8, extra=table)


def ranks(plan: WindowsPlan) -> Program:
    statistic_of(plan, ranks=True)
    if suits_network(along_lanes(plan)):
        raise Unsuitable
    plan = along_lanes(plan, merged=False)
    return tiling.program(plan, _method(outline_of(plan)))
