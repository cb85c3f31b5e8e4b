"""map_patches with every option, as a loop over patches; random calls of it; and a store that keeps count."""

import itertools
import threading
from fractions import Fraction
from typing import NamedTuple

import numpy as np

import numcol
from tests.support import reference
from tests.support.cases import draw_pad_mode, pick


class Counting:
    """A stored array that counts the reads and writes of each chunk, or without chunks of each element."""

    def __init__(self, values, chunks=None):
        self.values, self.shape, self.dtype, self.chunks = values, values.shape, values.dtype, chunks
        counts = [
            -(-size // chunk) for size, chunk in zip(self.shape, chunks or [1] * values.ndim, strict=True)
        ]
        self.reads, self.writes, self.threads = np.zeros(counts, int), np.zeros(counts, int), set()

    def _touched(self, key):
        assert len(key) == len(self.shape)
        assert all(
            0 <= each.start <= each.stop <= size for each, size in zip(key, self.shape, strict=True)
        ), key
        self.threads.add(threading.current_thread())
        chunks = self.chunks or [1] * len(key)
        return tuple(slice(each.start // n, -(-each.stop // n)) for each, n in zip(key, chunks, strict=True))

    def __getitem__(self, key):
        self.reads[self._touched(key)] += 1
        return self.values[key].copy()

    def __setitem__(self, key, values):
        assert (values.dtype, values.shape) == (self.dtype, self.values[key].shape)
        self.writes[self._touched(key)] += 1
        self.values[key] = values


class Call(NamedTuple):
    """On (N, C, *pixels)."""

    image: np.ndarray
    kernel: tuple
    stride: tuple
    padding: object
    pad_mode: object
    halo: tuple
    where: np.ndarray | None
    reduce: str | None
    weights: np.ndarray | None
    scale: int
    crops: bool  # whether the function drops the halo itself
    fill_value: float
    pad_value: float

    def func(self, batch, at):
        """Patches disagree, and depend on their halo and their place."""
        axes = tuple(range(2, batch.ndim))
        made = np.flip(batch, axes) + batch + (at.sum(1) % 5).reshape(-1, *[1] * (batch.ndim - 1))
        made = np.concatenate([made, -made[:, :1]], 1).astype(batch.dtype)
        if self.reduce is None:
            return (made.sum(axes) % 1000).astype(batch.dtype)
        if self.crops:
            return made[(..., *(slice(h, h + k) for h, k in zip(self.halo, self.kernel, strict=True)))]
        return made.repeat(self.scale, -1)

    def starts(self):
        found = []
        for axis, (size, kernel, stride) in enumerate(
            zip(self.image.shape[2:], self.kernel, self.stride, strict=True)
        ):
            if self.padding == "shift":
                found.append([*range(0, size - kernel, stride), max(size - kernel, 0)])
                continue
            entry = self.padding if isinstance(self.padding, str) else self.padding[axis]
            before, after = reference.pads(size, kernel, stride, 1, entry)
            found.append(list(range(-before, size + after - kernel + 1, stride)))
        return found

    def is_run(self, corner):
        sizes, where = self.image.shape[2:], self.where
        cells = [
            [
                cell
                for cell in range(count)
                if Fraction(cell * size, count) < min(at + kernel, size)
                and Fraction((cell + 1) * size, count) > max(at, 0)
            ]
            for at, kernel, size, count in zip(
                corner, self.kernel, sizes, sizes if where is None else where.shape, strict=True
            )
        ]
        return all(cells) and (where is None or where[np.ix_(*cells)].any())

    def places(self):
        """The `at` of every patch that is run, in row-major order."""
        corners = [corner for corner in itertools.product(*self.starts()) if self.is_run(corner)]
        return [
            (n, *np.subtract(corner, self.halo).tolist())
            for n in range(len(self.image))
            for corner in corners
        ]

    def expected(self):
        image, starts, rank = self.image, self.starts(), len(self.kernel)
        margin = [k + h for k, h in zip(self.kernel, self.halo, strict=True)]
        padded = reference.padded(image, [(n, n) for n in margin], self.pad_mode, self.pad_value)
        scales = [1] * (rank - 1) + [self.scale]
        sizes = list(map(len, starts)) if self.reduce is None else np.multiply(image.shape[2:], scales)
        shape = (len(image), image.shape[1] + 1, *sizes)
        values, shares = np.zeros(shape), np.zeros(shape)
        taps = np.multiply(self.kernel, scales)
        distances = sum((2 * index - (n - 1)) ** 2 for index, n in zip(np.indices(taps), taps, strict=True))
        for n, *at in self.places():
            cut = (
                slice(a + m, a + m + k + 2 * h)
                for a, m, k, h in zip(at, margin, self.kernel, self.halo, strict=True)
            )
            made, corner = (
                self.func(padded[(slice(n, n + 1), ..., *cut)], np.array([[n, *at]]))[0],
                np.add(at, self.halo),
            )
            if self.reduce is None:
                window = (n, ..., *(each.index(a) for each, a in zip(starts, corner, strict=True)))
                values[window], shares[window] = made, 1
                continue
            crop, corner = np.multiply(self.halo, scales) * (not self.crops), corner * scales
            low, high = np.maximum(corner, 0), np.minimum(corner + taps, sizes)
            inside, own = (n, ..., *map(slice, low, high)), tuple(map(slice, low - corner, high - corner))
            made = made[(..., *map(slice, crop, crop + taps))][(..., *own)]
            old, share = values[inside], shares[inside]
            if self.reduce == "mean":
                weights = 1 if self.weights is None else self.weights[own]
                old += weights * made
                share += weights
            elif self.reduce == "nearest":
                closeness = np.broadcast_to(1 / (1 + distances[own]), old.shape)
                old[closeness > share] = made[closeness > share]
                share[...] = np.maximum(share, closeness)
            else:
                old[...] = np.where(share, getattr(np, self.reduce + "imum")(old, made), made)
                share[...] = 1
        values = values / np.where(shares, shares, 1) if self.reduce == "mean" else values
        return np.where(shares, values, self.fill_value)


def draw(rng, longest, dtype="float32", ranks=(1, 2, 2, 3), widest=7, **fixed):
    rank = pick(rng, ranks)
    size = [int(rng.integers(1, longest // rank + 2)) for _ in range(rank)]
    kernel = tuple(int(rng.integers(1, widest)) for _ in size)
    stride = tuple(pick(rng, [k, max(k // 2, 1), int(rng.integers(1, k + 1)), k + 2]) for k in kernel)
    wide = tuple((int(rng.integers(7)), k) for k in kernel)
    reduce = fixed.pop("reduce", pick(rng, ["mean", "mean", "mean", "min", "max", "nearest", None]))
    crops = rng.random() < 0.3
    scale = 1 if crops or reduce is None else pick(rng, [1, 1, 2])
    taps = (*kernel[:-1], scale * kernel[-1])
    hann = np.prod(np.meshgrid(*(np.hanning(n + 2)[1:-1] for n in taps), indexing="ij"), 0)
    weights = pick(rng, [None, hann, 0.1 + rng.random(taps), rng.random(taps) * (rng.random(taps) < 0.8)])
    call = Call(
        rng.integers(0, 40, (pick(rng, [1, 1, 3]), pick(rng, [1, 2, 5]), *size)).astype(dtype),
        kernel,
        stride,
        pick(rng, ["cover", "shift", "shift", "same", wide]),
        draw_pad_mode(rng, rank, 0),
        tuple(pick(rng, [0, 1, 3]) for _ in size) if rng.random() < 0.5 else (0,) * rank,
        rng.random(rng.integers(1, 9, rank)) < pick(rng, [0.1, 0.5]) if rng.random() < 0.4 else None,
        reduce,
        weights if reduce == "mean" else None,
        scale,
        crops,
        pick(rng, [0, 0, 77]),
        pick(rng, [0, 3]),
    )
    return call._replace(**fixed), "hann" if call.weights is hann else call.weights


def check(rng, call, weights, kind=lambda values: values, back=np.asarray, stores=False, **more):
    """Runs a call in a random layout. `kind` makes the image from NumPy, and `back` is its inverse."""
    letters = "NC" + "DHW"[-len(call.kernel) :]
    layout = pick(
        rng, [letters, "N" + letters[2:] + "C", "".join(rng.permutation(list(letters[:2]))) + letters[2:]]
    )
    channel, seen = 1 + layout.replace("N", "").index("C"), []

    def func(batch, at):
        seen.append(at)
        made = call.func(np.moveaxis(back(batch), channel, 1), at)
        return made if call.reduce is None else np.moveaxis(made, 1, channel)

    made = "N" + letters[2:] + "C" if call.reduce is None else layout
    expected, finishes = np.einsum(f"{letters}->{made}", call.expected()), rng.random() < 0.3
    if finishes:
        more["finish"] = lambda region: back(region).take(0, made.index("C")) * 2
        expected = expected.take(0, made.index("C")) * 2
    image, out = kind(np.einsum(f"{letters}->{layout}", call.image).copy()), None
    if stores:
        out = Counting(
            np.full(expected.shape, 99, call.image.dtype),
            pick(rng, [None, tuple(rng.integers(1, 9, expected.ndim))]),
        )
    size = pick(rng, [None, 1, 3, 10])
    options = {
        name: getattr(call, name)
        for name in ("stride", "padding", "pad_mode", "pad_value", "halo", "where", "reduce", "fill_value")
    }
    note = str(
        (
            call.image.shape,
            layout,
            call.kernel,
            options,
            type(weights),
            call.scale,
            call.crops,
            size,
            finishes,
        )
    )
    result = numcol.map_patches(
        func,
        image,
        call.kernel,
        layout=layout,
        weights=weights,
        pass_at=True,
        batch_size=size,
        out=out,
        **options,
        **more,
    )
    actual = out.values if stores else back(result)
    assert (actual.shape, actual.dtype) == (expected.shape, call.image.dtype), note
    error = 1 + 1e-4 if actual.dtype.kind in "iu" and call.reduce == "mean" else 1e-4
    np.testing.assert_allclose(actual, expected, 1e-5, error, err_msg=note)
    assert not stores or (out.writes == 1).all(), note
    return image, seen, size, note
