"""Between PyTorch's own operators, the CPU's kernels run on PyTorch's threads."""

import functools
import os
from collections.abc import Callable
from typing import Any

import torch

from numcol.internals.torch import openmp_runtime


@functools.cache
def _runner() -> Callable[..., Any]:
    from numcol.cpu.runtime import openmp, pool, threads

    if pool.is_forked() or (runtime := openmp_runtime()) is None:  # OpenMP would hang a forked child
        return lambda function, *arguments: function(*arguments)
    return functools.partial(threads.with_team, openmp.Team(runtime, torch.get_num_threads))


def on_pytorchs_threads(function: Callable[..., Any], *arguments: Any) -> Any:
    """Calls it. Its kernels get no more threads than either PyTorch or Numba is set to."""
    return _runner()(function, *arguments)


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_runner.cache_clear)
