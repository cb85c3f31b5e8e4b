"""The layers in ``networks.toml``, which the benchmarks time too."""

import dataclasses
import math
import re
import tomllib
from pathlib import Path

from tests.support.conv_problems import Problem

NETWORKS = tomllib.loads(Path(__file__).with_name("networks.toml").read_text("utf-8"))
_OPTIONS = {"k": "kernel", "s": "stride", "p": "padding", "d": "dilation"}
_BATCH_ELEMENTS = 1 << 24


def parse(text):
    size, depths, *words = text.split()
    size, (channels, filters) = tuple(map(int, size.split("x"))), map(int, depths.split(">"))
    numbers = {word[0]: [*map(int, re.findall(r"\d+", word))] for word in words}
    (groups,) = numbers.pop("g", [1])
    options = {_OPTIONS[key]: tuple(each * (len(size) // len(each))) for key, each in numbers.items()}
    return Problem(
        "NC" + "DHW"[-len(size) :],
        size,
        channels=channels // groups,
        filters=filters // groups,
        groups=groups,
        **options,
    )


def layers(network):
    return map(parse, NETWORKS[network].split(","))


def products(layer):
    return math.prod(layer.result_shape) * layer.channels * math.prod(layer.kernel)


def cropped(layer, most_products):
    """Along the first axes, so that rows keep their length."""
    for axis, taps in enumerate(layer.kernel):
        while products(layer) > most_products and layer.size[axis] >= 2 * taps + 2:
            size = (*layer.size[:axis], layer.size[axis] // 2, *layer.size[axis + 1 :])
            layer = dataclasses.replace(layer, size=size)
    return layer


def batched(layer, most_images, most_products):
    elements = max(map(math.prod, (layer.image_shape, layer.result_shape)))
    batch = min(most_images, most_products // products(layer), _BATCH_ELEMENTS // elements)
    return dataclasses.replace(layer, batch=max(1, int(batch)))
