"""Every distinct layer of some networks: forward and both gradients.

A sweep takes their true sizes, in batches and in both layouts. Otherwise the largest images are cropped, the
CPU leaves out the largest layers, and only a real GPU takes both layouts: elsewhere the layers alternate.
"""

import math
import os

import pytest

from tests.real_sizes.networks import NETWORKS, batched, cropped, layers, products
from tests.support.conv_problems import Problem
from tests.support.real_sizes.calls import Convolutions, Usage

_QUICK_PRODUCTS, _BATCH_PRODUCTS = 6e7, 2e10
_CPU_PRODUCTS, _CPU_WEIGHTS = 2e8, 2.4e6
_OPERATIONS = "conv", "conv_grad_image", "conv_grad_weight"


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
            layer = batched(layer, 2 if place.backend == "cpu" else 32, _BATCH_PRODUCTS)
        else:
            layer = cropped(layer, _QUICK_PRODUCTS)
            large = products(layer) > _CPU_PRODUCTS or math.prod(layer.weight_shape) > _CPU_WEIGHTS
            if large and place.backend == "cpu":
                continue
        trial = Convolutions(rng, layer, Usage(), place)
        for channels_last in (False, True) if sweeps or place.backend == "cuda" else [number % 2]:
            if channels_last:
                trial.to_channels_last()
            for dtype in dtypes:
                trial.usage = Usage(dtype, operations=_OPERATIONS)
                tally("networks' layers", trial.run())
