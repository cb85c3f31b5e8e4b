"""Starts Numba's pool of threads, and knows when a forked process must do without it.

GNU OpenMP hangs or kills a child that uses threads after its parent did. TBB stops its threads for a fork and
starts new ones in the child, provided that the thread that forks is the one that started TBB.
"""

import contextlib
import functools
import multiprocessing
import os
import sys
import threading
from collections.abc import Callable
from concurrent.futures import Future

import numba

from numcol.cpu.runtime.compiler import Compiled, compile_function
from numcol.internals.numba import finds_tbb
from numcol.internals.python import start_method

Loop = Callable[..., None]

_FORKED_WITHOUT_EXEC = 0x40  # Linux's PF_FORKNOEXEC
_FLAGS, _THREADS = 6, 17  # fields of /proc/<pid>/stat, counted from the one after the program's name

_starting = threading.Lock()
_callers: set[int] = set()  # the threads that are inside TBB
_forks = 0  # since this module was imported
_inherited = False  # the pool was started before a fork
_torn = False  # a fork caught another thread in the pool, whose locks may stay taken for ever


def _status(process: int) -> tuple[bool, int] | None:
    """Whether a process was started by a fork alone, and its number of threads, where Linux tells."""
    with contextlib.suppress(OSError, IndexError, ValueError), open(f"/proc/{process}/stat", "rb") as file:
        fields = file.read().rpartition(b")")[2].split()
        return bool(int(fields[_FLAGS]) & _FORKED_WITHOUT_EXEC), int(fields[_THREADS])
    return None


def is_forked() -> bool:
    """Also covers a child that imports numcol only after the fork."""
    status = _status(os.getpid())
    return _forks > 0 or (status is not None and status[0]) or start_method() == "fork"


def _is_from_idle_forkserver() -> bool:
    """A fork server is a fresh interpreter, so only the modules that it preloads can have started threads."""
    if not any("multiprocessing.forkserver" in argument for argument in sys.orig_argv):
        return False
    if _inherited or _forks > 1 or start_method() == "fork":
        return False
    server = _status(os.getppid())
    return sys.platform != "linux" if server is None else server == (False, 1)


def _layer() -> str | None:
    """Numba's threading layer, once its pool has started."""
    with contextlib.suppress(ValueError):
        return str(numba.threading_layer())
    return None


def _is_tbb() -> bool:
    """Whether TBB is Numba's threading layer, or will be."""
    name = _layer() or str(numba.config.THREADING_LAYER).lower()
    if name == "default":
        name = numba.config.THREADING_LAYER_PRIORITY[0]
    return name not in ("omp", "workqueue") and finds_tbb()  # any other name tries TBB first


def _start_aside() -> None:
    """On another thread: starting OpenMP sets the caller's thread count, which PyTorch reads too."""

    def start() -> None:
        try:
            started.set_result(numba.get_num_threads())
        except Exception as error:
            started.set_exception(error)

    started: Future[int] = Future()
    try:
        threading.Thread(target=start).start()
    except RuntimeError:  # no new thread can start while the interpreter exits
        start()
    started.result()


def _start() -> None:
    was_open = multiprocessing.get_start_method(allow_none=True) is None
    if _is_tbb():
        numba.get_num_threads()
    else:
        _start_aside()
    if was_open:  # Numba asks for the start method, which fixes it, and `set_start_method` would then raise
        multiprocessing.set_start_method(None, force=True)


@functools.cache
def _guarded(function: Loop) -> Compiled:
    """Compiles it, behind the guard that the threading layer needs."""
    _start()
    compiled, guard = compile_function(function, parallel=True), threading.Lock()

    def one_at_a_time(*arguments: int) -> None:
        """Numba's own pool, the workqueue, aborts the process when two threads enter it."""
        with guard:
            compiled.call(*arguments)

    def counted(*arguments: int) -> None:
        try:
            _callers.add(threading.get_ident())
            compiled.call(*arguments)
        finally:
            _callers.discard(threading.get_ident())

    calls = {"workqueue": one_at_a_time, "tbb": counted}
    return compiled._replace(call=calls.get(numba.threading_layer(), compiled.call))


@functools.cache
def parallel_loop(function: Loop) -> Loop | None:
    """`function`, compiled so that its `prange` runs on the pool; None where this process cannot use that."""
    if _torn or (is_forked() and not _is_tbb() and not _is_from_idle_forkserver()):
        return None
    with _starting:
        return _guarded(function).call


def _note_fork() -> None:
    global _forks, _inherited, _torn
    _forks += 1
    _inherited = _layer() is not None
    _torn = _torn or _starting.locked() or bool(_callers)
    parallel_loop.cache_clear()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_note_fork)
