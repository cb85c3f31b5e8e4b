"""What works on this machine: versions, backends and the kernel cache."""

import platform
from importlib import metadata

from numcol import __version__
from numcol.cli import CommandError
from numcol.core.errors import BackendError
from numcol.jit import cache
from numcol.runtime import selector

_PACKAGES = ("numpy", "numba", "llvmlite", "ml_dtypes", "numba-cuda")


def _version(package: str) -> str:
    try:
        return metadata.version(package)
    except metadata.PackageNotFoundError:
        return "not installed"


def _status(name: str) -> str:
    try:
        return f"works: {selector.load(name).describe()}"
    except BackendError as error:
        return f"unavailable: {error}"


def _cache_directory() -> str:
    try:
        return str(cache.directory())
    except RuntimeError:
        return "none, for want of a home directory: set NUMCOL_CACHE_DIR"


def run() -> None:
    versions = {"numcol": __version__, "Python": platform.python_version()}
    sections = (
        versions | {package: _version(package) for package in _PACKAGES},
        {name: _status(name) for name in selector.NAMES},
        {"cache": _cache_directory()},
    )
    print("\n\n".join("\n".join(f"{key:12}{value}" for key, value in rows.items()) for rows in sections))


def working_backends() -> list[str]:
    if names := selector.available_backends():
        return names
    raise CommandError("no backend works here: `python -m numcol info` says why")


def mention_absent(working: list[str], before: str = "") -> None:
    if absent := [name for name in selector.NAMES if name not in working]:
        print(f"{before}Not available here: {', '.join(absent)}. `python -m numcol info` says why.")
