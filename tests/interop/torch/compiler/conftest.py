import pytest


@pytest.fixture(autouse=True)
def _fresh_compiler():
    torch = pytest.importorskip("torch")
    torch.manual_seed(0)
    torch.compiler.reset()
