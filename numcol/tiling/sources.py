"""Brings an image to the site region by region, ahead of the function."""

import collections
import contextlib
import functools
from collections.abc import Callable, Generator, Iterator
from typing import Any, NamedTuple

from numcol.core import dtypes
from numcol.core.arguments import as_number
from numcol.core.indexmath import BORDERS, CONSTANT
from numcol.core.layout import SPATIAL_LETTERS
from numcol.core.window import MAX_RANK
from numcol.ops.columns.geometry import Windows
from numcol.ops.columns.operation import Im2colSpec, element
from numcol.ops.program import Program
from numcol.runtime.arrays import HOST, Array
from numcol.tiling import reading, sliding, views
from numcol.tiling.background import Background, reader
from numcol.tiling.grid import Box, Grid
from numcol.tiling.regions import Regions, box_at
from numcol.tiling.site import Site
from numcol.tiling.stored import Store

# Regions that run a patch. A GPU must still have work while the host waits for one, and has the memory.
_HOST_AHEAD, _GPU_AHEAD = 1, 3
_MOST_WAITING = 64  # of any regions


class Pixels(NamedTuple):
    array: Array  # in standard order
    box: Box


def _at_places(grid: Grid) -> Windows:
    """From an image in standard order to a batch. N is a spatial axis, unless that would make too many."""
    _, kernel, _, dilation, *_ = zip(*grid.with_halo[-MAX_RANK:], strict=True)
    modes = tuple(list(BORDERS)[border] for border in grid.borders[-MAX_RANK:])
    return Windows(kernel, 1, 0, dilation, "GC" + SPATIAL_LETTERS[: len(kernel)], "G C L *K", modes)


class Source:
    """The image, or an operand."""

    def __init__(
        self, image: Array | Store, grid: Grid, pad_value: Any, site: Site, background: Background
    ) -> None:
        self.image, self.grid, self.site, self.background = image, grid, site, background
        self.dtype, self.slides = dtypes.native(image.dtype), sliding.suits(grid)
        sizes = dict(zip(grid.layout, image.shape, strict=True))
        self.channels = sizes.get("G", 1), sizes.get("C", 1)
        sizes |= {letter: dim.kernel for letter, dim in zip(grid.letters, grid.with_halo, strict=True)}
        self.batch_layout = "N" + grid.layout.replace("N", "")
        self.patch_shape = tuple(sizes[letter] for letter in self.batch_layout[1:])
        self.pad_value = as_number("pad_value", pad_value) if CONSTANT in grid.borders[1:] else 0
        element("pad_value", self.pad_value, self.dtype)
        self.spec = Im2colSpec(self.pad_value, _at_places(grid))
        self.programs: dict[Any, Program] = {}  # that cut its patches

    @property
    def is_at_hand(self) -> bool:
        return isinstance(self.image, Array) and self.site.reaches(self.image)

    def feed(self, regions: Regions, ahead: bool) -> Generator[Any, None, None]:
        """For each region, its `Pixels` at the site. One that runs no patch may have none."""
        image, grid = self.image, self.grid
        if isinstance(image, Array) and self.is_at_hand:
            whole = Pixels(views.standard(image, grid.layout), tuple(range(dim.size) for dim in grid.dims))
            yield from (whole for _ in regions)
            return
        ahead &= isinstance(image, Store) or image.device == HOST  # a GPU's streams belong to threads
        needs, depth = reading.needed(grid, regions), _HOST_AHEAD if self.site.device == HOST else _GPU_AHEAD
        waiting: collections.deque[tuple[Callable[[], Any], Any]] = collections.deque()
        with contextlib.closing(reading.regions_of(image, grid, regions)) as pixels, reader() as thread:
            for index in regions:
                box = box_at(needs, index) if grid.count(box_at(regions.windows, index)) else None
                task = functools.partial(self._fetched, pixels, *self._room(box))
                waiting.append((thread.submit(task).result if ahead else task, box))
                while len(waiting) > _MOST_WAITING or sum(bool(box) for _, box in waiting) > depth:
                    fetched, box = waiting.popleft()
                    yield Pixels(fetched(), box)
            while waiting:
                fetched, box = waiting.popleft()
                yield Pixels(fetched(), box)

    def _room(self, box: Box | None) -> tuple[Array | None, Any]:
        """For pixels that must move. A GPU's memory may be in use until an event, which is returned too."""
        if box is None or (isinstance(self.image, Store) and self.site.device == HOST):
            return None, None
        sizes = dict(zip("GC" + self.grid.letters, (*self.channels, *map(len, box)), strict=True))
        there = self.site.empty([sizes[letter] for letter in self.grid.layout], self.dtype, may_page=True)
        return there, None if there.device == HOST else self.site.mark()

    def _fetched(self, pixels: Iterator[Any], there: Array | None, event: Any) -> Array | None:
        region, layout = next(pixels), self.grid.layout
        if there is None:
            return region
        region = views.in_order(region, views.standard_letters(layout), layout)
        if event and region.device == HOST:
            self.background.ferry(region.numpy(), there.address, there.device, event, up=True)
        else:
            self.site.copy(region, there)
        return views.standard(there, layout)
