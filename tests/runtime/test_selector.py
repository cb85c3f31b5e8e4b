"""The backend selector. tests/operations/test_backends.py has the order in which it looks for a name."""

import asyncio
import threading
from concurrent.futures import ThreadPoolExecutor

import numba
import numpy as np
import pytest

import numcol.runtime.selector
from numcol import BackendError, available_backends, col2im, im2col, use_backend


@pytest.fixture
def chosen(monkeypatch):
    """Makes a call and names the backend that it went to, which its result does not show."""
    select, seen = numcol.runtime.selector.select, threading.local()

    def spy(*arguments):
        seen.backend = select(*arguments)
        return seen.backend

    def call(image=None, **options):
        seen.backend = None
        im2col(np.ones(3, np.float32) if image is None else image, 2, **options)
        return next(
            name
            for name in ("cpu", "simulator", "cuda")
            if numcol.runtime.selector.load(name) is seen.backend
        )

    monkeypatch.setattr(numcol.runtime.selector, "select", spy)
    return call


def test_blocks_nest_and_end_with_an_exception(chosen):
    with use_backend("simulator"):
        with pytest.raises(KeyError), use_backend("cpu"):
            assert chosen() == "cpu"
            raise KeyError
        assert chosen() == "simulator"
    assert chosen() == "cpu"


def test_a_block_is_local_to_its_thread(chosen):
    together = threading.Barrier(3, timeout=120)

    def inside(name):
        with use_backend(name):
            together.wait()
            result = chosen()
            together.wait()
        return result

    with ThreadPoolExecutor(2) as pool:
        results = pool.map(inside, ["cpu", "simulator"])
        together.wait()
        outside = chosen()
        together.wait()
        assert [outside, *results] == ["cpu", "cpu", "simulator"]


def test_a_block_is_local_to_its_task(chosen):
    async def inside(name):
        with use_backend(name):
            await asyncio.sleep(0)  # the other task enters its block
            return chosen()

    async def both():
        return await asyncio.gather(inside("simulator"), inside("cpu"))

    assert asyncio.run(both()) == ["simulator", "cpu"]


def test_auto_sends_simulated_arrays_to_the_simulator(chosen):
    kind = pytest.importorskip("numba.cuda.simulator.cudadrv.devicearray").FakeCUDAArray
    assert chosen(kind(np.ones(3, np.float32))) == "simulator"


def test_auto_keeps_gpu_arrays_on_the_gpu(gpu, chosen):
    assert chosen(pytest.importorskip("torch").ones(3, device="cuda")) == "cuda"


@pytest.mark.skipif(not numba.config.ENABLE_CUDASIM, reason="needs NUMBA_ENABLE_CUDASIM=1")
def test_cuda_is_the_simulator_when_numba_simulates(chosen):
    from numba import cuda

    assert chosen(backend="cuda") == "simulator"
    cols = im2col(cuda.to_device(np.float32([1, 2, 3])), 2)
    assert cols.copy_to_host().tolist() == [[1, 2], [2, 3]]


def test_unknown_names_are_refused_wherever_they_come_from(monkeypatch):
    with pytest.raises(ValueError, match=r"backend.*'gpu'"), use_backend("gpu"):
        pass
    monkeypatch.setenv("NUMCOL_BACKEND", "gpu")
    with pytest.raises(ValueError, match=r"NUMCOL_BACKEND.*'gpu'"):
        im2col([1], 1)


@pytest.mark.parametrize("name", ["cpu", "simulator", "cuda"])
def test_available_backends_lists_exactly_those_that_run(name):
    cols = np.ones((2, 2), np.float32)
    if name in available_backends():
        assert col2im(cols, (3,), 2, backend=name).tolist() == [1, 2, 1]
    else:
        assert name == "cuda"
        with pytest.raises(BackendError):
            col2im(cols, (3,), 2, backend=name)


def test_calls_from_threads(backend):
    def there_and_back(size):
        image = np.arange(size, dtype=np.float32)
        return col2im(im2col(image, 2, backend=backend), (size,), 2, reduce="mean", backend=backend).tolist()

    with ThreadPoolExecutor(4) as pool:
        assert list(pool.map(there_and_back, range(2, 18))) == [list(range(size)) for size in range(2, 18)]
