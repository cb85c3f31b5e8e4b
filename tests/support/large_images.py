"""Seeded calls at real sizes, and the check of `map_patches` against plain NumPy in float64."""

import itertools
import math
import zlib

import numpy as np

from tests.support import reference
from tests.support.cases import (
    DTYPES,
    Guarded,
    assert_same_values,
    draw_pad_mode,
    pick,
    whole_numbers,
)

LAYOUTS = {1: ("W", "NCW", "WC"), 2: ("HW", "HWC", "CHW", "NCHW", "NHWC"), 3: ("DHW", "NCDHW", "DHWC")}
PATCHES = {1: (100, 512, 4096), 2: (8, 14, 16, 64, 96, 256), 3: (8, 16, 32, 48)}
SIDES = {1: (16000, 44100, 65536), 2: (224, 256, 512, 640), 3: (48, 64)}
MOST_ENTRIES = 4 << 20  # in all the patches of a call


def as_users_have_it(rng, values):
    kind = pick(rng, ["dense", "dense", "sliced and permuted", "broadcast", "misaligned", "big-endian"])
    if kind == "sliced and permuted":
        return Guarded(rng, values, strided=True).array
    if kind == "broadcast":
        return np.broadcast_to(values.take([0], rng.integers(values.ndim)), values.shape)
    if kind == "misaligned":
        return np.frombuffer(b"\0" + values.tobytes(), values.dtype, offset=1).reshape(values.shape)
    if kind == "big-endian" and values.dtype.type.__module__ == "numpy":
        return values.astype(values.dtype.newbyteorder(">"))
    return values


def spatial_axes(layout):
    return [axis for axis, letter in enumerate(layout) if letter not in "NC"]


def draw_call(rng, dtype, kernels, most=MOST_ENTRIES):
    """An image, a kernel size and options. Sides are on a tile's size or just off it."""
    rank = pick(rng, [1, 2, 2, 2, 3])
    while True:
        layout, kernel = pick(rng, LAYOUTS[rank]), pick(rng, kernels[rank])
        stride = pick(rng, [kernel, kernel, max(1, kernel // 2), max(1, 3 * kernel // 4), 1, kernel + 3])
        sizes = {"N": pick(rng, [1, 2, 3]), "C": pick(rng, [1, 3, 3, 4, 5, 17])}
        shape = [sizes.get(letter) or pick(rng, SIDES[rank]) + pick(rng, [-1, 0, 1, 5]) for letter in layout]
        fits = all(shape[axis] >= kernel for axis in spatial_axes(layout))
        if fits and math.prod(shape) * max(1, kernel / stride) ** rank <= most:
            break
    uneven = tuple((int(rng.integers(kernel + 2)), int(rng.integers(kernel + 2))) for _ in range(rank))
    options = {
        "stride": (stride,) * rank,
        "padding": pick(rng, ["cover", "cover", "same", "valid", uneven]),
        "layout": layout,
        "pad_mode": draw_pad_mode(rng, rank, 0),
    }
    return as_users_have_it(rng, whole_numbers(rng, shape, dtype)), (kernel,) * rank, options


def draw_function(rng, layout):
    """With its scale. It only moves a patch's pixels, so it suits every dtype and patches disagree."""
    letters, scale = "N" + layout.replace("N", ""), pick(rng, [1, 1, 2])
    channels = pick(rng, [None, [0], [-1, 0]]) if "C" in letters else None

    def func(batch):
        batch = batch if channels is None else batch.take(channels, letters.index("C"))
        return np.flip(np.roll(batch, 1, spatial_axes(letters)[0]), spatial_axes(letters)).repeat(
            scale, spatial_axes(letters)[-1]
        )

    return func, scale


def draw_weights(rng, taps):
    """As they are passed, and their values."""
    hann = math.prod(np.ix_(*(np.sin(np.pi * np.arange(1, n + 1) / (n + 1)) ** 2 for n in taps)))
    bell = math.prod(np.ix_(*(np.exp(-32 * ((np.arange(n) - (n - 1) / 2) / n) ** 2) for n in taps)))
    holed = rng.random(taps) * (rng.random(taps) < 0.9)
    return pick(rng, [(None, np.ones(taps)), ("hann", hann), ("gaussian", bell), (holed, holed)])


def blended(func, scale, image, kernel, weights, stride, padding, layout, pad_mode):
    """A loop over the patches of a padded copy. The function scales the last spatial axis."""
    letters, axes = "N" + layout.replace("N", ""), spatial_axes("N" + layout.replace("N", ""))
    image = (image if "N" in layout else image[None]).astype(complex if image.dtype.kind == "c" else float)
    pads, scales = [(0, 0)] * image.ndim, [1] * (len(axes) - 1) + [scale]
    for at, axis in enumerate(axes):
        entry = padding if isinstance(padding, str) else padding[at]
        pads[axis] = reference.pads(image.shape[axis], kernel[at], stride[at], 1, entry)
    modes = dict(zip(axes, reference.modes(pad_mode, len(axes)), strict=True))
    padded = reference.padded(image, pads, [modes.get(axis, "constant") for axis in range(image.ndim)])
    sums = np.zeros_like(func(padded))
    shares = np.zeros([size if axis in axes else 1 for axis, size in enumerate(sums.shape)])
    weights = np.expand_dims(weights, [axis for axis in range(len(letters)) if axis not in axes])

    def box(corner, sizes, scales):
        along = {
            a: slice(f * at, f * (at + n)) for a, at, n, f in zip(axes, corner, sizes, scales, strict=True)
        }
        return tuple(along.get(axis, slice(None)) for axis in range(len(letters)))

    starts = (range(0, padded.shape[a] - k + 1, s) for a, k, s in zip(axes, kernel, stride, strict=True))
    for corner in itertools.product(*starts):
        place = box(corner, kernel, scales)
        sums[place] += weights * func(padded[box(corner, kernel, [1] * len(axes))])
        shares[place] += weights
    inside = box([pads[axis][0] for axis in axes], [image.shape[axis] for axis in axes], scales)
    means = (sums / np.where(shares == 0, 1, shares))[inside]
    return means if "N" in layout else means[0]


def assert_rounded_from(result, exact, dtype, note):
    dtype = np.dtype(dtype)
    assert (result.shape, result.dtype) == (exact.shape, dtype), note
    if dtype.kind in "biu":  # a tie may go either way
        assert np.abs(result - exact).max() <= 0.5 + 1e-4, note
    else:
        roundings = 1 if dtype.itemsize < 4 else 32
        assert_same_values(result, exact.astype(dtype), note, roundings)


def check_map_patches(rng, dtype, run):
    image, kernel, options = draw_call(rng, dtype, PATCHES)
    func, scale = draw_function(rng, options["layout"])
    given, weights = draw_weights(rng, (*kernel[:-1], scale * kernel[-1]))
    result = run(func, image, kernel, weights=given, batch_size=pick(rng, [None, None, 16, 50]), **options)
    note = (
        image.shape,
        image.strides,
        kernel,
        options,
        scale,
        given if isinstance(given, str) else type(given),
    )
    assert_rounded_from(result, blended(func, scale, image, kernel, weights, **options), dtype, note)


def for_each_dtype(metafunc, usual):
    metafunc.parametrize("dtype", DTYPES if metafunc.config.getoption("--geometries") else usual)


def generators(request, dtype):
    """A generator of random numbers for each call."""
    many, seed = (request.config.getoption(name) for name in ("--geometries", "--seed"))
    count = -(-many // 100) or (10 if dtype == "float32" else 1)
    return [np.random.default_rng([zlib.crc32(request.node.name.encode()), seed, at]) for at in range(count)]
