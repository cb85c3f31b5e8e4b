"""Registers an operator with `torch.library`, with all that PyTorch's transforms ask of it."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch._C import _functorch
from torch._functorch.pyfunctorch import retrieve_current_functorch_interpreter
from torch._functorch.utils import enable_single_level_autograd_function
from torch.autograd import forward_ad

from numcol.interop.torch import flops
from numcol.interop.torch.observers import is_unobserved

Tensor = Any
Arguments = Sequence[Any]
_LIBRARY = torch.library.Library("numcol", "FRAGMENT")
_BATCHED = torch._C.DispatchKeySet(torch._C.DispatchKey.FuncTorchBatched)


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
    """For a function whose arguments are the tensors, and then all the constants as one."""

    def setup_context(ctx: Any, inputs: Arguments) -> None:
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
        return *grads, None

    return setup_context, backward


def _batching(rules: Rules, operator: Any) -> Callable[..., Tensor]:
    def batch(count: int, *arguments: Any) -> Tensor:
        result = rules.batched(count, *arguments) if count else None
        if result is not None:
            return result
        pairs, constants = arguments[: rules.tensors], arguments[rules.tensors :]
        return one_by_one(lambda tensors: operator(*tensors, *constants), count, pairs)

    def kernel(*arguments: Any) -> Tensor:
        tensors, constants = arguments[: rules.tensors], arguments[rules.tensors :]
        return vmapped(
            tensors, lambda: operator(*arguments), lambda count, pairs: batch(count, *pairs, *constants)
        )

    return kernel


def one_by_one(call: Callable[[list[Tensor]], Tensor], count: int, pairs: Arguments) -> Tensor:
    if count == 0:  # one call on zeros tells the shape
        return call([tensor.sum(0, dtype=tensor.dtype) if has else tensor for tensor, has in pairs])[None][:0]
    return torch.stack(
        [call([tensor[at] if has else tensor for tensor, has in pairs]) for at in range(count)]
    )


def vmapped(tensors: Arguments, single: Callable[[], Tensor], batch: Callable[..., Tensor]) -> Tensor:
    """Takes one level of `vmap` off a call. PyTorch 2.5's `register_vmap` would lose the gradient."""
    interpreter = retrieve_current_functorch_interpreter()
    level = interpreter.level()
    with torch._C._ExcludeDispatchKeyGuard(_BATCHED):
        found: Arguments = [
            (None, None) if each is None else _functorch._unwrap_batched(each, level) for each in tensors
        ]
        if all(axis is None for _, axis in found):
            return single()
        pairs = [(each, False) if axis is None else (each.movedim(axis, 0), True) for each, axis in found]
        return _functorch._add_batch_dim(batch(interpreter.batch_size(), pairs), 0, level)


def below_autograd(operator: Any, keys: Any, *arguments: Any) -> Tensor:
    with torch._C._AutoDispatchBelowAutograd():
        return operator.redispatch(keys & torch._C._after_autograd_keyset, *arguments)


def _tracking(rules: Rules, operator: Any) -> Callable[..., Tensor]:
    """The operator's autograd kernel. `torch.library`'s own has no forward mode and no `torch.func.grad`.

    Like the kernels of PyTorch's operators, it records one level of derivatives and passes the call down.
    """
    setup_context, backward = _derivatives(rules)

    def forward(ctx: Any, *tensors_and_rest: Any) -> Tensor:
        *tensors, (keys, constants) = tensors_and_rest
        setup_context(ctx, (*tensors, *constants))
        with torch.enable_grad(), forward_ad._set_fwd_grad_enabled(True):  # for the levels below
            return below_autograd(operator, keys, *tensors, *constants)

    function = _function(
        rules.name,
        torch.autograd.function._SingleLevelFunction,
        forward=forward,
        backward=backward,
        jvp=lambda ctx, *tangents: rules.tangent(ctx, *tangents[: rules.tensors]),
    )

    def kernel(keys: Any, *arguments: Any) -> Tensor:
        tensors = arguments[: rules.tensors]
        if forward_ad._current_level < 0 and not _require_grad(tensors):
            return below_autograd(operator, keys, *arguments)
        with enable_single_level_autograd_function():
            return function.apply(*tensors, (keys, arguments[rules.tensors :]))

    return kernel


def _require_grad(tensors: Arguments) -> bool:
    return torch.is_grad_enabled() and any(getattr(each, "requires_grad", False) for each in tensors)


def define(name: str, schema: str, run: Callable[..., Tensor], fake: Callable[..., Tensor]) -> Any:
    """Returns the operator, which still needs `add_kernels`."""

    def body(*arguments: Any) -> Tensor:
        with torch.no_grad(), forward_ad._set_fwd_grad_enabled(False):
            return run(*arguments)

    _LIBRARY.define(name + schema, tags=(torch.Tag.pt2_compliant_tag,))
    _LIBRARY.impl(name, body, "CompositeExplicitAutograd")
    torch.library.register_fake(f"numcol::{name}", fake)
    return getattr(torch.ops.numcol, name).default


def add_kernels(name: str, tracking: Callable[..., Tensor], batching: Callable[..., Tensor]) -> None:
    _LIBRARY.impl(name, tracking, "Autograd", with_keyset=True)
    _LIBRARY.impl(name, batching, "FuncTorchBatched")


def register(rules: Rules) -> Callable[..., Tensor]:
    """Returns the function that calls the operator."""
    operator, (setup_context, backward) = (
        define(rules.name, rules.schema, rules.run, rules.fake),
        _derivatives(rules),
    )
    add_kernels(rules.name, _tracking(rules, operator), _batching(rules, operator))

    def dispatched(*arguments: Any) -> Tensor:
        flops.teach_counters()
        return operator(*arguments)

    def forward(ctx: Any, *tensors_and_constants: Any) -> Tensor:
        arguments = *tensors_and_constants[:-1], *tensors_and_constants[-1]
        setup_context(ctx, arguments)
        return rules.run(*arguments)

    # `apply` looks at each argument, so here the constants are one.
    eager = _function(rules.name, torch.autograd.Function, forward=forward, backward=backward)

    def call(*arguments: Any) -> Tensor:
        if torch.compiler.is_dynamo_compiling():
            return operator(*arguments)
        tensors = arguments[: rules.tensors]
        if forward_ad._current_level >= 0 or not is_unobserved(tensors):
            return dispatched(*arguments)
        if _require_grad(tensors):
            return eager.apply(*tensors, arguments[rules.tensors :])
        return rules.run(*arguments)

    return call


def _function(name: str, base: type, **methods: Callable[..., Any]) -> Any:
    return type(name, (base,), {key: staticmethod(each) for key, each in methods.items()})
