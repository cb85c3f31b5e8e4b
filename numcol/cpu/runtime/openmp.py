"""Runs a kernel on another library's OpenMP threads.

A pool spins for a while after its work. Where two take turns, as PyTorch's and Numba's would from layer to
layer, each has to wake up, and then to share its cores with the other.
"""

import ctypes
import struct
from collections.abc import Callable
from typing import Any, NamedTuple

from llvmlite import ir

from numcol.cpu.runtime.compiler import call_address, compile_function, on_words
from numcol.jit import tables
from numcol.jit.primitives import I64, Value

_WHOLE_TEAM = 0  # a smaller one would make GNU's runtime end its other threads


class _Region(NamedTuple):
    get_thread_num: int
    get_num_threads: int
    kernel: int
    table: int
    source: int
    target: int
    weights: int
    scratch: int
    step: int
    threads: int


def _emit_query(builder: Any, address: Value) -> Value:
    function = builder.inttoptr(address, ir.FunctionType(ir.IntType(32), []).as_pointer())
    return builder.sext(builder.call(function, []), I64)


_read_region, _query = tables.reader(_Region), on_words(_emit_query, returns=True)
_pack = struct.Struct(f"{len(_Region._fields)}q").pack


def _take_shares(record: int) -> None:
    """The runtime may grant fewer threads than there are shares."""
    own = _read_region(record, 0)
    for thread in range(_query(own.get_thread_num), own.threads, _query(own.get_num_threads)):
        scratch = own.scratch + thread * own.step
        call_address(own.kernel, own.table, own.source, own.target, own.weights, scratch, thread, own.threads)


class Team:
    def __init__(self, runtime: ctypes.CDLL, size: Callable[[], int]) -> None:
        """`runtime` has GNU's entry points, as LLVM's and Intel's do too. `size` counts its threads."""
        self.size, self._member = size, compile_function(_take_shares, light=True)
        words = ctypes.c_void_p, ctypes.c_char_p, ctypes.c_uint, ctypes.c_uint
        self._parallel = ctypes.CFUNCTYPE(None, *words)(("GOMP_parallel", runtime))
        queries = runtime.omp_get_thread_num, runtime.omp_get_num_threads
        self._queries = [ctypes.cast(each, ctypes.c_void_p).value for each in queries]

    def share_out(self, *arguments: int) -> None:
        """Takes the fields of a `_Region` from its kernel on."""
        self._parallel(self._member.address, _pack(*self._queries, *arguments), _WHOLE_TEAM, 0)
