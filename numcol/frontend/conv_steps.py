"""The two convolutions that yield bare sums first, and add up those that belong together afterwards.

A transposed one under a pad mode *folds*: it yields the padding too, which col2im returns to its pixels. The
gradient of one filter that serves every channel *pools* the channels' gradients.
"""

import copy
import functools
import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from numcol import arrays
from numcol.arithmetic import Finish, Product
from numcol.arrays import HOST, Array
from numcol.backend import Backend
from numcol.conv_geometry import padded_out
from numcol.conv_plan import Addresses, ConvPlan, Course, Program, View
from numcol.frontend import conv_dispatch, dispatch, operations, transfer
from numcol.frontend.conv_operations import FORWARD, Convolution, Placed, Typed
from numcol.indexmath import CONSTANT


@functools.lru_cache(maxsize=32)
def _bare(operation: Convolution) -> Convolution:
    bare, geometry, dtype = copy.copy(operation), operation.geometry, operation.product.accumulator
    bare.inputs, bare.programs = operation.inputs[:2], {}
    bare.dtype, bare.finish = dtype, Finish(dtype, dtype)
    if operation.folds:
        bare.shape = geometry.shape_of(geometry.channels, [padded_out(s).size for s in geometry.slides])
    else:
        bare.shape = geometry.groups, *operation.shape
    return bare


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
        shape = (result.shape[1], 1, image.shape[2], *[1] * len(geometry.slides))
        ones = View(shape, (0,) * len(shape), dtype)
        courses = tuple(Course(1, 1, 1, 0, size) for size in result.shape[3:])
        plan = ConvPlan(
            image, ones, result, tuple(operands), (courses,), CONSTANT, True, self.product, self.finish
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


_finishing = functools.lru_cache(maxsize=32)(_Finishing)


def _fold(operation: Convolution, sums: Array, dtype: np.dtype, *arguments: Any) -> Any:
    geometry = operation.geometry
    plain = [letter for letter in geometry.layout if letter not in geometry.spatial]
    axes = [geometry.layout.index(letter) for letter in (*plain, *geometry.spatial)]
    shape, strides = ((*(values[axis] for axis in axes), 1) for values in (sums.shape, sums.strides))
    cols = Array(sums.owner, sums.library, sums.address, shape, (*strides[:-1], 0), sums.dtype, sums.device)
    window = 1, 1, tuple((slide.before, slide.after) for slide in geometry.slides), 1
    fold = operations.col2im_operation(
        shape, operation.shape, window, geometry.layout, " ".join([*plain, "*L K"]), operation.pad_mode,
        False, (sums.dtype, dtype, "sum", False, False), b"",
    )  # fmt: skip
    return dispatch.run(fold, cols, *arguments)


def run(operation: Convolution, inputs: list[Array], out: Any, target: Array | None, backend: object) -> Any:
    first, dtype = inputs[0], operation.product.accumulator
    if target is not None:
        dispatch.check_out(operation.shape, operation.dtype, first, target)
    sums = arrays.read(conv_dispatch.run(_bare(operation), inputs[:2], None, None, backend), "sums")
    if operation.folds:
        if operation.finish == Finish(dtype, operation.dtype):
            return _fold(operation, sums, operation.dtype, out, target, backend)
        sums = arrays.read(_fold(operation, sums, dtype, None, None, backend), "sums")
    stream = 0 if first.device == HOST else first.library.stream(first)
    constant = transfer.constant(np.ones(1, dtype), 1)
    one = Array(
        first.owner, first.library, constant.address(first.device, stream), (), (), dtype, first.device
    )
    return conv_dispatch.run(_finishing(operation), [sums, one, *inputs[2:]], out, target, backend)
