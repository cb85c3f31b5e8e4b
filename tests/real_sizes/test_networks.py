"""Every distinct layer of some networks: forward and both gradients.

A sweep takes their true sizes, in batches and in both layouts. Otherwise the largest images are cropped, the
CPU leaves out the largest layers, and only a real GPU takes both layouts: elsewhere the layers alternate.
"""

import dataclasses
import math
import os
import re
import tomllib
from pathlib import Path

import pytest

from tests.support.conv_problems import Problem
from tests.support.real_sizes.calls import Convolutions, Usage

NETWORKS = tomllib.loads(Path(__file__).with_name("networks.toml").read_text("utf-8"))
_OPTIONS = {"k": "kernel", "s": "stride", "p": "padding", "d": "dilation"}
_QUICK_PRODUCTS, _BATCH_PRODUCTS, _BATCH_ELEMENTS = 6e7, 2e10, 1 << 24
_CPU_PRODUCTS, _CPU_WEIGHTS = 2e8, 2.4e6
_OPERATIONS = "conv", "conv_grad_image", "conv_grad_weight"


def layers(network):
    for text in NETWORKS[network].split(","):
        size, depths, *words = text.split()
        size, (channels, filters) = tuple(map(int, size.split("x"))), map(int, depths.split(">"))
        numbers = {word[0]: [*map(int, re.findall(r"\d+", word))] for word in words}
        (groups,) = numbers.pop("g", [1])
        options = {_OPTIONS[key]: tuple(each * (len(size) // len(each))) for key, each in numbers.items()}
        yield Problem(
            "NC" + "DHW"[-len(size) :],
            size,
            channels=channels // groups,
            filters=filters // groups,
            groups=groups,
            **options,
        )


def _products(layer):
    return math.prod(layer.result_shape) * layer.channels * math.prod(layer.kernel)


def _cropped(layer):
    """Along the first axes, so that rows keep their length."""
    for axis, taps in enumerate(layer.kernel):
        while _products(layer) > _QUICK_PRODUCTS and layer.size[axis] >= 2 * taps + 2:
            size = (*layer.size[:axis], layer.size[axis] // 2, *layer.size[axis + 1 :])
            layer = dataclasses.replace(layer, size=size)
    return layer


def _batched(layer, most):
    elements = max(map(math.prod, (layer.image_shape, layer.result_shape)))
    batch = min(most, _BATCH_PRODUCTS // _products(layer), _BATCH_ELEMENTS // elements)
    return dataclasses.replace(layer, batch=max(1, int(batch)))


def test_the_table():
    assert len(NETWORKS) >= 20
    assert [*layers("ResNeXt-50")][4] == Problem("NCHW", (56, 56), (3, 3), 8, 8, 1, 32, None, (2, 2), (1, 1))


@pytest.mark.parametrize("network", NETWORKS)
@pytest.mark.parametrize("place", ["cpu", "cuda", "planned 9.0", "planned 12.0"], indirect=True)
def test_a_network(network, place, rng, tally, pytestconfig):
    sweeps = pytestconfig.getoption("--sweep")
    dtypes = ["float32"] if place.backend == "cpu" else ["float16", *["float32"] * bool(sweeps)]
    other_half = os.environ.get("NUMCOL_SIMULATE") == "12.0"  # the two planned GPUs complement each other
    for number, layer in enumerate(layers(network), other_half):
        if sweeps or not place.computes:
            layer = _batched(layer, 2 if place.backend == "cpu" else 32)
        else:
            layer = _cropped(layer)
            large = _products(layer) > _CPU_PRODUCTS or math.prod(layer.weight_shape) > _CPU_WEIGHTS
            if large and place.backend == "cpu":
                continue
        trial = Convolutions(rng, layer, Usage(), place)
        for channels_last in (False, True) if sweeps or place.backend == "cuda" else [number % 2]:
            if channels_last:
                trial.to_channels_last()
            for dtype in dtypes:
                trial.usage = Usage(dtype, operations=_OPERATIONS)
                tally("networks' layers", trial.run())
