"""A block of threads with warps, which Numba's simulator lacks.

Each thread is a coroutine that runs until it must wait, and the last to be woken goes first. So one warp gets
as far ahead of the others as its barriers allow, and every run takes the same course.
"""

import collections
from collections.abc import Callable, Hashable, Sequence
from types import SimpleNamespace
from typing import Any

import numpy as np

from numcol.cuda.twins import Fault, require
from numcol.cuda.twins.shared_memory import POISON, SharedMemory
from numcol.jit import memory

WARP, WARPGROUP = 32, 128
Capability = tuple[int, int]


class Thread:
    def __init__(self, index: int, coroutine: Any) -> None:
        self.index, self.coroutine = index, coroutine
        self.unfenced: list[tuple[int, int]] = []  # its stores to shared memory: where, and how many bytes
        self.copy_groups: list[list[tuple[int, bytes]]] = [[]]  # of `cp.async`; the last is still open


class _Meeting:
    """Threads that must all execute one instruction."""

    def __init__(self, instruction: Hashable, size: int) -> None:
        self.instruction, self.operands = instruction, [None] * size
        self.waiting: list[Thread] = []
        self.results: Any = None


class Block:
    """Its lower-case attributes stand for `numba.cuda` in a kernel."""

    def __init__(self, index: int, blocks: int, threads: int, shared_bytes: int, gpu: Capability) -> None:
        self.blockIdx, self.gridDim, self.blockDim, self.threadIdx = (
            SimpleNamespace(x=value) for value in (index, blocks, threads, 0)
        )
        self.capability, self.shared = gpu, SharedMemory(shared_bytes)
        self.table: Sequence[Any] = ()
        self.thread = Thread(0, None)  # the one that runs
        self.units: dict[Hashable, Any] = {}  # mbarriers and tensor cores; each says whether it is `busy`
        self._meetings: dict[tuple[int, int], _Meeting] = {}
        self._ready: collections.deque[Thread] = collections.deque()
        self._synchronizing: list[Thread] = []
        self._living = threads

    def grid(self, axes: int) -> int:
        return int(self.blockIdx.x * self.blockDim.x + self.threadIdx.x)

    def gridsize(self, axes: int) -> int:
        return int(self.gridDim.x * self.blockDim.x)

    def syncthreads(self) -> None:
        self.sleep(self._synchronizing)

    def needs(self, capability: Capability, instruction: str) -> None:
        require(self.capability >= capability, f"{instruction} needs compute capability {capability}")

    def sleep(self, among: list[Thread]) -> None:
        """Until another thread wakes that list."""
        among.append(self.thread)
        self.thread.coroutine.parent.switch()

    def wake(self, sleeping: list[Thread]) -> None:
        self._ready.extend(reversed(sleeping))
        sleeping.clear()

    def meet(
        self, size: int, instruction: Hashable, operands: Any, execute: Callable[[list[Any]], Any]
    ) -> Any:
        """Of a warp or a warpgroup. `execute` maps its threads' operands to their results, or to None."""
        group, member = divmod(self.thread.index, size)
        meeting = self._meetings.get((size, group))
        if meeting is None:
            meeting = self._meetings[size, group] = _Meeting(instruction, size)
        elif meeting.instruction != instruction:
            raise Fault(f"threads that must keep together execute {meeting.instruction} and {instruction}")
        meeting.operands[member] = operands
        if len(meeting.waiting) < size - 1:
            self.sleep(meeting.waiting)
        else:
            del self._meetings[size, group]
            meeting.results = execute(meeting.operands)
            self.wake(meeting.waiting)
        return None if meeting.results is None else meeting.results[member]

    def run(self, kernel: Callable[[Any], None], table: Sequence[Any]) -> None:
        from greenlet import greenlet

        def body() -> None:
            with np.errstate(all="ignore"):
                kernel(table)

        self.table = table
        self.wake([Thread(index, greenlet(body)) for index in range(self.blockDim.x)])
        while self._ready:
            thread = self.thread = self._ready.pop()
            self.threadIdx.x = thread.index
            thread.coroutine.switch()
            self._living -= thread.coroutine.dead
            if len(self._synchronizing) == self._living:  # those that have returned count as arrived
                self.wake(self._synchronizing)
        require(not self._living, f"{self._living} threads of block {self.blockIdx.x} wait for ever")
        require(not any(unit.busy for unit in self.units.values()), "a block ends with work under way")


# The simulator runs one block at a time. Under Numba's, this one only holds the shared memory.
running = Block(0, 1, 1, 0, (0, 0))


def load_shared(at: int, size: int) -> bytes:
    return running.shared.load(at, size)


def store_shared(at: int, data: bytes) -> None:
    running.shared.store(at, data)
    if running.capability >= (9, 0):
        running.thread.unfenced.append((at, len(data)))


def fence_proxy() -> None:
    """`fence.proxy.async`."""
    running.needs((9, 0), "fence.proxy.async")
    stores = running.thread.unfenced
    while stores:
        running.shared.publish(*stores.pop())


def synchronize_warp() -> None:
    running.meet(WARP, "bar.warp.sync", None, lambda _: None)


def synchronize_warpgroup(barrier: int) -> None:
    require(barrier == running.thread.index // WARPGROUP + 1, "each warpgroup needs a barrier of its own")
    running.meet(WARPGROUP, "bar.sync", None, lambda _: None)


def broadcast(value: int) -> int:
    """`shfl.sync.idx`, from a warp's first lane."""
    return int(running.meet(WARP, "shfl.sync", value, lambda values: values[:1] * WARP))


def butterfly(value: Any, distance: int) -> Any:
    """`shfl.sync.bfly`."""
    return running.meet(WARP, "shfl.sync", value, lambda all_: [all_[at ^ distance] for at in range(WARP)])


def start_copy(at: int, address: int, size: int, wanted: bool) -> None:
    """`cp.async`, from global memory. What is not `wanted` is not read, and arrives as zeros."""
    running.needs((8, 0), "cp.async")
    require(size in (4, 8, 16), "cp.async copies 4, 8 or 16 bytes")
    running.shared.store(at, POISON * size)
    running.shared.publish(at, size)
    running.thread.copy_groups[-1].append((at, memory.peek(address, size) if wanted else bytes(size)))


def commit_copies() -> None:
    running.thread.copy_groups.append([])


def wait_for_copies(pending: int) -> None:
    groups = running.thread.copy_groups
    while len(groups) - 1 > pending:
        for at, data in groups.pop(0):
            store_shared(at, data)
