"""Compiled blocks of a convolution, a norm, residuals and an activation, against eager in float32."""

import copy

import numpy as np
import pytest

torch = pytest.importorskip("torch")
from torch import nn  # noqa: E402

from numcol.interop.torch.compiler import training  # noqa: E402
from tests.support.compiled_models import Lambda, compiled, randomised  # noqa: E402

SIDES = {1: 3000, 2: 60, 3: 20}
ROUNDING = {torch.float32: 1e-4, torch.float16: 4e-3, torch.bfloat16: 3e-2}  # of the largest result


def pytest_generate_tests(metafunc):
    if "index" in metafunc.fixturenames:
        metafunc.parametrize("index", range(metafunc.config.getoption("--sweep") // 10 or 3))


def block(self, image, *residuals):
    return self.activation(sum(residuals, self.norm(self.conv(image))))


def test_a_random_block(index, device, request):
    rng = np.random.default_rng([index, request.config.getoption("--seed")])

    def pick(*choices):
        return choices[rng.integers(len(choices))]

    rank, kernel = pick(1, 2, 2, 3), pick(1, 1, 3, 3, 5)
    channels, filters = (pick(3, 16, 24, 32, 64, 96, 256) for _ in range(2))
    groups = channels if rng.random() < 0.15 else 1
    kind = getattr(nn, f"Conv{pick('', '', '', 'Transpose')}{rank}d")
    filters = filters if groups == 1 else channels
    model = Lambda(
        block,
        conv=kind(channels, filters, kernel, pick(1, 1, 2), kernel // 2, groups=groups),
        norm=getattr(nn, f"BatchNorm{rank}d")(filters),
        activation=pick(nn.ReLU, nn.Identity, nn.SiLU, nn.GELU, nn.LeakyReLU)(),
    )
    exact = randomised(model).to(device)
    dtype = torch.float32 if device == "cpu" else pick(torch.float16, torch.float16, torch.bfloat16)
    most = SIDES[rank] if device == "cuda" else SIDES[rank] // 2
    shape = pick(1, 2, 7, 16 if device == "cuda" else 1), channels, *rng.integers(5, most, rank)
    is_last = rng.random() < 0.75

    def tensor(shape):
        values = torch.randn(shape, device=device, dtype=dtype)
        return values.movedim(1, -1).contiguous().movedim(-1, 1) if is_last else values

    torch.compiler.reset()
    with torch.no_grad():
        image = tensor(shape)
        inputs = [image, *map(tensor, [exact.conv(image.float()).shape] * pick(1, 1, 2, 3))]
        ours, expected = compiled(copy.deepcopy(exact).to(dtype)), exact(*(each.float() for each in inputs))
        for _ in range(2):
            assert (ours(*inputs) - expected).abs().max() <= ROUNDING[dtype] * expected.abs().max()


@pytest.mark.parametrize("trains", [False, True])
def test_tf32_follows_pytorchs_switch(gpu, trains, monkeypatch):
    monkeypatch.setattr(training, "_LEAST_RESULT_BYTES", 0)
    layer, image = nn.Conv2d(64, 64, 3).cuda(), torch.randn(4, 64, 30, 30, device="cuda")
    ours, expected, errors = compiled(layer), copy.deepcopy(layer).double()(image.double()), []
    for allowed in True, False:
        with torch.set_grad_enabled(trains), torch.backends.cudnn.flags(enabled=True, allow_tf32=allowed):
            errors.append(((result := ours(image)) - expected).norm() / expected.norm())
            if trains:
                (found,) = torch.autograd.grad(result.square().sum(), layer.weight)
                (wanted,) = torch.autograd.grad(layer(image).square().sum(), layer.weight)
                assert (found - wanted).norm() < 2e-3 * wanted.norm()
    assert errors[1] < 1e-5 < errors[0] < 1e-3
