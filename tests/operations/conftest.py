import functools
from types import SimpleNamespace

import numpy as np
import pytest

from tests.support import gpu_arrays
from tests.support.operations import OPERATIONS, Call

_MUTABLE = ["numpy", "torch", "numba simulated", "torch cuda", "cupy cuda", "numba cuda"]


@pytest.fixture(params=OPERATIONS)
def operation(request):
    return OPERATIONS[request.param]


@pytest.fixture
def call_at(rng, operation):
    """Makes a `Call` from the name of a size."""
    return functools.partial(Call, rng, operation)


@pytest.fixture
def call(operation, call_at, simulated):
    """Of the size that suits `backend`. The simulator is slow, and only a `Conv` caches otherwise for it."""
    return call_at("tiny", rounds=2 if operation.kept else 1) if simulated else call_at("usual")


def _kind(request):
    name, _, where = request.param.partition(" ")
    if where == "cuda":
        request.getfixturevalue("gpu")
        adapter = gpu_arrays.adapter(request, "numba_cuda" if name == "numba" else name)
        return SimpleNamespace(**vars(adapter), size="unaligned", on_gpu=True)
    kind = SimpleNamespace(put=np.copy, get=np.asarray, place=lambda array: None, size="usual", on_gpu=False)
    if name == "torch":
        kind.put, kind.place = pytest.importorskip("torch").tensor, lambda array: array.device
    elif name == "jax":
        jax = pytest.importorskip("jax")
        kind.put = functools.partial(jax.device_put, device=jax.devices("cpu")[0])
        kind.place = lambda array: array.devices()
    elif name == "numba":
        fake = pytest.importorskip("numba.cuda.simulator.cudadrv.devicearray").FakeCUDAArray
        kind.put, kind.get = lambda values: fake(values.copy()), fake.copy_to_host
        kind.size = "tiny"
    return kind


@pytest.fixture(params=[*_MUTABLE, "jax", "jax cuda"])
def kind(request):
    """Each library on each device: `put` copies a NumPy array there, `get` back; `place` is its device."""
    return _kind(request)


@pytest.fixture(params=_MUTABLE)
def mutable_kind(request):
    """Those kinds that can be an `out`."""
    return _kind(request)
