"""Under `fastmath`, a weight of low rank is a sum of separable *terms*: outer products of 1-D filters."""

import functools
import math
from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from numcol.core import dtypes
from numcol.jit.arithmetic import OutputStage
from numcol.ops.conv import costs, overlap_save
from numcol.ops.conv.plan import ConvPlan, View
from numcol.ops.program import FIRST_OPERAND, IMAGE, RESULT, WEIGHT, Chain, Place, Program
from numcol.ops.separable.plan import Axis, SeparablePlan

_Term = list[np.ndarray]
_ROUNDINGS = 32  # by which a weight may differ from its terms: it has been through several itself
_MOST_TERMS = 8


class Terms(NamedTuple):
    taps: np.ndarray  # a row for each term, with its axes' taps one after another
    is_safe: bool  # one term of one sign, and right at every tap: it errs no more than a direct sum
    error: float  # of a sum at most, where no pixel's magnitude is over 1


def _kernel(plan: ConvPlan) -> tuple[int, ...]:
    return tuple(dim.kernel for dim in plan.passes[0] if dim.kernel != 1)


def most_terms(plan: ConvPlan, is_gpu: bool, checked: bool = False) -> int:
    """How many are cheaper than any other algorithm, perhaps with a look at the image; 0 if none apply."""
    dims, dtype = plan.passes[0], plan.product.accumulator
    if not (plan.fastmath and dtypes.is_float(dtype) and len(plan.passes) == 1) or plan.product.rounding:
        return 0
    if overlap_save.kernel_count(plan) != 1 or len(_kernel(plan)) < 2 or not plan.image.size:
        return 0
    if any(
        dim.before < 0 or not dim.kernel or (dim.first_output, dim.output_stride) != (0, 1) for dim in dims
    ):
        return 0
    return min(costs.affordable_terms(plan, is_gpu, checked), _MOST_TERMS)


def _crosses(weight: np.ndarray, most: int, slack: float) -> list[_Term] | None:
    """Gaussian elimination with complete pivoting parts the first axis from the others, and so on.

    Unlike the SVD, it is as accurate in a weight's tails as at its peak, and gives up after a few steps.
    """
    if weight.ndim == 1:
        return [[weight]]
    rest = weight.reshape(len(weight), -1).copy()
    terms: list[_Term] = []
    allowed = slack * np.abs(rest).sum()
    while (sizes := np.abs(rest)).sum() > allowed:
        row, column = np.unravel_index(sizes.argmax(), sizes.shape)
        first, others = rest[:, column] / rest[row, column], rest[row].copy()
        own_slack = max(slack, allowed / (sizes[row].sum() * np.abs(first).sum()) / 2)
        inner = len(terms) < most and _crosses(others.reshape(weight.shape[1:]), most - len(terms), own_slack)
        if not inner:
            return None
        # The sums between the axes then stay within the image's range, or else the result's.
        scale = np.abs(first).sum()
        terms += [[first / scale, *term[:-1], term[-1] * scale] for term in inner]
        rest -= np.outer(first, others)
    return terms


@np.errstate(all="ignore")
def split(taps: np.ndarray, most: int, dtype: np.dtype) -> Terms | None:
    """Into at most so many terms of `dtype`, if that loses no more than a few roundings."""
    weight, (rounding, tiny) = taps.astype(float).squeeze(), overlap_save.precision(dtype)
    if not (np.isfinite(np.abs(weight).sum()) and (found := _crosses(weight, most, _ROUNDINGS * rounding))):
        return None
    terms = [[each.astype(dtype).astype(float) for each in term] for term in found]
    products = [functools.reduce(np.multiply.outer, term) for term in terms]
    missed, sizes = np.abs(weight - sum(products)), sum(map(np.abs, products))
    is_close = (missed <= _ROUNDINGS * rounding * np.abs(weight) + 2 * rounding * tiny).all()
    is_safe = len(terms) == 1 and is_close and (weight.min() >= 0 or weight.max() <= 0)
    error = missed.sum() + math.sqrt(sum(weight.shape)) * rounding * np.sum(sizes)
    rows = np.array([np.concatenate(term) for term in terms], dtype)
    return Terms(rows, bool(is_safe), float(error)) if np.isfinite(error) else None


def program(plan: ConvPlan, count: int, separable: Callable[[SeparablePlan], Program]) -> Program:
    """For so many terms, whose `taps` it takes for its weight. Each term is the bias of the next."""
    dtype, stage, axes, length = plan.product.accumulator, plan.output_stage, [], 0
    for dim in plan.passes[0]:
        axes.append(Axis(*dim[:5], plan.border, length if dim.kernel > 1 else None))
        length += dim.kernel * (dim.kernel > 1)
    taps, pad = View((length,), (dtype.itemsize,), dtype, dtype.itemsize), bytes(plan.image.dtype.itemsize)
    given: list[tuple[View, Place]] = [(v, (at, 0)) for at, v in enumerate(plan.operands, FIRST_OPERAND)]
    chain, sums, bias = Chain(), plan.result.dense(plan.result.shape, stage.value), given[: stage.biased]
    scratch = [chain.scratch(sums.size * sums.dtype.itemsize) for _ in range(min(count - 1, 2))]
    for term in range(count):
        is_last = term == count - 1
        target, place = (plan.result, (RESULT, 0)) if is_last else (sums, scratch[term % 2])
        operands = bias + given[stage.biased :] * is_last
        views, epilogue = tuple(view for view, _ in operands), stage.epilogue if is_last else None
        own = OutputStage(dtype, target.dtype, tuple(view.dtype for view in views), bool(bias), epilogue)
        product = plan.product._replace(weight=dtype)
        step = separable(SeparablePlan(plan.image, taps, target, views, (*axes,), pad, product, own))
        row = WEIGHT, term * length * dtype.itemsize
        chain.add(step, (IMAGE, 0), row, place, *(at for _, at in operands))
        bias = [(sums, place)]
    return chain.program()
