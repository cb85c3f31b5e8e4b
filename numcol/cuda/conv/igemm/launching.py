"""What both implicit GEMMs share: their factors, the rules for TMA and staging, and their launch.

Tensor cores want whole chunks of channels, in their own dtype. Any other image is *staged*, copied into that
form, if it is read often enough; else the kernel gathers its elements.
"""

import math
from typing import Any, NamedTuple

from numcol.core.axes import LoopDim, contiguous_strides
from numcol.core.indexmath import CONSTANT, ceil_div, reach
from numcol.cuda.conv import epilogue
from numcol.cuda.conv.epilogue import Stored
from numcol.cuda.conv.igemm import tensor_maps
from numcol.cuda.conv.igemm.heuristics import Problem
from numcol.cuda.conv.igemm.tensor_maps import LOADER_THREADS, MAP_WORDS, TensorMap
from numcol.cuda.conv.packing import Job, Strided, dimensions, spatial_axes
from numcol.cuda.conv.records import (
    LINE,
    SIMT,
    SLICE,
    WGMMA,
    GemmConfig,
    Grid,
    Loading,
    Matrix,
    Side,
    Source,
    SpatialDim,
)
from numcol.cuda.runtime.launch import CHUNK, INDEX_LIMIT, Launch, check_short
from numcol.jit.scalars import Conversion
from numcol.jit.tables import divisor
from numcol.ops.conv.plan import Pass, View
from numcol.ops.program import WORKSPACE

_STAGING_READS = 2  # a pixel that is read more often than this is cheaper to stage than to gather
_USUAL_TILE = 128  # rows or columns, for that estimate
_LEAST_RING = 3  # stages, to hide the latency of loads
_LONG_TILE = 128 * 8  # rows times steps, beyond which an early start lets blocks drift apart
_BARRIER_BYTES = 16  # for each stage
LEAST_ROOM = 1 << 16  # bytes of workspace that any call may take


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


class Loaded(NamedTuple):
    loading: Loading
    records: list[Any]
    tensor_map: TensorMap | None = None


def total_bytes(*views: View) -> int:
    return sum(view.size * view.dtype.itemsize for view in views)


def _ring(gemm: GemmConfig, steps: int, splits: int) -> tuple[int, int]:
    """`Grid.ring` and `Grid.lap`. If the ring holds a tile's steps a whole number of times, the weights stay
    resident. Small ones must, or all blocks would load them from the same few slices of the L2 cache."""
    stages = gemm.tile.stages
    ring = stages - stages % steps
    stay = splits == 1 and not gemm.transposed and ring >= min(stages, _LEAST_RING)
    return (ring, ring) if stay else (stages, INDEX_LIMIT)


def launch(
    gemm: GemmConfig, problem: Problem, splits: int, image: Loaded, weight: Loaded, stored: Stored
) -> Launch:
    (storing, records), tile, steps = stored, gemm.tile, ceil_div(problem.depth, gemm.depth)
    counts = ceil_div(problem.columns, tile.columns), ceil_div(problem.rows, tile.rows), problem.groups
    tiles, shared = math.prod(counts) * splits, tile.stages * gemm.stage_bytes
    check_short(tiles)
    columns, rows, groups = map(divisor, counts)
    grid = Grid(tiles, columns, rows, groups, steps, ceil_div(steps, splits), *_ring(gemm, steps, splits))
    records = [records, grid, image.records, weight.records]
    if not (image.tensor_map and weight.tensor_map):
        constants = gemm, image.loading, weight.loading, storing
        return epilogue.launch(
            ".conv.igemm.multistage_kernel", constants, records, tiles, tile.threads, shared
        )
    made = epilogue.launch(
        ".conv.igemm.tma_kernel", (gemm, image.loading.rank, storing), records, tiles,
        tile.threads + LOADER_THREADS, shared + tile.stages * _BARRIER_BYTES,
    )  # fmt: skip
    variant = made.variant._replace(table_words=tensor_maps.maps_at(made.variant.table_words) + 2 * MAP_WORDS)
    # Neighbouring blocks load the same rows, and find them cached only if they keep in step.
    early = counts[0] == 1 or tile.rows * steps <= _LONG_TILE * splits
    return made._replace(variant=variant, waves=1, early=early, maps=(image.tensor_map, weight.tensor_map))


def _box_width(image: Factor, gemm: GemmConfig, dims: Pass) -> int:
    """TMA's time for a box does not depend on its width. A box that passes the last channel is filled with
    zeros, unless another group's channels follow."""
    _, groups, channels, *_ = image.view.shape
    size = channels * image.view.dtype.itemsize
    box_bytes = math.gcd(size, LINE)
    if groups > 1 or gemm.transposed:
        return box_bytes
    if all(dim.kernel == 1 for dim in dims) or (gemm.tf32x3 and 2 * size >= LINE):
        return LINE
    return box_bytes if box_bytes >= SLICE or size < SLICE else 2 * SLICE


def tma_box_bytes(image: Factor, gemm: GemmConfig, dims: Pass, border: int) -> int:
    """The bytes of a window's channels in one TMA box; 0 if TMA cannot load the image."""
    box_bytes = _box_width(image, gemm, dims)
    narrow = box_bytes < (LINE if gemm.transposed else SLICE)
    if gemm.op_class != WGMMA or image.gathers or border != CONSTANT or narrow:
        return 0
    return box_bytes if tensor_maps.windows(image.view, image.source, dims, box_bytes, 1) else 0


def windows_of(image: Factor, gemm: GemmConfig, dims: Pass, border: int, by_tma: bool) -> Loaded:
    windows, taps = image.window_sides(dims, by_tma)
    records = [image.header(by_tma), (taps, windows) if gemm.transposed else (windows, taps)]
    count = gemm.depth if gemm.transposed else gemm.lines
    described = tensor_maps.windows(image.view, image.source, dims, gemm.box_bytes, count) if by_tma else None
    return Loaded(Loading(image.conversion, len(dims), border, image.gathers), records, described)


def wants_staging(factor: Factor, gemm: GemmConfig, taps: float, across: int) -> bool:
    """Each pixel is read by `taps` taps, for each tile of the other factor's `across` rows or columns."""
    if taps * ceil_div(across, _USUAL_TILE) <= _STAGING_READS or 0 in factor.view.shape or not factor.gathers:
        return False
    if (gemm.tf32x3 or gemm.op_class == SIMT) and 4 * factor.zeros > factor.view.shape[2]:
        return False  # multiplying the zeros would cost more
    loaded = factor.staged(0)[0].gathers
    return not loaded or loaded > factor.gathers


def slice_length(batch: int, staged_bytes: int, room: int) -> int:
    """How many images to stage at a time within `room` bytes; 0 if not even one fits."""
    most = min(batch, max(room, LEAST_ROOM) * batch // max(staged_bytes, 1))
    return most and ceil_div(batch, ceil_div(batch, most))
