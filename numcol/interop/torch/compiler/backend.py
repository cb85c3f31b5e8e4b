"""What `torch.compile` calls with each graph that Dynamo captures."""

import copy
import functools
import operator
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch

from numcol.core.arguments import check_flag
from numcol.internals.torch_storage import example_of, is_of_module, is_traced_state
from numcol.interop.torch.compiler import nodes, training
from numcol.interop.torch.compiler.inference import Inference, Source
from numcol.interop.torch.lookup import PLAIN
from numcol.interop.torch.observers import is_dispatched

_CPU = torch.device("cpu")
_NUMBERS = int, float, torch.SymInt, torch.SymFloat, torch.SymBool


def _is_plain_tensor(value: Any) -> bool:
    if type(value) not in PLAIN:
        return False
    is_lazy = value.is_neg() or value.is_conj()
    return value.layout == torch.strided and not (value.is_nested or is_lazy or is_dispatched(value))


def _tracks_gradients(graph: Any) -> bool:
    results = nodes.output_of(graph).all_input_nodes
    return any(getattr(example_of(each), "requires_grad", False) for each in results)


def _has_other_effects(node: Any) -> bool:
    """A call that neither takes nor gives a tensor may switch a stream, or a global setting."""
    is_silent = node.op == "call_function" and example_of(node) is None and not node.users
    return is_silent and not is_traced_state(node.target) and not node.all_input_nodes


def _is_weight(node: Any, value: Any) -> bool:
    """Dynamo then checks its shape and strides in every call."""
    fake = example_of(node)
    return is_of_module(value) and all(type(size) is int for size in (*fake.shape, *fake.stride()))


def _is_boxed_number(node: Any, value: Any) -> bool:
    """Dynamo passes a Python float that may vary as a tensor."""
    is_scalar = isinstance(value, torch.Tensor) and value.is_cpu and not value.ndim
    return is_scalar and value.dtype == torch.float64 and all(user.target == "item" for user in node.users)


def _with_attributes_as_inputs(module: Any) -> tuple[Any, list[Any]]:
    """Dynamo keeps the weights in the graph where Inductor's freezing is on. They become its first inputs."""
    held = {
        node.target: operator.attrgetter(node.target)(module)
        for node in module.graph.find_nodes(op="get_attr")
    }
    if not held or not all(map(_is_plain_tensor, held.values())):
        return module, []
    graph = copy.deepcopy(module.graph)
    with graph.inserting_before(next(iter(graph.nodes))):
        inputs = {name: graph.placeholder(f"attribute_{place}") for place, name in enumerate(held)}
    for node in graph.find_nodes(op="get_attr"):
        nodes.replace(node, inputs[node.target])
    return torch.fx.GraphModule(module, graph), list(held.values())


def compile_graph(
    module: Any, example_inputs: Sequence[Any], *, options: Mapping[str, Any] | None = None, mode: Any = None
) -> Callable[..., Any]:
    """The entry point `numcol` of the group `torch_dynamo_backends`. Every `mode` is served alike."""
    others = dict(options or {})
    check_flag('options["fastmath"]', fastmath := others.pop("fastmath", False))
    if others:
        raise ValueError(f'options may have only "fastmath" for the backend "numcol"; got {sorted(others)}')
    served = [*filter(training.is_served, module.graph.nodes)]
    if not served or not all(isinstance(each, _NUMBERS) or _is_plain_tensor(each) for each in example_inputs):
        return module.forward
    devices = {getattr(example_of(node), "device", _CPU) for node in module.graph.nodes} - {_CPU}
    has_one_device = devices <= {example_of(served[0]).device}
    if (
        _tracks_gradients(module.graph)
        or any(map(_has_other_effects, module.graph.nodes))
        or not has_one_device
    ):
        return training.with_our_convolutions(module)
    module, attributes = _with_attributes_as_inputs(module)
    inputs = list(zip(module.graph.find_nodes(op="placeholder"), [*attributes, *example_inputs], strict=True))
    weights = [place for place, each in enumerate(inputs) if place < len(attributes) or _is_weight(*each)]
    numbers = [place for place, each in enumerate(inputs) if place not in weights and _is_boxed_number(*each)]
    unfused = training.with_our_convolutions(module)
    run = Inference(Source(module, numbers, example_of(served[0]).device, bool(fastmath), unfused), weights)
    return functools.partial(run, *attributes) if attributes else run
