"""Plans split-K: each split of the depth writes partial sums, which `split_k_kernel` then reduces."""

import math
from typing import NamedTuple

from numcol.core.axes import LoopDim, coalesce, contiguous_strides
from numcol.core.indexmath import ceil_div
from numcol.cuda.conv.epilogue import Space, Stored, access_to, finished, launch, space, target_records
from numcol.cuda.conv.records import VECTOR, SplitKHeader, Storing
from numcol.cuda.runtime.launch import CHUNK, Launch, Limits, check_short
from numcol.jit.arithmetic import OutputStage
from numcol.jit.tables import divisor
from numcol.ops.conv.plan import ConvPlan, Pass
from numcol.ops.program import WORKSPACE, aligned

_SPLITS_PER_THREAD = 16  # two rounds of the kernel's loads


def _with_sums(where: Space, start: int, *steps: int) -> Space:
    """Adds the partial sums as one more array, with `steps` along the rows, the columns and the groups."""
    pairs = zip((*where.rows, where.columns, where.groups), steps, strict=True)
    *rows, columns, groups = (LoopDim(dim.extent, (*dim.steps, step)) for dim, step in pairs)
    return Space((*where.starts, start), rows, columns, groups)


class Partials(NamedTuple):
    """Each split has its own sums in the workspace, which is the last array of both spaces."""

    plan: ConvPlan
    dims: Pass
    written: Space
    read: Space
    split_bytes: int

    @classmethod
    def beside(cls, plan: ConvPlan, dims: Pass, where: Space, start: int) -> "Partials":
        """One sum for each output, from `start` on, with the columns innermost."""
        itemsize = plan.product.accumulator.itemsize
        group, extents = where.columns.extent * itemsize, [dim.extent for dim in where.rows]
        rows = contiguous_strides(extents[::-1], group * where.groups.extent)[::-1]
        spread = _with_sums(where, start, *rows, itemsize, group)
        return cls(plan, dims, spread, spread, aligned(where.size * itemsize))

    @classmethod
    def of_gradient(cls, plan: ConvPlan, where: Space, start: int, channels: int, merge: int) -> "Partials":
        """With the rows innermost, of which a tap has `channels`. Of merged groups, only the diagonal blocks
        are read."""
        own, *taps = [dim.extent for dim in where.rows]
        itemsize = plan.product.accumulator.itemsize
        rows, filters, groups = channels * math.prod(taps), where.columns.extent, where.groups.extent
        steps = contiguous_strides([*taps[::-1], channels], itemsize)[::-1]
        group = (filters * rows + own * (merge > 1)) * itemsize
        written = Space(
            (start,), [LoopDim(rows, (itemsize,))], LoopDim(filters * merge, (rows * itemsize,)),
            LoopDim(groups // merge, (group * merge,)),
        )  # fmt: skip
        read = _with_sums(where, start, *steps, rows * itemsize, group)
        return cls(plan, plan.passes[0], written, read, aligned(groups * group))

    def stored(self, lanes: int, first_split: int = 0, strip: int = 0) -> Stored:
        where, dtype = self.written, self.plan.product.accumulator
        where = where._replace(starts=(where.starts[-1] + first_split * self.split_bytes,))
        storing = Storing(
            OutputStage(dtype, dtype), lanes, (access_to(where, -1, dtype.itemsize, CHUNK, lanes),)
        )
        return storing, target_records(where, [-1], WORKSPACE, self.split_bytes, strip)

    def reduction(self, splits: int, recomputes: bool, limits: Limits) -> Launch:
        """With 0 splits, it stores the epilogue of zero."""
        spread, itemsize = self.read, self.plan.product.accumulator.itemsize
        dims = [*spread.rows, spread.columns, spread.groups]
        if not recomputes:  # the general algorithm's counters would prevent coalescing
            dims = [LoopDim(extent, (*steps[:-3], 0, 0, steps[-1])) for extent, steps in dims]
        if not splits:
            dims = [LoopDim(extent, (*steps[:-1], 0)) for extent, steps in dims]
        single = LoopDim(1, (0,) * len(spread.starts))
        dims.sort(key=lambda dim: (dim.steps[-1], abs(dim.steps[0])))
        columns, *rows = coalesce(dims) or [single]
        where = Space(spread.starts, rows or [single], columns, single)
        lanes = CHUNK // itemsize
        misaligned = splits and access_to(where, -1, itemsize, CHUNK, lanes) != VECTOR
        lanes = 1 if columns.extent % lanes or misaligned else lanes
        items, threads = where.size // lanes, limits.threads // 2
        check_short(where.size)
        ways = min(threads // 4, 1 << (max(1, splits // _SPLITS_PER_THREAD) - 1).bit_length())
        storing, records = finished(self.plan, self.dims, where, lanes, recomputes, more=[-1])
        target, row_steps = records.pop()
        vectors, width = divisor(where.columns.extent // lanes), threads // ways
        header = SplitKHeader(items, vectors, divisor(width), ways, splits)
        records += [header, target._replace(split_step=self.split_bytes), row_steps]
        blocks = ceil_div(items, width)
        return launch(".conv.split_k_kernel", (storing,), records, blocks, threads, threads * CHUNK)


def filled(plan: ConvPlan, dims: Pass, limits: Limits) -> Launch:
    """For a pass without taps."""
    return Partials.beside(plan, dims, space(plan, dims), 0).reduction(0, False, limits)
