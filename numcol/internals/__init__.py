"""Every use of another library's private parts, one file a library.

A file probes each part once, by its behaviour, and binds a name either to it or to a public way that gives
the same results more slowly. Where there is no public way, only the feature that needs the part fails.
"""

from collections.abc import Callable


def holds(probe: Callable[[], object]) -> bool:
    """Whether a probe returns true. A private part that has changed may raise anything, which means no."""
    try:
        return bool(probe())
    except Exception:
        return False
