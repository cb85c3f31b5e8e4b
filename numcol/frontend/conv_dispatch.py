"""Runs a convolution: finds it a target, brings its arrays to the backend, and lends it memory."""

import threading
from typing import Any

import numpy as np

from numcol import arrays, backend, dtypes
from numcol.arrays import HOST, NUMPY, Array
from numcol.backend import Backend
from numcol.conv_plan import PACKED, WORKSPACE, WORKSPACE_ALIGNMENT, Packing
from numcol.cuda import driver
from numcol.frontend import dispatch, transfer
from numcol.frontend.conv_operations import GRAD_WEIGHT, Convolution

_MOST_PROGRAMS = 32  # for one operation; each set of strides has its own
_BYTE = np.dtype(np.uint8)


class PackedWeights:
    """The forms into which programs have packed one set of weights."""

    def __init__(self) -> None:
        self._forms: dict[Any, tuple[Array, int]] = {}
        self._lock = threading.Lock()

    def address(self, packing: Packing, addresses: list[int], like: Array, stream: int) -> int | None:
        """None while a CUDA graph is being captured, since work that is queued then does not run."""
        key = like.device, packing.key
        if key not in self._forms:
            if like.device != HOST and driver.is_capturing(like.device, stream):
                return None
            with self._lock:
                block, address = _borrow(packing.size, like)
                packing.run([*addresses[:PACKED], address, *addresses[PACKED + 1 :]], stream)
                if like.device != HOST:  # other streams will read it
                    driver.synchronize(like.device, stream)
                self._forms.setdefault(key, (block, address))
        return self._forms[key][1]


def _borrow(size: int, like: Array) -> tuple[Array, int]:
    """On a GPU it comes from the array's own library, whose pool reuses it in the order of its stream."""
    if (
        like.device != HOST
        and not (block := like.library.empty((size,), _BYTE, like)).address % WORKSPACE_ALIGNMENT
    ):
        return block, block.address
    library = NUMPY if like.device == HOST else like.library
    block = library.empty((size + WORKSPACE_ALIGNMENT,), _BYTE, like)
    return block, block.address + -block.address % WORKSPACE_ALIGNMENT


def run(
    operation: Convolution,
    inputs: list[Array],
    out: Any,
    target: Array | None,
    backend_name: object,
    packed: PackedWeights | None = None,
) -> Any:
    """`target` is the view of `out`, if there is one."""
    first = inputs[0]
    chosen = backend.select(backend_name, first)
    if target is None:
        target = arrays.allocate(operation.shape, operation.dtype, first)
    else:
        dispatch.check_out(operation.shape, operation.dtype, first, target)

    if 0 not in target.shape:
        stored = [array for array, given in zip(inputs, operation.inputs, strict=True) if not given.scalar]
        if chosen.on_host != (first.device == HOST) or (
            chosen.needs_alignment and not all(map(transfer.is_aligned, stored))
        ):
            _run_on_copies(operation, chosen, inputs, target, True)
        elif out is not None and not _can_write(chosen, stored, target):
            _run_on_copies(operation, chosen, inputs, target, False)
        elif first.device == HOST:
            _launch(operation, chosen, inputs, target, packed, 0)
        else:
            _run_on_gpu(operation, chosen, inputs, [*stored, target], packed)

    if out is None:
        return target.library.export(target)
    target.library.mark_written(target)
    return out


def _can_write(chosen: Backend, stored: list[Array], target: Array) -> bool:
    if not target.dtype.isnative or (chosen.needs_alignment and not transfer.is_aligned(target)):
        return False
    return not any(0 not in array.shape and target.overlaps(array) for array in stored)


def _launch(
    operation: Convolution,
    chosen: Backend,
    inputs: list[Array],
    target: Array,
    packed: PackedWeights | None,
    stream: int,
) -> None:
    placed = tuple([(a.strides, (a.address | 16) & -(a.address | 16)) for a in (*inputs, target)])
    program = operation.programs.get((chosen, target.device, placed))
    if program is None:
        if len(operation.programs) >= _MOST_PROGRAMS:
            operation.programs.clear()
        program = operation.programs[chosen, target.device, placed] = operation.build(
            chosen, target.device, placed
        )

    first, second, *operands = [array.address for array in inputs]
    ends = (
        (second, target.address, first) if operation.kind == GRAD_WEIGHT else (first, second, target.address)
    )
    addresses, size, packing = [*ends, 0, 0, *operands], program.workspace_bytes, program.packing
    if packing and packed and (kept := packed.address(packing, addresses, inputs[0], stream)):
        addresses[PACKED], packing = kept, None
    if size or packing:
        size += -size % WORKSPACE_ALIGNMENT
        _block, addresses[WORKSPACE] = _borrow(size + (packing.size if packing else 0), inputs[0])
    if packing:
        addresses[PACKED] = addresses[WORKSPACE] + size
        packing.run(addresses, stream)
    program.run(addresses, stream)
    if target.device != HOST and inputs[0].library.waits:  # before it takes its memory back
        driver.synchronize(target.device, stream)


def _run_on_gpu(
    operation: Convolution,
    chosen: Backend,
    inputs: list[Array],
    stored: list[Array],
    packed: PackedWeights | None,
) -> None:
    """`stored` has the arrays that are on the GPU, and ends with the target."""
    first = inputs[0]
    stream = first.library.stream(first)
    others = [array for array in stored if array.library is not first.library or first.library.own_streams]
    others = [array for array in others if array.library is not transfer.OWN]  # nothing is queued on those
    theirs = {array.library.stream(array) for array in others} - {stream}
    for other in theirs:
        driver.wait_for(first.device, stream, other)
    _launch(operation, chosen, inputs, stored[-1], packed, stream)
    for other in theirs:
        driver.wait_for(first.device, other, stream)
    if any(array.library.waits for array in others):
        driver.synchronize(first.device, stream)


def _run_on_copies(
    operation: Convolution, chosen: Backend, inputs: list[Array], target: Array, copy_inputs: bool
) -> None:
    """For arrays that the backend cannot use where they are."""
    first = inputs[0]
    if not copy_inputs and first.device != HOST and transfer.is_aligned(target):
        result = arrays.allocate(target.shape, operation.dtype, first)
        stored = [array for array, given in zip(inputs, operation.inputs, strict=True) if not given.scalar]
        _run_on_gpu(operation, chosen, inputs, [*stored, target, result], None)
        transfer.queue_copy(result, target)
        return
    device = HOST if chosen.on_host else driver.current_device() if first.device == HOST else first.device
    if copy_inputs or device != HOST:
        inputs = [
            array if given.scalar else transfer.copied(array, device)
            for array, given in zip(inputs, operation.inputs, strict=True)
        ]
    result = transfer.empty(target.shape, dtypes.native(target.dtype), device)
    _launch(operation, chosen, inputs, result, None, driver.PER_THREAD_STREAM)
    transfer.copy(result, target)
