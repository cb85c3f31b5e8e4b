"""Registers an operator with `torch.library`, with all that PyTorch's transforms ask of it."""

from collections.abc import Callable, Sequence
from typing import Any

import torch

from numcol.internals import torch as internals
from numcol.internals.torch import below_autograd, in_forward_mode, set_forward_grad, vmapped
from numcol.interop.torch import flops
from numcol.interop.torch.observers import is_unobserved

Tensor = Any
Arguments = Sequence[Any]
_LIBRARY = torch.library.Library("numcol", "FRAGMENT")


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

    def spelt_out(self, arguments: Arguments) -> Arguments:
        """For the dispatcher. Calls that go round it may have their constants in a quicker form."""
        return arguments

    def saved(self, *arguments: Any) -> Sequence[Tensor]:
        """The tensors whose values the derivatives need."""
        return ()

    def backward(self, context: Any, grad: Tensor) -> Sequence[Tensor]:
        """Each tensor's gradient. `context` has the `saved_tensors`, their `shapes`, and the `constants`."""
        raise NotImplementedError

    def tangent(self, context: Any, *tangents: Tensor) -> Tensor:
        raise NotImplementedError

    def batched(self, count: int, *arguments: Any) -> Tensor | None:
        """The `vmap` rule: `count` calls at once, along a first axis; or None, to make them one by one.
        Each tensor comes as a pair: itself, and whether it has that axis."""
        raise NotImplementedError


def _derivatives(rules: Rules) -> tuple[Callable[..., None], Callable[..., tuple[Any, ...]]]:
    """Two methods of an autograd function that takes the tensors, and then all the constants as one."""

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


def _tracking(rules: Rules, operator: Any) -> Callable[..., Tensor]:
    """The operator's autograd kernel. `torch.library`'s own has no forward mode and no `torch.func.grad`.

    Like the kernels of PyTorch's operators, it records one level of derivatives and passes the call down.
    """
    setup_context, backward = _derivatives(rules)

    def forward(ctx: Any, *tensors_and_rest: Any) -> Tensor:
        *tensors, (keys, constants) = tensors_and_rest
        setup_context(ctx, (*tensors, *constants))
        with torch.enable_grad(), set_forward_grad(True):  # for the levels below
            return below_autograd(operator, keys, *tensors, *constants)

    def jvp(ctx: Any, *tangents: Tensor) -> Tensor:
        return rules.tangent(ctx, *tangents[: rules.tensors])

    apply = internals.single_level_function(rules.name, forward=forward, backward=backward, jvp=jvp)

    def kernel(keys: Any, *arguments: Any) -> Tensor:
        tensors = arguments[: rules.tensors]
        if not in_forward_mode() and not _require_grad(tensors):
            return below_autograd(operator, keys, *arguments)
        return apply(*tensors, (keys, arguments[rules.tensors :]))

    return kernel


def _track_in_reverse_only(rules: Rules, operator: Any) -> None:
    """`torch.library`'s own autograd kernel, for a PyTorch on which `_tracking` cannot work."""
    setup_context, backward = _derivatives(rules)
    torch.library.register_autograd(
        operator,
        lambda ctx, grad: (*backward(ctx, grad)[:-1], *[None] * len(ctx.constants)),
        setup_context=lambda ctx, inputs, output: setup_context(ctx, inputs),
    )


def untraced(backward: Callable[[Any, Tensor], Any]) -> Callable[[Any, Tensor], Any]:
    """For an eager call's backward pass, which may run inside a compiled function."""

    def method(ctx: Any, grad: Tensor) -> Any:
        if torch.compiler.is_dynamo_compiling():
            from numcol.interop.torch import compiled

            return compiled.outside(backward, (ctx, grad), {})
        return backward(ctx, grad)

    return method


def _require_grad(tensors: Arguments) -> bool:
    return torch.is_grad_enabled() and any(getattr(each, "requires_grad", False) for each in tensors)


def define(name: str, schema: str, run: Callable[..., Tensor], fake: Callable[..., Tensor]) -> Any:
    """Returns the operator, which still needs `add_kernels`."""

    def body(*arguments: Any) -> Tensor:
        with torch.no_grad(), set_forward_grad(False):
            return run(*arguments)

    _LIBRARY.define(name + schema, tags=(torch.Tag.pt2_compliant_tag,))
    _LIBRARY.impl(name, body, "CompositeExplicitAutograd")
    torch.library.register_fake(f"numcol::{name}", fake)
    return getattr(torch.ops.numcol, name).default


def add_kernels(name: str, tracking: Callable[..., Tensor] | None, batching: Callable[..., Tensor]) -> None:
    if internals.HAS_AUTOGRAD_LEVELS:
        _LIBRARY.impl(name, tracking, "Autograd", with_keyset=True)
    if internals.HAS_VMAP_LEVELS:  # otherwise PyTorch loops over the batch
        _LIBRARY.impl(name, batching, "FuncTorchBatched")


def register(rules: Rules) -> Callable[..., Tensor]:
    """Returns the function that calls the operator."""
    operator = define(rules.name, rules.schema, rules.run, rules.fake)
    setup_context, backward = _derivatives(rules)
    tracking = _tracking if internals.HAS_AUTOGRAD_LEVELS else _track_in_reverse_only
    add_kernels(rules.name, tracking(rules, operator), _batching(rules, operator))

    def dispatched(*arguments: Any) -> Tensor:
        if not internals.HAS_AUTOGRAD_LEVELS and in_forward_mode():  # the tangent would be dropped
            raise NotImplementedError(
                f"numcol has no forward-mode derivatives on PyTorch {torch.__version__}, whose internals it "
                "does not know: use backward(), or upgrade numcol"
            )
        flops.teach_counters()
        return operator(*arguments)

    def forward(ctx: Any, *tensors_and_constants: Any) -> Tensor:
        arguments = *tensors_and_constants[:-1], *tensors_and_constants[-1]
        setup_context(ctx, arguments)
        return rules.run(*arguments)

    # `apply` looks at each argument, so here the constants are one.
    methods = {"forward": staticmethod(forward), "backward": staticmethod(untraced(backward))}
    eager: Any = type(rules.name, (torch.autograd.Function,), methods)

    def call(*arguments: Any) -> Tensor:
        if torch.compiler.is_dynamo_compiling():
            return operator(*arguments)
        tensors = arguments[: rules.tensors]
        if in_forward_mode() or not is_unobserved(tensors):
            return dispatched(*rules.spelt_out(arguments))
        if _require_grad(tensors):
            return eager.apply(*tensors, arguments[rules.tensors :])
        return rules.run(*arguments)

    return call
