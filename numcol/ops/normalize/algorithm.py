"""The plain loops of means and normalisation. They sum in float64, and take the variance in a second pass."""

import functools
import math
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
from numba.extending import register_jitable

from numcol.jit.arguments import elements_at
from numcol.jit.epilogue import emitting
from numcol.jit.primitives import rename
from numcol.ops.algorithm import LoopNest
from numcol.ops.normalize.plan import MomentsPlan, RowsPlan
from numcol.ops.pointwise.applying import Applied
from numcol.ops.pointwise.plan import nested, size_of


class _Terms(NamedTuple):
    """Where those of one mean lie along an axis."""

    number: int
    first: int
    extents: Any
    steps: Any


@register_jitable
def _term(line: Any, terms: _Terms, flat: int) -> float:
    at = terms.first
    for axis in range(len(terms.extents)):
        at += flat % terms.extents[axis] * terms.steps[axis]
        flat //= terms.extents[axis]
    return np.float64(line[at])


@register_jitable
def _mean(line: Any, terms: _Terms) -> float:
    total = np.float64(0)
    for flat in range(terms.number):
        total += _term(line, terms, flat)
    return total / np.float64(terms.number)


@register_jitable
def _scale(line: Any, terms: _Terms, mean: float, eps: float) -> float:
    total = np.float64(0)
    for flat in range(terms.number):
        deviation = _term(line, terms, flat) - mean
        total += deviation * deviation
    return np.float64(1) / np.float64(math.sqrt(total / np.float64(terms.number) + eps))


def _one_mean(index: Any, source: Any, means: Any, terms: _Terms) -> None:
    means[index] = np.float32(_mean(source[index], terms))


def _both_moments(index: Any, source: Any, means: Any, terms: _Terms, scales: Any, eps: float) -> None:
    mean = _mean(source[index], terms)
    means[index] = np.float32(mean)
    scales[index] = np.float32(_scale(source[index], terms, mean, eps))


def moments(plan: MomentsPlan) -> list[LoopNest]:
    kept = nested(plan.kept)
    means, source = plan.result.array(kept, 1), plan.source.array(kept, 0)
    terms = plan.source.array(nested(plan.reduced)[::-1], 0)
    # One more index stands for all the reduced axes. It counts bytes from the lowest of their terms.
    ends = [(dim.extent - 1) * dim.steps[0] for dim in plan.reduced]
    first, span = -sum(min(end, 0) for end in ends), sum(map(abs, ends)) + 1
    source = source._replace(shape=(*source.shape, span), strides=(*source.strides, 1), start=-first)
    arguments = source, means, _Terms(plan.terms, first, terms.shape, terms.strides)
    steps = size_of(kept) * plan.terms
    if plan.eps is None:
        return [LoopNest(_one_mean, tuple(means.shape), arguments, steps)]
    scales = means._replace(start=means.start + plan.planes[1])
    return [
        LoopNest(_both_moments, tuple(means.shape), (*arguments, scales, np.float64(plan.eps)), 2 * steps)
    ]


@functools.cache
def _row_body(applied: Applied) -> Callable[..., None]:
    apply = emitting.as_primitive(*applied)

    def one_row(index: Any, inputs: Any, result: Any, terms: _Terms, eps: float) -> None:
        row = inputs[0][index]
        mean = _mean(row, terms)
        scale = _scale(row, terms, mean, eps)
        for at in range(terms.number):
            values = elements_at(inputs, (index, at))
            result[index, at] = apply(np.float32((np.float64(values[0]) - mean) * scale), *values[1:])

    return rename(one_row, applied)


def rows(plan: RowsPlan) -> list[LoopNest]:
    formula, (row, *outer), buffers = plan.pointwise
    dims = *nested(tuple(outer)), row
    *inputs, result = (each.array(dims, at) for at, each in enumerate(buffers))
    arguments = tuple(inputs), result, _Terms(row.extent, 0, (row.extent,), (1,)), np.float64(plan.eps)
    body = _row_body(Applied.of(formula, result.dtype))
    return [LoopNest(body, tuple(result.shape[:-1]), arguments, 3 * size_of(dims))]
