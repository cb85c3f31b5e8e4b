"""A plan has one border, and zeros for constant padding. For any other padding, im2col copies the image.

Where that copy would be large, the outputs are made a box at a time, and each copies only what it reads.
"""

import itertools
import math
from collections.abc import Callable, Iterator, Sequence

from numcol.core import indexmath
from numcol.core.axes import ordered_strides
from numcol.core.indexmath import CONSTANT, EDGE, ceil_div
from numcol.ops.columns.operation import Im2col
from numcol.ops.columns.plan import Axis, Im2colPlan, Plan, plain_axes, plain_axis
from numcol.ops.conv.plan import ConvPlan, PassDim, View
from numcol.ops.operation import Compiler, Operation
from numcol.ops.program import IMAGE, WORKSPACE, Addresses, Program, aligned, self_contained

_HOST_BYTES, _GPU_BYTES = 64 << 20, 256 << 20  # of a copy, unless the other factor is about as large
_SPARSE = 2  # from so many positions for each tap, a copy leaves out those that no tap reads
# A box is a range of the batch, the groups and the channels, and then of each axis' windows and taps in turn.
_Box = Sequence[range]
_Run = Callable[[Addresses, int], None]


def program(
    compile: Compiler, kind: type[Operation], plan: ConvPlan, borders: Sequence[int], pad: bytes
) -> Program:
    """`kind` is the forward convolution or its weight gradient, and `pad` an element of the image."""
    is_padded = any(map(PassDim.is_padded, plan.passes[0], plan.image.shape[3:]))
    if len(set(borders)) == 1 and not (borders[0] == CONSTANT and is_padded and any(pad)):
        return compile(kind, plan)
    if 0 in plan.image.shape[:3]:
        return compile(kind, plan._replace(border=CONSTANT))

    room = (_GPU_BYTES if compile.is_gpu else _HOST_BYTES) // plan.image.dtype.itemsize
    boxes, programs = list(_boxes(plan, room, is_gradient=kind.name != "conv")), []
    for box in boxes:
        part, offsets = _part(plan, box)
        copy, start, part = _with_copy(part, borders, pad)
        offsets[IMAGE] += start
        sums = compile(kind, part) if len(boxes) == 1 else self_contained(compile(kind, part))
        programs.append(_after(compile(Im2col, copy), part.image, sums, offsets))
    if len(boxes) == 1:
        return programs[0]

    def run(addresses: Addresses, stream: int) -> None:
        for each in programs:
            each.run(addresses, stream)

    return Program(run, max(each.workspace_bytes for each in programs))


def _after(copy: Program, copied: View, sums: Program, offsets: Sequence[int]) -> Program:
    """Unlike a `Chain`, it keeps the packing apart, so that a `Conv` packs its weights only once."""
    start = aligned(sums.workspace_bytes)

    def copying(runner: _Run) -> _Run:
        def run(addresses: Addresses, stream: int) -> None:
            moved = [at + offset for at, offset in zip(addresses, offsets, strict=False)]
            moved += addresses[len(moved) :]
            pixels, moved[IMAGE] = moved[IMAGE], moved[WORKSPACE] + start
            copy.run((pixels, 0, moved[IMAGE], 0, 0), stream)
            runner(moved, stream)

        return run

    size = start + copied.size * copied.dtype.itemsize
    return Program(copying(sums.run), size, sums.packing, sums.unpacked and copying(sums.unpacked))


def _copied_length(dim: PassDim) -> int:
    reach, taps = indexmath.reach(dim.windows, *dim[:3]), dim.windows * dim.kernel
    return taps if _SPARSE * taps <= reach else reach


def _boxes(plan: ConvPlan, room: int, is_gradient: bool) -> Iterator[_Box]:
    """`room` counts elements. No box cuts what is summed, so each writes outputs of its own."""
    (dims,) = plan.passes
    counts = [*plan.image.shape[:3], *(count for dim in dims for count in (dim.windows, dim.kernel))]
    free = [1, 2, *range(4, len(counts), 2)] if is_gradient else [0, 1, *range(3, len(counts), 2)]

    def copied(extents: list[int]) -> int:
        axes = zip(dims, extents[3::2], extents[4::2], strict=True)
        lengths = (_copied_length(dim._replace(windows=windows, kernel=taps)) for dim, windows, taps in axes)
        return math.prod([*extents[:3], *lengths])

    least = copied([1 if at in free else count for at, count in enumerate(counts)])
    other = plan.result if is_gradient else plan.weight  # the factor that every box reads again
    most = max(room, 2 * least, 2 * other.size)
    extents = counts
    while copied(extents) > most:
        halved = (
            [*extents[:at], ceil_div(extents[at], 2), *extents[at + 1 :]] for at in free if extents[at] > 1
        )
        extents = min(halved, key=copied)
    return itertools.product(*(
        [range(count)[start : start + extent] for start in range(0, count, extent)]
        for count, extent in zip(counts, extents, strict=True)
    ))  # fmt: skip


def _sliced(view: View, parts: Sequence[range]) -> tuple[View, int]:
    """With its offset."""
    offset = sum(part.start * step for part, step in zip(parts, view.strides, strict=True))
    strides = tuple(step * (len(part) > 1) for part, step in zip(parts, view.strides, strict=True))
    alignment = math.gcd(view.alignment, offset)
    return view._replace(shape=tuple(map(len, parts)), strides=strides, alignment=alignment), offset


def _part(plan: ConvPlan, box: _Box) -> tuple[ConvPlan, list[int]]:
    """The plan of a box, and how far each of its addresses moves. The image keeps all its pixels."""
    (batch, groups, channels), filters = box[:3], range(plan.weight.shape[1])
    dims, stored = [], []
    for dim, windows, taps in zip(plan.passes[0], box[3::2], box[4::2], strict=True):
        before = dim.before - indexmath.place(windows.start, taps.start, dim.stride, dim.dilation)
        is_flipped = dim.tap_stride < 0
        first_tap = (len(taps) - 1) * is_flipped
        dims.append(dim._replace(kernel=len(taps), before=before, windows=len(windows), first_tap=first_tap))
        stored.append(range(dim.kernel - taps.stop, dim.kernel - taps.start) if is_flipped else taps)
    (image, weight, result, *operands), offsets = zip(
        _sliced(plan.image, [batch, groups, channels, *map(range, plan.image.shape[3:])]),
        _sliced(plan.weight, [groups, filters, channels, *stored]),
        *(_sliced(view, [batch, groups, filters, *box[3::2]]) for view in (plan.result, *plan.operands)),
        strict=True,
    )
    part = plan._replace(
        image=image, weight=weight, result=result, operands=tuple(operands), passes=(tuple(dims),)
    )
    return part, [*offsets[:3], 0, 0, *offsets[3:]]


def _from_first_tap(dim: PassDim, size: int, border: int) -> tuple[range, int]:
    """The pixels, and the padding before them, that show what `dim` does: im2col cannot pass over any."""
    start, reach = -dim.before, indexmath.reach(dim.windows, *dim[:3])
    if start >= 0 and start + reach <= size:
        return range(start, start + reach), 0
    if start <= 0:
        return range(size), dim.before
    if border > EDGE:
        return range(size), dim.before % indexmath.border_period(size, border)
    if start < size or border == EDGE:
        return range(min(start, size - 1), size), 0
    return range(size), reach  # all of it is the pad value


def _with_copy(plan: ConvPlan, borders: Sequence[int], pad: bytes) -> tuple[Im2colPlan, int, ConvPlan]:
    """The im2col that pads, the offset of its first pixel, and the convolution of its result."""
    image, itemsize = plan.image, plan.image.dtype.itemsize
    shape = *image.shape[:3], *map(_copied_length, plan.passes[0])
    dense = ordered_strides(shape, image.inward, itemsize)
    steps = tuple(dense[axis] * (length > 1) for axis, length in enumerate(shape))

    start, axes, dims = 0, [], []
    for at, (dim, border) in enumerate(zip(plan.passes[0], borders, strict=True), 3):
        pixels, before = _from_first_tap(dim, image.shape[at], border)
        start += pixels.start * image.strides[at]
        axis = Axis(len(pixels), 1, 1, 1, before, shape[at], image.strides[at], 0, dense[at], border=border)
        if shape[at] < indexmath.reach(dim.windows, *dim[:3]):  # as columns, with the shorter step inside
            stride, dilation = (dim.kernel, 1) if dim.stride > dim.dilation else (1, dim.windows)
            axis = axis._replace(
                kernel=dim.kernel, stride=dim.stride, dilation=dim.dilation, windows=dim.windows,
                tap_step=dilation * dense[at], window_step=stride * dense[at],
            )  # fmt: skip
            dim = dim._replace(stride=stride, dilation=dilation)
        axes.append(axis)
        dims.append(dim._replace(before=0))
    plain = plain_axes(map(plain_axis, shape[:3], image.strides, steps))
    copy = Im2colPlan(Plan(plain, tuple(axes), itemsize, itemsize), pad, math.gcd(image.alignment, start))
    copied = View(shape, steps, image.dtype)
    return copy, start, plan._replace(image=copied, passes=(tuple(dims),), border=CONSTANT)
