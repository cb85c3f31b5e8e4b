"""The derivatives of `reduce_windows`, in terms of a library that differentiates."""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from numcol.core import dtypes
from numcol.core.arguments import as_number, value_of
from numcol.core.layout import PLAIN_LETTERS
from numcol.core.window import explicit_window
from numcol.jit import arithmetic
from numcol.ops.operation import OPERATIONS, Namespace
from numcol.ops.windows.base import MOST_TAPS, OfWindows, Sliding
from numcol.ops.windows.statistic import INDEX, VALUE

DIFFERENTIABLE = "sum", "mean", "min", "max"
_FORWARD, _BACKWARD = "reduce_windows", "reduce_windows_grad"  # by name, since each builds on this module


def check_differentiable(reduce: str) -> None:
    if reduce not in DIFFERENTIABLE:
        raise ValueError(f"reduce={reduce!r} has no gradient. {OfWindows.instead}")


def without_skipped_padding(spec: Any) -> Any:
    """Under `skipna`, padding of NaNs is padding that does not count."""
    is_nan = spec.pad_value is not None and value_of(spec.pad_value) != value_of(spec.pad_value)
    return spec._replace(pad_value=None) if spec.skipna and is_nan else spec


def _flattened(array: Any, start: int) -> Any:
    return array.reshape(*array.shape[:start], math.prod(array.shape[start:]))


def _at_winners(xp: Namespace, spec: Any, image: Any, change: Any) -> Any:
    indices = xp.opaque(
        OPERATIONS[_FORWARD], spec._replace(output=INDEX), dtypes.INT64, xp.stop_gradient(image)
    )
    spatial = [at for at, letter in enumerate(spec.sliding.layout) if letter not in PLAIN_LETTERS]
    last = list(range(-len(spatial), 0))
    pixels, indices = (xp.moveaxis(each, spatial, last) for each in (change, indices))
    pixels = _flattened(pixels, last[0])
    pixels = xp.pad_to(pixels, (*pixels.shape[:-1], pixels.shape[-1] + 1))  # a zero, for no winner
    found = xp.gather(pixels, -1, _flattened(xp.where(indices < 0, pixels.shape[-1] - 1, indices), last[0]))
    return xp.moveaxis(found.reshape(indices.shape), last, spatial)


def linearised(xp: Namespace, spec: Any, image: Any, change: Any) -> Any:
    """How the result changes with the image. A window that has too few taps does not."""
    check_differentiable(spec.reduce)
    if spec.reduce in ("min", "max"):
        return _at_winners(xp, spec, image, change)
    spec, kind = without_skipped_padding(spec), OPERATIONS[_FORWARD]
    spec = spec._replace(pad_value=None if spec.pad_value is None else 0)
    blank, linear = xp.zeros_like(change), spec._replace(skipna=False)
    if not spec.skipna:
        return xp.where(xp.isnan(xp.apply(kind, spec, blank)), 0, xp.apply(kind, linear, change))
    skipped = xp.isnan(image)
    lacking = xp.isnan(xp.apply(kind, spec, xp.where(skipped, math.nan, blank)))
    total = xp.apply(kind, linear, xp.where(skipped, 0, change))
    if spec.reduce == "mean":  # so far of all taps, so divide by the fraction of them that count
        ones = linear._replace(pad_value=None if spec.pad_value is None else 1)
        total = total / xp.where(lacking, 1, xp.apply(kind, ones, xp.where(skipped, blank, 1)))
    return xp.where(lacking, 0, total)


class Differentiated(OfWindows):
    """The part of `ReduceWindows` that autograd uses."""

    pad: bytes

    @property
    def has_derivative(self) -> bool:
        return self.spec.reduce in DIFFERENTIABLE and self.spec.output == VALUE

    def explicit(self, xp: Namespace, image: Any) -> tuple[Any, Any]:
        """The spec in an operator's terms, and the image."""
        spec, pad = self.spec, np.frombuffer(self.pad, self.inputs[0].dtype).item()
        explicit = spec._replace(
            sliding=Sliding(*explicit_window(self.dims), self.layout, spec.sliding.pad_mode),
            pad_value=None if spec.pad_value is None else as_number("pad_value", pad),
            min_count=min(spec.min_count, MOST_TAPS + 1),
        )
        return explicit, xp.padded_for(image, spec.sliding.padding, self.layout, self.dims)

    def differentiable(self, xp: Namespace, *inputs: Any) -> Any:
        spec, image = self.explicit(xp, *inputs)
        if self.dtype == self.inputs[0].dtype:
            return xp.apply(type(self), spec, image)
        common = arithmetic.promote(self.inputs[0].dtype, self.dtype)
        return xp.astype(xp.apply(type(self), spec, xp.astype(image, common)), self.dtype)

    @classmethod
    def inputs_to_keep(cls, spec: Any) -> int:
        return int(spec.skipna or spec.reduce in ("min", "max"))

    @staticmethod
    def adjoint(xp: Namespace, spec: Any, grad: Any, inputs: Sequence[Any], needed: Sequence[bool]) -> Any:
        (image,) = inputs
        if not Differentiated.inputs_to_keep(spec):  # only its shape matters
            image = xp.placeholder(image.shape, grad)
        return [xp.apply(OPERATIONS[_BACKWARD], spec, grad, image)]

    @classmethod
    def tangent(cls, xp: Namespace, spec: Any, inputs: Sequence[Any], tangents: Sequence[Any]) -> Any:
        return linearised(xp, spec, *inputs, *tangents)
