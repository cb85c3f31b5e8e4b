"""The time from `torch.compile` to the first result of ResNet-50, in a new process.

As a program, ``compiling DEVICE BATCH BACKEND``, it prints that as JSON.
"""

import json
import sys
import tempfile
import time

from benchmarks import new_process
from benchmarks.report import Report

_NAME = "resnet50"
_CACHES = "NUMCOL_CACHE_DIR", "CUDA_CACHE_PATH", "TORCHINDUCTOR_CACHE_DIR", "TRITON_CACHE_DIR"


def _first_call(device: str, batch: int, backend: str) -> float:
    import torch

    from benchmarks.models import zoo

    dtype = torch.float16 if device == "cuda" else torch.float32
    model = zoo.MODELS[_NAME].build().eval().to(device, dtype, memory_format=torch.channels_last)
    image = zoo.sample(_NAME, batch, device, dtype)
    torch._inductor.config.freezing = True
    start = time.perf_counter()
    with torch.no_grad():
        torch.compile(model, backend=backend)(image).cpu()
    return time.perf_counter() - start


def run(device: str, batch: int, backends: list[str], report: Report) -> None:
    for backend in backends:
        with tempfile.TemporaryDirectory() as folder:
            caches = {name: f"{folder}/{name}" for name in _CACHES}
            for state in ("empty", "warm")[: 1 + (backend == "numcol")]:
                seconds = new_process.last_line([__name__, device, str(batch), backend], caches, 600)
                report.conclude(
                    f"{device} compiling batch {batch}, {backend}, {state} cache", f"{seconds:.1f} s"
                )


if __name__ == "__main__":
    print(json.dumps(_first_call(sys.argv[1], int(sys.argv[2]), sys.argv[3])))
