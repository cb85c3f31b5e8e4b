"""Random graphs give eager's results. `--sweep` sets how many."""

import numpy as np
import pytest

torch = pytest.importorskip("torch")
from tests.support.compiled_models import check, pytorchs_operators, randomised  # noqa: E402
from tests.support.random_models import RandomModel  # noqa: E402


def pytest_generate_tests(metafunc):
    metafunc.parametrize("index", range(metafunc.config.getoption("--sweep") or 6))


def test_a_random_model(index, device, request):
    rng = np.random.default_rng([index, request.config.getoption("--seed")])
    order = torch.channels_last if rng.random() < 0.5 else torch.contiguous_format
    image = torch.randn(int(rng.integers(1, 4)), 4, *rng.integers(4, 9, 2)).to(memory_format=order)
    model, image = randomised(RandomModel(rng, image)).to(device), image.to(device)
    ours = check(model, image, whole=False, exact_strides=False, fullgraph=True)
    with torch.no_grad():
        assert not pytorchs_operators(lambda: ours(image)).keys() & {"batch_norm", "relu_", "instance_norm"}
