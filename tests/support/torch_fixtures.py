"""Fixtures for comparing with PyTorch's own functions."""

import pytest


@pytest.fixture(params=["cpu", "gpu"])
def device(request):
    """Each device that PyTorch has, with its generator seeded."""
    torch = pytest.importorskip("torch")
    torch.manual_seed(0)
    if request.param == "gpu":
        request.getfixturevalue("gpu")
    with torch.backends.cudnn.flags(enabled=True, allow_tf32=False):
        yield "cpu" if request.param == "cpu" else "cuda"


@pytest.fixture
def random(device):
    """Makes tensors that require grad."""
    torch = pytest.importorskip("torch")
    return lambda *shape, dtype=torch.float64: torch.randn(
        shape, dtype=dtype, device=device, requires_grad=True
    )
