"""The models, from torchvision, MONAI and Transformers, with random weights."""

from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import nn


class Entry(NamedTuple):
    build: Callable[[], nn.Module]
    sample: tuple[int, ...]  # the shape of an input, without the batch


def _torchvision(name: str) -> Entry:
    def build() -> nn.Module:
        import torchvision

        return torchvision.models.get_model(name)

    return Entry(build, (3, 224, 224))


def _unet() -> nn.Module:
    """That of MONAI's tutorials, with instance norm and PReLU."""
    from monai.networks.nets import UNet

    return UNet(3, 1, 2, channels=(16, 32, 64, 128, 256), strides=(2, 2, 2, 2), num_res_units=2)


def _vocoder() -> nn.Module:
    """HiFi-GAN, on 32 frames of a mel spectrogram."""
    from transformers import SpeechT5HifiGan, SpeechT5HifiGanConfig

    return SpeechT5HifiGan(SpeechT5HifiGanConfig(initializer_range=0.03))


MODELS = {
    **{name: _torchvision(name) for name in ("resnet50", "mobilenet_v2", "convnext_tiny", "efficientnet_b0")},
    "unet3d": Entry(_unet, (1, 64, 64, 64)),
    "hifigan": Entry(_vocoder, (32, 80)),
}
_FORMATS = {4: torch.channels_last, 5: torch.channels_last_3d}


def memory_format(name: str) -> torch.memory_format:
    return _FORMATS.get(len(MODELS[name].sample) + 1, torch.contiguous_format)


def build(name: str) -> nn.Module:
    """In float32 on the CPU. Its batch norms have the statistics of its own activations."""
    torch.manual_seed(0)
    model = MODELS[name].build()
    norms = [each for each in model.modules() if isinstance(each, nn.BatchNorm2d)]
    with torch.no_grad():
        for norm in norms:
            norm.momentum = None  # the plain mean over batches
            norm.weight.uniform_(0.2, 0.8)
            norm.bias.normal_(0.3, 0.2)
        for label, parameter in model.named_parameters():
            if label.endswith("layer_scale"):  # which starts too small for a wrong branch to show
                parameter.uniform_(0.1, 0.5)
        if norms:
            model.train()(torch.randn(2, *MODELS[name].sample))
    for norm in norms:
        norm.momentum = 0.1
    return model.eval()


def sample(name: str, batch: int, device: str, dtype: torch.dtype) -> torch.Tensor:
    values = torch.randn(batch, *MODELS[name].sample, device=device, dtype=dtype)
    return values.contiguous(memory_format=memory_format(name))
