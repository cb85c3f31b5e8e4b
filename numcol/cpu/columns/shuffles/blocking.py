"""Chooses how much of the target goes into a pattern, and into a tile."""

import math
from collections.abc import Sequence
from typing import NamedTuple

from numcol.core.axes import LoopDim
from numcol.core.indexmath import ceil_div, round_up
from numcol.core.tiles import Unsuitable
from numcol.cpu.columns.shuffles.records import UNROLL, VBMI, VECTOR_BYTES, Lanes
from numcol.cpu.runtime import threads

# Of both arrays. A tile and the next lie in the second-level cache, which has a megabyte or more with VBMI.
_TILE_BYTES = (128 if VBMI else 48) << 10
_LEAST_SITES = 4 * UNROLL  # in a tile, since every instruction rounds its own up to a multiple of `UNROLL`
_LEAST_VECTORS, _MOST_VECTORS = (
    4,
    24 if VBMI else 12,
)  # in a pattern: to start a site seldom, with short lists
_MOST_BUFFERED = 1024  # elements, so that the buffer of phases stays in the first-level cache
_WELL_FILLED = 0.85  # a pattern that fills its vectors less takes in the next dimension too
_LEAST_PIECE = 1024  # contiguous bytes that a tile writes


class TargetDim(NamedTuple):
    """A dimension of the target, and how it reads the source."""

    loop: LoopDim
    period: int = 1  # after which its entries repeat
    phases: int = 1  # into which a pattern splits it, to interleave them afterwards
    reuses_source: bool = False  # whether all its values read about the same part of the source
    plain: bool = False  # all its values have the same pattern, so they can fill an instruction's `UNROLL`
    least: int = 1  # values that a tile should have, if it lies outside the patterns
    repeats: bool = False  # it may fill `UNROLL` with values a period apart


class Blocking(NamedTuple):
    """How many values of one dimension go into each."""

    pattern: int  # 0 for a dimension that lies outside the patterns
    tile: int

    @property
    def least(self) -> int:
        """Values in a tile at either end. A smaller one would have no time to prefetch the next."""
        return max(self.pattern, ceil_div(self.tile, 2))


def _pattern_blocks(dims: Sequence[TargetDim], lanes: Lanes, wanted: int) -> list[int]:
    """For patterns of about `wanted` elements. Each phase should fill its vectors."""
    blocks, length, phases = [0] * len(dims), 1, 1
    for index, dim in enumerate(dims):
        extent, (step,) = dim.loop
        vector = max(lanes.number * phases, VECTOR_BYTES // lanes.target * (phases > 1))
        filled = length > vector and length >= _WELL_FILLED * round_up(length, vector)
        if filled or step != length * lanes.target:
            break
        phases *= dim.phases
        vector = lanes.number * phases
        wanted = max(wanted, min(2 * vector, _MOST_BUFFERED))
        unit = math.lcm(dim.period, vector // math.gcd(vector, length))
        unit = unit if unit * length <= wanted else dim.period
        block = max(wanted // (length * unit), 1) * unit
        blocks[index] = extent if extent < 2 * block else block
        length *= blocks[index]
        if blocks[index] < extent:
            break
    if length < lanes.number:
        raise Unsuitable
    return blocks


def choose(dims: Sequence[TargetDim], lanes: Lanes, moved_bytes: int) -> list[Blocking]:
    """`dims` are innermost first."""
    sizes = [dim.loop.extent for dim in dims]
    room = math.prod(sizes) * min(threads.tile_bytes(moved_bytes), _TILE_BYTES) // moved_bytes
    vectors = min(max(room // (_LEAST_SITES * lanes.number), _LEAST_VECTORS), _MOST_VECTORS)
    blocks = _pattern_blocks(dims, lanes, vectors * lanes.number)
    extents = [max(block, 1) for block in blocks]

    outside = [index for index, block in enumerate(blocks) if not block]
    alike = 1  # sites with one pattern, at each place along the dimensions inside
    for index in outside:
        dim = dims[index]
        # Sites at a row's ends have patterns of their own, so only several rows fill `UNROLL`.
        for least in max(dim.least, UNROLL * dim.period * (alike < UNROLL and dim.repeats)), dim.least:
            if math.prod(extents) * min(least, sizes[index]) <= room:
                extents[index] = min(least, sizes[index])
                alike *= max(extents[index] // dim.period, 1)
                break
    sites = max(room // math.prod(extents), ceil_div(_LEAST_SITES, alike))
    if plain := [index for index in outside if dims[index].plain]:
        index = max(plain, key=lambda index: min(sizes[index], 2 * UNROLL))
        extents[index] = sizes[index] if sizes[index] < 2 * UNROLL else UNROLL
        sites //= extents[index]
    reuse = math.prod(sizes[index] for index in outside if dims[index].reuses_source)
    reuse_first = reuse * _LEAST_PIECE <= room * lanes.target
    for index in sorted(range(len(dims)), key=lambda index: not (reuse_first and dims[index].reuses_source)):
        unit = extents[index]
        count = max(sizes[index] // unit, 1)
        if 2 * count <= 3 * sites:  # a dimension is not cut for being a little too long
            extents[index], sites = sizes[index], sites // count
            continue
        period = math.lcm(dims[index].period, unit) // unit
        period *= UNROLL if sites >= period * UNROLL and not plain else 1
        even = ceil_div(count, ceil_div(count, max(sites, 1)))
        extents[index], sites = unit * (round_up(even, period) if 2 * even >= period else even), 0
    return list(map(Blocking, blocks, extents))
