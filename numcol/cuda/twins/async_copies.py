"""`cp.async`: a thread's own copies from global to shared memory."""

from numcol.cuda.twins import block, require
from numcol.cuda.twins.shared_memory import POISON
from numcol.jit import memory


def start(at: int, address: int, size: int, wanted: bool) -> None:
    """What is not `wanted` is not read, and arrives as zeros."""
    running = block.running
    running.needs((8, 0), "cp.async")
    require(size in (4, 8, 16), "cp.async copies 4, 8 or 16 bytes")
    running.shared.store(at, POISON * size)
    running.shared.publish(at, size)
    running.thread.copy_groups[-1].append((at, memory.peek(address, size) if wanted else bytes(size)))


def commit_group() -> None:
    block.running.thread.copy_groups.append([])


def wait_group(pending: int) -> None:
    groups = block.running.thread.copy_groups
    while len(groups) - 1 > pending:
        for at, data in groups.pop(0):
            block.store_shared(at, data)
