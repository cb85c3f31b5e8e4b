"""Cuts patches out of a region's pixels, into a batch."""

import functools

from numcol.core.indexmath import BORDERS
from numcol.core.layout import SPATIAL_LETTERS
from numcol.core.patch_dim import PatchDim
from numcol.core.window import MAX_RANK, Shape
from numcol.ops.columns.geometry import Windows
from numcol.ops.columns.operation import Im2colSpec
from numcol.ops.places.operation import Im2colAt
from numcol.runtime import dispatch
from numcol.runtime.arrays import Array
from numcol.tiling import sliding, views
from numcol.tiling.sources import Pixels, Source
from numcol.tiling.tour import Stretch
from numcol.tiling.views import PLAIN

_MOST_PLACES = 1 << 12  # that are made ahead


@functools.lru_cache(maxsize=16)
def _windows(dims: tuple[PatchDim, ...], borders: Shape) -> Windows:
    _, kernel, _, dilation, *_ = zip(*dims, strict=True)
    modes = tuple(list(BORDERS)[border] for border in borders)
    return Windows(kernel, 1, 0, dilation, "GC" + SPATIAL_LETTERS[: len(dims)], "G C L *K", modes)


def _places(source: Source, pixels: Pixels, stretch: Stretch) -> Array:
    """Within the pixels. Many are made at once, since a GPU must be sent them."""
    tour, first, stop, _ = stretch
    held = tour.tables.get(key := ("places", pixels.box))
    if held is None or not held[0] <= first < stop <= held[1]:
        end = min(max(stop, first + _MOST_PLACES), len(tour))
        places = tour.places(first, end) - [run.start for run in pixels.box]
        held = tour.tables[key] = first, end, source.site.table(places)
    return views.cut(held[2], 0, first - held[0], stop - held[0])


def cut(source: Source, pixels: Pixels, stretch: Stretch, batch: Array) -> None:
    """The batch is in standard order."""
    tour, first, stop, offset = stretch
    if 0 in batch.shape:
        return
    if not source.slides:
        _at_places(source, pixels, stretch, batch)
        return
    for low, high, box in tour.by_rows(first, stop, sliding.LEAST_WINDOWS):
        at = offset + low - first
        if not (box and sliding.cut(source.site, source.grid, box, *pixels, source.pad_value, batch, at)):
            _at_places(source, pixels, Stretch(tour, low, high, at), batch)


def _at_places(source: Source, pixels: Pixels, stretch: Stretch, batch: Array) -> None:
    tour, first, stop, offset = stretch
    grid, image, places = source.grid, pixels.array, _places(source, pixels, stretch)
    batch = views.cut(batch, PLAIN, offset, offset + stop - first)
    if len(tour.box[0]) > 1 and len(grid.dims) <= MAX_RANK:  # N counts as one more spatial axis
        shape = *batch.shape[: PLAIN + 1], 1, *batch.shape[PLAIN + 1 :]
        batch = views.restrided(batch, shape, (*batch.strides[: PLAIN + 1], 0, *batch.strides[PLAIN + 1 :]))
        spec = Im2colSpec(source.pad_value, _windows(grid.with_halo, grid.borders))
        dispatch.run(Im2colAt, spec, [image, places], None, batch, source.site.name)
        return
    spec, each = (
        Im2colSpec(source.pad_value, _windows(grid.with_halo[1:], grid.borders[1:])),
        len(tour) // len(tour.box[0]),
    )
    for number in range(first // each, (stop - 1) // each + 1):
        low, high = max(number * each - first, 0), min((number + 1) * each, stop) - first
        plane = views.taken(image, PLAIN, tour.box[0][number] - pixels.box[0].start)
        spatial = views.cut(views.cut(places, 0, low, high), 1, 1, len(grid.dims))
        dispatch.run(
            Im2colAt, spec, [plane, spatial], None, views.cut(batch, PLAIN, low, high), source.site.name
        )
