"""Stages a tile's pixels: copies them into scratch memory with their padding, so that rows are dense."""

from collections.abc import Callable, Sequence

from numcol.core.indexmath import CONSTANT, EDGE, WRAP
from numcol.cpu.windows.tile import Tile
from numcol.jit.graph.nodes import BOOL, Node, Operand, bits_dtype
from numcol.ops.windows import padding

Places = Sequence[Node]


class Staged:
    """A source's pixels along the axes from `start` on. Vectors may overrun them, and find anything there."""

    def __init__(self, tile: Tile, source: int, start: int = 0, repeats: bool = True, slots: int = 1) -> None:
        """Unless it `repeats` them, broadcast pixels are staged once. Each of its `slots` holds a filling."""
        self.tile, self.source, self.start, self.repeats = tile, source, start, repeats
        self.dtype, self.size = tile.arrays[source].dtype, tile.arrays[source].dtype.itemsize
        self.pitches, self.length = [tile.integer(0)] * len(tile.axes), tile.integer(1)  # in elements
        for at in reversed(range(start, tile.last + 1)):
            if not self.is_broadcast(at):
                self.pitches[at] = self.length
                self.length *= tile.reach(source, at, tile.cuts[at].extent)
            if at == tile.last:  # an odd number of vectors, or rows would share a few sets of the cache
                self.length = ((self.length + (tile.lanes - 1)) // tile.lanes | 1) * tile.lanes
        self.slot_pitch = self.length + tile.lanes  # so that filling a slot cannot overrun into the next
        self.address = tile.take(
            (self.slot_pitch * slots + tile.lanes * (1 + tile.axes[-1].stride)) * self.size
        )

    def is_broadcast(self, at: int) -> bool:
        return not (
            self.tile.arrays[self.source].steps[at] or self.tile.axis(self.source, at).padded or self.repeats
        )

    def fill(
        self, outer: Places = (), after_row: Callable[[Node, Places], None] | None = None, slot: Operand = 0
    ) -> None:
        """`outer` has the places along the other axes. `after_row` gets each row's offset and places."""
        tile, source = self.tile, self.source
        counts = [
            1 if self.is_broadcast(at) else tile.reach(source, at, tile.count[at])
            for at in range(self.start, tile.last + 1)
        ]
        with tile.nested(counts[:-1], [1] * (len(counts) - 1)) as inner:
            row, shows, offset = tile.start(source), tile.constant(True, BOOL), self.slot_pitch * slot
            for at, place in enumerate(places := [*outer, *inner]):
                step, is_there = tile.pixel(source, at, place)
                row, shows, offset = row + step, shows & is_there, offset + place * self.pitches[at]
            self._fill_row(self.address + offset * self.size, row, shows, tile.integer(counts[-1]))
            if after_row:
                after_row(offset, places)

    def _fill_row(self, target: Node, row: Node, shows: Node, length: Node) -> None:
        """From left to right, since each part may overrun into the next."""
        tile, source, at = self.tile, self.source, self.tile.last
        corner, low, high = tile.corner(source, at), tile.integer(0), length
        if tile.axis(source, at).padded:
            low = (-corner).maximum(0).minimum(length)
            high = (tile.cuts[at].size - corner).maximum(low).minimum(length)
        with tile.when(~shows):
            self._repeat(target, tile.pad(source), tile.integer(0), length)
        with tile.when(shows):
            self._pad(target, row, tile.integer(0), low)
            step = tile.step(source, at)
            self._copy(target + low * self.size, row + (corner + low) * step, high - low, step)
            self._pad(target, row, high, length)

    def _repeat(self, target: Node, bits: Node, start: Node, stop: Node) -> None:
        with self.tile.loop(stop, start, self.tile.lanes) as place:
            self.tile.write_lanes(target + place * self.size, bits)

    def _pad(self, target: Node, row: Node, start: Node, stop: Node) -> None:
        tile, axis = self.tile, self.tile.axis(self.source, self.tile.last)
        step, bits = tile.step(self.source, tile.last), bits_dtype(self.dtype)

        def shown(place: Node) -> Node:
            return row + tile.pixel(self.source, tile.last, place)[0]

        if not axis.padded:
            return
        if axis.border == CONSTANT:
            self._repeat(target, tile.pad(self.source), start, stop)
        elif axis.border == EDGE and axis.channels == 1:
            self._repeat(target, tile.read(shown(start), bits), start, stop)
        elif axis.channels == 1 and padding.is_near(axis):
            self._copy(
                target + start * self.size, shown(start), stop - start, step if axis.border == WRAP else -step
            )
        else:
            with tile.loop(stop, start) as place:
                tile.write(target + place * self.size, tile.read(shown(place), bits))

    def _copy(self, target: Node, pixels: Node, count: Node, step: Node) -> None:
        tile, bits, short = self.tile, bits_dtype(self.dtype), count
        if step.known:
            short = (count < tile.lanes).where(count, 0)
            with tile.blocks(count - short, tile.lanes) as at:
                tile.write_lanes(
                    target + at * self.size, tile.read(pixels + at * step, bits, int(step.known))
                )
        if step.known == self.size:
            with tile.when(short > 0):
                tile.write_lanes(target, tile.read_first(pixels, bits, short))
        else:
            with tile.loop(short) as at:
                tile.write(target + at * self.size, tile.read(pixels + at * step, bits))

    def prefetch(self, places: Places) -> None:
        """A vector's pixels, if they are dense."""
        tile, source = self.tile, self.source
        if tile.arrays[source].steps[-1] == self.size:
            offsets = [
                (tile.corner(source, at) + place) * tile.step(source, at) for at, place in enumerate(places)
            ]
            tile.prefetch(sum(offsets, tile.start(source)), tile.lanes * self.size * tile.axes[-1].stride)

    def numbers(self, offset: Node, every: int = 1) -> Node:
        """A vector of them, from so many elements after the first."""
        bits = self.tile.read(self.address + offset * self.size, bits_dtype(self.dtype), every * self.size)
        return bits.decoded(self.dtype)
