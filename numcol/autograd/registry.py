"""Registers an operator with `torch.library`, with all that PyTorch's transforms ask of it."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch.autograd import forward_ad

from numcol.autograd.observers import is_unobserved

Tensor = Any
Arguments = Sequence[Any]


class Rules:
    """An operator's arguments are some `tensors`, and then constants."""

    name: str
    schema: str
    tensors = 1

    def run(self, *arguments: Any) -> Tensor:
        raise NotImplementedError

    def fake(self, *arguments: Any) -> Tensor:
        """An empty result. Sizes may be symbolic."""
        raise NotImplementedError

    def saved(self, *arguments: Any) -> Sequence[Tensor]:
        """The tensors whose values the derivatives need."""
        return ()

    def backward(self, context: Any, grad: Tensor) -> Sequence[Tensor]:
        """For each tensor. The context has the `saved_tensors`, their `shapes`, and the `constants`."""
        raise NotImplementedError

    def tangent(self, context: Any, *tangents: Tensor) -> Tensor:
        raise NotImplementedError

    def batched(self, count: int, *arguments: Any) -> Tensor | None:
        """Of `count` calls at once, along a first axis; or None, to make them one by one. Each tensor comes
        as a pair: itself, and whether it has that axis."""
        raise NotImplementedError


def _derivatives(rules: Rules) -> tuple[Callable[..., None], Callable[..., tuple[Any, ...]]]:
    def setup_context(ctx: Any, inputs: Arguments, output: Tensor) -> None:
        tensors, ctx.constants = inputs[: rules.tensors], inputs[rules.tensors :]
        ctx.shapes = [None if tensor is None else tensor.shape for tensor in tensors]
        ctx.dtypes = [None if tensor is None else tensor.dtype for tensor in tensors]
        saved = rules.saved(*inputs)
        ctx.save_for_backward(*saved)
        ctx.save_for_forward(*saved)

    def backward(ctx: Any, grad: Tensor) -> tuple[Any, ...]:
        grads = [
            found
            if found is None or found.dtype is dtype
            else (found if dtype.is_complex else torch.real(found)).to(dtype)
            for found, dtype in zip(rules.backward(ctx, grad), ctx.dtypes, strict=True)
        ]
        return *grads, *[None] * len(ctx.constants)

    return setup_context, backward


def _batching(rules: Rules, operator: Any) -> Callable[..., tuple[Tensor, int]]:
    def batch(info: Any, axes: Arguments, *arguments: Any) -> tuple[Tensor, int]:
        count, constants = info.batch_size, arguments[rules.tensors :]
        pairs = [
            (tensor, False) if axis is None else (tensor.movedim(axis, 0), True)
            for tensor, axis in zip(arguments[: rules.tensors], axes, strict=False)
        ]
        result = rules.batched(count, *pairs, *constants)
        if result is None:
            each = ([tensor[index] if has else tensor for tensor, has in pairs] for index in range(count))
            result = torch.stack([operator(*tensors, *constants) for tensors in each])
        return result, 0

    return batch


def register(rules: Rules) -> Callable[..., Tensor]:
    """Returns the function that calls the operator."""
    name, (setup_context, backward) = f"numcol::{rules.name}", _derivatives(rules)

    def run(*arguments: Any) -> Tensor:
        with torch.no_grad():
            return rules.run(*arguments)

    torch.library.define(name, rules.schema, tags=(torch.Tag.pt2_compliant_tag,))
    torch.library.impl(name, "default", run)
    operator = getattr(torch.ops.numcol, rules.name).default
    torch.library.register_fake(name, rules.fake)
    torch.library.register_autograd(name, backward, setup_context=setup_context)
    torch.library.register_vmap(name, _batching(rules, operator))

    # `torch.library` has no forward mode and no `torch.func.grad`; `torch.compile` takes no function with
    # one.
    transformable = _function(
        rules.name,
        forward=lambda *arguments: operator(*arguments),
        setup_context=setup_context,
        backward=backward,
        jvp=lambda ctx, *tangents: rules.tangent(ctx, *tangents[: rules.tensors]),
        vmap=_batching(rules, lambda *arguments: call(*arguments)),
    )

    def untracked(*arguments: Any) -> Tensor:
        return (rules.run if is_unobserved(arguments[: rules.tensors]) else operator)(*arguments)

    def forward(ctx: Any, *tensors_and_constants: Any) -> Tensor:
        arguments = *tensors_and_constants[:-1], *tensors_and_constants[-1]
        setup_context(ctx, arguments, None)
        return untracked(*arguments)

    # The operator's own derivative reads its whole schema at every call, which takes longer than the rest.
    # And `apply` looks at each argument, so here the constants are one.
    eager = _function(
        rules.name, forward=forward, backward=lambda ctx, grad: backward(ctx, grad)[: rules.tensors + 1]
    )

    def call(*arguments: Any) -> Tensor:
        if torch.compiler.is_compiling():
            return operator(*arguments)
        if forward_ad._current_level >= 0 or torch._C._are_functorch_transforms_active():
            return transformable.apply(
                *[_Opaque(each) if type(each) is tuple else each for each in arguments]
            )
        tensors = arguments[: rules.tensors]
        if not (torch.is_grad_enabled() and any(getattr(each, "requires_grad", False) for each in tensors)):
            return untracked(*arguments)
        if torch.jit.is_tracing():
            return operator(*arguments)
        return eager.apply(*tensors, arguments[rules.tensors :])

    return call


def _function(name: str, **methods: Callable[..., Any]) -> Any:
    return type(name, (torch.autograd.Function,), {key: staticmethod(each) for key, each in methods.items()})


class _Opaque(tuple[Any, ...]):
    """Keeps PyTorch's transforms from taking a tuple of sizes for so many arguments."""
