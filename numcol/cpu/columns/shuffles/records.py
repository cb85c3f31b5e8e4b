"""What the interpreter reads in its table. Offsets count bytes; those of lists, from the table's start.

A *pattern* says how one contiguous piece of the target is made: for each of its vectors, which *loads* to do
from the source, and which lanes of each to keep. An *instruction* applies one pattern at a list of *sites*.
"""

from typing import NamedTuple

from numcol.core import dtypes
from numcol.jit import host

AVAILABLE = host.VECTOR_BYTES > 16
# VBMI's vpermb draws on a whole vector, and we use an index's sign bit to keep its byte, as in a mask.
# AVX2's vpshufb draws on sixteen bytes, and the sign bit clears.
VBMI = host.VECTOR_BYTES == 64 and "avx512vbmi" in host.FEATURES
VECTOR_BYTES, SHUFFLE_BYTES = (64, 64) if VBMI else (32, 16)

# How a load brings its entries to their lanes.
MASKED = 0  # they lie there already
SHUFFLED = 1  # by a shuffle of bytes, from one window of `SHUFFLE_BYTES`
PAIRED = 2  # likewise, from a window for each half of the vector
PERMUTED = 3  # by a permutation of accumulators, once all the load's taps are summed

UNROLL = 4  # sites that share each load's mask and bookkeeping; four sums hide an addition's latency
PREFETCH_LINES = 4  # consecutive cache lines for each entry of a prefetch list


class Header(NamedTuple):
    tiles: int
    first_tile: int  # in words, as are a tile's `start` and `stop`
    fill: int


class Tile(NamedTuple):
    start: int  # its instructions
    stop: int
    steps: int  # how often they prefetch: at each vector of a copy, and at each load of a reduction
    lines: int  # its prefetch list. An entry is twice a line's number, plus one if it lies in the target
    lines_stop: int
    source: int
    target: int


class Instruction(NamedTuple):
    mode: int  # of all the pattern's loads
    vectors: int
    vectors_stop: int
    interleave: int  # a second pattern. With one, the first writes by phase to a buffer, which this reorders
    interleave_stop: int
    buffer_bytes: int  # of scratch memory for each site
    weight: int  # added to each load's
    taps: int  # every load is repeated at each of these offsets
    taps_stop: int
    sites: int  # the target's offsets of `UNROLL` sites, then the source's, and so on
    sites_stop: int


class Vector(NamedTuple):
    """A pattern's last vector overlaps the one before. It is listed first, so that one overwrites it."""

    target: int
    loads: int
    loads_stop: int
    extra: (
        int  # a copy's fill values; a reduction's divisors, or else the mask of the lanes that do not overlap
    )


class Load(NamedTuple):
    source: int
    mask: int  # or a shuffle's indices
    weight: int
    second: int  # a pair's other source


class Tap(NamedTuple):
    source: int
    weight: int


class Lanes(NamedTuple):
    """The number of elements in a vector, and the bytes of one at each stage."""

    number: int
    source: int
    total: int  # as an accumulator
    target: int
    shuffled: int
    modes: tuple[int, ...]  # those that the kernel has beside `MASKED`
    shift: int = 0  # where in its shuffled lane an element lands
    has_divisors: bool = False  # for each vector, the table has its counts and then their reciprocals


_BYTE_MODES = (SHUFFLED,) if VBMI else (PAIRED, SHUFFLED)


def copy_lanes(itemsize: int) -> Lanes:
    return Lanes(VECTOR_BYTES // itemsize, itemsize, itemsize, itemsize, itemsize, _BYTE_MODES)


def reduction_lanes(reduction: dtypes.Reduction) -> Lanes:
    """A shuffle widens integers for free. A signed one goes to its lane's top, and is shifted down."""
    source, total = reduction.source.itemsize, reduction.accumulator.itemsize
    widens = reduction.source.kind in "iu" and dtypes.is_integer(reduction.accumulator)
    shuffled = total if widens and not reduction.imaginary else source
    modes = _BYTE_MODES if shuffled == total else (SHUFFLED,)  # a pair needs a whole vector of bytes
    if total >= 4 and not VBMI:
        modes = (PERMUTED,) if source >= 4 else (PERMUTED, modes[0])
    shift = (shuffled - source) * (reduction.source.kind == "i")
    return Lanes(
        VECTOR_BYTES // total,
        source,
        total,
        reduction.result.itemsize,
        shuffled,
        modes,
        shift,
        reduction.short_mean and total == 2,
    )
