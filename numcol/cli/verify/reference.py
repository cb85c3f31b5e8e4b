"""Samples of each operation's result, from its definition in plain NumPy, with none of the kernels' code.

Arrays are as `Case.flat_view` gives them. An index of -1 stands for padding, or for no window.
"""

import functools
import math
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np

from numcol.cli.verify.cases import Case, Shape

# Turns elements of an input into the float64 numbers that enter the sums.
Read = Callable[[np.ndarray], np.ndarray]
# An index into the result, and what computes the values there.
Part = tuple[Any, Callable[[Read], np.ndarray]]

_SAMPLED_POSITIONS = 4096
_SAMPLED_CHANNELS = 16
_POSITIONS_AT_ONCE = 256


def _coordinates(shape: Shape) -> np.ndarray:
    return np.indices(shape).reshape(len(shape), -1).T


def _pixel_table(case: Case, windows: np.ndarray | None = None) -> np.ndarray:
    """For each of the windows, by default all, and each tap, the pixel under it."""
    windows = np.arange(math.prod(case.windows)) if windows is None else windows
    table = np.zeros((len(windows), 1, 1), np.intp)
    options = map(case.per_axis, (case.kernel, case.padding, case.dilation, case.pad_mode))
    axes = zip(case.corners(windows).T, case.size, *options, strict=True)
    for places, size, taps, padding, dilation, mode in axes:
        origins = np.pad(np.arange(1, size + 1), padding, mode) - 1
        at = origins[places[:, None, None] + np.arange(taps) * dilation]
        table = np.where((table < 0) | (at < 0), -1, table * size + at).reshape(len(windows), -1, 1)
    return table[..., 0]


def _window_table(case: Case) -> np.ndarray:
    """For each pixel and tap, the window that puts the tap there."""
    pixels = _pixel_table(case)
    windows, taps = np.nonzero(pixels >= 0)
    table = np.full((math.prod(case.size), pixels.shape[1]), -1)
    table[pixels[windows, taps], taps] = windows
    return table


def _positions(rng: np.random.Generator, batch: int, size: Shape) -> tuple[np.ndarray, ...]:
    """Indices of images and of positions: a random sample, and the borders of the first and last image."""
    at, count = _coordinates(size), math.prod(size)
    border = np.flatnonzero(((at == 0) | (at == np.subtract(size, 1))).any(axis=1))
    sample = rng.choice(batch * count, min(batch * count, _SAMPLED_POSITIONS), replace=False)
    return np.divmod(np.unique(np.concatenate([sample, border, border + (batch - 1) * count])), count)


def _sample(rng: np.random.Generator, count: int) -> np.ndarray:
    """A random sample of an axis, with both its ends."""
    return np.union1d(rng.choice(count, min(count, _SAMPLED_CHANNELS), replace=False), [0, count - 1])


def _filtered(patches: np.ndarray, weight: np.ndarray, groups: int) -> np.ndarray:
    """(positions, taps, channels) and (filters, taps, channels of a group) to (positions, filters)."""
    pairs = zip(np.split(patches, groups, axis=2), np.split(weight, groups), strict=True)
    return np.hstack([np.tensordot(part, filters, ((1, 2), (1, 2))) for part, filters in pairs])


def positive_sum(window: Any) -> Any:
    """What `map_windows` is given: a loop and a branch."""
    total = 0.0
    for tap in window.flat:
        if tap > 0:
            total += tap
    return total


def _best_taps(case: Case, image: np.ndarray) -> np.ndarray:
    """For each image, window and channel, the first tap with the greatest or the least value."""
    signed = np.pad(image.astype(np.float64) * (1 if case.reduce == "max" else -1), [(0, 0), (0, 1), (0, 0)])
    best = np.full((len(image), math.prod(case.windows), image.shape[2]), -np.inf)
    taps = np.zeros(best.shape, np.int32)
    for tap, pixels in enumerate(_pixel_table(case).T):
        values = signed[:, pixels]
        taps[values > best] = tap
        np.maximum(best, values, out=best)
    return taps


def _of_taps(case: Case, taps: np.ndarray) -> np.ndarray:
    """(positions, taps, channels) to a function of windows' (positions, channels)."""
    if case.operation == "map_windows":
        return np.maximum(taps, 0).sum(axis=1)
    is_summed = case.operation == "reduce_windows_grad" and case.reduce != "mean"
    return getattr(np, "sum" if is_summed else case.reduce)(taps, axis=1)


def _image_parts(case: Case, inputs: list[np.ndarray], rng: np.random.Generator) -> Iterator[Part]:
    """For a result with a batch axis: every channel at each sampled position."""
    source, *weights = inputs
    to_image = case.roles[-1] == "image"
    table = _window_table(case) if to_image else None
    has_winners = case.operation == "reduce_windows_grad" and case.reduce in ("max", "min")
    winners = _best_taps(case, inputs[1]) if has_winners else None
    if to_image and case.convolves:  # filters and channels trade places within each group
        weights = [np.vstack([part.T for part in np.split(weight, case.groups)]) for weight in weights]

    def part(images: np.ndarray, places: np.ndarray) -> Part:
        index = _pixel_table(case, places) if table is None else table[places]
        own_tap = (np.arange(case.taps),) if case.operation == "col2im" else ()
        gathered = source[images[:, None], index, *own_tap]
        gathered[index < 0] = case.pad_value
        if winners is not None:
            gathered[winners[images[:, None], index] != np.arange(case.taps)[:, None]] = 0

        def values(read: Read) -> np.ndarray:
            if case.convolves:
                return _filtered(read(gathered), read(weights[0]), case.groups)
            if case.is_filter:
                factors = case.split(read(weights[0])) if "taps" in case.roles else [read(weights[0])]
                return np.einsum(
                    "ptc,t->pc", read(gathered), functools.reduce(np.multiply.outer, factors).ravel()
                )
            if case.of_windows:
                return _of_taps(case, read(gathered))
            return read(gathered).sum(axis=1) if to_image else read(gathered)

        return (images, places), values

    images, places = _positions(rng, case.shape[0], case.size if to_image else case.windows)
    for start in range(0, len(images), _POSITIONS_AT_ONCE):
        yield part(images[start : start + _POSITIONS_AT_ONCE], places[start : start + _POSITIONS_AT_ONCE])


def _weight_parts(case: Case, inputs: list[np.ndarray], rng: np.random.Generator) -> Iterator[Part]:
    """Every tap of a sample of the filters and of the channels."""
    grad, image = inputs
    table, width = _pixel_table(case), case.shape[1] // case.groups
    filters, channels = _sample(rng, case.filters), _sample(rng, width)
    groups = filters // (case.filters // case.groups)

    def part(group: int) -> Part:
        own = filters[groups == group]

        def values(read: Read) -> np.ndarray:
            left, right = read(grad[:, :, own]), read(image[:, :, group * width + channels])
            taps = [np.tensordot(left[:, at >= 0], right[:, at[at >= 0]], ((0, 1), (0, 1))) for at in table.T]
            return np.stack(taps, axis=1)

        return np.ix_(own, np.arange(table.shape[1]), channels), values

    return map(part, np.unique(groups))


def parts(case: Case, inputs: list[np.ndarray], rng: np.random.Generator) -> Iterator[Part]:
    """The samples to check. They cover the whole of a small result."""
    return (_weight_parts if case.operation == "conv_grad_weight" else _image_parts)(case, inputs, rng)


def longest_sum(case: Case) -> int:
    """The most terms that an element of the result can have."""
    taps = case.taps
    if case.of_windows or case.is_filter:
        return taps
    return {
        "im2col": 1,
        "col2im": taps,
        "conv": taps * case.shape[1] // case.groups,
        "conv_grad_weight": case.shape[0] * math.prod(case.windows),
    }.get(case.operation, taps * case.filters // case.groups)
