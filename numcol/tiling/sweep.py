"""Goes through the regions: cuts their patches into full batches, and hands the results to the canvases."""

import functools
from collections.abc import Callable, Iterable, Sequence

from numcol.runtime.arrays import Array
from numcol.tiling.batches import Batch, Results
from numcol.tiling.canvas import Canvas
from numcol.tiling.heads import RESULT
from numcol.tiling.regions import Index
from numcol.tiling.sources import Pixels
from numcol.tiling.tour import Stretch, Tour


class Sweep:
    """A batch may take patches from many regions. The work on their canvases waits until it has run."""

    def __init__(self, canvases: Sequence[Canvas], first: Results, first_tour: Tour, early: int) -> None:
        """It takes over the arrays of the first batch, which has the first `early` windows of its tour."""
        self.canvases, self.first_tour, self.early = canvases, first_tour, early
        self.steps: list[Callable[[], None]] = []
        self.latest: list[Array] = []
        self.waiting, self.waiting_patches, self.is_kept = self._patches(first) if early else [], early, False
        first.arrays.clear()

    def run(
        self, regions: Iterable[tuple[Index, Tour, Sequence[Pixels]]], batches: Iterable[Batch],
        mapped: Callable[[Batch], Results],
    ) -> None:  # fmt: skip
        batches, batch = iter(batches), None
        for index, tour, pixels in regions:
            early = self.first_tour.first_of(tour, self.early)
            self.steps.append(functools.partial(self._open, index, tour, early))
            slot, count = early[-1].stop if early else 0, len(tour)
            while slot < count:
                if batch is None:
                    self._catch_up()
                    batch = next(batches)
                stop = min(slot + batch.size - batch.filled, count)
                self.steps.append(functools.partial(self._add, batch.cut(pixels, tour, slot, stop)))
                slot = stop
                if batch.filled == batch.size:
                    self._keep_waiting()
                    self.latest, batch = self._patches(mapped(batch)), None
                    self._catch_up()
                    self.latest = []  # so that the next batch reuses their memory, which is in the cache
            self.steps += [functools.partial(canvas.close, index) for canvas in self.canvases]
            if batch is None:
                self._catch_up()

    def _catch_up(self) -> None:
        for step in self.steps:
            step()
        self.steps.clear()

    def _patches(self, results: Results) -> list[Array]:
        found, names = [], results.structure.names(RESULT)
        for array, canvas, name in zip(results.arrays, self.canvases, names, strict=True):
            shape, dtype = (results.given[0], *canvas.head.patch_shape), canvas.head.patch_dtype
            if array.shape != shape or array.dtype != dtype:
                raise ValueError(
                    f"func was given a batch of shape {results.given} and {name} was {array.dtype} of shape "
                    f"{array.shape}; after its first batch it must return {dtype} of shape {shape}"
                )
            found.append(canvas.patches(array))
        return found

    def _keep_waiting(self) -> None:
        """A function may write each result into the memory of the last."""
        if self.waiting and not self.is_kept:
            self.waiting = [
                canvas.copied(own) for canvas, own in zip(self.canvases, self.waiting, strict=True)
            ]
            self.is_kept = True

    def _open(self, index: Index, tour: Tour, early: Sequence[Stretch]) -> None:
        for canvas in self.canvases:
            canvas.open(index, tour)
        for stretch in early:
            self._add(stretch, self.waiting)
            self.waiting_patches -= stretch.stop - stretch.first
        if not self.waiting_patches:
            self.waiting = []

    def _add(self, stretch: Stretch, patches: Sequence[Array] = ()) -> None:
        for canvas, own in zip(self.canvases, patches or self.latest, strict=True):
            canvas.add(own, stretch)
