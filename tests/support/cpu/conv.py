"""How to make a convolution take one of the CPU's fast paths, layers that suit those, and their check."""

import contextlib
import dataclasses

import numpy as np
import pytest

import numcol
from numcol.cpu import backend
from numcol.cpu.conv.common import channels_last, epilogue, packing, schedule
from numcol.cpu.conv.common.configs import ALONG_FILTERS, ALONG_GROUPS, ALONG_PIXELS
from numcol.cpu.conv.direct import indirection, selection, sizing, tiles
from numcol.cpu.conv.direct import planner as direct
from numcol.cpu.conv.weight_gradient import depthwise as depthwise_gradient
from numcol.cpu.conv.weight_gradient import planner as weight_gradient
from numcol.cpu.conv.weight_gradient import tiles as gradient_tiles
from numcol.cpu.conv.winograd import planner as winograd
from numcol.cpu.conv.winograd import transforms
from numcol.cpu.runtime import threads
from numcol.runtime import dispatch
from tests.support import conv_checks
from tests.support.cases import PAD_MODES, Guarded, fenced, pick, random_bits
from tests.support.conv_problems import Problem, random_values

LANES = {"filters": ALONG_FILTERS, "groups": ALONG_GROUPS, "pixels": ALONG_PIXELS}
COUNTS = (1, 3, 4, 16, 17, 32, 65)
SETTINGS = [
    (threads, "_BYTES_PER_THREAD", [256]),
    (sizing, "_SUMS_BYTES", [512, 8 << 10, 1 << 20]),
    (sizing, "_CHUNK_BYTES", [2048, 1 << 20]),
    (sizing, "_CHUNK_UNIT", [1, 16]),
    (sizing, "_SMALL_WEIGHT_BYTES", [1, 4096, 1 << 20]),
    (tiles, "_STREAMED_BYTES", [0, 1 << 30]),
    (direct, "_FEW_WINDOWS", [0, 0, 1 << 20]),
    (packing, "_CACHED_BYTES", [0]),
    (packing, "_PREFETCHED_BYTES", [0]),
    (schedule, "_CACHED_BYTES", [0, 1 << 30]),
    (sizing, "_GROUP_RUN_BYTES", [64, 1024]),
    (sizing, "_LEAST_WINDOWS", [4, 48]),
    (indirection, "_MOST_REGIONS", [0, 4, 64, 64]),
    (packing, "_TILE_BYTES", [1, 1 << 20]),
    (epilogue, "_TILE_NUMBERS", [64, 4096]),
    (gradient_tiles, "_SUMS_BYTES", [4096, 1 << 20]),
    (gradient_tiles, "_GRADIENT_BYTES", [1024, 1 << 20]),
    (gradient_tiles, "_LEAST_WINDOWS", [4, 64]),
    (gradient_tiles, "_PARTIAL_COST", [1]),
    (gradient_tiles, "_PLAIN_TILES", [4, 128]),
    (gradient_tiles, "_FEW_ROWS", [0, 64]),
    (depthwise_gradient, "_SUMS_BYTES", [1, 1 << 20]),
    (depthwise_gradient, "_MOST_WINDOWS", [8, 512]),
    (channels_last, "_TILE_NUMBERS", [100, 8192]),
    (winograd, "_LEAST_CHANNELS", [0]),
    (winograd, "_DISTANT_BYTES", [0, 1 << 30]),
    (winograd, "_LEAST_PATCHES", [1]),
    (winograd, "_MOST_PRODUCTS", [4]),
    (winograd, "_MOST_PACKINGS", [0, 1 << 20]),
    (winograd, "_CHUNK", [5, 64]),
    (winograd, "_TILE_PATCHES", [(2, 2, 2), (16, 32, 64)]),
    (transforms, "ALGORITHMS", [transforms.ALGORITHMS, transforms.ALGORITHMS[::-1]]),
    (winograd, "_FILTER_BYTES", [64, 512]),
]


@contextlib.contextmanager
def tuned(rng, path=direct.conv, along=None):
    """Plans made inside must take `path`, or the fast weight gradient, with their vectors `along` an axis."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setitem(backend.PATHS, "conv", [path, None])
        patch.setitem(backend.PATHS, "conv_grad_weight", [weight_gradient.weight_gradient, None])
        patch.setattr(direct, "_layers", {})
        for module, name, choices in SETTINGS:
            patch.setattr(module, name, pick(rng, choices))
        if along is not None:
            every = selection.candidates
            patch.setattr(selection, "candidates", lambda plan: [c for c in every(plan) if c.along == along])
            patch.setattr(gradient_tiles, "_VECTOR_AXES", [along])
        dispatch.forget_plans()
        try:
            with numcol.use_backend("cpu"):
                yield
        finally:
            dispatch.forget_plans()


def layer(rng, most=3_000_000, **fixed):
    """As in a network: many channels or many groups, and a small window."""
    rank = len(fixed["kernel"]) if "kernel" in fixed else pick(rng, [1, 2, 2, 2, 3])
    while True:
        groups = pick(rng, [1, 1, 2, 16, 19, 32])
        counts = COUNTS if groups < 16 else (1, 1, 1, 2, 4)
        problem = Problem(
            pick(rng, ["NC{}", "N{}C", "N{}C"]).format("DHW"[-rank:]),
            tuple(rng.integers(1, [0, 200, 30, 10][rank], rank).tolist()),
            tuple(pick(rng, [1, 2, 3, 3, 3, 5]) for _ in range(rank)),
            pick(rng, counts), pick(rng, counts), pick(rng, [1, 2, 3]), groups,
            stride=pick(rng, [1, 1, 2]),
            padding=pick(rng, ["same", "same", "same_lower", "full", "cover"]),
            dilation=pick(rng, [1, 1, 1, 2]),
            pad_mode=pick(rng, ("constant",) * 6 + PAD_MODES),
            flip=bool(rng.random() < 0.2),
        )  # fmt: skip
        problem = dataclasses.replace(problem, **fixed)
        if problem.work <= most:
            return problem


def placed(rng, values):
    """With odd strides, or misaligned, or against a page that must not be read."""
    if rng.random() < 0.15:
        return Guarded(rng, values, strided=True).array
    if rng.random() < 0.1:
        return np.frombuffer(b"\0" + values.tobytes(), values.dtype, offset=1).reshape(values.shape)
    return fenced(values, rng.random() < 0.5)


def check(rng, operation, problem, dtype="float32", second=None, result=None, compute_dtype=None):
    values = list(problem.factors(rng, operation, dtype, second))
    if operation in ("conv", "conv_transpose") and rng.random() < 0.3:
        values.append(random_values(rng, problem.bias_shape(operation), result or dtype))
    keywords = problem.keywords(operation) | {"compute_dtype": compute_dtype}
    exact, slack = conv_checks.expect(operation, *values, **keywords)
    out = Guarded(rng, random_bits(rng, exact.shape, result or dtype), rng.random() < 0.15)
    getattr(numcol, operation)(*(placed(rng, array) for array in values), out=out.array, **keywords)
    conv_checks.assert_close(out.array, exact, slack, problem)
    assert out.intact(), problem
