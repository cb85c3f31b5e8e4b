"""What the CPU's and the GPU's digests of memory share. They notice a change, but would not stop a forger."""

import itertools
from collections.abc import Sequence
from typing import Any

import numpy as np

from numcol.jit.primitives import inlined

ALIGNMENT = 16
_ODD, _HALF = np.uint64(0x9E3779B97F4A7C15), np.uint64(32)


@inlined()
def mixed(bits: Any, place: Any) -> Any:
    """Of two uint64s. One to one, so in a sum a change of one word always shows, and others but by chance."""
    bits = bits + place * _ODD
    bits = (bits ^ (bits >> _HALF)) * _ODD
    return bits ^ (bits >> _HALF)


def pieces_of(spans: Sequence[tuple[int, int]], most: int) -> np.ndarray:
    """Cuts up pairs of an address and a size. A row has a piece's address, its size, and its span's place.
    Each piece is aligned, or else shorter than `ALIGNMENT`."""
    pieces = []
    for place, (address, size) in enumerate(spans):
        starts = sorted({0, *range(-address % ALIGNMENT, size, most), size})
        pieces += [(address + start, stop - start, place) for start, stop in itertools.pairwise(starts)]
    return np.array(pieces, np.int64).reshape(-1, 3)
