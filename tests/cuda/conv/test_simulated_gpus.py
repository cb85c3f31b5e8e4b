"""The kernels of real GPUs, on their twins."""

import dataclasses

import numpy as np
import pytest

import numcol
from numcol.cuda.conv.igemm import op_classes, staging
from numcol.cuda.simulator import SimulatedGpu
from numcol.cuda.twins.gpus import GPUS
from tests.support import conv_checks
from tests.support.cuda.conv_cases import (
    AMPERE,
    BIASED,
    BLACKWELL,
    BY_NAME,
    CASES,
    E4M3,
    FORWARD,
    HOPPER,
    IMAGE,
    TURING,
    WEIGHT,
    Case,
    features,
    layer,
    simulate_small_gpu,
    steer,
)

# A warp's product, or a thread's, takes the twins far longer than a warpgroup's. So these sums are short.
OTHERS = [
    (AMPERE, Case("half", FORWARD, layer(24, 72, (9, 7), kernel=2, batch=2), "mma float16", options=BIASED)),
    (AMPERE, Case("float32", IMAGE, layer(20, 12, (5, 6), kernel=2, batch=1), "mma tf32x3", "float32")),
    (
        AMPERE,
        Case("bytes", FORWARD, layer(48, 17, (6, 5), kernel=2), "mma int8", "int8", {"result": "int32"}),
    ),
    (AMPERE, Case("gradient", WEIGHT, layer(16, 24, (7, 8), kernel=2), "mma bfloat16", "bfloat16")),
    (AMPERE, Case("merged groups", FORWARD, layer(4, 4, (5, 5), groups=4, batch=1), "mma packing")),
    (BLACKWELL, Case("float8", FORWARD, layer(40, 33, (5, 6), kernel=2), "mma float8_e4m3fn", options=E4M3)),
    (BLACKWELL, Case("stem", FORWARD, layer(3, 40, (28, 28), "NCHW", 7, 1, 0, stride=7), "mma")),
    (
        BLACKWELL,
        Case(
            "tf32",
            WEIGHT,
            layer(12, 9, (5, 5), kernel=2),
            "mma float32",
            "float32",
            {"compute_dtype": "tf32"},
        ),
    ),
    (BLACKWELL, Case("float32", FORWARD, layer(9, 17, (8, 9), kernel=2, batch=1), "simt", "float32")),
    (
        TURING,
        Case("half", FORWARD, layer(10, 65, (11, 12), kernel=1, batch=1, padding=0), "simt", options=BIASED),
    ),
    (TURING, Case("gradient", WEIGHT, layer(9, 10, (5, 4), "NCHW", 2, 2), "simt", "float32")),
]
# Their sums would be short enough, if `chains` were not told otherwise.
COMPENSATED = [
    (HOPPER, Case("tma", FORWARD, layer(64, 16, (70,), "NWC", 66, 1, 0), "tma compensated")),
    (
        HOPPER,
        Case("tiles", FORWARD, layer(64, 16, (70,), "NWC", 66, 1, pad_mode="wrap"), "multistage compensated"),
    ),
    (TURING, Case("simt", FORWARD, layer(9, 2, (34,), "NWC", 30, 1, 0), "simt compensated", "float32")),
]


def named(pairs):
    return [pytest.param(gpu, case, id="{}.{}-{}".format(*gpu, case.name)) for gpu, case in pairs]


def check(case, capability, rng, monkeypatch):
    ran, execute = [], SimulatedGpu.execute
    simulate_small_gpu(capability, monkeypatch)
    steer(monkeypatch, case.has)
    monkeypatch.setattr(SimulatedGpu, "execute", lambda *given: ran.append(given[1]) or execute(*given))
    conv_checks.check(
        rng, case.operation, case.problem, "simulator", case.dtype, aligned=True, **case.options
    )
    assert set(case.has.split()) <= features(ran)


# Others run these two's code in a fraction of the time.
@pytest.mark.parametrize(
    "case",
    [case for case in CASES if case.name not in ("float32", "narrow float32")],
    ids=lambda case: case.name,
)
def test_hopper(case, rng, monkeypatch):
    check(case.shrunk(HOPPER), HOPPER, rng, monkeypatch)


@pytest.mark.parametrize(("capability", "case"), named(OTHERS))
def test_other_gpus(capability, case, rng, monkeypatch):
    check(case, capability, rng, monkeypatch)


@pytest.mark.parametrize(("capability", "case"), named(COMPENSATED))
def test_compensated_sums(capability, case, rng, monkeypatch):
    monkeypatch.setattr(op_classes, "longest_sum", lambda plan: 32)
    monkeypatch.setattr("numcol.cuda.conv.igemm.forward.LEAST_ROOM", 0)
    monkeypatch.setattr(staging, "room_for", lambda *views: 0)  # or the sums would be split
    check(case, capability, rng, monkeypatch)


@pytest.mark.parametrize(
    "name",
    [
        "odd merged groups",
        "strided signal",
        "narrow boxes",
        "stem's phases",
        "taps past the kernel",
        "narrow gradient",
    ],
)
def test_infinities_reach_only_their_own_sums(name, rng, monkeypatch):
    """These multiply zeros that are not in the true sums."""
    case = BY_NAME[name]
    size = (70,) if "taps past" in name else (29,) if len(case.problem.size) == 1 else (5, 12)
    problem = dataclasses.replace(
        case.problem,
        batch=1,
        size=size,
        filters=min(case.problem.filters, 3 + 13 * (case.operation == IMAGE)),
    )
    simulate_small_gpu(HOPPER, monkeypatch)
    steer(monkeypatch, case.has)
    factors, keywords = problem.factors(rng, case.operation, "float16"), problem.keywords(case.operation)
    spoilt = factors[case.operation == WEIGHT]
    spoilt.flat[-1 if case.operation == WEIGHT else spoilt.size // 2] = np.inf
    exact, slack = conv_checks.expect(case.operation, *factors, **keywords)
    assert np.isfinite(exact).any() and np.isinf(exact).any()
    result = getattr(numcol, case.operation)(*factors, backend="simulator", **keywords)
    conv_checks.assert_close(result, exact, slack)


def test_the_variable_is_read_at_every_call(monkeypatch):
    ran = []
    monkeypatch.setattr("numcol.cuda.simulator.SimulatedGpu.execute", lambda self, *_: ran.append(self.gpu))
    for name in "8.0", "", "9.0":
        monkeypatch.setenv("NUMCOL_SIMULATE", name)
        numcol.im2col(np.ones(4), 2, backend="simulator")
    assert ran == [GPUS["8.0"], GPUS["9.0"]]


@pytest.mark.parametrize("name", ["9", "hopper", "6.1"])
def test_an_unknown_gpu(name, monkeypatch):
    monkeypatch.setenv("NUMCOL_SIMULATE", name)
    with pytest.raises(ValueError, match=rf"NUMCOL_SIMULATE must be one of '7.5', .*'12.0'.*; got '{name}'"):
        numcol.conv(np.ones(4), np.ones(2), backend="simulator")
    assert numcol.conv(np.ones(4), np.ones(2)).tolist() == [2, 2, 2]
