"""Groups a stage's taps into the microkernel's chunks. The window alone sets their order."""

import functools
from typing import NamedTuple

import numpy as np

from numcol.cpu.separable.microkernel import CHUNK_WORDS, FOLDED, PLAIN

# A float32 sum of up to the first is not split. Sections have about the second: see `jit.kahan`.
PLAIN_TERMS, _SECTION_TERMS = 512, 256


class TapDim(NamedTuple):
    """One axis of a window. Along the line, each phase of the stride is staged apart."""

    kernel: int
    dilation: int
    step: int  # in the source
    weight_step: int
    phases: int = 1
    phase_step: int = 0


class Chunks(NamedTuple):
    sections: np.ndarray  # as the microkernel reads them
    section_count: int
    table: np.ndarray  # which they point into


def _offsets(dims: tuple[TapDim, ...], taps: np.ndarray) -> np.ndarray:
    places = (np.divmod(tap * dim.dilation, dim.phases) for dim, tap in zip(dims, taps, strict=True))
    return np.sum(
        [index * dim.step + phase * dim.phase_step for dim, (index, phase) in zip(dims, places, strict=True)],
        0,
    )


@functools.lru_cache(maxsize=32)
def chunks_of(
    dims: tuple[TapDim, ...], along: int, period: int, shared: bool, has_sections: bool, folded: bool
) -> Chunks:
    """Taps that are `period` apart `along` an axis go together. Unless `shared`, each is a chunk of its own
    all the same, in that order. A window that is `folded` has no other axis."""
    kinds, kernel = FOLDED if folded else PLAIN, dims[along].kernel
    longest, stop = kinds[0][0], kernel // 2 if folded else kernel
    taps = np.indices([dim.kernel for dim in dims]).reshape(len(dims), -1)
    is_middle = folded & (2 * taps[along] + 1 == kernel)
    firsts = is_middle | ((taps[along] // period % longest == 0) & (taps[along] < stop))
    taps, is_middle = taps[:, firsts], is_middle[firsts]
    lengths = np.clip((stop - taps[along] - 1) // period + 1, 1, longest)
    sections = (np.cumsum(lengths) - 1) * (1 + folded) // _SECTION_TERMS * has_sections
    order = np.lexsort((is_middle - lengths, sections))
    if shared:
        taps, lengths = taps[:, order], lengths[order]
    else:
        counts = lengths[order]
        order, lengths = order.repeat(counts), np.ones(counts.sum(), np.int64)
        taps = taps[:, order]
        taps[along] += (np.arange(len(order)) - (np.cumsum(counts) - counts).repeat(counts)) * period
    mirrored = taps.copy()
    mirrored[along] = kernel - 1 - taps[along] - (lengths - 1) * period
    columns = [dim.weight_step for dim in dims] @ taps, _offsets(dims, taps), _offsets(dims, mirrored)
    table, count = np.stack(columns, 1, dtype=np.int64), int(sections[-1]) + 1
    keys = sections[order] * len(kinds) + longest - lengths + is_middle[order]
    edges = np.searchsorted(keys, np.arange(count * len(kinds) + 1)).astype(np.int64)
    return Chunks(table.ctypes.data + 8 * CHUNK_WORDS * edges, count, table)
