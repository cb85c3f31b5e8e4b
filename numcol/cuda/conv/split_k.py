"""Plans split-K: each split of the depth writes partial sums, which `split_k_kernel` then reduces."""

import math
from collections.abc import Sequence
from typing import NamedTuple

from numcol.core.axes import LoopDim, coalesce, contiguous_strides
from numcol.core.indexmath import ceil_div, round_up
from numcol.cuda.conv import space
from numcol.cuda.conv.epilogue import Stored, access_to, finished, launch, target_records
from numcol.cuda.conv.records import VECTOR, SplitKHeader, Storing
from numcol.cuda.conv.space import Space
from numcol.cuda.runtime.launch import CHUNK, Launch, Limits, check_short
from numcol.jit.arithmetic import OutputStage
from numcol.jit.tables import divisor
from numcol.ops.conv.plan import ConvPlan, Pass
from numcol.ops.program import WORKSPACE, aligned

_LOADS = 8  # that a thread has under way at once. It takes one such round, or two where threads are plenty
_MOST_NEAR_ROWS = 32


def _with_sums(where: Space, start: int, steps: Sequence[int]) -> Space:
    """Adds the partial sums as one more array, with `steps` along the dimensions."""
    dims = [LoopDim(dim.extent, (*dim.steps, step)) for dim, step in zip(where.dims, steps, strict=True)]
    return where.with_dims(dims)._replace(starts=(*where.starts, start))


def _dense_steps(extents: Sequence[int], itemsize: int) -> tuple[int, ...]:
    """Innermost first."""
    return contiguous_strides(extents[::-1], itemsize)[::-1]


class Partials(NamedTuple):
    """Each split has its own sums in the workspace, which is the last array of both spaces."""

    plan: ConvPlan
    dims: Pass
    written: Space
    read: Space
    split_bytes: int

    @classmethod
    def beside(
        cls, plan: ConvPlan, dims: Pass, where: Space, start: int, rows_first: bool = False
    ) -> "Partials":
        """A sum for each output, from `start` on. The columns are innermost, unless `rows_first`."""
        itemsize, count = plan.product.accumulator.itemsize, len(where.rows)
        extents, turn = [dim.extent for dim in where.dims], 0 if rows_first else count
        steps = _dense_steps(extents[turn:] + extents[:turn], itemsize)
        steps = steps[len(steps) - turn :] + steps[: len(steps) - turn]
        *rows, column, groups = (LoopDim(extents[at], (steps[at],)) for at in (*range(count + 1), -1))
        written = Space((start,), rows, [column._replace(extent=where.column_count)], groups)
        return cls(plan, dims, written, _with_sums(where, start, steps), aligned(where.size * itemsize))

    @classmethod
    def of_gradient(
        cls, plan: ConvPlan, where: Space, start: int, channels: int, merge: int, shared: int
    ) -> "Partials":
        """With the rows innermost, of which a tap has `channels`. The taps of the last axis come in runs of
        so many as are `shared`. Of merged groups, only the diagonal blocks are read."""
        own, *taps = [dim.extent for dim in where.rows]
        taps[0] = round_up(taps[0], shared)
        itemsize = plan.product.accumulator.itemsize
        rows, filters, groups = channels * math.prod(taps), where.column_count, where.groups.extent
        group, tap = (filters * rows + own * (merge > 1)) * itemsize, channels * itemsize
        runs = [(shared, tap), (channels, itemsize), (math.prod(taps) // shared, shared * tap)]
        written = Space(
            (start,), [LoopDim(extent, (step,)) for extent, step in runs],
            [LoopDim(filters * merge, (rows * itemsize,))], LoopDim(groups // merge, (group * merge,)),
        )  # fmt: skip
        read = _with_sums(where, start, [*_dense_steps([channels, *taps], itemsize), rows * itemsize, group])
        return cls(plan, plan.passes[0], written, read, aligned(groups * group))

    def stored(self, lanes: int, first_split: int = 0, strip: int = 0) -> Stored:
        where, dtype = self.written, self.plan.product.accumulator
        where = where._replace(starts=(where.starts[-1] + first_split * self.split_bytes,))
        access = (access_to(where, -1, dtype.itemsize, CHUNK, lanes),)
        storing = Storing(OutputStage(dtype, dtype), lanes, access)
        return storing, target_records(where, [-1], WORKSPACE, self.split_bytes, strip)

    def _read_in_order(self, splits: int, recomputes: bool) -> Space:
        """With the columns along the partial sums, or if there are none, along the result."""
        where = self.read
        dims = (where if recomputes else where.without_counters()).dims
        if not splits:
            dims = [LoopDim(extent, (*steps[:-1], 0)) for extent, steps in dims]
        dims.sort(key=lambda dim: (dim.steps[-1], abs(dim.steps[0])))
        single = LoopDim(1, (0,) * len(where.starts))
        columns, *rows = coalesce(dims) or [single]
        return where._replace(rows=rows or [single], columns=[columns], groups=single)

    def reduction(self, splits: int, recomputes: bool, limits: Limits) -> Launch:
        """With 0 splits, it stores the epilogue of zero."""
        where, itemsize = self._read_in_order(splits, recomputes), self.plan.product.accumulator.itemsize
        lanes = CHUNK // (itemsize if splits else max(self.plan.result.dtype.itemsize, itemsize // 2))
        misaligned = splits and access_to(where, -1, itemsize, CHUNK, lanes) != VECTOR
        lanes = 1 if misaligned else math.gcd(lanes, where.run(where.columns[0]))
        items, threads = where.size // lanes, limits.threads // 2
        check_short(where.size)
        is_busy = items * splits > _LOADS * limits.multiprocessors * limits.threads * 2
        ways = min(
            threads // 4,
            1 << (max(1, splits // (2 * _LOADS) if is_busy else ceil_div(splits, _LOADS)) - 1).bit_length(),
        )
        # Neighbouring threads take the few rows that lie between one column and the next in the result.
        step = abs(where.columns[0].steps[0])
        near = [dim for dim in where.rows if abs(dim.steps[0]) < step]
        near_rows = math.prod(dim.extent for dim in near)
        if ways == 1 and near_rows <= _MOST_NEAR_ROWS:
            where = where._replace(rows=near + [dim for dim in where.rows if abs(dim.steps[0]) >= step])
        else:
            near_rows = 1
        storing, records = finished(self.plan, self.dims, where, lanes, recomputes, more=[-1])
        target, steps = records.pop()
        vectors, width = divisor(where.column_count // lanes), threads // ways
        header = SplitKHeader(items, divisor(near_rows), vectors, divisor(width), ways, splits)
        records += [header, target._replace(split_step=self.split_bytes), steps]
        blocks = ceil_div(items, width)
        return launch(".conv.split_k_kernel", (storing,), records, blocks, threads, threads * CHUNK)


def filled(plan: ConvPlan, dims: Pass, limits: Limits) -> Launch:
    """For a pass without taps."""
    return Partials.beside(plan, dims, space.of_pass(plan, dims), 0).reduction(0, False, limits)
