"""A factor of the implicit GEMM as a kernel finds it: in place, or *staged* in a channels-last copy."""

import math
from typing import Any, NamedTuple

from numcol.core.axes import LoopDim, contiguous_strides
from numcol.core.indexmath import reach
from numcol.cuda.conv.packing import Job, Strided, dimensions, spatial_axes
from numcol.cuda.conv.records import Matrix, Side, Source, SpatialDim
from numcol.cuda.runtime.launch import CHUNK, check_short
from numcol.jit.scalars import Conversion
from numcol.jit.tables import divisor
from numcol.ops.conv.plan import Pass, View
from numcol.ops.program import WORKSPACE


class Factor(NamedTuple):
    """An image, or the gradient of a result: (batch, groups, channels, *pixels)."""

    view: View
    source: Source
    conversion: Conversion
    beyond: int = 0  # channels past the last that each tap counts, for which TMA loads zeros

    def _matrix(self) -> Strided:
        rows, columns = dimensions(self.view, *spatial_axes(self.view), 0), dimensions(self.view, 2, 1)
        return Strided(self.source, self.view.alignment, rows, columns)

    @property
    def gathers(self) -> int:
        """How many neighbouring channels one load can take; 0 if whole chunks can be copied as they are."""
        view, most = self.view, CHUNK // self.conversion.target.itemsize
        count = math.gcd(view.shape[2], most)
        while count > 1 and not self._matrix().in_vectors(view.dtype.itemsize, count):
            count //= 2
        return 0 if count == most and self.conversion.copies else count

    @property
    def zeros(self) -> int:
        """The channels that staging adds: to fill whole chunks, or a half or a quarter of one."""
        channels, most = self.view.shape[2], CHUNK // self.conversion.target.itemsize
        return -channels % min(most, 1 << (channels - 1).bit_length())

    def some_images(self, first: int, count: int) -> "Factor":
        view, source = self.view, self.source
        view = view._replace(shape=(min(count, view.shape[0] - first), *view.shape[1:]))
        return Factor(view, source._replace(start=source.start + first * view.strides[0]), self.conversion)

    def staged(self, start: int) -> tuple["Factor", Job]:
        """Its copy in the workspace, and the job that makes it."""
        batch, groups, channels, *sizes = self.view.shape
        dtype, matrix, channels = self.conversion.target, self._matrix(), channels + self.zeros
        step, *pixel_steps, group_step, channel_step = contiguous_strides(
            (batch, *sizes, groups, channels), dtype.itemsize
        )
        view = View((batch, groups, channels, *sizes), (step, group_step, channel_step, *pixel_steps), dtype)
        rows, columns = matrix.rows, [matrix.columns[0]._replace(extent=channels), matrix.columns[1]]
        if groups * group_step % CHUNK:  # rows would be padded to whole chunks, so copy all as one row
            rows, columns = [LoopDim(1, (0, 0))], columns + rows
        matrix = matrix._replace(rows=rows, columns=columns, zeros=self.zeros)
        job = Job(matrix, Source(WORKSPACE, start), dtype.itemsize, matrix.shape[0])
        return Factor(view, job.target, Conversion(dtype, dtype)), job

    def window_sides(self, dims: Pass, as_coordinates: bool) -> tuple[list[Any], list[Any]]:
        """The records for the windows, and for the taps and channels. TMA wants coordinates, not bytes."""
        (batch, _, channels, *sizes), steps = self.view.shape, self.view.strides
        batch_step, channel_step = (1, 1) if as_coordinates else (steps[0], steps[2])
        channels += self.beyond
        windows, taps, rows, depth = [], [], batch, channels
        for dim, size, step in zip(dims[::-1], sizes[::-1], steps[:2:-1], strict=True):
            check_short(size, dim.before, reach(dim.windows, dim.kernel, dim.stride, dim.dilation), step // 2)
            windows.append(SpatialDim(divisor(dim.windows), dim.stride, -dim.before, size, step))
            taps.append(SpatialDim(divisor(dim.kernel), dim.dilation, 0, size, step))
            rows, depth = rows * dim.windows, depth * dim.kernel
        check_short(rows, depth, channel_step // 2)
        return (
            [Side(rows, divisor(1), 0, batch_step), windows],
            [Side(depth, divisor(channels), channel_step, 0), taps],
        )

    def header(self, as_coordinates: bool) -> Matrix:
        (_, _, channels, *sizes), steps = self.view.shape, self.view.strides
        # Neighbouring threads take windows where those are nearer in memory than a line's chunks.
        nearer = (size > 1 and abs(step) < abs(steps[2]) for size, step in zip(sizes, steps[3:], strict=True))
        down = channels * self.conversion.target.itemsize < CHUNK or any(nearer)
        return Matrix(self.source, channels if as_coordinates else steps[1], down)


def plain_side(*dims: LoopDim) -> Side:
    """Of one or two dimensions, the inner first."""
    (inner, (inner_step, *_)), (outer, (outer_step, *_)) = (LoopDim(1, (0,)), *dims)[-2:]
    check_short(inner * outer, inner_step // 2)
    return Side(inner * outer, divisor(inner), inner_step, outer_step)
