"""The stand-ins for PyTorch's functions and modules, against those and on PyTorch's own samples."""

import numpy as np
import pytest

import numcol

torch = pytest.importorskip("torch")
F = torch.nn.functional
from numcol.compat import torch as ours  # noqa: E402
from tests.support.torch_checks import assert_same_with_gradients, close  # noqa: E402


@pytest.mark.parametrize(
    "name", ["unfold", *(f"conv{how}{rank}d" for how in ("", "_transpose") for rank in (1, 2, 3))]
)
def test_pytorchs_own_samples(name, device):
    pytest.importorskip("expecttest")
    from torch.testing._internal.common_methods_invocations import op_db

    (info,) = (info for info in op_db if info.name == f"nn.functional.{name}")
    samples = list(info.sample_inputs(device, torch.float64, requires_grad=True))
    assert len(samples) >= 8
    for sample in samples:
        arguments = sample.input, *sample.args
        tensors = [value for value in (*arguments, *sample.kwargs.values()) if torch.is_tensor(value)]
        result, expected = (getattr(module, name)(*arguments, **sample.kwargs) for module in (ours, F))
        assert_same_with_gradients(result, expected, tensors)
        if name == "unfold":
            cols = torch.randn_like(expected, requires_grad=True)
            folded = (
                module.fold(cols, sample.input.shape[-2:], *sample.args, **sample.kwargs)
                for module in (ours, F)
            )
            assert_same_with_gradients(*folded, [cols])


def test_one_and_three_axes_and_integers(device):
    signal = torch.arange(30, device=device).reshape(2, 3, 5)
    cols = ours.unfold(signal, (2,), stride=2, padding=1)
    close(cols, F.unfold(signal[:, :, None].double(), (1, 2), stride=2, padding=(0, 1)).long())
    close(ours.Fold((5,), 2, stride=2, padding=1)(cols), signal)
    volume = torch.randn(2, 3, 4, 5, 6, device=device)
    expected = (
        volume.unfold(2, 2, 1)
        .unfold(3, 2, 1)
        .unfold(4, 2, 1)
        .permute(0, 1, 5, 6, 7, 2, 3, 4)
        .reshape(2, 24, -1)
    )
    close(ours.Unfold(2)(volume), expected)
    close(ours.unfold(volume[0], (2, 2, 2)), expected[0])


def test_autocast_and_channels_last(random, device):
    image, weight = (random(*shape, dtype=torch.float32) for shape in ((2, 8, 6, 6), (16, 8, 3, 3)))
    last = image.contiguous(memory_format=torch.channels_last)
    with torch.autocast(device, torch.bfloat16):
        result, expected = ours.conv2d(last, weight), F.conv2d(last, weight)
    assert (result.dtype, result.stride()) == (torch.bfloat16, expected.stride())
    assert_same_with_gradients(result, expected, [image, weight], atol=0.15, rtol=0.02)


@pytest.mark.parametrize(("name", "shape"), [("conv1d", (2, 4, 5)), ("conv2d", (4, 5, 6))])
def test_a_permuted_signal_or_lone_image_gives_a_contiguous_result(name, shape, random):
    channels = int(name == "conv1d")
    image = random(*shape).movedim(channels, -1).contiguous().movedim(-1, channels)
    weight = random(3, 4, *[2] * (2 - channels))
    assert getattr(ours, name)(image, weight).stride() == getattr(F, name)(image, weight).stride()


def test_a_small_network_trains_to_the_same_losses(device):
    def losses(module):
        torch.manual_seed(1)
        images, labels = torch.randn(16, 3, 12, 12, device=device), torch.randint(5, (16,), device=device)
        shapes = (16, 3, 3, 3), (16,), (16, 4, 3, 3), (5, 64)
        first, bias, second, last = parameters = [
            (torch.randn(shape, device=device) / 5).requires_grad_() for shape in shapes
        ]
        optimiser = torch.optim.SGD(parameters, 0.1, momentum=0.9)
        for _ in range(8):
            features = module.conv2d(
                module.conv2d(images, first, bias, padding=1).tanh(), second, stride=2, groups=4
            )
            loss = F.cross_entropy(module.unfold(features.tanh(), 2).mean(2) @ last.T, labels)
            optimiser.zero_grad()
            loss.backward()
            optimiser.step()
            yield loss.item()

    found = list(losses(ours))
    np.testing.assert_allclose(found, list(losses(F)), rtol=1e-4)
    assert found[-1] < 0.9 * found[0]


@pytest.mark.parametrize(
    ("call", "error", "message"),
    [
        (lambda x: ours.unfold(x, 9), ValueError, "kernel_size 9"),
        (lambda x: ours.unfold(x, 2.0), TypeError, "kernel_size"),
        (lambda x: ours.unfold(x, (2,)), ValueError, r"input must have 3 axes.*\(1, 2, 4, 4\)"),
        (lambda x: ours.fold(x[0], 4, 3), ValueError, "multiple of kernel_size's 9 taps"),
        (lambda x: ours.conv2d(x, x.float()), TypeError, "weight .*float64.*float32"),
        (lambda x: ours.conv_transpose2d(x, x), ValueError, "input must have 1 channels"),
        (lambda x: ours.conv_transpose2d(x[:, :1], x, output_padding=1), ValueError, "output_padding"),
        (lambda x: ours.conv_transpose2d(x[:, :1], x, padding="same"), TypeError, "padding takes integers"),
        (lambda x: ours.conv_transpose2d(x[:, :1], x, padding=4), ValueError, "input is too small"),
        (lambda x: ours.conv_transpose2d(x[:, :1], x, x[0, 0, 0]), ValueError, "bias .* 2 channels"),
        (lambda x: ours.conv_transpose2d(x[:, :1], x, groups=2), ValueError, "groups must divide"),
        (lambda x: ours.conv2d(x, x, stride=2, padding="same"), ValueError, "at stride 1"),
        (
            lambda x: numcol.im2col(x, 4, out=torch.empty(1, 32, 1).double()),
            ValueError,
            "image requires grad",
        ),
        (
            lambda x: numcol.conv(x, x, epilogue=lambda value: -value),
            ValueError,
            "no out or epilogue function",
        ),
        (lambda x: numcol.conv(x.detach().numpy(), x), ValueError, "weight requires grad"),
        (lambda x: numcol.conv(x, x, dtype="int32"), ValueError, "dtype must be a float"),
        (lambda x: numcol.Conv(x), ValueError, "weight requires grad"),
    ],
)
def test_what_is_refused(call, error, message):
    with pytest.raises(error, match=message):
        call(torch.ones(1, 2, 4, 4, dtype=torch.float64, requires_grad=True))
