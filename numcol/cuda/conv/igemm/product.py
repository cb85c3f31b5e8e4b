"""One pass of a convolution as a GEMM: its rows, its depth, and where its weights come from."""

import math

from numcol.core.axes import coalesce
from numcol.core.indexmath import round_up
from numcol.core.tiles import Unsuitable
from numcol.cuda.conv.igemm import (
    bulk_store,
    costs,
    factors,
    filters,
    launching,
    op_classes,
    row_reuse,
    tiled,
)
from numcol.cuda.conv.igemm.costs import Around, Lines, Problem
from numcol.cuda.conv.igemm.factors import Factor, Loaded
from numcol.cuda.conv.igemm.filters import Filters
from numcol.cuda.conv.igemm.mainloop import CHANNELS_FIRST, CHANNELS_LAST, WINDOWS, Mainloop
from numcol.cuda.conv.igemm.tiled import End, Tiled
from numcol.cuda.conv.packing import Job
from numcol.cuda.conv.records import (
    ALONG_ROWS,
    EXCHANGED,
    FILTER_BLOCK,
    LINE,
    WARPGROUP_ROWS,
    GemmConfig,
    Source,
)
from numcol.cuda.conv.space import Space
from numcol.cuda.runtime.launch import CHUNK
from numcol.jit.scalars import Conversion
from numcol.ops.program import PACKED

# With no more than these, threads gather the weights as quickly as a kernel could pack them.
_FEW_WEIGHTS, _FEW_RESULTS = 1 << 15, 3 << 20
_CHEAP_PADDING = 32  # one part in so many of a row


class Product:
    """The GEMM of one pass, with its weights in place or packed at `start`."""

    def __init__(self, loop: Mainloop, index: int, image: Factor, start: int) -> None:
        self.loop, self.given, self.cells, way = loop, loop.passes[index], loop.cells[index], loop.way
        self.walked, itemsize = loop.walked(index), loop.gemm.factors[0].itemsize
        self.channels = channels = image.view.shape[2]  # of a tap, with any zeros after them
        self.where = self.cells.space(loop.merged)
        if loop.by_tma:
            self.channels = round_up(channels, way.width // itemsize)
            self._walk_by_tma(image)
        self.overruns = loop.groups > 1 and self.channels > channels  # into the next group, times zeros
        self.taps = math.prod(dim.kernel for dim in self.walked)
        depth_bytes, is_first = self.taps * self.channels * itemsize, way.loader == CHANNELS_FIRST
        self.gemm = loop.gemm._replace(
            widths=(LINE if is_first else way.width, way.width), taps=way.taps, transposed=(is_first, False),
            dilation=loop.walked(index)[-1].dilation if way.taps > 1 else 1,
            filled=min(LINE, depth_bytes) if loop.by_tma else LINE,
        )  # fmt: skip
        if self.channels > channels and (loop.merge > 1 or (loop.s2d and self.taps * way.taps > 1)):
            raise Unsuitable  # packing would pad each group, or space-to-depth none
        self.image_gathers = 0 if loop.by_tma else image.gathers
        self.job: Job | None = None
        self.packed_bytes = 0
        if not self.recomputes:
            where = self.where.without_counters()
            self.where = where._replace(columns=coalesce(where.columns) or where.columns[:1])
        self.weights = self._arranged(channels, start)
        filling = factors.whole_boxes(channels, way.width // itemsize) if loop.groups == 1 else 1
        across = (
            factors.whole_boxes(loop.columns, self.gemm.widths[1] // itemsize)
            if self.gemm.transposed[1]
            else 1
        )
        self.lines = (
            Lines(filling, factors.inside_share(image.view, self.walked), image.grain),
            Lines(
                1 if self.job else filling * across,
                1,
                self.weights.grain if isinstance(self.weights, Tiled) else LINE,
            ),
        )

    def _walk_by_tma(self, image: Factor) -> None:
        way, where = self.loop.way, self.where
        if way.loader == CHANNELS_FIRST:
            count, pixels = math.prod(dim.windows for dim in self.walked), coalesce(where.rows[:-1])
            self.length = round_up(count, LINE // 2)  # of an image, in whole panels
            if image.view.dtype.itemsize != 2 or (len(pixels) != 1 and self.length > count):
                raise Unsuitable
            if self.length > count:
                self.where = where._replace(rows=[*pixels, where.rows[-1]]).lengthened(0, self.length)
        elif way.taps > 1:
            *others, last = self.walked
            exchanged = where.rows[0].steps[0] == self.loop.plan.result.dtype.itemsize == 2
            multiple = EXCHANGED[ALONG_ROWS] if exchanged and last.windows % EXCHANGED[ALONG_ROWS] == 0 else 1
            length = row_reuse.row_length(last, way.taps, multiple)
            if -length % WARPGROUP_ROWS * _CHEAP_PADDING <= length:  # then TMA can store the results
                length = round_up(length, WARPGROUP_ROWS)
            self.where, self.walked = (
                where.lengthened(0, length),
                factors.over_rows(self.walked, way.taps, length),
            )
            if not self.loop.s2d:
                longer = last._replace(kernel=round_up(last.kernel, way.taps))
                self.cells = self.cells._replace(dims=(*others, longer))
            elif last.kernel % way.taps:
                raise Unsuitable
        if way.loader == WINDOWS:
            image.check_windows(self.walked, self.loop.plan.border)
        elif not (factors.is_pointwise(image.view, self.walked) and self._tiled_image(image)):
            raise Unsuitable

    def _tiled_image(self, image: Factor) -> Tiled | None:
        if self.loop.way.loader == CHANNELS_LAST:
            return tiled.channels_last(image)
        return tiled.channels_first(image, len(self.walked), self.length)

    def _arranged(self, channels: int, start: int) -> Tiled | Loaded:
        loop, gemm, itemsize = self.loop, self.gemm, self.gemm.factors[1].itemsize
        weights = Filters(loop.plan.weight, self.cells, loop.merge, self.channels, loop.way.taps)
        rows = round_up(loop.groups * loop.columns, FILTER_BLOCK if loop.by_tma else 1)
        depth = self.taps * loop.way.taps * (channels if loop.s2d else self.channels)
        pitch = round_up(depth * itemsize, CHUNK)
        if not loop.s2d:
            matrix = weights.matrix()
            if not loop.by_tma:
                found = filters.by_threads(matrix, loop.to_weight)
                is_small = loop.plan.weight.size <= _FEW_WEIGHTS and loop.plan.result.size <= _FEW_RESULTS
                if found and (is_small or not found.gathers):
                    return found
            elif loop.to_weight.copies and gemm.weight_terms == 1 and (in_place := weights.for_tma(matrix)):
                return self._tiled_weights(*in_place)
            self.job = Job(matrix, Source(PACKED, start), itemsize, rows)
        self.packed_bytes = rows * pitch * gemm.weight_terms
        if self.job and not loop.by_tma:
            copied = Conversion(gemm.factors[1], gemm.factors[1])
            found = filters.by_threads(filters.packed_matrix(self.job, loop.groups), copied)
            assert found
            return found
        far = End(rows * gemm.weight_terms, pitch, rows, loop.columns * (loop.groups > 1))
        return self._tiled_weights(weights.dense(Source(PACKED, start), itemsize, depth, far), 0)

    def _tiled_weights(self, weights: Tiled, transposed_width: int) -> Tiled:
        gemm = self.gemm
        whole_lines = not weights.middle and gemm.taps == 1 and gemm.filled == LINE
        width = transposed_width or (LINE if whole_lines else gemm.widths[1])
        self.gemm = gemm._replace(
            widths=(gemm.widths[0], width), transposed=(gemm.transposed[0], transposed_width > 0)
        )
        return weights

    def of_images(self, first: int, count: int) -> Space:
        where = self.where
        steps = where.rows[-1].steps
        starts = tuple(at + first * step for at, step in zip(where.starts, steps, strict=True))
        return where._replace(starts=starts, rows=[*where.rows[:-1], where.rows[-1]._replace(extent=count)])

    def problem(self, images: int, around: Around) -> Problem:
        loop, weights = self.loop, self.weights
        gathers = self.image_gathers, weights.gathers if isinstance(weights, Loaded) else 0
        exchanges = bool(
            launching.arrangement(self.where, loop.plan.result, self.gemm, self.may_interleave).exchange
        )
        where = self.of_images(0, images)
        in_bulk = loop.by_tma and not self.recomputes
        bulk = bulk_store.of(where, loop.plan.result, loop.plan.operands) if in_bulk else None
        in_phases = (
            isinstance(weights, Tiled)
            and self.gemm.transposed[1]
            and weights.middle
            and self.cells.phases > 1
        )
        return Problem(
            where.row_count, loop.columns, loop.groups, self.taps * self.channels,
            op_classes.longest_sum(loop.plan), loop.by_tma, gathers, around, self.lines, exchanges, bulk,
            self.cells.live_taps() if loop.way.taps == 1 else (), self.taps,
            loop.columns // self.cells.phases if in_phases else 0, costs.operations(loop.plan.output_stage),
            sum(any(dim.steps[array] for dim in where.rows) for array in range(1, where.counter)),
        )  # fmt: skip

    @property
    def may_interleave(self) -> bool:
        return not isinstance(self.weights, Tiled) or (
            self.weights.can_interleave and not self.gemm.transposed[1]
        )

    @property
    def recomputes(self) -> bool:
        """Whether an infinity may meet a zero that is not in the true sum, and give a false NaN."""
        loop, dims = self.loop, self.cells.dims
        padded = any(dim.is_padded(size) for dim, size in zip(dims, loop.plan.image.shape[3:], strict=True))
        zeros = loop.merge > 1 or bool(loop.s2d) or self.overruns or self.cells.live_share < 1
        invented = zeros or (not loop.plan.real_zeros and padded)
        return self.gemm.tf32x3 or (invented and self.gemm.accumulator.kind in "fc")

    def loaded(self, image: Factor, gemm: GemmConfig) -> tuple[Loaded, Loaded]:
        if isinstance(self.weights, Loaded):
            return image.by_threads(gemm, self.walked, self.loop.plan.border), self.weights
        found = self.loop.way.loader != WINDOWS and self._tiled_image(image)
        windows = found.loaded(gemm, 0) if found else image.by_windows(gemm, 0, self.walked, self.channels)
        return windows, self.weights.loaded(gemm, 1)
