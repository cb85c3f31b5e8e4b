"""Sums, variances and extremes over a box, one axis after the other, at much the same cost for any size.

Along an outer axis, *slabs* of the axes inside it stream past, and are combined in one of four ways:

* A few are combined anew for each window.
* Integers are exact, so their running sum takes the newest slab in and the oldest out.
* Anything else goes by the method of van Herk, Gil and Werman, which never subtracts. Slabs come in blocks as
  long as the window, so a window is a suffix of one block and a prefix of the next.
* A block of a huge window would not fit in memory. A tile is then shorter than the window, so all its windows
  have a *core* in common, and only the slabs before that are kept.
"""

import functools
import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from numcol.core.indexmath import ceil_div
from numcol.core.tiles import Unsuitable
from numcol.cpu.windows import rows, stencil, tiling
from numcol.cpu.windows.outline import MOST_INTERLEAVED, along_lanes, outline_of, shared_axis, statistic_of
from numcol.cpu.windows.states import (
    Pixels,
    Readable,
    States,
    combined,
    lanes_for,
    monoid_of,
    ops_of,
    write_result,
)
from numcol.cpu.windows.tile import Tile
from numcol.jit.graph.folds import MOST_UNROLLED, State
from numcol.jit.graph.nodes import Node
from numcol.ops.program import Program
from numcol.ops.windows.monoids import Monoid
from numcol.ops.windows.plan import Axis, WindowsPlan
from numcol.ops.windows.statistic import VALUE

_ANEW, _RUNNING, _SWEPT, _CORE = "anew", "running", "swept", "core"
_MOST_RING_BYTES = 4 << 20
_COSTS, _STAGING_COST, _MOST_ANEW = {_RUNNING: 4, _SWEPT: 7}, 2, 5  # in loads, and in slabs
_BYTES_AT_ONCE = 128  # of states in a turn of a loop, so that its own work does not show


class _Slab(NamedTuple):
    states: Readable
    start: Node
    taps: Any  # in each state

    def load(self, offset: Node) -> State:
        return self.states.load(self.start + offset, self.taps)


def _way(axis: Axis, monoid: Monoid) -> str:
    if axis.kernel <= (_MOST_ANEW if len(monoid.fields) == 1 and not monoid.is_exact_sum else 3):
        return _ANEW
    return _RUNNING if monoid.is_exact_sum else _SWEPT


def _needs_core(outline: WindowsPlan, axis: Axis, monoid: Monoid) -> bool:
    ring_bytes = outline.taps * sum(dtype.itemsize for dtype in monoid.fields)
    return ring_bytes > _MOST_RING_BYTES and axis.dilation == 1 and _way(axis, monoid) != _ANEW


class _Boxes:
    def __init__(self, tile: Tile, monoid: Monoid) -> None:
        self.tile, self.monoid = tile, monoid
        # Slabs are staged one by one along the first axis that has a window, into a ring of slots.
        self.streamed = next((at for at, axis in enumerate(tile.axes[:-1]) if axis.kernel > 1), tile.last - 1)
        axis = tile.axes[self.streamed]
        self.ways = [_way(axis, monoid) for axis in tile.axes]
        if _needs_core(tile.outline, axis, monoid):
            self.ways[self.streamed] = _CORE
        looks_back = axis.kernel > 1 and self.ways[self.streamed] in (_ANEW, _RUNNING)
        self.slots = axis.reach(1) + axis.dilation if looks_back else 1
        self.pixels = Pixels(tile, monoid, self.streamed + 1, slots=self.slots)

    def along(self, index: list[Node], places: list[Node], outer: _Slab | None) -> None:
        """Goes on along the next axis. `places` are those of the newest pixels, and `outer` is their slab."""
        tile, at = self.tile, len(index)
        axis, span = tile.axes[at], tile.axes[at].reach(1)
        if outer and at == tile.last:
            self._row(index, places, outer)
            return

        def slab(place: Node) -> _Slab:
            if outer:
                return outer._replace(start=outer.start + place * self.pixels.pitches[at])
            return _Slab(self.pixels, place % self.slots * self.pixels.slot_pitch, 1)

        length = self.pixels.pitches[at] if outer else self.pixels.length
        way = self.ways[at]
        sweep = (
            (self._sweep if way == _SWEPT else self._round_core)(at, length)
            if way in (_SWEPT, _CORE)
            else None
        )
        with tile.loop(
            tile.reach(0, at, tile.count[at]), step=axis.stride if axis.kernel == 1 else 1
        ) as place:
            if at == self.streamed:
                self.pixels.fill([*places, place], place % self.slots)
            first, found = place - (span - 1), slab(place) if at >= self.streamed else None
            if way != _ANEW:
                found = sweep(place, slab(place)) if sweep else self._running(axis, place, slab, length)
            with tile.when((first >= 0) & (first % axis.stride).equals(0)):
                if axis.kernel > 1 and way == _ANEW:
                    found = self._anew(
                        [slab(first + tap * axis.dilation) for tap in range(axis.kernel)], length
                    )
                self.along([*index, first // axis.stride], [*places, place], found)

    def _row(self, index: list[Node], places: list[Node], slab: _Slab) -> None:
        """Meanwhile, the next row of the image and of the result are fetched."""
        tile, stride = self.tile, self.tile.axes[-1].stride
        row, size = rows.Row(tile, self.monoid, *slab), tile.outline.result.dtype.itemsize
        ahead = [place + (at == self.streamed) for at, place in enumerate(places)]
        with tile.blocks(tile.count[-1], tile.lanes) as window:
            self.pixels.parts[0].prefetch([*ahead, window * stride])
            tile.prefetch(tile.result_at([*index[:-1], index[-1] + 1, window]), tile.lanes * size)
            write_result(tile, self.monoid, [*index, window], row.window(window * stride, stride))

    def _anew(self, slabs: Sequence[_Slab], length: Node) -> _Slab:
        tile, windows = self.tile, States(self.tile, self.monoid, length)
        with tile.loop(length, step=tile.lanes) as offset:
            windows.store(offset, combined(self.monoid, [slab.load(offset) for slab in slabs]))
        return _Slab(windows, tile.integer(0), slabs[0].taps * len(slabs))

    def _running(self, axis: Axis, place: Node, slab: Callable[[Node], _Slab], length: Node) -> _Slab:
        tile, new, gone = self.tile, slab(place), place - axis.kernel * axis.dilation
        totals = _Slab(
            sums := States(tile, self.monoid, length * axis.dilation),
            place % axis.dilation * length,
            new.taps * axis.kernel,
        )
        with tile.when(place < axis.dilation), tile.loop(length, step=tile.lanes) as offset:
            sums.store(totals.start + offset, self.monoid.identity(tile))
        with tile.when(gone < 0), tile.loop(length, step=tile.lanes) as offset:
            sums.store(totals.start + offset, self.monoid.combine(totals.load(offset), new.load(offset)))
        with tile.when(gone >= 0), tile.loop(length, step=tile.lanes) as offset:
            fields = zip(totals.load(offset), new.load(offset), slab(gone).load(offset), strict=True)
            sums.store(totals.start + offset, [total + (newest - oldest) for total, newest, oldest in fields])
        return totals

    def _sweep(self, at: int, length: Node) -> Callable[[Node, _Slab], _Slab]:
        """A ring holds the last block's suffixes. Each gives way to a new slab, and the first to the prefix.

        Blocks start at multiples of their length in the whole image, so the bits do not depend on the tiles.
        """
        tile, monoid, axis = self.tile, self.monoid, self.tile.axes[at]
        kernel, phases = axis.kernel, axis.dilation
        ring, windows = States(tile, monoid, length * (kernel * phases + 1)), States(tile, monoid, length)
        empty, origin = length * (kernel * phases), tile.first[at] * axis.stride
        with tile.loop(length, step=tile.lanes) as offset:
            ring.store(empty + offset, monoid.identity(tile))

        def take_in(place: Node, new: _Slab) -> _Slab:
            slot, block = (origin + place) // phases % kernel, (origin + place) % phases * kernel * length
            # What a tile does not need is read from the empty slab: old bits could be subnormal, and slow.
            prefix = (slot.equals(0) | (place < phases)).where(empty, block)
            suffix = (slot.equals(kernel - 1) | (place < axis.reach(1) - 1)).where(
                empty, block + (slot + 1) * length
            )
            with tile.loop(length, step=tile.lanes) as offset:
                head = monoid.combine(ring.load(prefix + offset, slot * new.taps), state := new.load(offset))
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
            return _Slab(windows, tile.integer(0), new.taps * kernel)

        return take_in

    def _round_core(self, at: int, length: Node) -> Callable[[Node, _Slab], _Slab]:
        """The last of the slots gathers the core, and the two after it hold the prefix and nothing."""
        tile, monoid, kernel, stride = (
            self.tile,
            self.monoid,
            self.tile.axes[at].kernel,
            self.tile.axes[at].stride,
        )
        core, prefix = (tile.count[at] - 1) * stride, (tile.cuts[at].extent - 1) * stride + 1
        slots, windows = States(tile, monoid, length * (prefix + 2)), States(tile, monoid, length)

        def held(slot: Node, slabs: Node, taps: int) -> _Slab:
            return _Slab(slots, (slabs > 0).where(slot, prefix + 1) * length, slabs * taps)

        def join(target: States, start: Node, first: _Slab, second: _Slab) -> None:
            with tile.loop(length, step=tile.lanes) as offset:
                target.store(start + offset, monoid.combine(first.load(offset), second.load(offset)))

        def take_in(place: Node, new: _Slab) -> _Slab:
            slot, first = (place < kernel).where(place.minimum(core), prefix), place - (kernel - 1)
            join(
                slots,
                slot * length,
                held(slot, (place < kernel).where(place - slot, place - kernel), new.taps),
                new,
            )
            with tile.when(first.equals(0)), tile.loop(-1, core - 1, -1) as earlier:
                join(
                    slots,
                    earlier * length,
                    _Slab(slots, earlier * length, new.taps),
                    held(earlier + 1, kernel - 1 - earlier, new.taps),
                )
            with tile.when(first >= 0):
                join(
                    windows,
                    tile.integer(0),
                    held(first, kernel - first, new.taps),
                    held(prefix, first, new.taps),
                )
            return _Slab(windows, tile.integer(0), new.taps * kernel)

        with tile.loop(length, step=tile.lanes) as offset:
            slots.store((prefix + 1) * length + offset, monoid.identity(tile))
        return take_in


def _monoid(plan: WindowsPlan) -> tuple[Monoid, int]:
    """And its lanes."""
    monoid = monoid_of(plan, max(axis.kernel for axis in plan.axes))
    return monoid, lanes_for(monoid, _BYTES_AT_ONCE)


def _cost(plan: WindowsPlan) -> int:
    """In loads for each vector of pixels."""
    monoid, lanes = _monoid(plan)
    outer = sum(_COSTS.get(_way(axis, monoid), axis.kernel + 1) for axis in plan.axes[:-1] if axis.kernel > 1)
    return (
        _STAGING_COST
        + outer
        + rows.cost(plan.axes[-1].kernel, lanes, monoid) // math.prod(axis.stride for axis in plan.axes[:-1])
    )


@functools.lru_cache(maxsize=256)
def _method(outline: WindowsPlan) -> tiling.Method:
    monoid, lanes = _monoid(outline)
    (builder := _Boxes(tile := Tile(outline, lanes), monoid)).along([], [], None)
    method = tiling.Method(
        [tile.compile()], [1] * tile.last + [lanes], tiling.sizes_of(tile), ops_of(monoid) * _cost(outline),
        256 << 10, repeatable=not rows.is_swept(outline.axes[-1].kernel, lanes, monoid),
    )  # fmt: skip
    if _CORE not in builder.ways:
        return method
    axis = outline.axes[builder.streamed]
    longest = {builder.streamed: ceil_div(axis.kernel, axis.stride)}
    return method._replace(scratch_bytes=2 * _MOST_RING_BYTES, growth=16, repeatable=False, longest=longest)


def boxes(plan: WindowsPlan) -> Program:
    if statistic_of(plan, ranks=False).footprint.packed:
        raise Unsuitable
    plan = along_lanes(plan).with_rank(2)
    # What `stencil` would cost. It finds each window's winner apart, but with half the instructions.
    loads = plan.taps / (1 if plan.function.output == VALUE else 2)
    if plan.taps <= MOST_UNROLLED and plan.function.output == VALUE:
        height = 1 if (at := shared_axis(plan)) is None else plan.axes[at].kernel
        loads = plan.taps / height * (height + stencil.ROWS - 1) / stencil.ROWS + height
    if (stride := plan.axes[-1].stride) > 1:  # its loads are shuffled, or gathered
        loads *= 2 if stride <= MOST_INTERLEAVED else 4
    pixels = math.prod(axis.reach(axis.windows) for axis in plan.axes) / plan.windows
    if _cost(plan) * pixels >= loads:
        raise Unsuitable
    method = _method(outline_of(plan))
    return tiling.program(plan, method._replace(ops=method.ops * pixels))
