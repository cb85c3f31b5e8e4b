"""Division by a run-time number as a multiplication and a shift (Granlund and Montgomery, 1994)."""

from typing import NamedTuple

from numba.extending import register_jitable

from numcol.jit.primitives import multiply_high


class Divisor(NamedTuple):
    """Exact for dividends under 2**31."""

    value: int
    multiplier: int
    shift: int


def divisor(value: int) -> Divisor:
    shift = (value - 1).bit_length()
    return Divisor(value, (1 << 32) * ((1 << shift) - value) // value + 1, shift)


@register_jitable
def divide(number: int, by: Divisor) -> tuple[int, int]:
    """divmod(number, by.value), for a number from 0 to 2**31 - 1."""
    quotient = (multiply_high(number, by.multiplier) + number) >> by.shift
    return quotient, number - quotient * by.value


class TableDim(NamedTuple):
    """A `LoopDim` as a kernel finds it in its table."""

    place: Divisor  # its place value in a flat index: the product of the extents inside it
    extent: Divisor


def table_dim(place: int, extent: int) -> TableDim:
    return TableDim(divisor(place), divisor(extent))


@register_jitable
def coordinate(index: int, dim: TableDim) -> int:
    return divide(divide(index, dim.place)[0], dim.extent)[1]
