"""What the figures were measured on."""

import contextlib
import platform
import re
from importlib import metadata
from pathlib import Path

import numba
import torch

import numcol
from numcol import backend, host

_PACKAGES = (
    "numpy",
    "numba",
    "numba-cuda",
    "scipy",
    "torch",
    "onnxruntime",
    "cupy",
    "cupy-cuda12x",
    "cupy-cuda13x",
)


def why_not(device: str) -> str | None:
    """The reason why a device cannot be measured here, if there is one."""
    if device == "cuda" and numba.config.ENABLE_CUDASIM:
        return "NUMBA_ENABLE_CUDASIM is set"
    if device == "cuda" and not torch.cuda.is_available():
        return "PyTorch sees no GPU"
    try:
        backend.load(device)
    except numcol.BackendError as error:
        return str(error)
    return None


def _cpu_model() -> str:
    with contextlib.suppress(OSError):
        if match := re.search(r"model name\s*: (.*)", Path("/proc/cpuinfo").read_text()):
            return match[1]
    return platform.processor() or platform.machine()


def describe(devices: list[str]) -> list[str]:
    threads = f"{numba.get_num_threads()} threads ({numba.threading_layer()})"
    lines = [f"CPU: {_cpu_model()} ({host.NAME}), {host.VECTOR_NAME}, {threads}"]
    if "cuda" in devices:
        libraries = f"PyTorch's CUDA {torch.version.cuda} and cuDNN {torch.backends.cudnn.version()}"
        lines.append(f"GPU: {torch.cuda.get_device_name()}, {libraries}")
    versions = [f"numcol {numcol.__version__}", f"Python {platform.python_version()}"]
    for package in _PACKAGES:
        with contextlib.suppress(metadata.PackageNotFoundError):
            versions.append(f"{package} {metadata.version(package)}")
    return [*lines, ", ".join(versions)]
