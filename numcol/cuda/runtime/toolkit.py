"""Which of NVIDIA's compilers are installed, and which drivers and GPUs their code runs on."""

import contextlib
import functools
import importlib.metadata
import json
import os
from typing import NamedTuple

from numcol.core.errors import BackendError
from numcol.cuda.runtime import driver
from numcol.jit import cache


class Toolkit(NamedTuple):
    numba_cuda: str
    version: list[int]  # major and minor
    architectures: list[int]  # that it compiles for: 75 is compute capability 7.5
    # Of NVVM, NVRTC and nvJitLink, by path. They stand for the patch releases, which none reports.
    file_sizes: dict[str, int]

    def __str__(self) -> str:
        return f"CUDA {self.version[0]}.{self.version[1]}, numba-cuda {self.numba_cuda}"

    @property
    def key(self) -> tuple[object, ...]:
        """Its part in the key of a cached kernel."""
        return self.numba_cuda, self.version, list(self.file_sizes.values())

    def objection(self, gpu: driver.Device) -> str | None:
        """Why its code cannot run on that GPU, if it cannot."""
        major, minor = gpu.capability
        subject = f"CUDA {self.version[0]}.{self.version[1]}, which is installed,"
        found = f"{gpu.name} has {major}.{minor}"
        older = ', or CUDA 12: pip install ".[cu12]" in a new environment' if self.version[0] > 12 else ""
        if 10 * major + minor < (oldest := min(self.architectures)):
            return f"{subject} needs compute capability {oldest / 10}, and {found}: use a newer GPU{older}"
        if 10 * major + minor not in self.architectures:
            return f"{subject} is older than the GPU's compute capability ({found}): install a newer toolkit"
        if (drivers := driver.version())[0] < self.version[0]:
            return driver.too_old(subject, self.version[0], drivers) + older
        return None


def _load(library: str) -> str:
    from cuda import pathfinder

    return str(pathfinder.load_nvidia_dynamic_lib(library).abs_path)


def _ask(numba_cuda: str, nvvm: str) -> Toolkit:
    from cuda.bindings import nvrtc

    paths = [nvvm, _load("nvrtc")]
    with contextlib.suppress(RuntimeError):  # without it, the driver assembles
        paths.append(_load("nvJitLink"))
    (_, *version), (_, architectures) = nvrtc.nvrtcVersion(), nvrtc.nvrtcGetSupportedArchs()
    return Toolkit(numba_cuda, version, architectures, {path: os.path.getsize(path) for path in paths})


def _is_unchanged(toolkit: Toolkit) -> bool:
    return all(os.path.exists(path) and os.path.getsize(path) == n for path, n in toolkit.file_sizes.items())


@functools.cache
def installed() -> Toolkit:
    """Loading every compiler to ask it would add half to a start from the cache, so the answer is cached."""
    try:
        found = importlib.metadata.version("numba-cuda"), _load("nvvm")
        key = repr(("toolkit", *found))
        if (stored := cache.read(key)) and _is_unchanged(toolkit := Toolkit(*json.loads(stored))):
            return toolkit
        toolkit = _ask(*found)
    except (ImportError, OSError, RuntimeError) as error:
        raise BackendError(driver.NO_COMPILER) from error
    cache.write(key, json.dumps(toolkit).encode())
    return toolkit


def usable(ordinal: int) -> driver.Device:
    """That GPU, or a BackendError that says why no kernel can run on it."""
    gpu = driver.device(ordinal)
    if objection := installed().objection(gpu):
        raise BackendError(f'backend "cuda" cannot run on cuda:{ordinal}: {objection}')
    return gpu


def any_usable() -> driver.Device:
    """The current GPU; or, if that one is no use, another, since a call runs where its arrays are."""
    try:
        return usable(driver.current_device())
    except BackendError:
        for ordinal in range(driver.check(driver.api().cuDeviceGetCount())):
            with contextlib.suppress(BackendError):
                return usable(ordinal)
        raise
