"""Any function of large windows. A block stages a tile's pixels in shared memory, with their padding.

Neighbouring threads take neighbouring windows of a row. Each takes a few rows at once, if they can share work.
"""

from collections.abc import Sequence

from numcol.core.tiles import Extents
from numcol.cuda.runtime.launch import Limits, Schedule
from numcol.cuda.windows import selecting
from numcol.cuda.windows.kernel_graph import KernelGraph, Place, ThreadWindow, code_size
from numcol.cuda.windows.tiles import Buffer, Stores, Tile, moved, staged_tile
from numcol.jit.graph.nodes import Node, bits_dtype
from numcol.ops.windows.plan import WindowsPlan

_MOST_NODES, _MOST_ROWS = 6000, 4  # of a thread's windows
_REGISTERS = 128


class _Window(ThreadWindow):
    def __init__(self, tile: Tile, staged: Buffer, images: Sequence[int], place: Place) -> None:
        super().__init__(tile.graph, *tile.window(place))
        self.tile, self.staged, self.images, self.place = tile, staged, images, place

    def tap(self, source: int, index: Place) -> Node:
        graph, array = self.graph, self.graph.plan.sources[source]
        if array.pad is None:
            own = [each.minimum(stop - 1) for each, stop in zip(self.index, self.tile.windows, strict=True)]
            return graph.load(graph.place(array, own), bits_dtype(array.dtype)).decoded(array.dtype)
        offsets = zip(self.place, graph.plan.axes, self.offsets(graph.plan.axes, index), strict=True)
        pixel = [at * axis.stride + offset for at, axis, offset in offsets]
        return self.staged.load(self.images.index(source), pixel).decoded(array.dtype)


def schedule(plan: WindowsPlan, limits: Limits) -> Schedule:
    plan = plan.with_channels_in_rows()
    graph = KernelGraph(plan, limits)
    images = [at for at, source in enumerate(plan.sources) if source.pad is not None]
    tile, staged = staged_tile(graph, [bits_dtype(plan.sources[at].dtype) for at in images])
    extents = tile.extents
    down, rows = _rows(plan, limits, extents)

    def compute(place: Place) -> Stores:
        first = [each * rows if at == down else each for at, each in enumerate(place)]
        windows = [_Window(tile, staged, images, moved(first, down, row)) for row in range(rows)]
        results = selecting.built(graph, windows)
        stores = [tile.store(each.place, bits)[0] for each, (bits, _) in zip(windows, results, strict=True)]
        return stores + graph.noted([fault for _, fault in results])

    phases = [
        tile.stage(staged, lambda place, checked: [tile.pixel(at, place, checked) for at in images]),
        tile.sweep([extent // rows if at == down else extent for at, extent in enumerate(extents)], compute),
    ]
    return tile.schedule(phases, _REGISTERS, staged.end)


def _rows(plan: WindowsPlan, limits: Limits, extents: Extents) -> tuple[int, int]:
    """The axis along which a thread takes several windows, and how many."""
    sharing = [at for at, axis in enumerate(plan.axes) if axis.kernel > axis.stride and axis.dilation == 1]
    down = max(sharing, key=lambda at: (at < len(extents) - 1, at), default=0)
    most = max(min(_MOST_NODES / code_size(plan, limits), _MOST_ROWS), 1)
    most *= 1 + selecting.takes_pairs(plan, limits)
    return down, min(1 << int(most).bit_length() - 1, extents[down])
