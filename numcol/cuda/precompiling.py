"""Compiles many kernels side by side, into the disk cache. Numba compiles one at a time in a process.

As a program, it compiles those that are pickled on its standard input.
"""

import contextlib
import os
import pickle
import subprocess
import sys
from collections.abc import Collection
from concurrent.futures import ThreadPoolExecutor
from typing import Any

from numcol.cuda import paths
from numcol.cuda.backend import cache_key, machine_code
from numcol.cuda.runtime.launch import Bound, Launch, Limits, Runtime, Variant
from numcol.jit import cache
from numcol.ops.program import Program

_MOST_PROCESSES = 16  # each takes about 400 MB
_LEAST_KERNELS = 2  # for each, since starting one takes as long as a few
_FEWEST_PROCESSES = 3


def _nothing(*arguments: Any) -> None:
    """A survey's programs never run."""


class Survey:
    """A compiler that only notes which kernels the plans need."""

    is_gpu = True

    def __init__(self, limits: Limits) -> None:
        self.limits, self.variants = limits, dict[Variant, None]()

    def _note(self, launch: Launch) -> Bound:
        self.variants[launch.variant] = None
        return _nothing

    def __call__(self, kind: Any, plan: Any, /) -> Program:
        runtime = Runtime(self._note, lambda *arguments: (0, _nothing), _nothing, _nothing)
        return paths.program(kind.name, plan, kind.algorithm, self.limits, runtime)


def _in_a_process(capability: tuple[int, int], variants: list[bytes]) -> None:
    """Its failures are silent: the caller then compiles the same kernels, and meets any error itself."""
    path = {"PYTHONPATH": os.pathsep.join(each or os.getcwd() for each in sys.path)}
    with contextlib.suppress(OSError):
        subprocess.run(
            [sys.executable, "-P", "-m", __name__],
            input=pickle.dumps((capability, variants)),
            env=os.environ | path,
            capture_output=True,
        )


def cores() -> int:
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1


def precompile(variants: Collection[Variant], capability: tuple[int, int]) -> None:
    """Those that the cache lacks, if there are enough of them, and cores for them."""
    sent, kept = [], []
    for variant in variants:
        if variant.cached and cache.read(cache_key(variant, capability)) is None:
            try:
                sent.append(pickle.dumps(variant))
            except (pickle.PicklingError, AttributeError):  # it holds a function
                kept.append(variant)
    count = min(cores(), _MOST_PROCESSES, len(sent) // _LEAST_KERNELS)
    if count >= _FEWEST_PROCESSES and not getattr(sys, "frozen", False):
        with ThreadPoolExecutor(count) as pool:
            for first in range(count):
                pool.submit(_in_a_process, capability, sent[first::count])
            for variant in kept:
                machine_code(variant, capability)


if __name__ == "__main__":
    target, pickles = pickle.load(sys.stdin.buffer)
    for each in pickles:
        machine_code(pickle.loads(each), target)
