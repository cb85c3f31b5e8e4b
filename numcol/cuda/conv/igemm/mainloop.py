"""How the image reaches the tiled product: in place or staged, and by threads or by the copy engine."""

import math

from numcol.core.indexmath import ceil_div
from numcol.core.tiles import Unsuitable
from numcol.cuda.conv import packing
from numcol.cuda.conv.igemm import heuristics, launching, merged_groups, space_to_depth
from numcol.cuda.conv.igemm.factors import Factor
from numcol.cuda.conv.igemm.launching import LEAST_ROOM, total_bytes
from numcol.cuda.conv.records import FILTER_BLOCK, LINE, WGMMA, Source
from numcol.cuda.conv.schedule import aligned
from numcol.cuda.runtime.launch import Launch, Limits
from numcol.ops.conv.plan import ConvPlan, Pass, PassDim
from numcol.ops.program import IMAGE

_MOST_SHARED_TAPS, _LONGEST_SHIFT = 4, 8  # beyond these, too few stages fit
_EVEN_FILTERS = 128  # with so many, multiplying a whole line takes as long as loading it
_BUSY_ROWS, _SHORT_STEPS = 256, 12
_LEAST_SHARE = 0.85  # of the lines in a padded row, that are outputs


def _used_share(dim: PassDim) -> float:
    """If its taps shared their lines; none where they cannot."""
    shift = (dim.kernel - 1) * dim.dilation
    possible = dim.stride == 1 and 1 < dim.kernel <= _MOST_SHARED_TAPS and shift <= _LONGEST_SHIFT
    return possible * dim.windows / (dim.windows + shift)


def over_whole_rows(dims: Pass) -> Pass:
    *others, last = dims
    return *others, last._replace(kernel=1, windows=last.windows + (last.kernel - 1) * last.dilation)


class Feed:
    """With `shares`, the taps along the last axis share their lines. A `bold` one counts on the copy engine,
    to fold a stride or to multiply float32 in warpgroups, and is unsuitable if that cannot take the image."""

    def __init__(self, plan: ConvPlan, limits: Limits, bold: bool, shares: bool = False) -> None:
        self.plan, self.limits, self.shares = plan, limits, shares
        self.passes = [dims for dims in plan.passes if all(dim.kernel for dim in dims)]
        taps = max(math.prod(dim.kernel for dim in dims) for dims in self.passes)
        shape = heuristics.multiplying(plan.product, False, taps * plan.image.shape[2], limits)
        self.shape = shape = (
            shape._replace(tier=WGMMA)
            if bold and shape.split and limits.capability == heuristics.HOPPER
            else shape
        )
        self.bundle = bundle = merged_groups.size(plan, shape)
        to_image, self.to_weight = heuristics.conversions(plan.product, shape)
        self.image = Factor(merged_groups.bundled(plan.image, bundle), Source(IMAGE), to_image)
        self.groups, self.filters = plan.result.shape[1] // bundle, plan.result.shape[2] * bundle
        self.folding = (
            space_to_depth.fold(plan, shape) if bold and to_image.copies and self.to_weight.copies else None
        )
        self.walked = [self.folding.walked] if self.folding else self.passes

        packed = plan.weight.size * bundle * self.to_weight.target.itemsize * shape.weight_terms
        room = total_bytes(plan.image, plan.weight) - packed
        self.slice = self._slice_length(room)  # images that are staged at a time
        first = self.image.some_images(0, self.slice or plan.result.shape[0])
        self.loaded = self.staged(first) if self.slice else first
        self.staged_bytes = aligned(total_bytes(self.loaded.view)) if self.slice else 0
        self.piece, self.beyond = self._pieces()
        self.channels = self.loaded.view.shape[2] + self.beyond
        if self.folding and not (self.slice and self.piece):
            raise Unsuitable
        if shape.weight_terms > 1 and (self.piece < LINE or room < -LEAST_ROOM):
            raise Unsuitable

    def _slice_length(self, room: int) -> int:
        reads = sum(math.prod(c.kernel / c.stride for c in dims) for dims in self.passes)
        if not (
            self.folding
            or launching.wants_staging(self.image, self.shape, reads * ceil_div(self.filters, 128))
        ):
            return 0
        return launching.slice_length(
            self.plan.result.shape[0], total_bytes(self.staged(self.image).view), room
        )

    def _pieces(self) -> tuple[int, int]:
        """The bytes that the copy engine takes at a time, if any, and the zeros after a tap's channels."""
        piece = min(
            launching.piece_bytes(self.loaded, self.shape, each, self.plan.border) for each in self.walked
        )
        if not piece or (self.groups > 1 and self.filters % FILTER_BLOCK):
            return 0, 0
        # A fold can leave one tap of many, and its packed weights have no room for zeros.
        taps = max(math.prod(dim.kernel for dim in dims) for dims in self.walked)
        beyond = -self.loaded.view.shape[2] % (piece // self.shape.factors[0].itemsize) if taps > 1 else 0
        return (0, 0) if beyond and self.bundle > 1 else (piece, beyond)  # packing would pad each member

    def staged(self, image: Factor) -> Factor:
        return self.folding.staged(image) if self.folding else image.staged(0)[0]

    def staging(self, image: Factor) -> list[Launch]:
        if self.folding:
            return [self.folding.staging(image, self.limits)]
        return packing.launches([image.staged(0)[1]], image.conversion, self.limits)

    @property
    def spans_taps(self) -> bool:
        """Whether a line of the depth spans several taps, while those along the last axis share it."""
        return self.shares and self.piece < LINE

    @property
    def mends(self) -> bool:
        """Whether an infinity can meet a zero that is not in the true sum."""
        plan, sizes = self.plan, self.plan.image.shape[3:]
        padded = any(c.is_padded(size) for each in self.passes for c, size in zip(each, sizes, strict=True))
        # A shared tap's last line can end among the next one's weights. No float8 is infinite.
        overruns = self.spans_taps and not self.shape.promotes
        invented = self.bundle > 1 or bool(self.folding) or overruns or (not plan.real_zeros and padded)
        return self.shape.split or (invented and self.shape.accumulator.kind in "fc")

    def shared_axis(self) -> int | None:
        """The axis whose taps should share their lines, if the copy engine would hold up the tensor cores."""
        plan = self.plan
        if (
            len(plan.passes) > 1
            or self.shape.split
            or not 0 < self.piece * self.filters < LINE * _EVEN_FILTERS
        ):
            return None
        # Shared lines are never split along the depth, which few windows with a long sum need.
        few = plan.result.size // self.filters < _BUSY_ROWS * self.limits.multiprocessors
        (dims,), last = self.walked, len(plan.passes[0]) - 1
        if few and math.prod(c.kernel for c in dims) * self.channels > _SHORT_STEPS * self.shape.depth:
            return None
        free = all(abs(view.strides[2]) == view.dtype.itemsize for view in (plan.image, plan.result))
        axes = range(last, -1 if free else last - 1, -1)
        return next((axis for axis in axes if _used_share(dims[axis]) >= _LEAST_SHARE), None)


def choose(plan: ConvPlan, limits: Limits, bold: bool) -> Feed:
    feed = Feed(plan, limits, bold)
    if (axis := feed.shared_axis()) is not None:
        turned = Feed(plan.with_last_axis(axis), limits, bold, shares=True)
        rows = over_whole_rows(turned.walked[0])
        if turned.piece and launching.piece_bytes(turned.loaded, turned.shape, rows, plan.border):
            return turned
    return feed
