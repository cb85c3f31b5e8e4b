"""The ways in which a weight gradient's GEMM may load the image and the gradient."""

import collections
import contextlib
import itertools
import math
from collections.abc import Iterator
from typing import NamedTuple

from numcol.core.axes import coalesce
from numcol.core.indexmath import CONSTANT, round_up
from numcol.core.tiles import Unsuitable
from numcol.cuda.conv import packing
from numcol.cuda.conv.igemm import (
    factors,
    merged_groups,
    op_classes,
    row_reuse,
    space_to_depth,
    staging,
    tiled,
)
from numcol.cuda.conv.igemm.costs import Lines
from numcol.cuda.conv.igemm.factors import Factor, Loaded, plain_side
from numcol.cuda.conv.igemm.mainloop import CHANNELS_FIRST, CHANNELS_LAST, THREADS, WINDOWS
from numcol.cuda.conv.igemm.tiled import Tiled
from numcol.cuda.conv.packing import dimensions, spatial_axes
from numcol.cuda.conv.records import LINE, SLICE, GemmConfig, Loading, Source
from numcol.cuda.runtime.launch import CHUNK, Launch, Limits
from numcol.jit.scalars import factor_conversions
from numcol.ops.conv.plan import ConvPlan, Pass, PassDim, bytes_in
from numcol.ops.program import IMAGE, WEIGHT, aligned

_MOST_SHARED_TAPS = 6
_EVEN_FILTERS = 256  # with this many, multiplying a line takes longer than loading it


class Way(NamedTuple):
    loaders: tuple[str, str]  # of the image and the gradient: threads, or TMA in one of its modes
    width: int = LINE  # of the image's boxes
    taps: int = 1  # that share a load
    may_stage: bool = True
    in_patches: bool = (
        False  # whether windows that do not overlap are staged as the pixels of a pointwise layer
    )


Copies = dict[int, tuple[Factor, Factor]]  # by the factor's index: it, and its copy


class GradientLoop:
    """Raises `Unsuitable` if the plan cannot go that way."""

    def __init__(self, plan: ConvPlan, way: Way, limits: Limits) -> None:
        self.plan, self.way, self.limits, self.by_tma = plan, way, limits, THREADS not in way.loaders
        (self.dims,), self.image_depth = plan.passes, math.prod(plan.result.shape[3:])
        gemm = op_classes.gemm_config(plan.product, True, plan.result.shape[0] * self.image_depth, limits)
        self.merge, conversions = (
            merged_groups.count(plan, gemm),
            factor_conversions(plan.product, gemm.factors),
        )
        merged = merged_groups.applied(plan, self.merge)
        self.wholes = list(
            map(Factor, (merged.image, merged.result), (Source(IMAGE), Source(WEIGHT)), conversions)
        )
        self.s2d = space_to_depth.choose(plan, gemm) if way.in_patches and conversions[0].copies else None
        if way.in_patches and not (self.s2d and all(dim.kernel == 1 for dim in self.s2d.walked)):
            raise Unsuitable
        self.gemm, self.is_staged = gemm, self._staged(gemm)
        image, grad = self.staged(self.wholes)[0]
        self.channels, self.row = image.view.shape[2], self.image_depth  # both with any zeros after them
        self.gathers = (0, 0) if self.by_tma else (image.gathers, grad.gathers)
        self.lines = Lines(), Lines()
        if self.s2d:
            self.channels, self.dims = self.s2d.channels, self.s2d.walked
        if self.by_tma:
            self._walk_by_tma(image, grad)

    def staged(self, given: list[Factor]) -> tuple[list[Factor], Copies, int]:
        """Both factors as they are loaded, those that are staged for that, and the bytes which they fill."""
        copies, size = {}, 0
        for index in itertools.compress((0, 1), self.is_staged):
            factor = given[index]
            copy = self.s2d.staged(factor) if self.s2d and not index else factor.staged(size, self.by_tma)
            copies[index], size = (factor, copy), size + aligned(bytes_in(copy.view))
        return [copies[index][1] if index in copies else given[index] for index in (0, 1)], copies, size

    def staging(self, copies: Copies) -> list[Launch]:
        launches, jobs = [], collections.defaultdict(list)
        for index, (factor, copy) in copies.items():
            if self.s2d and not index:
                launches.append(self.s2d.staging(factor, self.limits))
            else:
                jobs[factor.conversion].append(factor.staging(copy))
        for conversion, alike in jobs.items():
            launches += packing.launches(alike, conversion, self.limits)
        return launches

    def _staged(self, gemm: GemmConfig) -> list[bool]:
        (image, grad), loaders = self.wholes, self.way.loaders
        if self.by_tma:
            return [
                bool(each.gathers or (self.s2d and each is image)) and loader != CHANNELS_FIRST
                for each, loader in zip(self.wholes, loaders, strict=True)
            ]
        reads, rows = (
            math.prod(dim.kernel / dim.stride for dim in self.dims),
            math.prod(self.plan.weight.shape[2:]),
        )
        return [
            self.way.may_stage and staging.beats_gathering(image, gemm, reads, grad.view.shape[2]),
            self.way.may_stage and staging.beats_gathering(grad, gemm, 1, rows * self.merge),
        ]

    def _walk_by_tma(self, image: Factor, grad: Factor) -> None:
        """In place, a gradient with the channels first is loaded in boxes that divide its rows."""
        (of_image, of_grad), width, taps, *_ = self.way
        itemsize, last = self.gemm.factors[0].itemsize, self.dims[-1]
        if taps > 1:
            self.row = row_reuse.row_length(last, taps, SLICE // itemsize if of_grad == CHANNELS_FIRST else 1)
            if len(self.dims) == 1 and of_grad == CHANNELS_FIRST:
                self.row = round_up(self.row, self.gemm.depth)
            self.image_depth = self.image_depth // last.windows * self.row
            self.dims = factors.over_rows(self.dims, taps, self.row)
        elif of_image == CHANNELS_FIRST:
            self.image_depth = self.row = round_up(self.row, self.gemm.depth)
        if taps > 1 or any(dim.kernel > 1 for dim in self.dims):
            self.channels = round_up(self.channels, width // itemsize)
        grad_width = (
            math.gcd(self.row * itemsize, LINE)
            if of_grad == CHANNELS_FIRST
            else factors.panel_width(grad.view.shape[2] * itemsize)
        )
        self.gemm = self.gemm._replace(
            transposed=(of_image != CHANNELS_FIRST, of_grad != CHANNELS_FIRST), widths=(width, grad_width),
            taps=taps, dilation=last.dilation if taps > 1 else 1,
        )  # fmt: skip
        self.lines = self._lines(0, image, self.dims), self._lines(1, grad, self._of_grad)
        if grad_width < SLICE or (self.merge > 1 and self.channels > image.view.shape[2]):
            raise Unsuitable
        for index, (factor, dims) in enumerate(((image, self.dims), (grad, self._of_grad))):
            if self.way.loaders[index] == WINDOWS:
                factor.check_windows(dims, CONSTANT if index else self.plan.border)
            elif not self._tiled(index, factor):
                raise Unsuitable

    def _lines(self, index: int, factor: Factor, dims: Pass) -> Lines:
        each = self.gemm.widths[index] // factor.view.dtype.itemsize
        filling = factors.whole_boxes(factor.view.shape[2], each) if self.gemm.transposed[index] else 1
        return Lines(filling, factors.inside_share(factor.view, dims), factor.grain)

    @property
    def _of_grad(self) -> Pass:
        """The gradient as an image, under a window of one tap."""
        return tuple(PassDim(1, 1, 1, 0, dim.windows) for dim in self.dims)

    def _tiled(self, index: int, factor: Factor) -> Tiled | None:
        if self.way.loaders[index] == CHANNELS_LAST:
            return tiled.channels_last(factor)
        return tiled.channels_first(factor, 1 if self.way.taps > 1 else len(self.dims), self.row)

    @property
    def recomputes(self) -> bool:
        """Whether an infinity may meet a zero that is not in the true sum, and give a false NaN."""
        return self.gemm.tf32x3 or self.way.taps > 1

    def _grad_by_threads(self, grad: Factor, gemm: GemmConfig) -> Loaded:
        pixels = dimensions(grad.view, *spatial_axes(grad.view), 0)
        if len(pixels := coalesce(pixels) or pixels[:1]) > 2:
            return grad.by_threads(gemm, self._of_grad, CONSTANT)
        sides = plain_side(*dimensions(grad.view, 2)), plain_side(*pixels)
        return Loaded(Loading(grad.conversion, 0, CONSTANT, grad.gathers), [grad.header(), sides])

    def loaded(self, image: Factor, grad: Factor, gemm: GemmConfig) -> tuple[Loaded, Loaded]:
        if not self.by_tma:
            return image.by_threads(gemm, self.dims, self.plan.border), self._grad_by_threads(grad, gemm)

        def by_tma(index: int, factor: Factor, dims: Pass, channels: int) -> Loaded:
            found = self.way.loaders[index] != WINDOWS and self._tiled(index, factor)
            return found.loaded(gemm, index) if found else factor.by_windows(gemm, index, dims, channels)

        return by_tma(0, image, self.dims, self.channels), by_tma(1, grad, self._of_grad, grad.view.shape[2])


def _tma_ways(plain: GradientLoop) -> Iterator[tuple[ConvPlan, Way]]:
    plan, (image, grad), itemsize = plain.plan, plain.wholes, plain.gemm.factors[0].itemsize
    of_grad = CHANNELS_LAST if grad.gathers or tiled.channels_last(grad) else WINDOWS
    in_place = [CHANNELS_FIRST] * bool(
        grad.gathers and tiled.channels_first(grad, len(plain.dims), plain.row)
    )
    if factors.is_pointwise(image.view, plain.dims):
        of_image = CHANNELS_LAST if image.gathers or tiled.channels_last(image) else WINDOWS
        widths = {LINE, factors.panel_width(image.view.shape[2] * itemsize)}
        yield from ((plan, Way((of_image, of_grad), width)) for width in widths)
        yield from ((plan, Way((each, each))) for each in in_place)
        return
    if 2 * image.view.shape[2] * itemsize <= CHUNK:
        yield from ((plan, Way((CHANNELS_LAST, each), in_patches=True)) for each in (of_grad, *in_place))
        return
    axis, shared = row_reuse.best_axis(plain.dims, not grad.gathers and not image.gathers, _MOST_SHARED_TAPS)
    for width in factors.box_widths(image.view.shape[2], itemsize):
        yield from ((plan, Way((WINDOWS, each), width)) for each in (of_grad, *in_place))
        for taps in shared * (grad.view.shape[2] * width < LINE * _EVEN_FILTERS):
            yield from (
                (plan.with_last_axis(axis), Way((WINDOWS, each), width, taps))
                for each in (WINDOWS, *in_place)
            )


def candidates(plan: ConvPlan, limits: Limits) -> Iterator[GradientLoop]:
    plain = GradientLoop(plan, Way((THREADS, THREADS)), limits)
    if any(plain.is_staged):  # in case there is no room
        yield GradientLoop(plan, plain.way._replace(may_stage=False), limits)
    yield plain
    for each in _tma_ways(plain) if op_classes.has_tma(plain.gemm, limits) else ():
        with contextlib.suppress(Unsuitable):
            yield GradientLoop(*each, limits)
