"""Every use of another library's private parts, one file a library.

A file probes each part once, by its behaviour, and binds a name either to it or to a public way that gives
the same results more slowly. Where there is no public way, only the feature that needs the part fails.
"""

import contextlib
from collections.abc import Callable

failed_probes: set[str] = set()  # a fallback is silent, so the tests look here


def holds(probe: Callable[[], object]) -> bool:
    """Whether a probe returns true. A private part that has changed may raise anything, which means no."""
    with contextlib.suppress(Exception):
        if probe():
            return True
    failed_probes.add(f"{probe.__module__}.{probe.__name__}")
    return False
