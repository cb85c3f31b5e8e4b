"""An eager pool, unfold or fold as prepared calls, under a single node of autograd's graph."""

import math
from collections.abc import Callable
from types import SimpleNamespace
from typing import Any, NamedTuple

import torch

from numcol.internals.torch import quick_apply
from numcol.interop.torch import operators
from numcol.interop.torch.arguments import Tensor
from numcol.interop.torch.observers import is_watched
from numcol.interop.torch.prepared import (
    Prepared,
    are_builtin,
    dense_strides,
    described,
    fingerprint,
    is_served,
)
from numcol.interop.torch.registry import untraced
from numcol.ops.operation import Operation
from numcol.ops.windows import pooling
from numcol.ops.windows.reduce import ReduceWindows
from numcol.runtime import dispatch, selector
from numcol.runtime.arrays.torch import dtype_of

_layers = dispatch.Plans()


class Declared(NamedTuple):
    """A call of an operation on one tensor, with its axes in PyTorch's order."""

    kind: type[Operation]
    spec: Any
    channels_last: bool = False  # in the memory of the result, and of the gradient


def _keeps_taps(kind: type[Operation], spec: Any, image: Tensor) -> bool:
    """Only a max pool on the CPU: a GPU has kernels of its own that find the winners again."""
    if kind is not ReduceWindows or spec.reduce != "max" or not image.is_cpu:
        return False
    kernel, stride, _, dilation = spec.sliding[:4]
    return (
        math.prod(kernel) < pooling.MOST_TAPS
        and max(*image.shape, *stride, max(kernel) * max(dilation)) < pooling.MOST_SIZE
    )


class _Layer(operators.Namespace):
    """It is also the `xp` of its operation's adjoint, which makes a single call."""

    def __init__(self, input: Tensor, declared: Declared, backend: str) -> None:
        super().__init__(backend)
        self.kind, self.spec, self._is_last = kind, spec, _ = declared
        self.backend, self.keeps_input = backend, bool(kind.inputs_to_keep(spec))
        self.shaped = SimpleNamespace(shape=tuple(input.shape))  # for an input that is not kept
        shape = operators.checked(kind, spec, (input,), dtype_of(input, "input")).shape
        strides, rest = dense_strides(shape, self._is_last), (input.dtype, backend, input)
        self.forward, self.with_taps = Prepared(kind, spec, shape, strides, *rest), None
        if _keeps_taps(kind, spec, input):
            stacked = (2, *shape), (math.prod(shape), *strides)
            self.with_taps = Prepared(pooling.MaxPoolWithTaps, spec, *stacked, *rest)
        self._backwards = dispatch.Plans()

    def apply(self, kind: type[Operation], spec: Any, *inputs: Tensor) -> Tensor:
        if (prepared := self._backwards.get(key := (kind, *map(described, inputs)))) is None:
            shape, grad = self.shaped.shape, inputs[0]
            prepared = Prepared(
                kind, spec, shape, dense_strides(shape, self._is_last), grad.dtype, self.backend, grad
            )
            self._backwards.keep(key, prepared)
        return prepared(*inputs)


class Windows(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, input: Tensor, layer: _Layer) -> Tensor:
        ctx.layer = layer
        if layer.with_taps:  # as PyTorch's keeps the indices
            values, taps = layer.with_taps(input).unbind()
            ctx.save_for_backward(input, taps)
            return values.data  # no view of the taps' tensor, so that it may be changed in place
        if layer.keeps_input:
            ctx.save_for_backward(input)
        return layer.forward(input)

    @staticmethod
    @untraced
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None]:
        saved, layer = ctx.saved_tensors, ctx.layer
        xp: Any = layer
        if torch.is_grad_enabled() or is_watched() or not all(map(described, (grad, *saved))):
            xp = operators.Namespace(layer.backend)  # only the operators have derivatives and batches
        elif layer.with_taps:
            return layer.apply(pooling.GradFromTaps, (layer.spec, layer.shaped.shape), grad, saved[1]), None
        return layer.kind.adjoint(xp, layer.spec, grad, saved[:1] or (layer.shaped,), (True,))[0], None


_tracked = quick_apply(Windows)


def call(declare: Callable[..., Declared | None], input: Tensor, options: Any, backend: Any) -> Tensor | None:
    """None for a call that must go to the operators. `declare(input, options)` makes the checks, once."""
    if is_watched() or (tensor := described(input)) is None or (given := fingerprint(options)) is None:
        return None
    backend = selector.in_force(backend)
    if (layer := _layers.get(key := (declare, tensor, given, backend))) is None:
        declared = is_served(input) and are_builtin(options) and declare(input, options)
        layer = _layers.keep(key, _Layer(input, declared, backend) if declared else False)
    if not layer:
        return None
    return _tracked(input, layer) if input.requires_grad and torch.is_grad_enabled() else layer.forward(input)
