"""Where elements lie. A replay lays tensors out as it likes; operators that could tell get eager's order."""

import re
from collections.abc import Sequence
from typing import Any

import torch

from numcol.core.axes import ordered_strides
from numcol.core.window import Shape
from numcol.interop.torch.compiler import nodes
from numcol.interop.torch.compiler.nodes import Builder, Node, name_of, value_of

# Beside the pointwise ones. The others may count on the copy that their Python function would have made.
_TAKE_ANY_STRIDES = re.compile(
    r"(_adaptive_)?avg_pool.d|max_pool.d_with_indices|upsample_[a-z]+.d|_upsample_nearest_exact.d|convolution"
    r"|(reflection|replication)_pad.d|constant_pad_nd|pixel_(un)?shuffle|(_log)?_softmax|native_layer_norm"
    r"|gelu|glu|hard(sigmoid|swish|tanh)|leaky_relu|_prelu_kernel|_to_copy|copy|addmm|b?mm"
    r"|(a|arg)?(max|min)|mean|sum|var(_mean)?|linalg_vector_norm|cat|stack|flip|roll|repeat|index(_select)?"
    r"|alias|as_strided|detach|expand|permute|reshape|(select|slice)(_scatter)?|split(_with_sizes)?"
    r"|(un)?squeeze|t|transpose|unbind|_unsafe_view"
)


def takes_any_strides(node: Node) -> bool:
    is_known = bool(_TAKE_ANY_STRIDES.fullmatch(name_of(node))) or nodes.has_tag(node, torch.Tag.pointwise)
    return is_known and not nodes.is_random(node)  # which draws in the order of memory


def order_of(shape: Sequence[int], strides: Sequence[int]) -> list[int]:
    """The axes, the outermost in memory first."""
    return sorted(range(len(shape)), key=lambda axis: (-strides[axis], shape[axis] == 1))


def innermost(shape: Sequence[int], axis: int) -> Shape:
    """The strides of an array that is contiguous, but for one axis that comes last."""
    return ordered_strides(shape, [*range(axis), *range(axis + 1, len(shape)), axis])


def has_strides(shape: Sequence[int], strides: Sequence[int], wanted: Sequence[int]) -> bool:
    return all(size == 1 or a == b for size, a, b in zip(shape, strides, wanted, strict=True))


def is_dense(shape: Sequence[int], strides: Sequence[int]) -> bool:
    return has_strides(shape, strides, ordered_strides(shape, order_of(shape, strides)))


def copied(tensor: Any, strides: Sequence[int]) -> Any:
    """With these strides; or if they leave gaps or overlap, in their order."""
    if not is_dense(tensor.shape, strides):
        steps = [step or max(strides) + 1 for step in strides]
        strides = ordered_strides(tensor.shape, order_of(tensor.shape, steps))
    return tensor.new_empty_strided(tensor.shape, strides).copy_(tensor)


def restrided(tensor: Any, strides: Shape) -> Any:
    if tensor.stride() == strides:
        return tensor
    if has_strides(tensor.shape, tensor.stride(), strides):
        return tensor.as_strided(tensor.shape, strides)
    return copied(tensor, strides)


def protect(node: Node) -> None:
    """Gives an operator its inputs with the strides that they had in the trace."""
    for each in node.all_input_nodes:
        if (value := value_of(each)) and len(value.strides) == len(value.shape) > 0:
            node.replace_input_with(each, Builder(node).call(restrided, (each, value.strides), value))


def unprotected(node: Node) -> Node:
    return node.args[0] if getattr(node, "target", None) is restrided else node
