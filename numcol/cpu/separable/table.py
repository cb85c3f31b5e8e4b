"""The kernel's table and its scratch memory, as they are laid out."""

from collections.abc import Sequence
from typing import Any, NamedTuple

from numcol.core.indexmath import round_up
from numcol.cpu.separable import kernel
from numcol.jit import host, tables
from numcol.ops.program import WORKSPACE


class Place(NamedTuple):
    """An array in one of the buffers."""

    buffer: int
    offset: int
    steps: Sequence[int]  # in bytes: of the planes, the rows, the line and the channels


class Table:
    def __init__(self, buffers: int) -> None:
        self.words: list[int] = [0] * len(kernel.Header._fields)
        self.kept: list[Any] = []  # what the words point to
        self.scratch_bytes = 0
        self.allocate(8 * (kernel.FIRST_BASE + buffers))
        self.frame = self.allocate(8 * kernel.frame_words(buffers))

    def add(self, *records: Any) -> tuple[int, int]:
        """Returns where their words start and stop."""
        start = len(self.words)
        self.words += tables.flatten(records)
        return start, len(self.words)

    def allocate(self, size: int) -> int:
        start, self.scratch_bytes = self.scratch_bytes, self.scratch_bytes + round_up(size, host.LINE)
        return start

    def array(self, shape: Sequence[int], order: Sequence[int], channels: int, itemsize: int) -> Place:
        """Of so many planes, rows and pixels, the first two in `order`. Its steps are odd numbers of cache
        lines, or a column would fall into a few sets of the cache."""
        steps, size = [0, 0, channels * itemsize, itemsize], shape[-1] * channels * itemsize
        for axis in reversed(order):
            steps[axis] = round_up(size, host.LINE) | host.LINE
            size = steps[axis] * shape[axis]
        return Place(WORKSPACE, self.allocate(size), steps)
