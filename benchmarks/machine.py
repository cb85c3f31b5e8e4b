"""What the figures were measured on."""

import contextlib
import ctypes
import platform
import re
from importlib import metadata
from pathlib import Path

import numba
import torch

import numcol

_PACKAGES = (
    "numpy",
    "numba",
    "numba-cuda",
    "scipy",
    "torch",
    "jax",
    "onnxruntime",
    "opencv-python-headless",
    "bottleneck",
    "monai",
    "zarr",
    "cupy",
    "cupy-cuda12x",
    "cupy-cuda13x",
)
_M_TRIM_THRESHOLD, _M_MMAP_MAX = -1, -4  # glibc's


def keep_freed_memory() -> None:
    """ONNX Runtime reuses its results' pages. With this PyTorch and numcol do too."""
    with contextlib.suppress(OSError, AttributeError):
        mallopt = ctypes.CDLL("libc.so.6").mallopt
        mallopt(_M_MMAP_MAX, 0)
        mallopt(_M_TRIM_THRESHOLD, 2**31 - 1)


def _backend(device: str) -> str:
    from numcol.runtime import selector  # not above: `compare` imports this module beside any other numcol

    return selector.load(device).describe()


def why_not(device: str) -> str | None:
    """The reason why a device cannot be measured here, if there is one."""
    if device == "cuda" and numba.config.ENABLE_CUDASIM:
        return "NUMBA_ENABLE_CUDASIM is set"
    if device == "cuda" and not torch.cuda.is_available():
        return "PyTorch sees no GPU"
    try:
        _backend(device)
    except numcol.BackendError as error:
        return str(error)
    return None


def _cpu_model() -> str:
    with contextlib.suppress(OSError):
        if match := re.search(r"model name\s*: (.*)", Path("/proc/cpuinfo").read_text()):
            return match[1]
    return platform.processor() or platform.machine()


def hardware(device: str) -> str:
    if device == "cuda":
        return torch.cuda.get_device_name()
    return f"{_cpu_model()}, {numba.get_num_threads()} threads"


def describe(devices: list[str]) -> list[str]:
    threads = f"{numba.get_num_threads()} in use, {numba.threading_layer()}"
    lines = [f"CPU: {_cpu_model()}, {_backend('cpu')} ({threads})"]
    if "cuda" in devices:
        libraries = f"PyTorch's CUDA {torch.version.cuda} and cuDNN {torch.backends.cudnn.version()}"
        lines.append(f"GPU: {torch.cuda.get_device_name()}, {libraries}")
    versions = [f"numcol {numcol.__version__}", f"Python {platform.python_version()}"]
    for package in _PACKAGES:
        with contextlib.suppress(metadata.PackageNotFoundError):
            versions.append(f"{package} {metadata.version(package)}")
    return [*lines, ", ".join(versions)]
