"""Plans `packing_kernel`, which copies weights or an image into the order and dtype that a kernel reads."""

import math
from collections.abc import Mapping
from typing import NamedTuple

from numcol.core.axes import LoopDim, coalesce
from numcol.core.indexmath import ceil_div
from numcol.cuda.conv.bounds import Bounds
from numcol.cuda.conv.records import PACK_WORDS, PackForm, PackHeader, Source
from numcol.cuda.runtime.launch import CHUNK, Launch, Limits, Variant, check_short
from numcol.jit import tables
from numcol.jit.scalars import Conversion
from numcol.jit.tables import divisor
from numcol.ops.conv.plan import Pass, View
from numcol.ops.program import FIRST_OPERAND, WEIGHT

_ROWS = 4  # of a thread, where there are enough
_BUSY_THREADS = 512  # on a multiprocessor


class Strided(NamedTuple):
    """A matrix in one array. Its dimensions, innermost first, have the steps of a `PackDim`."""

    source: Source
    alignment: int
    rows: list[LoopDim]
    columns: list[LoopDim]
    bounds: Bounds = Bounds()  # elements outside them are zeros

    def coalesced(self) -> tuple[list[LoopDim], list[LoopDim]]:
        return coalesce(self.rows) or self.rows[:1], coalesce(self.columns) or self.columns[:1]

    @property
    def shape(self) -> tuple[int, int]:
        rows, columns = (math.prod(dim.extent for dim in side) for side in (self.rows, self.columns))
        return rows, columns

    @property
    def transposed(self) -> "Strided":
        return self._replace(rows=self.columns, columns=self.rows)

    def cropped(self, first: int, size: int, steps: Mapping[int, int]) -> "Strided":
        """To where a position lies in `range(size)`. It moves by `steps` along some of the dimensions, of
        which the rows' are numbered first."""
        dims, count = self.rows + self.columns, len(self.rows)
        bounds, unit = self.bounds.plus(
            first, size, [(dims[dim].extent, step) for dim, step in steps.items()]
        )
        for dim, step in steps.items():
            extent, (in_bytes, in_counter) = dims[dim]
            dims[dim] = LoopDim(extent, (in_bytes, in_counter + step * unit))
        return self._replace(rows=dims[:count], columns=dims[count:], bounds=bounds)

    def with_zeros(self, zeros: int) -> "Strided":
        """At the end of the innermost dimension of the columns."""
        inner, *outer = self.columns
        longer = self._replace(columns=[inner._replace(extent=inner.extent + zeros), *outer])
        return longer.cropped(0, inner.extent, {len(self.rows): 1})

    def in_vectors(self, itemsize: int, elements: int) -> bool:
        """Whether the rows can be loaded in aligned vectors of `elements`."""
        (extent, (step, in_counter)), *others = self.coalesced()[1]
        steps = [dim.steps[0] for dim in (*others, *self.rows) if dim.extent > 1]
        whole = math.gcd(self.alignment, self.source.start, *steps) % min(CHUNK, itemsize * elements) == 0
        return whole and step == itemsize and self.bounds.run(extent, in_counter) % elements == 0


def dimensions(view: View, *axes: int) -> list[LoopDim]:
    return [LoopDim(view.shape[axis], (view.strides[axis], 0)) for axis in axes]


def spatial_axes(view: View) -> range:
    """Last first."""
    return range(len(view.shape) - 1, 2, -1)


def first_tap(weight: View, dims: Pass) -> Source:
    return Source(WEIGHT, sum(c.first_tap * step for c, step in zip(dims, weight.strides[3:], strict=True)))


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

    def form(self, given_itemsize: int, is_large: bool) -> PackForm:
        """Index math takes longer than moving a chunk, so the threads of a large copy take several rows."""
        matrix, elements = self.matrix, CHUNK // self.itemsize
        (rows, (inner, *outer)), across = matrix.coalesced(), elements
        while across > 1 and not matrix.in_vectors(given_itemsize, across):
            across //= 2
        straddles = bool(outer) and inner.extent % elements > 0
        if (
            not is_large
            or self.rows < _ROWS
            or given_itemsize * _ROWS > CHUNK
            or any(dim.steps[1] for dim in rows)
        ):
            return PackForm(1, 1, across, straddles)
        down = across == 1 and matrix.transposed.in_vectors(given_itemsize, _ROWS)
        return PackForm(_ROWS, _ROWS if down else 1, across, straddles)

    def _threads(self, rows: list[LoopDim], columns: list[LoopDim]) -> tuple[int, int, int, int]:
        """`PackHeader`'s near chunks, taps and middle chunks, and a tap's chunks. Neighbouring threads fill
        whole sectors, and then follow the source."""
        (channels, (step, _)), *outer = columns
        elements, chunks, taps = CHUNK // self.itemsize, self.pitch // CHUNK, 1
        if outer and channels % elements == 0 and all(abs(dim.steps[0]) < abs(step) for dim in outer):
            taps = math.prod(dim.extent for dim in outer)
        chunks //= taps
        along_rows = self.rows == 1 or abs(step) <= abs(rows[0].steps[0])
        near = chunks if along_rows and taps == 1 else min(chunks, 2 if taps > 1 or chunks % 4 == 2 else 4)
        return near, taps, ceil_div(chunks, near) if along_rows else 1, chunks

    def words(self, thread_rows: int) -> tuple[int, list[int]]:
        """Its threads, and its records."""
        matrix, (rows, columns), vectors = (
            self.matrix,
            self.matrix.coalesced(),
            ceil_div(self.rows, thread_rows),
        )
        near, taps, middle, chunks = self._threads(rows, columns)
        items = near * middle * ceil_div(chunks, near * middle) * taps * vectors
        check_short(items, matrix.shape[1])
        header = PackHeader(
            matrix.source, self.target, items, divisor(near), divisor(taps), divisor(middle),
            divisor(vectors), chunks, self.rows, *matrix.shape, *matrix.bounds[:2], self.pitch,
            len(rows), len(columns),
        )  # fmt: skip
        return items, [
            *tables.flatten([header, *((divisor(extent), steps) for extent, steps in rows + columns)])
        ]


def _launch(variant: Variant, jobs: list[tuple[int, list[int]]], threads: int) -> Launch:
    """Each job's records follow the number of its blocks, and its own length."""
    counts = [ceil_div(items, threads) for items, _ in jobs]
    check_short(sum(counts))
    records = [(count, len(words) + 2, words) for count, (_, words) in zip(counts, jobs, strict=True)]
    return Launch(variant, sum(counts), threads, 0, records, first_record=FIRST_OPERAND)


def launches(jobs: list[Job], conversion: Conversion, limits: Limits, terms: int = 1) -> list[Launch]:
    """With two `terms`, each float32 becomes two tf32: a job writes all its first terms, then the second."""
    found, size = [], conversion.source.itemsize
    is_large = sum(job.size for job in jobs) // CHUNK >= _BUSY_THREADS * limits.multiprocessors
    forms = [job.form(size, is_large) for job in jobs]
    if len(set(forms)) > 1 and all(form.rows == 1 for form in forms):  # too small for a launch each
        forms = [
            PackForm(1, 1, min(form.across for form in forms), any(form.straddles for form in forms))
        ] * len(jobs)
    for form in dict.fromkeys(forms):
        variant = Variant(".conv.packing_kernel", (conversion, form, terms > 1), PACK_WORDS)
        described = [
            job.words(form.rows) for job, its_form in zip(jobs, forms, strict=True) if its_form == form
        ]
        most = (PACK_WORDS - FIRST_OPERAND) // max(len(words) + 2 for _, words in described)
        for first in range(0, len(described), most):
            found.append(_launch(variant, described[first : first + most], limits.threads // 2))
    return found
