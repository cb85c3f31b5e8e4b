"""`mbarrier`: a phase ends once all arrivals have come, and all the bytes that they announced."""

from collections.abc import Callable

from numcol.cuda.twins import block, require
from numcol.cuda.twins.block import Thread

_MOST = 2**20 - 1  # arrivals or bytes


class MBarrier:
    def __init__(self, arrivals: int) -> None:
        self._arrivals = self._pending = arrivals
        self._bytes = self._parity = 0
        self._transfers: list[Callable[[], int]] = []
        self._waiting: list[Thread] = []

    @property
    def busy(self) -> bool:
        return bool(self._transfers)

    def _end_phase_if_complete(self) -> None:
        if self._pending == self._bytes == 0:
            self._pending, self._parity = self._arrivals, 1 - self._parity
            block.running.wake(self._waiting)

    def arrive(self, expected_bytes: int = 0) -> None:
        self._bytes += expected_bytes
        require(expected_bytes >= 0 and self._bytes <= _MOST, f"an mbarrier counts up to {_MOST} bytes")
        require(self._pending, "more threads arrive at an mbarrier than it counts")
        self._pending -= 1
        self._end_phase_if_complete()

    def track(self, transfer: Callable[[], int]) -> None:
        """`transfer` lands a copy and returns its bytes. It is put off until a thread waits for it."""
        self._transfers.append(transfer)
        block.running.wake(self._waiting)

    def wait(self, parity: int) -> None:
        """Until the phase of that parity is over. At the start, an odd one is."""
        require(parity in (0, 1), "a phase's parity is 0 or 1")
        while self._parity == parity:
            if self._transfers:
                self._bytes -= self._transfers.pop(0)()
                self._end_phase_if_complete()
            else:
                block.running.sleep(self._waiting)


def create(at: int, arrivals: int) -> None:
    block.running.needs((8, 0), "mbarrier")
    block.running.shared.check(at, 8)
    require(1 <= arrivals <= _MOST, f"an mbarrier counts from 1 to {_MOST} arrivals")
    block.running.units["mbarrier", at] = MBarrier(arrivals)


def find(at: int) -> MBarrier:
    found: MBarrier = block.running.units.get(("mbarrier", at))  # type: ignore[assignment]
    require(found, "an mbarrier is used before it is initialised")
    return found
