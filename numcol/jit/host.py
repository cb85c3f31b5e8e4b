"""What the CPU that Numba compiles for can do."""

import contextlib
from pathlib import Path

from llvmlite import binding
from numba import config


def _features() -> frozenset[str]:
    features = config.CPU_FEATURES
    if features is None:
        try:
            features = binding.get_host_cpu_features().flatten()
        except RuntimeError:  # LLVM cannot tell on every system
            features = ""
    present = {feature[1:] for feature in features.split(",") if feature.startswith("+")}
    if not config.ENABLE_AVX:
        present -= {"avx", "avx2", "avx512f", "avx512bw", "f16c"}
    return frozenset(present)


def _last_cache_bytes() -> int:
    """The size of the last-level cache where Linux tells it, or else that of a typical one."""
    with contextlib.suppress(OSError, ValueError):
        sizes = Path("/sys/devices/system/cpu/cpu0/cache").glob("index*/size")
        return max(int(size.read_text().strip().removesuffix("K")) for size in sizes) << 10
    return 32 << 20


LINE = 64  # bytes in a cache line
CACHE_BYTES = _last_cache_bytes()
FEATURES = _features()
# Not `platform.machine()`: Windows on Arm says "ARM64" even to a Python that it emulates.
_ARCHITECTURE = binding.get_process_triple().partition("-")[0]
IS_X86 = _ARCHITECTURE == "x86_64"
IS_AMD = "sse4a" in FEATURES  # no other maker's processors have it
VECTOR_BYTES = 64 if "avx512bw" in FEATURES else 32 if "avx2" in FEATURES else 16
# Without these, LLVM converts float16 by calling a runtime library that Numba does not link.
CONVERTS_HALF = "f16c" in FEATURES or _ARCHITECTURE in ("aarch64", "arm64")
NAME = config.CPU_NAME or binding.get_host_cpu_name()
VECTOR_NAME = {64: "AVX-512", 32: "AVX2", 16: "SSE" if IS_X86 else "128-bit vectors"}[VECTOR_BYTES]
