"""Times calls, for the demo and the self-check."""

import time
from collections.abc import Callable
from typing import Any

_TIMING_SECONDS = 0.2


def timed(
    call: Callable[[], Any], count: int = 1, wait: Callable[[], None] = lambda: None
) -> tuple[Any, float]:
    """The last result of `count` calls in a row, and the seconds for each until `wait` returns."""
    start = time.perf_counter()
    for _ in range(count):
        result = call()
    wait()
    return result, (time.perf_counter() - start) / count


def least_seconds(*arguments: Any) -> float:
    """Of `timed`, over and over."""
    deadline, least = time.perf_counter() + _TIMING_SECONDS, timed(*arguments)[1]
    while time.perf_counter() < deadline:
        least = min(least, timed(*arguments)[1])
    return least
