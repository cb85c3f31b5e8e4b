"""Chooses how much of the target goes into a pattern, and into a tile."""

import math
from collections.abc import Sequence
from typing import NamedTuple

from numcol.core.indexmath import ceil_div
from numcol.core.tiles import Unsuitable
from numcol.cpu.columns.shuffles.records import TOGETHER, VBMI, VECTOR_BYTES, Lanes
from numcol.cpu.runtime import threads

# Of both arrays. A tile and the next lie in the second-level cache, which has a megabyte or more with VBMI.
_TILE_BYTES = (128 if VBMI else 48) << 10
_LEAST_PLACES = 4 * TOGETHER  # in a tile, since every move rounds its own up
_LEAST_VECTORS, _MOST_VECTORS = 4, 24  # in a pattern: to start a place seldom, and to keep its lists small
_MOST_DRAFTED = 1024  # elements, so that a draft stays in the first-level cache
_WELL_FILLED = 0.85  # a pattern that fills its vectors less takes in the next index too
_LEAST_PIECE = 1024  # bytes that a tile writes in a row


class Digit(NamedTuple):
    """One index of the target."""

    size: int
    step: int
    stride: int = 1  # after which its entries repeat
    phases: int = 1  # in a draft
    shares: bool = False  # whether all its values read the same part of the source
    plain: bool = False  # whether to fill the moves' places from it


class Cut(NamedTuple):
    chunk: int  # values in a pattern; none, for an index that is outside the patterns
    extent: int  # values in a tile

    @property
    def least(self) -> int:
        """Values in a tile at either end. A smaller one would have no time to prefetch the next."""
        return max(self.chunk, ceil_div(self.extent, 2))


def _chunks(digits: Sequence[Digit], lanes: Lanes, wanted: int) -> list[int]:
    """Of patterns with about `wanted` elements. Each phase should fill its vectors."""
    chunks, length, phases = [0] * len(digits), 1, 1
    for index, digit in enumerate(digits):
        vector = max(lanes.number * phases, VECTOR_BYTES // lanes.target * (phases > 1))
        filled = length > vector and length >= _WELL_FILLED * ceil_div(length, vector) * vector
        if filled or digit.step != length * lanes.target:
            break
        phases *= digit.phases
        vector = lanes.number * phases
        wanted = max(wanted, min(2 * vector, _MOST_DRAFTED))
        unit = math.lcm(digit.stride, vector // math.gcd(vector, length))
        unit = unit if unit * length <= wanted else digit.stride
        chunk = max(wanted // (length * unit), 1) * unit
        chunks[index] = digit.size if digit.size < 2 * chunk else chunk
        length *= chunks[index]
        if chunks[index] < digit.size:
            break
    if length < lanes.number:
        raise Unsuitable
    return chunks


def cuts(digits: Sequence[Digit], lanes: Lanes, moved_bytes: int) -> list[Cut]:
    """`digits` are innermost first."""
    elements = math.prod(digit.size for digit in digits)
    room = elements * min(threads.tile_bytes(moved_bytes), _TILE_BYTES) // moved_bytes
    vectors = min(max(room // (_LEAST_PLACES * lanes.number), _LEAST_VECTORS), _MOST_VECTORS)
    chunks = _chunks(digits, lanes, vectors * lanes.number)
    extents = [max(chunk, 1) for chunk in chunks]
    places = max(room // math.prod(extents), _LEAST_PLACES)

    outside = [index for index, chunk in enumerate(chunks) if not chunk]
    plain = [index for index in outside if digits[index].plain]
    if plain:
        index = max(plain, key=lambda index: min(digits[index].size, 2 * TOGETHER))
        extents[index] = digits[index].size if digits[index].size < 2 * TOGETHER else TOGETHER
        places //= extents[index]
    sharing = math.prod(digits[index].size for index in outside if digits[index].shares)
    shared_first = sharing * _LEAST_PIECE <= room * lanes.target
    for index in sorted(range(len(digits)), key=lambda index: not (shared_first and digits[index].shares)):
        digit, unit = digits[index], extents[index]
        count = max(digit.size // unit, 1)
        if 2 * count <= 3 * places:  # an index is not cut for being a little too long
            extents[index], places = digit.size, places // count
            continue
        period = math.lcm(digit.stride, unit) // unit
        period *= TOGETHER if places >= period * TOGETHER and not plain else 1
        even = ceil_div(count, ceil_div(count, max(places, 1)))
        extents[index], places = unit * (ceil_div(even, period) * period if 2 * even >= period else even), 0
    return list(map(Cut, chunks, extents))
