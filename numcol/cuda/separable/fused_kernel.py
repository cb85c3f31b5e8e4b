"""A separable filter along up to three axes, with nothing between them in device memory.

A thread sums down a strip of rows straight from the image, and stages the sums. Then it sums along a staged
row, for a run of columns. In a volume a block walks through the planes, and adds each plane's sums to those
of all the windows that hold it, which stay in registers (a filter in transposed form).
"""

import functools
from typing import Any

from numcol.core.indexmath import place, reach
from numcol.cuda.runtime.launch import CHUNK
from numcol.cuda.separable import elements
from numcol.cuda.separable.records import COLUMNS, PLANES, ROWS, Form
from numcol.cuda.separable.staging_device import Row, Strips, stage
from numcol.cuda.separable.tile_device import Later, Numbers, Tile, Weight, accumulate, products
from numcol.jit.graph.nodes import Node


class _FusedTile(Tile):
    def weights(self) -> list[Weight]:
        """Of each axis. They are copied to shared memory, where the caller's barrier publishes them."""
        found, start, size = [], self.graph.integer(0), self.dtype.itemsize

        def copy(axis: int, start: Node, tap: Node) -> Later:
            return functools.partial(
                elements.share, self.graph, start + tap * size, [self.own_weight(axis, tap)]
            )

        for axis, span in enumerate(self.spans):
            if self.form.taps[axis].unrolled:
                self.sweep(span.kernel, functools.partial(copy, axis, start))
            found.append(self.shared_weights(start))
            start += (span.kernel * size + (CHUNK - 1)) & -CHUNK
        return found

    def stage(self, corner: list[Node], start: Node, weight: Weight) -> None:
        taps, strip = self.form.taps[ROWS], self.form.strip
        rows = reach(strip, self.spans[ROWS].kernel.maximum(1), taps.stride, taps.dilation)
        middle = taps.unrolled // 2 * taps.dilation
        own = range(middle, middle + strip * taps.stride * self.form.staged_often)
        stage(
            self, corner, start, Strips(functools.partial(self.down, weight), strip * taps.stride, rows, own)
        )

    def down(self, weight: Weight, row: Row, lanes: int) -> list[Numbers]:
        """A strip's sums."""
        taps, strip, row = self.form.taps[ROWS], self.form.strip, functools.cache(row)
        offset = functools.partial(place, stride=taps.stride, dilation=taps.dilation)

        def add(sums: list[Any], first: Node, count: int) -> None:
            for below, output, tap in products(strip, count, offset):
                for at, pixel in enumerate(row(first * taps.dilation + below), output * lanes):
                    accumulate(sums, at, pixel, weight(first, tap) if count else None)

        sums = self.summed(taps, self.spans[ROWS].turns, [None] * (strip * lanes), add)
        return [sums[at : at + lanes] for at in range(0, len(sums), lanes)]

    def along(self, weight: Weight, start: Node, row: Node, column: Node) -> Numbers:
        add = functools.partial(self.add_along, start + row * self.layout.pitch, column, weight)
        return self.summed(self.form.taps[COLUMNS], self.spans[COLUMNS].turns, [None] * self.form.run, add)

    def one_plane(self) -> None:
        graph, start, (_, down, along) = self.graph, self.layout.pixels_at, self.weights()
        if self.form.taps[ROWS].looped:
            graph.barrier()
        else:  # so that the image's loads need not wait for a barrier
            own = [self.own_weight(ROWS, tap) for tap in range(self.form.taps[ROWS].unrolled)]
            down = lambda first, tap: own[tap]  # noqa: E731
        self.stage(self.corner, start, down)
        graph.barrier()

        def run(item: Node) -> Later:
            row, column = self.run_of(item)
            sums = self.along(along, start, row, column)
            return functools.partial(self.finish, self.first[PLANES], row, column, sums)

        self.sweep(self.runs, run)
        self.exchange(self.first[PLANES])

    def all_planes(self) -> None:
        graph, layout, (through, down, along) = self.graph, self.layout, self.weights()
        taps, planes, length = self.form.taps[PLANES].unrolled, self.spans[PLANES], self.form.run
        row, column = self.run_of(graph.thread.minimum(self.runs - 1))
        graph.barrier()

        def plane(index: Node, held: Numbers) -> Numbers:
            start = (index & 1).differs(0).where(layout.second_pixels_at, layout.pixels_at)
            corner = [self.corner[PLANES] + index, *self.corner[ROWS:]]
            self.stage(corner, start, down)
            graph.barrier()
            own = self.along(along, start, row, column)
            sums: list[Any] = [*[None] * length, *held]
            for at in reversed(range(len(sums))):
                accumulate(sums, at, own[at % length], through(graph.integer(0), at // length))

            def store() -> None:
                done = self.first[PLANES] + index - (taps - 1)
                self.finish(done, row, column, sums[-length:], graph.thread < self.runs)
                self.exchange(done)

            graph.when(index >= taps - 1, store)
            return sums[:-length]

        count = (planes.windows - self.first[PLANES]).minimum(planes.tile) + (taps - 1)
        graph.repeat(count, [self.zero] * (length * (taps - 1)), plane)


@functools.cache
def build(form: Form) -> Any:
    tile = _FusedTile(form)
    (tile.all_planes if form.staged_often else tile.one_plane)()
    return tile.kernel()
