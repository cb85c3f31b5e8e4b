"""Runs a convolution: finds it a target, brings its arrays to the backend, and lends it memory."""

import functools
import threading
from typing import Any

import numpy as np

from numcol.core import dtypes
from numcol.cuda.runtime import driver, graphs, memory
from numcol.ops.conv.operation import GRAD_WEIGHT, Convolution
from numcol.ops.program import PACKED, WORKSPACE, WORKSPACE_ALIGNMENT, Packing, Program
from numcol.runtime import arrays, dispatch, selector, streams, transfer
from numcol.runtime.arrays import HOST, Array
from numcol.runtime.arrays.numpy import address_of
from numcol.runtime.selector import Backend

_BYTE = np.dtype(np.uint8)


class PackedWeights:
    """The forms into which programs have packed one set of weights."""

    def __init__(self) -> None:
        self._forms: dict[Any, tuple[Any, int]] = {}
        self._lock = threading.Lock()

    def address(self, packing: Packing, addresses: list[int], like: Array, stream: int) -> int | None:
        """None if there is no room, or in a CUDA graph's capture, where work that is queued does not run."""
        key = like.device, packing.key
        if key not in self._forms:
            if like.device != HOST and driver.is_capturing(like.device, stream):
                return None
            with self._lock:
                try:
                    block, address = _lasting(packing.size, like)
                except MemoryError:
                    return None
                packing.run([*addresses[:PACKED], address, *addresses[PACKED + 1 :]], stream)
                if like.device != HOST:  # other streams will read it
                    driver.synchronize(like.device, stream)
                self._forms.setdefault(key, (block, address))
        return self._forms[key][1]

    def find(self, packing: Packing, device: int) -> int | None:
        """The address of a form that is there already."""
        return self._forms.get((device, packing.key), (None, None))[1]


def _lasting(size: int, like: Array) -> tuple[Any, int]:
    """As `borrow`, for any stream and any graph: a library's pool knows only the stream that asked."""
    if like.device == HOST:
        return borrow(size, like)
    block = transfer.empty((size,), _BYTE, like.device)
    return block, block.address


def borrow(size: int, like: Array) -> tuple[Any, int]:
    """A block and an address in it. A GPU's is reused in stream order, by its library or within its graph."""
    if like.device == HOST:
        block: Any = np.empty(size + WORKSPACE_ALIGNMENT, _BYTE)
        address = address_of(block)
    elif driver.is_capturing(like.device, stream := like.library.stream(like)):
        address = (block := graphs.Loan(size, like.device, stream)).address
    elif (address := (block := like.library.empty((size,), _BYTE, like)).address) % WORKSPACE_ALIGNMENT:
        address = (block := like.library.empty((size + WORKSPACE_ALIGNMENT,), _BYTE, like)).address
    return block, address + -address % WORKSPACE_ALIGNMENT


def run(
    operation: Convolution, inputs: list[Array], out: Any, target: Array | None, backend_name: object
) -> Any:
    """`target` is the view of `out`, if there is one."""
    chosen = selector.select(backend_name, inputs[0])
    target = dispatch.target_for(operation.shape, operation.dtype, inputs[0], target)
    fill(operation, chosen, inputs, target, out is None, None)
    return dispatch.deliver(target, out)


def fill(
    operation: Convolution, chosen: Backend, inputs: list[Array], target: Array, fresh: bool,
    packed: PackedWeights | None,
) -> Program | None:  # fmt: skip
    """Returns the program, if it ran on the arrays where they are."""
    first = inputs[0]
    if 0 in target.shape:
        return None
    if chosen.on_host != (first.device == HOST) or (
        chosen.needs_alignment and not all(map(transfer.is_aligned, _stored(operation, inputs)))
    ):
        _run_on_copies(operation, chosen, inputs, target, True)
        return None
    if not (fresh or dispatch.can_write(chosen, _stored(operation, inputs), target)):
        _run_on_copies(operation, chosen, inputs, target, False)
        return None
    program = _program(operation, chosen, inputs, target)
    if first.device == HOST:
        _launch(operation, program, inputs, target, packed, 0)
    else:
        if packed:
            memory.check_alive([inputs[1].address])
        launch = functools.partial(_launch, operation, program, inputs, target, packed)
        streams.run_in_order(first, [*_stored(operation, inputs), target], launch)
    return program


def _stored(operation: Convolution, inputs: list[Array]) -> list[Array]:
    """Those that lie with the image: a scalar is on the host, whatever the backend."""
    return [array for array, given in zip(inputs, operation.inputs, strict=True) if not given.scalar]


def _program(operation: Convolution, chosen: Backend, inputs: list[Array], target: Array) -> Program:
    key = chosen, target.device, tuple([(array.strides, array.alignment) for array in (*inputs, target)])
    return operation.programs.get(key) or dispatch.remember(operation.programs, key, operation.build(*key))


def _launch(
    operation: Convolution,
    program: Program,
    inputs: list[Array],
    target: Array,
    packed: PackedWeights | None,
    stream: int,
) -> None:
    first, second, *operands = [array.address for array in inputs]
    ends = (
        (second, target.address, first) if operation.kind == GRAD_WEIGHT else (first, second, target.address)
    )
    addresses, size, packing = [*ends, 0, 0, *operands], program.workspace_bytes, program.packing
    run = program.run
    if packing and packed and (kept := packed.address(packing, addresses, inputs[0], stream)):
        addresses[PACKED], packing = kept, None
    elif program.unpacked:
        run, packing = program.unpacked, None
    if size or packing:
        size += -size % WORKSPACE_ALIGNMENT
        _block, addresses[WORKSPACE] = borrow(size + (packing.size if packing else 0), inputs[0])
    if packing:
        addresses[PACKED] = addresses[WORKSPACE] + size
        packing.run(addresses, stream)
    run(addresses, stream)
    if target.device != HOST and inputs[0].library.waits:  # before it takes its memory back
        driver.synchronize(target.device, stream)


def _run_on_copies(
    operation: Convolution, chosen: Backend, inputs: list[Array], target: Array, copy_inputs: bool
) -> None:
    """For arrays that the backend cannot use where they are."""
    first = inputs[0]
    if not copy_inputs and first.device != HOST and transfer.is_aligned(target):
        result = arrays.allocate(target.shape, operation.dtype, first)
        program = _program(operation, chosen, inputs, result)

        def launch(stream: int) -> None:
            _launch(operation, program, inputs, result, None, stream)
            transfer.queue_copy(result, target, stream)

        streams.run_in_order(first, [*_stored(operation, inputs), target, result], launch)
        return
    device = HOST if chosen.on_host else driver.current_device() if first.device == HOST else first.device
    if copy_inputs or device != HOST:
        inputs = [
            array if given.scalar else transfer.copied(array, device)
            for array, given in zip(inputs, operation.inputs, strict=True)
        ]
    result = transfer.empty(target.shape, dtypes.native(target.dtype), device)
    _launch(
        operation, _program(operation, chosen, inputs, result), inputs, result, None, driver.PER_THREAD_STREAM
    )
    transfer.copy(result, target)
