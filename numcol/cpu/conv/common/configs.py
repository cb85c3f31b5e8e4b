"""Chooses what a vector's lanes run along, and the microkernel's shape, by a rough count of cycles.

* Filters: the usual way. A row of the microkernel is a window.
* Groups: for depthwise layers and small groups. Each lane has a pixel of its own.
* Pixels: for a few filters in a few groups, or small groups in planes. A row is a filter.
"""

import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from numcol.core import dtypes
from numcol.core.indexmath import ceil_div
from numcol.cpu.conv.common import dot_products, epilogue, geometry, igemm, vectors
from numcol.cpu.conv.common.dot_products import Dot
from numcol.cpu.conv.common.elementwise import SIDE, Conversion
from numcol.cpu.conv.common.geometry import CHANNEL, FIRST_PIXEL, GROUP
from numcol.cpu.conv.common.igemm import KernelShape
from numcol.cpu.conv.common.schedule import Box, CommandList, Loop, Strided, round_up
from numcol.cpu.conv.direct import amx, depthwise
from numcol.jit import host
from numcol.ops.conv.plan import ConvPlan, View

ALONG_GROUPS, ALONG_FILTERS, ALONG_PIXELS = GROUP, CHANNEL, FIRST_PIXEL
IGEMM, DEPTHWISE, AMX = "igemm", "depthwise", "amx"  # the first takes passes that cannot march
_MOST_FILTER_ROWS = 4
# In cycles. A core does two products and two loads in each, and a product takes four from start to end.
_LATENCY, _LOAD_CHARGE = 4, 0.1
_STREAM_CHARGE = 0.15  # more, for a vector of the right factor, which comes from the second-level cache
_AMX_CYCLES = 7  # for a block's term: four at best, but the factors come from the second-level cache
_MOST_AMX_TERMS = 1 << 15  # it cannot carry, and a longer sum could err by as much as bfloat16's rounding
_DEPTHWISE_LOADS = 0.5  # for each product
_MISALIGNED = 0.5  # more loads, for a vector of pixels
_COPY_PER_NUMBER, _TRANSPOSE_PER_NUMBER, _GATHER_PER_NUMBER = 0.2, 0.25, 1.0
# Of filters: from here on, reading the pixels again for each few costs more than transposing.
_MANY_VECTORS = 2
_RAGGED_RUN = 12  # to copy a pixel whose channels are not whole vectors
_MOST_VECTORS = 3 if vectors.registers() == 16 else 4  # more would leave under four rows
_LARGE_PANEL, _LARGE_CHARGE = 512 << 10, 1.05  # threads can share narrower ones out, and keep them in L2
_USUAL_ROW = 24  # windows
_HAS_HALF_VECTORS = host.VECTOR_BYTES == 64 and "avx512vl" in host.FEATURES


class Config(NamedTuple):
    along: int
    shape: KernelShape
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
        return self.depth * (amx.SIDE if self.kernel == AMX else 1)

    @property
    def joins_rows(self) -> bool:
        """Whether the kernel runs along a staged copy's pixels, halo and all."""
        return self.along == ALONG_PIXELS or self.kernel == AMX

    @property
    def windows(self) -> int:
        return self.shape.vectors * self.lanes if self.along == ALONG_PIXELS else self.shape.rows

    def terms(self, channels: int) -> int:
        return round_up(channels, self.channels) // self.depth

    def conversion(self, plan: ConvPlan, factor: str) -> Conversion:
        """Of the "image" or the "weight", to what the kernel multiplies."""
        product = plan.product
        target = getattr(self.shape.dot, factor) if self.shape.dot else product.accumulator
        return Conversion(getattr(product, factor), target, product.rounding, product.conjugated == factor)

    def loops(self, shape: Sequence[int], pixels: Strided, *others: Strided) -> list[Loop]:
        """The kernel's, through so many groups and filters: the filters' is the first."""
        return [
            (
                ceil_div(shape[CHANNEL], self.filters),
                0,
                *(own.steps[CHANNEL] * self.filters for own in others),
            ),
            (
                ceil_div(shape[GROUP], self.groups),
                *(own.steps[GROUP] * self.groups for own in (pixels, *others)),
            ),
        ]

    def can_write(self, plan: ConvPlan, result: Strided) -> bool:
        """Whether sums can go straight into the result, to be finished there."""
        groups, filters = plan.weight.shape[:2]
        return (
            not self.joins_rows
            and epilogue.is_vector_code(plan.output_stage)
            and plan.output_stage.result == self.shape.dtype
            and result.steps[self.along] == self.shape.dtype.itemsize
            and groups % self.groups == filters % self.filters == 0
        )

    def scratch_sums(self, commands: CommandList, box: Box) -> Strided:
        """For a box of groups, filters and windows."""
        groups, filters, *windows = map(len, box)
        shape = round_up(groups, self.groups), round_up(filters, self.filters), *windows
        order = self.along, GROUP + CHANNEL - self.along, *range(len(shape) - 1, CHANNEL, -1)
        return commands.array(shape, order, self.shape.dtype.itemsize)


def _with_vectors(dtype: np.dtype, along: int, dot: Dot | None = None) -> list[Config]:
    return [
        Config(
            along, KernelShape(dtype, igemm.most_rows(dtype, count, dot), count, along == ALONG_GROUPS, dot)
        )
        for count in range(1, _MOST_VECTORS + 1)
    ]


def _with_half_tail(dtype: np.dtype, filters: int) -> list[Config]:
    """Those that take exactly so many filters, and so can write the result in place."""
    if dtypes.is_complex(dtype) or not _HAS_HALF_VECTORS:
        return []
    short = (
        each._replace(shape=each.shape._replace(half_tail=True))
        for each in _with_vectors(dtype, ALONG_FILTERS)
    )
    return [each for each in short if each.filters == filters]


def _with_filter_rows(dtype: np.dtype, filters: int) -> Config:
    rows = ceil_div(filters, ceil_div(filters, _MOST_FILTER_ROWS))
    fitting = (count for count in range(1, igemm.MOST_ROWS + 1) if igemm.most_rows(dtype, count) >= rows)
    return Config(ALONG_PIXELS, KernelShape(dtype, rows, igemm.MOST_ROWS if rows == 1 else max(fitting)))


def _depthwise(plan: ConvPlan) -> list[Config]:
    dtype, view = plan.product.accumulator, geometry.view_of(plan, plan.passes[-1])
    if plan.weight.shape[2] > 1 or not depthwise.window_shape(dtype, view.dims):
        return []
    return [_with_vectors(dtype, ALONG_GROUPS)[0]._replace(kernel=DEPTHWISE)]


def product_cycles(config: Config, groups: int, filters: int) -> float:
    """For each product that is wanted. Of equals, the shape with fewer loads wins."""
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


def _moving_cycles(config: Config, view: View, whole: int) -> float:
    """For each number that goes between an array and the scheme's layout, in which `whole` go together."""
    _, groups, channels, *_ = view.shape
    _, group_step, channel_step, *steps = (abs(step) or math.inf for step in view.strides)
    nearest = min(group_step, channel_step, *steps)
    if config.along == ALONG_PIXELS:
        if min(steps) == nearest:
            return _COPY_PER_NUMBER
        return 2 * _TRANSPOSE_PER_NUMBER if groups * channels >= SIDE else _GATHER_PER_NUMBER
    step, count = (group_step, groups) if config.along == ALONG_GROUPS else (channel_step, channels)
    if step == nearest and config.kernel == AMX:
        return _COPY_PER_NUMBER / 2
    if step == nearest:
        return _RAGGED_RUN / count if count % whole else 0
    return _TRANSPOSE_PER_NUMBER if count >= SIDE else _GATHER_PER_NUMBER


def _cycles(plan: ConvPlan, config: Config) -> float:
    """For each output. The image's size has next to no say, so a new one seldom compiles."""
    groups, filters, channels = plan.weight.shape[:3]
    dims = plan.passes[-1]
    products: float = config.terms(channels) * math.prod(dim.kernel for dim in dims)
    if config.along == ALONG_PIXELS and filters >= _MANY_VECTORS * config.lanes:
        return math.inf
    if config.joins_rows:
        halos = ((dim.kernel - 1) * dim.dilation // dim.stride for dim in dims)
        products *= math.prod(1 + min(halo / _USUAL_ROW, 1) for halo in halos)
        products *= config.lanes if all(dim.windows == 1 < dim.kernel for dim in dims) else 1
    if config.shape.vectors > 2 and products * config.shape.vectors * host.VECTOR_BYTES >= _LARGE_PANEL:
        products *= _LARGE_CHARGE
    pixels = channels / filters * math.prod(min(dim.stride, dim.kernel) for dim in dims)
    moving = pixels * _moving_cycles(config, plan.image, config.groups)
    moving += _moving_cycles(config, plan.result, config.shape.widths[-1])
    return products * product_cycles(config, groups, filters) + moving


def _with_dot_products(plan: ConvPlan) -> list[Config]:
    dtype, found = plan.product.accumulator, []
    if plan.weight.shape[2] > 1:
        if dot := dot_products.choose(plan.product):
            found += _with_vectors(dtype, ALONG_FILTERS, dot)
        short = dtypes.is_integer(dtype) or math.prod(plan.weight.shape[2:]) <= _MOST_AMX_TERMS
        if short and (dot := amx.choose(plan.product)):
            found.append(Config(ALONG_FILTERS, KernelShape(dtype, amx.ROWS, amx.BLOCK_VECTORS, dot=dot), AMX))
    return found


def candidates(plan: ConvPlan) -> list[Config]:
    dtype, filters = plan.product.accumulator, plan.weight.shape[1]
    across = *_with_vectors(dtype, ALONG_FILTERS), *_with_vectors(dtype, ALONG_GROUPS)
    special = *_with_dot_products(plan), *_with_half_tail(dtype, filters), *_depthwise(plan)
    return [*across, *special, _with_filter_rows(dtype, filters)]


def choose(plan: ConvPlan) -> Config:
    return min(candidates(plan), key=lambda config: _cycles(plan, config))


def plain(plan: ConvPlan, *along: int) -> list[Config]:
    """Those that take one number at a time through the microkernel, in whole vectors."""
    return [
        each
        for each in candidates(plan)
        if each.along in along and each.kernel == IGEMM and each.depth == 1 and not each.shape.half_tail
    ]
