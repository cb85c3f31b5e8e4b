"""Runs a kernel on Numba's threads where that pays and is safe, and on the caller's otherwise.

A kernel is a function of (table, source, target, weights, scratch, thread, threads) that does one thread's
share. One `parallel=True` loop calls any of them by address, so each is compiled once, not twice.
"""

import contextlib
import functools
import multiprocessing
import os
import threading
from concurrent.futures import Future
from time import perf_counter
from typing import Any

import numba
import numpy as np
from llvmlite import ir
from numba.np.ufunc import parallel

from numcol.cpu.compiler import Compiled, compile_function
from numcol.jit.primitives import I64, Value, compiled_only
from numcol.plan import Kernel

# A thread must have this much to move before waking it pays.
_BYTES_PER_THREAD = 192 << 10
_LEAST_TILES = 128  # so that any number of threads gets even shares
_LEAST_TILE_BYTES = 64 << 10  # so that starting a tile costs next to nothing
# In seconds. A call that loses a time slice takes from the least to about twice the usual.
_LEAST_STALL, _USUAL_STALL = 1e-3, 4e-3
_MOST_STALLS = 3  # in a row: fewer may come from waking the pool
_LONGEST_RESPITE = 0.3  # then the pool gets another try
_BYTES_PER_SECOND = 8e9  # of one thread, until a kernel has been timed
PAGE = 4096
_FORKED_WITHOUT_EXEC = 0x40  # Linux's PF_FORKNOEXEC


def _started_by_fork() -> bool:
    """Covers a child that imports numcol only after the fork."""
    with contextlib.suppress(OSError, IndexError, ValueError), open("/proc/self/stat", "rb") as status:
        forked = int(status.read().rpartition(b")")[2].split()[6]) & _FORKED_WITHOUT_EXEC
        if forked or multiprocessing.parent_process() is None:
            return bool(forked)
    method = getattr(multiprocessing.current_process(), "_start_method", None)
    return (
        multiprocessing.parent_process() is not None
        and (method or multiprocessing.get_start_method()) == "fork"
    )


# OpenMP kills or hangs a forked child that uses threads after its parent did.
_forked = _started_by_fork()
_starting = threading.Lock()


def _note_fork() -> None:
    global _forked
    _forked = True


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_note_fork)


def _emit_call(builder: Any, address: Value, *arguments: Value) -> None:
    kind = ir.FunctionType(I64.as_pointer(), [I64] * len(arguments))
    builder.call(builder.inttoptr(address, kind.as_pointer()), arguments)


call_address = compiled_only(lambda *arguments: (numba.none, *[numba.int64] * len(arguments)), _emit_call)


def _share_out(
    kernel: int,
    table: int,
    source: int,
    target: int,
    weights: int,
    scratch: int,
    scratch_step: int,
    threads: int,
) -> None:
    for thread in numba.prange(threads):
        call_address(
            kernel,
            table,
            source,
            target,
            weights,
            scratch + numba.int64(thread) * scratch_step,
            thread,
            threads,
        )


@functools.cache
def _pool() -> Compiled:
    """The parallel loop."""

    # Starting the pool sets OpenMP's thread count for the thread that does it, and PyTorch reads the same.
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
    compiled, guard = compile_function(_share_out, parallel=True), threading.Lock()

    def one_at_a_time(*arguments: int) -> None:
        with guard:
            compiled.call(*arguments)

    # Numba's own pool, the workqueue, aborts the process when two threads enter it.
    return compiled._replace(call=one_at_a_time) if numba.threading_layer() == "workqueue" else compiled


class _Scratch(threading.local):
    """Memory for tiles, kept by each calling thread so that its pages stay mapped and warm."""

    size = 0
    address = 0

    def grow(self, size: int) -> None:
        self.memory = np.empty(size + PAGE, np.uint8)
        self.size, self.address = size, -(-self.memory.ctypes.data // PAGE) * PAGE


_scratch = _Scratch()


class _Crowding:
    """Notices when other programs keep the pool's threads off their cores.

    Every threaded call then waits out a time slice, however small it is. So for a while, the calls that
    take less on one thread stay on it. That *respite* doubles while the stalls go on, so it never outlasts
    the crowding by much: another library's pool may only be spinning down.
    """

    def __init__(self) -> None:
        self.stalls, self.respite, self.until = 0, 0.0, 0.0

    def note(self, start: float, stop: float, alone: float) -> None:
        """Of a threaded call that takes `alone` seconds without the pool."""
        if stop - start <= _LEAST_STALL + 2 * alone:
            self.stalls, self.respite = 0, 0.0
            return
        self.stalls += 1
        if self.stalls % _MOST_STALLS == 0:
            self.respite = min(max(2 * self.respite, _USUAL_STALL), _LONGEST_RESPITE)
            self.until = stop + self.respite


_crowding = _Crowding()


def available() -> int:
    """The most threads that a kernel can get."""
    return int(numba.config.NUMBA_NUM_THREADS)


def tile_bytes(total: int) -> int:
    """The most that one tile should have of so much work. It must not depend on the number of threads."""
    return max(total // _LEAST_TILES, _LEAST_TILE_BYTES)


def is_worth_sharing(moved_bytes: int) -> bool:
    return moved_bytes >= 2 * _BYTES_PER_THREAD


def launcher(
    kernel: Compiled, table: np.ndarray, scratch_bytes: int, tasks: int, moved_bytes: int, eager: bool = False
) -> Kernel:
    """Binds a kernel to its table. `tasks` is the number of pieces into which its work can be split.

    The pool wakes all its threads or none. An `eager` kernel uses them all, and so more scratch memory.
    """
    most = tasks if eager and is_worth_sharing(moved_bytes) else min(tasks, moved_bytes // _BYTES_PER_THREAD)
    address, call, step = table.ctypes.data, kernel.call, -(-scratch_bytes // PAGE) * PAGE
    if not _forked:
        with _starting:  # even for a small call, so that a larger image finds everything compiled
            share_out = _pool().call

    alone = moved_bytes / _BYTES_PER_SECOND

    def launch(source: int, target: int, weights: int, stream: int, keep_alive: Any = table) -> None:
        nonlocal alone
        start = perf_counter()
        if most < 2 or _forked or (start < _crowding.until and alone < _USUAL_STALL):
            threads = 1
        else:
            threads = min(most, parallel._get_num_threads())  # the public function takes two locks
        if _scratch.size < threads * step:
            _scratch.grow(threads * step)
        if threads == 1:
            call(address, source, target, weights, _scratch.address, 0, 1)
            alone = min(perf_counter() - start, 2 * alone)  # this thread too may have lost its core
            return
        share_out(kernel.address, address, source, target, weights, _scratch.address, step, threads)
        if alone < _USUAL_STALL and (perf_counter() - start > _LEAST_STALL or _crowding.stalls):
            _crowding.note(start, perf_counter(), alone)

    return launch
