"""Plans the copies that bring weights, or an image, into the order and the dtype that a kernel reads."""

import itertools
import math
from collections.abc import Sequence
from typing import NamedTuple

from numcol.core.axes import LoopDim, coalesce
from numcol.core.indexmath import ceil_div
from numcol.cuda.conv.records import PACK_WORDS, PackDigit, Packer, Source
from numcol.cuda.conv.schedule import check_short
from numcol.cuda.runtime.launch import CHUNK, Launch, Limits, Variant
from numcol.jit import tables
from numcol.jit.divisors import divisor
from numcol.jit.scalars import Conversion
from numcol.ops.conv.plan import Pass, View
from numcol.ops.program import FIRST_OPERAND, WEIGHT


class Run(NamedTuple):
    """One dimension of a matrix that is packed."""

    extent: int
    step: int
    zeros: int = 0  # so many of its last elements are padding
    mark: int = 0  # see `PackDigit`


def merged(runs: Sequence[Run]) -> list[Run]:
    """Innermost first. Those that continue each other become one."""
    found: list[Run] = []
    for plain, some in itertools.groupby(runs, lambda run: not (run.zeros or run.mark)):
        found += (
            [Run(extent, step) for extent, (step,) in coalesce(LoopDim(r.extent, (r.step,)) for r in some)]
            if plain
            else some
        )
    return found or [runs[0]]


class Strided(NamedTuple):
    """A matrix in one array."""

    source: Source
    alignment: int
    rows: list[Run]
    columns: list[Run]

    @property
    def shape(self) -> tuple[int, int]:
        rows, columns = (math.prod(run.extent for run in side) for side in (self.rows, self.columns))
        return rows, columns

    def in_vectors(self, itemsize: int, elements: int) -> bool:
        """Whether each so many elements of a row are aligned neighbours."""
        first, *others = merged(self.columns)
        steps = [run.step for run in (*others, *self.rows) if run.extent > 1]
        whole = math.gcd(self.alignment, self.source.start, *steps) % min(CHUNK, itemsize * elements) == 0
        return whole and first == Run(first.extent, itemsize) and first.extent % elements == 0


def dimensions(view: View, *axes: int) -> list[Run]:
    return [Run(view.shape[axis], view.strides[axis]) for axis in axes]


def spatial_axes(view: View) -> range:
    """Last first."""
    return range(len(view.shape) - 1, 2, -1)


def first_tap(weight: View, dims: Pass) -> Source:
    return Source(WEIGHT, sum(c.first_tap * step for c, step in zip(dims, weight.strides[3:], strict=True)))


def pass_weights(weight: View, dims: Pass, bundle: int, zeros: int) -> Strided:
    """A row for each filter, with the channels of one tap after another, each padded with `zeros`. In a
    `bundle` of groups, a filter has zeros for the others' channels."""
    (groups, filters, channels), (group_step, filter_step, channel_step) = (
        weight.shape[:3],
        weight.strides[:3],
    )
    taps = [Run(c.kernel, c.tap_stride * step) for c, step in zip(dims, weight.strides[3:], strict=True)]
    mark = int(bundle > 1)
    rows = [
        Run(filters, filter_step),
        Run(bundle, group_step, 0, mark),
        Run(groups // bundle, group_step * bundle),
    ]
    columns = [Run(channels + zeros, channel_step, zeros), Run(bundle, 0, 0, -mark), *taps[::-1]]
    return Strided(first_tap(weight, dims), weight.alignment, rows, columns)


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
        rows, columns = merged(matrix.rows), merged(matrix.columns)
        check_short(self.size // CHUNK, matrix.shape[1])
        # Where the source has the rows together, neighbouring threads take those, two chunks wide: a sector.
        near = chunks if self.rows == 1 or abs(columns[0].step) <= abs(rows[0].step) else math.gcd(chunks, 2)
        header = Packer(
            matrix.source, self.target, self.size // CHUNK, divisor(near), divisor(self.rows),
            matrix.shape[0], matrix.shape[1], self.pitch, len(rows), len(columns),
        )  # fmt: skip
        digits = [
            PackDigit(divisor(extent), step, extent - zeros, mark)
            for extent, step, zeros, mark in rows + columns
        ]
        return list(tables.flatten([header, digits]))


def launches(jobs: Sequence[Job], conversion: Conversion, limits: Limits, terms: int = 1) -> list[Launch]:
    """With two `terms`, each float32 is split, and a job's second terms follow all its first."""
    if not jobs:
        return []
    elements, threads, found = CHUNK // conversion.target.itemsize, limits.threads // 2, []
    vector = all(job.matrix.in_vectors(conversion.source.itemsize, elements) for job in jobs)
    variant, tables_ = (
        Variant(".conv.packing_kernel", (conversion, vector, terms > 1), PACK_WORDS),
        [job.words() for job in jobs],
    )
    length, blocks = max(map(len, tables_)), max(ceil_div(job.size // CHUNK, threads) for job in jobs)
    most = (PACK_WORDS - FIRST_OPERAND - 4) // length
    for first in range(0, len(jobs), most):
        some = [words + [0] * (length - len(words)) for words in tables_[first : first + most]]
        check_short(blocks * len(some))
        records = [divisor(blocks), length, some]
        found.append(Launch(variant, blocks * len(some), threads, 0, records, first_record=FIRST_OPERAND))
    return found
