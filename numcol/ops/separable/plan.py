"""A separable convolution's plan. Along each axis in turn, it computes

    result[window] = the sum over the taps of
        image[window * stride + tap * dilation - before] * weights[first_tap + tap * tap_stride]

in the accumulator's dtype. The image is padded first, so a tap outside any constant axis is the pad value.
"""

from typing import NamedTuple

from numcol.core import indexmath
from numcol.jit.arithmetic import OutputStage, Product
from numcol.ops.conv.plan import View


class Axis(NamedTuple):
    kernel: int
    stride: int
    dilation: int
    before: int
    windows: int
    border: int
    first_tap: int | None  # None where the axis has no weights: its one tap is then taken as it is
    tap_stride: int = 1  # -1 for a flip

    @property
    def is_filtered(self) -> bool:
        return self.first_tap is not None

    def reach(self, windows: int) -> int:
        return indexmath.reach(windows, self.kernel, self.stride, self.dilation)

    def is_padded(self, size: int) -> bool:
        """Whether any tap falls outside an axis of `size` pixels."""
        return self.before > 0 or self.reach(self.windows) - self.before > size


class SeparablePlan(NamedTuple):
    """The result is never empty, and overlaps no other array. At least one axis is filtered."""

    image: View  # (batch, groups, channels, *pixels): the first three are all alike to a filter
    weights: View  # of one axis: the taps of all the filters
    result: View  # (batch, groups, channels, *windows)
    operands: tuple[View, ...]  # each broadcast to the result's shape; any bias is the first
    axes: tuple[Axis, ...]
    pad: bytes  # an element of the image's dtype
    product: Product
    output_stage: OutputStage
    fastmath: bool = False
