"""Any operation's call as PyTorch's operators, with sizes that may be symbols.

A call on floats becomes differentiable operators, since its graph may be differentiated later.
Any other is opaque.
"""

from collections.abc import Sequence
from typing import Any

import numpy as np
import torch

from numcol.core import dtypes
from numcol.core.arguments import fixed
from numcol.interop.torch import opaque, operators, sizes
from numcol.interop.torch.observers import check_dense, is_dispatched
from numcol.interop.torch.registry import Tensor
from numcol.ops.operation import Operation
from numcol.runtime import arrays, transfer
from numcol.runtime.arrays.torch import as_tensor, dtype_of, refuse_tracked, tracks_gradients
from numcol.runtime.workspace import Weights


def _input(kind: type[Operation], index: int, value: Any, first: Tensor) -> Any:
    """A tensor. Past the operation's arrays, None and Python's numbers stay as they are."""
    if kind.has_places and index == 1:
        return as_tensor(value, kind.input_name(index)).to(first.device)
    if isinstance(value, torch.Tensor | Weights):
        return value
    value = fixed(value)
    if (
        index >= len(kind.arrays)
        and not kind.on_host
        and (value is None or type(value) in (bool, int, float, complex))
    ):
        return value
    tensor = as_tensor(value, kind.input_name(index))
    return tensor if tensor.ndim else tensor.to(first.device)


def _values(given: Any, name: str) -> np.ndarray:
    """To check. A tensor that the dispatcher watches may have none, and zeros stand in for them."""
    if not isinstance(given, torch.Tensor):
        return transfer.to_numpy(arrays.read(given, name))
    if is_dispatched(given):
        return np.zeros([int(size) for size in sizes.of(given)], dtype_of(given, name))
    return np.array(given.detach().tolist())


def _has_arithmetic(dtype: np.dtype) -> bool:
    """PyTorch has little in float8."""
    return dtypes.is_complex(dtype) or (dtypes.is_float(dtype) and dtype.itemsize > 1)


def call(
    kind: type[Operation], spec: Any, given: Sequence[Any], dtype: np.dtype | None,
    out: Tensor | None, backend: Any, tracked: bool,
) -> Tensor:  # fmt: skip
    check_dense(kind.arrays[0], first := given[0])
    inputs = [_input(kind, index, value, first) for index, value in enumerate(given)]
    operation = operators.checked(
        kind, spec, inputs, dtype_of(out, "out") if dtype is None and out is not None else dtype
    )
    if operation.results:
        return tuple(call(kind, each, given, dtype, out, backend, tracked) for each in operation.results)
    if kind.on_host and len(given) > len(kind.arrays + kind.optional):
        operation.constant(_values(given[-1], kind.on_host))
    if out is None and operation.has_derivative and Weights not in map(type, inputs):
        if tracked and not (dtypes.is_float(operation.dtype) or dtypes.is_complex(operation.dtype)):
            raise ValueError(
                f"dtype must be a float for a result that requires grad; got {operation.dtype}: "
                "detach the input"
            )
        if tracked or (_has_arithmetic(operation.inputs[0].dtype) and _has_arithmetic(operation.dtype)):
            return operation.differentiable(operators.Namespace(backend), *inputs)
    for index, value in enumerate(inputs):
        if isinstance(value, torch.Tensor):
            if kind.instead and not operation.has_derivative and tracks_gradients(value):
                name = kind.input_name(index)
                raise ValueError(f"{name} requires grad, and the result would not: detach it. {kind.instead}")
            refuse_tracked(value, kind.input_name(index))
    if out is None:
        return opaque.call(operation, spec, inputs, None, backend)
    refuse_tracked(out, "out")
    if sizes.of(out) != operation.shape:
        raise ValueError(f"out must have shape {operation.shape}; got {sizes.of(out)}")
    if dtype_of(out, "out") != operation.dtype:
        raise TypeError(f"out must have dtype {operation.dtype}; got {out.dtype}")
    if out.device != first.device:
        raise ValueError(f"out must be on {first.device}, like the input; got a tensor on {out.device}")
    return out.copy_(opaque.call(operation, spec, inputs, out if operation.accumulates else None, backend))
