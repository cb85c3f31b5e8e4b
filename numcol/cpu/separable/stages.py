"""Plans one stage of a filter: how its blocks lie, what it stages, and where it writes."""

import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from numcol.core.dtypes import FLOAT32
from numcol.core.indexmath import CONSTANT, ceil_div, round_up
from numcol.core.window import MAX_LENGTH
from numcol.cpu.conv.common import elementwise, vectors
from numcol.cpu.conv.common.elementwise import Conversion
from numcol.cpu.conv.common.schedule import dense_steps
from numcol.cpu.separable import kernel, microkernel
from numcol.cpu.separable.chunks import PLAIN_TERMS, Grouping, TapDim, chunks_of
from numcol.cpu.separable.microkernel import BLOCK, Loop, Record, Variant
from numcol.cpu.separable.problem import LINE, PLANES, ROWS, Dim, Problem
from numcol.cpu.separable.table import Place, Table
from numcol.cpu.separable.tiling import Tiling
from numcol.jit import host, tables
from numcol.ops.program import IMAGE

_GROUP_BYTES = 16 << 10  # where it is free to choose, a group's pixels stay in the first-level cache
_UNSHARED = 1.5  # the time of taps that each load their own pixels, over that of chunks
_SHORT_COLUMN = 24  # rows that a block reads. From more, blocks go down a column, whose lines stay cached
_SET_PERIOD, _FREE_WAYS = 4096, 4  # of the first-level cache: lines so far apart share a set
_FOLDS = host.IS_AMD  # others add in the units that multiply, so folding saves them nothing
_LEAST_FOLDED = 64  # taps down a column. Along the line, the unaligned loads take the time either way
_CHANNEL = 3


class _Blocks(NamedTuple):
    """How a block's vectors lie: in rows of their own, or along the line."""

    rows: int
    columns: int  # vectors from each to the next, along the line
    shared: bool  # whether that is the distance between the taps of a chunk


class StagePlanner:
    def __init__(self, problem: Problem, tiling: Tiling, index: int) -> None:
        self.problem, self.tiling, self.index, stages = problem, tiling, index, problem.stages
        self.dtype, self.channels = problem.product.accumulator, problem.channels.size
        self.lanes, self.itemsize = vectors.lanes_of(self.dtype), self.dtype.itemsize
        self.waiting = [at for axes in stages[index + 1 :] for at in axes]
        # The window of this stage alone.
        self.dims = [dim if at in stages[index] else Dim(0, 0, ()) for at, dim in enumerate(problem.dims)]
        self.rows = PLANES if self.dims[PLANES].kernel > 1 == self.dims[ROWS].kernel else ROWS
        self.order = PLANES + ROWS - self.rows, self.rows, LINE
        self.along = self.rows if self.dims[self.rows].kernel > 1 else LINE  # of the chunks
        self.taps = math.prod(dim.kernel for dim in self.dims)
        self.is_tall = self.dims[self.rows].reach(BLOCK) > _SHORT_COLUMN
        self.is_column = self.along != LINE and self.taps == self.dims[self.along].kernel
        self.least, self.most = self._outputs(tiling.least), self._outputs(tiling.most)
        self.blocks = min(self._ways(), key=self._cost)
        self.block = self.lanes if self.blocks.rows > 1 else self.lanes * self.blocks.columns * BLOCK
        self.fits = (
            self.least[self.rows] >= self.blocks.rows and self.least[LINE] * self.channels >= self.block
        )
        self.group = self._group()

    def _growth(self, at: int) -> tuple[int, int]:
        """The stage has count * scale + extra outputs along an axis of so many windows."""
        dim = self.problem.dims[at]
        if at not in self.waiting:
            return 1, 0
        return (0, dim.size) if self.tiling.pads_late[at] else (dim.stride, dim.span - dim.stride)

    def _outputs(self, windows: Sequence[int]) -> list[int]:
        return [
            count * scale + extra
            for count, (scale, extra) in zip(windows, map(self._growth, range(3)), strict=True)
        ]

    @property
    def _period(self) -> int:
        """Of the taps that share their loads."""
        dim = self.dims[self.along]
        if self.along == LINE:
            return self.lanes * dim.stride
        return dim.kernel if dim.stride % dim.dilation else dim.stride // dim.dilation

    def _ways(self) -> list[_Blocks]:
        along_line, columns = self.along == LINE, self.channels * self.dims[LINE].dilation
        ways = [_Blocks(1, 1, False), _Blocks(BLOCK, 1, not along_line)]
        return ways + [_Blocks(1, columns, True)] * along_line

    def _cost(self, blocks: _Blocks) -> float:
        numbers = self.lanes * blocks.columns * BLOCK // blocks.rows
        outputs = round_up(self.least[self.rows], blocks.rows) * round_up(
            self.least[LINE] * self.channels, numbers
        )
        return outputs * (1 if blocks.shared and self.dims[self.along].kernel > self._period else _UNSHARED)

    def _group(self) -> list[int]:
        """Along an axis with taps, or with blocks, it is the whole tile."""
        group, planes = list(self.most), self.order[0]
        room = _GROUP_BYTES // (self.dims[LINE].reach(group[LINE]) * self.channels * self.itemsize)
        if self.along == LINE and self.blocks.rows == 1:
            group[self.rows] = min(max(room, 1), group[self.rows])
        if self.dims[planes].kernel == 1:
            group[planes] = min(max(room // self.dims[self.rows].reach(group[self.rows]), 1), group[planes])
        return group

    def _with_overrun(self, outputs: Sequence[int]) -> list[int]:
        shape = list(outputs)
        shape[self.rows] = max(shape[self.rows], self.blocks.rows)
        shape[LINE] = max(shape[LINE], ceil_div(self.block, self.channels))
        return shape

    def scratch_target(self, table: Table, whole: bool) -> Place:
        """For the tile, or for one group."""
        shape = self._with_overrun(self.most if whole else self.group)
        return table.array(shape, (PLANES, ROWS) if whole else self.order[:2], self.channels, self.itemsize)

    def can_address(self, place: Place, dtype: np.dtype) -> bool:
        """Whether blocks stay within an array, and find their vectors whole."""
        dense = self.channels * dtype.itemsize, dtype.itemsize * (self.channels > 1)
        return self.fits and (place.steps[LINE], place.steps[_CHANNEL] * (self.channels > 1)) == dense

    def _way(
        self,
        table: Table,
        variant: Variant,
        source: Place,
        phase_step: int,
        target: Place,
        weights: Sequence[int],
    ) -> kernel.Way:
        blocks, (planes, rows, _), dims = self.blocks, self.order, self.dims
        taps = [
            TapDim(dims[at].kernel, dims[at].dilation, source.steps[at], weights[at]) for at in self.order
        ]
        taps[LINE] = taps[LINE]._replace(phases=dims[LINE].stride, phase_step=phase_step)
        along = self.order.index(self.along)
        plain = chunks_of(
            taps, grouping := Grouping(along, self._period, blocks.shared, variant.has_sections, False)
        )
        chunks = plain, chunks_of(taps, grouping._replace(folded=True)) if variant.folds else plain
        table.kept += chunks

        outer, across = (
            Loop(kernel.FIRST_LENGTH + index, block, target.steps[at], source.steps[at] * dims[at].stride)
            for index, (at, block) in enumerate([(planes, 1), (rows, blocks.rows)])
        )
        line = Loop(kernel.FIRST_LENGTH + LINE, self.block, variant.target.itemsize, self.itemsize)
        stepped, count = (across, 1) if blocks.rows > 1 else (line, blocks.columns * self.lanes)
        pitches = count * stepped.source_step, count * stepped.target_step, weights[self.along] * self._period
        sections = [word for each in chunks for word in (each.sections.ctypes.data, each.section_count)]
        loops = (outer, line, across) if self.is_tall else (outer, across, line)
        record, _ = table.add(Record._make((*pitches, blocks.columns, *sections, self.taps)), *loops)
        return kernel.Way(microkernel.kernel(variant).address, record)

    def _reads_in_place(self, source: Place, how: Conversion) -> bool:
        """A block's rows in the image must not crowd into a few sets of the cache."""
        rows = self.dims[self.rows].reach(self.blocks.rows)
        crowded = rows * math.gcd(source.steps[self.rows], _SET_PERIOD) > _FREE_WAYS * _SET_PERIOD
        if self.dims[LINE].stride > 1 or (source.buffer == IMAGE and (self.is_tall or crowded)):
            return False
        return how.only_copies and self.can_address(source, self.dtype)

    def _stage_dim(self, at: int, places: Sequence[Place]) -> kernel.StageDim:
        dim, own, late = self.problem.dims[at], self.dims[at], self.tiling.pads_late[at]
        # The first stage takes all the padding that does not wait. Later ones find it among their pixels.
        pads = own is dim if late else self.index == 0
        start, bounds = (
            ((dim.stride, dim.before), (dim.size, dim.border)) if pads else ((0, 0), (MAX_LENGTH, CONSTANT))
        )
        steps = (place.steps[at] for place in places)
        return kernel.StageDim._make(
            (at, *start, *self._growth(at), own.stride, own.span, *bounds, *steps, self.group[at])
        )

    def stage(
        self, table: Table, source: Place, target: Place, dtype: np.dtype, finishes: bool
    ) -> kernel.Stage:
        """`dtype` is the target's."""
        product, line, is_first = self.problem.product, self.dims[LINE], source.buffer == IMAGE
        how = (
            Conversion(product.image, self.dtype, product.rounding)
            if is_first
            else Conversion(self.dtype, self.dtype)
        )
        *reaches, _ = map(Dim.reach, self.dims, outputs := self._with_overrun(self.group))
        phase = outputs[LINE] + (line.span - 1) // line.stride
        staged = table.array([*reaches, phase * line.stride], self.order[:2], self.channels, self.itemsize)
        cleared = 1 if self.fits else (table.scratch_bytes - staged.offset) // self.itemsize
        phase_step = phase * staged.steps[LINE]

        kernels, order = [dim.kernel for dim in self.dims], sorted(range(3), key=lambda at: at != self.along)
        weight_steps, size = dense_steps(kernels, order, self.itemsize)
        loops = [(kernels[at], weight_steps[at], self.dims[at].weight_step) for at in order]
        folds = _FOLDS and self.dtype.kind == "f" and self.is_column and self.taps >= _LEAST_FOLDED
        variant = Variant(self.dtype, self.dtype == FLOAT32 and self.taps > PLAIN_TERMS, folds, dtype)
        in_place = kernel.Way()
        if self._reads_in_place(source, how):
            in_place = self._way(table, variant, source, 0, target, weight_steps)
        return kernel.Stage._make((
            *(self._stage_dim(at, (source, staged, target)) for at in self.order),
            source.steps[_CHANNEL], phase_step, *source[:2], *target[:2], staged.offset, cleared,
            elementwise.converter(how).address,
            table.add(tables.element_words(self.problem.pad if is_first else bytes(8)))[0],
            self._way(table, variant, staged, phase_step, target, weight_steps), in_place,
            ceil_div(self.block, self.channels), finishes,
            elementwise.converter(Conversion(product.weight, self.dtype, product.rounding)).address,
            table.add(*loops)[0], sum(dim.first_weight for dim in self.dims), table.allocate(size),
        ))  # fmt: skip
