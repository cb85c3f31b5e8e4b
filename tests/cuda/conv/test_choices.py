"""The planner of implicit GEMMs: what it chooses for usual layers, and that any choice is right."""

import numpy as np
import pytest

import numcol
from numcol.cuda import backend as cuda_backend
from numcol.cuda.conv import packing, taps_last
from numcol.cuda.conv.igemm import tiles
from numcol.cuda.simulator import SimulatedGpu
from numcol.runtime import dispatch
from tests.real_sizes import networks
from tests.support import conv_checks
from tests.support.cases import pick
from tests.support.conv_problems import OPERATIONS, Problem
from tests.support.cuda.conv_cases import FORWARD, HOPPER, IMAGE, WEIGHT, simulate_small_gpu

_SIZES = {1: [16, 40, 70, 130], 2: [4, 5, 7, 8, 12, 16], 3: [3, 4, 8]}
_TAPS = {1: [2, 3, 5, 7, 11, 16], 2: [1, 2, 3, 3, 4, 5], 3: [1, 2, 3]}
_CHANNELS = [1, 3, 8, 12, 16, 24, 32, 40, 58, 64, 96, 160, 320]


@pytest.fixture(autouse=True)
def fresh_programs():
    dispatch.forget_plans()
    yield
    dispatch.forget_plans()


def kernels_on_an_h100(operation, text, channels_last, monkeypatch):
    found, problem = [], networks.batched(networks.parse(text), 32, 2e10)
    monkeypatch.setenv("NUMCOL_SIMULATE", "9.0")
    monkeypatch.setattr(
        SimulatedGpu, "execute", lambda self, launch, addresses: found.append(launch.variant.name)
    )
    options, shapes = problem.options, [problem.image_shape, problem.weight_shape, problem.result_shape]
    if channels_last:
        shapes = [(shape[0], *shape[2:], shape[1]) for shape in shapes]
        options = options | {"layout": f"N{problem.layout[2:]}C"}
    image, weight, grad = (np.empty(shape, np.float16) for shape in shapes)
    arguments = {
        FORWARD: (image, weight),
        IMAGE: (grad, weight, image.shape),
        WEIGHT: (grad, image, weight.shape),
    }
    getattr(numcol, operation)(*arguments[operation], backend="simulator", **options)
    return " ".join(found)


@pytest.mark.parametrize(
    ("operation", "text", "channels_last", "kernels"),
    [
        (FORWARD, "30x40 384>96 k1", False, "tma"),
        (IMAGE, "30x40 384>96 k1", False, "tma"),
        (WEIGHT, "30x40 384>96 k1", False, "tma split_k"),
        (IMAGE, "16x16 1280>640 k3 p1", True, "tma"),
        (IMAGE, "224x224 3>768 k16 s16", True, "tma"),
        (IMAGE, "512 256>512 k16 s8 p4", True, "tma"),
        (IMAGE, "56x56 128>128 k3 s2 p1", True, "tma"),
        (IMAGE, "56x56 144>144 k3 s2 p1 g144", False, "direct"),
        (WEIGHT, "32x32 1280>1280 k3 p1", False, "packing tma taps_last"),
    ],
)
def test_nothing_is_copied_that_could_be_loaded_in_place(
    operation, text, channels_last, kernels, monkeypatch
):
    assert kernels_on_an_h100(operation, text, channels_last, monkeypatch) == kernels


def draw(rng, operation, most_work):
    while True:
        rank, is_pointwise = pick(rng, [1, 2, 2, 3]), rng.random() < 0.2
        is_strided = rng.random() < (0.25 if operation in (FORWARD, WEIGHT) else 0.7)
        kernel = tuple(1 if is_pointwise else pick(rng, _TAPS[rank]) for _ in range(rank))
        layout = pick(rng, ["NC{}", "N{}C"]).format("DHW"[-rank:])
        pads = [pick(rng, [(taps // 2,) * 2, tuple(rng.integers(taps, size=2).tolist())]) for taps in kernel]
        problem = Problem(
            layout, tuple(pick(rng, _SIZES[rank]) for _ in kernel), kernel,
            pick(rng, _CHANNELS), pick(rng, _CHANNELS), pick(rng, [1, 2, 3]), pick(rng, [1, 1, 1, 1, 2]),
            stride=tuple(pick(rng, [1, 2, 2, 3, taps]) if is_strided else 1 for taps in kernel),
            padding=tuple(pads), dilation=1 if is_strided else pick(rng, [1, 1, 1, 2]),
            flip=rng.random() < 0.15,
        )  # fmt: skip
        fits = all(2 * taps - 1 <= size for taps, size in zip(kernel, problem.size, strict=True))
        if fits and problem.work <= most_work:
            return problem


@pytest.mark.parametrize("operation", OPERATIONS)
@pytest.mark.parametrize("backend", ["simulator", "cuda"])
def test_any_choice_is_right(operation, backend, rng, monkeypatch, request):
    def any_way(found, limits):
        """Each way is as likely, however many tiles it has."""
        ways = {}
        for choice, candidate in found:
            ways.setdefault(id(candidate), []).append((choice, candidate))
        return pick(rng, pick(rng, [*ways.values()])) if ways else cheapest([], limits)

    if backend == "cuda":
        request.getfixturevalue("gpu")
        real = cuda_backend.limits
        monkeypatch.setattr(cuda_backend, "limits", lambda device: real(device)._replace(multiprocessors=3))
    else:
        simulate_small_gpu(HOPPER, monkeypatch)
    cheapest = tiles.cheapest
    monkeypatch.setattr(tiles, "cheapest", any_way)
    monkeypatch.setattr(taps_last, "_LEAST_WEIGHTS", 0)
    monkeypatch.setattr(packing, "_BUSY_THREADS", 64)
    for _ in range(10 if backend == "cuda" else 5):
        problem = draw(rng, operation, 1e8 if backend == "cuda" else 1e6)
        conv_checks.check(
            rng, operation, problem, backend, "float16", biased=rng.random() < 0.5, aligned=True
        )
