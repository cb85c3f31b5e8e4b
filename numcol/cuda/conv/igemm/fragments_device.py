"""Where the sums in a warp's fragments belong: their rows, and their offsets in the arrays."""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

from numba.extending import register_jitable

from numcol.cuda.conv.epilogue_device import column_finder, writer
from numcol.cuda.conv.records import WARPGROUP_ROWS, Storing
from numcol.cuda.primitives.loops import unrolled
from numcol.jit.primitives import inlined
from numcol.jit.tables import Table


class Shape(NamedTuple):
    rows: int  # of a tile
    apart: int  # from a warp's fragments to its next ones down
    across: int  # fragments of a warp
    taps: int  # that share a load, and each have a block of the rows


class Corner(NamedTuple):
    top: int  # it counts tiles
    first: int  # of a warp's rows in the tile
    left: int  # of a warp's columns
    group: int
    split: int


@register_jitable
def row_of(shape: Shape, corner: Corner, own: int) -> int:
    """Of one of a warp's rows. Taps that share a load count first."""
    own += corner.first
    return corner.top * shape.rows + (
        own % WARPGROUP_ROWS * shape.taps + own // WARPGROUP_ROWS if shape.taps > 1 else own
    )


@functools.cache
def row_keeper(storing: Storing) -> tuple[Callable[..., Any], ...]:
    """A thread finds its rows once, and then goes along the columns. One function keeps the offsets of a
    row, one finds those of a column, and one joins them."""
    arrays, (new_offsets, find_row, *_) = storing.arrays, writer(storing)

    @inlined(storing)
    def keep_row(table: Table, row: int, corner: Corner, kept: list[int], index: int) -> None:
        offsets = new_offsets()
        find_row(table, row, corner.group, corner.split, offsets)
        for array in unrolled(arrays):
            kept[index * arrays + array] = offsets[array]

    @inlined(arrays)
    def join(kept: list[int], index: int, of_column: list[int], offsets: list[int]) -> None:
        for array in unrolled(arrays):
            offsets[array] = kept[index * arrays + array] + of_column[array]

    return (
        keep_row,
        column_finder(storing.first_record, storing.targets_at, storing.outer_columns, arrays),
        join,
    )
