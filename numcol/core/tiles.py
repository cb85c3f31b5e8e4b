"""What the backends' fast paths share: the choice among them, and the choice of a tile's extents."""

import contextlib
from collections.abc import Callable, Iterable, Sequence
from typing import Any, TypeVar

from numcol.core.indexmath import ceil_div

Extents = Sequence[int]
Result = TypeVar("Result")


class Unsuitable(Exception):
    """A fast path cannot take this plan; the next one in the backend's table is tried."""


def first_suitable(paths: Sequence[Callable[..., Result]], *arguments: Any) -> Result:
    """The last path is the general one, which takes anything."""
    for path in paths[:-1]:
        with contextlib.suppress(Unsuitable):
            return path(*arguments)
    return paths[-1](*arguments)


def shrink(full: Extents, fits: Callable[[Extents], bool], cost: Callable[[Extents], float]) -> list[int]:
    """Halves whichever extent costs least to halve, until the tile fits. Of equals, the first goes."""
    extents = list(full)
    while not fits(extents):
        halved = [
            [*extents[:index], ceil_div(extent, 2), *extents[index + 1 :]]
            for index, extent in enumerate(extents)
            if extent > 1
        ]
        if not halved:
            raise Unsuitable
        extents = min(halved, key=cost)
    return extents


def contiguous_bytes(itemsize: int, dims: Iterable[tuple[int, int]]) -> int:
    """The length of a box's unbroken pieces, from (step, count) for each of its axes, innermost first."""
    length = itemsize
    for step, count in dims:
        if count > 1:
            if step > length:
                break
            length += (count - 1) * step
    return length
