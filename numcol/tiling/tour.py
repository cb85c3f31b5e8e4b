"""The windows of a box that are run, in row-major order."""

import bisect
import functools
import itertools
import math
from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np

from numcol.core.axes import contiguous_strides
from numcol.core.indexmath import ceil_div
from numcol.ops.blend.plan import SLOT
from numcol.tiling.grid import Box, Grid, lengths, slices, starts

_SMALL_BOX = 1 << 20  # taps: to split one with fewer would cost more than its idle windows do


class Tour:
    """A window's *slot* is its number in the tour."""

    def __init__(self, grid: Grid, box: Box) -> None:
        self.grid, self.box, self.shape = grid, box, lengths(box)
        self.steps = contiguous_strides(self.shape, 1)
        self.order: Any = range(math.prod(self.shape))  # the flat index in the box of each
        if grid.chosen is not None and not (chosen := grid.chosen[slices(box[1:])]).all():
            self.order = np.flatnonzero(np.broadcast_to(chosen, self.shape))
        self.is_masked = not isinstance(self.order, range)
        self.tables: dict[Any, Any] = {}  # that others have made of it, where they need them

    def __len__(self) -> int:
        return len(self.order)

    def slots(self) -> np.ndarray:
        """Of each window in the box, or -1."""
        slots = np.full(math.prod(self.shape), -1, SLOT)
        slots[self.order] = np.arange(len(self))
        return slots

    def indices(self, first: int, stop: int) -> tuple[np.ndarray, ...]:
        """Of some slots, along each axis of the box."""
        return np.unravel_index(
            self.order[first:stop] if self.is_masked else np.arange(first, stop), self.shape
        )

    def places(self, first: int, stop: int) -> np.ndarray:
        """The image and the first pixel, halo included, of the patch in each of some slots."""
        along = zip(self._starts, self.indices(first, stop), strict=True)
        return np.stack([pixels[windows] for pixels, windows in along], 1)

    @functools.cached_property
    def _starts(self) -> list[np.ndarray]:
        return list(map(starts, self.grid.with_halo, self.box))

    def compact(
        self, first: int, stop: int, taps: int, most: float = math.inf
    ) -> Iterator[tuple[int, int, Box]]:
        """Splits some slots, until each run fills at least half of the box round its windows, or is small.

        No box has more than `most` windows.
        """
        low, high, box = int(self.order[first]), int(self.order[stop - 1]), list(self.box)
        for axis, step in enumerate(self.steps):
            one, other = low // step % self.shape[axis], high // step % self.shape[axis]
            box[axis] = box[axis][one : other + 1]
            if one != other:
                break
        windows = math.prod(map(len, box))
        if windows <= most and (windows <= 2 * (stop - first) or windows * taps <= _SMALL_BOX):
            yield first, stop, tuple(box)
            return
        middle = bisect.bisect_left(self.order, (low // step + (other - one + 1) // 2) * step, first, stop)
        yield from self.compact(first, middle, taps, most)
        yield from self.compact(middle, stop, taps, most)

    def by_rows(self, first: int, stop: int, least: int) -> Iterator[tuple[int, int, Box | None]]:
        """Splits some slots into boxes of whole rows with at least so many windows, and the rest."""
        for axis, step in enumerate(self.steps[: max(len(self.steps) - 1, 2)]):
            low = ceil_div(first, step)
            count = min(stop // step - low, self.shape[axis] - low % self.shape[axis])
            if count * step >= least:
                corner = np.unravel_index(low * step, self.shape)
                box = [run[at : at + 1] for run, at in zip(self.box[:axis], corner, strict=False)]
                yield from self.by_rows(first, low * step, least)
                yield (
                    low * step,
                    (low + count) * step,
                    (*box, self.box[axis][corner[axis] :][:count], *self.box[axis + 1 :]),
                )
                yield from self.by_rows((low + count) * step, stop, least)
                return
        if first < stop:
            yield first, stop, None

    def first_of(self, tour: "Tour", count: int) -> list["Stretch"]:
        """Where its first windows are in another tour, which starts with them. Its own box starts at 0."""
        if (
            not tour
            or not count
            or any(run.start >= own.stop for run, own in zip(tour.box, self.box, strict=True))
        ):
            return []
        if tour.box[2:] == self.box[2:] and len(tour.box[0]) == 1 and self.grid.chosen is None:
            offset = tour.box[0].start * self.steps[0] + tour.box[1].start * self.steps[1]
            return [Stretch(tour, 0, min(count - offset, len(tour)), offset)] * (offset < count)
        local = tour.indices(0, min(len(tour), count))
        flat: Any = sum(
            (index + run.start) * step for index, run, step in zip(local, tour.box, self.steps, strict=True)
        )
        slots = self.order.searchsorted(flat) if self.is_masked else flat
        slots = slots[slots < count]
        ends = [0, *(1 + np.flatnonzero(np.diff(slots) != 1)).tolist(), len(slots)]
        return [
            Stretch(tour, first, stop, int(slots[first]))
            for first, stop in itertools.pairwise(ends)
            if first < stop
        ]


class Stretch(NamedTuple):
    """Some slots of a tour, and where the first of them is in a batch."""

    tour: Tour
    first: int
    stop: int
    offset: int
