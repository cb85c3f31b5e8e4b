"""Memory that a captured CUDA graph uses, which must live until the graph and all its copies are gone.

The driver says when that is by running the destructor of a *user object*, which the graph owns.
"""

import ctypes
import gc
import weakref
from collections import defaultdict
from collections.abc import Iterable
from typing import Any

from numcol.cuda.runtime import driver, memory
from numcol.cuda.runtime.driver import check

# The destructor runs on a thread of the driver's. It must not wait for the GIL, and may run after Python has
# shut down, so it is a function of Python's C API that needs neither: it releases a lock, which numcol polls.
_new_lock = ctypes.PYFUNCTYPE(ctypes.c_void_p)(("PyThread_allocate_lock", ctypes.pythonapi))
_free_lock = ctypes.PYFUNCTYPE(None, ctypes.c_void_p)(("PyThread_free_lock", ctypes.pythonapi))
_acquire = ctypes.PYFUNCTYPE(ctypes.c_int, ctypes.c_void_p, ctypes.c_int)(
    ("PyThread_acquire_lock", ctypes.pythonapi)
)
_RELEASE = ctypes.cast(ctypes.pythonapi.PyThread_release_lock, ctypes.c_void_p).value
_WITHOUT_WAITING = 0
_OLDEST_GENERATION = 2


class _Graph:
    def __init__(self, cuda: Any, handle: Any) -> None:
        self.blocks: set[memory.DeviceBlock] = set()
        # By stream, the blocks whose `Loan` has ended. Later work on that stream may use them again.
        self.spare: defaultdict[int, list[memory.DeviceBlock]] = defaultdict(list)
        self._lock = _new_lock()
        _acquire(self._lock, _WITHOUT_WAITING)
        unwaited = int(cuda.CUuserObject_flags.CU_USER_OBJECT_NO_DESTRUCTOR_SYNC)
        owned = check(cuda.cuUserObjectCreate(self._lock, _RELEASE, 1, unwaited))
        move = int(cuda.CUuserObjectRetain_flags.CU_GRAPH_USER_OBJECT_MOVE)
        check(cuda.cuGraphRetainUserObject(handle, owned, 1, move))

    def end(self) -> bool:
        """True, once, if the driver is done with the graph."""
        if not _acquire(self._lock, _WITHOUT_WAITING):
            return False
        weakref.finalize(self, _free_lock, self._lock).atexit = False
        return True


_graphs: dict[int, _Graph] = {}  # by the id of the capture


def release_ended() -> None:
    """Frees what only graphs that are gone had used."""
    for capture, graph in _graphs.copy().items():
        if graph.end():
            del _graphs[capture]


def _after_collection(phase: str, info: dict[str, int]) -> None:
    if phase == "stop" and info["generation"] == _OLDEST_GENERATION:
        release_ended()


def _being_captured(device: int, stream: int) -> _Graph:
    with driver.using(device) as cuda:
        check(info := cuda.cuStreamGetCaptureInfo(stream))
        status, capture, handle = info[1:4]
        if status != cuda.CUstreamCaptureStatus.CU_STREAM_CAPTURE_STATUS_ACTIVE:
            raise RuntimeError("an earlier error has invalidated the capture of this CUDA graph")
        if int(capture) not in _graphs:
            release_ended()
            _graphs[int(capture)] = _Graph(cuda, handle)
            if _after_collection not in gc.callbacks:
                gc.callbacks.append(_after_collection)
    return _graphs[int(capture)]


def hold(addresses: Iterable[int], device: int, stream: int) -> None:
    """Has the graph that `stream` is capturing keep numcol's blocks at these addresses alive."""
    if blocks := memory.blocks_at(addresses):
        _being_captured(device, stream).blocks.update(blocks)


def _give_back(lender: weakref.ref[_Graph], stream: int, block: memory.DeviceBlock) -> None:
    if graph := lender():  # a result may outlive its graph
        graph.spare[stream].append(block)


class Loan:
    """Memory lent by the graph that `stream` is capturing. A library's pool would reuse it too soon."""

    def __init__(self, size: int, device: int, stream: int) -> None:
        graph = _being_captured(device, stream)
        spare = graph.spare[stream]
        block = min((each for each in spare if each.size >= size), key=lambda each: each.size, default=None)
        if block is None:
            graph.blocks.add(block := memory.DeviceBlock(size, device))
        else:
            spare.remove(block)
        self.address = int(block.address)
        weakref.finalize(self, _give_back, weakref.ref(graph), stream, block).atexit = False
