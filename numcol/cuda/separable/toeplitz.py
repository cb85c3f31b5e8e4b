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
_HEIGHTS, _WIDTH = (48, 64), 256  # of a tile: the taller is for tall filters
_REGISTERS, _BLOCK_REGISTERS = 64, 8  # of a thread, and for each block of a band
_LONGEST_STRIP = 16
_MOST_BLOCKS, _LEAST_TAPS_IN_BLOCK = 11, 5.5  # of both bands together. With fewer taps, `fused` is faster


def _suits(problem: Problem, limits: Limits) -> bool:
    (planes, rows, columns), channels = problem.axes, problem.channels.size
    return (
        limits.capability >= _TENSOR_CORES
        and (problem.arrays[0].dtype, problem.stage) == (UINT8, OutputStage(FLOAT32, UINT8))
        and min(rows.kernel, columns.kernel) > planes.kernel == 0
        and rows.stride == columns.stride == 1
        and 2 * rows.windows > _HEIGHTS[0]
        and 4 * columns.windows * channels > _WIDTH
    )


def launch(problem: Problem, limits: Limits) -> Launch:
    if not _suits(problem, limits):
        raise Unsuitable
    (_, rows, columns), channels = problem.axes, problem.channels.size
    taps = [axis.taps(axis.kernel, 0, problem.weight) for axis in problem.axes]
    form = form_of(problem, Work(_REGISTERS, CHUNK, 1, BAND), taps, False, limits)
    blocks, height = sum(form.band_blocks), _HEIGHTS[rows.reach(1) > 2 * BAND + 1]
    gains = blocks <= min(_MOST_BLOCKS, (rows.kernel + columns.kernel) / _LEAST_TAPS_IN_BLOCK)
    if not gains or min(array.lanes for array in form.arrays) < 4:
        raise Unsuitable
    # As if the taps filled the last blocks, so that no product reads what nobody wrote.
    row_taps = ceil_div(round_up(rows.reach(1) - 1, BAND // 2), rows.dilation) + 1
    column_taps = ceil_div((form.band_blocks[1] - 1) * BAND, columns.dilation * channels) + 1
    vectors = ceil_div(form.columns_read(_WIDTH, column_taps), form.arrays[0].lanes)
    strip = min(ceil_div(rows.reach(height, row_taps), max(form.threads // vectors, 1)), _LONGEST_STRIP)
    work = Work(_REGISTERS + _BLOCK_REGISTERS * blocks, CHUNK, strip, BAND)
    form = form_of(problem, work, taps, False, limits)._replace(staged=UINT8, exchanges=True)
    staging = tiles.Staging(blocks * BAND_BYTES, row_taps, column_taps, 1, 0, 0)
    extents = 1, height, tiles.evened(columns.windows * channels, _WIDTH, BAND)
    return tiles.Tiling(problem, form, staging, extents).launch(
        ".separable.toeplitz_kernel", limits, (), height
    )
