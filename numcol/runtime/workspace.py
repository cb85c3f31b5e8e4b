"""Memory that programs ask for: a workspace for one call, and packed forms of weights that never change."""

import threading
from typing import Any

import numpy as np

from numcol.core import dtypes
from numcol.cuda.runtime import driver, graphs, memory
from numcol.internals.numpy import address_of
from numcol.ops.program import PACKED, WORKSPACE_ALIGNMENT, Packing, Program
from numcol.runtime import arrays, transfer
from numcol.runtime.arrays import HOST, Array

BYTE = np.dtype(np.uint8)


def on_host(size: int) -> tuple[Any, int]:
    address = address_of(block := np.empty(size + WORKSPACE_ALIGNMENT, BYTE))
    return block, address + -address % WORKSPACE_ALIGNMENT


def borrow(size: int, like: Array) -> tuple[Any, int]:
    """A block and an address in it. A GPU's is reused in stream order, by its library or within its graph."""
    if like.device == HOST:
        return on_host(size)
    block: Any
    if driver.is_capturing(like.device, stream := like.library.stream(like)):
        address = (block := graphs.Loan(size, like.device, stream)).address
    elif (address := (block := like.library.empty((size,), BYTE, like)).address) % WORKSPACE_ALIGNMENT:
        address = (block := like.library.empty((size + WORKSPACE_ALIGNMENT,), BYTE, like)).address
    return block, address + -address % WORKSPACE_ALIGNMENT


def _lasting(size: int, like: Array) -> tuple[Any, int]:
    """As `borrow`, for any stream and any graph: a library's pool knows only the stream that asked."""
    if like.device == HOST:
        return borrow(size, like)
    block = transfer.empty((size,), BYTE, like.device)
    return block, block.address


class Weights(Array):
    """A private copy of an array. It never changes, so programs pack it once."""

    def __init__(self, array: Array, name: str, device: int) -> None:
        dtypes.check_summable(name, array.dtype)
        own = transfer.copied(array, device)
        super().__init__(own.owner, transfer.OWN, own.address, own.shape, own.strides, own.dtype, device)
        self.known_signature = self.signature()
        self._forms: dict[Any, tuple[Any, int]] = {}  # by the key of their packing
        self._addresses: dict[Any, int] = {}  # by program, which is quicker to look up
        self._lock = threading.Lock()

    def known_form(self, program: Program) -> int | None:
        """As `packed_for`, if that has been asked."""
        return self._addresses.get(program.run)

    def packed_for(self, program: Program, addresses: list[int], like: Array, stream: int) -> int | None:
        """The address of the form that a program reads, or 0 if it needs none.

        None if there is no room, or in a CUDA graph's capture, where work that is queued does not run.
        """
        address = self._addresses.get(program.run)
        if address is None:
            if self.device != HOST:
                memory.check_alive([self.address])
            address = self._form(program.packing, addresses, like, stream) if program.packing else 0
            if address is not None:
                transfer.remember(self._addresses, program.run, address)
        return address

    def _form(self, packing: Packing, addresses: list[int], like: Array, stream: int) -> int | None:
        if packing.key not in self._forms:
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
                self._forms.setdefault(packing.key, (block, address))
        return self._forms[packing.key][1]


arrays.register(Weights, arrays.AS_THEY_ARE)
