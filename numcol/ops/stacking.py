"""How an operation makes one call of many, for `vmap`."""

from collections.abc import Sequence
from typing import Any, NamedTuple

from numcol.core.layout import PLAIN_LETTERS
from numcol.core.window import Shape

NEW_AXIS = -1


class Stacked(NamedTuple):
    """Many calls as one. Their arrays are concatenated along an axis, or stacked on a first, `NEW_AXIS`."""

    spec: Any
    axes: Sequence[int | None]  # for each input; None for one that the calls share
    result_axis: int


def with_batch_axis(layout: str, letters: str = PLAIN_LETTERS) -> tuple[str, int]:
    """A layout that has one of these letters, and the axis along which its images join."""
    found = [at for at, letter in enumerate(layout) if letter in letters]
    if "N" not in layout and found[:1] != [0]:  # where images lie one after the other, none is moved
        return "N" + layout, NEW_AXIS
    return layout, found[0]


def stacked_shape(shape: Shape, axis: int, count: int) -> Shape:
    """Of `count` arrays that are joined along an axis."""
    return (count, *shape) if axis == NEW_AXIS else (*shape[:axis], count * shape[axis], *shape[axis + 1 :])
