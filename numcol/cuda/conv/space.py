"""The sums of a kernel, as rows, columns and groups, and where each belongs in the arrays."""

import math
from collections.abc import Mapping, Sequence
from typing import NamedTuple

from numcol.core.axes import LoopDim
from numcol.cuda.conv.bounds import Bounds
from numcol.cuda.runtime.launch import CHUNK, check_short
from numcol.ops.conv.plan import ConvPlan, Pass


class Space(NamedTuple):
    """Its steps are in the result, the operands, the counter of its `bounds`, and `Storing.recompute`'s two.
    Partial sums may follow."""

    starts: tuple[int, ...]
    rows: list[LoopDim]  # innermost first, as are the columns
    columns: list[LoopDim]
    groups: LoopDim
    counter: int = 0  # which of the arrays that of the `bounds` is
    bounds: Bounds = Bounds()  # sums outside them are no outputs

    @property
    def dims(self) -> list[LoopDim]:
        return [*self.rows, *self.columns, self.groups]

    def with_dims(self, dims: Sequence[LoopDim]) -> "Space":
        *others, groups = dims
        return self._replace(rows=others[: len(self.rows)], columns=others[len(self.rows) :], groups=groups)

    @property
    def row_count(self) -> int:
        return math.prod(dim.extent for dim in self.rows)

    @property
    def column_count(self) -> int:
        return math.prod(dim.extent for dim in self.columns)

    @property
    def size(self) -> int:
        return self.row_count * self.column_count * self.groups.extent

    def cropped(self, first: int, size: int, steps: Mapping[int, int]) -> "Space":
        """To where a position lies in `range(size)`. It moves by `steps` along some of the `dims`."""
        dims, at = self.dims, self.counter
        bounds, unit = self.bounds.plus(
            first, size, [(dims[dim].extent, step) for dim, step in steps.items()]
        )
        for dim, step in steps.items():
            extent, old = dims[dim]
            dims[dim] = LoopDim(extent, (*old[:at], old[at] + step * unit, *old[at + 1 :]))
        starts = *self.starts[:at], bounds.start, *self.starts[at + 1 :]
        return self.with_dims(dims)._replace(starts=starts, bounds=bounds)

    def lengthened(self, dim: int, extent: int) -> "Space":
        """With sums that are no outputs at the end of one of the `dims`."""
        dims = self.dims
        size, dims[dim] = dims[dim].extent, dims[dim]._replace(extent=extent)
        return self.with_dims(dims).cropped(0, size, {dim: 1})

    def without_counters(self) -> "Space":
        """Those of `Storing.recompute` keep dimensions from coalescing."""
        at = self.counter + 1
        return self.with_dims(
            [LoopDim(extent, (*steps[:at], 0, 0, *steps[at + 2 :])) for extent, steps in self.dims]
        )

    def run(self, dim: LoopDim) -> int:
        """How many aligned neighbours along a dimension are all outputs, or all none."""
        return self.bounds.run(dim.extent, dim.steps[self.counter] if self.bounds.grains else 0)

    def vector_length(
        self, array: int, itemsize: int, alignment: int, most: int, along: int | None = None
    ) -> int:
        """The neighbours along one of the `dims`, by default the innermost of the columns, that an aligned
        access to an array can take: a power of two up to `most`."""
        dims = self.dims
        dim = dims.pop(len(self.rows) if along is None else along)
        common = math.gcd(
            alignment, self.starts[array], *(each.steps[array] for each in dims if each.extent > 1)
        )
        aligned = most if common % CHUNK == 0 else max(common // itemsize, 1)
        return math.gcd(most, aligned, self.run(dim)) if dim.steps[array] == itemsize else 1


def of_pass(plan: ConvPlan, dims: Pass, batch_first: bool = False) -> Space:
    """The rows count the windows and then the batch, unless `batch_first`."""
    views, (batch, groups, filters) = (plan.result, *plan.operands), plan.result.shape[:3]

    def along(axis: int, extent: int, scale: int, *counters: int) -> LoopDim:
        return LoopDim(extent, (*(view.strides[axis] * scale for view in views), 0, *counters))

    rows, pixels = [], 1
    for axis, dim in reversed(list(enumerate(dims, 3))):
        rows.append(along(axis, dim.windows, dim.output_stride, pixels, 0))
        pixels *= dim.windows
    rows.insert(0 if batch_first else len(rows), along(0, batch, 1, pixels, 0))
    starts = [
        sum(c.first_output * step for c, step in zip(dims, view.strides[3:], strict=True)) for view in views
    ]
    check_short(pixels * batch, groups * filters)
    columns = [along(2, filters, 1, 0, 1)]
    return Space((*starts, 0, 0, 0), rows, columns, along(1, groups, 1, 0, filters), len(views))
