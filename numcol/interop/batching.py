"""`vmap`, for any library: joins the arrays of many calls as their operation says, and splits the result."""

from collections.abc import Callable, Sequence
from typing import Any

from numcol.ops.operation import Operation
from numcol.ops.stacking import NEW_AXIS, stacked_shape


def as_one_call(
    xp: Any,
    operation: Operation,
    count: int,
    inputs: Sequence[Any],
    varying: Sequence[bool],
    call: Callable[..., Any],
) -> Any:
    """The results along a first axis, which the `varying` inputs have too; or None, if one call cannot do.

    `operation` is one of the calls, and `call(spec, *inputs)` makes the whole.
    """
    if (stacked := operation.stacked(count, varying)) is None:
        return None
    joined, result = list(inputs), operation.shape
    for index, axis in enumerate(stacked.axes):
        if axis is None or inputs[index] is None:
            continue
        own = wanted = operation.inputs[index].shape
        if index >= len(operation.arrays + operation.optional):  # an operand, which broadcasts to the result
            own = (1,) * (len(result) - len(own)) + own
            wanted = tuple(result[at] if at == axis else size for at, size in enumerate(own))
        each = xp.broadcast_to(inputs[index].reshape(count if varying[index] else 1, *own), (count, *wanted))
        joined[index] = xp.moveaxis(each, 0, max(axis, 0)).reshape(stacked_shape(wanted, axis, count))
    whole, axis = call(stacked.spec, *joined), stacked.result_axis
    if axis == NEW_AXIS:
        return whole
    return xp.moveaxis(whole.reshape(*result[:axis], count, *result[axis:]), axis, 0)
