"""One call of `map_patches`: batch after batch, from the image through the user's function to the result.

Only the first batch tells how large the results are, and so how large regions may be. It has the first windows
in row-major order, and its results wait until the regions of those windows come.
"""

import bisect
import functools
import itertools
import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from numcol.core import dtypes
from numcol.core.indexmath import WRAP
from numcol.core.window import Shape
from numcol.runtime import arrays, dispatch
from numcol.runtime.arrays import Array
from numcol.tiling import progress as bars
from numcol.tiling import regions, sizes, stored
from numcol.tiling.background import Background
from numcol.tiling.batches import Batch
from numcol.tiling.canvas import Canvas
from numcol.tiling.grid import Grid
from numcol.tiling.heads import Head, head_of, read_result
from numcol.tiling.options import Options, Structure, structure_of
from numcol.tiling.recipe import recipe_for
from numcol.tiling.regions import Index, Regions, box_at
from numcol.tiling.sink import Sink, Wishes
from numcol.tiling.site import Site
from numcol.tiling.sources import Source
from numcol.tiling.stored import Store
from numcol.tiling.tour import Stretch, Tour

_RESULT = "func's result"
_FIRST_REGION_PIXELS = 1 << 22


class Results(NamedTuple):
    """What the function has returned for a batch of that shape."""

    given: Shape
    structure: Structure
    arrays: list[Array]


def _read(given: Shape, returned: Any, like: Structure | None = None) -> Results:
    structure = structure_of(returned)
    if like and not like.matches(structure):
        raise ValueError(f"func returned {structure}; after its first batch it must return {like}")
    if not (structure := like or structure).keys:
        raise ValueError(f"func must return at least one batch; got {structure}")
    return Results(
        given, structure, list(map(read_result, structure.split(returned), structure.names(_RESULT)))
    )


def heads_of(grid: Grid, options: Options, first: Results) -> list[Head]:
    reduces = first.structure.spread("reduce", options.reduce, "mean")
    if options.weights is not None and "mean" not in reduces:
        raise ValueError(f'weights apply to reduce="mean"; got reduce={options.reduce!r}')
    each = zip(first.arrays, reduces, first.structure.names(_RESULT), strict=True)
    return [head_of(grid, first.given, *own) for own in each]


class Job:
    def __init__(
        self, func: Callable[..., Any], images: Sequence[Array | Store], grid: Grid, options: Options,
        background: Background,
    ) -> None:  # fmt: skip
        """`images` has the image, and then the operands."""
        self.func, self.grid, self.options, self.background = func, grid, options, background
        self.home = images[0] if isinstance(images[0], Array) else dispatch.ON_HOST
        self.site = Site(
            self.home if options.like is None else arrays.view(options.like, "like"), options.backend
        )
        self.sources = [Source(each, grid, options.pad_value, self.site, background) for each in images]
        self.total = grid.count(grid.all_windows)
        self.batch_size = options.batch_size or sizes.default_batch(
            self.sources, self.site, options.finish is not None
        )
        self.early = min(self.batch_size, self.total)  # patches in the first batch
        self.whole = Tour(grid, self._first_rows())

    def _first_rows(self) -> tuple[range, ...]:
        """A box with the first batch's windows, and not many more."""
        images, rows, *others = box = self.grid.all_windows
        if not self.total:
            return box
        if (each := self.total // len(images)) < self.early:
            return images[: -(-self.early // each)], rows, *others
        stop = bisect.bisect_left(
            rows, self.early, key=lambda row: self.grid.count((images[:1], rows[: row + 1], *others))
        )
        return images[:1], rows[: stop + 1], *others

    def first(self, like: Structure | None = None) -> Results:
        """Where no patch is run, one of zeros tells the result's shape. An empty batch has none."""
        batch = Batch(self.sources, self.site, self.early or min(self.grid.dims[0].size, 1))
        if not self.early:
            batch.clear()
        elif all(source.is_at_hand for source in self.sources):
            batch.cut(self._pixels(self.whole.box), self.whole, 0, self.early)
        else:
            pixels = math.prod(max(dim.stride, dim.dilation) for dim in self.grid.dims)
            taps = math.prod(dim.kernel for dim in self.grid.with_halo)
            for first, stop, box in self.whole.compact(
                0, self.early, taps, max(_FIRST_REGION_PIXELS // pixels, 1)
            ):
                batch.cut(self._pixels(box), self.whole, first, stop)
        return _read(batch.shape, batch.mapped(self.func, self.options.pass_at), like)

    def _pixels(self, windows: tuple[range, ...]) -> list[Any]:
        return [next(source.feed(regions.only(windows), ahead=False)) for source in self.sources]

    def run(self, first: Results, heads: Sequence[Head], out: Any, done: Callable[[int], Any]) -> Any:
        """`done` is told of each batch's patches. `first` loses its arrays, once they have been blended."""
        structure, options, site = first.structure, self.options, self.site
        outs, names = structure.spread("out", out, is_shared=False), structure.names("out")
        targets = [
            each if each is None else self._target(each, name) for each, name in zip(outs, names, strict=True)
        ]
        wishes = map(
            Wishes, names, targets, structure.spread("dtype", options.dtype),
            structure.spread("fill_value", options.fill_value, 0), structure.spread("finish", options.finish),
        )  # fmt: skip
        sinks = [
            Sink(head, own, self.home, site, self.background) for head, own in zip(heads, wishes, strict=True)
        ]
        recipes = [
            recipe_for(sink.head, self.grid, options.weights, sink.dtype, site.backend.is_gpu)
            for sink in sinks
        ]
        divided = sizes.regions_for(self.grid, self.sources, sinks, recipes, self.batch_size)
        self.canvases = [
            self.background.enter_context(Canvas(*each, self.grid, divided))
            if all(each[0].head.shape)
            else None
            for each in zip(sinks, recipes, strict=True)
        ]
        self.structure, self.heads = structure, heads
        self.waiting = self._patches(first) if self.early else []
        self.latest: list[Any] = []
        self.waiting_patches = self.early
        first.arrays.clear()
        done(self.early)
        self._work(divided, done)
        self.background.catch_up()
        return structure.join([sink.result(each) for sink, each in zip(sinks, outs, strict=True)])

    def _target(self, out: Any, name: str) -> Array | Store:
        """An image in memory that it overlaps is copied."""
        target = stored.opened(out, name)
        dtypes.check_summable(name, dtypes.native(target.dtype))
        if isinstance(target, Store):
            is_image = any(getattr(each.image, "value", None) is out for each in self.sources)
            if is_image and WRAP in self.grid.borders:
                raise ValueError(
                    f'{name} cannot be the stored image itself under pad_mode="wrap": give it another store'
                )
            return target
        if target.device != self.home.device and isinstance(self.sources[0].image, Array):
            raise ValueError(
                f"{name} must be on {self.home.where}, like the input; got an array on {target.where}"
            )
        for source in self.sources:
            if (
                isinstance(image := source.image, Array)
                and self.early < self.total
                and target.overlaps(image)
            ):
                own = Site(image, "auto")
                own.copy(image, kept := own.empty(image.shape, image.dtype, may_page=True))
                source.image = kept
        return target

    def _patches(self, results: Results) -> list[Any]:
        for array, head, name in zip(results.arrays, self.heads, self.structure.names(_RESULT), strict=True):
            if (array.shape, array.dtype) != (
                shape := (results.given[0], *head.patch_shape),
                head.patch_dtype,
            ):
                raise ValueError(
                    f"func was given a batch of shape {results.given} and {name} was {array.dtype} of shape "
                    f"{array.shape}; after its first batch it must return {head.patch_dtype} of shape {shape}"
                )
        return [
            canvas and canvas.patches(array)
            for canvas, array in zip(self.canvases, results.arrays, strict=True)
        ]

    def _work(self, divided: Regions, done: Callable[[int], Any]) -> None:
        left, batch = self.total - self.early, None
        feeds = [
            source.feed(divided, ahead=True) if left else itertools.repeat(None) for source in self.sources
        ]
        steps: list[Callable[[], None]] = []  # they wait for the batch that is being filled
        for index, *pixels in zip(divided, *feeds, strict=False):
            tour = Tour(self.grid, box_at(divided.windows, index))
            early = self.whole.first_of(tour, self.early)
            steps.append(functools.partial(self._open, index, tour, early))
            slot = early[-1].stop if early else 0
            while slot < len(tour):
                if batch is None:
                    _take(steps)  # so that the first batch's results may go
                    batch = Batch(self.sources, self.site, min(self.batch_size, left))
                stop = min(slot + batch.size - batch.filled, len(tour))
                steps.append(functools.partial(self._add, batch.cut(pixels, tour, slot, stop)))
                slot = stop
                if batch.filled == batch.size:
                    self.latest = self._patches(
                        _read(batch.shape, batch.mapped(self.func, self.options.pass_at), self.structure)
                    )
                    _take(steps)
                    done(batch.size)
                    # The next batch reuses their memory, which is in the cache.
                    left, batch, self.latest = left - batch.size, None, []
            steps += [functools.partial(canvas.close, index) for canvas in filter(None, self.canvases)]
            if batch is None:
                _take(steps)

    def _open(self, index: Index, tour: Tour, early: Sequence[Stretch]) -> None:
        for canvas in filter(None, self.canvases):
            canvas.open(index, tour)
        for stretch in early:
            self._add(stretch, self.waiting)
            self.waiting_patches -= stretch.stop - stretch.first
        if not self.waiting_patches:
            self.waiting = []

    def _add(self, stretch: Stretch, patches: Sequence[Any] = ()) -> None:
        for canvas, own in zip(self.canvases, patches or self.latest, strict=True):
            if canvas:
                canvas.add(own, stretch)


def _take(steps: list[Callable[[], None]]) -> None:
    for step in steps:
        step()
    steps.clear()


def map_patches(
    func: Callable[..., Any], images: Sequence[Array | Store], grid: Grid, options: Options, out: Any,
    progress: bool | None,
) -> Any:  # fmt: skip
    with Background() as background:
        job = Job(func, images, grid, options, background)
        bar = background.enter_context(bars.bar(job.total, progress))
        first = job.first()
        return job.run(first, heads_of(grid, options, first), out, bar.update)
