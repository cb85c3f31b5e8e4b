"""Cuts patches out of a region's pixels, into a batch."""

import math

from numcol.core.dtypes import INT64
from numcol.core.window import MAX_RANK
from numcol.ops.operation import Placed, checked
from numcol.ops.places.operation import Im2colAt
from numcol.ops.program import Program
from numcol.runtime.arrays import Array
from numcol.tiling import sliding
from numcol.tiling.sources import Pixels, Source
from numcol.tiling.tour import Stretch
from numcol.tiling.views import PLAIN

_PLACES_AHEAD = 1 << 12
_WIDEST_ACCESS = 16  # bytes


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


def _places(source: Source, pixels: Pixels, stretch: Stretch) -> tuple[Array, int]:
    """A table of them within the pixels, and the stretch's first row. Many are made at once, since a GPU must
    be sent them."""
    tour, first, stop, _ = stretch
    held = tour.tables.get(pixels.box)
    if held is None or not held[0] <= first < stop <= held[1]:
        end = min(max(stop, first + _PLACES_AHEAD), len(tour))
        places = tour.places(first, end) - [run.start for run in pixels.box]
        held = tour.tables[pixels.box] = first, end, source.site.table(places)
    return held[2], first - held[0]


def _program(source: Source, image: Array, batch: Array, alignment: int, count: int) -> Program:
    """That of `im2col` with `at`. It is run directly, since the dispatcher takes longer than a launch."""
    skipped = max(len(source.grid.dims) - MAX_RANK, 0)  # N, if it is no spatial axis
    shape, steps = ((*each[:PLAIN], *each[PLAIN + skipped :]) for each in (image.shape, image.strides))
    inputs = (shape, source.dtype, False), ((count, len(shape) - PLAIN), INT64, False)
    places = Placed((len(source.grid.dims) * INT64.itemsize, INT64.itemsize), INT64.itemsize)
    cols = Placed((*batch.strides[: PLAIN + 1], *batch.strides[PLAIN + skipped :]), alignment)
    operation = checked(Im2colAt, source.spec, inputs, None)
    return operation.program(source.site.compiler, [Placed(steps, alignment), places, cols])


def _at_places(source: Source, pixels: Pixels, stretch: Stretch, batch: Array) -> None:
    (tour, first, stop, offset), image, site = stretch, pixels.array, source.site
    table, row = _places(source, pixels, stretch)
    step, patch_step, runs = table.strides[0], batch.strides[PLAIN], [(first, stop, 0, 0)]
    if len(tour.box) > MAX_RANK:  # then image by image, and without the first column of the places
        each, ahead = len(tour) // len(tour.box[0]), tour.box[0].start - pixels.box[0].start
        runs = [
            (
                max(number * each, first),
                min((number + 1) * each, stop),
                (ahead + number) * image.strides[PLAIN],
                INT64.itemsize,
            )
            for number in range(first // each, (stop - 1) // each + 1)
        ]
    for low, high, plane, column in runs:
        pixel, patch = image.address + plane, batch.address + (offset + low - first) * patch_step
        form = math.gcd(pixel, patch, _WIDEST_ACCESS), high - low
        if (program := source.programs.get(key := (image.shape, image.strides, form))) is None:
            program = source.programs[key] = _program(source, image, batch, *form)
        places = table.address + (row + low - first) * step + column
        site.run(program, (pixel, places, patch, 0, 0), image, batch)
