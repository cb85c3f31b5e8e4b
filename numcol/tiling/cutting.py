"""Cuts patches out of a region's pixels, into a batch."""

from numcol.core.window import MAX_RANK
from numcol.ops.places.operation import Im2colAt
from numcol.runtime.arrays import Array
from numcol.tiling import sliding, views
from numcol.tiling.sources import Pixels, Source
from numcol.tiling.tour import Stretch
from numcol.tiling.views import PLAIN

_PLACES_AHEAD = 1 << 12


def cut(source: Source, pixels: Pixels, stretch: Stretch, batch: Array) -> None:
    """The batch is in standard order."""
    if 0 in batch.shape:
        return
    if not source.slides:
        _at_places(source, pixels, stretch, batch)
        return
    tour, first, stop, offset = stretch
    for low, high, box in tour.by_rows(first, stop, sliding.LEAST_WINDOWS):
        at = offset + low - first
        if not (box and sliding.cut(source.site, source.grid, box, *pixels, source.pad_value, batch, at)):
            _at_places(source, pixels, Stretch(tour, low, high, at), batch)


def _places(source: Source, pixels: Pixels, stretch: Stretch) -> Array:
    """Within the pixels. Many are made at once, since a GPU must be sent them."""
    tour, first, stop, _ = stretch
    held = tour.tables.get(pixels.box)
    if held is None or not held[0] <= first < stop <= held[1]:
        end = min(max(stop, first + _PLACES_AHEAD), len(tour))
        places = tour.places(first, end) - [run.start for run in pixels.box]
        held = tour.tables[pixels.box] = first, end, source.site.table(places)
    return views.cut(held[2], 0, first - held[0], stop - held[0])


def _at_places(source: Source, pixels: Pixels, stretch: Stretch, batch: Array) -> None:
    tour, first, stop, offset = stretch
    places, rank = _places(source, pixels, stretch), len(tour.box)
    if rank <= MAX_RANK:  # N counts as one more spatial axis
        shape = *batch.shape[:PLAIN], stop - first, 1, *batch.shape[PLAIN + 1 :]
        strides = *batch.strides[: PLAIN + 1], *batch.strides[PLAIN:]
        cols = views.restrided(batch, shape, strides, offset * strides[PLAIN])
        source.site.dispatch(Im2colAt, source.spec, [pixels.array, places], cols)
        return
    each = len(tour) // len(tour.box[0])
    for number in range(first // each, (stop - 1) // each + 1):
        low, high = max(number * each - first, 0), min((number + 1) * each, stop) - first
        image = views.taken(pixels.array, PLAIN, tour.box[0][number] - pixels.box[0].start)
        spatial = views.cut(views.cut(places, 0, low, high), 1, 1, rank)
        cols = views.cut(batch, PLAIN, offset + low, offset + high)
        source.site.dispatch(Im2colAt, source.spec, [image, spatial], cols)
