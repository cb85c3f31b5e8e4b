"""Repeats a call whose arrays need no copy and no other stream: it only allocates, and fills in addresses."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from numcol.internals.numpy import address_of
from numcol.jit.host import LINE
from numcol.ops.operation import Operation
from numcol.ops.program import IMAGE, RESULT, WEIGHT, WORKSPACE, Program
from numcol.runtime import workspace
from numcol.runtime.arrays import HOST, Array
from numcol.runtime.arrays.numpy import block_bytes

FRESH_ALIGNMENT = 16  # which every library's allocator gives, unless the user has replaced it


class Shortcut:
    """Its methods return None, with nothing done, where the call must go the long way after all."""

    def __init__(self, operation: Operation, program: Program, addresses: list[int]) -> None:
        """`addresses` has those that stay."""
        self._run, self._workspace_bytes, self._addresses = program.run, program.workspace_bytes, addresses
        self._shape, self._dtype = operation.shape, operation.dtype
        self._block_bytes = block_bytes(self._shape, self._dtype)

    def run(self, first: Array, operands: Sequence[Array], target: Array | None, out: Any) -> Any:
        if target is None:
            try:
                target = first.library.empty(self._shape, self._dtype, first)
            except MemoryError:
                return None
            if target.address % FRESH_ALIGNMENT:
                return None
        else:
            target.library.check_writable(target, "out")
            if target.overlaps(first) or (operands and any(map(target.overlaps, operands))):
                return None
        addresses = self._addresses.copy()
        addresses[IMAGE], addresses[RESULT] = first.address, target.address
        for operand in operands:
            addresses.append(operand.address)
        if self._workspace_bytes:
            _block, addresses[WORKSPACE] = workspace.borrow(self._workspace_bytes, first)
        self._run(addresses, 0 if first.device == HOST else first.library.stream(first))
        if out is None:
            return target.library.export(target)
        target.library.mark_written(target)
        return out

    def run_at(self, inputs: Sequence[int], result: int, workspace: int, stream: int) -> None:
        """For a caller that has all the memory. `inputs` are the addresses of those that do not stay."""
        addresses = self._addresses.copy()
        addresses[IMAGE], addresses[RESULT], addresses[WORKSPACE] = inputs[0], result, workspace
        if addresses[WEIGHT]:
            addresses += inputs[1:]
        elif len(inputs) > 1:
            addresses[WEIGHT] = inputs[1]
            addresses += inputs[2:]
        self._run(addresses, stream)

    def run_on_numpy(self, address: int, *others: int) -> np.ndarray | None:
        """For NumPy's arrays at these addresses. Making `Array`s would show in a small call's time."""
        addresses = self._addresses.copy()
        try:
            if self._workspace_bytes:
                _block, addresses[WORKSPACE] = workspace.on_host(self._workspace_bytes)
            if self._block_bytes:
                start = address_of(block := np.empty(self._block_bytes, workspace.BYTE))
                gap = -start % LINE
                result, start = np.ndarray(self._shape, self._dtype, block, gap), start + gap
            else:
                start = address_of(result := np.empty(self._shape, self._dtype))
        except MemoryError:
            return None
        addresses[IMAGE], addresses[RESULT] = address, start
        if others:
            addresses[WEIGHT] = others[0]
            addresses += others[1:]
        self._run(addresses, 0)
        return result
