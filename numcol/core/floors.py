"""The oldest releases of the optional libraries that numcol works with. setup.cfg declares the same."""

import re
import sys

FLOORS = {
    "torch": ("PyTorch", "2.5"),
    "jax": ("JAX", "0.8.1"),
    "cupy": ("CuPy", "13.2"),
    "dask": ("Dask", "2024.8"),
}


def _numbers(version: str) -> list[int]:
    """Of the release: a build or a candidate counts as the release that it leads to."""
    return [int(part) for part in re.findall(r"\d+", re.split(r"[^\d.]", version)[0])]


def require(module: str) -> None:
    """Raises ImportError if a library that has been imported is too old."""
    name, floor = FLOORS[module]
    version = str(getattr(sys.modules[module], "__version__", ""))
    found = _numbers(version)
    if any(found) and found < _numbers(floor):  # a checkout without tags calls itself 0
        raise ImportError(f"numcol needs {name} {floor} or later; {version} is installed: upgrade {name}")
