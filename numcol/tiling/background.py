"""The threads that read ahead, write behind, and copy to and from a GPU. None outlives the call."""

import collections
import contextlib
import functools
import os
from collections.abc import Callable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Any

import numpy as np

from numcol.core.indexmath import ceil_div
from numcol.cuda.runtime import driver, lanes

_MOST_COPIERS = 8  # one thread cannot copy as fast as a GPU's bus


def _pieces(values: np.ndarray, address: int) -> Iterator[tuple[np.ndarray, int]]:
    """That a lane can carry, each with its address in a contiguous copy of the whole."""
    if values.nbytes <= lanes.BYTES:
        yield values, address
        return
    row = values.nbytes // len(values)
    count = max(lanes.BYTES // row, 1)
    for at in range(0, len(values), count):
        yield from _pieces(values[at : at + count] if count > 1 else values[at, ...], address + at * row)


@contextlib.contextmanager
def reader() -> Iterator[ThreadPoolExecutor]:
    """A thread whose waiting tasks are dropped at the end."""
    thread = ThreadPoolExecutor(1, "numcol-read")
    try:
        yield thread
    finally:
        thread.shutdown(cancel_futures=True)


class Background(contextlib.ExitStack):
    def __init__(self) -> None:
        super().__init__()
        self._writes: collections.deque[Future[None]] = collections.deque()
        # Threads start on demand. These end last, since the others wait for them.
        self._copiers = self.enter_context(
            ThreadPoolExecutor(min(ceil_div(os.cpu_count() or 1, 2), _MOST_COPIERS), "numcol-copy")
        )
        self._writer = self.enter_context(ThreadPoolExecutor(1, "numcol-write"))

    def write(self, task: Callable[[], None], behind: int) -> None:
        """Once no more than so many earlier ones are left. It raises what those have raised."""
        self.catch_up(behind)
        self._writes.append(self._writer.submit(task))

    def catch_up(self, behind: int = 0) -> None:
        while len(self._writes) > behind or (self._writes and self._writes[0].done()):
            self._writes.popleft().result()

    def ferry(self, values: np.ndarray, address: int, device: int, event: Any, up: bool) -> None:
        """Between a host array and a contiguous one on a GPU, once an event is reached. The GPU works on."""
        driver.reach(device, event)
        carry = functools.partial(lanes.upload if up else lanes.download, device)
        list(self._copiers.map(carry, *zip(*_pieces(values, address), strict=True)))
