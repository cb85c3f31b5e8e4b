"""Runs a kernel on Numba's threads where that pays and is safe, and on the caller's otherwise.

A kernel is a function of (table, source, target, weights, scratch, thread, threads) that does one thread's
share. One `parallel=True` loop calls any of them by address, so each is compiled once, not twice.
"""

import threading
from collections.abc import Callable
from time import perf_counter
from typing import Any

import numba
import numpy as np

from numcol.core.indexmath import round_up
from numcol.cpu.runtime import slices
from numcol.cpu.runtime.compiler import Compiled, call_address
from numcol.cpu.runtime.openmp import Team
from numcol.cpu.runtime.pool import parallel_loop
from numcol.internals.numba import thread_counter
from numcol.ops.columns.plan import Kernel

# A thread must have this many bytes to move before waking it pays.
_BYTES_PER_THREAD = 192 << 10
_LEAST_TILES = 128  # so that any number of threads gets even shares
_LEAST_TILE_BYTES = 64 << 10  # so that starting a tile costs next to nothing
# Seconds lost when a thread waits for a core: at least the first, and up to twice the second.
_LEAST_STALL, _USUAL_STALL = 1e-3, 4e-3
_MOST_STALLS = 3  # in a row, before backing off: fewer may come from waking the pool
_LONGEST_BACKOFF = 0.3  # seconds; then the pool gets another try
_BYTES_PER_SECOND = 8e9  # of one thread, until a kernel has been timed
PAGE = 4096


def _share_out(
    kernel: int, table: int, source: int, target: int, weights: int, scratch: int, step: int, threads: int
) -> None:
    """Each thread gets `step` bytes of the scratch memory."""
    for thread in numba.prange(threads):
        own = scratch + numba.int64(thread) * step
        call_address(kernel, table, source, target, weights, own, thread, threads)


class _Scratch(threading.local):
    """Memory for tiles, kept by each calling thread so that its pages stay mapped and warm."""

    size = 0
    address = 0

    def grow(self, size: int) -> None:
        self.memory = np.empty(size + PAGE, np.uint8)
        self.size, self.address = size, round_up(self.memory.ctypes.data, PAGE)


_scratch = _Scratch()


class _Contention:
    """Notices when other programs keep the pool's threads off their cores (oversubscription).

    Every threaded call then stalls for a time slice of the scheduler, however small it is. So for a back-off
    period, the calls that are quicker on one thread stay on it. The period doubles while the stalls go on,
    so it never outlasts them by much: another library's pool may only be spinning down.
    """

    def __init__(self) -> None:
        self.stalls, self.backoff, self.until = 0, 0.0, 0.0

    def note(self, start: float, stop: float, alone: float) -> None:
        """Records a threaded call that would take `alone` seconds on one thread."""
        if stop - start <= _LEAST_STALL + 2 * alone:
            self.stalls, self.backoff = 0, 0.0
            return
        self.stalls += 1
        if self.stalls % _MOST_STALLS == 0:
            self.backoff = min(max(2 * self.backoff, _USUAL_STALL), _LONGEST_BACKOFF)
            self.until = stop + self.backoff


_contention = _Contention()


class _Restraint(threading.local):
    is_alone = False
    team: Team | None = None  # in place of Numba's pool


_restraint = _Restraint()


def without_pool(function: Callable[..., Any], *arguments: Any) -> Any:
    """Calls it with its kernels on this thread. Between calls the pool spins, on cores that others need."""
    before, _restraint.is_alone = _restraint.is_alone, True
    try:
        return function(*arguments)
    finally:
        _restraint.is_alone = before


def with_team(team: Team, function: Callable[..., Any], *arguments: Any) -> Any:
    """Calls it with its kernels on another library's threads."""
    before, _restraint.team = _restraint.team, team
    try:
        return function(*arguments)
    finally:
        _restraint.team = before


def available() -> int:
    """The most threads that a kernel can get."""
    return int(numba.config.NUMBA_NUM_THREADS)


def allowed() -> int:
    """The threads that a call from this thread gets, after any `numba.set_num_threads`."""
    return int(thread_counter()()) if parallel_loop(_share_out) else 1


def tile_bytes(total: int) -> int:
    """The largest tile for `total` bytes of work. It must not depend on the number of threads."""
    return max(total // _LEAST_TILES, _LEAST_TILE_BYTES)


def is_worth_sharing(moved_bytes: int) -> bool:
    return moved_bytes >= 2 * _BYTES_PER_THREAD


def launcher(
    kernel: Compiled,
    table: np.ndarray,
    scratch_bytes: int,
    tasks: int,
    moved_bytes: int,
    dynamic: bool = False,
) -> Kernel:
    """Binds a kernel to its table. `tasks` is the number of pieces into which its work can be split.

    A kernel's share follows from `thread` and `threads`. A `dynamic` kernel's threads instead claim tasks as
    they go, as in OpenMP's dynamic schedule, and it gets every thread, since the pool wakes all or none.

    A long call runs in slices, so that Ctrl-C can end it. A static kernel is then called as if there were
    many more threads. A `dynamic` one is called n times with the true `thread` and `threads`, and with n in
    place of `weights`; each call may return once it has done an n-th of the tasks, rounded up.
    """
    most = (
        tasks if dynamic and is_worth_sharing(moved_bytes) else min(tasks, moved_bytes // _BYTES_PER_THREAD)
    )
    address, call, step = table.ctypes.data, kernel.call, round_up(scratch_bytes, PAGE)
    # These compile now, even for a small call, so that a larger image finds them ready.
    pool_threads = thread_counter() if parallel_loop(_share_out) else lambda: 1
    slices.kernel()

    alone = moved_bytes / _BYTES_PER_SECOND  # the call's seconds on one thread

    def launch(source: int, target: int, weights: int, stream: int, keep_alive: Any = table) -> None:
        nonlocal alone
        start = perf_counter()
        if most < 2 or _restraint.is_alone or (start < _contention.until and alone < _USUAL_STALL):
            threads = 1
        else:
            share_out = parallel_loop(_share_out)
            threads = pool_threads() if share_out else 1
            if team := _restraint.team:
                share_out, threads = team.share_out, min(threads, team.size())
            if threads > most:  # a call of `min` would show in the time of a small layer
                threads = most
        if _scratch.size < threads * step:
            _scratch.grow(threads * step)
        if threads == 1 or not share_out:
            call(address, source, target, weights, _scratch.address, 0, 1)
            seconds = perf_counter() - start
            alone = seconds if seconds < 2 * alone else 2 * alone  # this thread too may have lost its core
            return
        share_out(kernel.address, address, source, target, weights, _scratch.address, step, threads)
        if alone < _USUAL_STALL and (perf_counter() - start > _LEAST_STALL or _contention.stalls):
            _contention.note(start, perf_counter(), alone)

    if moved_bytes < slices.LEAST_BYTES:
        return launch
    slicer = slices.Slicer(kernel, address, tasks, moved_bytes, dynamic)

    def launch_long(source: int, target: int, weights: int, stream: int, keep_alive: Any = table) -> None:
        share_out = parallel_loop(_share_out)
        threads = min(most, pool_threads()) if share_out and most > 1 and not _restraint.is_alone else 1
        if team := _restraint.team:
            share_out, threads = team.share_out, min(threads, team.size())

        def on_threads(kernel: Compiled, table: int) -> None:
            if _scratch.size < threads * step:
                _scratch.grow(threads * step)
            if share_out and threads > 1:
                share_out(kernel.address, table, source, target, weights, _scratch.address, step, threads)
            else:
                kernel.call(table, source, target, weights, _scratch.address, 0, 1)

        slicer.run(on_threads, threads)

    return launch_long
