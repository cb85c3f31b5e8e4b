"""Plans `digest_kernel`, which notices changes in the GPU's memory at the speed of reading it."""

from numcol.cuda.runtime.launch import Launch, Limits, Variant
from numcol.jit import digests

PIECES, KNOWN, FLAGS = ADDRESSES = range(3)
_THREAD_CHUNKS = 8


def piece_bytes(limits: Limits) -> int:
    return limits.threads // 2 * _THREAD_CHUNKS * digests.ALIGNMENT


def launch(pieces: int, limits: Limits) -> Launch:
    """It takes the addresses of `digests.pieces_of`, a uint64 for each thread, and a byte for each span."""
    threads, words = limits.threads // 2, len(ADDRESSES)
    return Launch(Variant(".digest_kernel", (threads,), words), pieces, threads, 0, [], first_record=words)
