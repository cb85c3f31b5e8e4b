"""The GPU's kernels in order of preference. The simulator takes the same ones."""

import math

from numcol.cuda.columns import col2im_boxes, col2im_gather, im2col_gather, im2col_tiles
from numcol.cuda.launch import CHUNK, Launch, Limits, Variant
from numcol.dtypes import Reduction
from numcol.indexmath import CONSTANT, ceil_div
from numcol.jit import general
from numcol.jit.tables import FIRST_RECORD
from numcol.plan import Plan, merge_channels, widen_channels


def _general(module: str, constant: object, table: list[int], elements: int, limits: Limits) -> Launch:
    threads = limits.threads // 4
    variant = Variant(module, (constant,), general.TABLE_WORDS)
    return Launch(variant, ceil_div(elements, threads), threads, 0, table[FIRST_RECORD:], waves=4)


def general_im2col(plan: Plan, pad: bytes, alignment: int, limits: Limits) -> Launch:
    table = general.table(plan, plan.entries, pad)
    return _general("im2col_general", plan.pixel_bytes, table, plan.entries, limits)


def general_col2im(plan: Plan, reduction: Reduction, fill: bytes, alignment: int, limits: Limits) -> Launch:
    return _general("col2im_general", reduction, general.table(plan, plan.pixels, fill), plan.pixels, limits)


IM2COL_PATHS = [im2col_gather.launch, im2col_tiles.launch, general_im2col]
COL2IM_PATHS = [col2im_gather.launch, col2im_boxes.launch, general_col2im]


def im2col_at_other_sizes(plan: Plan) -> list[Variant]:
    """The kernels that the image's width chooses between: compiled together, a new size needs none."""
    factor = CHUNK // plan.pixel_bytes
    if not plan.spatial or widen_channels(plan, factor):
        return []
    last = merge_channels(plan._replace(border=CONSTANT)).spatial[-1]
    if last.tap_step != plan.pixel_bytes or math.gcd(last.kernel, last.stride) % factor:
        return []
    return []
