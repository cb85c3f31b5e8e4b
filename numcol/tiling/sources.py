"""Brings an image to the site region by region, ahead of the function."""

import collections
import contextlib
import functools
import itertools
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

from numcol.core import dtypes
from numcol.core.arguments import as_number
from numcol.core.indexmath import CONSTANT
from numcol.ops.columns.operation import element
from numcol.runtime.arrays import HOST, Array
from numcol.tiling import reading, sliding, views
from numcol.tiling.background import Background
from numcol.tiling.grid import Box, Grid
from numcol.tiling.regions import Regions, box_at
from numcol.tiling.site import Site
from numcol.tiling.stored import Store

_READS_AHEAD, _MOST_WAITING = 1, 64  # regions that run a patch, and any


class Pixels(NamedTuple):
    array: Array  # in standard order
    box: Box


class Source:
    """The image, or an operand."""

    def __init__(
        self, image: Array | Store, grid: Grid, pad_value: Any, site: Site, background: Background
    ) -> None:
        self.image, self.grid, self.site, self.background = image, grid, site, background
        self.dtype = dtypes.native(image.dtype)
        sizes = dict(zip(grid.layout, image.shape, strict=True))
        self.channels = sizes.get("G", 1), sizes.get("C", 1)
        sizes |= {letter: dim.kernel for letter, dim in zip(grid.letters, grid.with_halo, strict=True)}
        self.batch_layout = "N" + grid.layout.replace("N", "")
        self.patch_shape = tuple(sizes[letter] for letter in self.batch_layout[1:])
        self.slides = sliding.suits(grid)
        is_padded = CONSTANT in grid.borders[1:]
        self.pad_value = as_number("pad_value", pad_value) if is_padded else 0
        element("pad_value", self.pad_value, self.dtype)

    @property
    def is_at_hand(self) -> bool:
        return isinstance(self.image, Array) and self.site.reaches(self.image)

    def _empty(self, box: Box) -> Array:
        sizes = dict(zip("GC" + self.grid.letters, (*self.channels, *map(len, box)), strict=True))
        return self.site.empty([sizes[letter] for letter in self.grid.layout], self.dtype, may_page=True)

    def feed(self, regions: Regions, ahead: bool) -> Iterator[Any]:
        """For each region, its `Pixels` at the site. One that runs no patch may have none."""
        image, grid = self.image, self.grid
        if isinstance(image, Array):
            whole = Pixels(
                views.standard(views.whole(image), grid.layout), tuple(range(dim.size) for dim in grid.dims)
            )
            if self.is_at_hand:
                yield from itertools.repeat(whole)
            if image.device != HOST:  # streams belong to threads
                ahead = False
        needs = reading.needed(grid, regions)
        pixels = reading.regions_of(image, grid, regions)
        self.background.enter_context(contextlib.closing(pixels))
        thread = self.background.reader() if ahead else None
        waiting: collections.deque[tuple[Callable[[], Any], Box | None]] = collections.deque()
        for index in regions:
            box = box_at(needs, index) if grid.count(box_at(regions.windows, index)) else None
            moves = box is not None and (isinstance(image, Array) or self.site.device != HOST)
            there = self._empty(box) if box and moves else None
            event = self.site.mark() if there and there.device != HOST else None
            task = functools.partial(self._fetched, pixels, there, event)
            waiting.append((thread.submit(task).result if thread else task, box))
            while len(waiting) > _MOST_WAITING or sum(box is not None for _, box in waiting) > _READS_AHEAD:
                fetched, box = waiting.popleft()
                yield Pixels(fetched(), box)
        while waiting:
            fetched, box = waiting.popleft()
            yield Pixels(fetched(), box)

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
