"""Plans `direct_kernel`, for depthwise convolutions, small groups, and their weight gradients."""

import math

from numcol.core.axes import contiguous_strides
from numcol.core.indexmath import ceil_div, reach, round_up
from numcol.core.tiles import Unsuitable
from numcol.cuda.conv import epilogue, packing, space
from numcol.cuda.conv.epilogue import Stored
from numcol.cuda.conv.igemm import merged_groups, op_classes
from numcol.cuda.conv.packing import Job, Strided, dimensions, spatial_axes
from numcol.cuda.conv.records import DirectAxis, DirectForm, DirectHeader, Source, Steps, Strip
from numcol.cuda.conv.space import Space
from numcol.cuda.conv.split_k import Partials, filled
from numcol.cuda.runtime.launch import CHUNK, Launch, Limits, Schedule, check_short
from numcol.jit.scalars import Conversion
from numcol.jit.tables import divisor
from numcol.ops.conv.plan import ConvPlan, Pass, PassDim, View, bytes_in
from numcol.ops.program import IMAGE, PACKED, WEIGHT

_SINGLE_CHANNEL = 32  # filters of one channel: with more, tensor cores win
_LANES = 4  # groups or filters of a thread, at most
_FEW_OUTPUTS, _OUTPUTS, _MORE_OUTPUTS = 2, 8, 14  # in a strip
_STRIP_START = 4  # what a strip costs besides its outputs, in outputs
_TAPS = 8  # that a thread holds in registers at once
_THREADS_PER_MULTIPROCESSOR = 512  # split-K aims at this many, as many as are resident
_GRADIENT_TAPS = (7, 8, 14, 16), (7, 8)  # the same in a gradient, without vectors and with them
_SPLIT_TERMS, _SPLIT_GRADIENT_TERMS = 64, 4  # in a split, at least


def _check_suits(plan: ConvPlan, gradient: bool, limits: Limits) -> None:
    """A GEMM would gather the pixels of a single channel one by one. But a signal's strips run along its only
    axis, so neighbouring threads must then differ in their filters."""
    groups, filters, channels = plan.weight.shape[:3]
    is_single = (
        groups == channels == 1 and filters % _LANES == 0 and filters <= _SINGLE_CHANNEL and not gradient
    )
    is_single &= len(plan.passes[0]) > 1 or _is_channels_last(plan)
    if 0 in plan.image.shape or not (is_single or merged_groups.are_small(plan, gradient, limits)):
        raise Unsuitable


def _has_vectors(view: View, axis: int, lanes: int) -> bool:
    others = [other for other in range(len(view.shape)) if other != axis]
    matrix = Strided(Source(0), view.alignment, dimensions(view, *others), dimensions(view, axis))
    return matrix.in_vectors(view.dtype.itemsize, lanes)


def _lanes(plan: ConvPlan) -> int:
    """Lanes are filters of one group, which share their pixels; or groups, if each has one filter."""
    lanes = min(_LANES, CHUNK // max(dtype.itemsize for dtype in plan.product[:2]))
    filters = plan.weight.shape[1]
    while lanes > 1 and not (filters % lanes == 0 if filters > 1 else _has_vectors(plan.image, 1, lanes)):
        lanes //= 2
    return lanes


def _space(plan: ConvPlan, dims: Pass) -> Space:
    where = space.of_pass(plan, dims)
    return (
        where._replace(columns=[where.groups], groups=where.columns[0]) if where.column_count == 1 else where
    )


def _strip_axis(dims: Pass) -> int:
    """The last axis but one, which leaves the last to neighbouring threads, unless it is too short."""
    last = len(dims) - 1
    longest = [max(dim.windows, dim.kernel) for dim in dims]
    return last - 1 if last and longest[last - 1] >= min(_OUTPUTS // 2, longest[last]) else last


def _is_channels_last(plan: ConvPlan) -> bool:
    """Of the image's groups; or if it has only one, of the result's filters."""
    view, axis = (plan.image, 1) if plan.image.shape[1] > 1 else (plan.result, 2)
    steps = [abs(step) for size, step in zip(view.shape[3:], view.strides[3:], strict=True) if size > 1]
    return view.shape[axis] > 1 and all(abs(view.strides[axis]) < step for step in steps)


def _strip_length(plan: ConvPlan, along: PassDim, lanes: int, limits: Limits) -> int:
    """Short where a small problem needs more threads. The longest need registers for their pixels."""
    if plan.result.size < lanes * _OUTPUTS * limits.multiprocessors * limits.threads // 4:
        return _FEW_OUTPUTS
    if along.stride > 1 or lanes * plan.image.dtype.itemsize == CHUNK:
        return _OUTPUTS
    return min(_OUTPUTS, _MORE_OUTPUTS, key=lambda n: ceil_div(along.windows, n) * (n + _STRIP_START))


class _Pass:
    """One pass's threads, before its sums are split."""

    def __init__(
        self, plan: ConvPlan, dims: Pass, weights: Source, lanes: int, gradient: bool, limits: Limits
    ) -> None:
        self.plan, self.dims, self.weights, self.lanes = plan, dims, weights, lanes
        self.axis, self.where = _strip_axis(dims), _space(plan, dims)
        self.row_axis, along = len(dims) - 1 - self.axis, dims[self.axis]
        # Compile in the window, never the image's size. In a gradient, outputs and taps have traded places.
        if gradient:
            outputs = min(along.windows, _OUTPUTS)
            taps = min(
                _GRADIENT_TAPS[lanes > 1], key=lambda n: ceil_div(along.kernel, n) * (n + _STRIP_START)
            )
        else:
            outputs, taps = _strip_length(plan, along, lanes, limits), min(along.kernel, _TAPS)
        if (spacing := along.spacing) > _TAPS:
            raise Unsuitable
        # Every strip, and each of its runs of taps, starts in the same phase.
        outputs, taps = round_up(outputs, spacing), taps - taps % spacing * (taps < along.kernel)
        shared = reach(outputs, taps, along.stride, along.dilation) <= outputs * taps
        steps = along.stride * shared, along.dilation * shared
        self.strip = Strip(outputs, taps, *steps, spacing, along.before % spacing)
        self.whole = not gradient and along.kernel % taps == 0
        self.axes = [
            self._axis(axis) for axis in sorted(range(len(dims)), key=lambda a: (a != self.axis, -a))
        ]
        self.vectors = self.where.groups.extent * self.where.column_count // lanes
        self.threads = (
            plan.image.shape[0] * self.vectors * math.prod(axis.windows.value for axis in self.axes)
        )
        self.terms = plan.image.shape[2] * math.prod(axis.taps.value for axis in self.axes)
        self.partials = Partials.beside(plan, dims, self.where, 0)

    def _axis(self, axis: int) -> DirectAxis:
        dim, image = self.dims[axis], self.plan.image
        outputs, taps = self.strip[:2] if axis == self.axis else (1, dim.spacing)
        steps = image.strides[3 + axis], self.plan.weight.strides[3 + axis] * dim.tap_stride
        far = reach(dim.windows + outputs, dim.kernel + taps, dim.stride, dim.dilation)
        check_short(far, dim.before * dim.spacing, image.shape[3 + axis], *steps)
        return DirectAxis(
            divisor(ceil_div(dim.windows, outputs)), divisor(ceil_div(dim.kernel, taps)),
            divisor(dim.spacing), dim.windows, dim.kernel, dim.stride, dim.dilation, dim.before,
            image.shape[3 + axis], *steps,
            math.prod(later.windows for later in self.dims[axis + 1 :]),
        )  # fmt: skip

    def splits(self, least_terms: int, limits: Limits) -> int:
        """As many as fill the GPU, if their partial sums take no more room than the factors."""
        filling = limits.multiprocessors * _THREADS_PER_MULTIPROCESSOR // self.threads
        room = bytes_in(self.plan.image, self.plan.weight) // self.partials.split_bytes
        return max(1, min(filling, self.terms // least_terms, room))

    def split_launches(self, splits: int, limits: Limits) -> list[Launch]:
        stored = self.partials.stored(self.lanes, strip=self.row_axis)
        return [self.launch(splits, stored, limits), self.partials.reduction(splits, False, limits)]

    def launch(self, splits: int, stored: Stored, limits: Limits) -> Launch:
        plan, (storing, records), one = self.plan, stored, divisor(1)
        batch_step, group_step, channel_step = plan.image.strides[:3]
        image_steps, weight_steps = Steps(group_step, 0, channel_step), Steps(*plan.weight.strides[:3])
        if by_groups := plan.weight.shape[1] == 1:
            image_steps = Steps(0, group_step, channel_step)
            weight_steps = Steps(0, weight_steps.group, weight_steps.channel)
        threads, block, last = self.threads * splits, limits.threads // 4, _is_channels_last(plan)
        check_short(threads, self.terms + splits)
        vectors, shares = divisor(self.vectors), divisor(splits)
        header = DirectHeader(
            threads, one if last else shares, vectors if last else one, one if last else vectors,
            divisor(plan.image.shape[0]), divisor(self.where.column_count // self.lanes), self.terms,
            splits, math.prod(dim.windows for dim in self.dims), Source(IMAGE), self.weights,
            batch_step, image_steps, weight_steps,
        )  # fmt: skip
        real_zeros = plan.real_zeros or plan.product.accumulator.kind not in "fc"
        compensated = ceil_div(self.terms, splits) * self.strip.taps > op_classes.longest_sum(plan)
        spaced = any(axis.spacing.value > 1 for axis in self.axes[1:])
        form = DirectForm(
            self.strip, len(self.dims), plan.border, real_zeros, self.whole, by_groups, compensated, spaced
        )
        constants, records = (plan.product, form, storing), [records, header, self.axes]
        return epilogue.launch(".conv.direct_kernel", constants, records, ceil_div(threads, block), block, 0)


def _with_filters_last(weight: View) -> tuple[View, Job]:
    _, filters, channels, *taps = weight.shape
    rows, columns = dimensions(weight, 2, *spatial_axes(weight)), dimensions(weight, 1, 0)
    matrix = Strided(Source(WEIGHT), weight.alignment, rows, columns)
    job = Job(matrix, Source(PACKED), weight.dtype.itemsize, matrix.shape[0])
    *tap_steps, channel_step = contiguous_strides((*taps, channels), job.pitch)
    strides = filters * job.itemsize, job.itemsize, channel_step, *tap_steps
    return View(weight.shape, strides, weight.dtype), job


def conv(plan: ConvPlan, limits: Limits) -> Schedule:
    _check_suits(plan, False, limits)
    lanes, slot, jobs, launches, workspace = _lanes(plan), WEIGHT, [], [], 0
    if lanes > 1 and not _has_vectors(plan.weight, int(plan.weight.shape[1] > 1), lanes):
        weight, job = _with_filters_last(plan.weight)
        plan, slot, jobs = plan._replace(weight=weight), PACKED, [job]
    for dims in plan.passes:
        if not all(dim.kernel for dim in dims):
            launches.append(filled(plan, dims, limits))
            continue
        one = _Pass(
            plan, dims, packing.first_tap(plan.weight, dims)._replace(slot=slot), lanes, False, limits
        )
        if (splits := one.splits(_SPLIT_TERMS, limits)) > 1:
            launches += one.split_launches(splits, limits)
            workspace = max(workspace, splits * one.partials.split_bytes)
        else:
            stored = epilogue.finished(plan, dims, one.where, lanes, False, one.row_axis)
            launches.append(one.launch(1, stored, limits))
    copying = Conversion(plan.weight.dtype, plan.weight.dtype)
    return Schedule(
        launches, workspace, packing.launches(jobs, copying, limits), sum(job.size for job in jobs)
    )


def weight_gradient(forward: ConvPlan, limits: Limits) -> Schedule:
    _check_suits(forward, True, limits)
    plan = forward.weight_gradient_as_forward()
    (dims,), lanes = plan.passes, _lanes(plan)
    lanes = lanes if _has_vectors(plan.weight, int(plan.weight.shape[1] > 1), lanes) else 1
    one = _Pass(plan, dims, Source(WEIGHT), lanes, True, limits)
    splits = one.splits(_SPLIT_GRADIENT_TERMS, limits)
    return Schedule(one.split_launches(splits, limits), splits * one.partials.split_bytes)
