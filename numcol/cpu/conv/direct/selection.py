"""Chooses a direct convolution's kernel, by a rough count of cycles."""

import math

import numpy as np

from numcol.core import dtypes
from numcol.core.indexmath import ceil_div
from numcol.cpu.conv.common import configs, dot_products
from numcol.cpu.conv.common.configs import ALONG_FILTERS, ALONG_GROUPS, ALONG_PIXELS, AMX, Config
from numcol.cpu.conv.common.elementwise import SIDE
from numcol.cpu.conv.common.geometry import PassView
from numcol.cpu.conv.common.igemm import MOST_ROWS, KernelShape, most_rows
from numcol.cpu.conv.direct import amx, depthwise, indirection
from numcol.jit import host
from numcol.ops.conv.plan import ConvPlan, View

_MOST_FILTER_ROWS, _MANY_FILTERS = 4, 17  # with vectors along pixels; for many, the usual shape serves
_FEW_TERMS = 64  # of a sum: with so few, transposing the result would take much of the time
_FILTERS_PER_GATHER = 16  # so many repay splitting the pixels by the phases of a stride
_COPY_PER_NUMBER, _TRANSPOSE_PER_NUMBER, _GATHER_PER_NUMBER = 0.2, 0.25, 1.0  # cycles
_RAGGED_RUN = 12  # cycles to copy a pixel whose channels are not whole vectors
_MANY_VECTORS = 2  # of filters: with so many, rereading the pixels costs more than transposing them
_LARGE_PANEL, _LARGE_CHARGE = 512 << 10, 1.05  # threads can share narrower panels out, and keep them in L2
_USUAL_ROW = 24  # windows in a tile's row, to weigh its halo
_HAS_HALF_VECTORS = host.VECTOR_BYTES == 64 and "avx512vl" in host.FEATURES


def _with_half_tail(dtype: np.dtype, filters: int) -> list[Config]:
    """Kernels that end in half a vector to take exactly so many filters, and so can write in place."""
    if dtypes.is_complex(dtype) or not _HAS_HALF_VECTORS:
        return []
    whole = configs.plain(dtype, ALONG_FILTERS)
    short = (each._replace(shape=each.shape._replace(half_tail=True)) for each in whole)
    return [each for each in short if each.filters == filters]


def _with_filter_rows(dtype: np.dtype, filters: int) -> Config:
    if filters >= _MANY_FILTERS:
        return Config(ALONG_PIXELS, configs.plain(dtype, ALONG_FILTERS)[1].shape)
    rows = ceil_div(filters, ceil_div(filters, _MOST_FILTER_ROWS))
    fitting = (count for count in range(1, MOST_ROWS + 1) if most_rows(dtype, count) >= rows)
    return Config(ALONG_PIXELS, KernelShape(dtype, rows, MOST_ROWS if rows == 1 else max(fitting)))


def innermost(view: View) -> tuple[bool, bool, bool]:
    """Whether the shortest step is that of the groups, of the channels, and of the pixels."""
    _, group_step, channel_step, *steps = (abs(step) or math.inf for step in view.strides)
    nearest = min(group_step, channel_step, *steps)
    return group_step == nearest, channel_step == nearest, min(steps) == nearest


def _moving_cycles(config: Config, view: View, whole: int) -> float:
    """Per number moved between an array and the kernel's layout, whose vectors have `whole` lanes."""
    _, groups, channels, *_ = view.shape
    is_innermost = innermost(view)[config.along]
    if config.along == ALONG_PIXELS:
        if is_innermost:
            return _COPY_PER_NUMBER
        return 2 * _TRANSPOSE_PER_NUMBER if groups * channels >= SIDE else _GATHER_PER_NUMBER
    count = groups if config.along == ALONG_GROUPS else channels
    if is_innermost and config.kernel == AMX:
        return _COPY_PER_NUMBER / 2
    if is_innermost:
        return _RAGGED_RUN / count if count % whole else 0
    return _TRANSPOSE_PER_NUMBER if count >= SIDE else _GATHER_PER_NUMBER


def _cycles(plan: ConvPlan, config: Config) -> float:
    """Per output. It hardly depends on the image's size, so a new size seldom compiles."""
    groups, filters, channels = plan.weight.shape[:3]
    dims = plan.passes[-1]
    products: float = config.terms(channels) * math.prod(dim.kernel for dim in dims)
    scatters = any(abs(dim.output_stride) > 1 for dim in dims)  # as the phase of a transpose
    if config.along == ALONG_PIXELS and filters >= _MANY_VECTORS * config.lanes:
        in_planes = all(innermost(view)[ALONG_PIXELS] for view in (plan.image, plan.result))
        gathers = max(dim.stride for dim in dims) > 1 and filters < _FILTERS_PER_GATHER * products
        return 0 if in_planes and products <= _FEW_TERMS and not (gathers or scatters) else math.inf
    if config.joins_rows:
        halos = ((dim.kernel - 1) * dim.dilation // dim.stride for dim in dims)
        products *= math.prod(1 + min(halo / _USUAL_ROW, 1) for halo in halos)
        products *= config.lanes if all(dim.windows == 1 < dim.kernel for dim in dims) else 1
    if config.shape.vectors > 2 and products * config.shape.vectors * host.VECTOR_BYTES >= _LARGE_PANEL:
        products *= _LARGE_CHARGE
    pixels = channels / filters * math.prod(min(dim.stride, dim.kernel) for dim in dims)
    moving = pixels * _moving_cycles(config, plan.image, config.groups)
    moving += _moving_cycles(config, plan.result, config.shape.widths[-1])
    if config.along == ALONG_PIXELS and scatters:
        moving += _GATHER_PER_NUMBER
    last = config.last_panel(filters)
    rest = filters % config.filters if last != config else 0
    shares = (config, filters - rest), (last, rest)
    return moving + products * sum(n * configs.product_cycles(c, groups, n) for c, n in shares if n) / filters


def candidates(plan: ConvPlan) -> list[Config]:
    dtype, (_, filters, channels, *_) = plan.product.accumulator, plan.weight.shape
    found = configs.plain(dtype, ALONG_FILTERS) + configs.plain(dtype, ALONG_GROUPS)
    if channels > 1 and (dot := dot_products.choose(plan.product)):
        found += configs.plain(dtype, ALONG_FILTERS, dot)
    found += amx.candidates(plan) + _with_half_tail(dtype, filters) + depthwise.candidates(plan)
    return [*found, _with_filter_rows(dtype, filters)]


def choose(plan: ConvPlan) -> Config:
    return min(candidates(plan), key=lambda config: _cycles(plan, config))


def multiplier(config: Config, view: PassView) -> type[indirection.Multiplier]:
    """A pass that does not suit the layer's depthwise kernel runs on the indirect GEMM."""
    if config.kernel == configs.DEPTHWISE and depthwise.window_shape(config.shape.dtype, view.dims):
        return depthwise.Multiplier
    if config.kernel == AMX:
        return amx.Multiplier
    return indirection.PixelMultiplier if config.along == ALONG_PIXELS else indirection.Multiplier
