"""The convolutions' options, fit to key a cache."""

from typing import Any, NamedTuple

from numcol.core.arguments import Number, check_flag, check_options, is_plain
from numcol.core.layout import check_pattern
from numcol.core.pad_modes import PadModes
from numcol.core.window import Pads, Shape, Steps, checked_window, integer
from numcol.jit import arithmetic, epilogue
from numcol.jit.epilogue import Formula
from numcol.ops.operation import UserFunction


class Options(NamedTuple):
    """Those that every convolution takes."""

    stride: Steps
    padding: Pads
    dilation: Steps
    groups: int
    layout: str | None
    weight_layout: str | None
    pad_mode: PadModes
    flip: bool
    compute_dtype: str | None
    fastmath: bool


class ConvSpec(NamedTuple):
    options: Options
    epilogue: str | Formula | UserFunction | None = None
    pad_value: Number = 0


class TransposeSpec(NamedTuple):
    options: Options
    epilogue: str | Formula | UserFunction | None = None
    output_padding: Steps = 0


class GradImageSpec(NamedTuple):
    image_shape: Shape
    options: Options


class GradWeightSpec(NamedTuple):
    weight_shape: Shape
    options: Options
    pad_value: Number = 0


def as_options(
    stride: Any, padding: Any, dilation: Any, groups: Any, layout: Any, weight_layout: Any, pad_mode: Any,
    flip: Any, compute_dtype: Any, fastmath: Any,
) -> Options:  # fmt: skip
    if not (type(stride) is type(padding) is type(dilation) is int or is_plain((stride, padding, dilation))):
        _, stride, padding, dilation = checked_window(1, stride, padding, dilation)
    if type(groups) is not int or groups < 1:
        groups = integer("groups", groups, 1)
    pad_mode = check_options(layout, None, pad_mode, flip)
    if weight_layout is not None and type(weight_layout) is not str:
        check_pattern("weight_layout", weight_layout)
    if type(fastmath) is not bool:
        check_flag("fastmath", fastmath)
    rounding = None if compute_dtype is None else arithmetic.rounding(compute_dtype)
    fields = stride, padding, dilation, groups, layout, weight_layout, pad_mode, flip, rounding, fastmath
    return tuple.__new__(Options, fields)  # half the time of its constructor


def as_epilogue(given: Any) -> str | Formula | UserFunction | None:
    return UserFunction.of(given) if callable(given) else epilogue.take(given)


def as_operands(operands: Any) -> Any:
    if not isinstance(operands, (tuple, list)):
        raise TypeError(f"operands must be a tuple, such as (residual,); got {type(operands).__name__}")
    for index, operand in enumerate(operands):
        if operand is None:
            raise TypeError(f"operands[{index}] must be an array or a number; got None")
    return operands
