"""Times calls, and words their speed, for ``demo`` and ``verify``."""

import time
from collections.abc import Callable
from typing import Any

_TIMING_SECONDS = 0.2
_PREFIXES = {"T": 1e12, "G": 1e9, "M": 1e6, "k": 1e3, "": 1}


def timed(
    call: Callable[[], Any], count: int = 1, wait: Callable[[], None] = lambda: None
) -> tuple[Any, float]:
    """The last result of `count` calls in a row, and the seconds for each. `wait` lets a GPU finish."""
    start = time.perf_counter()
    for _ in range(count):
        result = call()
    wait()
    return result, (time.perf_counter() - start) / count


def least_seconds(*arguments: Any) -> float:
    """The least time that `timed(*arguments)` gives in `_TIMING_SECONDS` of repeats."""
    deadline, least = time.perf_counter() + _TIMING_SECONDS, timed(*arguments)[1]
    while time.perf_counter() < deadline:
        least = min(least, timed(*arguments)[1])
    return least


def speed(work: int, seconds: float, unit: str = "B/s", prefix: str = "G") -> str:
    """The time, and `work` over it. A rate too low to show two digits with `prefix` gets a smaller one."""
    rate = work / seconds
    if rate < _PREFIXES[prefix] / 100:
        prefix = next((name for name, scale in _PREFIXES.items() if rate >= scale), "")
    return f"{seconds * 1e3:10.3f} ms {rate / _PREFIXES[prefix]:9.3f} {prefix + unit:7}"
