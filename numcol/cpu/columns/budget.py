"""What a fast path costs: to run, and to plan. The paths share one bound on the time to plan a call.

Planners `spend` the microseconds that each step usually takes. No clock is read, so no plan depends on one.
"""

import contextlib
import math
import threading
from collections.abc import Iterator, Sequence
from typing import NamedTuple, TypeVar

from numcol.core.tiles import Unsuitable
from numcol.ops.columns.plan import Kernel

Item = TypeVar("Item")
# A small call gets the least, since the kernels that need no plan are soon done with it too.
_LEAST_MICROSECONDS, _MORE_MICROSECONDS, _LARGE_BYTES = 16_000, 22_000, 16_000_000
_BYTES_IN_A_MICROSECOND = 5_000  # on top of that, a call may plan for as long as it runs


class Choice(NamedTuple):
    kernel: Kernel
    cycles: float  # an estimate of one core's work, by which paths are compared


class _Meter(threading.local):
    left = renewal = math.inf
    repeats = 1


_meter = _Meter()


@contextlib.contextmanager
def repeated(times: int) -> Iterator[None]:
    """Inside, each plan will run about so many times, so it gets the budget of a call that much larger."""
    outer, _meter.repeats = _meter.repeats, times
    try:
        yield
    finally:
        _meter.repeats = outer


def is_repeated() -> bool:
    return _meter.repeats > 1


@contextlib.contextmanager
def for_call(moved_bytes: int) -> Iterator[None]:
    moved_bytes *= _meter.repeats
    more = _MORE_MICROSECONDS * min(moved_bytes / _LARGE_BYTES, 1)
    _meter.renewal = more + moved_bytes / _BYTES_IN_A_MICROSECOND
    _meter.left = _LEAST_MICROSECONDS + _meter.renewal
    try:
        yield
    finally:
        _meter.left = math.inf


def renew() -> None:
    """Restores the share that the call has for its size, whatever the paths so far have spent."""
    _meter.left = max(_meter.left, _meter.renewal)


def require(microseconds: float) -> None:
    """Gives up at once a path that would run out of time later, which leaves that time to the next."""
    if microseconds > _meter.left:
        raise Unsuitable


def spend(microseconds: float) -> None:
    require(microseconds)
    _meter.left -= microseconds


def paced(items: Sequence[Item], share: float) -> Iterator[Item]:
    """Gives up once the remaining items would not fit, if each cost `share` times the mean so far."""
    start = _meter.left
    for done, item in enumerate(items):
        if done and start < math.inf:
            require((start - _meter.left) / done * (len(items) - done) * share)
        yield item
