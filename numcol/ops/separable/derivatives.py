"""The derivatives of a separable convolution, which is linear in the image and in each axis's filter.

Specs here have their options spelt out for each axis. `kind` is the operation's class.
"""

from typing import Any

from numcol.core.indexmath import CONSTANT, span
from numcol.core.layout import PLAIN_LETTERS
from numcol.core.pad_modes import borders
from numcol.core.window import Shape, per_axis
from numcol.ops.conv.operation import GradImage, GradWeight
from numcol.ops.conv.spec import GradImageSpec, GradWeightSpec, Options, as_options
from numcol.ops.operation import Namespace

_LETTERS = "TABEDHW"


def _with(values: Any, at: int, value: Any) -> Any:
    return *values[:at], value, *values[at + 1 :]


def _along(spec: Any, axes: list[int], padded: bool = True) -> tuple[Options, Shape]:
    """The `conv` that does just these axes' share of the work, and the shape of its weight."""
    given, rank = spec.options, len(spec.lengths)
    modes = per_axis("pad_mode", given.pad_mode, rank)
    entries = [
        (spec.lengths[at] or 1, given.stride[at], given.padding[at] if padded else (0, 0), given.dilation[at])
        if at in axes
        else (1, 1, (0, 0), 1)
        for at in range(rank)
    ]
    # `conv` shares a filter among groups or among channels, not both. So groups count as a spatial axis.
    spatial = iter(zip(entries, modes, strict=True))
    found = [
        ((1, 1, (0, 0), 1), "constant") if letter == "G" else next(spatial)
        for letter in given.layout
        if letter not in "NC"
    ]
    letters = iter(_LETTERS)
    layout = "".join(letter if letter in "NC" else next(letters) for letter in given.layout)
    kernel, stride, padding, dilation = zip(*(entry for entry, _ in found), strict=True)
    options = as_options(
        stride=stride, padding=padding, dilation=dilation, groups=1, layout=layout,
        weight_layout=_LETTERS[: len(found)], pad_mode=tuple(mode for _, mode in found),
        flip=given.flip, compute_dtype=None, fastmath=given.fastmath,
    )  # fmt: skip
    return options, kernel


def _taps(spec: Any, weights: Any, at: int) -> Any:
    return weights[spec.starts[at] : spec.starts[at] + spec.lengths[at]]


def of_image(xp: Namespace, kind: Any, spec: Any, grad: Any, shape: Shape, weights: Any) -> Any:
    options, rank = spec.options, len(spec.lengths)
    axes = zip(spec.lengths, options.dilation, options.padding, strict=True)
    rest = tuple(tuple(span(length or 1, step) - 1 - pad for pad in pads) for length, step, pads in axes)
    mirrors = [
        b != CONSTANT for b, p in zip(borders(options.pad_mode, rank), options.padding, strict=True) if any(p)
    ]
    if set(options.stride) == {1} and min(map(min, rest)) >= 0 and not any(mirrors):
        flipped = options._replace(padding=rest, pad_mode="constant", pad_value=0, flip=not options.flip)
        return xp.apply(kind, spec._replace(options=flipped), grad, xp.conj(weights), None)
    places = [place for place, letter in enumerate(options.layout) if letter not in PLAIN_LETTERS]
    for at, place in enumerate(places):
        if spec.lengths[at] or options.stride[at] > 1 or any(options.padding[at]):
            own, kernel = _along(spec, [at])
            taps = _taps(spec, weights, at) if spec.lengths[at] else xp.ones_like(weights[:1])
            wider = GradImageSpec(_with(tuple(grad.shape), place, shape[place]), own)
            grad = xp.apply(GradImage, wider, grad, taps.reshape(kernel))
    return grad


def of_weights(xp: Namespace, kind: Any, spec: Any, grad: Any, image: Any, weights: Any) -> Any:
    """Each filter's is the weight gradient of a convolution whose image has had all the other filters."""
    filtered, total = [at for at, length in enumerate(spec.lengths) if length], 0
    for at in filtered:
        partial, (own, kernel) = image, _along(spec, list(range(len(spec.lengths))))
        if len(filtered) > 1:
            options = spec.options._replace(stride=_with(spec.options.stride, at, 1))
            others = spec._replace(lengths=_with(spec.lengths, at, 0), options=options)
            partial, (own, kernel) = xp.apply(kind, others, image, weights, None), _along(spec, [at], False)
        taps, start = (
            xp.apply(GradWeight, GradWeightSpec(kernel, own, spec.options.pad_value), grad, partial),
            spec.starts[at],
        )
        total = total + xp.pad_to(xp.cat([xp.zeros_like(weights[:start]), taps.reshape(-1)]), weights.shape)
    return total


def tangent(xp: Namespace, kind: Any, spec: Any, image: Any, weights: Any, *tangents: Any) -> Any:
    """By the product rule."""
    without_pad = spec._replace(options=spec.options._replace(pad_value=0))
    terms = [] if tangents[0] is None else [xp.apply(kind, without_pad, tangents[0], weights, None)]
    if tangents[1] is not None:
        both = xp.cat([weights, tangents[1]])
        for at, start in enumerate(spec.starts):
            if spec.lengths[at]:
                moved = spec._replace(starts=_with(spec.starts, at, start + int(weights.shape[0])))
                terms.append(xp.apply(kind, moved, image, both, None))
    return sum(terms[1:], terms[0])
