"""Quantiles along long rows, from a window that is kept sorted as it slides.

A row is cut into one *segment* for each lane. In one sweep over its sorted taps, without a branch, every lane
drops the tap that leaves its window and inserts the one that enters.
"""

import functools
import math

from numcol.core import dtypes
from numcol.core.tiles import Unsuitable
from numcol.cpu.windows import tiling
from numcol.cpu.windows.outline import along_lanes, outline_of, statistic_of
from numcol.cpu.windows.staging import Staged
from numcol.cpu.windows.tile import Tile
from numcol.jit import host
from numcol.jit.graph.nodes import INT32, Node, bits_dtype
from numcol.ops.program import Program
from numcol.ops.windows.plan import WindowsPlan

_LEAST_LANES = 8
_TAP_OPS, _MOVE_OPS = 6, 10  # on a vector of sorted taps, and to move a pixel into its lane and out again
# By a tap's bytes. A sorting network is quicker for fewer taps, and `ranks` for those that fill more vectors.
_LEAST_TAPS, _MOST_VECTORS = {1: 64, 2: 32, 4: 20, 8: 14}, {1: 28, 2: 28, 4: 44, 8: 44}


def _slide(tile: Tile, staged: Staged, outer: list[Node]) -> None:
    statistic, taps, lanes, count = tile.outline.function, tile.axes[-1].kernel, tile.lanes, tile.count[-1]
    keys, bits = statistic.number, bits_dtype(staged.dtype)
    ends = (-math.inf, math.inf) if keys.kind == "f" else dtypes.integer_range(keys)
    least, most = (tile.constant(end, keys) for end in ends)
    segment, pitch, key_pitch = (count + (lanes - 1)) // lanes, lanes * bits.itemsize, lanes * keys.itemsize
    pixels = tile.take((tile.cuts[-1].extent // lanes + taps) * pitch)  # a vector for each place in a segment
    window = tile.take(tile.integer((taps + 1) * key_pitch))

    def pixel(place: Node) -> Node:
        return tile.read(pixels + place * pitch, bits, bits.itemsize).decoded(staged.dtype).astype(keys)

    def key(number: Node) -> Node:
        """NaNs are counted apart. Of two zeros either might be dropped, so -0.0 becomes 0.0."""
        return number.is_nan().where(most, number.equals(0).where(0, number)) if number.is_float else number

    def ranked(rank: Node) -> Node:
        return tile.read(window + rank * key_pitch, keys, keys.itemsize)

    staged.fill(outer)
    with (
        tile.loop(lanes) as lane,
        tile.loop((count - lane * segment).minimum(segment) + (taps - 1)) as place,
    ):
        found = tile.read(staged.address + (lane * segment + place) * bits.itemsize, bits)
        tile.write(pixels + place * pitch + lane * bits.itemsize, found)
    with tile.loop(taps + 1) as rank:
        tile.write_lanes(window + rank * key_pitch, most)
    with tile.loop(segment + (taps - 1)) as place:
        new, old = pixel(place), (place < taps).where(most, pixel((place - taps).maximum(0)))
        counted = tile.carry(tile.constant(0, INT32))
        tile.advance(counted, nans := counted + new.is_nan().astype(INT32) - old.is_nan().astype(INT32))
        new, old = key(new), key(old)
        with tile.loop((place + 1).minimum(taps)) as rank:
            kept = (ranked(rank) < old).where(ranked(rank), ranked(rank + 1))
            tile.advance(previous := tile.carry(least), kept)
            tile.write_lanes(window + rank * key_pitch, kept.minimum(new).maximum(previous))
        with tile.when((first := place - (taps - 1)) >= 0):
            lower = tile.integer(statistic.rank(tile.constant(taps, INT32))[0].known)
            low, high = ranked(lower), ranked((lower + 1).minimum(taps - 1))
            start = tile.result_at([*outer, first])
            tile.write_lanes(
                start, statistic.between(low, high, tile.constant(taps, INT32), nans > 0),
                count=count // segment + (first < count % segment).astype(count.dtype),
                step=tile.result_at([*outer, first + segment]) - start,
            )  # fmt: skip


def _key_bytes(plan: WindowsPlan) -> int:
    return int(plan.function.number.itemsize)


def _lanes(plan: WindowsPlan) -> int:
    return max(host.VECTOR_BYTES // _key_bytes(plan), _LEAST_LANES)


@functools.lru_cache(maxsize=256)
def _method(outline: WindowsPlan) -> tiling.Method:
    tile = Tile(outline, _lanes(outline))
    with tile.nested(tile.count[:-1], [1] * tile.last) as outer:
        _slide(tile, Staged(tile, 0, tile.last), outer)
    ops = _MOVE_OPS + _TAP_OPS * outline.taps * _key_bytes(outline) / host.VECTOR_BYTES
    block = [1] * tile.last + [2 * tile.lanes * outline.taps]  # or filling the windows would take most time
    return tiling.Method([tile.compile()], block, tiling.sizes_of(tile), ops)


def insertion(plan: WindowsPlan) -> Program:
    statistic = statistic_of(plan, ranks=True)
    plan = along_lanes(plan, merged=False)
    row, size = plan.axes[-1], _key_bytes(plan)
    if statistic.counted or statistic.footprint.packed or (row.kernel, *row[2:4]) != (plan.taps, 1, 1):
        raise Unsuitable
    if not _LEAST_TAPS[size] < row.kernel <= _MOST_VECTORS[size] * host.VECTOR_BYTES // size:
        raise Unsuitable
    if row.windows < _lanes(plan) * row.kernel or any(axis.stride > 1 for axis in plan.axes):
        raise Unsuitable
    return tiling.program(plan, _method(outline_of(plan)))
