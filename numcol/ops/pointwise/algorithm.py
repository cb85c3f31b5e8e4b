"""The plain loop of a pointwise call."""

import functools
from collections.abc import Callable
from typing import Any

from numcol.jit.arguments import elements_at
from numcol.jit.epilogue import emitting
from numcol.jit.primitives import rename
from numcol.ops.algorithm import LoopNest
from numcol.ops.pointwise.applying import Applied
from numcol.ops.pointwise.plan import PointwisePlan, nested


@functools.cache
def _body(applied: Applied) -> Callable[..., None]:
    apply = emitting.as_primitive(*applied)

    def one_element(index: Any, inputs: Any, result: Any) -> None:
        result[index] = apply(*elements_at(inputs, index))

    return rename(one_element, applied)


def pointwise(plan: PointwisePlan) -> list[LoopNest]:
    *inputs, result = (each.array(nested(plan.dims), at) for at, each in enumerate(plan.buffers))
    body = _body(Applied.of(plan.formula, result.dtype))
    return [LoopNest(body, tuple(result.shape), (tuple(inputs), result))]
