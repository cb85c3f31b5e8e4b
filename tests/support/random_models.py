"""Random graphs of layers, pointwise operators and views, with branches that join and values that leave."""

import torch
from torch import nn
from torch.nn import functional as F

UNARY = (
    F.relu,
    F.silu,
    lambda x: x * 0.5 + 0.25,
    lambda x: x.clone().relu_(),
    lambda x: x * x.sigmoid(),
    lambda x: torch.where(x > 0, x, x.tanh()),
    lambda x: x.transpose(2, 3).contiguous().neg().transpose(2, 3),
    lambda x: (x.flatten(2).transpose(1, 2) + 1).transpose(1, 2).reshape(x.shape),
    lambda x: x.contiguous(memory_format=torch.channels_last),
    lambda x: x.flip(3),
    lambda x: x.softmax(1),
    lambda x: x[:, 4:] if x.shape[1] > 4 else x,
    lambda x: x.unflatten(1, (2, -1)).transpose(1, 2).flatten(1, 2),
    lambda x: F.max_pool2d(x, 3, 1, 1),
    lambda x: F.avg_pool2d(x, 3, 1, 1, count_include_pad=False),
    lambda x: x - x.mean((2, 3), keepdim=True),
    lambda x: x - x.mean(1, keepdim=True),
    F.instance_norm,
)
BINARY = (
    lambda x, y: x + y if x.shape == y.shape else x + y[:, :1],
    lambda x, y: x * y[:1, :1, :, :1],
    lambda x, y: x.clone().add_(y[:, -1:]),
    lambda x, y: torch.cat([x, y], 1),
    lambda x, y: torch.cat([x, y, x], 1),
)
ENDINGS = lambda x: x, lambda x: x, lambda x: x.permute(0, 2, 3, 1), lambda x: x[0], torch.flatten


class _ChannelsLast(nn.Sequential):
    def forward(self, x):
        return super().forward(x.permute(0, 2, 3, 1)).permute(0, 3, 1, 2)


class _Scale(nn.Module):
    def __init__(self, shape):
        super().__init__()
        self.scale, self.shift = nn.Parameter(torch.randn(shape)), nn.Parameter(torch.randn(shape))

    def forward(self, x):
        return self.scale * x + self.shift


def _layer(rng, shape):
    channels, filters = shape[1], 4 * int(rng.integers(1, 4))
    makers = (
        lambda: nn.Conv2d(channels, filters, 3, padding=1, bias=rng.random() < 0.5),
        lambda: nn.Conv2d(channels, filters, 1),
        lambda: nn.Conv2d(channels, channels, 3, padding=1, groups=channels, padding_mode="reflect"),
        lambda: nn.ConvTranspose2d(channels, filters, 3, padding=1, groups=2),
        lambda: nn.BatchNorm2d(channels),
        lambda: nn.BatchNorm2d(channels),
        lambda: nn.GroupNorm(2, channels),
        lambda: nn.PReLU(channels),
        lambda: nn.Linear(shape[3], shape[3]),
        lambda: _ChannelsLast(nn.Linear(channels, filters)),
        lambda: _ChannelsLast(nn.LayerNorm(channels)),
        lambda: _Scale([size if rng.random() < 0.4 else 1 for size in shape[1:]]),
    )
    return makers[rng.integers(len(makers))]()


class RandomModel(nn.Module):
    def __init__(self, rng, image, length=12):
        super().__init__()
        self.layers, self.steps, values = nn.ModuleList([nn.Conv2d(image.shape[1], 4, 1)]), [], [image]
        for at in range(length):
            first, second = (max(len(values) - int(rng.geometric(rate)), 0) for rate in (0.85, 0.3))
            if (kind := rng.random()) < 0.45 or not at:
                self.layers.extend([_layer(rng, values[first].shape)] if at else [])
                self.steps.append((len(self.layers) - 1, (first,)))
            else:
                functions, sources = (UNARY, (first,)) if kind < 0.75 else (BINARY, (first, second))
                self.steps.append((functions[rng.integers(len(functions))], sources))
            values.append(self._step(*self.steps[-1], values))
        places = length, *rng.integers(length, size=rng.integers(3)).tolist()
        self.endings = [(ENDINGS[rng.integers(len(ENDINGS))], place) for place in places]

    def _step(self, function, sources, values):
        function = self.layers[function] if isinstance(function, int) else function
        return function(*[values[source] for source in sources])

    def forward(self, image):
        values = [image]
        for function, sources in self.steps:
            values.append(self._step(function, sources, values))
        return [ending(values[place]) for ending, place in self.endings]
