"""The peak resident memory of a function in a process of its own. It imports only the function's module."""

import ctypes
import importlib
import json
import re
import sys
from collections.abc import Callable
from pathlib import Path
from typing import Any

from benchmarks import new_process


def peak_bytes() -> int:
    """Not `getrusage`'s, which a new process inherits from its parent."""
    return int(re.findall(r"VmHWM:\s*(\d+) kB", Path("/proc/self/status").read_text())[0]) << 10


def reset_peak() -> int:
    """Lowers the peak to what is resident now, and returns that."""
    ctypes.CDLL(None).malloc_trim(0)  # or a call could reuse freed memory, and seem to need none
    Path("/proc/self/clear_refs").write_text("5")
    return peak_bytes()


def in_new_process(function: Callable[..., Any], *arguments: Any) -> Any:
    """The arguments and the result travel as JSON."""
    call = json.dumps([function.__module__, function.__name__, arguments])
    return new_process.last_line([__name__, call], {}, timeout=None)


if __name__ == "__main__":
    module, name, given = json.loads(sys.argv[1])
    print(json.dumps(getattr(importlib.import_module(module), name)(*given)))
