"""Each test is a *family*: one path, one choice of dtypes and options, and many geometries.

By default every path gets a few, in float32. For a long run, with a table of what was reached:

    python -m pytest tests/differential -n auto --geometries 3000 --seed 1 -k "cpu or cuda"

A family depends only on the seed and its own name, so a failure recurs alone, with the same options.
"""

import collections
import dataclasses
import itertools
import zlib

import numpy as np
import pytest

from numcol.cpu.conv.direct import planner as direct
from numcol.ops.program import IMAGE, PACKED, RESULT
from tests.support.cases import pick
from tests.support.differential import trials
from tests.support.differential.arena import Arena
from tests.support.differential.routes import Declined, routes

_QUICK = {"cpu": 4, "simulator": 1, "cuda": 4}
_LONG = {"cpu": 50, "simulator": 10, "cuda": 50}
_MOST_DRAWS = 5000  # for a family's first geometry
_DRAWS_EACH = 15  # for each of the others


def _families(backend, geometries):
    """(route, round, geometries), a round of the routes after another."""
    every = list(routes(backend))
    if not geometries:
        return [(route, 0, _QUICK[backend]) for route in every]
    rounds = (
        (route, turn, _LONG[backend])
        for turn in itertools.count(1)
        for index, route in enumerate(every)
        if (turn + index) % route.period == 0
    )
    return list(itertools.islice(rounds, -(-geometries // _LONG[backend])))


def pytest_generate_tests(metafunc):
    if "route" in metafunc.fixturenames:
        geometries = metafunc.config.getoption("--geometries")
        families = [family for backend in _LONG for family in _families(backend, geometries)]
        metafunc.parametrize(
            "route, turn, count", families, ids=[f"{route}-{turn}" for route, turn, _ in families]
        )


def run_family(rng, route, count, shuffled):
    """Returns how many geometries were checked, and which GPU kernels they had."""
    family, taken, kernels = trials.family(route.operation), [], set()
    most = family.most(route.backend == "simulator")
    draws_left = _MOST_DRAWS
    while len(taken) < count and draws_left:
        draws_left -= 1
        if shuffled and not taken:
            family.shuffle(rng)
        # Those near one that was taken are likely to be taken too, and to need no other kernel.
        geometry = (
            family.vary(rng, pick(rng, taken)) if taken and rng.random() < 0.6 else family.draw(rng, most)
        )
        if family.cost(geometry) > most or geometry in taken:
            continue
        with route.forced(rng, kernels) as patch:
            arena = Arena(rng, route.device, patch)
            try:
                family.attempt(rng, geometry, arena, route.backend)
            except Declined:
                continue
            except Exception as error:
                error.add_note(f"{family}\n{geometry}\n{arena.placings}")
                raise
        taken.append(geometry)
        draws_left = min(draws_left, _DRAWS_EACH * count)
    return len(taken), kernels


def test_family(route, turn, count, request):
    if route.backend == "cuda":
        request.getfixturevalue("gpu")
    route.skip_unless_it_runs_here()
    rng = np.random.default_rng([request.config.getoption("--seed"), zlib.crc32(str(route).encode()), turn])
    checked, kernels = run_family(rng, route, count, shuffled=turn > 0)
    assert checked, "no geometry takes this path: have trials.py draw some that do"
    counts = collections.Counter({route.backend: checked, str(route): checked})
    for kernel in kernels:
        counts[f"kernels: {kernel.name} {getattr(kernel.constants[0], 'op_class', '')}"] += 1
    request.node.user_properties.append(("geometries", dict(counts)))


def _misplaced(slot, shift):
    """A path whose kernels take one of their buffers to lie elsewhere."""

    def fault(program):
        def moved(run):
            return lambda given, stream: run(
                [at + shift * (index == slot) for index, at in enumerate(given)], stream
            )

        packing = program.packing and program.packing._replace(run=moved(program.packing.run))
        return program._replace(run=moved(program.run), packing=packing, unpacked=None)

    return fault


@pytest.mark.parametrize(
    ("fault", "complaint"),
    [
        (_misplaced(IMAGE, 4), "are wrong"),
        (_misplaced(RESULT, -4), "stray writes"),
        (_misplaced(PACKED, -256), "stray writes"),
    ],
    ids=["image", "result", "packed weights"],
)
def test_a_planted_fault_is_found(rng, monkeypatch, fault, complaint):
    for share in "FENCED_SHARE", "FRESH_SHARE":  # either would let the fault end the process
        monkeypatch.setattr(Arena, share, 0)
    route = next(route for route in routes("cpu") if route.operation == "conv" and route.path is direct.conv)
    faulty = dataclasses.replace(route, path=lambda plan: fault(route.path(plan)))
    with pytest.raises(AssertionError, match=complaint):
        run_family(rng, faulty, 20, shuffled=False)
