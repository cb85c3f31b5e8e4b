"""The progress bar."""

import contextlib
import importlib.util
import sys
from types import SimpleNamespace
from typing import Any

_LONG_SECONDS = 2


def bar(patches: int, wanted: bool | None) -> Any:
    """Unasked, it shows in a terminal or a notebook, once the work has proved long."""
    notebook = "ipykernel" in sys.modules
    watched = notebook or bool(getattr(sys.stderr, "isatty", bool)())
    shown, delay = (watched, _LONG_SECONDS) if wanted is None else (wanted, 0)
    if not shown:
        return contextlib.nullcontext(SimpleNamespace(update=lambda count: None))
    if notebook and importlib.util.find_spec("ipywidgets"):
        from tqdm.auto import tqdm
    else:
        from tqdm import tqdm

    return tqdm(total=patches, unit=" patches", delay=delay)
