"""Seeded families of calls. For a long run, with a count of what was checked:

    python -m pytest tests/real_sizes -n auto --sweep 10000 --seed 1 -m gpu

A family depends only on the seed and its own name, so a failure recurs alone, with the same options.
"""

import itertools
from typing import NamedTuple

import pytest

from tests.real_sizes.conftest import GPUS
from tests.support.real_sizes import draws
from tests.support.real_sizes.calls import Columns, Convolutions


class Scale(NamedTuple):
    families: int  # of convolutions, and of columns
    members: int
    products: float  # at most, in a convolution
    elements: int  # in an array


_SCALES = {
    "cpu": Scale(6, 3, 3e8, 1 << 20),
    "cuda": Scale(8, 3, 2e10, 1 << 23),
    "planned": Scale(60, 2, 2e10, 1 << 23),
    "simulated": Scale(2, 1, 2e5, 1 << 12),
}
_SWEPT_MEMBERS = {"cpu": 12, "cuda": 30, "planned": 10, "simulated": 1}
_CALLS = 6  # of a member of each kind of family
# Every third family has another of all dtypes.
_DTYPES = [
    dtype
    for pair, other in zip(itertools.cycle(itertools.combinations(draws.COMMON, 2)), draws.DTYPES[3:])
    for dtype in (*pair, other)
]


def pytest_generate_tests(metafunc):
    calls, families = metafunc.config.getoption("--sweep"), []
    places = "cpu", "cuda", *(f"{kind} {gpu}" for kind in ("planned", "simulated") for gpu in GPUS)
    for index, place in enumerate(places):
        scale = _SCALES[kind := place.split()[0]]
        if calls:
            members = _SWEPT_MEMBERS[kind]
            scale = scale._replace(families=-(-calls // (_CALLS * members)), members=members)
        # Outside a sweep, each planned GPU takes every other family.
        halved = kind == "planned" and not calls
        for number in range(scale.families)[index % 2 :: 2] if halved else range(scale.families):
            dtype = _DTYPES[number % len(_DTYPES)]
            families.append(pytest.param(place, dtype, scale, id=f"{place}-{number}-{dtype}"))
    metafunc.parametrize("place, dtype, scale", families, indirect=["place"])


def test_convolutions(place, dtype, scale, seeded, tally):
    usage = draws.conv_usage(seeded, dtype)
    for problem in itertools.islice(draws.conv_family(seeded, scale.products, scale.elements), scale.members):
        tally("convolutions", Convolutions(seeded, problem, usage, place).run())


def test_columns(place, dtype, scale, seeded, tally):
    usage = draws.columns_usage(seeded, dtype)
    for case in itertools.islice(draws.columns_family(seeded, scale.elements), scale.members):
        tally("columns", Columns(seeded, case, usage, place).run())
