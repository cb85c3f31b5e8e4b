"""Sums, variances and extremes over a whole box, one axis after the other, at a cost that its size hardly moves.

Along an outer axis, *slabs* of the axes inside it stream through van Herk's, Gil's and Werman's method. They
come in blocks as long as the window, so a window is a suffix of one block and a prefix of the next.
"""

import functools
import math
from collections.abc import Callable, Sequence
from typing import NamedTuple

from numcol.core.tiles import Unsuitable
from numcol.cpu.windows import rows, stencil, tiling
from numcol.cpu.windows.outline import along_lanes, outline_of, statistic_of
from numcol.cpu.windows.states import Pixels, Readable, States, lanes_for, write_result
from numcol.cpu.windows.tile import Tile
from numcol.jit.graph.folds import MOST_UNROLLED
from numcol.jit.graph.nodes import Node
from numcol.ops.program import Program
from numcol.ops.windows.monoids import Monoid
from numcol.ops.windows.plan import WindowsPlan

_SWEEP_COST, _STAGING_COST = 8, 3  # in loads


class _Slab(NamedTuple):
    states: Readable
    start: Node
    taps: int  # in each state


class _Boxes:
    def __init__(self, tile: Tile, monoid: Monoid) -> None:
        self.tile, self.monoid = tile, monoid
        # Slabs are staged one by one along the first axis that has a window.
        self.streamed = min(
            next((at + 1 for at, axis in enumerate(tile.axes) if axis.kernel > 1), tile.last), tile.last
        )
        self.pixels = Pixels(tile, monoid, self.streamed)

    def along(self, index: list[Node], slab: _Slab | None) -> None:
        """Goes on along the next axis. Without a slab, the pixels are still in the image."""
        tile, at = self.tile, len(index)
        axis = tile.axes[at]

        def inside(place: Node) -> _Slab | None:
            if slab:
                return slab._replace(start=slab.start + place * self.pixels.pitches[at])
            return self._staged(index, place) if at + 1 == self.streamed else None

        if at == tile.last:
            row = rows.Row(tile, self.monoid, *(slab or self._staged(index)))
            with tile.loop(tile.count[at], step=tile.lanes) as window:
                write_result(
                    tile, self.monoid, [*index, window], row.window(window * axis.stride, axis.stride)
                )
        elif axis.kernel == 1:
            with tile.loop(tile.count[at]) as window:
                self.along([*index, window], inside(window * axis.stride))
        else:
            self._sweep(index, inside, self.pixels.pitches[at] if slab else self.pixels.length)

    def _staged(self, index: Sequence[Node], *place: Node) -> _Slab:
        self.pixels.fill(
            [*(each * axis.stride for each, axis in zip(index, self.tile.axes, strict=False)), *place]
        )
        return _Slab(self.pixels, self.tile.integer(0), 1)

    def _sweep(self, index: list[Node], inside: Callable[[Node], _Slab | None], length: Node) -> None:
        """A ring holds the last block's suffixes. Each gives way to a new slab, and the first to the prefix.

        Blocks start at multiples of their length in the whole image, so the bits do not depend on the tiles.
        """
        tile, monoid, at = self.tile, self.monoid, len(index)
        axis, span = tile.axes[at], tile.axes[at].reach(1)
        kernel, phases = axis.kernel, axis.dilation
        ring, windows = States(tile, monoid, length * (kernel * phases + 1)), States(tile, monoid, length)
        empty, origin = length * (kernel * phases), tile.first[at] * axis.stride
        with tile.loop(length, step=tile.lanes) as offset:
            ring.store(empty + offset, monoid.identity(tile))
        with tile.loop(tile.reach(0, at, tile.count[at])) as place:
            slot, block = (origin + place) // phases % kernel, (origin + place) % phases * kernel * length
            new = inside(place)
            assert new
            # A tile's first prefix is of no use, but old bits in its place could be subnormal, and slow.
            prefix = (slot.equals(0) | (place < phases)).where(empty, block)
            suffix = slot.equals(kernel - 1).where(empty, block + (slot + 1) * length)
            is_due = (place >= span - 1) & ((place - (span - 1)) % axis.stride).equals(0)
            with tile.loop(length, step=tile.lanes) as offset:
                state = new.states.load(new.start + offset, new.taps)
                head = monoid.combine(ring.load(prefix + offset, slot * new.taps), state)
                whole = monoid.combine(ring.load(suffix + offset, (kernel - 1 - slot) * new.taps), head)
                ring.store(block + slot * length + offset, state)
                ring.store(block + offset, head)
                windows.store(offset, whole)
            filled = (kernel - 1 - place // phases).maximum(1)
            with tile.when(slot.equals(kernel - 1)), tile.loop(filled - 1, kernel - 2, -1) as earlier:
                own = block + earlier * length
                with tile.loop(length, step=tile.lanes) as offset:
                    later = ring.load(own + length + offset, (kernel - 1 - earlier) * new.taps)
                    ring.store(own + offset, monoid.combine(ring.load(own + offset, new.taps), later))
            with tile.when(is_due):
                self.along(
                    [*index, (place - (span - 1)) // axis.stride],
                    _Slab(windows, tile.integer(0), new.taps * kernel),
                )


def _monoid(plan: WindowsPlan) -> Monoid:
    monoid: Monoid = plan.function.monoid(1, max(axis.kernel for axis in plan.axes))
    return monoid


def _cost(plan: WindowsPlan, monoid: Monoid) -> int:
    """In loads for each vector of pixels."""
    sweeps = sum(axis.kernel > 1 for axis in plan.axes[:-1])
    return (
        _STAGING_COST
        + sweeps * _SWEEP_COST
        + rows.cost(plan.axes[-1].kernel, lanes_for(monoid), monoid.idempotent)
    )


@functools.lru_cache(maxsize=256)
def _method(outline: WindowsPlan) -> tiling.Method:
    monoid = _monoid(outline)
    tile = Tile(outline, lanes := lanes_for(monoid))
    _Boxes(tile, monoid).along([], None)
    ops = (
        _cost(outline, monoid)
        * len(monoid.fields) ** 2
        * math.prod(axis.stride for axis in outline.axes)
        / lanes
    )
    return tiling.Method(
        [tile.compile()], [1] * tile.last + [lanes], tiling.sizes_of(tile), ops, 256 << 10,
        repeatable=not rows.is_swept(outline.axes[-1].kernel, lanes, monoid.idempotent),
    )  # fmt: skip


def boxes(plan: WindowsPlan) -> Program:
    if statistic_of(plan, ranks=False).footprint.packed:
        raise Unsuitable
    plan = along_lanes(plan)
    shared = next((axis.kernel for axis in reversed(plan.axes[:-1]) if axis.reach(2) < 2 * axis.kernel), 1)
    loads = (
        plan.taps * (shared + stencil.ROWS - 1) / (shared * stencil.ROWS)
        if plan.taps <= MOST_UNROLLED
        else plan.taps
    )
    if (
        _cost(plan, _monoid(plan)) * math.prod(axis.reach(axis.windows) for axis in plan.axes)
        >= loads * plan.windows
    ):
        raise Unsuitable
    return tiling.program(plan, _method(outline_of(plan)))
