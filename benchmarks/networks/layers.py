"""The convolutions of two networks on 224x224 images, and how often each distinct one occurs.

ResNet-50 is from He et al. (2016), with the stride on the 3x3 layers as in torchvision. MobileNetV2 is from
Sandler et al. (2018), at width 1.
"""

import collections
from collections.abc import Iterator

from benchmarks.conv.layers import Layer

Convolution = tuple[int, int, int, int, int, int]  # channels, filters, size, kernel, stride, groups


def _resnet50() -> Iterator[Convolution]:
    yield 3, 64, 224, 7, 2, 1
    channels, size = 64, 56
    for width, blocks, first_stride in (64, 3, 1), (128, 4, 2), (256, 6, 2), (512, 3, 2):
        yield channels, 4 * width, size, 1, first_stride, 1  # the shortcut
        for stride in [first_stride] + [1] * (blocks - 1):
            yield channels, width, size, 1, 1, 1
            yield width, width, size, 3, stride, 1
            channels, size = 4 * width, size // stride
            yield width, channels, size, 1, 1, 1


def _mobilenet_v2() -> Iterator[Convolution]:
    yield 3, 32, 224, 3, 2, 1
    channels, size = 32, 112
    stages = (16, 1, 1), (24, 2, 2), (32, 3, 2), (64, 4, 2), (96, 3, 1), (160, 3, 2), (320, 1, 1)
    for stage, (filters, blocks, first_stride) in enumerate(stages):
        for stride in [first_stride] + [1] * (blocks - 1):
            wide = 6 * channels if stage else channels
            if stage:
                yield channels, wide, size, 1, 1, 1
            yield wide, wide, size, 3, stride, wide
            channels, size = filters, size // stride
            yield wide, channels, size, 1, 1, 1
    yield channels, 1280, size, 1, 1, 1


_NETWORKS = {"resnet50": _resnet50, "mobilenet_v2": _mobilenet_v2}
NAMES = tuple(_NETWORKS)
BATCHES = {"cpu": {"single": 1, "many": 32}, "cuda": {"single": 1, "many": 128}}


def counted(network: str, batch: int) -> dict[Layer, int]:
    def layer(channels: int, filters: int, size: int, kernel: int, stride: int, groups: int) -> Layer:
        name = f"{channels}>{filters} @{size} {'d' if groups > 1 else 'k'}{kernel}/{stride}"
        return Layer(name, batch, channels, filters, (size, size), kernel, stride, groups)

    return collections.Counter(layer(*convolution) for convolution in _NETWORKS[network]())
