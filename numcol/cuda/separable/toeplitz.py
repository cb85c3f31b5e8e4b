"""Plans `toeplitz_kernel`, for short filters from bytes to bytes. Sums of float32 would bound their speed."""

from numcol.core.dtypes import FLOAT32
from numcol.core.indexmath import ceil_div, round_up
from numcol.core.tiles import Unsuitable
from numcol.cuda.runtime.launch import CHUNK, Launch, Limits
from numcol.cuda.separable import tiles
from numcol.cuda.separable.forms import Work, form_of
from numcol.cuda.separable.problem import Problem
from numcol.cuda.separable.records import BAND, BAND_BYTES
from numcol.jit.arithmetic import OutputStage
from numcol.jit.graph.nodes import UINT8

_TENSOR_CORES = 8, 0  # the first compute capability with the product's shape
_HEIGHT, _WIDTH, _REGISTERS = 64, 256, 64  # of a tile; and of a thread, besides the bands
_LONGEST_STRIP = 16
_LEAST_TAPS, _MOST_BLOCKS = 10, 11  # of both axes together


def _suits(problem: Problem, limits: Limits) -> bool:
    (planes, rows, columns), channels = problem.axes, problem.channels.size
    return (
        limits.capability >= _TENSOR_CORES
        and (problem.arrays[0].dtype, problem.stage) == (UINT8, OutputStage(FLOAT32, UINT8))
        and min(rows.kernel, columns.kernel) > planes.kernel == 0
        and rows.kernel + columns.kernel >= _LEAST_TAPS
        and rows.stride == columns.stride == 1
        and 2 * rows.windows > _HEIGHT
        and 4 * columns.windows * channels > _WIDTH
    )


def launch(problem: Problem, limits: Limits) -> Launch:
    if not _suits(problem, limits):
        raise Unsuitable
    (_, rows, columns), channels = problem.axes, problem.channels.size
    taps = [axis.taps(axis.kernel, 0, problem.weight) for axis in problem.axes]
    form = form_of(problem, Work(_REGISTERS, CHUNK, 1, BAND), taps, False, limits)
    if (blocks := sum(form.band_blocks)) > _MOST_BLOCKS or min(array.lanes for array in form.arrays) < 4:
        raise Unsuitable
    # As if the taps filled the last blocks, so that no product reads what nobody wrote.
    row_taps = ceil_div(round_up(rows.reach(1) - 1, BAND // 2), rows.dilation) + 1
    column_taps = ceil_div((form.band_blocks[1] - 1) * BAND, columns.dilation * channels) + 1
    vectors = ceil_div(form.columns_read(_WIDTH, column_taps), form.arrays[0].lanes)
    strip = min(ceil_div(rows.reach(_HEIGHT, row_taps), max(form.threads // vectors, 1)), _LONGEST_STRIP)
    form = form_of(problem, Work(_REGISTERS + 8 * blocks, CHUNK, strip, BAND), taps, False, limits)
    staging = tiles.Staging(blocks * BAND_BYTES, row_taps, column_taps, 1, 0, 0)
    extents = 1, _HEIGHT, tiles.evened(columns.windows * channels, _WIDTH, BAND)
    tiling = tiles.Tiling(problem, form._replace(staged=UINT8, exchanges=True), staging, extents)
    return tiling.launch(".separable.toeplitz_kernel", (), _HEIGHT)
