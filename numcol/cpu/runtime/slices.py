"""Runs a long call in *slices* of time, between which Python sees signals such as Ctrl-C.

The work is cut into many more *shares* than there are threads. In a slice the threads take shares off a
common counter, up to a limit that follows from how long the slice before took.
"""

import functools
from collections.abc import Callable
from time import perf_counter
from typing import NamedTuple

import numpy as np

from numcol.core.indexmath import ceil_div
from numcol.cpu.runtime.compiler import Compiled, atomic_increment, call_address, compile_function
from numcol.jit import tables

LEAST_BYTES = 256 << 20  # a smaller call is over soon enough, even at a tenth of the usual speed
_SHARE_BYTES = 32 << 20  # some milliseconds: long beside its start-up, short to wait for when a slice ends
_SLICE_SECONDS = 0.2
_MOST_GROWTH = 8  # from one slice to the next, since the first shares may be the quick ones


class _Slice(NamedTuple):
    share: int  # the next one to take
    stop: int
    shares: int
    kernel: int
    table: int
    dynamic: int


_read_slice = tables.reader(_Slice)


def _run_slice(
    record: int, source: int, target: int, weights: int, scratch: int, thread: int, threads: int
) -> None:
    own = _read_slice(record, 0)
    share = atomic_increment(record)
    while share < own.stop:
        if own.dynamic:
            call_address(own.kernel, own.table, source, target, own.shares, scratch, thread, threads)
        else:
            call_address(own.kernel, own.table, source, target, weights, scratch, share, own.shares)
        share = atomic_increment(record)


@functools.cache
def kernel() -> Compiled:
    """Runs one slice of another kernel. Its table is a `_Slice`."""
    return compile_function(_run_slice, light=True)


class Slicer:
    """For the calls of one kernel with one table. The arguments are those of `threads.launcher`."""

    def __init__(self, whole: Compiled, table: int, tasks: int, moved_bytes: int, dynamic: bool) -> None:
        self.whole, self.table, self.dynamic = whole, table, dynamic
        self.shares = ceil_div(moved_bytes, _SHARE_BYTES)
        if not dynamic:  # whole tasks, so that no share is twice as long as the next
            self.shares = ceil_div(tasks, ceil_div(tasks, self.shares))
        self.seconds = float("inf")  # of the last call, summed over its threads

    def run(self, on_threads: Callable[[Compiled, int], None], threads: int) -> None:
        """`on_threads(kernel, table)` calls a kernel on each thread. A call that was brief runs whole."""
        begun = perf_counter()
        if self.seconds < _SLICE_SECONDS * threads:
            on_threads(self.whole, self.table)
        else:
            done, each = 0, 1
            while done < self.shares:
                stop, start = min(done + each * threads, self.shares), perf_counter()
                fields = _Slice(done, stop, self.shares, self.whole.address, self.table, self.dynamic)
                record = np.array(fields, np.int64)
                on_threads(kernel(), record.ctypes.data)
                growth = _SLICE_SECONDS / max(perf_counter() - start, _SLICE_SECONDS / _MOST_GROWTH)
                done, each = stop, max(int(each * growth), 1)
        self.seconds = (perf_counter() - begun) * threads
