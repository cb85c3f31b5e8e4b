"""The convolutions that take several steps: first bare sums, which are then added up.

A transposed one under a pad mode yields the padding too, which col2im returns to its pixels. One with a long
stride yields a product for each tap of each window, as columns. The gradient of one filter that serves every
channel is the sum of the channels' gradients.
"""

import itertools
import math
from collections.abc import Sequence

import numpy as np

from numcol.core.axes import contiguous_strides
from numcol.core.indexmath import CONSTANT, window_count
from numcol.core.window import Shape, explicit_window
from numcol.jit.arithmetic import OutputStage, Product
from numcol.ops.columns.geometry import Windows
from numcol.ops.columns.operation import Col2im, Col2imSpec, Im2col
from numcol.ops.columns.plan import Im2colPlan, copy_plan
from numcol.ops.conv.base import Convolution
from numcol.ops.conv.geometry import padded_out
from numcol.ops.conv.plan import ConvPlan, PassDim, View
from numcol.ops.operation import Compiler, Placed, Typed
from numcol.ops.program import FIRST_OPERAND, IMAGE, RESULT, WEIGHT, Addresses, Chain, Place, Program

_FEW_PHASES, _FEW_FORMS = 64, 8  # passes that are quick to plan, and those that differ beyond their starts
_PHASE_NUMBERS = 1 << 17  # a pass that makes so many repays its planning
_MOST_OVERLAP, _FEW_NUMBERS = 16, 1 << 23  # of columns: beside the result, or in any case
_ONE = -1, 0  # the constant's address comes last
_Columns = tuple[Place, Shape, Shape, Windows]  # with their shape and strides, and how col2im takes them


def one(operation: Convolution) -> np.ndarray:
    """The last step is a convolution with the number one, for its sums or for its epilogue."""
    return np.ones(1, operation.product.accumulator)


def _mirrors_padding(operation: Convolution) -> bool:
    geometry = operation.geometry
    axes = zip(geometry.short_dims, geometry.borders, strict=True)
    return any(border != CONSTANT and (dim.before or dim.after) for dim, border in axes)


def _prefers_columns(operation: Convolution) -> bool:
    """Where a pass for each phase of the stride would take long to plan, or the padding would be larger."""
    geometry, dims = operation.geometry, operation.geometry.short_dims
    padded = [padded_out(dim) for dim in dims]
    if 0 in (*operation.shape, *operation.inputs[0].shape) or any(
        window_count(*d[:4]) != d.windows for d in padded
    ):
        return False
    taps = math.prod(dim.kernel * dim.windows for dim in dims)
    if _mirrors_padding(operation) and 2 * taps < math.prod(dim.size for dim in padded):
        return True
    phases, forms = geometry.count_phases()
    room = min(phases * _PHASE_NUMBERS, max(_MOST_OVERLAP * math.prod(operation.shape), _FEW_NUMBERS))
    numbers = taps * geometry.batch * geometry.groups * geometry.channels
    return (phases > _FEW_PHASES or forms > _FEW_FORMS) and numbers <= room


def needs_col2im(operation: Convolution) -> bool:
    """Of a transposed convolution."""
    return _mirrors_padding(operation) or _prefers_columns(operation)


def has_cells(operation: Convolution) -> bool:
    """Whether a transposed convolution is strided, and its taps reach every phase of the stride."""
    strided = [dim for dim in operation.geometry.short_dims if dim.stride > 1]
    empty = 0 in (*operation.shape, *operation.inputs[0].shape)
    covered = all(dim.dilation == 1 and dim.kernel >= dim.stride for dim in strided)
    return bool(strided) and covered and not empty and not _mirrors_padding(operation)


def _view(shape: Shape, strides: Shape, dtype: np.dtype, alignment: int = 16) -> View:
    return View(
        shape, tuple(step * (size > 1) for step, size in zip(strides, shape, strict=True)), dtype, alignment
    )


def _pointwise(
    image: View, weight: View, result: View, *others: View, product: Product, output_stage: OutputStage
) -> ConvPlan:
    dims = tuple(PassDim(1, 1, 1, 0, size) for size in result.shape[3:])
    return ConvPlan(image, weight, result, others, (dims,), CONSTANT, True, product, output_stage)


def _scratch(chain: Chain, shape: Shape, dtype: np.dtype) -> tuple[Place, Shape]:
    """A contiguous array, with its strides."""
    return chain.scratch(math.prod(shape) * dtype.itemsize), contiguous_strides(shape, dtype.itemsize)


def _padded_sums(
    operation: Convolution, compile: Compiler, placed: Sequence[Placed], chain: Chain
) -> _Columns:
    """The result with its padding, as the columns of a window of one tap."""
    geometry, dtype = operation.geometry, operation.product.accumulator
    shape = geometry.shape_of(geometry.channels, [padded_out(dim).size for dim in geometry.short_dims])
    sums, strides = _scratch(chain, shape, dtype)
    result = operation.as_image(shape, dtype, Placed(strides))
    plan = operation.transposed_plan(placed, result, geometry.transposed_passes(unpadded=True))
    plan = plan._replace(output_stage=OutputStage(dtype, dtype))
    chain.add(compile(Convolution, plan), (IMAGE, 0), (WEIGHT, 0), sums)
    plain = [letter for letter in geometry.layout if letter not in geometry.spatial]
    axes = [geometry.layout.index(letter) for letter in (*plain, *geometry.spatial)]
    padding, order = explicit_window(geometry.short_dims).padding, " ".join([*plain, "*L K"])
    windows = Windows(1, 1, padding, 1, geometry.layout, order, operation.spec.options.pad_mode)
    return sums, (*(shape[axis] for axis in axes), 1), (*(strides[axis] for axis in axes), 0), windows


def _pointwise_weight(
    operation: Convolution, compile: Compiler, placed: Placed, chain: Chain
) -> tuple[Place, View, str]:
    """The weight with its channels and taps as the filters, and in which order those count them."""
    geometry, dtype = operation.geometry, operation.inputs[1].dtype
    shape, strides = geometry.weight_axes(placed.strides)
    channels, *taps = zip(shape[2:], strides[2:], strict=True)
    orders, merged = {"C K": [channels, *taps]}, (shape[0], math.prod(shape[2:]), shape[1], *[1] * len(taps))
    if geometry.groups == 1 or "G" in geometry.layout:
        orders["K C"] = [*taps, channels]
    for order, axes in orders.items():
        long = [axis for axis in axes if axis[0] > 1] or [(1, 0)]
        if all(outer == size * step for (_, outer), (size, step) in itertools.pairwise(long)):
            steps = strides[0], long[-1][1], strides[1], *[0] * len(taps)
            return (WEIGHT, 0), _view(merged, steps, dtype, placed.alignment), order
    dense, steps = _scratch(chain, shape, dtype)
    copy = Im2colPlan(
        copy_plan(shape, strides, steps, dtype.itemsize), bytes(dtype.itemsize), placed.alignment
    )
    chain.add(compile(Im2col, copy), (WEIGHT, 0), (WEIGHT, 0), dense)
    return dense, _view(merged, (steps[0], steps[-1], steps[1], *[0] * len(taps)), dtype), "C K"


def _products(operation: Convolution, compile: Compiler, placed: Sequence[Placed], chain: Chain) -> _Columns:
    """By a pointwise convolution, as (batch, *windows, groups, channels and taps)."""
    geometry, dtype = operation.geometry, operation.product.accumulator
    weights, weight, order = _pointwise_weight(operation, compile, placed[1], chain)
    image, (groups, filters) = operation.factor(0, placed), weight.shape[:2]
    outer = geometry.batch, *image.shape[3:]
    cols, (step, *steps) = _scratch(chain, (*outer, groups, filters), dtype)
    result = _view((outer[0], groups, filters, *outer[1:]), (step, *steps[-2:], *steps[:-2]), dtype)
    plan = _pointwise(
        image, weight, result, product=operation.product, output_stage=OutputStage(dtype, dtype)
    )
    chain.add(compile(Convolution, plan), (IMAGE, 0), weights, cols)
    shape = *outer, *((groups, filters) if "G" in geometry.layout else (1, groups * filters))
    options = geometry.layout, f"N *L G ({order})", operation.spec.options.pad_mode, geometry.flip
    return cols, shape, (step, *steps), Windows(*explicit_window(geometry.short_dims), *options)


def _times_one(
    operation: Convolution, compile: Compiler, sums: View, result: View, *addends: View
) -> Program:
    """Adds up the channels of `sums`, and applies the operation's epilogue."""
    shape = result.shape[1], 1, sums.shape[2], *[1] * len(result.shape[3:])
    ones, product = View(shape, (0,) * len(shape), sums.dtype), Product(sums.dtype, sums.dtype, sums.dtype)
    return compile(
        Convolution,
        _pointwise(sums, ones, result, *addends, product=product, output_stage=operation.output_stage),
    )


def _one_group(view: View) -> View:
    """Its channels become the groups."""
    (batch, _, *sizes), (step, group_step, *steps) = view.shape, view.strides
    alone = view._replace(shape=(batch, 1, *sizes), strides=(step, 0, *steps))
    return alone.transposed(0, 2, 1)._replace(alignment=math.gcd(view.alignment, group_step))


def _epilogue_alone(
    operation: Convolution, compile: Compiler, sums: Placed, placed: Sequence[Placed]
) -> Program:
    result = operation.as_image(operation.shape, operation.dtype, placed[-1])
    image = operation.as_image(operation.shape, operation.product.accumulator, sums)
    views = image, result, *operation.addend_views(placed, result)
    program = _times_one(operation, compile, *map(_one_group, views))
    first, last, *others = (view.strides[1] for view in views)
    steps = [first, 0, last, 0, 0, *others]

    def run(addresses: Addresses, stream: int) -> None:
        for group in range(result.shape[1]):
            program.run([at + group * step for at, step in zip(addresses, steps, strict=True)], stream)

    return program._replace(run=run, unpacked=None)


def through_col2im(operation: Convolution, compile: Compiler, placed: Sequence[Placed]) -> Program:
    chain, dtype = Chain(), operation.product.accumulator
    first_step = _products if _prefers_columns(operation) else _padded_sums
    cols, shape, strides, windows = first_step(operation, compile, placed, chain)

    def add_up(dtype_of_sums: np.dtype, sums: Place, where: Placed) -> None:
        col2im = Col2im(Col2imSpec(operation.shape, "sum", windows), [Typed(shape, dtype)], dtype_of_sums)
        chain.add(col2im.program(compile, [Placed(strides), where]), cols, cols, sums)

    if operation.output_stage == OutputStage(dtype, operation.dtype):
        add_up(operation.dtype, (RESULT, 0), placed[-1])
    else:
        sums, steps = _scratch(chain, operation.shape, dtype)
        add_up(dtype, sums, Placed(steps))
        addends = ((FIRST_OPERAND + index, 0) for index in range(len(operation.addends)))
        chain.add(
            _epilogue_alone(operation, compile, Placed(steps), placed), sums, _ONE, (RESULT, 0), *addends
        )
    return chain.program()


def summed_over_channels(operation: Convolution, compile: Compiler, placed: Sequence[Placed]) -> Program:
    """A weight gradient."""
    chain, dtype, groups = Chain(), operation.product.accumulator, operation.geometry.groups
    sums, (step, *steps) = _scratch(chain, (groups, *operation.shape), dtype)
    apart = operation.as_weight(dtype, Placed(tuple(steps)))
    apart = apart._replace(strides=(step, *apart.strides[1:]))
    if groups:
        plan: ConvPlan = operation.plan(placed)  # type: ignore[assignment]
        plan = plan._replace(weight=apart, output_stage=OutputStage(dtype, dtype))
        chain.add(operation.padded_program(compile, plan), (WEIGHT, 0), sums, (IMAGE, 0))
    result = operation.as_weight(operation.dtype, placed[-1])
    result = result._replace(shape=(1, *result.shape[1:]))
    chain.add(_times_one(operation, compile, apart.transposed(1, 2, 0), result), sums, _ONE, (RESULT, 0))
    return chain.program()
