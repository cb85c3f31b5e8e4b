"""Plans `packing_kernel`, which copies weights or an image into the order and dtype that a kernel reads."""

import math
from typing import NamedTuple

from numcol.core.axes import LoopDim, coalesce
from numcol.core.indexmath import ceil_div
from numcol.cuda.conv.records import PACK_WORDS, PackHeader, Source
from numcol.cuda.runtime.launch import CHUNK, Launch, Limits, Variant, check_short
from numcol.jit import tables
from numcol.jit.scalars import Conversion
from numcol.jit.tables import divisor
from numcol.ops.conv.plan import Pass, View
from numcol.ops.program import FIRST_OPERAND, WEIGHT


class Strided(NamedTuple):
    """A matrix in one array. Its dimensions, innermost first, have the steps of a `BlockDiagonalDim`."""

    source: Source
    alignment: int
    rows: list[LoopDim]
    columns: list[LoopDim]
    zeros: int = 0  # padding at the end of the innermost dimension of the columns

    def coalesced(self) -> tuple[list[LoopDim], list[LoopDim]]:
        padded, others = self.columns[: bool(self.zeros)], self.columns[bool(self.zeros) :]
        return coalesce(self.rows) or self.rows[:1], padded + coalesce(others) or others[:1]

    @property
    def shape(self) -> tuple[int, int]:
        rows, columns = (math.prod(dim.extent for dim in side) for side in (self.rows, self.columns))
        return rows, columns

    def in_vectors(self, itemsize: int, elements: int) -> bool:
        """Whether the rows can be loaded in aligned vectors of `elements`."""
        first, *others = self.coalesced()[1]
        steps = [dim.steps[0] for dim in (*others, *self.rows) if dim.extent > 1]
        whole = math.gcd(self.alignment, self.source.start, *steps) % min(CHUNK, itemsize * elements) == 0
        return whole and not self.zeros and first.steps == (itemsize, 0) and first.extent % elements == 0


def dimensions(view: View, *axes: int) -> list[LoopDim]:
    return [LoopDim(view.shape[axis], (view.strides[axis], 0)) for axis in axes]


def spatial_axes(view: View) -> range:
    """Last first."""
    return range(len(view.shape) - 1, 2, -1)


def first_tap(weight: View, dims: Pass) -> Source:
    return Source(WEIGHT, sum(c.first_tap * step for c, step in zip(dims, weight.strides[3:], strict=True)))


def pass_weights(weight: View, dims: Pass, merge: int, zeros: int) -> Strided:
    """A row for each filter, with each tap's channels followed by `zeros`. Where `merge` groups are merged,
    the matrix is block diagonal."""
    groups, filters, channels = weight.shape[:3]
    group_step, filter_step, channel_step, *steps = weight.strides
    rows = [
        LoopDim(filters, (filter_step, 0)),
        LoopDim(merge, (group_step, 1)),
        LoopDim(groups // merge, (group_step * merge, 0)),
    ]
    taps = [LoopDim(dim.kernel, (dim.tap_stride * step, 0)) for dim, step in zip(dims, steps, strict=True)]
    columns = [LoopDim(channels + zeros, (channel_step, 0)), LoopDim(merge, (0, -1)), *taps[::-1]]
    return Strided(first_tap(weight, dims), weight.alignment, rows, columns, zeros)


class Job(NamedTuple):
    matrix: Strided
    target: Source
    itemsize: int  # in the target
    rows: int  # any beyond the matrix's are zeros

    @property
    def pitch(self) -> int:
        return ceil_div(self.matrix.shape[1] * self.itemsize, CHUNK) * CHUNK

    @property
    def size(self) -> int:
        return self.rows * self.pitch

    def words(self) -> list[int]:
        matrix, chunks = self.matrix, self.pitch // CHUNK
        rows, columns = matrix.coalesced()
        check_short(self.size // CHUNK, matrix.shape[1])
        # Where the source is contiguous down the rows, so are the threads, each pair filling one sector.
        along_rows = self.rows == 1 or abs(columns[0].steps[0]) <= abs(rows[0].steps[0])
        near = chunks if along_rows else math.gcd(chunks, 2)
        header = PackHeader(
            matrix.source, self.target, self.size // CHUNK, divisor(near), divisor(self.rows),
            *matrix.shape, columns[0].extent - matrix.zeros, self.pitch, len(rows), len(columns),
        )  # fmt: skip
        return [*tables.flatten([header, *((divisor(extent), steps) for extent, steps in rows + columns)])]


def launches(jobs: list[Job], conversion: Conversion, limits: Limits, terms: int = 1) -> list[Launch]:
    """With two `terms`, each float32 becomes two tf32: a job writes all its first terms, then the second."""
    if not jobs:
        return []
    elements, threads, found = CHUNK // conversion.target.itemsize, limits.threads // 2, []
    vector = all(job.matrix.in_vectors(conversion.source.itemsize, elements) for job in jobs)
    variant = Variant(".conv.packing_kernel", (conversion, vector, terms > 1), PACK_WORDS)
    tables_ = [job.words() for job in jobs]
    length, blocks = max(map(len, tables_)), max(ceil_div(job.size // CHUNK, threads) for job in jobs)
    most = (PACK_WORDS - FIRST_OPERAND - 4) // length
    for first in range(0, len(jobs), most):
        some = [words + [0] * (length - len(words)) for words in tables_[first : first + most]]
        check_short(blocks * len(some))
        records = [divisor(blocks), length, some]
        found.append(Launch(variant, blocks * len(some), threads, 0, records, first_record=FIRST_OPERAND))
    return found
