"""The memory of activations. All the graphs that run one after another share it."""

import contextlib
import weakref
from collections import defaultdict
from collections.abc import Iterator
from typing import Any

import torch

from numcol.ops.program import aligned
from numcol.runtime import workspace

Tensor = Any


@contextlib.contextmanager
def lasting() -> Iterator[None]:
    """For tensors that later calls write to, in or out of inference mode."""
    with torch.inference_mode(False), torch.no_grad():
        yield


def allocate(size: int, device: Any) -> Tensor:
    """Bytes, aligned as a workspace must be. NumPy's get huge pages."""
    with lasting():
        if device.type != "cpu":
            return torch.empty(aligned(size), dtype=torch.uint8, device=device)
        block, address = workspace.on_host(aligned(size))
        return torch.from_numpy(block[address - block.ctypes.data :][: aligned(size)])


class Arena:
    """Blocks for one call at a time. Each lasts as long as a replay that is bound to it."""

    def __init__(self, device: Any) -> None:
        self.device = device
        self.blocks: weakref.WeakValueDictionary[int, Tensor] = weakref.WeakValueDictionary()  # by address


class Allotment:
    """Hands an arena's blocks to the tensors of one replay. A block is free once its readers have run."""

    def __init__(self, arena: Arena) -> None:
        self._arena, self._free = arena, dict(arena.blocks)
        self.used: dict[int, Tensor] = {}

    def take(self, size: int) -> Tensor:
        """The least that fits. Of equals, the last to come free is the likeliest to be in the cache."""
        fitting = [block for block in reversed(self._free.values()) if block.numel() >= size]
        block = min(fitting, key=torch.numel) if fitting else allocate(size, self._arena.device)
        self._free.pop(address := block.data_ptr(), None)
        self._arena.blocks[address] = self.used[address] = block
        return block

    def give_back(self, address: int) -> None:
        self._free[address] = self.used[address]


_idle: defaultdict[tuple[Any, int], list[Arena]] = defaultdict(list)  # by device and stream


class Borrowed:
    """An arena that no other thread is using."""

    def __init__(self, device: Any, stream: int) -> None:
        self._idle = _idle[device, stream]
        try:
            self._arena = self._idle.pop()
        except IndexError:
            self._arena = Arena(device)

    def __enter__(self) -> Arena:
        return self._arena

    def __exit__(self, *error: Any) -> None:
        self._idle.append(self._arena)
