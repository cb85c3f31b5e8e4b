"""Composable Kernel's grid of arguments, and checks of its operations against plain loops."""

import math
from typing import NamedTuple

import numpy as np

from numcol.compat import ck
from tests.support.compat import reference
from tests.support.compat.reference import Axis, each, pick


class Case(NamedTuple):
    axes: tuple[Axis, ...]
    pattern: str = "GN{}C"
    groups: int = 2
    batch: int = 2
    channels: int = 3
    filters: int = 2

    @property
    def spatial(self):
        return "DHW"[-len(self.axes) :]

    @property
    def layout(self):
        return self.pattern.format(self.spatial)

    @property
    def steps(self):
        """The strides, the dilations, the left pads and the right pads."""
        return [list(each(self.axes, field)) for field in ("stride", "dilation", "left", "right")]

    def numbers(self, rng, dtype, *fields):
        """Of shape (G, N, C), and then the given fields of each axis."""
        extents = [extent for field in fields for extent in each(self.axes, field)]
        return reference.small_numbers(rng, (self.groups, self.batch, self.channels, *extents), dtype)

    def laid_out(self, image):
        """From (G, N, C, *sizes)."""
        return np.einsum(f"GNC{self.spatial}->{self.layout}", image).copy()

    def as_rows(self, cols):
        """From (G, N, C, *kernel, *windows)."""
        cols = cols.reshape(*cols.shape[:3], math.prod(each(self.axes, "kernel")), -1)
        rows = np.einsum("GNCKL->GNLKC", cols).reshape(self.groups, -1, cols.shape[2] * cols.shape[3])
        return (rows if self.layout[0] == "G" else rows.swapaxes(0, 1)).copy()


SMALL = Case((Axis(3, 3, 1, 1, 1, 0), Axis(4, 3, 1, 1, 0, 2)), "N{}GC", batch=1)


def draw(rng, rank, pattern, sizes=(1, 4, 5, 9)):
    axes = []
    while len(axes) < rank:
        steps = pick(rng, 1, 2), pick(rng, 1, 2), pick(rng, 0, 1, 2), pick(rng, 0, 1, 2)
        axis = Axis(pick(rng, *sizes), pick(rng, 1, 3), *steps)
        axes += [axis] * (axis.slack >= 0)
    return Case(tuple(axes), pattern, pick(rng, 1, 2), pick(rng, 1, 2), pick(rng, 1, 3), pick(rng, 1, 2))


def assert_equal(result, expected, dtype, case):
    assert (result.dtype, result.shape) == (np.dtype(dtype), expected.shape), case
    np.testing.assert_array_equal(result.astype(np.float64), expected, err_msg=str(case))


def check_image_to_column(case, rng, dtype=np.float32, put=np.copy, get=np.asarray, **options):
    image, kernel = case.numbers(rng, dtype, "size"), each(case.axes, "kernel")
    rows = ck.image_to_column(put(case.laid_out(image)), kernel, *case.steps, layout=case.layout, **options)
    assert_equal(get(rows), case.as_rows(reference.gather(image, case.axes)), dtype, case)


def check_column_to_image(case, rng, dtype=np.float32, put=np.copy, get=np.asarray, **options):
    start, cols = case.numbers(rng, dtype, "size"), case.numbers(rng, dtype, "kernel", "windows")
    rows, image, kernel = put(case.as_rows(cols)), put(case.laid_out(start)), each(case.axes, "kernel")
    assert ck.column_to_image(rows, image, kernel, *case.steps, layout=case.layout, **options) is image
    assert_equal(get(image), case.laid_out(start + reference.scatter(cols, case.axes)), dtype, case)


def check_host_col2im(case, rng, dtype=np.float32, put=np.copy, get=np.asarray, **options):
    start, cols = case.numbers(rng, dtype, "size")[0], case.numbers(rng, dtype, "kernel", "windows")[0]
    kernel, windows, image = each(case.axes, "kernel"), each(case.axes, "windows"), put(start)
    matrix = np.einsum("NCYXHW->CYXNHW", cols).reshape(case.channels * math.prod(kernel), -1).copy()
    assert ck.host_col2im(put(matrix), image, kernel, windows, *case.steps, **options) is None
    assert_equal(get(image), reference.scatter(cols, case.axes), dtype, case)


def conv_problem(case, rng, dtype=np.float32):
    """An image and a weight as Composable Kernel lays them out, and their convolution."""
    image = case.numbers(rng, dtype, "size")
    weight = case._replace(batch=case.filters).numbers(rng, dtype, "kernel")
    result = reference.convolve(image, weight, case.axes)
    return case.laid_out(image), np.moveaxis(weight, 2, -1).copy(), case.laid_out(result)


def check_conv(case, rng, dtype=np.float32, put=np.copy, get=np.asarray, **options):
    image, weight, expected = conv_problem(case, rng, dtype)
    result = ck.grouped_conv_fwd(put(image), put(weight), *case.steps, layout=case.layout, **options)
    assert_equal(get(result), expected, np.int32 if np.dtype(dtype) == np.int8 else dtype, case)
