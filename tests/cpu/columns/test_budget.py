"""However long the window, planning is brief, and a vector kernel does the work."""

import cProfile
import math
import pstats

import numpy as np
import pytest

import numcol
from numcol.cpu import backend
from numcol.cpu.columns import lines
from numcol.cpu.columns.shuffles import planner as shuffles
from numcol.cpu.columns.shuffles import records
from numcol.cpu.columns.shuffles.planning_time import PlanningTime
from tests.support import cases, reference
from tests.support.cases import Case
from tests.support.cpu.columns import forget_plans, tuned

_MOST_CALLS = 150_000  # of functions, Python's own included: about 50 ms


@pytest.mark.parametrize(
    "case",
    [
        Case((258, 260), (255, 255), "HW"),
        Case((400, 400), (255, 255), "HW", stride=32),
        Case((200, 200), (5, 5), "HW", dilation=100, padding="same", pad_mode="reflect"),
        Case((60, 60, 60), (3, 3, 3), "DHW", dilation=100, padding="same", pad_mode="wrap", stride=3),
        Case((16000,), (16001,), "T", stride=160, padding="same", pad_mode="reflect"),
        Case((100,), (16001,), "T", padding="same", pad_mode="reflect"),
        Case((256, 256, 4), (3, 3), "HWC", dilation=100, padding=100, pad_mode="reflect"),
        Case((500,), (16001,), "T", padding="same", pad_mode="wrap"),
        Case((4,) * 6, (3,) * 6, "ABTDHW", padding=1, pad_mode="reflect"),
    ],
    ids=str,
)
def test_long_windows(rng, monkeypatch, case):
    monkeypatch.setitem(backend.PATHS, "col2im", [*backend.PATHS["col2im"], None])  # no general kernel
    image, cols = (cases.whole_numbers(rng, shape) for shape in (case.shape, case.cols_shape))
    found = []
    for call in (
        lambda: numcol.im2col(image, **case.options, backend="cpu"),
        lambda: numcol.col2im(cols, case.shape, **case.options, backend="cpu"),
    ):
        found.append(call())  # which compiles
        forget_plans()
        with cProfile.Profile() as profile:
            call()
        assert pstats.Stats(profile).total_calls < _MOST_CALLS

    # The two are adjoints, and whole numbers make that exact.
    cases.assert_same_bits(found[0], reference.fast_im2col(image, **case.options))
    assert np.vdot(found[0].astype(float), cols) == np.vdot(image.astype(float), found[1])


def test_shuffles_wait_until_a_new_size_recurs(rng, monkeypatch):
    asked = []
    monkeypatch.setattr(shuffles, "PlanningTime", lambda *given: asked.append(given) or PlanningTime(*given))
    backend._first_sizes.cache_clear()
    forget_plans()
    for size, total in (120, 1), (130, 1), (140, 1), (140, 2), (140, 2):
        case = Case((3, size, 150), (7, 7), "CHW", stride=2, padding=3)
        image = cases.whole_numbers(rng, case.shape)
        cols = numcol.im2col(image, **case.options, backend="cpu")
        cases.assert_same_bits(cols, reference.fast_im2col(image, **case.options))
        assert len(asked) == total * records.AVAILABLE


def test_long_lines_are_cut(rng):
    case = Case((2, math.ceil(2.5 * lines._PIECE)), (3,), "CT", padding=5, pad_mode="reflect")
    image = cases.random_bits(rng, case.shape, "float32")
    with tuned(None, lines.by_lines):
        cases.assert_same_bits(
            numcol.im2col(image, **case.options), reference.fast_im2col(image, **case.options)
        )
