"""Any function of large windows. A block stages a tile's pixels in shared memory, with their padding.

A thread takes a few windows that share taps. If the function is unrolled they lie in a column, so that
neighbouring threads read neighbouring pixels. If it loops over rows they lie in a row, which is read in
vectors.
"""

import math

from numcol.cuda.runtime.launch import CHUNK, Limits, Schedule
from numcol.cuda.windows import jamming, packed, selecting
from numcol.cuda.windows.kernel_graph import Place, ThreadWindow, split
from numcol.cuda.windows.tiles import Stores, moved, staged_tile
from numcol.jit.graph.nodes import Node, bits_dtype
from numcol.ops.windows.plan import WindowsPlan

_MOST_NODES, _MOST_WINDOWS = 8000, 4  # of a thread
_REGISTERS = 128


class _Groups:
    """A thread takes `count` windows along the axis `at`."""

    def __init__(self, plan: WindowsPlan, limits: Limits) -> None:
        self.graph, last = packed.PackedGraph(plan, limits), len(plan.axes) - 1
        self.function = jamming.Function(self.graph)
        self.images = [at for at, source in enumerate(plan.sources) if source.pad is not None]
        fields = [bits_dtype(plan.sources[at].dtype) for at in self.images]
        sharing = [at for at, axis in enumerate(plan.axes) if axis.kernel > axis.stride]
        self.in_vectors = self.function.has_loops and last in sharing
        self.tile, self.staged = staged_tile(self.graph, fields, CHUNK if self.in_vectors else 0)
        columns = [at for at in sharing if at < last and plan.axes[at].dilation == 1]
        self.at = last if self.in_vectors else (columns or sharing or [0])[-1]
        most = max(min(_MOST_NODES // self.function.size, _MOST_WINDOWS), 1)
        most *= 1 + selecting.takes_pairs(plan, limits)
        self.count = min(1 << most.bit_length() - 1, self.tile.extents[self.at])

    def bits(self, source: int, pixel: Place, is_aligned: bool) -> Node:
        """If it `is_aligned`, its column is a multiple of `count` plus a constant."""
        field = self.images.index(source)
        dtype = self.staged.fields[field]
        width = math.gcd(self.count, CHUNK // dtype.itemsize)
        if not (self.in_vectors and is_aligned and width * dtype.itemsize >= 4):
            return self.staged.load(field, pixel)
        within = split(pixel[-1])[1] % width
        address = self.staged.address(field, moved(pixel, self.at, -within))
        words = self.graph.load_words(address, width * dtype.itemsize // 4, shared=True)
        return packed.extracted(words, within, dtype)

    def stores(self, place: Place) -> Stores:
        first = [each * self.count if at == self.at else each for at, each in enumerate(place)]
        windows = [_Window(self, moved(first, self.at, at)) for at in range(self.count)]
        if self.function.has_loops:
            results = self.function.jammed(windows, _MOST_NODES)
        else:
            results = selecting.built(self.graph, windows)
        stores = [
            self.tile.store(each.place, bits)[0] for each, (bits, _) in zip(windows, results, strict=True)
        ]
        return stores + self.graph.noted([fault for _, fault in results])


class _Window(ThreadWindow):
    def __init__(self, groups: _Groups, place: Place) -> None:
        super().__init__(groups.graph, *groups.tile.window(place))
        self.groups, self.place = groups, place

    def tap(self, source: int, index: Place) -> Node:
        graph, array, axes = self.graph, self.graph.plan.sources[source], self.graph.plan.axes
        if array.pad is None:
            own = [
                each.minimum(stop - 1)
                for each, stop in zip(self.index, self.groups.tile.windows, strict=True)
            ]
            return graph.load(graph.place(array, own), bits_dtype(array.dtype)).decoded(array.dtype)
        offsets = self.offsets(axes, index)
        pixel = [
            at * axis.stride + offset for at, axis, offset in zip(self.place, axes, offsets, strict=True)
        ]
        return self.groups.bits(source, pixel, offsets[-1].known is not None).decoded(array.dtype)


def schedule(plan: WindowsPlan, limits: Limits) -> Schedule:
    groups = _Groups(plan.with_channels_in_rows(), limits)
    tile, staged = groups.tile, groups.staged
    counts = [extent // groups.count if at == groups.at else extent for at, extent in enumerate(tile.extents)]
    phases = [
        tile.stage(staged, lambda place, checked: [tile.pixel(at, place, checked) for at in groups.images]),
        tile.sweep(counts, groups.stores),
    ]
    return tile.schedule(phases, _REGISTERS, staged.end)
