"""The GPU's kernels in order of preference. The simulator takes the same ones."""

from numcol import general
from numcol.cuda import col2im_gather, im2col_tiles, im2col_vectors
from numcol.cuda.launch import Launch, Limits, Variant
from numcol.dtypes import Reduction
from numcol.indexmath import ceil_div
from numcol.plan import Plan


def _general(module: str, constant: object, table: list[int], elements: int, limits: Limits) -> Launch:
    threads = limits.threads // 4
    variant = Variant(module, (constant,), general.TABLE_WORDS)
    return Launch(variant, ceil_div(elements, threads), threads, 0, table[general.FIRST_RECORD :])


def general_im2col(plan: Plan, pad: bytes, alignment: int, limits: Limits) -> Launch:
    return _general(
        "im2col_general", plan.pixel_bytes, general.table(plan, plan.entries, pad), plan.entries, limits
    )


def general_col2im(plan: Plan, reduction: Reduction, fill: bytes, alignment: int, limits: Limits) -> Launch:
    return _general("col2im_general", reduction, general.table(plan, plan.pixels, fill), plan.pixels, limits)


IM2COL_PATHS = [im2col_vectors.launch, im2col_tiles.launch, general_im2col]
COL2IM_PATHS = [col2im_gather.launch_as_copy, col2im_gather.launch, general_col2im]
