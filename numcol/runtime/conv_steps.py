"""The two convolutions that yield bare sums first, and add up those that belong together afterwards.

A transposed one under a pad mode *folds*: it yields the padding too, which col2im returns to its pixels. One
with a long stride folds *columns*: a product for each tap of each window. The gradient of one filter that
serves every channel *pools* the channels' gradients.
"""

import copy
import functools
import itertools
import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from numcol.core.indexmath import CONSTANT
from numcol.jit.arithmetic import OutputStage, Product
from numcol.ops.columns import operation as operations
from numcol.ops.conv.geometry import ConvGeometry, Shape, padded_out
from numcol.ops.conv.operation import FORWARD, Convolution, Placed, Typed
from numcol.ops.conv.plan import ConvPlan, PassDim, View
from numcol.ops.program import Addresses, Program
from numcol.runtime import arrays, conv_dispatch, dispatch, transfer
from numcol.runtime.arrays import HOST, Array
from numcol.runtime.selector import Backend

_Terms = tuple[
    Array, Any, str, bool
]  # for col2im: columns, their window and order, and whether it is flipped


@functools.lru_cache(maxsize=32)
def _bare(operation: Convolution) -> Convolution:
    bare, geometry, dtype = copy.copy(operation), operation.geometry, operation.product.accumulator
    bare.inputs, bare.programs = operation.inputs[:2], {}
    bare.dtype, bare.output_stage = dtype, OutputStage(dtype, dtype)
    if operation.folds:
        bare.shape = geometry.shape_of(geometry.channels, [padded_out(s).size for s in geometry.short_dims])
    else:
        bare.shape = geometry.groups, *operation.shape
    return bare


class _Columns(Convolution):
    """A transposed convolution's products, as a pointwise one whose filters are the channels and the taps.

    Its weight is (groups, filters, channels), and its result (batch, *windows, groups, filters).
    """

    def __init__(self, operation: Convolution) -> None:
        vars(self).update(vars(_bare(operation)), programs={})
        geometry, dims = self.geometry, self.geometry.short_dims
        self.filters = geometry.channels * math.prod(dim.kernel for dim in dims)
        self.shape = geometry.batch, *(dim.windows for dim in dims), geometry.groups, self.filters

    def build(self, backend: Backend, device: int, placed: Sequence[Placed]) -> Program:
        (grad, weight), (batch, *windows, groups, filters) = self.inputs, self.shape
        (weight_steps, weight_alignment), ((batch_step, *steps), alignment) = placed[1:]
        image = self.as_image(grad.shape, grad.dtype, placed[0])
        weights = _view(
            (groups, filters, image.shape[2], *[1] * len(windows)),
            (*weight_steps, *[0] * len(windows)),
            weight.dtype,
            weight_alignment,
        )
        result = _view(
            (batch, groups, filters, *windows), (batch_step, *steps[-2:], *steps[:-2]), self.dtype, alignment
        )
        pass_dims = tuple(PassDim(1, 1, 1, 0, count) for count in windows)
        plan = ConvPlan(
            image, weights, result, (), (pass_dims,), CONSTANT, True, self.product, self.output_stage
        )
        return backend.conv(plan, device)


def _view(shape: Shape, strides: Shape, dtype: np.dtype, alignment: int) -> View:
    return View(
        shape, tuple(step * (size > 1) for step, size in zip(strides, shape, strict=True)), dtype, alignment
    )


def _laid_out(array: Array, shape: Shape, strides: Shape) -> Array:
    return Array(array.owner, array.library, array.address, shape, strides, array.dtype, array.device)


def _pointwise_weight(geometry: ConvGeometry, weight: Array) -> tuple[Array, str]:
    """The weight of `_Columns`, and in which order its filters count the channels and the taps."""
    shape, strides = geometry.weight_axes(weight.strides)
    channels, *taps = zip(shape[2:], strides[2:], strict=True)
    orders, merged = {"C K": [channels, *taps]}, (shape[0], math.prod(shape[2:]), shape[1])
    if geometry.groups == 1 or "G" in geometry.layout:
        orders["K C"] = [*taps, channels]
    for order, axes in orders.items():
        long = [axis for axis in axes if axis[0] > 1] or [(1, 0)]
        if all(outer == size * step for (_, outer), (size, step) in itertools.pairwise(long)):
            return _laid_out(weight, merged, (strides[0], long[-1][1], strides[1])), order
    dense = transfer.copied(_laid_out(weight, shape, strides), weight.device)
    return _laid_out(dense, merged, (dense.strides[0], dense.strides[-1], dense.strides[1])), "C K"


class _Finishing(Convolution):
    """Multiplies by one: that pools, or it applies the bias and the epilogue to what has been folded."""

    def __init__(self, operation: Convolution) -> None:
        vars(self).update(vars(operation), kind=FORWARD, programs={})
        dtype = operation.product.accumulator
        self.inputs = Typed(self.shape, dtype), Typed((), dtype), *operation.inputs[2:]
        self.product = Product(dtype, dtype, dtype)

    def build(self, backend: Backend, device: int, placed: Sequence[Placed]) -> Program:
        geometry, dtype, groups, steps = self.geometry, self.product.accumulator, 1, [0] * (len(placed) + 2)
        if self.pools:
            image = self.as_weight(dtype, placed[0]).transposed(1, 2, 0)
            result = View(*geometry.weight_axes(placed[-1][0]), self.dtype, placed[-1][1])
            views = [image, result._replace(shape=(1, *result.shape[1:]))]
        else:
            result = self.as_image(self.shape, self.dtype, placed[-1])
            views = [self.as_image(self.shape, dtype, placed[0]), result, *self.operand_views(placed, result)]
            # The channels become the groups, so the groups take turns.
            groups, (first, last, *others) = geometry.groups, (view.strides[1] for view in views)
            steps, views = [first, 0, last, 0, 0, *others], [_one_group(view) for view in views]
        image, result, *operands = views
        shape = (result.shape[1], 1, image.shape[2], *[1] * len(geometry.dims))
        ones = View(shape, (0,) * len(shape), dtype)
        pass_dims = tuple(PassDim(1, 1, 1, 0, size) for size in result.shape[3:])
        plan = ConvPlan(
            image,
            ones,
            result,
            tuple(operands),
            (pass_dims,),
            CONSTANT,
            True,
            self.product,
            self.output_stage,
        )
        program = backend.conv(plan, device)

        def run(addresses: Addresses, stream: int) -> None:
            for group in range(groups):
                program.run([at + group * step for at, step in zip(addresses, steps, strict=True)], stream)

        return program._replace(run=run, unpacked=None)


def _one_group(view: View) -> View:
    (batch, _, *sizes), (step, group_step, *steps) = view.shape, view.strides
    alone = view._replace(shape=(batch, 1, *sizes), strides=(step, 0, *steps))
    return alone.transposed(0, 2, 1)._replace(alignment=math.gcd(view.alignment, group_step))


_columns = functools.lru_cache(maxsize=32)(_Columns)
_finishing = functools.lru_cache(maxsize=32)(_Finishing)


def _padded_sums(operation: Convolution, inputs: list[Array], backend: object) -> _Terms:
    geometry = operation.geometry
    sums = arrays.read(conv_dispatch.run(_bare(operation), inputs[:2], None, None, backend), "sums")
    plain = [letter for letter in geometry.layout if letter not in geometry.spatial]
    axes = [geometry.layout.index(letter) for letter in (*plain, *geometry.spatial)]
    shape, strides = (tuple(values[axis] for axis in axes) for values in (sums.shape, sums.strides))
    window = 1, 1, tuple((dim.before, dim.after) for dim in geometry.short_dims), 1
    return _laid_out(sums, (*shape, 1), (*strides, 0)), window, " ".join([*plain, "*L K"]), False


def _products(operation: Convolution, inputs: list[Array], backend: object) -> _Terms:
    geometry, dims = operation.geometry, operation.geometry.short_dims
    weight, order = _pointwise_weight(geometry, inputs[1])
    cols = arrays.read(
        conv_dispatch.run(_columns(operation), [inputs[0], weight], None, None, backend), "sums"
    )
    if "G" not in geometry.layout:
        *outer, groups, filters = cols.shape
        cols = _laid_out(cols, (*outer, 1, groups * filters), (*cols.strides[:-1], cols.dtype.itemsize))
    _, kernel, stride, dilation, before, after, _ = zip(*dims, strict=True)
    return (
        cols,
        (kernel, stride, tuple(zip(before, after, strict=True)), dilation),
        f"N *L G ({order})",
        geometry.flip,
    )


def _fold(operation: Convolution, terms: _Terms, dtype: np.dtype, *arguments: Any) -> Any:
    cols, window, order, flip = terms
    fold = operations.col2im_operation(
        cols.shape, operation.shape, window, operation.geometry.layout, order, operation.pad_mode, flip,
        (cols.dtype, dtype, "sum", False, False), b"",
    )  # fmt: skip
    return dispatch.run(fold, cols, *arguments)


def run(operation: Convolution, inputs: list[Array], out: Any, target: Array | None, backend: object) -> Any:
    first, dtype = inputs[0], operation.product.accumulator
    if target is not None:
        dispatch.check_out(operation.shape, operation.dtype, first, target)
    if operation.folds:
        terms = (_products if operation.by_columns else _padded_sums)(operation, inputs, backend)
        if operation.output_stage == OutputStage(dtype, operation.dtype):
            return _fold(operation, terms, operation.dtype, out, target, backend)
        sums = arrays.read(_fold(operation, terms, dtype, None, None, backend), "sums")
    else:
        sums = arrays.read(conv_dispatch.run(_bare(operation), inputs[:2], None, None, backend), "sums")
    stream = 0 if first.device == HOST else first.library.stream(first)
    constant = transfer.constant(np.ones(1, dtype), 1)
    one = Array(
        first.owner, first.library, constant.address(first.device, stream), (), (), dtype, first.device
    )
    return conv_dispatch.run(_finishing(operation), [sums, one, *inputs[2:]], out, target, backend)
