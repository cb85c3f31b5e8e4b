"""When a small call gives up on the pool."""

from numcol.cpu import threads

QUICK, STALLED = 1e-4, 1e-2  # seconds


def respite_after(durations):
    crowding = threads._Crowding()
    for start, seconds in enumerate(durations, 1):
        crowding.note(start, start + seconds, alone=QUICK)
    return crowding.until > len(durations)


def test_only_stalls_in_a_row_keep_calls_off_the_pool():
    assert respite_after([QUICK, STALLED, STALLED, STALLED])
    assert not respite_after([STALLED, STALLED, QUICK, STALLED, STALLED])


def test_the_pool_may_stall_again_as_it_wakes_from_a_respite():
    assert not respite_after([STALLED] * 5)
