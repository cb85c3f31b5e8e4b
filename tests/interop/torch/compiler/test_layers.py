"""Each thing that the compiler lowers, folds or fuses gives eager's result, with no help from PyTorch."""

import pytest

import numcol

torch = pytest.importorskip("torch")
from torch import nn  # noqa: E402
from torch.nn import functional as F  # noqa: E402

from numcol.compat import torch as compat  # noqa: E402
from tests.support.compiled_models import Lambda, Residual, check, pytorchs_operators, randomised  # noqa: E402


def conv(*arguments, **options):
    return nn.Conv2d(*arguments or (8, 8, 3), **options or {"padding": 1})


def squeeze_excite(self, x):
    x = F.silu(self.norm(self.conv(x)))
    return self.last(x * self.gate(x.mean((2, 3), keepdim=True)).sigmoid())


def convnext(self, x):
    y = self.narrow(F.gelu(self.widen(self.norm(self.conv(x).permute(0, 2, 3, 1)))))
    return x + self.gamma * y.permute(0, 3, 1, 2)


def unet(self, x):
    skip = self.act(self.norm(self.first(x)))
    return self.last(torch.cat([skip, self.up(self.down(F.max_pool3d(skip, 2))), skip], 1))


def vocoder(self, x):
    x = self.up(F.leaky_relu(x.transpose(1, 2), 0.1))
    first, second = (layer(F.leaky_relu(x, 0.1)) + x for layer in (self.first, self.second))
    return torch.tanh(self.last((first + second) / 2)).squeeze(1)


def dense(self, x):
    features = [x]
    for layer in self.layers:
        features.append(layer(torch.cat(features, 1).relu()))
    return torch.cat(features, 1)


def standardised(self, x):
    weight = F.batch_norm(self.weight.view(1, 8, -1), None, None, training=True)
    return F.conv2d(x, weight.view_as(self.weight))


def two_results(self, x):
    y = self.conv(x)
    return y, self.norm(y).relu(), y.clone()


IMAGE = 2, 8, 9, 10
MODELS = {
    "residual": lambda: (Residual(), (2, 3, 9, 10)),
    "squeeze-excite": lambda: (
        Lambda(
            squeeze_excite,
            conv=conv(8, 8, 3, groups=8),
            norm=nn.BatchNorm2d(8),
            gate=conv(8, 8, 1, stride=1),
            last=conv(),
        ),
        IMAGE,
    ),
    "convnext": lambda: (
        Lambda(
            convnext,
            conv=conv(),
            norm=nn.LayerNorm(8),
            widen=nn.Linear(8, 32),
            narrow=nn.Linear(32, 8),
            gamma=nn.Parameter(torch.randn(8, 1, 1)),
        ),
        IMAGE,
    ),
    "unet": lambda: (
        Lambda(
            unet,
            first=nn.Conv3d(1, 8, 3, padding=1),
            norm=nn.InstanceNorm3d(8, affine=True),
            act=nn.PReLU(8),
            down=nn.Conv3d(8, 8, 1),
            up=nn.ConvTranspose3d(8, 8, 2, 2),
            last=nn.Conv3d(24, 2, 1),
        ),
        (2, 1, 4, 6, 4),
    ),
    "vocoder": lambda: (
        Lambda(
            vocoder,
            up=nn.utils.parametrizations.weight_norm(nn.ConvTranspose1d(8, 8, 8, 4, 2)),
            first=nn.Conv1d(8, 8, 3, padding=3, dilation=3),
            second=nn.Conv1d(8, 8, 4, padding="same"),
            last=nn.Conv1d(8, 1, 3),
        ),
        (2, 11, 8),
    ),
    "grouped transpose and norm": lambda: (
        nn.Sequential(nn.ConvTranspose2d(8, 12, 3, 2, 1, 1, groups=4), nn.BatchNorm2d(12, affine=False)),
        IMAGE,
    ),
    "norm first": lambda: (nn.Sequential(nn.BatchNorm2d(8), nn.ReLU(), conv(), nn.GroupNorm(2, 8)), IMAGE),
    "paddings": lambda: (
        nn.Sequential(
            nn.ZeroPad2d((0, 1, 2, 0)),
            conv(),
            conv(padding=2, padding_mode="reflect"),
            conv(padding=(1, 0), padding_mode="replicate"),
        ),
        IMAGE,
    ),
    "pools": lambda: (
        nn.Sequential(conv(), nn.MaxPool2d(3, 2, 1, ceil_mode=True), nn.AvgPool2d(3, 2, 1, ceil_mode=True)),
        IMAGE,
    ),
    "dense": lambda: (Lambda(dense, layers=nn.ModuleList(conv(n, 8, 3) for n in (8, 16, 24))), IMAGE),
    "standardised weights": lambda: (Lambda(standardised, weight=conv().weight), IMAGE),
    "numcol's modules": lambda: (
        nn.Sequential(
            compat.Conv2d(8, 8, 3, padding=1),
            nn.BatchNorm2d(8),
            nn.ReLU(),
            compat.MaxPool2d(2),
            compat.ConvTranspose2d(8, 4, 3, 2, 1, 1, groups=2),
        ),
        IMAGE,
    ),
    "several results": lambda: (Lambda(two_results, conv=conv(), norm=nn.BatchNorm2d(8)), IMAGE),
    "a scale of pixels": lambda: (
        Lambda(
            lambda self, x: self.conv(x) * self.scale + 1, conv=conv(), scale=nn.Parameter(torch.randn(10))
        ),
        IMAGE,
    ),
}
FORMATS = {4: torch.channels_last, 5: torch.channels_last_3d}


@pytest.mark.parametrize("name", MODELS)
@pytest.mark.filterwarnings("ignore:Using padding='same'")
def test_a_model_runs_on_numcols_kernels(name, device):
    model, shape = MODELS[name]()
    check(randomised(model).to(device), torch.randn(shape, device=device), whole=device == "cpu")


@pytest.mark.parametrize("name", MODELS)
@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
@pytest.mark.filterwarnings("ignore:Using padding='same'")
def test_narrow_floats_on_a_gpu(name, dtype, gpu):
    model, shape = MODELS[name]()
    order = FORMATS.get(len(shape), torch.contiguous_format)
    image = torch.randn(shape, device="cuda", dtype=dtype).contiguous(memory_format=order)
    check(randomised(model).to("cuda", dtype), image, whole=False)


@pytest.mark.parametrize("name", ["several results", "numcol's modules"])
def test_channels_last_stays(name, device):
    model, shape = MODELS[name]()
    image = torch.randn(shape, device=device).contiguous(memory_format=torch.channels_last)
    check(randomised(model).to(device), image, whole=False)


def test_the_gpus_kernels_in_the_simulator():
    layers = nn.Conv2d(2, 3, 2), nn.BatchNorm2d(3), nn.Hardswish(), nn.AdaptiveAvgPool2d(1)
    with numcol.use_backend("simulator"):
        check(randomised(nn.Sequential(*layers)), torch.randn(1, 2, 3, 4))


def pointwise_chains(x, y):
    return (
        torch.where(x > 0.1, x.abs().sqrt(), (1 - y) * 2) + torch.addcmul(x, x, y, value=0.5).clamp(-1, 2),
        F.elu(x, 0.7) - F.softplus(y, 2, 1) + F.selu(x) * F.celu(y, 0.5) + F.threshold(x, 0.2, -3.0),
        torch.sub(F.hardtanh(x), F.gelu(y, approximate="tanh"), alpha=3) / (y**2 + 1) + (x**3).erf(),
        x + x.sin() ** 2 * (y.abs() + 1).reciprocal() + torch.maximum(F.mish(x), F.relu6(y)).clamp(max=1),
    )


@pytest.mark.parametrize("index", range(4))
def test_a_chain_of_pointwise_operators_is_an_epilogue(index, device):
    model = Lambda(lambda self, x, y: pointwise_chains(self.conv(x), y)[index], conv=conv()).to(device)
    operand = torch.randn(8, 1, 10, device=device)
    operand[0, 0, 0] = torch.nan
    check(model, torch.randn(IMAGE, device=device), operand)


def test_a_cast_in_a_chain_still_rounds(device):
    model = Lambda(lambda self, x, y: self.conv(x) * 0 + y.bfloat16().float() - y, conv=conv()).to(device)
    check(model, *torch.randn(2, *IMAGE, device=device))


def unserved(self, x, weight):
    y = self.conv(F.pad(x, (1, -1, 0, 0), value=2.0))
    values, indices = F.max_pool2d(y, 2, return_indices=True)
    y = F.interpolate(F.conv2d(values, weight), scale_factor=2).softmax(1)
    y[:, :2] += 1
    flat = self.conv(y).view(len(y), -1)
    return (
        indices,
        torch.fft.rfft(flat).abs(),
        flat.cumsum(1),
        torch.cdist(flat, flat + 1),
        flat.view(torch.int32) >> 31,
    )


def test_pytorch_runs_the_rest(device):
    inputs = torch.randn(IMAGE, device=device), torch.randn(8, 8, 1, 1, device=device)
    ours = check(Lambda(unserved, conv=conv()).to(device), *inputs, whole=False)
    with torch.no_grad():
        assert pytorchs_operators(lambda: ours(*inputs))["convolution"] == 1  # whose weight is an input


@pytest.mark.parametrize("dtype", [torch.float64, torch.complex64])
def test_other_dtypes_are_pytorchs(dtype):
    layer, image = conv(8, 8, 3, dtype=dtype), torch.randn(IMAGE, dtype=dtype)
    with torch.no_grad():
        assert torch.equal(torch.compile(layer, backend="numcol")(image), layer(image))


def test_options():
    model, image = nn.Sequential(conv(16, 16, 3, padding=1)), torch.randn(1, 16, 24, 24)
    quick, plain = (
        check(model, image, options={"fastmath": True}),
        check(model, image, mode="reduce-overhead"),
    )
    with torch.no_grad():
        assert not torch.equal(quick(image), plain(image))
    for options, words in ({"fastmath": "yes"}, "True or False"), ({"fast": True}, "only .fastmath.*'fast'"):
        with pytest.raises(Exception, match=words):
            check(model, image, options=options)
