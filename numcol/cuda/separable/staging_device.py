"""From the image to rows in shared memory. A thread takes a *strip*: a few rows of one vector of columns.

Only here do the kernels meet the padding. Tiles whose rows all lie in the image skip their checks.
"""

from collections.abc import Callable, Container, Sequence
from typing import NamedTuple

from numcol.core.dtypes import INT64
from numcol.core.indexmath import CONSTANT, EDGE
from numcol.cuda.separable import elements
from numcol.cuda.separable.block_graph import divide
from numcol.cuda.separable.records import COLUMNS, PLANES, ROWS
from numcol.cuda.separable.tile_device import Later, Numbers, Tile
from numcol.jit.graph.functions import floor_divmod
from numcol.jit.graph.nodes import Node, Operand
from numcol.ops.windows.padding import source_pixel

Row = Callable[[Operand], Numbers]  # the vector that lies so many rows below a strip's first


class Strips(NamedTuple):
    made: Callable[[Row, int], list[Numbers]]  # a strip's rows, from the image's of so many lanes
    apart: int  # rows of the image, from one strip to the next
    reach: Operand  # rows of the image that one reads
    prefetched: Container[int] = ()  # those of them that it asks the cache for, in the next plane


class _Stage:
    def __init__(self, tile: Tile, corner: Sequence[Node], start: Node, strips: Strips) -> None:
        self.tile, self.graph, self.form, self.layout = tile, tile.graph, tile.form, tile.layout
        self.top, self.left = corner[ROWS], corner[COLUMNS] - tile.form.shift
        self.start, self.strips, self.image = start, strips, tile.form.arrays[0]
        self.plane, self.has_plane = self.shown(PLANES, corner[PLANES])
        later = self.shown(PLANES, corner[PLANES] + 1)[0]
        self.ahead = (later - self.plane).astype(INT64) * tile.places[0].plane_step

    def shown(self, axis: int, position: Node) -> tuple[Node, Node]:
        """The pixel that a position shows, and whether it is not constant padding. A tile that overhangs the
        last window asks for positions past the padding, and gets any pixel."""
        taps, size = self.form.taps[axis], self.tile.spans[axis].size
        size //= self.form.channels if axis == COLUMNS else 1
        is_folded = taps.border not in (CONSTANT, EDGE)
        pixel = source_pixel(position, size, taps.border, taps.near) if is_folded else position
        return source_pixel(pixel, size, EDGE), position.is_below(size) | (taps.border != CONSTANT)

    def strip(self, index: Node, at: Node, column: Node, lanes: int, inside: Node, checked: bool) -> Later:
        """Of the image's `column`, for the column `at` in shared memory."""
        tile, graph, pitch, dtype = self.tile, self.graph, self.layout.pitch, self.image.dtype
        address, step = tile.address(0, self.plane, column), tile.places[0].row_step
        top = self.top + index * self.strips.apart

        def row(distance: Operand) -> Numbers:
            below = graph.integer(distance)
            own, shows = address.stepped(top, step).stepped(below, step), inside
            if checked:
                pixel, has_row = self.shown(ROWS, top + below)
                own, shows = address.stepped(pixel, step), inside & self.has_plane & has_row
            if lanes == self.image.lanes and below.known in self.strips.prefetched:
                graph.prefetch(own + self.ahead)
            words = elements.words_at(graph, own, lanes * dtype.itemsize, dtype.itemsize)
            words = [shows.where(word, tile.pad.astype(word.dtype)) for word in words]
            return elements.decoded(words, dtype, tile.dtype) if self.form.staged == tile.dtype else words

        rows = self.strips.made(row, lanes)
        first = self.start + index * self.form.strip * pitch + at * self.form.staged.itemsize

        def store(wanted: Node) -> None:
            for below, numbers in enumerate(rows):
                elements.share(graph, first + pitch * below, numbers, wanted)

        return store

    def single(self, index: Node, at: Node, checked: bool) -> Later:
        """One column, which may be padding."""
        channels, position = self.form.channels, self.left + at
        pixel, channel = floor_divmod(position, at.like(channels)) if channels > 1 else (position, 0)
        pixel, inside = self.shown(COLUMNS, pixel)
        return self.strip(index, at, pixel * channels + channel, 1, inside, checked)

    def vectors(self, checked: bool, wanted: Node) -> None:
        """All those that lie wholly within a row."""
        tile, layout, lanes = self.tile, self.layout, self.image.lanes

        def vector(item: Node) -> Later:
            index, at = divide(item, layout.vectors)
            if lanes == 1:
                return self.single(index, at, checked)
            fits = (column := self.left + at * lanes).is_below(tile.spans[COLUMNS].size - (lanes - 1))
            store = self.strip(index, at * lanes, fits.where(column, 0), lanes, tile.true, checked)
            return lambda wanted: store(wanted & fits)

        tile.sweep(wanted.where(layout.strips.value * layout.vectors.value, 0), vector, self.form.together)

    def ends(self) -> None:
        """The columns that no vector has taken."""
        lanes, strips = self.image.lanes, self.layout.strips
        width = self.layout.vectors.value * lanes
        before = (-self.left).maximum(0).minimum(width)
        inner = ((self.tile.spans[COLUMNS].size & -lanes) - self.left).minimum(width).maximum(before) - before

        def outer(item: Node) -> Later:
            at, index = divide(item, strips)
            return self.single(index, (at < before).where(at, at + inner), True)

        # The last threads are the least busy with vectors.
        self.tile.sweep(strips.value * (width - inner), outer, backwards=True)


def copies(count: int) -> Strips:
    """Of rows that are staged as they are."""
    return Strips(lambda row, lanes: [row(below) for below in range(count)], count, count)


def stage(tile: Tile, corner: Sequence[Node], start: Node, strips: Strips) -> None:
    """Fills the rows at `start` in shared memory, from the position `corner` on."""
    staging = _Stage(tile, corner, start, strips)
    bottom = staging.top + (tile.layout.strips.value - 1) * strips.apart + strips.reach
    is_inner = staging.has_plane & (staging.top >= 0) & (bottom <= tile.spans[ROWS].size)
    staging.vectors(False, is_inner)
    staging.vectors(True, ~is_inner)
    if staging.image.lanes > 1:
        staging.ends()
