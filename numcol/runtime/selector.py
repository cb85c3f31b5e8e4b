"""The selector: which backend runs a call, and whether it can."""

import contextlib
import importlib
import os
from collections.abc import Callable, Iterator
from contextvars import ContextVar
from typing import Any, Protocol

from numcol.core.errors import BackendError, check_choice
from numcol.internals.python import variable_test
from numcol.ops.program import Program
from numcol.runtime.arrays import HOST, Array

NAMES = ("cpu", "cuda", "simulator")
CHOICES = ("auto", *NAMES)
_MODULES = {"cpu": "numcol.cpu.backend", "cuda": "numcol.cuda.backend", "simulator": "numcol.cuda.simulator"}


class Backend(Protocol):
    """Turns plans into programs."""

    on_host: bool
    is_gpu: bool  # real or simulated
    needs_alignment: bool  # of each element to its own size

    def describe(self) -> str:
        """What it runs on. Raises BackendError if it cannot run here."""

    def program(self, name: str, plan: Any, algorithm: Callable[[Any], Any], device: int) -> Program:
        """By the first of the operation's fast paths that takes the plan, or else by its algorithm."""


_chosen: ContextVar[str | None] = ContextVar("numcol_backend", default=None)
_working: dict[str, Backend] = {}


def _simulating() -> bool:
    from numba import config

    return bool(config.ENABLE_CUDASIM)


def load(name: str) -> Backend:
    """The backend of that name, or BackendError."""
    simulated = name == "simulator" or (name == "cuda" and _simulating())
    module = importlib.import_module(_MODULES["simulator" if simulated else name])
    backend: Backend = module.chosen() if simulated else module.BACKEND
    backend.describe()
    return backend if simulated else _working.setdefault(name, backend)


def is_simulated(name: str) -> bool:
    return name != "cpu" and load(name).on_host


_VARIABLE = "NUMCOL_BACKEND"
_variable_is_set = variable_test(_VARIABLE)


def in_force(name: object) -> str:
    """The name that counts, which may be "auto"."""
    source = "backend"
    if name is None:
        name = _chosen.get()
        if name is None:
            source, name = _VARIABLE, (_variable_is_set() and os.environ[_VARIABLE]) or "auto"
    return name if type(name) is str and name == "auto" else check_choice(source, name, CHOICES)


def select(name: object, data: Array) -> Backend:
    if (name := in_force(name)) == "auto":
        name = "cuda" if data.device != HOST else "simulator" if data.library.simulated else "cpu"
    return _working.get(name) or load(name)


@contextlib.contextmanager
def use_backend(name: str) -> Iterator[None]:
    """Chooses the backend for the calls inside the block, in this thread or task alone.

    A call's own ``backend`` argument still wins; the variable ``NUMCOL_BACKEND`` does not.

    Parameters
    ----------
    name : {"auto", "cpu", "cuda", "simulator"}

    Examples
    --------
    >>> import numcol
    >>> with numcol.use_backend("cpu"):
    ...     numcol.im2col([1, 2, 3], 2).tolist()
    [[1, 2], [2, 3]]
    """
    token = _chosen.set(check_choice("backend", name, CHOICES))
    try:
        yield
    finally:
        _chosen.reset(token)


def available_backends() -> list[str]:
    """The backends that work here. ``python -m numcol info`` says why the others do not.

    Examples
    --------
    >>> "cpu" in available_backends()
    True
    """
    names = []
    for name in NAMES:
        with contextlib.suppress(BackendError):
            load(name)
            names.append(name)
    return names
