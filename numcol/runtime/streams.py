"""Orders a GPU call among the streams of the libraries whose arrays it uses."""

from collections.abc import Callable, Iterable

from numcol.core.errors import BackendError
from numcol.cuda.runtime import driver
from numcol.runtime.arrays import Array


def shares_stream(first: Array, other: Array) -> bool:
    """Whether work on the first one's stream is in order for the other, whatever that stream is."""
    return other.library.idle or (other.library is first.library and not first.library.own_streams)


def _to_join(device: int, stream: int, theirs: set[int]) -> set[int]:
    """Those of `theirs` that `stream` can wait for: in a CUDA graph, only others of the graph."""
    captured = {each for each in (stream, *theirs) if driver.is_capturing(device, each)}
    if captured and stream not in captured:
        raise BackendError(
            "this call cannot be captured in a CUDA graph, since it runs on the stream of its first "
            "argument, and another argument's is being captured"
        )
    return theirs & captured if captured else theirs


def run_in_order(first: Array, others: Iterable[Array], launch: Callable[[int], None]) -> None:
    """Launches on the stream of `first`: after what is queued for the others, and before what will be."""
    stream, waits, theirs = first.library.stream(first), first.library.waits, set()
    for other in others:
        if not shares_stream(first, other):
            theirs.add(other.library.stream(other))
            waits |= other.library.waits
    theirs.discard(stream)
    if theirs:
        theirs = _to_join(first.device, stream, theirs)
    if waits:
        driver.check_waitable(first.device, stream)
    elif first.library.own_streams:
        driver.check_usable(first.device, stream)
    for each in theirs:
        driver.wait_for(first.device, stream, each)
    launch(stream)
    for each in theirs:
        driver.wait_for(first.device, each, stream)
    if waits:
        driver.synchronize(first.device, stream)
