"""Seeded calls of im2col and col2im with `at`. A sweep draws one for every ten of its other calls:

python -m pytest tests/real_sizes -n auto --sweep 3000 --seed 1 -k places
"""

from tests.support import places

# How many the suite draws, and about the most pixels and entries.
_SCALES = {"cpu": (12, 1 << 19, 1 << 20), "cuda": (24, 1 << 22, 1 << 23), "simulated 9.0": (2, 300, 600)}
_SWEPT_CPU = 0, 1 << 22, 1 << 23
_SHARE = 10
_RANKS, _DTYPES = (2, 1, 2, 3), ("float32", "uint8", "float16", "float64", "complex64")


def pytest_generate_tests(metafunc):
    calls, drawn = metafunc.config.getoption("--sweep"), []
    for place, (count, *scale) in (_SCALES | {"cpu": _SWEPT_CPU} if calls else _SCALES).items():
        for number in range(-(-calls // _SHARE) or count):
            dtype = _DTYPES[number % len(_DTYPES)] if calls else _DTYPES[0]
            drawn.append((place, _RANKS[number % len(_RANKS)], dtype, scale, number))
    ids = [f"{place}-{number}-{dtype}" for place, _, dtype, _, number in drawn]
    metafunc.parametrize(
        "place, rank, dtype, scale", [each[:-1] for each in drawn], indirect=["place"], ids=ids
    )


def test_places(place, rank, dtype, scale, seeded, tally):
    places.check(seeded, *places.draw(seeded, rank, *scale), place.backend, dtype)
    tally("places", 1)
