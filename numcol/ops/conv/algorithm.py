"""The general convolution's work on one output, for the CPU and the GPU: slow, and right for every plan.

Only the dtypes and the epilogue are compiled in. The kernel's addresses are
a table of their own, with two words for each operand, so that a scalar travels there by value.
"""

import ctypes
import functools
import math
from collections.abc import Callable
from typing import Any, NamedTuple

import numba
import numpy as np

from numcol.core import dtypes
from numcol.core.indexmath import place, source_pixel
from numcol.core.window import MAX_RANK
from numcol.jit import kahan, memory, scalars, tables
from numcol.jit.arithmetic import OutputStage, Product, working
from numcol.jit.primitives import inlined
from numcol.jit.tables import Long, Table, word
from numcol.ops.conv.plan import ConvPlan, Pass, PassDim, View
from numcol.ops.program import FIRST_OPERAND, IMAGE, RESULT, WEIGHT, Addresses


class Header(NamedTuple):
    rank: int
    border: int
    real_zeros: int
    rows: int  # of taps, along the last axis
    filters: int  # of a group
    channels: int
    windows: int  # of an image
    image_batch_step: Long
    image_group_step: Long
    image_channel_step: Long
    weight_group_step: Long
    weight_filter_step: Long
    weight_channel_step: Long


class Axis(NamedTuple):
    dim: PassDim
    size: int
    pixel_step: Long
    tap_step: Long


class Form(NamedTuple):
    """What is compiled in."""

    product: Product
    output_stage: OutputStage
    by_value: tuple[bool, ...]  # for each operand


class Width(NamedTuple):
    """The integers that count. A GPU divides long ones by a call, which would hold up its tensor cores."""

    kind: Any
    steps: Callable[[int], range]


WIDE = Width(numba.int64, range)
_BLOCK = 16  # products: see `kahan`
_HEADER_WORDS, _AXIS_WORDS = tables.words_in(Header), tables.words_in(Axis)


def form(plan: ConvPlan) -> Form:
    return Form(plan.product, plan.output_stage, tuple(operand.scalar for operand in plan.operands))


def address_count(operands: int) -> int:
    return FIRST_OPERAND + 2 * operands


def address_words(operands: tuple[View, ...], addresses: Addresses) -> list[int]:
    words = list(addresses[:FIRST_OPERAND])
    for view, address in zip(operands, addresses[FIRST_OPERAND:], strict=True):
        by_value = view.scalar and tables.element_words(ctypes.string_at(address, view.dtype.itemsize))
        words += by_value or (address, 0)
    return words


def most_words(operands: int) -> int:
    """In any `records`."""
    return _HEADER_WORDS + MAX_RANK * _AXIS_WORDS + (1 + operands) * (3 + MAX_RANK)


def records(plan: ConvPlan, dims: Pass) -> list[int]:
    """The header, the axes, and the strides of the result and of each operand. Last axes come first."""
    image, weight = plan.image, plan.weight
    taps, windows = (math.prod(getattr(dim, name) for dim in dims) for name in ("kernel", "windows"))
    rows = taps // dims[-1].kernel if taps and weight.shape[2] else 0
    counts = len(dims), plan.border, plan.real_zeros, rows, *weight.shape[1:3], windows
    header = Header._make((*counts, *image.strides[:3], *weight.strides[:3]))
    axes = list(map(Axis, dims, image.shape[3:], image.strides[3:], weight.strides[3:]))
    strides = [(*view.strides[:3], *view.strides[:2:-1]) for view in (plan.result, *plan.operands)]
    return list(tables.flatten([header, axes[::-1], strides]))


@functools.cache
def _locator(width: Width) -> Callable[[Table, int, int, int, int], int]:
    read_header, read_axis = tables.reader(Header, width.kind), tables.reader(Axis, width.kind)
    count = width.steps

    @inlined(width.kind)
    def offset_of(table: Table, at: int, array: int, pixel: int, column: int) -> int:
        """Of an output in the result, which is array 0, or in an operand."""
        header = read_header(table, at)
        steps = at + _HEADER_WORDS + header.rank * _AXIS_WORDS + array * (3 + header.rank)
        offset = column // header.filters * word(table, steps + 1) + column % header.filters * word(
            table, steps + 2
        )
        for index in count(header.rank):
            dim = read_axis(table, at + _HEADER_WORDS + index * _AXIS_WORDS).dim
            output = dim.first_output + pixel % dim.windows * dim.output_stride
            offset += output * word(table, steps + 3 + index)
            pixel //= dim.windows
        return offset + pixel * word(table, steps)

    return offset_of


@inlined()
def _no_operands(table: Table, at: int, addresses: Table, pixel: int, column: int) -> tuple[Any, ...]:
    return ()


@functools.cache
def _operands(
    dtypes: tuple[Any, ...], by_value: tuple[bool, ...], width: Width
) -> Callable[..., tuple[Any, ...]]:
    if not dtypes:
        return _no_operands
    earlier, dtype, scalar = _operands(dtypes[:-1], by_value[:-1], width), dtypes[-1], by_value[-1]
    (load, _, from_table), decode = memory.units(dtype.itemsize), scalars.decoder(dtype, working(dtype))
    array, slot, offset_of = len(dtypes), address_count(len(dtypes) - 1), _locator(width)

    @inlined(*map(str, dtypes), *by_value, width.kind)
    def operands(table: Table, at: int, addresses: Table, pixel: int, column: int) -> tuple[Any, ...]:
        if scalar:
            unit = from_table(addresses, slot)
        else:
            unit = load(word(addresses, slot) + offset_of(table, at, array, pixel, column))
        return earlier(table, at, addresses, pixel, column) + (decode(unit),)  # noqa: RUF005

    return operands


@functools.cache
def _product_adder(dtype: np.dtype) -> Callable[..., tuple[Any, Any]]:
    """Adds a product to a total and its current block. `count` tells how many products that makes."""
    multiply_add, add = scalars.multiply_add(dtype), scalars.adder(dtype)

    @inlined(str(dtype))
    def add_exactly(value: Any, factor: Any, total: Any, block: Any, count: int) -> tuple[Any, Any]:
        return total, multiply_add(value, factor, block)

    if dtypes.is_integer(dtype):
        return add_exactly
    rest = kahan.compensator(dtype)

    @inlined(str(dtype))
    def add_in_blocks(value: Any, factor: Any, total: Any, block: Any, count: int) -> tuple[Any, Any]:
        block = multiply_add(value, factor, block)
        if count & (_BLOCK - 1):
            return total, block
        after = add(total, block)
        return after, rest(total, after, block)

    return add_in_blocks


@functools.cache
def convolve_one(form: Form, width: Width = WIDE) -> Callable[[Table, int, Table, int, int], None]:
    product, finish = form.product, form.output_stage
    load_pixel, load_weight = (memory.units(dtype.itemsize).load for dtype in product[:2])
    decode_pixel, decode_weight = scalars.factor_decoders(product)
    add_product, add = _product_adder(product.accumulator), scalars.adder(product.accumulator)
    zero = product.accumulator.type(0)
    store, finished = memory.units(finish.result.itemsize).store, scalars.output_stage(finish)
    operands, real = _operands(finish.operands, form.by_value, width), product.accumulator.kind == "f"
    read_header, read_axis = tables.reader(Header, width.kind), tables.reader(Axis, width.kind)
    offset_of, steps = _locator(width), width.steps

    @inlined(*form, width.kind)
    def convolve(table: Table, at: int, addresses: Table, pixel: int, column: int) -> None:
        """`pixel` counts through the batch and its windows, and `column` through the groups' filters."""
        header = read_header(table, at)
        group = column // header.filters
        image = word(addresses, IMAGE) + group * header.image_group_step
        image += pixel // header.windows * header.image_batch_step
        weights = word(addresses, WEIGHT) + group * header.weight_group_step
        weights += column % header.filters * header.weight_filter_step
        total, block, count = zero, zero, 0
        for row in steps(header.rows):
            source, weight, taps, windows, inside = image, weights, row, pixel, True
            last = read_axis(table, at + _HEADER_WORDS)
            start = windows % last.dim.windows * last.dim.stride - last.dim.before
            windows //= last.dim.windows
            for index in steps(header.rank - 1):
                dim, size, pixel_step, tap_step = read_axis(
                    table, at + _HEADER_WORDS + (index + 1) * _AXIS_WORDS
                )
                here = taps % dim.kernel
                position = place(windows % dim.windows, here, dim.stride, dim.dilation)
                shown = source_pixel(position - dim.before, size, header.border)
                source, inside = source + shown * pixel_step, inside & (shown >= 0)
                weight += (dim.first_tap + here * dim.tap_stride) * tap_step
                taps, windows = taps // dim.kernel, windows // dim.windows
            weight += last.dim.first_tap * last.tap_step
            for tap in steps(last.dim.kernel):
                shown = source_pixel(start + tap * last.dim.dilation, last.size, header.border)
                present, first = inside & (shown >= 0), source + shown * last.pixel_step
                for channel in steps(header.channels if present else header.channels * header.real_zeros):
                    address, count = first + channel * header.image_channel_step, count + 1
                    value = decode_pixel(load_pixel(address)) if present else zero
                    factor = decode_weight(load_weight(weight + channel * header.weight_channel_step))
                    total, block = add_product(value, factor, total, block, count)
                weight += last.dim.tap_stride * last.tap_step
            if real and (total != total or block != block):  # NaN stays NaN
                break
        element = finished(add(total, block), operands(table, at, addresses, pixel, column))
        store(word(addresses, RESULT) + offset_of(table, at, 0, pixel, column), element)

    return convolve


def gradient_addresses(addresses: Addresses) -> Addresses:
    """Those of `ConvPlan.weight_gradient_as_forward`."""
    return addresses[IMAGE], addresses[RESULT], addresses[WEIGHT], *addresses[RESULT + 1 :]


def conv(plan: ConvPlan) -> Any:
    return plan


def weight_gradient(plan: ConvPlan) -> Any:
    return conv(plan.weight_gradient_as_forward())
