"""Runs a `Conv` whose weight is one separable term as that term, under `fastmath`.

The host reads the weight when it is packed, which waits for the GPU. A function must not wait, so it never
splits its weight. Nor can the host look at the image, so the term must be one that is safe on any.
"""

import functools
from collections.abc import Callable

import numpy as np

from numcol.core.tiles import Unsuitable
from numcol.cuda.runtime.launch import Bound, Launch, Runtime
from numcol.internals.numpy import address_of
from numcol.ops.conv import overlap_save
from numcol.ops.conv.plan import ConvPlan
from numcol.ops.program import IMAGE, PACKED, WEIGHT, Addresses, Packing, Program, self_contained
from numcol.ops.separable import low_rank
from numcol.ops.separable.plan import SeparablePlan

_split: set[int] = set()  # the addresses of the packed weights that hold a term's taps


def _at_first_launch(bind: Callable[[Launch], Bound], launch: Launch) -> Bound:
    """Most weights do not split, and should not wait for the kernel to compile."""
    bound = functools.cache(lambda: bind(launch))
    return lambda words, stream: bound()(words, stream)


def conv(
    plan: ConvPlan,
    otherwise: Program,
    runtime: Runtime,
    separable: Callable[[SeparablePlan, Callable[[Launch], Bound]], Program],
) -> Program:
    weight, dtype, packing = plan.weight, plan.product.accumulator, otherwise.packing
    if not low_rank.most_terms(plan, is_gpu=True) or min(weight.strides) < 0:
        return otherwise
    try:
        bind = functools.partial(_at_first_launch, runtime.bind)
        term = low_rank.program(plan, 1, lambda part: separable(part, bind))
    except Unsuitable:
        return otherwise
    (start, taps), function = overlap_save.distinct_taps(plan), self_contained(otherwise)
    last = sum((count - 1) * step for count, step in zip(weight.shape, weight.strides, strict=True))

    def pack(addresses: Addresses, stream: int) -> None:
        copy = np.empty(last + weight.dtype.itemsize, np.uint8)
        runtime.download(addresses[WEIGHT], address_of(copy), copy.size, stream)
        terms = low_rank.split(np.ndarray(taps.shape, taps.dtype, copy, start, taps.strides), 1, dtype)
        _split.discard(addresses[PACKED])
        if terms and terms.is_safe:
            runtime.upload(address_of(terms.taps), addresses[PACKED], terms.taps.nbytes, stream)
            _split.add(addresses[PACKED])
        elif packing:
            packing.run(addresses, stream)

    def run(addresses: Addresses, stream: int) -> None:
        if addresses[PACKED] in _split:
            return term.run([addresses[IMAGE], addresses[PACKED], *addresses[WEIGHT + 1 :]], stream)
        return otherwise.run(addresses, stream)

    size = max(sum(taps.shape) * dtype.itemsize, packing.size if packing else 0)
    key = "term", start, taps, dtype, packing and packing.key
    workspace = max(term.workspace_bytes, function.workspace_bytes)
    return Program(run, workspace, Packing(key, size, pack), function.run)
