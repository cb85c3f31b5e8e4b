"""The operator ``numcol::NAME`` of each operation that has an adjoint, derived from its declaration.

Its arguments are the tensors and then its `Constants`. The result has the first tensor's dtype.
"""

import functools
import itertools
import threading
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np
import torch

from numcol.core import dtypes
from numcol.core.layout import spatial_letters
from numcol.core.window import Shape, WindowDim
from numcol.internals.torch import is_tracing
from numcol.interop import batching
from numcol.interop.torch import flops, opaque, sizes
from numcol.interop.torch.registry import Rules, Tensor, register
from numcol.interop.torch.schema import Constants
from numcol.ops import operation as declared
from numcol.ops.operation import Operation
from numcol.runtime import dispatch
from numcol.runtime.arrays.torch import dtype_of, torch_dtype
from numcol.runtime.call import typed

_defined: dict[type[Operation], "_Derived"] = {}
_defining = threading.Lock()


def checked(kind: type[Operation], spec: Any, inputs: Sequence[Any], dtype: np.dtype | None) -> Operation:
    types = tuple([
        (sizes.of(value), dtype_of(value, kind.input_name(index)), False) if isinstance(value, torch.Tensor)
        else typed(dispatch.signature(value))
        for index, value in enumerate(inputs)
    ])  # fmt: skip
    operation: Operation = sizes.through_cache(declared.checked, kind, spec, types, dtype)
    return operation


class Namespace:
    """PyTorch, as the `xp` of an operation's derivatives."""

    def __init__(self, backend: str | None) -> None:
        self._backend = backend

    def __getattr__(self, name: str) -> Any:
        return getattr(torch, name)

    def apply(self, kind: type[Operation], spec: Any, *inputs: Any) -> Tensor:
        rules = _defined.get(kind) or _define(kind)
        return rules.call(*inputs, spec, self._backend)

    def opaque(self, kind: type[Operation], spec: Any, dtype: np.dtype, *inputs: Any) -> Tensor:
        return opaque.call(checked(kind, spec, inputs, dtype), spec, inputs, None, self._backend)

    def astype(self, array: Tensor, dtype: np.dtype) -> Tensor:
        return array.to(torch_dtype(dtype))

    def stop_gradient(self, array: Tensor) -> Tensor:
        return array.detach()

    def placed(self, values: Any, dtype: np.dtype, like: Tensor) -> Tensor:
        tensor = values if isinstance(values, torch.Tensor) else torch.tensor(values)
        return tensor.to(like.device, torch_dtype(dtype))

    def placeholder(self, shape: Shape, like: Tensor) -> Tensor:
        return like.new_empty_strided(shape, [0] * len(shape))

    def pad_to(self, array: Tensor, shape: Shape) -> Tensor:
        if shape == (given := sizes.of(array)):
            return array
        pads = [pad for size, has in zip(shape[::-1], given[::-1], strict=True) for pad in (0, size - has)]
        return torch.nn.functional.pad(array, pads)

    def activation(self, name: str, array: Tensor) -> Tensor:
        if name == "gelu_tanh":
            return torch.nn.functional.gelu(array, approximate="tanh")
        return getattr(torch.nn.functional, name)(array)

    def padded_for(self, image: Tensor, padding: Any, layout: str, dims: Sequence[WindowDim]) -> Tensor:
        """Only `jit.trace` needs this, since it has no guards."""
        if is_tracing() and padding in ("same", "same_lower", "cover"):
            for letter, dim in zip(spatial_letters(layout), dims, strict=True):
                if dim.stride > 1:
                    image = image.unflatten(axis := layout.index(letter), (1, dim.size)).squeeze(axis)
        return image


class _Shaped(NamedTuple):
    """Stands in for an input whose values the derivatives do not need."""

    shape: Sequence[int]


class _Derived(Rules):
    call: Callable[..., Tensor]

    def __init__(self, kind: type[Operation]) -> None:
        self.kind, self.name, self.constants = kind, kind.name, Constants(kind.Spec, kind.keywords)
        tensors = [f"Tensor {name}" for name in kind.arrays] + [f"Tensor? {name}" for name in kind.optional]
        self.schema = f"({', '.join(tensors)}, {self.constants}) -> Tensor"
        self.tensors = len(tensors)

    def _spec(self, constants: Sequence[Any]) -> Any:
        return self.constants.rebuild(constants)[0]

    def spelt_out(self, arguments: Sequence[Any]) -> Sequence[Any]:
        *tensors, spec, backend = arguments
        if type(spec) is not self.kind.Spec:
            return arguments
        return *tensors, *self.constants.flatten(spec, backend)

    def _checked(self, arguments: Sequence[Any]) -> Operation:
        spec = self._spec(arguments[self.tensors :])
        return checked(
            self.kind, spec, arguments[: self.tensors], dtype_of(arguments[0], self.kind.arrays[0])
        )

    def run(self, *arguments: Any) -> Tensor:
        spec, backend = self.constants.rebuild(arguments[self.tensors :])
        dtype = dtypes.as_dtype(arguments[0].dtype)
        return dispatch.run(self.kind, spec, arguments[: self.tensors], dtype, None, backend)

    def fake(self, *arguments: Any) -> Tensor:
        """A tensor on the meta device sends the whole call here, and must not yield a real, unfilled one."""
        first, *others = (tensor for tensor in arguments[: self.tensors] if tensor is not None)
        for other in others:
            if other.device != first.device:
                raise ValueError(
                    f"{self.name}'s tensors must be on {first.device}; got one on {other.device}"
                )
        operation = self._checked(arguments)
        return first.new_empty(operation.shape, dtype=torch_dtype(operation.dtype))

    def saved(self, *arguments: Any) -> Sequence[Tensor]:
        if self.kind.has_places:  # it is linear in the other
            return None, arguments[1]
        return arguments[: self.kind.inputs_to_keep(self._spec(arguments[self.tensors :]))]

    def _recalled(self, context: Any) -> tuple[Namespace, Any, list[Any]]:
        inputs = [
            _Shaped(shape) if saved is None and shape is not None else saved
            for saved, shape in itertools.zip_longest(context.saved_tensors, context.shapes)
        ]
        spec, backend = self.constants.rebuild(context.constants)
        return Namespace(backend), spec, inputs

    def backward(self, context: Any, grad: Tensor) -> Sequence[Tensor]:
        xp, spec, inputs = self._recalled(context)
        return self.kind.adjoint(xp, spec, grad, inputs, context.needs_input_grad)

    def tangent(self, context: Any, *tangents: Tensor) -> Tensor:
        return self.kind.tangent(*self._recalled(context), tangents)

    def batched(self, count: int, *arguments: Any) -> Tensor | None:
        pairs, (spec, backend) = arguments[: self.tensors], self.constants.rebuild(arguments[self.tensors :])
        tensors, varying = zip(*pairs, strict=True)
        one = [tensor[0] if varies else tensor for tensor, varies in pairs]
        operation = checked(self.kind, spec, one, dtype_of(one[0], self.kind.arrays[0]))
        apply = functools.partial(Namespace(backend).apply, self.kind)
        return batching.as_one_call(torch, operation, count, tensors, varying, apply)


def _define(kind: type[Operation]) -> _Derived:
    with _defining:
        if kind not in _defined:
            rules = _Derived(kind)
            rules.call = register(rules)
            if kind.flops != 0:
                flops.add({kind.name: lambda *arguments, out_val: rules._checked(arguments).flops})
            _defined[kind] = rules
    return _defined[kind]


def operator_of(kind: type[Operation]) -> Callable[..., Tensor]:
    return _define(kind).call


def constants_of(kind: type[Operation]) -> Constants:
    return _define(kind).constants


def spec_of(kind: type[Operation], *constants: Any) -> Any:
    """From its operator's arguments between the tensors and the backend."""
    return constants_of(kind).rebuild((*constants, None))[0]


for _kind in list(declared.OPERATIONS.values()):  # now, since a saved graph may name them
    if _kind.adjoint is not Operation.adjoint:
        _define(_kind)
