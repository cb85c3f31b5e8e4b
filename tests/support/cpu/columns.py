"""How to make im2col and col2im take one of the CPU's fast paths, and geometries that suit those."""

import contextlib
import math

import pytest

import numcol
from numcol.cpu import backend
from numcol.cpu.columns import budget, lines, strips
from numcol.cpu.columns.shuffles import blocking
from numcol.cpu.columns.strided import copies, gather, im2col, scatter, streams
from numcol.cpu.runtime import threads
from numcol.runtime import dispatch
from tests.support import cases
from tests.support.cases import Case, pick

SETTINGS = [
    (threads, "_BYTES_PER_THREAD", [256]),
    (threads, "_LEAST_TILE_BYTES", [512, 8 << 10, 1 << 20]),
    (im2col, "_LEAST_SCRATCH", [256, 2048, 64 << 10]),
    (scatter, "_LEAST_SCRATCH", [512, 4096, 64 << 10]),
    (streams, "LEAST_BYTES", [0, 1 << 40]),
    (im2col, "_LEVEL_COSTS", [im2col._LEVEL_COSTS._replace(longest_run=64)]),
    (im2col, "_FEW_THREADS", [1]),
    (streams, "_LEAST_GAP", [1]),
    (streams, "_TURN", [64, 384]),
    (streams, "_LONGEST_TURN", [400]),
    (copies, "_LEAST_OVERRUNS", [2, 7]),
    (gather, "_SHORT_ROW", [1]),
    (scatter, "_LEAST_SKEWED", [2, 12]),
    (gather, "_LONGEST_MASK", [64, 1024]),
    (blocking, "_MOST_VECTORS", [1, 2, 24]),
    (strips, "_LONGEST_STRIP", [1, 7, 1024]),
    (lines, "_LONG_LINE", [1, 16]),
    (copies, "_LEAST_STREAMED", [0, 1 << 40]),
    (copies, "_LEAST_RUN", [16]),
    (copies, "_LEAST_RAGGED_RUN", [16]),
    (copies, "_LEAST_PIECE", [16]),
]


def forget_plans():
    dispatch.forget_plans()


@contextlib.contextmanager
def tuned(rng=None, *paths):
    """Plans made inside try `paths` before the general kernels. With `rng`, their constants shrink."""
    with pytest.MonkeyPatch.context() as patch:
        for name in "im2col", "col2im":
            patch.setitem(backend.PATHS, name, [path for path in backend.PATHS[name] if path in paths])
        patch.setattr(budget, "_LEAST_MICROSECONDS", math.inf)
        for module, name, choices in SETTINGS if rng else []:
            patch.setattr(module, name, pick(rng, choices))
        forget_plans()
        try:
            with numcol.use_backend("cpu"):
                yield
        finally:
            forget_plans()


def usual_case(rng):
    """As in a network: long runs, a small window, and a stride of one or two."""
    rank = pick(rng, [1, 2, 2, 2, 3])
    sizes = [int(rng.integers(1, 10)) for _ in range(rank - 1)]
    sizes.append(int(rng.integers(1, pick(rng, [12, 40, 150, 300]))))
    channels, spatial = pick(rng, [1, 2, 3, 4, 8, 17, 37, 70] if sizes[-1] < 40 else [1, 2, 3]), "DHW"[-rank:]
    kernel = tuple(pick(rng, [1, 2, 3, 3, 3, 4, 5]) for _ in sizes)
    shape, layout = pick(
        rng, [((2, channels, *sizes), f"NC{spatial}"), ((2, *sizes, channels), f"N{spatial}C")]
    )
    return Case(
        shape, kernel, layout,
        stride=pick(rng, [1, 1, 1, 2, 2, kernel]),
        padding=pick(rng, ["same", "same", "same_lower", "full", "cover"]),
        dilation=pick(rng, [1, 1, 1, 2]),
        pad_mode=cases.draw_pad_mode(rng, rank, 6),
        flip=bool(rng.random() < 0.15),
    )  # fmt: skip
