"""Rules that choose between the kernels for columns."""

import math

from numcol.core.dtypes import Reduction
from numcol.core.indexmath import CONSTANT
from numcol.core.tiles import Unsuitable
from numcol.cuda.columns import col2im_boxes, im2col_gather, im2col_tiles, locality, widening
from numcol.cuda.runtime.launch import CHUNK, Launch, Limits, Variant
from numcol.ops.columns.plan import Plan, merge_channels


def scattered_im2col(plan: Plan, pad: bytes, alignment: int, limits: Limits) -> Launch:
    if not locality.favours_tiles(plan, alignment, limits):
        raise Unsuitable
    return im2col_tiles.launch(plan, pad, alignment, limits)


def scattered_col2im(plan: Plan, reduction: Reduction, fill: bytes, alignment: int, limits: Limits) -> Launch:
    if not locality.favours_boxes(plan, alignment):
        raise Unsuitable
    return col2im_boxes.launch(plan, reduction, fill, alignment, limits)


def im2col_at_other_sizes(plan: Plan, alignment: int, limits: Limits) -> list[Variant]:
    """The kernels that the image's size chooses between: compiled together, a new size needs none."""
    if not plan.spatial:
        return []
    narrow = widening.with_wide_channels(widening.without_pointwise(plan), alignment)[0]
    variants = [im2col_gather.variant(narrow)]
    last = merge_channels(plan._replace(border=CONSTANT)).spatial[-1]
    if (
        last.tap_step == plan.pixel_bytes
        and math.gcd(last.kernel, last.stride) * plan.pixel_bytes % CHUNK == 0
    ):
        variants.append(im2col_gather.variant(narrow._replace(pixel_bytes=CHUNK)))
    if locality.favours_tiles(plan, alignment, limits, at_any_size=True):
        variants.append(im2col_tiles.variant(plan))
    return variants if len(variants) > 1 else []
