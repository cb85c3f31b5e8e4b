"""Clocks: interleaved minima on the CPU, graph replays and events on the GPU. All give seconds."""

import contextlib
import functools
import math
import os
import statistics
import time
from collections.abc import Callable, Iterator

import torch

Call = Callable[[], object]

_ROUNDS = 3
_EVEN_ROUNDS = 4
_HEATS = 2  # the rounds in which everyone runs
_OUT_OF_THE_RACE = 3  # times the leader's time
_BURST = 0.01  # of one rival's calls in one round
_PEER_BUDGET = 0.15  # a peer gets no further call once it has had this long
_POOL_SPIN = 0.015  # how long OpenMP's workers spin before they sleep
_GRAPH_LENGTH = 2e-3  # hides the cost of launching the graph
_MOST_GRAPH_CALLS = 20
_HEAD_START = 8_000_000  # of the GPU's cycles: about twice _GRAPH_LENGTH


@contextlib.contextmanager
def _pinned() -> Iterator[None]:
    """Keeps this process's workers off the caller's core, where a woken one can cost a whole time slice."""
    if not hasattr(os, "sched_setaffinity") or len(cores := os.sched_getaffinity(0)) < 2:
        yield
        return

    def place(caller: set[int], workers: set[int]) -> None:
        for thread in map(int, os.listdir("/proc/self/task")):
            with contextlib.suppress(ProcessLookupError):
                os.sched_setaffinity(thread, caller if thread == os.getpid() else workers)

    place({min(cores)}, cores - {min(cores)})
    try:
        yield
    finally:
        place(cores, cores)


def seconds(call: Call, repeats: int = 1) -> float:
    start = time.perf_counter()
    for _ in range(repeats):
        call()
    return (time.perf_counter() - start) / repeats


class Peer:
    """A call that has run once, to be checked. A slow one has then had all its time."""

    def __init__(self, call: Call, check: Callable[[object], None]) -> None:
        start = time.perf_counter()
        result = call()
        self.call, self.first = call, time.perf_counter() - start
        check(result)


def _burst(call: Call) -> list[float]:
    times = [seconds(call)]  # unpinned, since a worker that it starts would inherit the caller's one core
    if times[0] < _PEER_BUDGET:
        with _pinned():
            until = time.perf_counter() + _BURST
            times.append(seconds(call))
            while time.perf_counter() < until:
                times.append(seconds(call))
    return times


def race(ours: dict[str, Call], peers: dict[str, Peer]) -> dict[str, float]:
    """The least time of each call. `ours` share Numba's pool; a peer's pool must not spin beside it."""
    times: dict[str, list[float]] = {name: [] for name in ours}
    times |= {name: [peer.first] for name, peer in peers.items()}
    for turn in range(_ROUNDS):
        for name, call in ours.items():
            times[name] += _burst(call)
        for name, peer in peers.items():
            if turn < _ROUNDS - 1 and sum(times[name]) < _PEER_BUDGET:
                time.sleep(_POOL_SPIN)
                times[name] += _burst(peer.call)
    return {name: min(values) for name, values in times.items()}


def even_race(calls: dict[str, Call]) -> dict[str, float]:
    """For rivals of about one speed, where an extra turn would tip the scale: each has as many."""
    best = dict.fromkeys(calls, math.inf)
    for turn in range(_EVEN_ROUNDS):
        for name, call in calls.items():
            if turn < _HEATS or best[name] < _OUT_OF_THE_RACE * min(best.values()):
                time.sleep(_POOL_SPIN)
                best[name] = min(best[name], *_burst(call))
    return best


def host_times(calls: dict[str, Call], drain: Call, repeats: int = 100, rounds: int = 15) -> dict[str, float]:
    """For calls of microseconds. `drain` empties the GPU's queue, outside the clock, so that none waits."""
    best = dict.fromkeys(calls, math.inf)
    for _ in range(rounds):
        for name, call in calls.items():
            best[name] = min(best[name], seconds(call, repeats))
            drain()
    return best


def _between_events(call: Call) -> float:
    start, stop = torch.cuda.Event(enable_timing=True), torch.cuda.Event(enable_timing=True)
    start.record()
    call()
    stop.record()
    stop.synchronize()
    return start.elapsed_time(stop) / 1e3


def event_time(call: Call) -> float:
    """The median, including any gaps in which the GPU waits for the host."""
    times = [_between_events(call)]
    while len(times) < 7 and sum(times) < _PEER_BUDGET / 3:
        times.append(_between_events(call))
    return statistics.median_low(times)


def queued_time(call: Call) -> float:
    """The median device time of a call that a graph may not capture, such as one of CuPy's filters.

    The device spins while the host queues the calls, so it need not wait between them.
    """
    if (once := _between_events(call)) > _PEER_BUDGET / 3:
        return once
    calls, times = min(_MOST_GRAPH_CALLS, math.ceil(_GRAPH_LENGTH / max(once, 1e-6))), []
    while len(times) < 7 and sum(times) < _PEER_BUDGET / 3:
        torch.cuda._sleep(_HEAD_START)
        times.append(_between_events(functools.partial(seconds, call, calls)))
    return statistics.median_low(times) / calls


@functools.cache
def _capture_stream() -> torch.cuda.Stream:
    return torch.cuda.Stream()


def graph_time(call: Call) -> float:
    """The median device time, from replays of a CUDA graph."""
    torch.cuda.synchronize()
    with torch.cuda.stream(_capture_stream()):
        call()
        calls = min(_MOST_GRAPH_CALLS, math.ceil(_GRAPH_LENGTH / max(_between_events(call), 1e-6)))
        graph = torch.cuda.CUDAGraph()
        # `torch.cuda.graph` would also empty the allocator's cache every time. CuPy's pool may have to grow.
        graph.capture_begin(capture_error_mode="relaxed")
        try:
            for _ in range(calls):
                call()
        finally:
            graph.capture_end()
        graph.replay()  # the first replay uploads the graph
        return event_time(graph.replay) / calls
