"""When a small call gives up on the pool."""

import pytest

from numcol.cpu.runtime import threads

QUICK, STALLED = 1e-4, 1e-2  # seconds


def backoff_after(durations):
    contention = threads._Contention()
    for start, seconds in enumerate(durations, 1):
        contention.note(start, start + seconds, alone=QUICK)
    return max(contention.until - (start + seconds), 0)


def test_only_stalls_in_a_row_keep_calls_off_the_pool():
    assert backoff_after([QUICK, STALLED, STALLED, STALLED])
    assert not backoff_after([STALLED, STALLED, QUICK, STALLED, STALLED])


def test_the_pool_may_stall_again_as_it_wakes_from_a_backoff():
    assert not backoff_after([STALLED] * 5)


def test_a_backoff_is_long_only_after_long_contention():
    brief, long = backoff_after([STALLED] * 3), backoff_after([STALLED] * 60)
    assert brief < STALLED and 10 * STALLED < long < 1
    assert backoff_after([STALLED] * 60 + [QUICK] + [STALLED] * 3) == pytest.approx(brief)
