"""From an entry's flat index in dense columns to its pixel, as a short sum of quotients.

A coordinate is `index // place - extent * (index // next_place)`, and an offset or a position is linear in
the coordinates. So a kernel needs one division for each dimension, and need not know their order.
"""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from numcol.core.tiles import Unsuitable
from numcol.jit.divisors import Divisor, divisor
from numcol.ops.columns.plan import Axis


class Sums(NamedTuple):
    """What the terms add up to, modulo 2**32."""

    offset: int  # in the image
    first: int  # the position along the first `Field`, counting the padding
    others: int  # those along the other fields, as bit fields


class Term(NamedTuple):
    place: Divisor
    adds: Sums  # for each unit of the quotient


class Field(NamedTuple):
    """A padded axis, and where `Sums.others` holds the position along it."""

    shift: int
    mask: int
    before: int
    size: int
    step: int


NO_FIELD = Field(0, 0, 0, 1, 0)


def _fields(axes: Sequence[Axis], first: int) -> dict[int, Field]:
    """By axis. `Sums.first` goes to the axis `first` if that is padded, and otherwise to the longest."""
    padded = [index for index, axis in enumerate(axes) if axis.padded]
    found: dict[int, Field] = {}
    used = 0
    for index in sorted(padded, key=lambda index: (index != first, -axes[index].reach)):
        axis, bits = axes[index], (axes[index].reach - 1).bit_length() * bool(found)
        found[index] = Field(used, (1 << bits) - 1, axis.before, axis.size, axis.pixel_step)
        used = used + bits
    if used > 31:
        raise Unsuitable
    return found


def solve(axes: Sequence[Axis], places: Sequence[int], first: int) -> tuple[Sums, list[Field], list[Term]]:
    """The sums of entry 0, and the records. `places` are those of each axis' windows and taps, in turn."""
    fields, dims, origin = _fields(axes, first), [], np.zeros(3, int)
    for index, axis in enumerate(axes):
        scales = np.array([axis.pixel_step, 0, 0])
        if index in fields:
            scales[1 if index == next(iter(fields)) else 2] = 1 << fields[index].shift
        dilation, before = axis.as_stored()
        origin += scales * (axis.before - before) - (axis.before * axis.pixel_step, 0, 0)
        dims += [(places[2 * index], axis.windows, scales * axis.stride)] * (axis.windows > 1)
        dims += [(places[2 * index + 1], axis.kernel, scales * dilation)] * (axis.kernel > 1)
    terms, carried = [], np.zeros(3, int)
    for place, extent, adds in sorted(dims, key=lambda dim: dim[0]):
        terms.append(Term(divisor(place), Sums(*(adds - carried).tolist())))
        carried = adds * extent
    return Sums(*origin.tolist()), [*fields.values()], terms
