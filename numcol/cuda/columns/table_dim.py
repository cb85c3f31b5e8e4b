"""A `LoopDim` as a kernel finds it in its table, ready for division."""

from typing import NamedTuple

from numba.extending import register_jitable

from numcol.jit.divisors import Divisor, divide, divisor


class TableDim(NamedTuple):
    place: Divisor  # its place value in a flat index: the product of the extents inside it
    extent: Divisor


def table_dim(place: int, extent: int) -> TableDim:
    return TableDim(divisor(place), divisor(extent))


@register_jitable
def coordinate(index: int, dim: TableDim) -> int:
    return divide(divide(index, dim.place)[0], dim.extent)[1]
