"""Where elements lie. A replay lays tensors out as it likes; operators that could tell get eager's order."""

from collections.abc import Sequence
from typing import Any

import torch

from numcol.core.axes import contiguous_strides
from numcol.core.window import Shape
from numcol.interop.torch.compiler import nodes
from numcol.interop.torch.compiler.nodes import Builder, Node, name_of, value_of

# Beside the pointwise ones. The others may count on the copy that their Python function would have made.
_TAKE_ANY_STRIDES = frozenset(
    [
        "_adaptive_avg_pool2d",
        "_adaptive_avg_pool3d",
        "_log_softmax",
        "_prelu_kernel",
        "_softmax",
        "_to_copy",
        "_unsafe_view",
        "_upsample_nearest_exact1d",
        "_upsample_nearest_exact2d",
        "_upsample_nearest_exact3d",
        "addmm",
        "alias",
        "amax",
        "amin",
        "argmax",
        "argmin",
        "as_strided",
        "avg_pool2d",
        "avg_pool3d",
        "bmm",
        "cat",
        "constant_pad_nd",
        "convolution",
        "copy",
        "cudnn_batch_norm",
        "detach",
        "expand",
        "flip",
        "gelu",
        "glu",
        "hardsigmoid",
        "hardswish",
        "hardtanh",
        "index",
        "index_select",
        "leaky_relu",
        "linalg_vector_norm",
        "max",
        "max_pool2d_with_indices",
        "max_pool3d_with_indices",
        "mean",
        "min",
        "mm",
        "native_batch_norm",
        "native_layer_norm",
        "permute",
        "pixel_shuffle",
        "pixel_unshuffle",
        "reflection_pad1d",
        "reflection_pad2d",
        "reflection_pad3d",
        "repeat",
        "replication_pad1d",
        "replication_pad2d",
        "replication_pad3d",
        "reshape",
        "roll",
        "select",
        "select_scatter",
        "slice",
        "slice_scatter",
        "split",
        "split_with_sizes",
        "squeeze",
        "stack",
        "sum",
        "t",
        "transpose",
        "unbind",
        "unsqueeze",
        "upsample_bicubic2d",
        "upsample_bilinear2d",
        "upsample_linear1d",
        "upsample_nearest1d",
        "upsample_nearest2d",
        "upsample_nearest3d",
        "upsample_trilinear3d",
        "var",
        "var_mean",
    ]
)


def takes_any_strides(node: Node) -> bool:
    is_known = name_of(node) in _TAKE_ANY_STRIDES or nodes.has_tag(node, torch.Tag.pointwise)
    return is_known and not nodes.is_random(node)  # which draws in the order of memory


def order_of(shape: Sequence[int], strides: Sequence[int]) -> list[int]:
    """The axes, the outermost in memory first."""
    return sorted(range(len(shape)), key=lambda axis: (-strides[axis], shape[axis] == 1))


def dense_strides(shape: Sequence[int], order: Sequence[int]) -> Shape:
    steps = dict(zip(order, contiguous_strides([shape[axis] for axis in order], 1), strict=True))
    return tuple(steps[axis] for axis in range(len(shape)))


def innermost(shape: Sequence[int], axis: int) -> Shape:
    """The strides of an array that is contiguous, but for one axis that comes last."""
    return dense_strides(shape, [*range(axis), *range(axis + 1, len(shape)), axis])


def has_strides(shape: Sequence[int], strides: Sequence[int], wanted: Sequence[int]) -> bool:
    return all(size == 1 or a == b for size, a, b in zip(shape, strides, wanted, strict=True))


def is_dense(shape: Sequence[int], strides: Sequence[int]) -> bool:
    return has_strides(shape, strides, dense_strides(shape, order_of(shape, strides)))


def copied(tensor: Any, strides: Sequence[int]) -> Any:
    """With these strides; or if they leave gaps or overlap, in their order."""
    if not is_dense(tensor.shape, strides):
        steps = [step or max(strides) + 1 for step in strides]
        strides = dense_strides(tensor.shape, order_of(tensor.shape, steps))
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
