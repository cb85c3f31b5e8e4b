"""A function on a GPU, with the image there, on the host or in a store."""

import numpy as np
import pytest

from numcol import map_patches
from tests.support import patches
from tests.support.gpu_arrays import LONG
from tests.tiling.test_random_calls import count, shrink  # noqa: F401

pytestmark = pytest.mark.usefixtures("gpu")


@pytest.mark.parametrize("home", ["gpu", "host", "store"])
def test_random_calls(home, library, rng, shrink, count):  # noqa: F811
    like, kinds = library.put(np.zeros(1, np.float32)), set()

    def back(array):
        kinds.add(type(array))
        return array if isinstance(array, np.ndarray) else library.get(array)

    kind = {
        "gpu": library.put,
        "host": np.asarray,
        "store": lambda values: patches.Counting(values, (3,) * values.ndim),
    }[home]
    for _ in range(max(count(100) // 10, 1)):
        shrink()
        call, weights = patches.draw(rng, 40, ranks=(2,))
        patches.check(rng, call, weights, kind, back, home == "store", like=like)
    assert kinds - {np.ndarray} == {type(like)} and (np.ndarray in kinds) == (home == "host")


@pytest.mark.parametrize("own_stream", [False, True])
@pytest.mark.parametrize("stored", [False, True])
def test_copies_wait_for_a_slow_function(own_stream, stored, torch, rng):
    values = rng.random((3000, 4100, 3), np.float32)
    image = patches.Counting(values, (512, 512, 3)) if stored else values[::-1].astype(">f4")[::-1]
    out = patches.Counting(np.zeros_like(values), (512, 512, 3)) if stored else None

    def slow(batch):
        torch.cuda._sleep(LONG // 50)
        return -batch

    options = {"layout": "HWC", "stride": 192, "halo": 8, "weights": "gaussian", "batch_size": 16, "out": out}
    with torch.cuda.stream(torch.cuda.Stream() if own_stream else None):
        result = map_patches(slow, image, 256, like=torch.zeros(1, device="cuda"), **options)
    np.testing.assert_allclose(out.values if stored else result, -values, 2e-6)


@pytest.mark.parametrize("backend", ["auto", "cpu"])
def test_an_image_on_a_gpu_may_have_its_function_on_the_host(backend, torch, rng):
    image, operand = torch.rand(300, 200, device="cuda"), rng.random((300, 200), np.float32)
    for like, func in (operand, np.add), (None, torch.add):
        options = {"operands": [operand], "like": like, "batch_size": 5, "backend": backend}
        result = map_patches(func, image, 64, finish=lambda region: -region, **options)
        torch.testing.assert_close(result, -image - torch.from_numpy(operand).cuda())


@pytest.mark.parametrize("dtype", ["float32", "float16", "bfloat16"])
@pytest.mark.parametrize("channels_last", [False, True])
def test_many_classes_of_a_scan(dtype, channels_last, torch, rng):
    image = torch.rand(1, 1, 100, 130, 150, device="cuda").to(getattr(torch, dtype))
    scale = torch.linspace(-1, 1, 13, device="cuda").to(image.dtype).reshape(13, 1, 1, 1)
    layout, expected = "NCDHW", image * scale
    if channels_last:
        layout, image, scale, expected = (
            "NDHWC",
            image.movedim(1, -1),
            scale.flatten(),
            expected.movedim(1, -1),
        )
    for weights in None, "gaussian", 0.001 + rng.random((48,) * 3):
        result = map_patches(
            lambda b: b * scale, image, 48, layout=layout, padding="shift", weights=weights, batch_size=4
        )
        torch.testing.assert_close(result, expected)
