"""A kernel's configuration: the microkernel, its register blocking, and the axis that is vectorised.

* Filters: the usual way. A row of the microkernel is a window.
* Groups: for depthwise layers and small groups. Each lane has a pixel of its own.
* Pixels: for a few filters in a few groups, or small groups in planes. A row is a filter.
"""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from numcol.core.axes import LoopDim
from numcol.core.indexmath import ceil_div, round_up
from numcol.cpu.conv.common import epilogue, igemm, vectors
from numcol.cpu.conv.common.dot_products import Dot
from numcol.cpu.conv.common.elementwise import Conversion
from numcol.cpu.conv.common.geometry import CHANNEL, FIRST_PIXEL, GROUP
from numcol.cpu.conv.common.schedule import Box, Commands, Strided
from numcol.ops.conv.plan import ConvPlan

ALONG_GROUPS, ALONG_FILTERS, ALONG_PIXELS = GROUP, CHANNEL, FIRST_PIXEL
IGEMM, DEPTHWISE, AMX = "igemm", "depthwise", "amx"
# In cycles. A core does two products and two loads in each, and a product takes four from start to end.
_LATENCY, _LOAD_CHARGE = 4, 0.1
_STREAM_CHARGE = 0.15  # extra per vector of the right factor, which comes from the second-level cache
_AMX_CYCLES = 7  # per term of a block: four at best, but the factors come from the second-level cache
_DEPTHWISE_LOADS = 0.5  # for each product
_MISALIGNED = 0.5  # extra loads per vector of pixels
_FEW_PANELS = 8  # with more, a narrower kernel for the last would not repay compiling
_MOST_VECTORS = 3 if vectors.REGISTERS == 16 else 4  # more would leave under four rows


class Config(NamedTuple):
    along: int
    shape: igemm.KernelShape
    kernel: str = IGEMM

    @property
    def lanes(self) -> int:
        return self.shape.lanes

    @property
    def groups(self) -> int:
        """How many the microkernel takes at once."""
        return self.lanes if self.along == ALONG_GROUPS else 1

    @property
    def filters(self) -> int:
        if self.along == ALONG_PIXELS:
            return self.shape.rows
        return sum(self.shape.widths) if self.along == ALONG_FILTERS else self.shape.vectors

    @property
    def depth(self) -> int:
        """The channels in each term of a sum."""
        return self.shape.dot.depth if self.shape.dot else 1

    @property
    def channels(self) -> int:
        """How many the kernel takes at once."""
        return self.depth * (self.lanes if self.kernel == AMX else 1)

    @property
    def joins_rows(self) -> bool:
        """Whether the kernel takes a staged copy's rows end to end, and drops the sums in their halos."""
        return self.along == ALONG_PIXELS or self.kernel == AMX

    @property
    def windows(self) -> int:
        return self.shape.vectors * self.lanes if self.along == ALONG_PIXELS else self.shape.rows

    def last_panel(self, filters: int) -> "Config":
        """Of few panels, the last takes only the vectors that it needs."""
        shape, (whole, rest) = self.shape, divmod(filters, self.filters)
        if self.along != ALONG_FILTERS or self.kernel != IGEMM or not (rest and 0 < whole < _FEW_PANELS):
            return self
        return self._replace(shape=shape._replace(vectors=ceil_div(rest, self.lanes)))

    def terms(self, channels: int) -> int:
        return round_up(channels, self.channels) // self.depth

    def conversion(self, plan: ConvPlan, factor: str) -> Conversion:
        """Of the "image" or the "weight", to what the kernel multiplies."""
        product = plan.product
        target = getattr(self.shape.dot, factor) if self.shape.dot else product.accumulator
        return Conversion(getattr(product, factor), target, product.rounding, product.conjugated == factor)

    def loops(self, shape: Sequence[int], pixels: Strided, *others: Strided) -> list[LoopDim]:
        """The loops over the filters and the groups of `shape`, a kernel's worth at a time."""
        by_filters = 0, *(array.steps[CHANNEL] * self.filters for array in others)
        by_groups = tuple(array.steps[GROUP] * self.groups for array in (pixels, *others))
        filters, groups = ceil_div(shape[CHANNEL], self.filters), ceil_div(shape[GROUP], self.groups)
        return [LoopDim(filters, by_filters), LoopDim(groups, by_groups)]

    def can_finish_in_place(self, plan: ConvPlan) -> bool:
        """Whether the result can hold the sums, and the epilogue run on them there."""
        return epilogue.is_vector_code(plan.output_stage) and plan.output_stage.result == self.shape.dtype

    def can_write(self, plan: ConvPlan, result: Strided, overlaps: bool = False) -> bool:
        """Whether the kernel can store its sums straight into the result. With `overlaps`, the axis of its
        vectors may be ragged."""
        groups, filters = (
            size * (not overlaps or axis != self.along) for axis, size in enumerate(plan.weight.shape[:2])
        )
        return (
            not self.joins_rows
            and self.can_finish_in_place(plan)
            and result.steps[self.along] == self.shape.dtype.itemsize
            and groups % self.groups == filters % self.filters == 0
        )

    def scratch_sums(self, commands: Commands, box: Box, result: Strided) -> Strided:
        """Allocates the sums of a box of groups, filters and windows, which will be copied to `result`."""
        groups, filters, *windows = map(len, box)
        shape = round_up(groups, self.groups), round_up(filters, self.filters), *windows
        order = self.along, GROUP + CHANNEL - self.along, *range(len(shape) - 1, CHANNEL, -1)
        transposed = 0 < abs(result.steps[-1]) < abs(result.steps[self.along])
        return commands.array(shape, order, self.shape.dtype.itemsize, transposed)


def plain(dtype: np.dtype, along: int, dot: Dot | None = None) -> list[Config]:
    """The indirect GEMM with each number of whole vectors, and as many rows as then fit."""
    return [
        Config(along, igemm.KernelShape(dtype, igemm.most_rows(dtype, n, dot), n, along == ALONG_GROUPS, dot))
        for n in range(1, _MOST_VECTORS + 1)
    ]


def product_cycles(config: Config, groups: int, filters: int) -> float:
    """Per useful product, on a layer of this size. Of equals, the shape with fewer loads wins."""
    shape = config.shape
    products, loads = shape.rows * shape.vectors, float(shape.rows + shape.vectors)
    if config.along == ALONG_PIXELS:
        loads += shape.vectors * _MISALIGNED
    elif config.kernel == DEPTHWISE:
        loads = shape.rows * _DEPTHWISE_LOADS
    cycles = max(products / 2, loads / 2, _LATENCY) + _LOAD_CHARGE * loads + _STREAM_CHARGE * shape.vectors
    if config.kernel == AMX:
        cycles = _AMX_CYCLES
    padded = round_up(groups, config.groups) * round_up(filters, config.filters)
    return cycles / (shape.rows * sum(shape.widths)) * padded / (groups * filters)
