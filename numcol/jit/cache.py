"""Compiled kernels on disk: one file each, named by all that went into it, and checked before it is used.

Numba's own cache can run stale code after a helper changes, and can mix up entries when two processes write
at once. Here a file appears by one rename, and whatever goes wrong is a miss.
"""

import contextlib
import hashlib
import os
import sys
import tempfile
from pathlib import Path

import llvmlite
import numba

_DIGEST_BYTES = hashlib.sha256().digest_size


def directory() -> Path:
    if chosen := os.environ.get("NUMCOL_CACHE_DIR"):
        return Path(chosen)
    if numbas := os.environ.get("NUMBA_CACHE_DIR"):
        return Path(numbas, "numcol")
    if sys.platform == "darwin":
        return Path.home() / "Library" / "Caches" / "numcol"
    base = os.environ.get("LOCALAPPDATA" if sys.platform == "win32" else "XDG_CACHE_HOME")
    return Path(base or Path.home() / ".cache", "numcol")


def _release() -> str | None:
    """A digest of the package's source and of the compilers; None where the source is not on disk."""
    digest = hashlib.sha256(repr((sys.version, numba.__version__, llvmlite.__version__)).encode())
    sources = sorted(Path(__file__).parents[1].rglob("*.py"))
    try:
        for source in sources:
            digest.update(source.read_bytes())
    except OSError:
        return None
    return digest.hexdigest()[:24] if sources else None


_RELEASE = _release()  # now, while the source on disk is still the one that was imported


def _path(key: str) -> Path:
    if _RELEASE is None:
        raise OSError("no source to tell one release from another")
    return directory() / _RELEASE / hashlib.sha256(key.encode()).hexdigest()[:32]


def _checksum(key: str, payload: bytes) -> bytes:
    return hashlib.sha256(f"{_RELEASE} {key}".encode() + payload).digest()


def read(key: str) -> bytes | None:
    try:
        content = _path(key).read_bytes()
    except (OSError, RuntimeError):  # RuntimeError: no home directory
        return None
    payload = content[_DIGEST_BYTES:]
    return payload if content[:_DIGEST_BYTES] == _checksum(key, payload) else None


def write(key: str, payload: bytes) -> None:
    if _release() != _RELEASE:  # kernels are imported on first use, so this one may be another release's
        return
    with contextlib.suppress(OSError, RuntimeError):
        path = _path(key)
        path.parent.mkdir(parents=True, exist_ok=True)
        handle, draft = tempfile.mkstemp(dir=path.parent)
        try:
            with os.fdopen(handle, "wb") as file:
                file.write(_checksum(key, payload) + payload)
            os.replace(draft, path)
        finally:
            Path(draft).unlink(missing_ok=True)
