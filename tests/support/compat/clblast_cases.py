"""CLBlast's grid of arguments, and a check of any implementation of its routines against plain loops."""

from typing import NamedTuple

import numpy as np

from tests.support.compat import reference
from tests.support.compat.reference import Axis, each, pick

ROUTINES = "im2col", "col2im", "convgemm"
GUARD = 99  # fills each buffer before and after the addressed range


class Case(NamedTuple):
    axes: tuple[Axis, Axis]
    channels: int = 2
    mode: int = 151
    kernels: int = 6
    batch: int = 3
    offsets: tuple[int, int, int] = (10, 3, 5)

    @property
    def geometry(self):
        fields = "size", "kernel", "left", "stride", "dilation"
        return self.channels, *(number for field in fields for number in each(self.axes, field))


SMALL = Case((Axis(4, 3, 1, 1, 1, 1), Axis(5, 3, 1, 1, 0, 0)), kernels=2, batch=1)
_ONE_PIXEL = Axis(1, 1, 1, 1, 0, 0)
# Where CLBlast's col2im goes wrong, with the right image for all-ones columns and one element after it.
COMMON_FACTORS = [
    (Case((_ONE_PIXEL, Axis(3, 2, 2, 2, 0, 0)), channels=1), [1, 0, 1, 0]),
    (Case((Axis(3, 3, 2, 2, 1, 1), _ONE_PIXEL), channels=1), [0, 1, 0, 0]),
]


def draw(rng, sizes=(7, 64)):
    def axis():
        pad = pick(rng, 0, 1)
        return Axis(pick(rng, *sizes), pick(rng, 1, 3), pick(rng, 1, 2, 3, 4), pick(rng, 1, 2, 6), pad, pad)

    offsets = tuple(pick(rng, 0, 10) for _ in range(3))
    return Case(
        (axis(), axis()), pick(rng, 1, 2), pick(rng, 151, 152), pick(rng, 1, 6), pick(rng, 1, 3), offsets
    )


def contents(routine, case, rng, dtype):
    """What the routine's buffers hold before the call, in its order, and what the last must hold after."""
    axes, flip = case.axes, case.mode == 152
    image_shape, taps = (case.channels, *each(axes, "size")), (case.channels, *each(axes, "kernel"))
    if routine == "convgemm":
        image = reference.small_numbers(rng, (case.batch, *image_shape), dtype)
        kernel = reference.small_numbers(rng, (case.kernels, *taps), dtype)
        result = reference.convolve(image, kernel, axes, flip)
        return [image, kernel, np.full(result.shape, np.nan, dtype)], result
    image = reference.small_numbers(rng, image_shape, dtype)
    cols = reference.small_numbers(rng, taps + each(axes, "windows"), dtype)
    if routine == "im2col":
        return [image, cols], reference.gather(image, axes, flip)
    return [cols, image], image + reference.scatter(cols, axes, flip)


def guarded(values, offset):
    return np.pad(values.ravel(), (offset, 70), constant_values=GUARD)


def arguments(routine, case, buffers):
    counts = (case.kernels, case.batch) if routine == "convgemm" else ()
    return [
        *case.geometry,
        *counts,
        *(item for pair in zip(buffers, case.offsets, strict=False) for item in pair),
    ]


def check(library, routine, case, rng, dtype=np.float32, put=np.copy, get=np.asarray, **options):
    """`put` makes a buffer of a flat NumPy array, and `get` reads one back."""
    before, result = contents(routine, case, rng, dtype)
    buffers = [put(flat) for flat in map(guarded, before, case.offsets)]
    returned = getattr(library, routine)(*arguments(routine, case, buffers), kernel_mode=case.mode, **options)
    assert returned is None
    for buffer, expected in zip(buffers, map(guarded, [*before[:-1], result], case.offsets), strict=True):
        np.testing.assert_array_equal(get(buffer).ravel(), expected, err_msg=f"{routine} {case}")
