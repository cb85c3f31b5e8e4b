"""XLA has the CPU flush subnormal numbers to zero, in a callback too. numcol's kernels count on them."""

import ctypes
import sys
from collections.abc import Callable
from typing import Any

_Environment = ctypes.c_uint64 * 8  # room for any system's fenv_t
_C = ctypes.PyDLL("ucrtbase" if sys.platform == "win32" else None)  # its calls keep the GIL
_get, _set = _C.fegetenv, _C.fesetenv
_usual = _Environment()
_get(_usual)  # a tracer has brought this import about, so XLA is not running on this thread


def keeping(function: Callable[..., None]) -> Callable[..., None]:
    """Runs it in the floating-point environment that the user's own code has."""

    def kept(*arguments: Any) -> None:
        _get(theirs := _Environment())
        _set(_usual)
        try:
            function(*arguments)
        finally:
            _set(theirs)

    return kept
