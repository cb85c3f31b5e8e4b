"""Groups a stage's taps into the microkernel's chunks. Their order, and so the bits, follow from the window."""

import functools
from typing import NamedTuple

import numpy as np

from numcol.cpu.separable.microkernel import CHUNK_BYTES, LONGEST_CHUNK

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
    table: np.ndarray  # which they point into

    @property
    def section_count(self) -> int:
        return len(self.sections) // LONGEST_CHUNK


@functools.lru_cache(maxsize=32)
def chunks_of(dims: tuple[TapDim, ...], along: int, period: int, shared: bool, has_sections: bool) -> Chunks:
    """Taps that are `period` apart `along` an axis go together. Unless `shared`, each is a chunk of its own
    all the same, in that order."""
    taps = np.indices([dim.kernel for dim in dims]).reshape(len(dims), -1)
    taps = taps[:, taps[along] // period % LONGEST_CHUNK == 0]
    lengths = np.minimum((dims[along].kernel - taps[along] - 1) // period + 1, LONGEST_CHUNK)
    sections = (np.cumsum(lengths) - 1) // _SECTION_TERMS * has_sections
    order = np.lexsort((-lengths, sections))
    taps, lengths, sections = taps[:, order], lengths[order], sections[order]
    if not shared:
        within = np.arange(lengths.sum()) - (np.cumsum(lengths) - lengths).repeat(lengths)
        taps, sections, lengths = taps.repeat(lengths, 1), sections.repeat(lengths), np.ones_like(within)
        taps[along] += within * period
    table = np.zeros((len(lengths), 2), np.int64)
    for dim, tap in zip(dims, taps, strict=True):
        index, phase = np.divmod(tap * dim.dilation, dim.phases)
        table[:, 0] += index * dim.step + phase * dim.phase_step
        table[:, 1] += tap * dim.weight_step
    keys = (sections + 1) * LONGEST_CHUNK - lengths
    edges = np.searchsorted(keys, np.arange((sections[-1] + 1) * LONGEST_CHUNK + 1))
    return Chunks(table.ctypes.data + CHUNK_BYTES * edges.astype(np.int64), table)
