"""map_patches, against a loop over the patches of a padded copy."""

import io
import itertools
import sys
import tracemalloc

import numpy as np
import pytest

from numcol import Window, map_patches
from numcol.tiling import progress, recipe, site
from tests.support import reference
from tests.support.cases import draw_pad_mode, pick


def identity(batch):
    return batch


def by_loops(func, image, window, pad_mode, weights, scale=1):
    """For (N, C, *pixels), with a function that keeps the channels."""
    pads, counts = window.pads(image.shape[2:]), window.output_size(image.shape[2:])
    padded = reference.padded(image.astype(float), pads, pad_mode)
    sums = np.zeros((*image.shape[:2], *(scale * size for size in padded.shape[2:])))
    shares = np.zeros(sums.shape[2:])
    for corner in itertools.product(*map(range, counts)):
        axes = list(zip(corner, window.kernel_size, window.stride, window.dilation, strict=True))
        taken, put = (
            tuple(slice(at * s * f, at * s * f + (k * f - 1) * d + 1, d) for at, k, s, d in axes)
            for f in (1, scale)
        )
        sums[(..., *put)] += weights * func(padded[(..., *taken)])
        shares[put] += weights
    inside = [
        slice(scale * before, scale * (before + size))
        for (before, _), size in zip(pads, image.shape[2:], strict=True)
    ]
    return (sums / np.where(shares == 0, 1, shares))[(..., *inside)]


def patches_on_image(window, sizes):
    steps = window.kernel_size, window.stride, window.dilation, window.pads(sizes), window.output_size(sizes)
    return np.prod([
        sum(-(kernel - 1) * dilation <= at * stride - before < size for at in range(count))
        for size, kernel, stride, dilation, (before, _), count in zip(sizes, *steps, strict=True)
    ])  # fmt: skip


def random_case(rng, longest):
    rank, scale = pick(rng, [1, 2, 2, 3]), pick(rng, [1, 1, 2])
    size = tuple(int(rng.integers(1, longest // rank + 2)) for _ in range(rank))
    kernel, stride = (tuple(int(rng.integers(1, most)) for _ in size) for most in (6, 5))
    dilation = tuple(pick(rng, [1, 1, 2]) if scale == 1 else 1 for _ in size)
    wide = tuple((int(rng.integers(7)), k * d) for k, d in zip(kernel, dilation, strict=True))
    window = Window(
        kernel, stride=stride, dilation=dilation, padding=pick(rng, ["cover", "cover", "same", wide])
    )
    return (pick(rng, [1, 3]), pick(rng, [1, 2]), *size), window, scale


@pytest.mark.parametrize("least_run", [1, 1000], ids=["large", "small"])
def test_random_geometries(least_run, backend, simulated, rng, monkeypatch):
    monkeypatch.setattr(recipe, "_LEAST_RUN", least_run)
    for _ in range(1 if simulated else 50):
        shape, window, scale = random_case(rng, 4 if simulated else 30)
        image, rank = rng.random(shape, np.float32), len(shape) - 2
        pad_mode = draw_pad_mode(rng, rank, 0)
        taps = tuple(scale * size for size in window.kernel_size)
        hann = np.prod(np.meshgrid(*(np.hanning(size + 2)[1:-1] for size in taps), indexing="ij"), 0)
        given, weights = pick(rng, [(None, 1), ("hann", hann), [0.1 + rng.random(taps)] * 2])
        letters = "NC" + "DHW"[-rank:]
        layout = pick(
            rng, [letters, "N" + letters[2:] + "C", "".join(rng.permutation(["N", "C"])) + letters[2:]]
        )
        patch, most, sizes = layout.replace("N", ""), pick(rng, [None, 1, 3, 10]), []

        def func(batch, scale=scale, rank=rank):
            for axis in range(-rank, 0):
                batch = np.flip(batch, axis).repeat(scale, axis)
            return batch * batch

        def in_layout(batch, func=func, patch=patch, sizes=sizes):
            sizes.append(len(batch))
            return np.moveaxis(func(np.moveaxis(batch, 1 + patch.index("C"), 1)), 1, 1 + patch.index("C"))

        result = map_patches(
            in_layout, np.einsum(f"{letters}->{layout}", image), window, layout=layout, pad_mode=pad_mode,
            weights=given, batch_size=most, backend=backend,
        )  # fmt: skip
        expected = by_loops(func, image, window, pad_mode, weights, scale)
        np.testing.assert_allclose(
            np.einsum(f"{layout}->{letters}", result), expected, 2e-5, 1e-7, err_msg=str(window)
        )
        assert sum(sizes) == max(1, shape[0] * patches_on_image(window, shape[2:]))
        assert max(sizes) <= (most or np.inf)


@pytest.mark.parametrize("weights", [None, "hann", "gaussian", "array"])
@pytest.mark.parametrize(
    ("shape", "kernel", "options"),
    [
        ((844, 1280), (256, 256), {"stride": 128}),
        ((4, 4, 3), (2, 2, 1), {}),
        ((5, 3), (16, 16), {}),
        ((37, 41, 1), (8, 8), {"layout": "HWC", "stride": 5, "batch_size": 3}),
        ((2, 9, 3, 2), (4,), {"layout": "GWNC", "stride": 3}),
    ],
)
def test_the_identity_gives_the_image_back(shape, kernel, options, weights, compiled_backend, rng):
    image, weights = (
        1 + rng.random(shape, np.float32),
        0.1 + rng.random(kernel) if weights == "array" else weights,
    )
    result = map_patches(identity, image, kernel, weights=weights, backend=compiled_backend, **options)
    np.testing.assert_allclose(result, image, rtol=1e-6, strict=True)


@pytest.mark.parametrize("pad_mode", ["reflect", "wrap", "constant"])
@pytest.mark.parametrize("stride", [2, 7, 10**9 - 3])
def test_patches_wholly_in_the_padding_are_never_cut(stride, pad_mode, compiled_backend, rng):
    image, sizes = 1 + rng.random((9, 12), np.float32), []
    result = map_patches(
        lambda batch: sizes.append(len(batch)) or batch.repeat(2, 1), image, 4, stride=stride, padding=10**9,
        pad_mode=pad_mode, out=np.full((18, 12), 7, np.float32), backend=compiled_backend,
    )  # fmt: skip
    down, across = ((np.arange(size) + 10**9) % stride < 4 for size in image.shape)
    np.testing.assert_allclose(result, (image * np.outer(down, across)).repeat(2, 0), 1e-6)
    starts = [sum((start + 10**9) % stride == 0 for start in range(-3, size)) for size in image.shape]
    assert sum(sizes) == np.prod(starts)


def test_no_patch_may_touch_the_image():
    result = map_patches(lambda batch: batch[..., None] + 1, np.ones((3, 3)), 2, stride=100, padding=50)
    np.testing.assert_array_equal(result, np.zeros((3, 3, 1)), strict=True)


def test_a_window_larger_than_the_image_is_one_patch():
    seen = []
    map_patches(lambda batch: seen.append(batch) or batch, np.float32([1, 2, 3]), 7)
    assert [batch.tolist() for batch in seen] == [[[1, 2, 3, 2, 1, 2, 3]]]


@pytest.mark.parametrize(
    ("dtype", "size", "kernel"), [("float16", (130,) * 3, (128,) * 3), ("uint8", (50, 61), (16, 16))]
)
def test_narrow_dtypes_come_back_exactly(dtype, size, kernel, compiled_backend, rng):
    image = rng.integers(0, 256, size).astype(dtype)
    result = map_patches(identity, image, kernel, weights="gaussian", backend=compiled_backend)
    np.testing.assert_array_equal(result, image, strict=True)


@pytest.mark.parametrize("batch_size", [None, 3])
@pytest.mark.parametrize(
    ("dtype", "value"), [("float32", -1.7e38), ("int64", 2**53 + 1), ("uint64", 2**64 - 1)]
)
def test_a_sum_may_exceed_what_its_dtype_holds(dtype, value, batch_size, backend):
    image = np.full((8, 8), value, dtype)
    result = map_patches(identity, image, 4, stride=1, batch_size=batch_size, backend=backend)
    np.testing.assert_array_equal(result, image, strict=True)


@pytest.mark.parametrize("weights", [None, "gaussian", "array"])
@pytest.mark.parametrize(("kernel", "stride"), [(6, 1), (48, 20)], ids=["small", "large"])
@pytest.mark.parametrize("dtype", ["float32", "float64"])
def test_the_ends_of_the_range_among_ordinary_numbers(dtype, kernel, stride, weights, compiled_backend, rng):
    """They first appear in a late batch."""
    image, weights = (
        1 + rng.random((150, 70)).astype(dtype),
        9 + rng.random((kernel,) * 2) if weights == "array" else weights,
    )
    image[100:, :30], image[110:, 40:] = np.finfo(dtype).min, np.finfo(dtype).max
    image[140, 33:36] = np.inf, -np.inf, np.nan
    options = {"stride": stride, "weights": weights, "batch_size": 400 // kernel, "backend": compiled_backend}
    result = map_patches(identity, image, kernel, **options)
    np.testing.assert_allclose(result, image, 16 * np.finfo(dtype).eps, strict=True)


def test_tiny_numbers_and_deep_overlaps_come_back(compiled_backend):
    for value, kernel in (1e-44, 4), (0.3, 64):
        image = np.full((130, 130), value, np.float32)
        result = map_patches(identity, image, kernel, stride=1, backend=compiled_backend)
        np.testing.assert_array_equal(result, image)


@pytest.mark.parametrize("dtype", ["int64", "uint64", ">i8"])
def test_long_integers_keep_their_last_digits(dtype, compiled_backend, rng):
    limits = np.iinfo(dtype)
    image = rng.integers(limits.min, limits.max, (33, 40), limits.dtype.newbyteorder("="))
    image >>= rng.integers(0, 64, image.shape).astype(image.dtype)
    image[0, :4] = limits.min, limits.max, limits.min + 1, limits.max - 1
    for weights in None, "gaussian", rng.random((6, 6)):
        options = {"stride": 2, "weights": weights, "batch_size": 20, "backend": compiled_backend}
        result = map_patches(lambda batch: batch.astype(dtype), image, 6, **options)
        np.testing.assert_array_equal(result, image)


def test_long_integers_that_disagree_get_their_mean():
    ramp, image = np.array([0, 2, 10, 20]), np.full(8, 2**60 + 1)
    result = map_patches(lambda batch: batch + ramp, image, 4) - image
    assert result.tolist() == [0, 2, 5, 11, 5, 11, 10, 20]
    far = map_patches(lambda batch: batch * np.array([1, 1, -3, -3]), image, 4)
    np.testing.assert_allclose(far, image * [1, 1, -1, -1, -1, -1, -3, -3], 1e-14)


@pytest.mark.parametrize("rim", [np.nan, np.inf])
@pytest.mark.parametrize("kernel", [6, 40])
def test_a_rim_under_zero_weights_does_not_count(kernel, rim, compiled_backend, rng):
    def func(batch):
        return np.pad(batch[:, 1:-1, 1:-1], [(0, 0), (1, 1), (1, 1)], constant_values=rim)

    image, weights = rng.random((50, 61), np.float32), np.pad(np.ones((kernel - 2,) * 2), 1)
    result = map_patches(func, image, kernel, padding=kernel, weights=weights, backend=compiled_backend)
    np.testing.assert_allclose(result, image, 1e-6)
    unpadded = map_patches(func, image, kernel, weights=weights, backend=compiled_backend)
    assert not unpadded[0].any() and not unpadded[:, 0].any()


@pytest.mark.parametrize("ends", [(1e-300, 1e-300), (1e300, 1e300), (1e-80, 1)])
def test_the_size_of_the_weights_does_not_matter(ends, rng):
    image = 1 + rng.random(30, np.float32)
    np.testing.assert_allclose(map_patches(identity, image, 4, weights=np.geomspace(*ends, 4)), image, 1e-6)


def test_a_function_may_return_complex_numbers(compiled_backend, rng):
    image = rng.random((9, 11), np.float32)
    result = map_patches(lambda batch: batch * (1 + 2j), image, 4, weights="hann", backend=compiled_backend)
    np.testing.assert_allclose(result, image * (1 + 2j), 1e-6, strict=True)


def test_channels_and_scale_may_change(rng):
    photo = rng.random((10, 13, 3), np.float32)
    np.testing.assert_allclose(
        map_patches(lambda b: b[..., 1:], photo, 4, layout="HWC"), photo[..., 1:], 1e-6
    )
    added = map_patches(lambda batch: np.stack([batch, -batch], -1), photo[..., 0], 4)
    np.testing.assert_allclose(added, np.stack([photo[..., 0], -photo[..., 0]], -1), 1e-6)
    halved = map_patches(lambda batch: batch[:, ::2, ::2], photo, 4, layout="HWC")
    np.testing.assert_allclose(halved, photo[::2, ::2], 1e-6)
    assert map_patches(lambda batch: batch[:, :1], np.ones((0, 3, 8, 8), np.float32), 4).shape == (0, 1, 8, 8)


@pytest.mark.parametrize("order", "<>")
def test_memory_maps_take_little_heap(order, tmp_path, rng, monkeypatch):
    image, out = (
        np.memmap(tmp_path / name, f"{order}f4", "w+", shape=(4000, 500)) for name in ("image", "out")
    )
    image[:] = rng.random(image.shape)
    map_patches(identity, image[:64], 32, batch_size=8, out=out[:64])  # compiles
    tracemalloc.start()
    try:
        assert map_patches(np.negative, image, 32, batch_size=8, out=out) is out
        assert tracemalloc.get_traced_memory()[1] < image.nbytes / 4
    finally:
        tracemalloc.stop()
    np.testing.assert_array_equal(out, -image)

    monkeypatch.setattr(site, "_MOST_HEAP_BYTES", 0)
    map_patches(
        lambda batch: -batch[:, ::-1], out[:99], (5, 8), stride=5, pad_mode="wrap", batch_size=9, out=out[:99]
    )
    np.testing.assert_allclose(out[95:99], image[[0, 98, 97, 96]], 1e-6)


@pytest.mark.parametrize("library", ["torch", "jax", "cuda torch", "cuda cupy", "cuda jax", "cuda numba"])
def test_a_batch_and_the_result_are_of_the_images_kind(library, request, rng):
    on_gpu, name = library.startswith("cuda"), library.split()[-1]
    if on_gpu:
        request.getfixturevalue("gpu")
    module, values, kinds = (
        pytest.importorskip(name + ".cuda" * (name == "numba")),
        rng.random((70, 45, 3), np.float32),
        set(),
    )
    image, back = {
        "torch": lambda: (
            module.tensor(values, device="cuda" if on_gpu else "cpu"),
            lambda t: t.cpu().numpy(),
        ),
        "jax": lambda: (module.device_put(values, module.devices("gpu" if on_gpu else "cpu")[0]), np.asarray),
        "cupy": lambda: (module.asarray(values), module.asnumpy),
        "numba": lambda: (module.to_device(values), lambda array: array.copy_to_host()),
    }[name]()
    for weights in "hann", 1 + rng.random((16, 16)):
        result = map_patches(
            lambda b: kinds.add(type(b)) or b, image, 16, layout="HWC", weights=weights, batch_size=4
        )
        assert kinds == {type(image), type(result)}
        np.testing.assert_allclose(back(result), values, 1e-6)


class Terminal(io.StringIO):
    def isatty(self):
        return True


@pytest.mark.parametrize(
    ("wanted", "stream", "delay", "shown"),
    [(True, io.StringIO, 60, True), (False, Terminal, 0, False), (None, Terminal, 0, True),
     (None, Terminal, 60, False), (None, io.StringIO, 0, False)],
)  # fmt: skip
def test_the_progress_bar(wanted, stream, delay, shown, monkeypatch):
    monkeypatch.setattr(sys, "stderr", stream())
    monkeypatch.setattr(progress, "_LONG_SECONDS", delay)
    monkeypatch.delitem(sys.modules, "ipykernel", raising=False)
    map_patches(identity, np.ones((8, 8), np.float32), 4, progress=wanted)
    assert ("9/9" in sys.stderr.getvalue()) == shown


def test_an_interrupt_ends_it_at_that_batch():
    calls = []

    def func(batch):
        calls.append(len(batch))
        if len(calls) == 2:
            raise KeyboardInterrupt
        return batch

    with pytest.raises(KeyboardInterrupt):
        map_patches(func, np.ones((1500, 1500), np.float32), 8, stride=1)
    assert len(calls) == 2 and max(calls) * 8 * 8 * 4 <= 8 << 20


@pytest.mark.parametrize(
    ("func", "options", "error", "message"),
    [
        (lambda batch: batch[:1], {}, ValueError, r"\(9, 4, 4\) and returned one of shape \(1, 4, 4\)"),
        (lambda batch: batch.sum((1, 2)), {}, ValueError, r"\(9, 4, 4\) and returned one of shape \(9,\)"),
        (lambda batch: batch[:, :3], {}, ValueError, r"\(9, 3, 4\).*whole factor"),
        (lambda batch: batch[:, ::4], {}, ValueError, "divides the stride"),
        (lambda batch: None, {}, TypeError, "func's result"),
        (lambda batch: batch * 1j, {}, TypeError, "must be complex"),
        ("identity", {}, TypeError, "func must be a function"),
        (identity, {"weights": "box"}, ValueError, "weights"),
        (identity, {"weights": np.ones((3, 3))}, ValueError, r"\(4, 4\); got \(3, 3\)"),
        (identity, {"batch_size": 0}, ValueError, "batch_size"),
        (identity, {"dtype": "float64"}, TypeError, "out must have dtype float64"),
        (lambda batch: batch[..., None], {}, ValueError, r"out must have shape \(8, 8, 1\)"),
    ],
)
def test_what_is_refused_before_anything_is_written(func, options, error, message):
    out = np.full((8, 8), 7, np.float32)
    with pytest.raises(error, match=message):
        map_patches(func, np.ones((8, 8), np.float32), 4, out=out, **options)
    assert (out == 7).all()


def test_a_later_batch_must_be_like_the_first():
    shapes = iter([(3, 4, 4), (3, 8, 8)])
    with pytest.raises(ValueError, match=r"shape \(3, 8, 8\).*shape \(3, 4, 4\)"):
        map_patches(
            lambda batch: np.ones(next(shapes), np.float32), np.ones((8, 8), np.float32), 4, batch_size=3
        )
