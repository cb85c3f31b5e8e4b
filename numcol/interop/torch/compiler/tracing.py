"""From Dynamo's graph to one of PyTorch's operators, without mutation, for the sizes of one call."""

import math
import operator
import re
from collections.abc import Collection, Sequence
from typing import Any, NamedTuple

import torch
from torch.fx.experimental.proxy_tensor import make_fx
from torch.nn import functional

from numcol.internals.torch_storage import leaves_context
from numcol.interop.torch.compiler import layouts, nodes
from numcol.interop.torch.compiler.nodes import Node, Value, is_view, name_of, value_of

_IN_PLACE = re.compile(r"__i\w+__|\w*[^_]_")


class Untraceable(Exception):
    """The graph does something that a replay would not."""


class Output(NamedTuple):
    """Views are taken last, so that results share memory with each other and the inputs as in eager."""

    source: int  # a place among the inputs, which the core graph's results follow
    views: tuple[tuple[Any, tuple[Any, ...], dict[str, Any]], ...]  # each with its further arguments


class Traced(NamedTuple):
    graph: Any  # each of its results must have memory of its own
    outputs: list[Any]  # an `Output`, or a number
    layouts: list[Value]  # of the results

    @property
    def results(self) -> tuple[Node, ...]:
        return tuple(nodes.output_of(self.graph).args[0])


def _instance_norm(
    input: Any, running_mean: Any = None, running_var: Any = None, weight: Any = None, bias: Any = None,
    use_input_stats: bool = True, momentum: float = 0.1, eps: float = 1e-5,
) -> Any:  # fmt: skip
    """PyTorch's own merges the batch with the channels, which would take a copy of channels-last data."""
    if not use_input_stats:
        return functional.batch_norm(input, running_mean, running_var, weight, bias, eps=eps).contiguous()
    if running_mean is not None or running_var is not None:
        raise Untraceable("it updates running statistics")
    batch, channels, *pixels = input.shape
    sizes = batch, channels, math.prod(pixels), channels
    return torch.native_group_norm(input.contiguous(), weight, bias, *sizes, eps)[0].to(input.dtype)


def _linear(input: Any, weight: Any, bias: Any = None) -> Any:
    """Always one product of matrices. PyTorch's own makes a batch of them for some strides."""
    if input.ndim < 3 or not input.numel():
        return functional.linear(input, weight, bias)
    return functional.linear(input.flatten(0, -2), weight, bias).unflatten(0, input.shape[:-1])


_STAND_INS: dict[Any, Any] = {functional.instance_norm: _instance_norm, functional.linear: _linear}


class _Interpreter(torch.fx.Interpreter):
    def call_function(self, target: Any, args: Any, kwargs: Any) -> Any:
        return _STAND_INS.get(target, target)(*args, **kwargs)

    def run_node(self, node: Node) -> Any:
        try:
            return super().run_node(node)
        except BaseException:
            for later in node.graph.nodes:  # or autocast would stay on
                if later > node and leaves_context(later.target) and later.args[0] in self.env:
                    super().run_node(later)
            raise


def _functional_graph(module: Any, arguments: Sequence[Any]) -> Any:
    """Numbers are inputs that nothing reads: their values are written into the graph."""

    def run(*tensors: Any) -> Any:
        values = [
            tensor if isinstance(given, torch.Tensor) else given
            for tensor, given in zip(tensors, arguments, strict=True)
        ]
        return _Interpreter(module, garbage_collect_values=False).run(*values)

    tensors = [each.detach() if isinstance(each, torch.Tensor) else torch.empty(0) for each in arguments]
    tracks = torch.is_grad_enabled()
    with torch.set_grad_enabled(tracks):
        try:
            traced = make_fx(lambda *each: torch.func.functionalize(run)(*each), tracing_mode="fake")(
                *tensors
            )
        except Exception as error:  # PyTorch's tracers have no common class
            raise Untraceable(f"PyTorch cannot trace it: {error}") from error
        if torch.is_grad_enabled() != tracks:
            raise Untraceable("it switches gradients on or off for good")
    return traced


def _respell(node: Node) -> None:
    """Gives the other passes one operator where PyTorch, or an older release of it, has several."""
    name, given, usual = name_of(node), node.args, nodes.aten.native_batch_norm.default
    if name == "as_strided_" and given[0].op != "placeholder":  # on a pool's new result
        node.target = nodes.aten.as_strided.default
    elif name == "_native_batch_norm_legit_no_training":
        node.target, node.args = usual, (*given[:5], False, *given[5:])
    elif name == "_native_batch_norm_legit" and isinstance(given[3], bool):  # without running statistics
        node.target, node.args = usual, (*given[:3], None, None, *given[3:])


def _check(node: Node) -> None:
    name = name_of(node)
    if not (hasattr(node.target, "namespace") and hasattr(node.target, "tags")):
        if node.target is not operator.getitem:
            raise Untraceable(f"it calls {node.target}")
    elif _IN_PLACE.fullmatch(name) or ("batch_norm" in name and not _keeps_statistics(node)):
        raise Untraceable(f"{node.target} may change an input")
    elif name.startswith("as_strided") and not _is_same_view(node):
        raise Untraceable(f"{node.target} depends on where elements lie in memory")


def _keeps_statistics(node: Node) -> bool:
    """Batch norm changes its running ones in training, though its schema does not say so."""
    is_known = name_of(node) in ("native_batch_norm", "cudnn_batch_norm")
    return is_known and (not node.args[5] or node.args[3] is node.args[4] is None)


def _is_same_view(node: Node) -> bool:
    """Of `as_strided`, with which pools choose the strides of their axes of length 1."""
    before, after = value_of(node.args[0]), value_of(node)
    same = before.shape == after.shape and layouts.has_strides(before.shape, before.strides, after.strides)
    return same and name_of(node) == "as_strided" and node.args[3:] in ((), (None,))


def _describe(node: Node, is_weight: bool) -> None:
    fake, value = node.meta.get("val"), None
    for each in fake if isinstance(fake, tuple | list) else [fake]:
        if isinstance(each, torch.Tensor):
            if each.layout != torch.strided or each.is_nested or each.is_neg() or each.is_quantized:
                raise Untraceable(f"{node.target} makes a tensor that is not plain")
            if not all(type(size) is int for size in each.shape):
                raise Untraceable(f"the size of {node.target} depends on values")
        elif isinstance(each, torch.SymInt | torch.SymFloat | torch.SymBool):
            raise Untraceable(f"{node.target} makes a number of a tensor")
    if isinstance(fake, torch.Tensor):
        value = Value(tuple(fake.shape), fake.dtype, fake.device, fake.stride())
    is_derived = (
        node.op != "placeholder" and nodes.is_pure(node) and all(map(nodes.is_constant, node.all_input_nodes))
    )
    node.meta = {"value": value, "constant": bool(is_weight or is_derived)}


def _split_off_views(graph: Any, inputs: list[Node]) -> Traced:
    last = nodes.output_of(graph)
    sources, outputs = list(inputs), []
    for node in last.args[0]:
        views: list[Any] = []
        while isinstance(node, torch.fx.Node) and is_view(node):
            views.insert(0, (node.target, node.args[1:], node.kwargs))
            node = node.args[0]
        if isinstance(node, torch.fx.Node):
            sources += [node] * (node not in sources)
            node = Output(sources.index(node), tuple(views))
        outputs.append(node)
    last.args = (tuple(results := sources[len(inputs) :]),)
    return Traced(graph, outputs, list(map(value_of, results)))


def literal(tensor: Any) -> Any:
    """The target of a node for a tensor that the model's code spells out."""
    return tensor


def trace(module: Any, arguments: Sequence[Any], weights: Collection[int]) -> Traced:
    """`weights` has the places of the arguments that seldom change."""
    traced = _functional_graph(module, arguments)
    inputs: list[Node] = []
    for node in traced.graph.nodes:
        if node.op == "placeholder":
            _describe(node, len(inputs) in weights)
            node.meta["place"] = len(inputs)
            inputs.append(node)
        elif node.op == "get_attr":
            if not isinstance(tensor := getattr(traced, node.target), torch.Tensor):
                raise Untraceable("it has a graph within its graph")
            node.op, node.target, node.args = "call_function", literal, (tensor,)
            node.meta = {"value": Value(tuple(tensor.shape), tensor.dtype, tensor.device), "constant": True}
        elif node.op == "call_function":
            _respell(node)
            _describe(node, False)
            _check(node)
    return _split_off_views(traced.graph, inputs)
