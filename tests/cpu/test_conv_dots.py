"""The CPU's dot-product instructions against the reference."""

import numpy as np
import pytest

import numcol
from numcol import host
from numcol.cpu.conv import schemes
from tests.cpu.test_conv_paths import check, layer, tuned

pytestmark = pytest.mark.skipif(not host.IS_X86, reason="needs an x86 processor")
PAIRS = [("int8", "int8"), ("uint8", "int8"), ("int8", "uint8")]


@pytest.fixture(autouse=True)
def _bundled(monkeypatch):
    """One shape of the microkernel is enough, and each is a compile."""
    every = schemes.candidates
    monkeypatch.setattr(schemes, "candidates", lambda plan: [s for s in every(plan) if s.depth > 1][1:2])


@pytest.mark.parametrize(("image", "weight"), PAIRS)
def test_layers(rng, image, weight):
    for channels in 2, 3, 4, 17, 32, 65, 130:
        for operation in "conv", "conv_grad_image":
            with tuned(rng):
                problem = layer(rng, channels=channels, filters=max(channels % 32, 2), pad_mode="constant")
                check(rng, operation, problem, image, weight, "int32")


@pytest.mark.parametrize(("image", "weight"), PAIRS)
def test_extremes_do_not_saturate(rng, image, weight):
    pixels, weights = (
        np.array([[info.min] * 64, [info.max] * 64], info.dtype) for info in map(np.iinfo, (image, weight))
    )
    with tuned(rng):
        result = numcol.conv(pixels[None], weights[:, None], layout="NWC")
    np.testing.assert_array_equal(result[0], pixels.astype(int) @ weights.T.astype(int))
