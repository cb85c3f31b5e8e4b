"""The index math of padding, without branches, for graphs."""

from numcol.core.indexmath import CONSTANT, EDGE, REFLECT, WRAP
from numcol.jit.graph.functions import floor_divmod
from numcol.jit.graph.nodes import INT32, Node
from numcol.ops.windows.plan import Axis


def is_near(axis: Axis) -> bool:
    """Whether one reflection, or one turn, brings all the padding into the image."""
    return max(axis.before, axis.reach(axis.windows) - axis.before - axis.size) < axis.size


def taps_before(distance: Node, dilation: int) -> Node:
    """How many taps lie less than a distance after a window's first, if it has enough."""
    return (distance.maximum(0) + (dilation - 1)) // dilation


def taps_inside(start: Node, size: Node, kernel: int, dilation: int) -> Node:
    """Of a window that starts at that position, as an int32."""
    first, stop = (taps_before(distance, dilation).minimum(kernel) for distance in (-start, size - start))
    return (stop - first).astype(INT32)


def source_along(axis: Axis, position: Node, size: Node) -> Node:
    """`source_pixel` along a plan's axis, which may have channels."""
    if axis.channels == 1 or axis.border == CONSTANT:
        return source_pixel(position, size, axis.border, is_near(axis))
    pixel, channel = floor_divmod(position, position.like(axis.channels))
    return source_pixel(pixel, size // axis.channels, axis.border, is_near(axis)) * axis.channels + channel


def source_pixel(position: Node, size: Node, border: int, near: bool = False) -> Node:
    """Outside constant padding, where it gives pixel 0."""
    if border == CONSTANT:
        return position.is_below(size).where(position, 0)
    if border == EDGE:
        return position.minimum(size - 1).maximum(0)
    if border == WRAP:
        turned = (position < 0).where(position + size, (position < size).where(position, position - size))
        return turned if near else floor_divmod(position, size)[1]
    repeats = int(border != REFLECT)  # the pixel at each end
    period = size * 2 - 2 * (1 - repeats)
    position = position.maximum(-repeats - position)
    position = position if near else position % period.maximum(1)
    return position.minimum(period - repeats - position)
