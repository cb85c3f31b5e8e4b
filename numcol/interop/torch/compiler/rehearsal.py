"""Walks a graph on tensors without values, to have its GPU kernels compiled side by side."""

import contextlib
import functools
import inspect
from collections.abc import Callable, Collection, Sequence
from typing import Any, NamedTuple

import torch
from torch.fx.node import map_arg

from numcol.core.axes import ordered_strides
from numcol.cuda import precompiling
from numcol.cuda.runtime.launch import Limits
from numcol.internals.torch_storage import example_of
from numcol.interop.torch import prepared_conv
from numcol.interop.torch.compiler import binding, layouts, nodes
from numcol.interop.torch.compiler.concatenation import joined
from numcol.interop.torch.compiler.constants import Constants
from numcol.interop.torch.compiler.nodes import Kernel, Node, kernel_of, value_of
from numcol.jit import cache

_WINDOW = "stride", "padding", "dilation", "groups", "output_padding"  # as `prepared_conv.call` takes them


class Form(NamedTuple):
    shape: tuple[int, ...]
    strides: tuple[int, ...]
    dtype: Any
    is_tracked: bool


class EagerCall(NamedTuple):
    """Of `prepared_conv.call`."""

    rank: int
    tensors: tuple[Form, ...]  # the forms of the image after autocast, of the weight, and of any bias
    window: tuple[Any, ...]
    tf32: bool
    device: Any


def _hollow(node: Node, strides: Sequence[int]) -> Any:
    value = value_of(node)
    strides = strides or ordered_strides(value.shape, range(len(value.shape)))
    return torch.empty_strided(value.shape, strides, dtype=value.dtype, device="meta")


def _survey(graph: Any, constants: Constants, arguments: Sequence[Any], survey: precompiling.Survey) -> None:
    """It guesses that PyTorch's operators lay out their results as in the trace. A miss only costs time."""
    values: dict[Node, Any] = {}
    for node in filter(nodes.is_needed, graph.nodes):
        if "stored" in node.meta:
            values[node] = constants.tensor(node.meta["stored"], arguments).to("meta")
        elif kernel_of(node):
            inputs = [*map(values.get, node.args)]
            values[node] = _hollow(node, binding.result_strides(node, inputs))
            binding.plan(kernel_of(node), inputs, values[node], survey)
        elif nodes.is_rearrangement(node) or nodes.name_of(node) in ("expand", "slice", "select"):
            values[node] = node.target(*map_arg(node.args, values.get), **node.kwargs)
        elif value := value_of(node):
            whole = value_of(node.meta["share"].whole) if "share" in node.meta else value
            strides = layouts.innermost(whole.shape, 1) if node.target is joined else value.strides
            values[node] = _hollow(node, strides)


def _once(what: Any, limits: Limits, walk: Callable[[precompiling.Survey], None]) -> None:
    """Planning takes time too, so the cache notes `what` has been rehearsed."""
    if cache.read(key := repr(("rehearsal", what, limits))) is not None:
        return
    cache.write(key, b"done")
    if cache.read(key) is not None:  # or the other processes could hand nothing over
        walk(survey := precompiling.Survey(limits))
        precompiling.precompile(survey.variants, limits.capability)


def precompile(graph: Any, constants: Constants, arguments: Sequence[Any], limits: Limits) -> None:
    """For a lowered graph."""
    kernels = [
        (kernel_of(node), *map(value_of, (node, *node.args))) for node in graph.nodes if kernel_of(node)
    ]
    _once(kernels, limits, functools.partial(_survey, graph, constants, arguments))


def eager_call(node: Node, tf32: bool) -> EagerCall | None:
    """Of one of `training`'s convolutions, unless a size or a stride is symbolic, or zero."""
    bound = inspect.signature(node.target).bind(*node.args, **node.kwargs)
    bound.apply_defaults()
    given, result, forms = bound.arguments, example_of(node), []
    for name in [name for name in ("input", "weight", "bias") if given[name] is not None]:
        fake = example_of(given[name])
        if fake is None or not all(
            type(n) is int and n for n in (*result.shape, *fake.shape, *fake.stride())
        ):
            return None
        dtype = result.dtype if name == "input" else fake.dtype
        forms.append(
            Form(tuple(fake.shape), fake.stride(), dtype, fake.requires_grad and result.requires_grad)
        )
    window = tuple(given[name] for name in _WINDOW if name in given)
    return EagerCall(given["rank"], tuple(forms), window, tf32, result.device)


def _survey_layer(call: EagerCall, survey: precompiling.Survey) -> None:
    """It guesses that the result's gradient will be laid out as the result is."""
    tensors = [
        torch.empty_strided(form.shape, form.strides, dtype=form.dtype, device=call.device)
        for form in call.tensors
    ]
    image, weight, bias = tensors[0], tensors[1], tensors[2] if len(tensors) > 2 else None
    is_half = image.itemsize == 2
    with torch.autocast(call.device.type, image.dtype) if is_half else contextlib.nullcontext():
        layer = prepared_conv.prepare(call.rank, image, weight, bias, call.window, "auto", call.tf32)
    if layer is None:
        return
    weight = torch.empty_like(weight, **layer.cast) if layer.cast else weight
    grad = image.new_empty_strided(layer.forward.shape, layer.forward.strides)
    _, of_image, of_weight = layer.prepare_backward(grad, image, weight)
    for prepared, inputs, is_needed in (
        (layer.forward, (image, weight, bias), True),
        (of_image, (grad, weight, None)[: 2 + layer.is_transposed], call.tensors[0].is_tracked),
        (of_weight, (image, grad) if layer.is_transposed else (grad, image), call.tensors[1].is_tracked),
    ):
        if is_needed:
            result = torch.empty_strided(
                prepared.shape, prepared.strides, dtype=prepared.dtype, device="meta"
            )
            binding.plan(Kernel(prepared.kind, prepared.spec), inputs, result, survey)


def precompile_training(calls: Collection[EagerCall], limits: Limits) -> None:
    """For the convolutions of a graph that is not fused, and for their gradients."""

    def walk(survey: precompiling.Survey) -> None:
        for call in {repr(call): call for call in calls}.values():  # a window may hold lists
            _survey_layer(call, survey)

    _once(calls, limits, walk)
