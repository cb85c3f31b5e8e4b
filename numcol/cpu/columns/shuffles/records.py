"""What the kernel reads in its table. Offsets count bytes; those of lists, from the table's start.

A *pattern* says how one unbroken piece of the target is made: for each of its vectors, which *terms* to load
from the source, and which lanes of each to keep. A *move* applies one pattern at a list of *places*.
"""

from typing import NamedTuple

from numcol.core import dtypes
from numcol.core.dtypes import Reduction
from numcol.jit import host

AVAILABLE = host.VECTOR_BYTES > 16
# With VBMI a shuffle draws on a whole vector, and the sign bit of an index keeps its byte, as in a mask.
# With AVX2 it draws on sixteen bytes, and the sign bit clears.
VBMI = host.VECTOR_BYTES == 64 and "avx512vbmi" in host.FEATURES
VECTOR_BYTES, SHUFFLE_BYTES = (64, 64) if VBMI else (32, 16)

TOGETHER = 4  # places that share each term's mask and bookkeeping; four sums hide an addition's latency
FETCHED = 4  # neighbouring cache lines to which one entry of a list refers; it has a byte for each


class Header(NamedTuple):
    tiles: int
    first_tile: int  # in words, as are a tile's moves
    fill: int


class Tile(NamedTuple):
    first_move: int
    stop_move: int
    steps: int  # at which its moves prefetch: each vector of a copy, and each term of a reduction
    lines: int  # a list of the cache lines that it touches: twice the first line, plus one in the target
    lines_stop: int
    source: int
    target: int


class Move(NamedTuple):
    shuffled: int  # or else each term's entries lie in their lanes already
    vectors: int
    vectors_stop: int
    mixed: int  # a second pattern. If there is one, the first makes a draft, which this one puts in order
    mixed_stop: int
    draft: int  # the bytes of scratch memory for each place
    weight: int  # added to each term's
    taps: int  # every term is loaded again at each of these offsets
    taps_stop: int
    places: int  # the target's offsets of `TOGETHER` places, then the source's, and so on
    places_stop: int


class Vector(NamedTuple):
    """A pattern's last moves back to end with it. It is listed first, so the one before mends the overlap."""

    target: int
    terms: int
    terms_stop: int
    extra: int  # a copy's fill values; for a reduction, the mask of the lanes that do not overlap


class Term(NamedTuple):
    source: int
    mask: int  # or a shuffle's indices
    weight: int


class Tap(NamedTuple):
    source: int
    weight: int


class Lanes(NamedTuple):
    """The elements of a vector, and the bytes that each has at every stage."""

    number: int
    source: int
    total: int
    target: int
    shuffled: int
    shift: int = 0  # where in its shuffled lane an element lands


def copy_lanes(itemsize: int) -> Lanes:
    return Lanes(VECTOR_BYTES // itemsize, *[itemsize] * 4)


def reduction_lanes(reduction: Reduction) -> Lanes:
    """A shuffle widens integers for nothing. A signed one goes to its lane's top, and is shifted down."""
    source, total = reduction.source.itemsize, reduction.accumulator.itemsize
    widens = reduction.source.kind in "iu" and dtypes.is_integer(reduction.accumulator)
    shuffled = total if widens and not reduction.counted and not reduction.imaginary else source
    shift = (shuffled - source) * (reduction.source.kind == "i")
    return Lanes(VECTOR_BYTES // total, source, total, reduction.result.itemsize, shuffled, shift)
