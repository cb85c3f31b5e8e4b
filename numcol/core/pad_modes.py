"""What the padding shows: one mode for all spatial axes, or one for each."""

from typing import Any

from numcol.core.errors import check_choice
from numcol.core.indexmath import BORDERS
from numcol.core.window import MAX_RANK, is_sequence, per_axis

PadModes = str | tuple[str, ...]


def as_pad_modes(value: Any) -> PadModes:
    """Fit to key a cache. A single name is checked only when its call is first seen, by `borders`."""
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
