import pytest


@pytest.fixture
def gpu_backend(backend):
    if backend == "cpu":
        pytest.skip("GPU kernels")
    return backend
