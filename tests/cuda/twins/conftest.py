import pytest

from numcol.cuda.runtime import driver
from tests.support.cuda import probes


@pytest.fixture(params=["twin", "cuda"])
def on_gpu(request):
    if request.param == "cuda":
        request.getfixturevalue("gpu")
    return request.param == "cuda"


@pytest.fixture
def needs(on_gpu):
    """Skips on a GPU that lacks the instructions."""

    def check(capability):
        real = driver.device(driver.current_device()).capability if on_gpu else capability
        if real < capability or capability == (9, 0) != real:
            pytest.skip(f"needs compute capability {capability}")

    return check


@pytest.fixture
def run(on_gpu, needs):
    def launch(probe, *arguments, **keywords):
        needs(probe.capability)
        return probes.run(on_gpu, probe, *arguments, **keywords)

    return launch
