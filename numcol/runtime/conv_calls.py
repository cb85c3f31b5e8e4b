"""The convolutions on arrays in memory: reading their arguments."""

import copy
from collections.abc import Callable
from typing import Any

import numpy as np

from numcol.core import dtypes, indexmath
from numcol.core.arguments import check_flag, check_options, is_plain
from numcol.core.errors import check_choice
from numcol.core.layout import check_pattern
from numcol.core.window import Window, integer
from numcol.jit import arithmetic, epilogue
from numcol.ops.conv.geometry import Options
from numcol.ops.conv.operation import FACTORS, Convolution, convolution
from numcol.runtime import arrays, conv_dispatch, conv_steps, transfer
from numcol.runtime.arrays import NUMPY, Array
from numcol.runtime.selector import CHOICES

_PYTHON_NUMBERS = bool, int, float, complex
_NUMBERS = *_PYTHON_NUMBERS, np.generic


def options(
    stride: Any, padding: Any, dilation: Any, groups: Any, layout: Any, weight_layout: Any, pad_mode: Any,
    flip: Any, compute_dtype: Any, fastmath: Any,
) -> Options:  # fmt: skip
    if not (type(stride) is type(padding) is type(dilation) is int or is_plain((stride, padding, dilation))):
        window = Window(1, stride=stride, padding=padding, dilation=dilation)
        stride, padding, dilation = window.stride, window.padding, window.dilation
    if type(groups) is not int or groups < 1:
        groups = integer("groups", groups, 1)
    check_options(layout, None, pad_mode, flip)
    if weight_layout is not None and type(weight_layout) is not str:
        check_pattern("weight_layout", weight_layout)
    if type(fastmath) is not bool:
        check_flag("fastmath", fastmath)
    rounding = None if compute_dtype is None else arithmetic.rounding(compute_dtype)
    fields = stride, padding, dilation, groups, layout, weight_layout, pad_mode, flip, rounding, fastmath
    return tuple.__new__(Options, fields)  # half the time of its constructor


def check_early(chosen: Options, dtype: Any, backend: Any) -> None:
    """What can be told before there is an image."""
    Window(1, stride=chosen.stride, padding=chosen.padding, dilation=chosen.dilation)
    check_choice("pad_mode", chosen.pad_mode, indexmath.BORDERS)
    if dtype is not None:
        dtypes.check_summable("dtype", dtypes.as_dtype(dtype))
    if backend is not None:
        check_choice("backend", backend, CHOICES)


def read(value: Any, name: str) -> Any:
    """An `Array`, or a single number as it is: that goes with arrays on any device."""
    is_scalar = not value.ndim if type(value) is np.ndarray else isinstance(value, _NUMBERS)
    return value if is_scalar else arrays.read(value, name)


def read_operands(operands: Any, read: Callable[[Any, str], Any] = read) -> list[Any]:
    if not isinstance(operands, (tuple, list)):
        raise TypeError(f"operands must be a tuple, such as (residual,); got {type(operands).__name__}")
    return [read(operand, f"operands[{index}]") for index, operand in enumerate(operands)]


def kept(value: Any, name: str) -> Any:
    """A private copy of what `read` yields."""
    if type(value) is not Array:
        return copy.copy(value)
    dtypes.check_summable(name, value.dtype)
    return transfer.copied(value, value.device)


def typed(value: Any) -> tuple[Any, Any, bool]:
    """The fields of a `Typed`, which takes too long to make at every call."""
    if type(value) is Array:
        return value.shape, value.dtype, False
    if hasattr(value, "dtype"):
        return (), dtypes.native(value.dtype), True
    return (), next(kind for kind in _PYTHON_NUMBERS if isinstance(value, kind)), True


def scalar_as_array(operation: Convolution, index: int, value: Any) -> Array:
    dtype, name = operation.output_stage.operands[index - 2], operation.names[index]
    if isinstance(value, int):
        dtypes.scalar_bytes(name, value, dtype)
    with np.errstate(over="ignore"):
        return NUMPY.view(np.array(value, dtype), name)


def _place(operation: Convolution, inputs: list[Any]) -> None:
    """Turns the scalars into arrays, and checks that the others lie together."""
    first = inputs[0]
    for index in range(1, len(inputs)):
        value = inputs[index]
        if type(value) is not Array:
            inputs[index] = scalar_as_array(operation, index, value)
        elif value.device != first.device:
            raise ValueError(
                f"{operation.names[index]} must be on {first.where}, like {operation.names[0]}; "
                f"got an array on {value.where}"
            )


def checked(
    kind: str, inputs: list[Any], biased: bool, chosen: Options, extra: Any, taken: Any, dtype: Any,
    target: Array | None,
) -> Convolution:  # fmt: skip
    """`inputs` are the two factors, any bias and the operands, as `read` yields them.

    They become arrays, and the epilogue's run-time numbers join them.
    """
    result = dtypes.as_dtype(dtype) if dtype is not None else target and dtypes.native(target.dtype)
    types = tuple(map(typed, inputs))
    try:
        operation = convolution(kind, types, biased, chosen, extra, taken, result)
        if result is None and (own := inputs[0].library.default_dtype(operation.dtype)) != operation.dtype:
            operation = convolution(kind, types, biased, chosen, extra, taken, own)
    except epilogue.NeedsConstants:
        return checked(kind, inputs, biased, chosen, extra, epilogue.settled(taken.whole), dtype, target)
    if type(taken) is epilogue.WithNumbers:
        inputs += taken.values
    _place(operation, inputs)
    return operation


def convolve(
    kind: str, given: tuple[Any, Any, Any], operands: Any, chosen: Options, extra: Any, function: Any,
    dtype: Any, out: Any, backend: Any,
) -> Any:  # fmt: skip
    """`given` has the two factors and the bias, as the user passed them."""
    (first, second, bias), names = given, FACTORS[kind]
    inputs = [arrays.read(first, names[0]), arrays.read(second, names[1])]
    if bias is not None:
        inputs.append(read(bias, "bias"))
    if type(operands) is not tuple or operands:
        inputs += read_operands(operands)
    target = None if out is None else arrays.view(out, "out")
    operation = checked(kind, inputs, bias is not None, chosen, extra, epilogue.take(function), dtype, target)
    run = conv_steps.run if operation.folds or operation.pools else conv_dispatch.run
    return run(operation, inputs, out, target, backend)
