"""Seeded families of calls to the functions of windows. A sweep draws one for every seven of its other calls:

python -m pytest tests/real_sizes -n auto --sweep 3500 --seed 1 -m gpu -k windows
"""

from typing import NamedTuple

import pytest

from tests.support.real_sizes import windows


class Scale(NamedTuple):
    families: int
    elements: int  # in an image, about
    taps: float  # of all its windows


_SCALES = {"cpu": Scale(14, 1 << 20, 3e7), "cuda": Scale(28, 1 << 23, 4e9)}
_SWEPT_CPU = Scale(0, 1 << 22, 5e8)
_MEMBERS = 2
_SHARE = 7  # most of these calls compile a kernel


def pytest_generate_tests(metafunc):
    calls, families = metafunc.config.getoption("--sweep"), []
    for place, scale in (_SCALES | {"cpu": _SWEPT_CPU} if calls else _SCALES).items():
        for number in range(-(-calls // (_SHARE * _MEMBERS)) or scale.families):
            kind = windows.KINDS[number % len(windows.KINDS)]
            families.append(pytest.param(place, kind, scale, id=f"{place}-{number}-{kind}"))
    metafunc.parametrize("place, kind, scale", families, indirect=["place"])


def test_windows(place, kind, scale, seeded, tally):
    family = windows.draw_family(seeded, kind)
    for _ in range(_MEMBERS):
        windows.Trial(seeded, family, family.shape(seeded, scale.elements, scale.taps), place).run()
        tally(f"windows, {kind}", 1)
