"""The convolutional modules, against PyTorch's."""

import copy
import pickle

import pytest

torch = pytest.importorskip("torch")
nn = torch.nn
from numcol.compat import torch as ours  # noqa: E402
from tests.support.torch_checks import close  # noqa: E402

pytestmark = pytest.mark.filterwarnings("ignore:Using padding='same'")

LAYERS = [
    ("Conv1d", (2, 4, 9), {"kernel_size": 4, "padding": "same", "dilation": 3}),
    ("Conv1d", (4, 9), {"kernel_size": 3, "padding": 2, "padding_mode": "circular", "bias": False}),
    ("Conv2d", (2, 4, 7, 6), {"kernel_size": (3, 2), "padding": (2, 1), "padding_mode": "reflect"}),
    ("Conv2d", (2, 4, 7, 6), {"kernel_size": (2, 4), "padding": "same", "padding_mode": "replicate"}),
    ("Conv3d", (1, 4, 5, 4, 3), {"kernel_size": 2, "padding": "valid", "stride": (2, 1, 1), "groups": 2}),
    ("ConvTranspose1d", (4, 5), {"kernel_size": 3, "dilation": 3, "output_padding": 2}),
    ("ConvTranspose2d", (2, 4, 3, 4), {"kernel_size": 3, "stride": (3, 2), "padding": 1, "groups": 2}),
    ("ConvTranspose3d", (1, 4, 2, 3, 2), {"kernel_size": 2, "stride": 2, "output_padding": (1, 0, 1)}),
]


def pair(name, device, **options):
    mine, theirs = (getattr(each, name)(4, 6, **options).to(device, torch.float64) for each in (ours, nn))
    mine.load_state_dict(theirs.state_dict())
    return mine, theirs


def assert_same_step(mine, theirs, image, *more):
    result, expected = mine(image, *more), theirs(image, *more)
    close(result, expected)
    grad = torch.randn_like(expected)
    close(
        torch.autograd.grad(result, [image, *mine.parameters()], grad),
        torch.autograd.grad(expected, [image, *theirs.parameters()], grad),
    )


@pytest.mark.parametrize(("name", "shape", "options"), LAYERS)
def test_a_module_is_pytorchs(name, shape, options, random, device):
    mine, theirs = pair(name, device, **options)
    assert isinstance(mine, type(theirs))
    assert repr(mine) == repr(theirs)
    for each in mine, copy.deepcopy(mine), pickle.loads(pickle.dumps(mine)), torch.fx.symbolic_trace(mine):
        assert_same_step(each, theirs, random(*shape))


def test_output_size(random, device):
    class Upsampling(nn.Module):
        def __init__(self, layer):
            super().__init__()
            self.layer = layer

        def forward(self, image, like):
            return self.layer(image, output_size=like.shape)

    (mine, theirs), image = pair("ConvTranspose2d", device, **LAYERS[6][2]), random(2, 4, 3, 4)
    assert_same_step(mine, theirs, image, (9, 7))
    assert_same_step(mine, theirs, random(4, 3, 4), [6, 8, 8])
    traced = torch.fx.symbolic_trace(Upsampling(mine))
    assert_same_step(traced, Upsampling(theirs), image, torch.empty(2, 6, 8, 8))
    for wrong in (10, 7), (7, 6), (7,):
        with pytest.raises(ValueError, match="output_size must"):
            mine(image, wrong)


@pytest.mark.parametrize(("name", "shape", "options"), [LAYERS[2], LAYERS[6]])
def test_a_parametrized_module_compiles_whole(name, shape, options, random, device):
    mine, theirs = map(nn.utils.parametrizations.weight_norm, pair(name, device, **options))
    assert_same_step(mine, theirs, random(*shape))
    compiled = torch.compile(mine, fullgraph=True, dynamic=True, backend="aot_eager")
    for more in 0, 3:
        assert_same_step(compiled, theirs, random(*shape[:2], shape[2] + more, shape[3]))


def test_a_modules_backend_is_used():
    with pytest.raises(ValueError, match="backend"):
        ours.ConvTranspose1d(1, 1, 1, backend="tpu")(torch.ones(1, 1))
