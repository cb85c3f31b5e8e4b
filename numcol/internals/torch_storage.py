"""PyTorch's private parts that the backend of `torch.compile` uses: copy-on-write, and Dynamo's notes."""

from collections.abc import Sequence
from typing import Any

import torch

from numcol.internals import holds

Tensor = Any
_C = torch._C


def _sharers(tensor: Tensor) -> int:
    """The tensors on its storage, beside itself. The storage's Python object counts too."""
    storage = tensor.untyped_storage()  # in PyTorch 2.5, only while it has a name
    return int(_C._storage_Use_Count(storage._cdata)) - 2


def _mark(tensor: Tensor) -> bool:
    """Makes its storage copy-on-write with no other owner, if then every write shows."""
    if not tensor.untyped_storage().resizable() and _sharers(tensor):  # as `numpy()` leaves it
        return False
    try:
        with torch.no_grad():
            torch._lazy_clone(tensor)
    except RuntimeError:  # it is mapped, shared or another library's
        return False
    return True


def _address(tensor: Tensor) -> int:
    return int(_C._data_address(tensor)) + tensor.storage_offset() * tensor.itemsize


def _writes_take_marks_off() -> bool:
    tensor = torch.zeros(4, device="cpu")[1:].detach()
    address, is_alone = tensor.data_ptr(), _sharers(tensor) == 0
    stays = _mark(tensor) and _address(tensor) == address and tensor.sum() == 0 and _C._is_cow_tensor(tensor)
    tensor.data.add_(1)
    goes, shared = not _C._is_cow_tensor(tensor) and _address(tensor) == address, tensor.numpy()
    return bool(is_alone and stays and goes and not _mark(tensor) and shared.all())


# `address_of` and `storage_address` leave a mark on, which `data_ptr` would not.
if holds(_writes_take_marks_off):
    mark, is_marked, storage_address = _mark, _C._is_cow_tensor, _C._data_address
    address_of = getattr(torch.Tensor, "const_data_ptr", _address)
else:
    mark = is_marked = lambda tensor: False
    address_of, storage_address = torch.Tensor.data_ptr, lambda tensor: tensor.untyped_storage().data_ptr()


def addresses_of(tensors: Sequence[Tensor]) -> tuple[int, ...]:
    """A key that tells where they lie. It calls no Python function for each."""
    if address_of is _address:
        return *map(storage_address, tensors), *map(torch.Tensor.storage_offset, tensors)
    return tuple(map(address_of, tensors))


def example_of(node: Any) -> Any:
    """The fake result of a node of Dynamo's graph. Without it, the graph is left to PyTorch."""
    return node.meta.get("example_value")


def is_of_module(value: Any) -> bool:
    """Whether an input is a parameter or a buffer. A buffer that is missed is only not folded."""
    return isinstance(value, torch.nn.Parameter) or hasattr(value, "_dynamo_static_input_type")


def is_traced_state(function: Any) -> bool:
    """Whether a function changes nothing that outlasts a trace, or that the trace would not show."""
    return getattr(function, "__name__", "") in ("_set_grad_enabled", "_log_api_usage_once")


def leaves_context(function: Any) -> bool:
    """Whether it ends a `with` block in Dynamo's graph. Its argument is the node that began the block."""
    return getattr(function, "__name__", "") in ("_exit_autocast", "_exit_inference_mode")
