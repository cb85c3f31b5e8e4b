"""When an image is worth staging, and how much of it at a time: a call takes about one copy of its inputs."""

from numcol.core.indexmath import ceil_div
from numcol.cuda.conv.igemm.factors import Factor
from numcol.cuda.conv.records import SIMT, GemmConfig
from numcol.ops.conv.plan import View, bytes_in

LEAST_ROOM = 1 << 16  # bytes of workspace that any call may take
_PADDING_SHARE = (
    16  # a copy may outgrow its room by one part in so many, for the zeros that complete its chunks
)
_SINGLE_SHARE = 2  # the same, where it holds a single image
_STAGING_READS = 2  # a pixel that is read more often than this is cheaper to stage than to gather
_USUAL_TILE = 128  # rows or columns, for that estimate


def room_for(*inputs: View) -> int:
    return max(bytes_in(*inputs), LEAST_ROOM)


def beats_gathering(factor: Factor, gemm: GemmConfig, taps: float, across: int) -> bool:
    """For loads by threads. Each pixel is read by `taps` taps, for each tile of the other factor's
    `across` rows or columns."""
    if taps * ceil_div(across, _USUAL_TILE) <= _STAGING_READS or 0 in factor.view.shape or not factor.gathers:
        return False
    if (gemm.tf32x3 or gemm.op_class == SIMT) and 4 * factor.zeros(False) > factor.view.shape[2]:
        return False  # multiplying the zeros would cost more
    loaded = factor.staged(0, False).gathers
    return not loaded or loaded > factor.gathers


def slice_length(batch: int, staged_bytes: int, room: int, taken: int = 0) -> int:
    """How many images to stage at a time in `room` bytes, of which some are `taken`; 0 if none may be."""
    most = min(batch, max(room + room // _PADDING_SHARE - taken, LEAST_ROOM) * batch // max(staged_bytes, 1))
    most = most or int(staged_bytes // batch + taken <= room + room // _SINGLE_SHARE)
    return most and ceil_div(batch, ceil_div(batch, most))
