"""Seeded families of separable and dense filters. A sweep draws one call for every five of its others:

python -m pytest tests/real_sizes -n auto --sweep 3000 --seed 1 -m gpu -k filters
"""

import itertools
from typing import NamedTuple

import pytest

from tests.support.real_sizes import filters


class Scale(NamedTuple):
    families: int
    images: int  # of a family
    elements: int  # in an image, about
    products: float  # of a direct sum


_SCALES = {
    "cpu": Scale(6, 2, 1 << 19, 1e9),
    "cuda": Scale(24, 3, 1 << 23, 1e11),
    "planned 8.0": Scale(6, 1, 1 << 22, 1e11),
    "planned 9.0": Scale(6, 1, 1 << 22, 1e11),
    "simulated 9.0": Scale(3, 1, 1 << 9, 1e4),
}
_SWEPT_CPU = Scale(0, 3, 1 << 21, 5e9)
_CALLS = 2  # on an image
_SHARE = 5


def pytest_generate_tests(metafunc):
    calls, families = metafunc.config.getoption("--sweep"), []
    of_layers = metafunc.function is test_layers_of_large_filters
    kinds = ["layers"] if of_layers else filters.KINDS
    for place, scale in (_SCALES | {"cpu": _SWEPT_CPU} if calls else _SCALES).items():
        count = -(-calls // (_SHARE * _CALLS * scale.images)) or scale.families
        if of_layers:  # which are too large to simulate
            count = 0 if place.startswith("simulated") else -(-count // len(filters.KINDS))
        for number, kind in zip(range(count), itertools.cycle(kinds)):
            families.append(pytest.param(place, kind, scale, id=f"{place}-{number}-{kind}"))
    metafunc.parametrize("place, kind, scale", families, indirect=["place"])


def test_filters(place, kind, scale, seeded, tally):
    family = filters.draw_family(seeded, kind, scale.elements, scale.products)
    for _ in range(scale.images):
        trial = filters.Trial(seeded, family, place)
        for _ in range(_CALLS):
            trial.run()
        tally(f"filters, {kind}", _CALLS)


def test_layers_of_large_filters(place, kind, scale, seeded, tally):
    tally(f"filters, {kind}", filters.Layers(seeded, scale.elements // 4, place).run())
