"""Groups a stage's taps into the microkernel's chunks. The window alone sets their order."""

import functools
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from numcol.cpu.separable.microkernel import CHUNK_WORDS, FOLDED, PLAIN
from numcol.internals.numpy import address_of

# A float32 sum of up to the first is not split. A longer one has sections of about the second.
PLAIN_TERMS, _SECTION_TERMS = 512, 64


class TapDim(NamedTuple):
    """One axis of a window. Along the line, each phase of the stride is staged apart."""

    kernel: int
    dilation: int
    step: int  # in the source
    weight_step: int
    phases: int = 1
    phase_step: int = 0


class Grouping(NamedTuple):
    """Taps that are `period` apart `along` an axis go together. Unless `shared`, each is a chunk of its own
    all the same, in that order. A window that is `folded` has no other axis."""

    along: int
    period: int
    shared: bool
    has_sections: bool
    folded: bool


class Chunks(NamedTuple):
    sections: np.ndarray  # as the microkernel reads them
    section_count: int
    table: np.ndarray  # which they point into


@functools.lru_cache(maxsize=16)
def _grouped(window: tuple[int, ...], grouping: Grouping) -> tuple[np.ndarray, np.ndarray, int]:
    """Along each axis, each chunk's first tap and that of its mirror image; the sections; and their count."""
    along, period, shared, has_sections, folded = grouping
    kinds, kernel = FOLDED if folded else PLAIN, window[along]
    longest, stop = kinds[0][0], kernel // 2 if folded else kernel
    taps = np.indices(window).reshape(len(window), -1)
    is_middle = folded & (2 * taps[along] + 1 == kernel)
    firsts = is_middle | ((taps[along] // period % longest == 0) & (taps[along] < stop))
    taps, is_middle = taps[:, firsts], is_middle[firsts]
    lengths = np.clip((stop - taps[along] - 1) // period + 1, 1, longest)
    sections = (np.cumsum(lengths) - 1) * (1 + folded) // _SECTION_TERMS * has_sections
    order = np.lexsort((is_middle - lengths, sections))
    taps, lengths = taps[:, order], lengths[order]
    if not shared:
        within = np.arange(lengths.sum()) - (np.cumsum(lengths) - lengths).repeat(lengths)
        taps, order, lengths = taps.repeat(lengths, 1), order.repeat(lengths), np.ones_like(within)
        taps[along] += within * period
    both, count = np.stack([taps, taps], -1), int(sections[-1]) + 1
    both[along, :, 1] = kernel - 1 - taps[along] - (lengths - 1) * period
    keys = sections[order] * len(kinds) + longest - lengths + is_middle[order]
    return both, np.searchsorted(keys, np.arange(count * len(kinds) + 1)).astype(np.int64), count


def chunks_of(dims: Sequence[TapDim], grouping: Grouping) -> Chunks:
    taps, edges, count = _grouped(tuple(dim.kernel for dim in dims), grouping)
    table = np.zeros((taps.shape[1], CHUNK_WORDS), np.int64)
    for dim, own in zip(dims, taps, strict=True):
        if dim.kernel > 1:
            index, phase = np.divmod(own * dim.dilation, dim.phases)
            table[:, 0] += own[:, 0] * dim.weight_step
            table[:, 1:] += index * dim.step + phase * dim.phase_step
    return Chunks(address_of(table) + 8 * CHUNK_WORDS * edges, count, table)
