"""Plans a kernel's node for given tensors, down to a program and its addresses."""

from collections.abc import Sequence
from typing import Any, NamedTuple

from numcol.core.axes import ordered_strides
from numcol.core.window import Shape
from numcol.internals.torch_storage import address_of
from numcol.interop.torch.compiler import layouts, nodes
from numcol.interop.torch.compiler.nodes import Kernel, Node, kernel_of, value_of
from numcol.interop.torch.compiler.tracing import Traced
from numcol.interop.torch.operators import checked
from numcol.ops.operation import Compiler, Operation, Placed
from numcol.ops.program import FIRST_OPERAND, RESULT, Program, input_slot
from numcol.runtime import transfer
from numcol.runtime.arrays import HOST
from numcol.runtime.arrays.torch import dtype_of
from numcol.runtime.call import BackendCompiler
from numcol.runtime.selector import Backend
from numcol.runtime.shortcut import FRESH_ALIGNMENT

Tensor = Any


class Bound(NamedTuple):
    program: Program
    addresses: list[int]  # without those of the workspace and the packed weights
    keeps: Any  # what the addresses need alive, beside the tensors


def device_number(device: Any) -> int:
    return HOST if device.type == "cpu" else int(device.index)


def alignment_of(tensor: Tensor) -> int:
    bits: int = (0 if tensor.is_meta else address_of(tensor)) | FRESH_ALIGNMENT
    return bits & -bits


def mark_leaving(traced: Traced) -> None:
    """The kernels whose results leave the graph get new memory in each call, and eager's strides if known."""
    for node, value in zip(traced.results, traced.layouts, strict=True):
        strides = value.strides
        while nodes.is_rearrangement(node):
            is_permutation = strides and node.target is nodes.aten.permute.default
            strides = tuple(strides[axis] for axis in nodes.inverse(node.args[1])) if is_permutation else ()
            node = node.args[0]
        node.meta.setdefault("leaves", strides)


def result_strides(node: Node, inputs: Sequence[Tensor]) -> Shape:
    """With the channels last; or in the order of the largest input, and of equals, one that has them last."""
    kernel, value, share = kernel_of(node), value_of(node), node.meta.get("share")
    if given := share.strides if share else node.meta.get("leaves"):
        return tuple(given)
    if kernel.channel_axis is not None:
        return layouts.innermost(value.shape, kernel.channel_axis)
    rank = len(value.shape)
    spread = [each.expand(value.shape) if each.numel() < value.size else each for each in inputs]
    whole = [
        each for each in spread if each.ndim == rank and (each.numel() > value.size or all(each.stride()))
    ]
    if not whole:
        return ordered_strides(value.shape, range(rank))
    model = next((each for each in whole if rank > 2 and each.stride(1) == 1), whole[0])
    return ordered_strides(value.shape, layouts.order_of(model.shape, model.stride()))


def plan(
    kernel: Kernel, inputs: Sequence[Tensor], result: Tensor, compiler: Compiler
) -> tuple[Operation, Program]:
    operation = checked(kernel.kind, kernel.spec, inputs, dtype_of(result, "result"))
    if operation.shape != result.shape:
        raise RuntimeError(f"numcol's {operation.name} gives shape {operation.shape}, not {result.shape}")
    placed = [
        Placed(tuple(step * each.itemsize for step in each.stride()), alignment_of(each))
        for each in (*inputs, result)
        if each is not None
    ]
    return operation, operation.program(compiler, tuple(placed))


def bind(kernel: Kernel, inputs: Sequence[Tensor], result: Tensor, backend: Backend) -> Bound:
    given, device = [each for each in inputs if each is not None], device_number(result.device)
    operation, program = plan(kernel, inputs, result, BackendCompiler(backend, device))
    read, keeps = [*map(address_of, given)], None
    if operation.constant(None) is not None:
        read.append((keeps := transfer.constant(operation, None).on(device)).address)
    addresses = [0] * max(FIRST_OPERAND, input_slot(len(read) - 1) + 1)
    addresses[RESULT] = address_of(result)
    for index, address in enumerate(read):
        addresses[input_slot(index)] = address
    return Bound(program, addresses, keeps)
