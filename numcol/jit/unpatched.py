"""Python's own `max`, `min` and `math.pow`, which `torch.export` replaces while it traces."""

import builtins
import contextlib
import math
from collections.abc import Iterator

_OWN = (builtins, "max", max), (builtins, "min", min), (math, "pow", math.pow)


@contextlib.contextmanager
def unpatched() -> Iterator[None]:
    """Puts them back while a user's function is compiled: Numba and our tables know them by identity."""
    patches = [
        (module, name, own, getattr(module, name))
        for module, name, own in _OWN
        if getattr(module, name) is not own
    ]
    for module, name, own, _ in patches:
        setattr(module, name, own)
    try:
        yield
    finally:
        for module, name, _, patch in patches:
            setattr(module, name, patch)
