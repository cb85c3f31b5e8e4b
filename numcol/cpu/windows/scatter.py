"""The gradient of a minimum or maximum whose windows overlap much: each adds its own to its winning pixel.

A gather would test every window that covers a pixel. Here a tile has whole channels, so that no two threads
add to one pixel, and the order of the sums is fixed.
"""

import functools

from numcol.core.dtypes import INT64
from numcol.core.tiles import Unsuitable
from numcol.cpu.windows import tiling
from numcol.cpu.windows.outline import outline_of
from numcol.cpu.windows.tile import RESULT_ARRAY, Tile
from numcol.jit import host
from numcol.jit.graph import folds
from numcol.jit.graph.nodes import UINT32, Node
from numcol.ops.program import Program
from numcol.ops.windows.plan import PLAIN, WindowsPlan
from numcol.ops.windows.spread import Scatter

_OPS = 10


@functools.lru_cache(maxsize=256)
def _method(outline: WindowsPlan) -> tiling.Method:
    dtype, kernel = outline.result.dtype, outline.function.kernel
    tile = Tile(outline, host.VECTOR_BYTES // dtype.itemsize)

    def address(array: int, index: list[Node]) -> Node:
        offsets = ((tile.first[at] + each) * tile.step(array, at) for at, each in enumerate(index))
        return sum(offsets, tile.start(array))

    sizes = [
        count if axis.spatial == PLAIN else cut.size
        for axis, count, cut in zip(tile.axes, tile.count, tile.cuts, strict=True)
    ]
    with tile.nested(sizes, [1] * tile.last + [tile.lanes]) as pixel:
        tile.write_lanes(address(RESULT_ARRAY, pixel), tile.constant(0, dtype), count=sizes[-1] - pixel[-1])
    with tile.nested(tile.count, [1] * len(sizes)) as window:
        tap = tile.read(address(1, window), outline.sources[1].dtype).astype(UINT32)
        index, pixel, has_pixel = folds.unravelled(kernel, tap), list(window), tap < outline.taps
        for at, axis in enumerate(tile.axes):
            if axis.spatial != PLAIN:
                start = window[at] * axis.stride - tile.cuts[at].before
                pixel[at] = start + index[axis.spatial].astype(INT64) * axis.dilation
                has_pixel &= pixel[at].is_below(sizes[at])
        with tile.when(has_pixel):
            total = tile.read(address(RESULT_ARRAY, pixel), dtype) + tile.read(address(0, window), dtype)
            tile.write(address(RESULT_ARRAY, pixel), total)
    return tiling.Method([tile.compile()], (), tiling.sizes_of(tile), _OPS)


def scatter(plan: WindowsPlan) -> Program:
    if not isinstance(plan.function, Scatter):
        raise Unsuitable
    block = [1 if axis.spatial == PLAIN else axis.windows for axis in plan.axes]
    if plan.axes[-1].spatial == PLAIN:  # threads must not share cache lines
        block[-1] = host.LINE // plan.result.dtype.itemsize
    return tiling.program(plan, _method(outline_of(plan))._replace(block=block))
