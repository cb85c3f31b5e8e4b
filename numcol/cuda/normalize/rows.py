"""Plans `rows_kernel`."""

from typing import NamedTuple

from numcol.core.dtypes import FLOAT32
from numcol.core.indexmath import ceil_div
from numcol.core.tiles import Unsuitable
from numcol.cuda.pointwise import access
from numcol.cuda.pointwise.access import Access
from numcol.cuda.pointwise.vectors import vector_length
from numcol.cuda.runtime.launch import Limits, Schedule, check_short
from numcol.cuda.twins.block import WARP
from numcol.jit.tables import divisor
from numcol.ops.normalize.plan import RowsPlan
from numcol.ops.normalize.sums import word_of
from numcol.ops.pointwise.applying import Applied
from numcol.ops.pointwise.plan import size_of

_TURNS, _MOST_TURNS = 4, 16  # vectors of a thread
_LEAST_LANES = 4  # which read whole sectors


class Form(NamedTuple):
    """The *lanes* of a row are a power of two of threads. Each has `turns` vectors of `length` elements."""

    applied: Applied
    accesses: tuple[Access, ...]
    length: int
    turns: int
    warp: int  # lanes that add their sums by shuffles
    is_wide: bool  # whether a row has more lanes than that, which then go through shared memory
    threads: int


def schedule(plan: RowsPlan, limits: Limits) -> Schedule:
    formula, dims, buffers = plan.pointwise
    length, rows = vector_length(plan.pointwise), size_of(dims[1:])
    vectors = dims[0].extent // length
    wanted = max(ceil_div(vectors, _TURNS), min(vectors, _LEAST_LANES))
    lanes = min(1 << (wanted - 1).bit_length(), limits.threads)
    turns, threads = ceil_div(vectors, lanes), max(lanes, limits.threads // 4)
    if turns > _MOST_TURNS:
        raise Unsuitable
    check_short(rows)
    warp = WARP if limits.warp == WARP else 1  # Numba's simulator has no shuffles
    accesses = tuple(access.access_of(each, at, dims, [(0, length)]) for at, each in enumerate(buffers))
    form = Form(
        Applied.of(formula, buffers[-1].dtype),
        accesses,
        length,
        turns,
        warp,
        lanes > warp,
        threads,
    )
    records = [
        (rows, vectors, lanes.bit_length() - 1),
        [word_of(each, FLOAT32) for each in (1 / dims[0].extent, plan.eps)],
        [divisor(dim.extent) for dim in dims[1:-1]],
        access.words_of(buffers, dims),
    ]
    blocks, shared = ceil_div(rows, threads // lanes), form.is_wide * 2 * FLOAT32.itemsize * threads // warp
    return Schedule([access.launch(".normalize.rows_kernel", form, blocks, threads, shared, records)])
