"""The operator ``numcol::opaque``: a whole call that has no derivative, such as one on integers, with an
epilogue function, or of a `Conv`. Its constants travel as JSON, so that a graph can be saved."""

import json
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, get_type_hints

import numpy as np
import torch

from numcol.core import dtypes
from numcol.core.arguments import ExactNumber, as_number
from numcol.internals.torch import below_autograd, is_recording, vmapped
from numcol.interop import handles
from numcol.interop.torch import flops
from numcol.interop.torch.registry import Tensor, add_kernels, define, one_by_one
from numcol.jit.epilogue import snapshot
from numcol.ops.operation import OPERATIONS, Operation, UserFunction
from numcol.runtime import dispatch
from numcol.runtime.arrays.torch import refuse_tracked, torch_dtype


def _rebuilt(hint: Any, value: Any) -> Any:
    """JSON has made lists of a spec's tuples."""
    if not isinstance(value, list):
        return value
    if hasattr(hint, "_fields"):
        return hint(*map(_rebuilt, get_type_hints(hint).values(), value))
    return tuple(_rebuilt(None, entry) for entry in value)


def _run(
    tensors: Sequence[Tensor], shape: Any, dtype: Any, flops: int, sizes: Sequence[int], text: str
) -> Tensor:
    decoders: dict[str, Any] = {
        "tensor": tensors.__getitem__,
        "size": sizes.__getitem__,
        "complex": lambda parts: complex(*parts),
        "number": lambda value: as_number("number", value),
        "function": lambda handle: handles.find(handle).thawed(),
        "weights": handles.find,
    }
    name, spec, inputs, start, backend = json.loads(
        text, object_hook=lambda entry: decoders[entry["kind"]](entry["value"])
    )
    out = None if start is None else start.clone(memory_format=torch.contiguous_format)
    kind = OPERATIONS[name]
    return dispatch.run(kind, _rebuilt(kind.Spec, spec), inputs, dtypes.as_dtype(dtype), out, backend)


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


_SCHEMA = (
    "(Tensor[] tensors, SymInt[] shape, ScalarType dtype, SymInt flops, SymInt[] sizes, str call) -> Tensor"
)
_operator = define("opaque", _SCHEMA, _run, _fake)
add_kernels("opaque", _tracking, _batching)
flops.add({"opaque": lambda tensors, shape, dtype, count, *constants, out_val: count})


@dataclass(frozen=True)
class _Frozen:
    """A user's function, as it was when a graph was traced."""

    kind: type[UserFunction]
    function: snapshot.Frozen

    def thawed(self) -> UserFunction:
        return self.kind.of(self.function)


def frozen(given: UserFunction) -> snapshot.Frozen:
    return snapshot.Frozen(given.whole(given.function), given.function)


def call(
    operation: Operation, spec: Any, inputs: Sequence[Any], start: Tensor | None, backend: Any
) -> Tensor:
    """`start` is what to add to, if anything."""
    tensors: list[Tensor] = []
    sizes: list[Any] = []
    named: list[Any] = []  # a handle alone would not keep them alive

    def encoded(value: Any) -> Any:
        if isinstance(value, torch.Tensor | torch.SymInt):
            kind, kept = ("tensor", tensors) if isinstance(value, torch.Tensor) else ("size", sizes)
            kept.append(value)
            return {"kind": kind, "value": len(kept) - 1}
        if isinstance(value, complex):
            return {"kind": "complex", "value": [value.real, value.imag]}
        if isinstance(value, ExactNumber):
            return {"kind": "number", "value": value.value}
        if isinstance(value, np.generic):
            return value.item()
        is_function = isinstance(value, UserFunction)
        named.append(_Frozen(type(value), frozen(value)) if is_function else value)
        handle = handles.issue(named[-1])
        return {
            "kind": "function" if is_function else "weights",
            "value": handles.keep(handle) if is_recording() else handle,
        }

    text = json.dumps([operation.name, spec, inputs, start, backend], default=encoded)
    flops.teach_counters()
    return _operator(tensors, operation.shape, torch_dtype(operation.dtype), operation.flops, sizes, text)
