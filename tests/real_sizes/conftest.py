import zlib

import numpy as np
import pytest

from numcol.cuda.simulator import SimulatedGpu

torch = pytest.importorskip("torch")

from tests.support.real_sizes.calls import Place  # noqa: E402

GPUS = "7.5", "8.0", "9.0", "12.0"


@pytest.fixture(autouse=True)
def one_thread_for_references():
    """Beside other test processes, PyTorch's threads mostly wait for each other."""
    threads = torch.get_num_threads()
    torch.set_num_threads(1)
    yield
    torch.set_num_threads(threads)


@pytest.fixture
def place(request, monkeypatch):
    """From "cpu", "cuda", "simulated 9.0", or "planned 9.0", where launches are checked but not run."""
    kind, _, capability = request.param.partition(" ")
    if kind == "cuda":
        request.getfixturevalue("gpu")
        return Place("cuda", "cuda")
    if kind == "cpu":
        return Place("cpu", "cpu")
    monkeypatch.setenv("NUMCOL_SIMULATE", capability)
    if kind == "planned":
        monkeypatch.setattr(SimulatedGpu, "execute", SimulatedGpu.prepare)
    return Place("cpu", "simulator", computes=kind == "simulated")


@pytest.fixture
def seeded(request):
    """As `rng`, but --seed changes it."""
    return np.random.default_rng([request.config.getoption("--seed"), zlib.crc32(request.node.name.encode())])


@pytest.fixture
def tally(request, place):
    """Adds checked calls to the table that ends a sweep."""

    def add(name, calls):
        if place.computes:
            request.node.user_properties.append(
                ("calls", {place.backend: calls, f"{place.backend}: {name}": calls})
            )

    return add
