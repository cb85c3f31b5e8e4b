"""Maps a large result's pages before it is filled, each by one thread.

Threads that first touch one huge page together each clear a page, and all but one of those are thrown away.
"""

import numpy as np

from numcol.cpu.columns.strided import instructions as moves
from numcol.cpu.columns.strided import interpreter
from numcol.cpu.columns.strided.instructions import AxisTiles, Program
from numcol.ops.columns.plan import Kernel

_HUGE_PAGE = 2 << 20
LEAST_BYTES = 32 << 20  # below this, allocators hand out memory that is mapped already


def paged_in(kernel: Kernel, start: int, size: int, itemsize: int) -> Kernel:
    """`kernel` must write every one of `size` bytes from `start` on, in its target."""

    def write(program: Program, kinds: object) -> None:
        program.append(moves.FILL, 1, [(moves.TARGET, 0), moves.ELEMENT], [])

    pages = np.arange(0, size, _HUGE_PAGE)
    tiles = AxisTiles([None], 0 * pages, np.outer(pages, (0, 1, 0)))
    table = moves.assemble([tiles], write, (0, 0, 0, 0), (0, start, 0))
    touch = interpreter.launcher(interpreter.copying(itemsize), table, 0, size).kernel

    def both(source: int, target: int, weights: int, stream: int) -> None:
        touch(source, target, weights, stream)
        kernel(source, target, weights, stream)

    return both
