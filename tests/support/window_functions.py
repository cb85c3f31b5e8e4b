"""Functions of a window as users write them, and what plain Python makes of them."""

import collections
import math
import warnings

import numba
import numpy as np
from numpy.lib.stride_tricks import sliding_window_view

import numcol


def in_python(func, images, kernel, operands=()):
    """For each number that `func` returns, an array of objects: its value in each window."""
    views = [sliding_window_view(image, kernel) for image in images]
    shape = views[0].shape[: len(kernel)]
    with warnings.catch_warnings(action="ignore"):
        found = [
            func(
                *(view[at] for view in views),
                *(np.broadcast_to(each, shape)[at] if np.ndim(each) else each for each in operands),
            )
            for at in np.ndindex(shape)
        ]
    columns = zip(*found, strict=True) if isinstance(found[0], tuple) else [found]
    return [
        np.array(
            [each[()] if np.shape(each) == () and type(each) is np.ndarray else each for each in column],
            object,
        ).reshape(shape)
        for column in columns
    ]


def python_dtype(values, image):
    """Python's floats count as float32 beside a float32, and no result has fewer bits than that."""
    dtype = np.result_type(*{type(each): each for each in values.flat}.values())
    is_weak = all(type(each) in (int, float, bool) for each in values.flat)
    single = dtype == np.float16 or (is_weak and dtype.kind == "f" and image.dtype == np.float32)
    return np.dtype(np.float32) if single else dtype


def check(func, image, kernel, operands=(), backend="cpu", may_widen=False):
    """`may_widen`: a variable has two types, of which these windows might show only the narrower."""
    images = image if isinstance(image, tuple) else (image,)
    expected = in_python(func, images, kernel, operands)
    result = numcol.map_windows(func, image, kernel, operands=operands, backend=backend)
    for actual, values in zip(result if isinstance(result, tuple) else [result], expected, strict=True):
        dtype = python_dtype(values, images[0])
        assert actual.dtype == dtype or (may_widen and np.can_cast(dtype, actual.dtype, "same_kind"))
        if actual.dtype.kind != "f":
            assert actual.tolist() == values.tolist()
            continue
        exact, kinds = (
            values.astype(float),
            {*map(type, values.flat), actual.dtype.type, images[0].dtype.type},
        )
        error = 2e-3 if np.float16 in kinds else 2e-5 if np.float32 in kinds else 1e-12
        scale = np.abs(exact[np.isfinite(exact)]).max(initial=0)
        np.testing.assert_allclose(actual, exact, error, error * min(scale, 1))


def draw_image(rng, shape, dtype, wild=False):
    """Few distinct values, so there are ties. If `wild`, the dtype's extremes are among them."""
    dtype = np.dtype(dtype)
    if dtype.kind == "b":
        return rng.random(shape) < 0.4
    values = rng.integers(0 if dtype.kind == "u" else -8, 13, shape).astype(dtype)
    if dtype.kind == "f":
        values /= 4
    if wild:
        info = None if dtype.kind == "f" else np.iinfo(dtype)
        extremes = [info.min, info.max, info.max - 1] if info else [np.nan, np.inf, -np.inf, -0.0]
        for extreme in np.array(extremes, dtype):
            values[rng.random(shape) < (0.1 if info else 1 / values.size)] = extreme
    return values


def centre(w):
    return w[w.shape[0] // 2, w.shape[1] // 2]


# Filters, for any window of two axes and at least 3x3.


def local_range(w):
    low = high = w[0, 0]
    for value in w.flat:
        if value < low:
            low = value
        elif value > high:
            high = value
    return high - low


def sigma_filter(w):
    middle, total, count = centre(w), 0.0, 0
    for i in range(w.shape[0]):
        for j in range(w.shape[1]):
            if abs(w[i, j] - middle) <= 2:
                total += w[i, j]
                count += 1
    return total / count if count else 0.0


def sigma_filter_in_numpy(w):
    near = np.abs(w - centre(w)) <= 2
    return np.where(near, w, 0).sum() / near.sum()


SPATIAL = np.exp(-np.add.outer(*[np.arange(-16, 17) ** 2] * 2) / 50).astype(np.float32)
RANGE_SIGMA = 3.0


def bilateral(w):
    total = weights = 0.0
    for i, row in enumerate(w):
        for j, value in enumerate(row):
            gap = (value - centre(w)) / RANGE_SIGMA
            weight = SPATIAL[i + 16 - len(w) // 2, j + 16 - len(row) // 2] * math.exp(-0.5 * gap * gap)
            total += weight * value
            weights += weight
    return total / weights


def bilateral_in_numpy(w):
    weights = SPATIAL[: w.shape[0], : w.shape[1]] * np.exp(-(((w - centre(w)) / RANGE_SIGMA) ** 2))
    return (weights * w).sum() / weights.sum()


RING = (0, 0), (0, 1), (0, 2), (1, 2), (2, 2), (2, 1), (2, 0), (1, 0)


def binary_pattern(w):
    code = 0
    for bit, (i, j) in enumerate(RING):
        if w[i, j] >= w[1, 1]:
            code |= 1 << bit
    return np.uint8(code)


def census(w):
    return sum(2 ** (k % 20) * (value > centre(w)) for k, value in enumerate(w.flat))


def hillshade(w, azimuth=5.5, *, altitude=0.8):
    z = w.astype(np.float64)
    dx = ((z[0, 2] + 2 * z[1, 2] + z[2, 2]) - (z[0, 0] + 2 * z[1, 0] + z[2, 0])) / 8
    dy = ((z[2, 0] + 2 * z[2, 1] + z[2, 2]) - (z[0, 0] + 2 * z[0, 1] + z[0, 2])) / 8
    slope, aspect = math.atan(math.hypot(dx, dy)), math.atan2(dy, -dx)
    shade = math.sin(altitude) * math.cos(slope) + math.cos(altitude) * math.sin(slope) * math.cos(
        azimuth - aspect
    )
    return math.degrees(slope), max(0.0, shade)


def life(w):
    neighbours = w.sum() - centre(w)
    return neighbours == 3 or (centre(w) != 0 and neighbours in (2, 3))


def kuwahara(w):
    r, c = w.shape[0] // 2, w.shape[1] // 2
    best, mean = np.inf, 0.0
    for quadrant in w[: r + 1, : c + 1], w[: r + 1, c:], w[r:, : c + 1], w[r:, c:]:
        if (spread := np.ptp(quadrant)) < best:
            best, mean = spread, quadrant.mean()
    return mean


def kuwahara_in_one_line(w):
    return min((w[i : i + 2, j : j + 2] for i in (0, 1) for j in (0, 1)), key=lambda q: q.var()).mean()


SOBEL = np.array([[-1, 0, 1], [-2, 0, 2], [-1, 0, 1]], np.int8)


def sobel(w):
    return np.hypot((w[:3, :3] * SOBEL).sum() * 1.0, np.sum(w[:3, :3] * SOBEL.T))


def mode(w):
    best, most = w[0, 0], 0
    for value in w.flat:
        count = np.count_nonzero(w == value)
        if count > most or (count == most and value < best):
            best, most = value, count
    return best


def entropy(w):
    total = 0.0
    for level in range(4):
        share = (w == level).mean()
        if share > 0:
            total -= share * np.log2(share)
    return total


DISK = np.hypot(*np.mgrid[-1:2, -1:2]) <= 1
CORNER = np.s_[:2]


def constant_masks(w):
    return w[:3, :3][DISK].max(), w[[0, 2], [1, -1]].min(), w[CORNER, CORNER].sum()


FILTERS = [
    local_range, sigma_filter, sigma_filter_in_numpy, bilateral, bilateral_in_numpy, binary_pattern, census,
    hillshade, life, kuwahara, kuwahara_in_one_line, sobel, mode, entropy, constant_masks,
]  # fmt: skip


# The language.


def reductions(w):
    return w.sum(), w.min(), w.max(), w.argmin(), np.argmax(w), w.any(), np.all(w), np.median(w)


def moments(w):
    return w.mean(), w.var(), np.std(w, ddof=1), np.median(w[1:, 1:])


def without_nans(w):
    return np.nansum(w), np.nanmean(w), np.nanstd(w, ddof=1), np.nanmin(w), np.nanmax(w[0, :1])


def along_axes(w):
    return w.max(axis=0).min(), w.sum(-1)[1], (w >= w.min(1, keepdims=True)).all(), w[0] @ w[1]


def shapes(w):
    flat = w.reshape(-1)
    return len(w) * w.size + w.ndim, w[-1][0], w.T[1, 2], w[::-1, 1::2][0, -1], flat[4], w[None, ..., 1].max()


def first_above(w):
    for i in range(w.shape[0]):
        for j in range(w.shape[1]):
            if w[i, j] > 2:
                return i * 100 + j
    return -1


def break_and_continue(w):
    count = 0
    for row in w:
        for value in row:
            if value == 1:
                continue
            if value == 2:
                break
            count += 1
        else:
            count += 1000
    return count


def longest_run(w):
    run = longest = 0
    for value in w.flat:
        run = run + 1 if value > 0 else 0
        longest = max(longest, run)
    return longest


def counting_while(w):
    i = found = 0
    while i < w.shape[0] and not w[i, 0] < 0:
        found += int(w[i, 1] > 0)
        i += 1
    return i, found


def collatz(w):
    n, steps = 1 + int(w.argmax()), 0
    while True:
        if n == 1:
            return steps
        n = n // 2 if n % 2 == 0 else 3 * n + 1
        steps += 1


def climb(w):
    i = j = 0
    while True:
        if i + 1 < len(w) and w[i + 1, j] > w[i, j]:
            i += 1
        elif j + 1 < w.shape[1] and w[i, j + 1] >= w[i, j]:
            j += 1
        else:
            break
    return w[i, j]


def varying_range(w):
    total = 0
    for i in range(w[:, 0].argmin(), len(w)):
        for j in range(i, -1, -2):
            total += int(w[i, j % w.shape[1]] > 0)
    return total


def set_in_the_loop(w):
    for k, value in enumerate(w.flat):
        if k == 0 or value > best:  # noqa: F821
            best, place = value, k
    return best, place, k


@numba.njit
def jitted_gap(a, b):
    return a > b


def helpers(w):
    def beats_limit(value, extra=0):
        return jitted_gap(value, limit) + extra

    limit = w[0, 0]
    first = beats_limit(w[1, 1])
    limit = w[2, 2]
    return first, beats_limit(w[1, 1], extra=10)


def comprehensions(w):
    above = [value > w[0, 0] for value in w[1]]
    tops = []
    for row in w:
        tops.append(max(row))
    return sum(above), min(tops), np.array([[w[i, j] for j in range(2)] for i in range(3)]).max(0)[1]


def generators(w):
    middle = centre(w)
    return (
        sum(1 for value in w.flat if value > middle),
        max((value for value in w.flat if value < middle), default=middle),
        any(a < b for a, b in zip(w[0], reversed(w[-1]), strict=True)),
        all(w[index] != 12 for index in np.ndindex(w.shape)),
    )


def sliding_slices(w):
    best = w[0, :2].sum()
    for i in range(len(w)):
        for j in range(w.shape[1] - 1):
            best = max(best, w[i, j : j + 2].sum())
    return best


def sum_of_rows(w):
    total, at = w[0], 1
    while at < len(w):
        total, at = total + w[at], at + 1
    return total.argmax()


TABLE = np.arange(40, dtype=np.int16) ** 2
Limits = collections.namedtuple("Limits", "low high")
LIMITS = Limits(1, 2.5)


def lookups(w):
    k = int(w.argmax())
    i, j = divmod(k, w.shape[1])
    di, dj = RING[k % 8]
    return (
        TABLE[k % 40],
        w[i, j - 1],
        w[min(i + di, len(w) - 1), dj],
        w.flat[-k],
        LIMITS.low < w[0, 0] < LIMITS.high,
    )


def python_and_numpy_integers(w):
    """Only NumPy's wrap round, so what `x - 1` is depends on the branch."""
    x = w[0, 0] if w[1, 1] > 2 else 0
    for value in w.flat:
        x = 5 if value == 2 else x
    return x - 1, x + w[0, 1], 100 // (w[0, 1] if w[2, 2] > 1 else 3)


LANGUAGE = [
    reductions, moments, along_axes, shapes, first_above, break_and_continue, longest_run, counting_while,
    collatz, climb, varying_range, set_in_the_loop, helpers, comprehensions, generators, lookups,
    python_and_numpy_integers, sliding_slices, sum_of_rows, without_nans,
]  # fmt: skip
# A variable of theirs may hold numbers of two types, and so has one that holds both.
WIDENING = {hillshade, sigma_filter, kuwahara, entropy, python_and_numpy_integers}
# With huge values, theirs would be sums that cancel, or would overflow in Python.
NEED_SMALL_VALUES = {hillshade}


def correlation(a, b):
    a, b = a - a.mean(), b - b.mean()
    return (a * b).sum() / np.sqrt((a * a).sum() * (b * b).sum())
