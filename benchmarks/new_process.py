"""Both sides of timing first calls in a process of their own. A child on the CPU never imports PyTorch."""

import json
import os
import subprocess
import sys
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

_CHECKOUT = Path(__file__).parent.parent


def last_line(
    command: list[str], variables: dict[str, str], timeout: float | None, folder: Path = _CHECKOUT
) -> Any:
    """Runs ``python -m *command``, whose last line is JSON, on the numcol in `folder`."""
    path = os.pathsep.join(map(str, filter(None, (folder, _CHECKOUT, os.environ.get("PYTHONPATH")))))
    environment = os.environ | variables | {"PYTHONPATH": path}
    environment.pop("PYTHONDONTWRITEBYTECODE", None)  # or every import would include compiling the source
    child = subprocess.run(
        [sys.executable, "-P", "-m", *command],  # -P keeps the current folder off the path
        env=environment,
        capture_output=True,
        text=True,
        timeout=timeout,
    )
    if child.returncode:
        raise RuntimeError(f"exit status {child.returncode}: {child.stderr[-500:]}")
    return json.loads(child.stdout.splitlines()[-1])


def figures_of(module: str, device: str, state: str, cache_directory: str, folder: Path = _CHECKOUT) -> Any:
    """The `last_line` of ``python -m module device state``, with caches of its own."""
    # The driver keeps a cache of its own, which would hide the time that assembling takes.
    caches = {"NUMCOL_CACHE_DIR": f"{cache_directory}/numcol", "CUDA_CACHE_PATH": f"{cache_directory}/driver"}
    return last_line([module, device, state], caches, 120, folder)


def _wait(device: str) -> None:
    if device == "cuda":
        sys.modules["torch"].cuda.synchronize()


def random_array(device: str, shape: tuple[int, ...], dtype: str = "float32") -> Any:
    array = np.random.default_rng(0).random(shape, np.float32).astype(dtype)
    if device == "cpu":
        return array
    import torch

    return torch.from_numpy(array).cuda()


class FirstCall(NamedTuple):
    result: Any
    seconds: float
    cache_files: int  # that it added: it compiled if there are any


def _cache_files() -> int:
    return sum(path.is_file() for path in Path(os.environ["NUMCOL_CACHE_DIR"]).rglob("*"))


def first_call(device: str, function: Callable[..., Any], *arguments: Any, **options: Any) -> FirstCall:
    _wait(device)
    files, start = _cache_files(), time.perf_counter()
    result = function(*arguments, **options)
    _wait(device)
    return FirstCall(result, time.perf_counter() - start, _cache_files() - files)
