"""XLA has the CPU flush subnormal numbers to zero, in a callback too. numcol's kernels count on them."""

import ctypes
import functools
import sys
from collections.abc import Callable
from typing import Any

_Environment = ctypes.c_uint64 * 8  # room for any system's fenv_t


@functools.cache
def _usual() -> tuple[Any, Any]:
    """C's library, and the environment. A tracer has led here, so XLA is not running on this thread."""
    library = ctypes.PyDLL("ucrtbase" if sys.platform == "win32" else None)  # its calls keep the GIL
    library.fegetenv(environment := _Environment())
    return library, environment


def keeping(function: Callable[..., None]) -> Callable[..., None]:
    """Runs it in the floating-point environment that the user's own code has."""
    library, usual = _usual()
    get, put = library.fegetenv, library.fesetenv

    def kept(*arguments: Any) -> None:
        get(theirs := _Environment())
        put(usual)
        try:
            function(*arguments)
        finally:
            put(theirs)

    return kept
