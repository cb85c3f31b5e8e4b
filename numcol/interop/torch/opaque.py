"""The operator ``numcol::opaque``: a whole call that has no derivative, such as one on integers, with an
epilogue function, or of a `Conv`. Its constants travel as JSON, so that a graph can be saved."""

import json
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch

from numcol.interop import handles
from numcol.interop.torch import flops
from numcol.interop.torch.columns import Windows
from numcol.interop.torch.registry import Tensor, add_kernels, below_autograd, define, one_by_one, vmapped
from numcol.jit import epilogue
from numcol.jit.epilogue import snapshot
from numcol.ops.conv.operation import GRAD_IMAGE, GRAD_WEIGHT
from numcol.runtime import column_calls, conv_calls
from numcol.runtime.arrays.torch import is_recording, refuse_tracked, torch_dtype


def _col2im(
    shape: tuple[int, ...], dtype: Any, cols: Tensor, windows: list[Any], reduction: list[Any], start: Tensor
) -> Tensor:
    """`start` is what to add to, if anything."""
    out = None if start is None else start.clone(memory_format=torch.contiguous_format)
    placed, (reduce, weights, fill) = Windows(*windows), reduction
    return column_calls.col2im(
        cols, shape, *placed.placing(), reduce, weights, fill, dtype, out, out is not None, placed.backend
    )


def _conv(
    shape: tuple[int, ...], dtype: Any, kind: str, given: Any, operands: Any, options: list[Any], extra: Any,
    function: Any, backend: Any,
) -> Tensor:  # fmt: skip
    extra = shape if kind in (GRAD_IMAGE, GRAD_WEIGHT) else tuple(extra) if isinstance(extra, list) else extra
    return conv_calls.convolve(
        kind, given, operands, conv_calls.options(*options), extra, function, dtype, None, backend
    )


def _layer(
    shape: tuple[int, ...], dtype: Any, handle: str, image: Tensor, operands: Any, cast: bool
) -> Tensor:
    """`cast` if the dtype is that of an `out`, and so need not be the layer's own."""
    return handles.find(handle)._layer.call(
        image, operands, image.new_empty(shape, dtype=dtype) if cast else None
    )


_BODIES: dict[str, Any] = {"col2im": _col2im, "conv": _conv, "layer": _layer}


def _run(tensors: Sequence[Tensor], shape: Sequence[int], dtype: Any, operations: int, text: str) -> Tensor:
    def decoded(entry: dict[str, Any]) -> Any:
        ((kind, value),) = entry.items()
        return (
            tensors[value]
            if kind == "tensor"
            else complex(*value)
            if kind == "complex"
            else handles.find(value)
        )

    name, *arguments = json.loads(text, object_hook=decoded)
    return _BODIES[name](tuple(shape), dtype, *arguments)


def _fake(tensors: Sequence[Tensor], shape: Sequence[int], dtype: Any, *constants: Any) -> Tensor:
    first = tensors[0]
    if not first.is_meta and any(tensor.is_meta for tensor in tensors):
        raise ValueError(f"a call's tensors must be on {first.device}; got one on meta")
    return first.new_empty(shape, dtype=dtype)


def _tracking(keys: Any, tensors: Sequence[Tensor], *constants: Any) -> Tensor:
    for tensor in tensors:
        refuse_tracked(tensor, "an input")
    return below_autograd(_operator, keys, tensors, *constants)


def _batching(tensors: Sequence[Tensor], *constants: Any) -> Tensor:
    def batch(count: int, pairs: Sequence[Any]) -> Tensor:
        return one_by_one(lambda each: _operator(each, *constants), count, pairs)

    return vmapped(tensors, lambda: _operator(tensors, *constants), batch)


_SCHEMA = "(Tensor[] tensors, SymInt[] shape, ScalarType dtype, SymInt operations, str call) -> Tensor"
_operator = define("opaque", _SCHEMA, _run, _fake)
add_kernels("opaque", _tracking, _batching)
flops.add({"opaque": lambda tensors, shape, dtype, operations, text, out_val: operations})


def frozen(function: Any) -> snapshot.Frozen:
    epilogue.take(function)  # for its errors
    return snapshot.Frozen(snapshot.take(function), function)


def call(name: str, shape: Sequence[int], dtype: np.dtype, operations: int, *arguments: Any) -> Tensor:
    """`arguments` are the body's, and the result lies with the first tensor among them."""
    tensors: list[Tensor] = []
    functions: list[snapshot.Frozen] = []  # a handle alone would not keep them alive

    def encoded(value: Any) -> Any:
        if isinstance(value, torch.Tensor):
            tensors.append(value)
            return {"tensor": len(tensors) - 1}
        if isinstance(value, complex):
            return {"complex": [value.real, value.imag]}
        if isinstance(value, np.generic):
            return value.item()
        functions.append(frozen(value))
        handle = handles.issue(functions[-1])
        return {"function": handles.keep(handle) if is_recording() else handle}

    text = json.dumps([name, *arguments], default=encoded)
    flops.teach_counters()
    return _operator(tensors, tuple(shape), torch_dtype(dtype), operations, text)
