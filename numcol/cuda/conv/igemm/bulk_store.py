"""Plans the stores of a tile by TMA, which go on while the next tile is multiplied.

An operand that lies as the result does, such as a residual, comes the same way: TMA *fetches* its tile.
"""

from collections.abc import Sequence
from typing import NamedTuple

from numcol.core.axes import LoopDim, coalesce
from numcol.core.indexmath import round_up
from numcol.cuda.conv.epilogue import per_column
from numcol.cuda.conv.igemm.tensor_maps import TensorMap
from numcol.cuda.conv.records import (
    ALONG_COLUMNS,
    ALONG_ROWS,
    LINE,
    WARPGROUP_ROWS,
    GemmConfig,
    Source,
    Tile,
)
from numcol.cuda.conv.space import Space
from numcol.cuda.runtime.launch import CHUNK
from numcol.jit.tables import Divisor, divisor
from numcol.ops.algorithm import address_count
from numcol.ops.conv.plan import View
from numcol.ops.program import RESULT

PANEL = LINE // 2  # 16-bit results in a line
_MOST_FETCHED = 3  # operands: each takes a tile of shared memory
_MOST_SHARED = 4
_ONE_RUN = divisor(2**31 - 1)


class BulkStore(NamedTuple):
    """The result as three axes: columns, rows and groups; columns, a run of rows, and the runs; or a run of
    rows, columns, and the runs."""

    along: str
    source: Source
    axes: tuple[tuple[int, int], ...]  # sizes and steps
    run: Divisor  # rows, with those past the result's size
    fetched: tuple[tuple[int, "BulkStore"], ...] = ()  # operands, by their index among the arrays
    shared: tuple[tuple[int, int], ...] = ()  # likewise, those of one row, with their itemsizes

    def takes(self, tile: Tile) -> bool:
        """A box must not reach into the next tile."""
        return self.along == ALONG_ROWS or tile.columns % PANEL == 0 or tile.columns >= self.axes[0][0]

    def tensor_map(self, tile: Tile) -> TensorMap:
        sizes, (_, *steps) = zip(*self.axes, strict=True)
        box = PANEL, tile.columns if self.along == ALONG_ROWS else WARPGROUP_ROWS, 1
        return TensorMap(self.source, 2, sizes, tuple(steps), box, (1, 1, 1))

    def applied_to(self, gemm: GemmConfig) -> GemmConfig:
        column_bytes = sum(itemsize for _, itemsize in self.shared)
        return gemm._replace(stores_in_bulk=True, fetches=len(self.fetched), column_bytes=column_bytes)

    def tensor_maps(self, tile: Tile) -> list[TensorMap]:
        return [each.tensor_map(tile) for each in (self, *dict(self.fetched).values())]


def of(where: Space, result: View, operands: Sequence[View] = ()) -> BulkStore | None:
    if not (stored := _of_array(where, 0, result, RESULT)):
        return None

    def form(bulk: BulkStore | None) -> object:
        return bulk and (bulk.along, bulk.run, [size for size, _ in bulk.axes])

    fetched = [
        (array, found)
        for array, view in enumerate(operands, 1)
        if not view.scalar
        and (found := _of_array(where, array, view, address_count(array - 1)))
        and form(found) == form(stored)
    ]
    sizes = [(array, operands[array - 1].dtype.itemsize) for array in per_column(where, operands)]
    shared = [(array, size) for array, size in sizes if size < CHUNK and array not in dict(fetched)]
    return stored._replace(fetched=tuple(fetched[:_MOST_FETCHED]), shared=tuple(shared[:_MOST_SHARED]))


def _of_array(where: Space, array: int, view: View, slot: int) -> BulkStore | None:
    """The only sums that are no outputs may be those at the end of each run of rows."""
    counter, (columns, *outer), size = where.counter, where.columns, where.bounds.fields.sizes
    source = Source(slot, where.starts[array])
    rows = coalesce(LoopDim(extent, (steps[array], steps[counter])) for extent, steps in where.rows)
    if view.dtype.itemsize != 2 or outer or not 0 < len(rows) <= 2 or (view.alignment | source.start) % CHUNK:
        return None
    (run, (step, counted)), (runs, (run_step, also_counted)) = [*rows, LoopDim(1, (0, 0))][:2]
    across, groups = (columns.extent, columns.steps[array]), (where.groups.extent, where.groups.steps[array])
    in_runs = groups[0] == 1 and (runs == 1 or run % WARPGROUP_ROWS == 0)
    first = where.starts[counter] - where.bounds.fields.guards  # of the position that is bounded
    in_runs &= (counted, also_counted, columns.steps[counter], first) == (bool(size), 0, 0, 0)
    whole_run, others = divisor(round_up(run, WARPGROUP_ROWS)), (runs, run_step)
    if columns.steps[array] == 2 and runs == 1 and not size:
        found = BulkStore(ALONG_COLUMNS, source, (across, (run, step), groups), _ONE_RUN)
    elif columns.steps[array] == 2 and in_runs:
        found = BulkStore(ALONG_COLUMNS, source, (across, (size or run, step), others), whole_run)
    elif step == 2 and in_runs:
        found = BulkStore(ALONG_ROWS, source, ((size or run, 2), across, others), whole_run)
    else:
        return None
    return (
        found
        if found.tensor_map(Tile(0, 0, 0, 0, 0, 0)).if_possible() and len(where.bounds.grains) <= 1
        else None
    )
