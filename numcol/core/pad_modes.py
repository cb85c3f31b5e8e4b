"""What the padding shows: one mode for all spatial axes, or one for each."""

from collections.abc import Sequence
from typing import Any

from numcol.core.errors import check_choice
from numcol.core.indexmath import BORDERS, CONSTANT
from numcol.core.window import MAX_RANK, Shape, WindowDim, is_sequence, per_axis

PadMode = str | Sequence[str]
PadModes = str | tuple[str, ...]  # the same, fit to key a cache


def as_pad_modes(value: Any) -> PadModes:
    """A single name is checked only when its call is first seen, by `borders`."""
    if type(value) is str:
        return value
    if not is_sequence(value):
        return _name(value)
    if not 1 <= len(value) <= MAX_RANK:
        raise ValueError(f"pad_mode must have 1 to {MAX_RANK} entries; got {len(value)}")
    return tuple([_name(mode) for mode in value])


def _name(mode: Any) -> str:
    return str(check_choice("pad_mode", mode, BORDERS))  # NumPy's strings are a subclass


def borders(pad_mode: PadModes, rank: int) -> tuple[int, ...]:
    """The border of each spatial axis, as `indexmath` numbers them."""
    return tuple(BORDERS[_name(mode)] for mode in per_axis("pad_mode", pad_mode, rank))


def borders_over(pad_mode: PadModes, dims: Sequence[WindowDim], shape: Shape) -> tuple[int, ...]:
    """The same for an image of that shape, which must have the pixels that its padding shows."""
    found = borders(pad_mode, len(dims))
    for border, dim in zip(found, dims, strict=True):
        if border != CONSTANT and dim.size == 0:
            mode = list(BORDERS)[border]
            raise ValueError(f"pad_mode {mode!r} cannot extend an empty axis; the image's shape is {shape}")
    return found


def unified(given: tuple[int, ...], dims: Sequence[WindowDim]) -> tuple[int, ...]:
    """One border for all axes, if they differ only where there is no padding."""
    if len(set(given)) == 1:
        return given
    used = {border for border, dim in zip(given, dims, strict=True) if dim.before or dim.after}
    return given if len(used) > 1 else (max(used, default=CONSTANT),) * len(given)
