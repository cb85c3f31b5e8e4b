"""Walks a lowered graph on tensors without memory, to have its GPU kernels compiled side by side."""

from collections.abc import Sequence
from typing import Any

import torch
from torch.fx.node import map_arg

from numcol.core.axes import ordered_strides
from numcol.cuda import precompiling
from numcol.cuda.runtime.launch import Limits
from numcol.interop.torch.compiler import binding, layouts, nodes
from numcol.interop.torch.compiler.concatenation import joined
from numcol.interop.torch.compiler.constants import Constants
from numcol.interop.torch.compiler.nodes import Node, kernel_of, value_of
from numcol.jit import cache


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


def precompile(graph: Any, constants: Constants, arguments: Sequence[Any], limits: Limits) -> None:
    kernels = [
        (kernel_of(node), *map(value_of, (node, *node.args))) for node in graph.nodes if kernel_of(node)
    ]
    if cache.read(key := repr(("rehearsal", kernels, limits))) is not None:
        return
    cache.write(key, b"done")
    if cache.read(key) is not None:  # or the other processes could hand nothing over
        _survey(graph, constants, arguments, survey := precompiling.Survey(limits))
        precompiling.precompile(survey.variants, limits.capability)
