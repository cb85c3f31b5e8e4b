"""From the index of an entry in dense columns to its pixel, as a short sum of quotients.

Each digit of the index is the difference of two quotients by place values, and an offset or a position is
a sum of digits. So a kernel needs one division for each digit, and need not know their order.
"""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from numcol.core.tiles import Unsuitable
from numcol.jit.divisors import Divisor, divisor
from numcol.ops.columns.plan import Axis


class Sums(NamedTuple):
    """They may wrap round on the way."""

    offset: int  # in the image
    first: int  # the place along the first `Field`
    others: int  # those along the others, side by side


class Term(NamedTuple):
    place: Divisor
    adds: Sums  # times the quotient


class Field(NamedTuple):
    """A padded axis."""

    shift: int
    mask: int
    before: int
    size: int
    step: int


NO_FIELD = Field(0, 0, 0, 1, 0)


def _fields(axes: Sequence[Axis], first: int) -> dict[int, Field]:
    """By their axes. The longest has a sum to itself, unless the `first` needs that."""
    padded = [index for index, axis in enumerate(axes) if axis.padded]
    found: dict[int, Field] = {}
    used = 0
    for index in sorted(padded, key=lambda index: (index != first, -axes[index].reach)):
        axis, bits = axes[index], (axes[index].reach - 1).bit_length() * bool(found)
        found[index], used = (
            Field(used, (1 << bits) - 1, axis.before, axis.size, axis.pixel_step),
            used + bits,
        )
    if used > 31:
        raise Unsuitable
    return found


def solve(axes: Sequence[Axis], places: Sequence[int], first: int) -> tuple[Sums, list[Field], list[Term]]:
    """The sums of entry 0, and the records. `places` are those of each axis' windows and taps, in turn."""
    fields, digits, origin = _fields(axes, first), [], np.zeros(3, int)
    for index, axis in enumerate(axes):
        scales = np.array([axis.pixel_step, 0, 0])
        if index in fields:
            scales[1 if index == next(iter(fields)) else 2] = 1 << fields[index].shift
        dilation, before = axis.as_stored()
        origin += scales * (axis.before - before) - (axis.before * axis.pixel_step, 0, 0)
        digits += [(places[2 * index], axis.windows, scales * axis.stride)] * (axis.windows > 1)
        digits += [(places[2 * index + 1], axis.kernel, scales * dilation)] * (axis.kernel > 1)
    terms, carried = [], np.zeros(3, int)
    for place, extent, adds in sorted(digits, key=lambda digit: digit[0]):
        terms.append(Term(divisor(place), Sums(*(adds - carried).tolist())))
        carried = adds * extent
    return Sums(*origin.tolist()), [*fields.values()], terms
