"""Runs Python functions on as many threads as Numba has, for work that NumPy does without the GIL."""

import contextlib
import functools
import os
from collections import deque
from collections.abc import Callable, Sequence
from concurrent import futures
from typing import TypeVar

import numpy as np

from numcol.cpu.runtime import threads

Task = TypeVar("Task")
Result = TypeVar("Result")


@functools.cache
def _pool() -> futures.Executor:
    """The class is looked up only now: its import fails while the interpreter exits."""
    return futures.ThreadPoolExecutor(threads.available() - 1, "numcol")


if hasattr(os, "register_at_fork"):  # a child has none of the threads
    os.register_at_fork(after_in_child=_pool.cache_clear)


def _await(helpers: Sequence[futures.Future[None]]) -> None:
    """Even through Ctrl-C: they use the call's arrays by address, and those may be freed once it ends."""
    interrupt = None
    for helper in helpers:
        while not (helper.cancel() or helper.done()):
            try:
                helper.exception()
            except KeyboardInterrupt as error:
                interrupt = error
    if interrupt:
        raise interrupt


def in_parallel(function: Callable[[Task], Result], tasks: Sequence[Task], most: int = 0) -> list[Result]:
    """On at `most` so many threads, by default all. The caller is one: it sees signals between its tasks, and
    a task may call this in turn. The others ignore floating-point errors."""
    if len(tasks) < 2 or (most := most or threads.allowed()) < 2:
        return [*map(function, tasks)]
    waiting, results, helpers = deque(enumerate(tasks)), {}, []

    def work() -> None:
        with np.errstate(all="ignore"):
            while True:
                try:
                    index, task = waiting.popleft()
                except IndexError:
                    return
                results[index] = function(task)

    try:
        with contextlib.suppress(RuntimeError):  # no thread can start while the interpreter exits
            for _ in range(min(most, len(tasks)) - 1):
                helpers.append(_pool().submit(work))
        work()
    finally:
        waiting.clear()
        _await(helpers)
    for helper in helpers:
        if not helper.cancelled():
            helper.result()
    return [results[index] for index in range(len(tasks))]
