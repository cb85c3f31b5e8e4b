"""One call of `map_patches`, on arrays that are not lazy.

Only the first batch tells how large the results are, and so how large regions may be. It has the first
windows in row-major order, and its results wait until the regions of those windows come.
"""

import bisect
import contextlib
import itertools
import math
from collections.abc import Callable, Iterator, Sequence
from typing import Any

from numcol.core import dtypes
from numcol.core.indexmath import WRAP, ceil_div
from numcol.runtime import arrays, dispatch
from numcol.runtime.arrays import Array
from numcol.tiling import progress as bars
from numcol.tiling import regions, sizes, stored
from numcol.tiling.background import Background
from numcol.tiling.batches import Batch, Results
from numcol.tiling.canvas import Canvas
from numcol.tiling.grid import Box, Grid
from numcol.tiling.heads import RESULT, Head, head_of
from numcol.tiling.options import Options, Structure
from numcol.tiling.recipe import recipe_for
from numcol.tiling.regions import Index, Regions, box_at
from numcol.tiling.sink import Sink, Wishes
from numcol.tiling.site import Site
from numcol.tiling.sources import Pixels, Source
from numcol.tiling.stored import Store
from numcol.tiling.sweep import Sweep
from numcol.tiling.tour import Tour

_FIRST_REGION_PIXELS = 1 << 22


def heads_of(grid: Grid, options: Options, first: Results) -> list[Head]:
    reduces = first.structure.spread("reduce", options.reduce, "mean")
    if options.weights is not None and "mean" not in reduces:
        raise ValueError(f'weights apply to reduce="mean"; got reduce={options.reduce!r}')
    each = zip(first.arrays, reduces, first.structure.names(RESULT), strict=True)
    return [head_of(grid, first.given, *own) for own in each]


def _first_rows(grid: Grid, total: int, count: int) -> Box:
    """A box with so many of the first windows that are run, and not many more."""
    images, rows, *others = grid.all_windows
    if not total or total // len(images) < count:
        return images[: total and ceil_div(count, total // len(images))], rows, *others
    last = bisect.bisect_left(rows, count, key=lambda row: grid.count((images[:1], rows[: row + 1], *others)))
    return images[:1], rows[: last + 1], *others


class Job:
    def __init__(
        self, func: Callable[..., Any], images: Sequence[Array | Store], grid: Grid, options: Options,
        background: Background,
    ) -> None:  # fmt: skip
        """`images` has the image, and then the operands."""
        self.func, self.grid, self.options, self.background = func, grid, options, background
        self.home = images[0] if isinstance(images[0], Array) else dispatch.ON_HOST
        like = self.home if options.like is None else arrays.view(options.like, "like")
        self.site = Site(like, options.backend)
        self.sources = [Source(each, grid, options.pad_value, self.site, background) for each in images]
        self.total = grid.count(grid.all_windows)
        self.batch_size = options.batch_size or sizes.default_batch(self.sources, options.finish is not None)
        self.early = min(self.batch_size, self.total)  # patches in the first batch
        self.first_tour = Tour(grid, _first_rows(grid, self.total, self.early))

    def first(self, promised: Structure | None = None) -> Results:
        """Where no patch is run, one of zeros tells the result's shape. An empty batch has none."""
        batch = Batch(self.sources, self.early or min(self.grid.dims[0].size, 1))
        if not self.early:
            batch.clear()
        for first, stop, box in self._first_boxes() if self.early else ():
            pixels = [own for source in self.sources for own in source.feed(regions.only(box), ahead=False)]
            batch.cut(pixels, self.first_tour, first, stop)
        return batch.mapped(self.func, self.options.pass_at, promised)

    def _first_boxes(self) -> Iterator[tuple[int, int, Box]]:
        """Where pixels must be brought to the site, only those near the first batch's patches are."""
        if all(source.is_at_hand for source in self.sources):
            return iter([(0, self.early, self.first_tour.box)])
        most = _FIRST_REGION_PIXELS // math.prod(dim.stride for dim in self.grid.dims)
        taps = math.prod(dim.kernel for dim in self.grid.with_halo)
        return self.first_tour.compact(0, self.early, taps, max(most, 1))

    def run(self, first: Results, heads: Sequence[Head], out: Any, done: Callable[[int], Any]) -> Any:
        """`done` is told of each batch's patches."""
        structure, options, grid = first.structure, self.options, self.grid
        outs = structure.spread("out", out, is_shared=False)
        sinks = self._sinks(structure, heads, outs)
        if sizes.is_bound_by_stores(self.total, self.sources, sinks):
            self.site.make_way()
        recipes = [recipe_for(sink.head, grid, options.weights, sink.dtype, self.site) for sink in sinks]
        divided = sizes.regions_for(grid, self.sources, sinks, recipes, self.batch_size)
        canvases = [Canvas(sink, recipe, grid, divided) for sink, recipe in zip(sinks, recipes, strict=True)]
        for canvas in canvases:
            self.background.enter_context(canvas.stash)

        def mapped(batch: Batch) -> Results:
            results = batch.mapped(self.func, options.pass_at, structure)
            done(batch.size)
            return results

        left = range(self.total - self.early, 0, -self.batch_size)
        batches = (Batch(self.sources, min(count, self.batch_size)) for count in left)
        done(self.early)
        Sweep(canvases, first, self.first_tour, self.early).run(self._regions(divided), batches, mapped)
        self.background.catch_up()
        return structure.join([sink.result(each) for sink, each in zip(sinks, outs, strict=True)])

    def _regions(self, divided: Regions) -> Iterator[tuple[Index, Tour, Sequence[Pixels]]]:
        feeds = [
            self.background.enter_context(contextlib.closing(source.feed(divided, ahead=True)))
            for source in self.sources * (self.early < self.total)
        ]
        for index, *pixels in zip(divided, *feeds, strict=True):
            yield index, Tour(self.grid, box_at(divided.windows, index)), pixels

    def _sinks(self, structure: Structure, heads: Sequence[Head], outs: Sequence[Any]) -> list[Sink]:
        options, names = self.options, structure.names("out")
        wishes = map(
            Wishes,
            names,
            map(self._target, outs, names),
            structure.spread("dtype", options.dtype),
            structure.spread("fill_value", options.fill_value, 0),
            structure.spread("finish", options.finish),
            itertools.repeat(self.grid.chosen is not None),
        )
        return [
            Sink(*each, self.home, self.site, self.background) for each in zip(heads, wishes, strict=True)
        ]

    def _target(self, out: Any, name: str) -> Array | Store | None:
        """An image in memory that it overlaps is copied."""
        if out is None:
            return None
        target = stored.opened(out, name)
        dtypes.check_summable(name, dtypes.native(target.dtype))
        if isinstance(target, Store):
            is_image = any(getattr(each.image, "value", None) is out for each in self.sources)
            if is_image and WRAP in self.grid.borders:
                raise ValueError(f'under pad_mode="wrap", {name} must be another store than the image')
            if self.grid.chosen is not None:
                target.spare_blanks()
            return target
        if target.device != self.home.device and isinstance(self.sources[0].image, Array):
            raise ValueError(
                f"{name} must be on {self.home.where}, like the input; got an array on {target.where}"
            )
        for source in self.sources * (self.early < self.total):
            if isinstance(image := source.image, Array) and target.overlaps(image):
                own = Site(image, "auto")
                source.image = own.empty(image.shape, image.dtype, may_page=True)
                own.copy(image, source.image)
        return target


def map_patches(
    func: Callable[..., Any], images: Sequence[Array | Store], grid: Grid, options: Options, out: Any,
    progress: bool | None,
) -> Any:  # fmt: skip
    with Background() as background:
        job = Job(func, images, grid, options, background)
        bar = background.enter_context(bars.bar(job.total, progress))
        first = job.first()
        return job.run(first, heads_of(grid, options, first), out, bar.update)
