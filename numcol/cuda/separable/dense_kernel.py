"""A dense filter of any size, a block of taps at a time.

For each, a block of threads stages the weights and the pixels that they see. A thread keeps the sums of a run
of columns, so a pixel that it takes from shared memory serves many taps.
"""

import functools
from typing import Any

from numcol.cuda.separable import elements
from numcol.cuda.separable.block_graph import divide
from numcol.cuda.separable.records import COLUMNS, PLANES, ROWS, Form, TapBlocks
from numcol.cuda.separable.staging_device import copies, stage
from numcol.cuda.separable.tile_device import Later, Numbers, Tile
from numcol.jit.graph.nodes import Node


class _DenseTile(Tile):
    def __init__(self, form: Form) -> None:
        super().__init__(form)
        self.blocks = self.graph.record(TapBlocks)
        self.row, self.column = self.run_of(self.graph.thread.minimum(self.runs - 1))
        self.has_run = self.graph.thread < self.runs
        self.kernel_rows = self.spans[ROWS].kernel.maximum(1)

    def stage_block(self, plane: Node, top: Node, left: Node) -> None:
        """From that tap on. Past the filter's ends, its last weights fill the block, and are never used."""
        graph, form, (planes, rows, columns) = self.graph, self.form, self.spans
        in_plane = columns.first_weight.stepped(plane, planes.weight_step)

        def weight(index: Node) -> Later:
            row, column = divide(index, self.blocks.row_length)
            start = in_plane.stepped((top + row).minimum(self.kernel_rows - 1), rows.weight_step)
            own = self.weight(start, (left + column).minimum(columns.kernel - 1), columns.weight_step)
            return functools.partial(elements.share, graph, index * self.dtype.itemsize, [own])

        self.sweep(self.blocks.rows * self.blocks.row_length.value, weight)
        first = zip(self.corner, (plane, top, left * form.channels), form.taps, strict=True)
        corner = [start + tap * taps.dilation for start, tap, taps in first]
        stage(self, corner, self.layout.pixels_at, copies(form.strip))

    def add_block(self, index: Node, sums: Numbers) -> Numbers:
        blocks, layout, (_, down, along) = self.blocks, self.layout, self.form.taps
        plane = below = across = index
        if self.form.staged_often:
            rest, across = divide(index, blocks.across)
            plane, below = divide(rest, blocks.down)
        top, first_turn = below * blocks.rows, across * blocks.turns
        turns = (self.spans[COLUMNS].turns - first_turn).minimum(blocks.turns)
        is_last = across.equals(blocks.across.value - 1) if along.looped else None
        self.stage_block(plane, top, first_turn * along.looped)
        self.graph.barrier()

        def add_row(tap: Node, sums: Numbers) -> Numbers:
            start = layout.pixels_at + (self.row * down.stride + tap * down.dilation) * layout.pitch
            weight = self.shared_weights(tap * blocks.row_length.value * self.dtype.itemsize)
            add = functools.partial(self.add_along, start, self.column, weight)
            return self.summed(along, turns, sums, add, is_last)

        count = (self.kernel_rows - top).minimum(blocks.rows)
        return self.graph.repeat(self.has_run.where(count, 0), sums, add_row)

    def add_blocks(self) -> Numbers:
        """With Kahan's compensation between the blocks, if the sums are long: see `jit.kahan`."""
        run, compensated = self.form.run, self.form.compensated

        def block(index: Node, state: Numbers) -> Numbers:
            sums, earlier = self.add_block(index, state[:run]), state[run:]
            self.graph.barrier()
            if not compensated:
                return sums
            totals = [before + own for before, own in zip(earlier, sums, strict=True)]
            lost = [own - (after - before) for own, after, before in zip(sums, totals, earlier, strict=True)]
            return [*((abs(each) < float("inf")).where(each, 0) for each in lost), *totals]

        if not self.form.staged_often:
            return self.add_block(self.graph.integer(0), [self.zero] * run)
        state = self.graph.repeat(self.blocks.total, [self.zero] * (run * (1 + compensated)), block)
        return [state[at] + state[run + at] for at in range(run)] if compensated else state


@functools.cache
def build(form: Form) -> Any:
    tile = _DenseTile(form)
    tile.finish(tile.first[PLANES], tile.row, tile.column, tile.add_blocks(), tile.has_run)
    tile.exchange(tile.first[PLANES])
    return tile.kernel()
