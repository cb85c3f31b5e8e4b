"""Fills batches with patches, from whichever regions they lie in, and calls the user's function on them."""

import math
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from numcol.runtime import arrays, transfer
from numcol.tiling import cutting, kernels, views
from numcol.tiling.site import Site
from numcol.tiling.sources import Pixels, Source
from numcol.tiling.tour import Stretch

_MOST_NAMED = 8  # patches in an error


class Batch:
    """A new array for the image, and one for each operand."""

    def __init__(self, sources: Sequence[Source], site: Site, size: int) -> None:
        self.sources, self.site, self.size, self.filled = sources, site, size, 0
        self.stretches: list[Stretch] = []
        self.arrays, like = [], site.like
        for source in sources:
            shape = size, *source.patch_shape
            arrays.check_room("a batch", shape, source.dtype, like)
            is_there = like.device == site.device
            self.arrays.append(
                arrays.allocate(shape, source.dtype, like) if is_there else site.empty(shape, source.dtype)
            )
        self.shape = self.arrays[0].shape

    def cut(self, pixels: Sequence[Pixels], tour: Any, first: int, stop: int) -> Stretch:
        """Appends some slots of a tour."""
        self.stretches.append(stretch := Stretch(tour, first, stop, self.filled))
        self.filled += stop - first
        for source, own, array in zip(self.sources, pixels, self.arrays, strict=True):
            cutting.cut(source, own, stretch, views.standard(views.whole(array), source.batch_layout))
        return stretch

    def clear(self) -> None:
        for array in self.arrays:
            bits = views.reshaped(
                views.retyped(views.whole(array), np.dtype(np.uint8)),
                [math.prod(array.shape) * array.dtype.itemsize],
            )
            kernels.Filler(self.site, b"\0", bits.dtype)(bits)

    def at(self) -> np.ndarray:
        """Each patch's first pixel, after its image if the layout has N."""
        grid = self.sources[0].grid
        places = [tour.places(first, stop) for tour, first, stop, _ in self.stretches]
        found = np.concatenate(places) if places else np.zeros((self.size, len(grid.dims)), np.int64)
        return np.ascontiguousarray((found + (grid.origin or 0))[:, "N" not in grid.layout :])

    def _described(self) -> str:
        places = [str(tuple(place)) for place in self.at().tolist()]
        if not self.stretches:
            return "a batch of zeros, from which it learns the result's shape"
        if len(places) > _MOST_NAMED:
            places[_MOST_NAMED - 1 : -1] = ["..."]
        return (
            f"the patch at {places[0]}"
            if self.size == 1
            else f"the {self.size} patches at {', '.join(places)}"
        )

    def mapped(self, func: Callable[..., Any], pass_at: bool) -> Any:
        """What the function returns. The batch lets go of its arrays."""
        given, like = [], self.site.like
        for array in self.arrays:
            if array.device != like.device:
                transfer.copy(array, array := arrays.allocate(array.shape, array.dtype, like))
            given.append(array.library.export(array))
        self.arrays.clear()
        try:
            return func(*given, at=self.at()) if pass_at else func(*given)
        except BaseException as error:
            error.add_note(f"map_patches had called func on {self._described()}")
            raise
