"""The time from `torch.compile` to the first result of ResNet-50, or its first gradients, in a new process.

As a program, ``compiling DEVICE BATCH BACKEND JOB``, it prints that as JSON.
"""

import itertools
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


def _first_step(device: str, batch: int, backend: str) -> float:
    import torch

    from benchmarks.models import zoo

    model = zoo.MODELS[_NAME].build().to(device, memory_format=torch.channels_last)
    image = zoo.sample(_NAME, batch, device, torch.float32)
    start = time.perf_counter()
    with torch.autocast("cuda", torch.float16):
        loss = torch.compile(model, backend=backend)(image).float().mean()
    loss.backward()
    loss.cpu()
    return time.perf_counter() - start


_JOBS = {"inference": _first_call, "training": _first_step}


def run(device: str, batch: int, backends: list[str], report: Report) -> None:
    for job, backend in itertools.product(_JOBS if device == "cuda" else ["inference"], backends):
        with tempfile.TemporaryDirectory() as folder:
            caches = {name: f"{folder}/{name}" for name in _CACHES}
            for state in ("empty", "warm")[: 1 + (backend == "numcol")]:
                seconds = new_process.last_line([__name__, device, str(batch), backend, job], caches, 600)
                label = f"{device} compiling for {job}, batch {batch}, {backend}, {state} cache"
                report.conclude(label, f"{seconds:.1f} s")


if __name__ == "__main__":
    print(json.dumps(_JOBS[sys.argv[4]](sys.argv[1], int(sys.argv[2]), sys.argv[3])))
