"""The weights of a forward GEMM, as a matrix with a row for each column: in place, where that can be."""

import math
from typing import NamedTuple

from numcol.core.axes import LoopDim
from numcol.core.indexmath import CONSTANT, ceil_div
from numcol.cuda.conv import packing
from numcol.cuda.conv.igemm.cells import FILTERS, Cells
from numcol.cuda.conv.igemm.factors import Loaded, gathers, panel_width, plain_side
from numcol.cuda.conv.igemm.tiled import Count, End, Middle, Tiled
from numcol.cuda.conv.packing import Strided
from numcol.cuda.conv.records import LINE, SLICE, Loading, Matrix, Source
from numcol.cuda.runtime.launch import CHUNK
from numcol.jit.scalars import Conversion
from numcol.ops.conv.plan import View
from numcol.ops.program import WEIGHT


class Filters(NamedTuple):
    weight: View
    cells: Cells  # its taps may go on past the kernel's
    merge: int  # groups that make one, with a block-diagonal matrix
    channels: int  # of a tap, with the zeros that follow them
    shared: int  # taps of the last axis that share a load of the image

    def matrix(self) -> Strided:
        """The rows end with the groups."""
        (groups, filters, channels, *sizes), (given, dims, order), merge = (
            self.weight.shape,
            self.cells,
            self.merge,
        )
        group_step, filter_step, channel_step, *steps = self.weight.strides
        rows: list[LoopDim] = []
        places = {}
        for axis in order:
            places[axis] = len(rows)
            if axis == FILTERS:
                rows += [LoopDim(filters, (filter_step, 0)), LoopDim(merge, (group_step, 0))]
            else:
                rows.append(LoopDim(given[axis].spacing, (-given[axis].tap_stride * steps[axis], 0)))
        rows.append(LoopDim(groups // merge, (group_step * merge, 0)))
        taps = [
            LoopDim(dim.kernel, (dim.tap_stride * step, 0)) for dim, step in zip(dims, steps, strict=True)
        ]
        columns = [LoopDim(channels, (channel_step, 0)), LoopDim(merge, (0, 0)), *taps[::-1]]
        matrix = Strided(packing.first_tap(self.weight, dims), self.weight.alignment, rows, columns)
        matrix = matrix.with_zeros(self.channels // merge - channels)
        matrix = matrix.cropped(0, 1, {places[FILTERS] + 1: 1, len(rows) + 1: -1})
        for axis, (dim, size) in enumerate(zip(dims, sizes, strict=True)):
            moves = {len(rows) + len(columns) - 1 - axis: dim.tap_stride}
            moves |= {places[axis]: -given[axis].tap_stride} if axis in places else {}
            matrix = matrix.cropped(dim.first_tap, size, moves)
        return matrix

    def _flat(self, matrix: Strided) -> tuple[Tiled, int] | None:
        """Where the rows and the depth are each evenly spaced."""
        (rows, *more_rows), (depth, *more_depth) = matrix.coalesced()
        # Zeros after the channels of a single tap are TMA's own.
        single = self.merge == self.cells.phases == math.prod(dim.kernel for dim in self.cells.dims) == 1
        if more_rows or more_depth or (matrix.bounds.grains and not single):
            return None
        size, groups = self.weight.shape[2] if single else depth.extent, matrix.rows[-1].extent
        itemsize = self.weight.dtype.itemsize
        if depth.steps[0] == itemsize:
            far = End(rows.extent, rows.steps[0], rows.extent, rows.extent // groups * (groups > 1))
            return self.dense(matrix.source, itemsize, size, far)._replace(alignment=matrix.alignment), 0
        if groups > 1 or self.shared > 1:
            return None
        near, far = End(rows.extent, rows.steps[0], rows.extent), End(size, depth.steps[0], depth.extent)
        return Tiled(matrix.source, matrix.alignment, near, far), panel_width(rows.extent * itemsize)

    def _by_taps(self) -> tuple[Tiled, int] | None:
        """With a coordinate for each axis of the taps, so that TMA supplies those which the kernel lacks."""
        (groups, filters, channels, *sizes), (given, dims, order) = self.weight.shape, self.cells
        (group_step, filter_step, channel_step, *steps), itemsize = (
            self.weight.strides,
            self.weight.dtype.itemsize,
        )
        transposed, middle = channel_step != itemsize, []
        for axis in reversed(range(len(dims))):
            dim, shared = dims[axis], self.shared if axis == len(dims) - 1 else 1
            taps = Count(dim.kernel // shared, dim.tap_stride * shared, dim.first_tap, dim.tap_stride)
            phases = Count(given[axis].spacing, -given[axis].tap_stride)
            if sizes[axis] > 1:
                middle.append(
                    Middle(sizes[axis], steps[axis], *((phases, taps) if transposed else (taps, phases)))
                )
        ends = End(channels, channel_step, self.channels), End(filters, filter_step, filters)
        near, far = ends[::-1] if transposed else ends
        width = math.gcd(filters * itemsize, LINE) if len(order) > 1 else panel_width(filters * itemsize)
        natural = order == (FILTERS, *sorted(order[1:], reverse=True)) and (transposed or len(order) == 1)
        if self.merge > 1 or not natural or width < SLICE:
            return None
        if groups > 1:
            if group_step != far.size * far.step or far.extent > far.size:
                return None
            far = far._replace(size=groups * far.size, group_step=far.size)
        return Tiled(Source(WEIGHT), self.weight.alignment, near, far, tuple(middle)), width * transposed

    def for_tma(self, matrix: Strided) -> tuple[Tiled, int] | None:
        """In place, with the width of its lines if it is transposed, and else 0."""
        itemsize = self.weight.dtype.itemsize
        for found in self._flat(matrix), self._by_taps():
            if found and found[0].if_possible(itemsize) and (itemsize == 2 or not found[1]):
                return found
        return None

    def dense(self, source: Source, itemsize: int, depth: int, rows: End) -> Tiled:
        """For weights whose taps follow each other, with the channels innermost."""
        near, shared = End(depth, itemsize, depth), self.channels * self.shared
        if self.shared > 1:
            near = near._replace(extent=self.channels, outer=Count(depth // shared, shared))
        return Tiled(source, CHUNK, near, rows)


def by_threads(matrix: Strided, conversion: Conversion) -> Loaded | None:
    """Of a matrix whose rows end with the groups."""
    *rows, groups = matrix.rows
    rows, depth = matrix._replace(rows=rows).coalesced()
    if matrix.bounds.grains or len(rows) > 2 or len(depth) > 2:
        return None
    header = Matrix(matrix.source, groups.steps[0], abs(rows[0].steps[0]) < abs(depth[0].steps[0]))
    loading = Loading(conversion, 0, CONSTANT, gathers(matrix._replace(columns=depth), conversion))
    return Loaded(loading, [header, plain_side(*rows), plain_side(*depth)])


def packed_matrix(job: packing.Job, groups: int) -> Strided:
    """With the zeros that complete a row's last chunk."""
    rows = job.matrix.shape[0] // groups
    dims = [LoopDim(rows, (job.pitch, 0)), LoopDim(groups, (rows * job.pitch, 0))]
    return Strided(job.target, CHUNK, dims, [LoopDim(ceil_div(job.pitch, job.itemsize), (job.itemsize, 0))])
