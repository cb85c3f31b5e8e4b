"""An eager pool, unfold or fold as prepared calls, under a single node of autograd's graph."""

import math
from collections.abc import Callable, Sequence
from types import SimpleNamespace
from typing import Any, NamedTuple

import torch

from numcol.internals.torch import quick_apply
from numcol.interop.torch import operators
from numcol.interop.torch.arguments import Tensor
from numcol.interop.torch.lookup import Store, are_builtin, fingerprint
from numcol.interop.torch.observers import is_watched
from numcol.interop.torch.prepared import Prepared, dense_strides, is_served
from numcol.interop.torch.registry import untraced
from numcol.ops.operation import Operation
from numcol.ops.windows import pooling
from numcol.ops.windows.reduce import ReduceWindows
from numcol.runtime import selector
from numcol.runtime.arrays.torch import dtype_of

_layers = Store()


class Declared(NamedTuple):
    """A call of an operation on one tensor, with its axes in PyTorch's order."""

    kind: type[Operation]
    spec: Any
    channels_last: bool = False  # in the memory of the result, and of the gradient


Declare = Callable[[Tensor, Any], Declared | None]


def _keeps_taps(kind: type[Operation], spec: Any, image: Tensor) -> bool:
    """Only a max pool on the CPU: a GPU has kernels of its own that find the winners again."""
    if kind is not ReduceWindows or spec.reduce != "max" or not image.is_cpu:
        return False
    kernel, stride, _, dilation = spec.sliding[:4]
    return (
        math.prod(kernel) < pooling.MOST_TAPS
        and max(*image.shape, *stride, max(kernel) * max(dilation)) < pooling.MOST_SIZE
    )


class _SingleCall(operators.Namespace):
    """The `xp` of an adjoint that makes a single call. It gives that call's arguments for its result."""

    def apply(self, kind: type[Operation], spec: Any, *inputs: Tensor) -> Any:
        return kind, spec, *inputs


class _Layer:
    def __init__(self, input: Tensor, declared: Declared, backend: str) -> None:
        self._kind, self._spec, self._is_last = kind, spec, _ = declared
        self.backend, self.keeps_input = backend, bool(kind.inputs_to_keep(spec))
        self._shaped = SimpleNamespace(shape=tuple(input.shape))  # for an input that is not kept
        shape = operators.checked(kind, spec, (input,), dtype_of(input, "input")).shape
        strides, rest = dense_strides(shape, self._is_last), (input.dtype, backend, input)
        self.forward, self.with_taps = Prepared(kind, spec, shape, strides, *rest), None
        if _keeps_taps(kind, spec, input):
            stacked = (2, *shape), (math.prod(shape), *strides)
            self.with_taps = Prepared(pooling.MaxPoolWithTaps, spec, *stacked, *rest)
        self.backwards = Store()  # by the gradient and the saved tensors

    def adjoint(self, xp: Any, grad: Tensor, saved: Sequence[Tensor]) -> Any:
        return self._kind.adjoint(xp, self._spec, grad, saved[:1] or (self._shaped,), (True,))[0]

    def prepare_backward(self, grad: Tensor, saved: Sequence[Tensor]) -> tuple[Prepared, list[Tensor]]:
        """The call, and what it takes after the gradient and any saved tensor: a placeholder, or nothing."""
        shape, placeholders = self._shaped.shape, []
        if self.with_taps:
            kind, spec = pooling.GradFromTaps, (self._spec, shape)
        else:
            kind, spec, _, *others = self.adjoint(_SingleCall(self.backend), grad, saved)
            placeholders = others[len(saved) :]
        strides = dense_strides(shape, self._is_last)
        return Prepared(kind, spec, shape, strides, grad.dtype, self.backend, grad), placeholders


class Windows(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, input: Tensor, layer: _Layer) -> Tensor:
        ctx.layer = layer
        if layer.with_taps:  # as PyTorch's keeps the indices
            values, taps = layer.with_taps.run(input).unbind()
            ctx.save_for_backward(input, taps)
            return values.data  # no view of the taps' tensor, so that it may be changed in place
        if layer.keeps_input:
            ctx.save_for_backward(input)
        return layer.forward.run(input)

    @staticmethod
    @untraced
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None]:
        saved, layer = ctx.saved_tensors, ctx.layer
        tensors, found = (grad, saved[-1]) if saved else (grad,), None
        if not (torch.is_grad_enabled() or is_watched()):
            found = layer.backwards.get(None, tensors, layer.prepare_backward, grad, saved)
        if not found:  # only the operators have derivatives and batches
            return layer.adjoint(operators.Namespace(layer.backend), grad, saved), None
        prepared, placeholders = found
        return prepared.run(*tensors, *placeholders), None


_tracked = quick_apply(Windows)


def _prepare(declare: Declare, input: Tensor, options: Any, backend: str) -> _Layer | None:
    declared = is_served(input) and are_builtin(options) and declare(input, options)
    return _Layer(input, declared, backend) if declared else None


def call(declare: Declare, input: Tensor, options: Any, backend: Any) -> Tensor | None:
    """None for a call that must go to the operators. `declare(input, options)` makes the checks, once."""
    if is_watched() or (given := fingerprint(options)) is None:
        return None
    backend = selector.in_force(backend)
    layer = _layers.get((declare, given, backend), (input,), _prepare, declare, input, options, backend)
    if not layer:
        return None
    if input.requires_grad and torch.is_grad_enabled():
        return _tracked(input, layer)
    return layer.forward.run(input)
