"""Pads the whole image beforehand, where too many tiles touch the padding to plan each."""

from collections.abc import Callable

import numpy as np

from numcol.core import indexmath
from numcol.core.tiles import Unsuitable
from numcol.cpu.conv.common.host_arrays import array_at
from numcol.cpu.conv.common.schedule import Run, dense_steps
from numcol.internals.numpy import address_of
from numcol.ops.conv.plan import ConvPlan, bytes_in
from numcol.ops.program import IMAGE, Addresses

_MODES = {border: name for name, border in indexmath.BORDERS.items()}
# A copy of over `_SMALL_BYTES` may take at most so many times the bytes of the image and the result.
_MOST_GROWTH, _SMALL_BYTES = 8, 64 << 20


def _pads(plan: ConvPlan, axis: int) -> tuple[int, int]:
    dims = [dims[axis] for dims in plan.passes if dims[axis].kernel]
    stops = (indexmath.reach(dim.windows, *dim[:3]) - dim.before for dim in dims)
    return max([0, *(dim.before for dim in dims)]), max([0, *(s - plan.image.shape[3 + axis] for s in stops)])


def with_copy(plan: ConvPlan) -> tuple[ConvPlan, Callable[[Run], Run]]:
    """The plan for a padded copy of the image, and a decorator that feeds its runner such a copy."""
    image = plan.image
    pads = [(0, 0)] * 3 + [_pads(plan, axis) for axis in range(len(image.shape) - 3)]
    shape = tuple(size + sum(pad) for size, pad in zip(image.shape, pads, strict=True))
    order = image.inward
    steps, size = dense_steps(shape, order[::-1], image.dtype.itemsize)
    if shape == image.shape or size > max(_MOST_GROWTH * bytes_in(image, plan.result), _SMALL_BYTES):
        raise Unsuitable
    passes = tuple(
        tuple(dim._replace(before=dim.before - pad[0]) for dim, pad in zip(dims, pads[3:], strict=True))
        for dims in plan.passes
    )
    strides = tuple(step * (length > 1) for step, length in zip(steps, shape, strict=True))
    bits = np.dtype(f"u{image.dtype.itemsize}") if image.dtype.itemsize <= 8 else image.dtype
    as_bits = image._replace(dtype=bits)

    def copying(runner: Run) -> Run:
        def run(addresses: Addresses, stream: int) -> None:
            pixels = array_at(addresses[IMAGE], as_bits).transpose(order)
            copy = np.pad(pixels, [pads[axis] for axis in order], _MODES[plan.border])  # type: ignore[call-overload]
            copy = np.ascontiguousarray(copy)
            runner([address_of(copy), *addresses[IMAGE + 1 :]], stream)

        return run

    return plan._replace(image=image._replace(shape=shape, strides=strides), passes=passes), copying
