"""Fills batches with patches, from whichever regions they lie in, and calls the user's function on them."""

import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np

from numcol.core.window import Shape
from numcol.runtime.arrays import Array
from numcol.runtime.workspace import BYTE
from numcol.tiling import cutting, kernels, views
from numcol.tiling.heads import RESULT, read_result
from numcol.tiling.options import Structure, structure_of
from numcol.tiling.sources import Pixels, Source
from numcol.tiling.tour import Stretch, Tour

_MOST_NAMED = 8  # patches in an error


class Results(NamedTuple):
    """What the function has returned for a batch of that shape."""

    given: Shape
    structure: Structure
    arrays: list[Array]


def _read(given: Shape, returned: Any, earlier: Structure | None) -> Results:
    structure = structure_of(returned)
    if earlier and earlier != structure and not earlier.matches(structure):
        raise ValueError(f"func returned {structure}; after its first batch it must return {earlier}")
    if not (structure := earlier or structure).keys:
        raise ValueError(f"func must return at least one batch; got {structure}")
    return Results(given, structure, [*map(read_result, structure.split(returned), structure.names(RESULT))])


class Batch:
    """A new array for the image, and one for each operand."""

    def __init__(self, sources: Sequence[Source], size: int) -> None:
        self.sources, self.site, self.size, self.filled = sources, sources[0].site, size, 0
        self.stretches: list[Stretch] = []
        self.arrays = [self.site.for_user((size, *each.patch_shape), each.dtype) for each in sources]

    def cut(self, pixels: Sequence[Pixels], tour: Tour, first: int, stop: int) -> Stretch:
        """Appends some slots of a tour."""
        self.stretches.append(stretch := Stretch(tour, first, stop, self.filled))
        self.filled += stop - first
        for source, own, array in zip(self.sources, pixels, self.arrays, strict=True):
            cutting.cut(source, own, stretch, views.standard(array, source.batch_layout))
        return stretch

    def clear(self) -> None:
        for array in map(views.whole, self.arrays):
            size = math.prod(array.shape) * array.dtype.itemsize
            kernels.Filler(self.site, b"\0", BYTE)(views.reshaped(views.retyped(array, BYTE), [size]))

    def at(self) -> np.ndarray:
        """Each patch's first pixel, after its image if the layout has N."""
        grid = self.sources[0].grid
        places = [tour.places(first, stop) for tour, first, stop, _ in self.stretches]
        found = np.concatenate(places) if places else np.zeros((self.size, len(grid.dims)), np.int64)
        return np.ascontiguousarray((found + (grid.origin or 0))[:, int("N" not in grid.layout) :])

    def _described(self) -> str:
        if not self.stretches:
            return "a batch of zeros, to learn the result's shape"
        places = [str(tuple(place)) for place in self.at().tolist()]
        if len(places) > _MOST_NAMED:
            places[_MOST_NAMED - 1 : -1] = ["..."]
        return f"the {'patch' if self.size == 1 else f'{self.size} patches'} at {', '.join(places)}"

    def mapped(self, func: Callable[..., Any], pass_at: bool, earlier: Structure | None) -> Results:
        """The batch lets go of its arrays."""
        shape, given = self.arrays[0].shape, [*map(self.site.handed, self.arrays)]
        self.arrays.clear()
        try:
            returned = func(*given, at=self.at()) if pass_at else func(*given)
        except BaseException as error:
            error.add_note(f"map_patches had called func on {self._described()}")
            raise
        return _read(shape, returned, earlier)
