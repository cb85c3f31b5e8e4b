"""Bounds the time that the fast paths may take, all together, to plan one call.

The steps of planning are counted at their usual times. No clock is read, so a plan never depends on one.
"""

import contextlib
import math
import threading
from collections.abc import Iterator

from numcol.tiling import Unsuitable

_LEAST_MICROSECONDS = 35_000
_BYTES_IN_A_MICROSECOND = 5_000  # a large call may plan for as long again as it runs


class _Meter(threading.local):
    left = math.inf


_meter = _Meter()


@contextlib.contextmanager
def for_call(moved_bytes: int) -> Iterator[None]:
    _meter.left = _LEAST_MICROSECONDS + moved_bytes / _BYTES_IN_A_MICROSECOND
    try:
        yield
    finally:
        _meter.left = math.inf


def require(microseconds: float) -> None:
    """Gives up at once a path that would run out of time later, which leaves that time to the next."""
    if microseconds > _meter.left:
        raise Unsuitable


def spend(microseconds: float) -> None:
    require(microseconds)
    _meter.left -= microseconds
