"""Arrays on a real GPU: a fixture for each library, and views with any strides and alignment."""

from types import SimpleNamespace

import numpy as np
import pytest

from tests.support import cases
from tests.support.cases import assert_same_values

LONG = 200_000_000  # cycles for which a stream is held up: work on any other stream would overtake it


@pytest.fixture
def torch():
    torch = pytest.importorskip("torch")
    if not torch.cuda.is_available():
        pytest.skip("needs a CUDA build of PyTorch")
    return torch


@pytest.fixture
def cupy():
    return pytest.importorskip("cupy")


@pytest.fixture
def jax():
    jax = pytest.importorskip("jax")
    if jax.default_backend() != "gpu":
        pytest.skip("needs a CUDA build of JAX")
    return jax


@pytest.fixture
def numba_cuda():
    return pytest.importorskip("numba.cuda")


def adapter(request, name):
    """`put` takes a NumPy array to the GPU, `get` brings one back, and `place` names its device."""
    module = request.getfixturevalue(name)
    put, get, place = {
        "torch": (lambda x: module.from_numpy(x).cuda(), lambda x: x.cpu().numpy(), lambda x: x.device),
        "cupy": (lambda x: module.asarray(x), lambda x: x.get(), lambda x: x.device.id),
        "jax": (lambda x: module.device_put(x), np.asarray, lambda x: x.devices()),
        "numba_cuda": (lambda x: module.to_device(x), lambda x: x.copy_to_host(), lambda x: None),
    }[name]
    return SimpleNamespace(put=put, get=get, place=place)


@pytest.fixture(params=["torch", "cupy", "jax", "numba_cuda"])
def library(request):
    return adapter(request, request.param)


@pytest.fixture(params=["torch", "cupy", "numba_cuda"])
def mutable(request):
    return adapter(request, request.param)


def host(tensor):
    return tensor.cpu().numpy()


def foreign(tensor, **changes):
    """An array of a library that numcol has never heard of."""
    interface = {**tensor.__cuda_array_interface__, "version": 3, "stream": None, **changes}
    return SimpleNamespace(__cuda_array_interface__=interface, owner=tensor)


class Mirror:
    """A CuPy array with the strides, alignment and surroundings that `values` has within `block`."""

    def __init__(self, cupy, block, values):
        self.block = cupy.asarray(block)
        pointer = self.block.data + (values.ctypes.data - block.ctypes.data)
        if values.strides[-1] % values.itemsize == 0:
            self.array = cupy.ndarray(values.shape, values.dtype, pointer, values.strides)
        else:  # CuPy has no use for such strides, but the interface allows them
            interface = {**values.__array_interface__, "data": (pointer.ptr, False)}
            self.array = SimpleNamespace(__cuda_array_interface__=interface)


def lay_out(rng, values, offset, gap, reverse):
    """Copies values amid random bytes, `gap` bytes apart, and returns the bytes and the copy."""
    step = values.itemsize + gap
    block = cases.random_bits(rng, (values.size * step + 1024,), np.uint8)
    flat = np.ndarray(values.size, values.dtype, block, 512 + offset, (step,))
    copy = (flat[::-1] if reverse else flat).reshape(values.shape)
    copy[...] = values
    return block, copy


def arrive_late(torch, stream, tensors, sources):
    """Holds the stream up, so that work on any other would still find the tensors as they were."""
    torch.cuda.synchronize()
    with torch.cuda.stream(stream):
        torch.cuda._sleep(LONG)
        for tensor, source in zip(tensors, sources, strict=True):
            tensor.copy_(source)


def assert_replays(torch, function, given, expected):
    """Captures a call on zeros, and replays it on the real values."""
    graph, static = torch.cuda.CUDAGraph(), [torch.zeros_like(tensor) for tensor in given]
    function(*static)
    with torch.cuda.graph(graph):
        result = function(*static)
    for tensor, source in zip(static, given, strict=True):
        tensor.copy_(source)
    for _ in range(2):
        result.fill_(np.nan)
        graph.replay()
        assert_same_values(host(result), expected)
