"""A `Conv`'s short way for a NumPy image that comes alone."""

import numpy as np
import pytest

import numcol
from numcol.cuda import simulator


@pytest.mark.parametrize("size", [100, 20_000])
def test_it_sees_the_images_form_and_the_backend(monkeypatch, size):
    layer, ramp = numcol.Conv(np.float32([1, 1]), 0.5), np.arange(2 * size, dtype=np.float32)
    images = [
        ramp[:size],
        ramp[size:],
        ramp[::2],
        ramp[:size].astype(">f4"),
        ramp[:size].astype(np.int32),
    ] * 2
    for image, result in zip(images, [*map(layer, images)], strict=True):
        np.testing.assert_array_equal(result, image[1:] + image[:-1] + 0.5)
    monkeypatch.setattr(simulator.BACKEND, "execute", lambda *arguments: 1 / 0)
    with numcol.use_backend("simulator"), pytest.raises(ZeroDivisionError):
        layer(images[0])
