"""Chooses a forward GEMM's main loop: the image in place or staged, and loaded by threads or by TMA.

TMA takes about four cycles a window. Where that would hold up the tensor cores, it loads whole padded rows,
and the taps along the last axis read the same lines, shifted: *row reuse*.
"""

import math

from numcol.core.tiles import Unsuitable
from numcol.cuda.conv import packing
from numcol.cuda.conv.igemm import heuristics, launching, merged_groups, space_to_depth
from numcol.cuda.conv.igemm.launching import LEAST_ROOM, Factor, total_bytes
from numcol.cuda.conv.records import FILTER_BLOCK, LINE, WGMMA, Source
from numcol.cuda.runtime.launch import Launch, Limits
from numcol.jit.scalars import factor_conversions
from numcol.ops.conv.plan import ConvPlan, Pass, PassDim
from numcol.ops.program import IMAGE, aligned

_MOST_TAPS, _LONGEST_SHIFT = 4, 8  # for row reuse; beyond these, too few stages fit
_EVEN_FILTERS = 128  # with this many, multiplying a line takes as long as loading it
_BUSY_ROWS, _SHORT_STEPS = 256, 12  # with fewer rows a multiprocessor and more steps, split-K gains more
_LEAST_SHARE = 0.85  # of the windows in a padded row must be outputs


def _used_share(dim: PassDim) -> float:
    """The share of a padded row's windows that are outputs; 0 if its taps cannot reuse it."""
    shift = (dim.kernel - 1) * dim.dilation
    possible = dim.stride == 1 and 1 < dim.kernel <= _MOST_TAPS and shift <= _LONGEST_SHIFT
    return possible * dim.windows / (dim.windows + shift)


def over_whole_rows(dims: Pass) -> Pass:
    *others, last = dims
    return *others, last._replace(kernel=1, windows=last.windows + (last.kernel - 1) * last.dilation)


class Mainloop:
    """Space-to-depth, and 3xTF32 by `wgmma`, need TMA. They are tried only if it `assumes_tma`, and raise
    `Unsuitable` if TMA cannot load the image after all."""

    def __init__(self, plan: ConvPlan, limits: Limits, assumes_tma: bool, reuses_rows: bool = False) -> None:
        self.plan, self.limits, self.reuses_rows = plan, limits, reuses_rows
        self.passes = [dims for dims in plan.passes if all(dim.kernel for dim in dims)]
        taps = max(math.prod(dim.kernel for dim in dims) for dims in self.passes)
        gemm = heuristics.gemm_config(plan.product, False, taps * plan.image.shape[2], limits)
        if assumes_tma and gemm.tf32x3 and limits.capability == heuristics.HOPPER:
            gemm = gemm._replace(op_class=WGMMA)
        self.gemm = gemm
        self.merge = merge = merged_groups.count(plan, gemm)
        to_image, self.to_weight = factor_conversions(plan.product, gemm.factors)
        self.merged = merged_groups.applied(plan, merge)
        self.image = Factor(self.merged.image, Source(IMAGE), to_image)
        self.groups, self.filters = self.merged.result.shape[1:3]
        copies = to_image.copies and self.to_weight.copies
        self.s2d = space_to_depth.choose(plan, gemm) if assumes_tma and copies else None
        self.walked = [self.s2d.walked] if self.s2d else self.passes  # the passes as the kernel sees them

        packed = plan.weight.size * merge * self.to_weight.target.itemsize * gemm.weight_terms
        room = total_bytes(plan.image, plan.weight) - packed
        self.slice = self._slice_length(room)  # images that are staged at a time
        first = self.image.some_images(0, self.slice or plan.result.shape[0])
        self.loaded = self.staged(first) if self.slice else first
        self.staged_bytes = aligned(total_bytes(self.loaded.view)) if self.slice else 0
        self.box_bytes, self.beyond = self._boxes()
        self.channels = self.loaded.view.shape[2] + self.beyond
        if self.s2d and not (self.slice and self.box_bytes):
            raise Unsuitable
        if gemm.weight_terms > 1 and (self.box_bytes < LINE or room < -LEAST_ROOM):
            raise Unsuitable

    def _slice_length(self, room: int) -> int:
        reads = sum(math.prod(c.kernel / c.stride for c in dims) for dims in self.passes)
        if not (self.s2d or launching.wants_staging(self.image, self.gemm, reads, self.filters)):
            return 0
        size = total_bytes(self.staged(self.image).view)
        return launching.slice_length(self.plan.result.shape[0], size, room)

    def _boxes(self) -> tuple[int, int]:
        """The width of a TMA box (0 without TMA), and the zeros after each tap's channels."""
        box_bytes = min(
            launching.tma_box_bytes(self.loaded, self.gemm, each, self.plan.border) for each in self.walked
        )
        if not box_bytes or (self.groups > 1 and self.filters % FILTER_BLOCK):
            return 0, 0
        # Space-to-depth can leave a single tap, whose packed weights have no room for zeros.
        taps = max(math.prod(dim.kernel for dim in dims) for dims in self.walked)
        beyond = -self.loaded.view.shape[2] % (box_bytes // self.gemm.factors[0].itemsize) if taps > 1 else 0
        return (0, 0) if beyond and self.merge > 1 else (box_bytes, beyond)  # packing would pad each group

    def staged(self, image: Factor) -> Factor:
        return self.s2d.staged(image) if self.s2d else image.staged(0)[0]

    def staging(self, image: Factor) -> list[Launch]:
        if self.s2d:
            return [self.s2d.staging(image, self.limits)]
        return packing.launches([image.staged(0)[1]], image.conversion, self.limits)

    @property
    def spans_taps(self) -> bool:
        """Whether rows are reused while one line of the depth holds several taps."""
        return self.reuses_rows and self.box_bytes < LINE

    @property
    def recomputes(self) -> bool:
        """Whether an infinity may meet a zero that is not in the true sum, and give a false NaN."""
        plan, sizes = self.plan, self.plan.image.shape[3:]
        padded = any(c.is_padded(size) for each in self.passes for c, size in zip(each, sizes, strict=True))
        # With row reuse, a tap's last line can reach into the next tap's weights. No float8 is infinite.
        overruns = self.spans_taps and not self.gemm.promotes
        invented = self.merge > 1 or bool(self.s2d) or overruns or (not plan.real_zeros and padded)
        return self.gemm.tf32x3 or (invented and self.gemm.accumulator.kind in "fc")

    def reuse_axis(self) -> int | None:
        """The axis for row reuse, if TMA would otherwise hold up the tensor cores."""
        plan, loads_slower = self.plan, 0 < self.box_bytes * self.filters < LINE * _EVEN_FILTERS
        if len(plan.passes) > 1 or self.gemm.tf32x3 or not loads_slower:
            return None
        # Row reuse excludes split-K, which few windows with a long sum need.
        few = plan.result.size // self.filters < _BUSY_ROWS * self.limits.multiprocessors
        (dims,), last = self.walked, len(plan.passes[0]) - 1
        if few and math.prod(c.kernel for c in dims) * self.channels > _SHORT_STEPS * self.gemm.depth:
            return None
        free = all(abs(view.strides[2]) == view.dtype.itemsize for view in (plan.image, plan.result))
        axes = range(last, -1 if free else last - 1, -1)
        return next((axis for axis in axes if _used_share(dims[axis]) >= _LEAST_SHARE), None)


def choose(plan: ConvPlan, limits: Limits, assumes_tma: bool) -> Mainloop:
    loop = Mainloop(plan, limits, assumes_tma)
    if (axis := loop.reuse_axis()) is not None:
        turned = Mainloop(plan.with_last_axis(axis), limits, assumes_tma, reuses_rows=True)
        rows = over_whole_rows(turned.walked[0])
        if turned.box_bytes and launching.tma_box_bytes(turned.loaded, turned.gemm, rows, plan.border):
            return turned
    return loop
