"""im2col and col2im with `at`, in NumPy with no code of numcol's; and random calls, checked by them."""

import math

import numpy as np

import numcol
from tests.support import reference
from tests.support.cases import assert_same_values, whole_numbers

MODES = "constant", "edge", "reflect", "symmetric", "wrap"


def shown(positions, size, mode):
    """The pixels at positions, which may be Python's integers of any size; -1 in constant padding."""
    if mode in ("constant", "edge"):
        nearest = np.minimum(np.maximum(positions, 0), size - 1)
        return (nearest if mode == "edge" else np.where(nearest == positions, nearest, -1)).astype(np.int64)
    there = np.arange(size)
    cycle = np.concatenate(
        [there, {"wrap": there[:0], "symmetric": there[::-1], "reflect": there[-2:0:-1]}[mode]]
    )
    return cycle[(positions % len(cycle)).astype(np.int64)]


class Arrangement(reference.Arrangement):
    """Its windows are those of one axis."""

    def __init__(self, shape, kernel_size, *, at, layout, order=None, **options):
        super().__init__(
            shape, kernel_size, layout=layout, order=order and order.replace("*L", "L"), **options
        )
        at = np.asarray(at)
        self._at = (
            at if abs(at.astype(float)).max(initial=0) < 2**62 and at.dtype.kind == "i" else at.astype(object)
        )
        self.windows = (at.shape[-2],) + (1,) * (len(self.axes) - 1)

    def slide(self, pixels, pad_value):
        rank, inside, index = len(self.axes), True, []
        at = np.broadcast_to(self._at, (self.plain[0], *self._at.shape[-2:]))
        for number, (axis, mode) in enumerate(
            zip(self.axes, reference.modes(self.pad_mode, rank), strict=True)
        ):
            taps = np.arange(axis.kernel)[:: -1 if self.flip else 1] * axis.dilation
            own = shown(at[:, None, :, number] + taps[:, None], axis.size, mode)
            shape = len(at), 1, 1, *(axis.kernel if other == number else 1 for other in range(rank))
            index.append(own.reshape(shape + self.windows))
            inside = inside & (index[-1] >= 0)
        plain = np.ix_(*map(range, self.plain), *[[0]] * 2 * rank)[:3]
        spare = (
            np.pad(pixels, [(0, 0)] * 3 + [(0, size == 0) for size in self.sizes])
            if 0 in self.sizes
            else pixels
        )
        return np.where(inside, spare[(*plain, *index)], np.array(pad_value).astype(pixels.dtype))


def im2col(image, kernel_size, **options):
    return reference.fast_im2col(image, kernel_size, arrangement=Arrangement, **options)


def col2im(cols, image_shape, kernel_size, **options):
    """In float64, or complex128."""
    return reference.fast_col2im(cols, image_shape, kernel_size, arrangement=Arrangement, **options)


def _order(rng, layout):
    letters = [letter for letter in "NGC" if letter in layout or rng.random() < 0.1] + ["K", "L"]
    words = ["*" * int(letter in "KL" and rng.random() < 0.4) + letter for letter in rng.permutation(letters)]
    start = rng.integers(len(words))
    merged = " ".join(words[start : start + 2]).replace("*", "")
    return " ".join([*words[:start], f"({merged})", *words[start + 2 :]] if rng.random() < 0.5 else words)


def draw(rng, rank, pixels, entries):
    """An image's shape, and the options that both functions take. Both counts are roughly the most."""
    plain = {
        letter: int(rng.choice([1, 2, 3, 4, 5, 16]))
        for letter in "NGC"
        if rng.random() < (0.15 if letter == "G" else 0.5)
    }
    while math.prod(plain.values()) ** 2 > min(pixels, entries):
        plain[max(plain, key=plain.get)] //= 2
    side = (pixels / math.prod(plain.values())) ** (1 / rank)
    sizes = [max(1, round(side * rng.uniform(0.2, 1.3))) for _ in range(rank)]
    widest = (entries / math.prod(plain.values())) ** (1 / rank) / 2 ** rng.uniform(
        0, math.log2(entries) / rank / 1.5
    )
    kernel = tuple(int(rng.integers(1, max(2, min(widest, 2 * size)) + 1)) for size in sizes)
    dilation = tuple(int(rng.choice([1, 1, 2, 3, 40])) for _ in sizes) if rng.random() < 0.3 else (1,) * rank

    spatial = "ABEDHW"[-rank:]
    layout = "".join(plain) + spatial
    if rng.random() < 0.5:
        layout = "N" * ("N" in plain) + spatial + "".join(plain).replace("N", "")
    if rng.random() < 0.1:
        layout = "".join(rng.permutation(list(layout)))
    spatial = [letter for letter in layout if letter not in plain]
    shape = tuple((plain | dict(zip(spatial, sizes, strict=True)))[letter] for letter in layout)

    count = int(rng.integers(1, 2 + entries // math.prod([*kernel, *plain.values()])))
    lists = (plain["N"],) if "N" in plain and rng.random() < 0.5 else ()
    spans, margin = np.multiply(kernel, dilation), rng.choice([0, 1, 1, 5])
    at = rng.integers(-margin * spans, np.maximum(sizes + (2 * margin - 1) * spans, 1), (*lists, count, rank))
    if rng.random() < 0.15:  # a crowd
        at //= 16
    modes = tuple(str(mode) for mode in rng.choice(MODES, rank))
    at = at.astype(rng.choice(["i4", "i8"]))
    return shape, {
        "kernel_size": kernel, "dilation": dilation, "layout": layout, "at": at,
        "order": _order(rng, layout) if rng.random() < 0.7 else None, "flip": bool(rng.random() < 0.2),
        "pad_mode": ("constant", modes[0], modes)[rng.integers(3)],
    }  # fmt: skip


def check(rng, shape, options, backend, dtype="float32", reduction=None):
    """Both functions on whole numbers. `reduction` is 0 for a sum, 1 for a maximum, 2 for a weighted mean."""
    image = whole_numbers(rng, shape, dtype)
    cols = numcol.im2col(image, pad_value=7, backend=backend, **options)
    assert_same_values(cols, im2col(image, pad_value=7, **options))

    weights = rng.integers(0, 4, options["kernel_size"])
    reductions = (
        {},
        {"reduce": "max", "fill_value": -3},
        {"reduce": "mean", "weights": weights, "fill_value": 5},
    )
    extra = reductions[rng.integers(3) if reduction is None else reduction]
    is_summed = dtype != "uint8" and not (dtype == "complex64" and extra is reductions[1])
    cols = whole_numbers(rng, cols.shape, dtype if is_summed else "float32")
    with np.errstate(over="ignore"):
        expected = col2im(cols, shape, **options, **extra).astype(cols.dtype)
    image = numcol.col2im(cols, shape, backend=backend, **options, **extra)
    np.testing.assert_allclose(image, expected, rtol=2 * np.finfo(cols.dtype).eps, strict=True)
