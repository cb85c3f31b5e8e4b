"""Plans the stores of a tile by TMA, which go on while the next tile is multiplied."""

from typing import NamedTuple

from numcol.core.axes import LoopDim, coalesce
from numcol.core.indexmath import round_up
from numcol.cuda.conv.igemm.tensor_maps import TensorMap
from numcol.cuda.conv.records import ALONG_COLUMNS, ALONG_ROWS, LINE, WARPGROUP_ROWS, Source, Tile
from numcol.cuda.conv.space import Space
from numcol.cuda.runtime.launch import CHUNK
from numcol.jit.tables import Divisor, divisor
from numcol.ops.conv.plan import View
from numcol.ops.program import RESULT

PANEL = LINE // 2  # 16-bit results in a line


class BulkStore(NamedTuple):
    """The result as three axes: columns, rows and groups; or a run of rows, columns, and the runs."""

    along: str
    start: int
    axes: tuple[tuple[int, int], ...]  # sizes and steps
    run: Divisor  # rows, with those past the result's size

    def takes(self, tile: Tile) -> bool:
        """A box must not reach into the next tile."""
        return self.along == ALONG_ROWS or tile.columns % PANEL == 0 or tile.columns >= self.axes[0][0]

    def tensor_map(self, tile: Tile) -> TensorMap:
        sizes, (_, *steps) = zip(*self.axes, strict=True)
        box = PANEL, tile.columns if self.along == ALONG_ROWS else WARPGROUP_ROWS, 1
        return TensorMap(Source(RESULT, self.start), 2, sizes, tuple(steps), box, (1, 1, 1))


def of(where: Space, result: View) -> BulkStore | None:
    """The only sums that are no outputs may be those at the end of each run of rows."""
    counter, (columns, *outer), size = where.counter, where.columns, where.bounds.fields.sizes
    rows = coalesce(LoopDim(extent, (steps[0], steps[counter])) for extent, steps in where.rows)
    if (
        result.dtype.itemsize != 2
        or outer
        or not 0 < len(rows) <= 2
        or (result.alignment | where.starts[0]) % CHUNK
    ):
        return None
    (run, (step, counted)), (runs, (run_step, also_counted)) = [*rows, LoopDim(1, (0, 0))][:2]
    across, groups = (columns.extent, columns.steps[0]), (where.groups.extent, where.groups.steps[0])
    if columns.steps[0] == 2 and runs == 1 and not size:
        found = BulkStore(ALONG_COLUMNS, where.starts[0], (across, (run, step), groups), divisor(run))
    elif (
        step == 2
        and groups[0] == 1
        and (runs == 1 or run % WARPGROUP_ROWS == 0)
        and (counted, also_counted) == (bool(size), 0)
    ):
        found = BulkStore(
            ALONG_ROWS,
            where.starts[0],
            ((size or run, 2), across, (runs, run_step)),
            divisor(round_up(run, WARPGROUP_ROWS)),
        )
    else:
        return None
    return (
        found
        if found.tensor_map(Tile(0, 0, 0, 0, 0, 0)).if_possible() and len(where.bounds.grains) <= 1
        else None
    )
