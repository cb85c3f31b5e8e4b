"""Orders a GPU call among the streams of the libraries whose arrays it uses."""

from collections.abc import Callable, Iterable

from numcol.arrays import Array
from numcol.cuda import driver


def shares_stream(first: Array, other: Array) -> bool:
    """Whether work on the first one's stream is in order for the other, whatever that stream is."""
    return other.library.idle or (other.library is first.library and not first.library.own_streams)


def run_in_order(first: Array, others: Iterable[Array], launch: Callable[[int], None]) -> None:
    """Launches on the stream of `first`: after what is queued for the others, and before what will be."""
    stream, waits, theirs = first.library.stream(first), first.library.waits, set()
    for other in others:
        if not shares_stream(first, other):
            theirs.add(other.library.stream(other))
            waits |= other.library.waits
    theirs.discard(stream)
    for each in theirs:
        driver.wait_for(first.device, stream, each)
    launch(stream)
    for each in theirs:
        driver.wait_for(first.device, each, stream)
    if waits:
        driver.synchronize(first.device, stream)
