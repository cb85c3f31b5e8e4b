"""The indirect GEMM microkernel: a few rows by a few vectors of sums stay in registers throughout.

    sums[row][vector] = the sum over k of left[row's offset + k] * right[k][vector]

Indirection tables give each row's offset, and k as *runs* of evenly spaced terms, so the kernel knows nothing
of rank, window or layout. It broadcasts a number of `left` or, if `lanewise`, loads one for each lane.
A `compensated` kernel adds a long sum into memory a *Kahan block* of terms at a time: see `jit.kahan`.
"""

from collections.abc import Callable, Iterable, Sequence
from typing import Any, NamedTuple

import numpy as np

from numcol.core import dtypes
from numcol.core.axes import LoopDim
from numcol.core.indexmath import ceil_div
from numcol.cpu.conv.common import dot_products, epilogue, prefetch, vectors
from numcol.cpu.conv.common.interpreter import TABLE, microkernel
from numcol.cpu.conv.common.schedule import Commands, Strided, TileGrid, even_extent, loop_words, turns
from numcol.cpu.primitives.loops import changed_if, first_match, fold, following, repeat
from numcol.jit import host, kahan
from numcol.jit.memory import emit_load, emit_store, fetch_line
from numcol.jit.primitives import I64, Value, shuffle, splat
from numcol.jit.tables import words_at

MOST_ROWS = 8  # each takes a general register; so many sums also hide the latency of two FMA units
UNROLLED = 4  # terms: a core that two threads share is short of instructions, not of products
_LEAST_BLOCKS = 2  # of rows, that share the prefetch of the right factor
RUN_WORDS, BLOCK_WORDS = 3, 3  # if compensated, a run also tells whether it ends a Kahan block
PLAIN_TERMS = 1280  # a float32 sum of so many errs by up to 3e-5 if all are equal, and else far less
_DEEP_TERMS = 1 << 14  # longer sums are always compensated; no usual layer has them
KAHAN_TERMS, _FEW_KAHAN_TERMS = 256, 64  # in a Kahan block; a load-bound kernel has time for short ones
LONGEST_RUN = 2048 // host.VECTOR_BYTES  # so that one prefetch request per run keeps up with the loads
Values = list[Value]


class KernelShape(NamedTuple):
    dtype: np.dtype
    rows: int  # at most
    vectors: int
    lanewise: bool = False
    dot: dot_products.Dot | None = None
    prefetches_right: bool = False  # the next right factor, which follows this one in memory
    resumes: bool = False  # starts from the stored sums, so a sum made in parts rounds as if whole
    half_tail: bool = False  # whether the last vector is half as wide as a register
    compensated: bool = False

    @property
    def lanes(self) -> int:
        return vectors.lanes_of(self.dtype)

    @property
    def widths(self) -> list[int]:
        """The lanes of each vector."""
        return [*[self.lanes] * (self.vectors - 1), self.lanes // (1 + self.half_tail)]

    @property
    def row_bytes(self) -> int:
        return sum(self.widths) * self.dtype.itemsize

    @property
    def kinds(self) -> list[Any]:
        return [vectors.number_type(self.dtype, width) for width in self.widths]

    @property
    def block(self) -> int:
        return _FEW_KAHAN_TERMS if 1 in (self.rows, self.vectors) else KAHAN_TERMS

    def for_sums_of(self, terms: int, parts: int = 1) -> "KernelShape":
        """Compensated if need be, for a sum of `parts` calls with so many terms each."""
        most = KAHAN_TERMS if self.block == _FEW_KAHAN_TERMS else PLAIN_TERMS
        long = terms > most or terms * parts > _DEEP_TERMS
        return self._replace(compensated=long and not dtypes.is_integer(self.dtype))


class _Record(NamedTuple):
    first_block: Any
    row_blocks: Any
    left_step: Any  # along a run
    right_step: Any
    dense: Any  # whether the terms lie end to end in both factors
    right_bytes: Any  # these three are for `prefetches_right`
    share: Any  # of each row block
    prefetch_step: Any
    vector_step: Any  # in the sums
    adds: Any  # to the stored sums
    biased: Any
    non_temporal: Any
    bounds: Any  # four words
    repeats: Any  # of each row block
    repeat_steps: Any  # four words: in left, right, the sums and the bias


def most_rows(dtype: np.dtype, count: int, dot: dot_products.Dot | None = None) -> int:
    """Beside the sums, registers hold `count` vectors of the right factor and one of the left."""
    factors = (count + 1) * (2 if dtypes.is_complex(dtype) else 1) + dot_products.spare_registers(dot)
    return min(MOST_ROWS, (vectors.REGISTERS - factors) // count)


def _products(builder: Any, shape: KernelShape, lefts: Values, right: Value, sums: Values) -> Values:
    """Adds one term to every sum. (a + bi) * w is a * w + b * (i * w), so complex ones take two products."""
    dtype, lanes = shape.dtype, shape.lanes
    kind = vectors.number_type(dtype, lanes)
    parts = kind.count // lanes
    addresses = vectors.spaced(builder, right, I64(host.VECTOR_BYTES), shape.vectors)
    loaded = [emit_load(builder, *each) for each in zip(addresses, shape.kinds, strict=True)]
    rights = [loaded, *([[vectors.times_i(builder, vector) for vector in loaded]] if parts == 2 else [])]
    sums = list(sums)
    for row, left in enumerate(lefts):
        for part, factors in enumerate(rights):
            if shape.lanewise:
                whole = emit_load(builder, left, kind)
                value = shuffle(builder, whole, whole, [i - i % parts + part for i in range(kind.count)])
            else:
                address = builder.add(left, I64(part * dtype.itemsize // 2))
                value = splat(builder, emit_load(builder, address, kind.element), kind.count)
            for index, factor in enumerate(factors, row * shape.vectors):
                if shape.dot:
                    sums[index] = dot_products.multiply_add(builder, shape.dot, value, factor, sums[index])
                else:
                    fitted = vectors.cut_to(builder, value, factor)
                    sums[index] = vectors.multiply_add(builder, fitted, factor, sums[index])
    return sums


def _prefetches(shape: KernelShape) -> int:
    """How many it issues for each term, with `prefetches_right`."""
    return ceil_div(shape.row_bytes, _LEAST_BLOCKS * host.LINE)


def _add_run(
    builder: Any, shape: KernelShape, record: _Record, lefts: Values, run: Values, carried: Sequence[Value]
) -> Values:
    """`run` is its two offsets and its length. `carried` is the next address to prefetch, and the sums."""
    *starts, terms = run

    def add_terms(count: int, left_step: Value, right_step: Value) -> Callable[..., Values]:
        def add(_: Value, left: Value, right: Value, ahead: Value, *before: Value) -> Values:
            sums = list(before)
            for _ in range(count):
                if shape.prefetches_right and count > 1:
                    for _ in range(_prefetches(shape)):
                        fetch_line(builder, ahead)
                        ahead = builder.add(ahead, record.prefetch_step)
                sums = _products(builder, shape, [builder.add(row, left) for row in lefts], right, sums)
                # A short run would feel a pointer for each row. Dot products spill more without those.
                plain = count > 1 or shape.dot
                left = builder.add(left, left_step) if plain else following(builder, left, left_step)
                right = builder.add(right, right_step)
            return [left, right, ahead, *sums]

        return add

    state = [*starts, *carried]
    if not shape.lanewise and len(lefts) >= shape.rows - 1:  # most row blocks are that tall
        rest = builder.and_(terms, builder.or_(I64(UNROLLED - 1), builder.sub(record.dense, I64(1))))
        steps = I64(shape.dtype.itemsize), I64(shape.row_bytes)
        state, terms = fold(builder, terms, rest, -UNROLLED, state, add_terms(UNROLLED, *steps)), rest
    return fold(builder, terms, I64(0), -1, state, add_terms(1, record.left_step, record.right_step))[2:]


def _vector_addresses(builder: Any, shape: KernelShape, record: _Record, rows: Values) -> Values:
    """The address of each vector of these rows of the sums."""
    step = record.vector_step if shape.lanewise else I64(host.VECTOR_BYTES)
    return [at for row in rows for at in vectors.spaced(builder, row, step, shape.vectors)]


def _plus_if(builder: Any, flag: Value, sums: Values, addresses: Values) -> Values:
    def plus() -> Values:
        kinds = dict(zip(addresses, (total.type for total in sums), strict=True))
        terms = {at: emit_load(builder, at, kind) for at, kind in kinds.items()}
        return [vectors.add(builder, total, terms[at]) for total, at in zip(sums, addresses, strict=True)]

    return changed_if(builder, builder.icmp_signed("!=", flag, I64(0)), sums, plus)


def _add_compensated(builder: Any, places: Values, sums: Values) -> Values:
    rests = []
    for at, block in zip(places, sums, strict=True):
        before = emit_load(builder, at, block.type)
        emit_store(builder, at, after := builder.fadd(before, block))
        rests.append(kahan.emit_compensation(builder, before, after, block))
    return rests


def _store(
    builder: Any, shape: KernelShape, record: _Record, places: Values, bias: Value, sums: Values
) -> None:
    if not shape.resumes:
        sums = _plus_if(builder, I64(1) if shape.compensated else record.adds, sums, places)
    biases = _vector_addresses(builder, shape, record, [bias]) * (len(sums) // shape.vectors)
    sums = _plus_if(builder, record.biased, sums, biases)
    if not dtypes.is_complex(shape.dtype):
        sums = record.bounds.applied(builder, sums, shape.dtype)
    epilogue.store(builder, epilogue.can_bypass_cache(builder, record.non_temporal, places[0]), places, sums)


def _row_block(
    builder: Any, shape: KernelShape, rows: int, record: _Record, entry: Value, cursors: Value, ahead: Value
) -> None:
    left, right, target, bias, table = words_at(builder, cursors, 5)
    _, first_run, last_run, *offsets = words_at(builder, entry, BLOCK_WORDS + rows)
    lefts = [builder.add(left, offset) for offset in offsets]
    runs = builder.add(table, first_run), builder.add(table, last_run)
    starts = I64(0), right, target, bias
    with repeat(builder, record.repeats, starts, record.repeat_steps) as (moved, right, target, bias):

        def add_run(run: Value, *carried: Value) -> Values:
            prefetch.make_request(builder, cursors)
            left_start, right_start, terms = words_at(builder, run, RUN_WORDS)
            starts = builder.add(moved, left_start), builder.add(right, right_start)
            ahead, *sums = _add_run(builder, shape, record, lefts, [*starts, terms], carried)
            if shape.compensated:
                ends_block = builder.icmp_signed("!=", words_at(builder, run, RUN_WORDS + 1)[-1], I64(0))
                sums = changed_if(
                    builder, ends_block, sums, lambda: _add_compensated(builder, places(), sums)
                )
            return [ahead, *sums]

        def places() -> Values:
            """Read where they are needed, or they would take registers from the products."""
            offsets = words_at(builder, entry, BLOCK_WORDS + shape.rows + rows)[-rows:]
            return _vector_addresses(builder, shape, record, [builder.add(target, at) for at in offsets])

        sums = [kind(None) for kind in shape.kinds] * rows
        if shape.resumes:
            sums = _plus_if(builder, record.adds, sums, places())
        if shape.compensated:
            with builder.if_then(builder.icmp_signed("==", record.adds, I64(0))):
                for at, zero in zip(places(), sums, strict=True):
                    emit_store(builder, at, zero)
        run_bytes = 8 * (RUN_WORDS + shape.compensated)
        _, *sums = fold(builder, *runs, run_bytes, [builder.add(right, ahead), *sums], add_run)
        _store(builder, shape, record, places(), bias, sums)


@microkernel
def _kernel(builder: Any, address: Value, cursors: Value, shape: KernelShape) -> None:
    words = words_at(builder, address, len(_Record._fields) + 6)
    record = _Record._make([*words[:-9], epilogue.Bounds(*words[-9:-5]), words[-5], words[-4:]])
    first = builder.add(words_at(builder, cursors, 5)[-1], record.first_block)
    steps = I64(8 * (BLOCK_WORDS + 2 * shape.rows)), record.share
    with repeat(builder, record.row_blocks, [first, record.right_bytes], steps) as (entry, ahead):
        height = emit_load(builder, entry, I64)
        with first_match(builder) as case:
            for rows in range(shape.rows, 0, -1):
                with case((height, "==", rows)):
                    _row_block(builder, shape, rows, record, entry, cursors, ahead)
    epilogue.fence_if(builder, record.non_temporal)


class Region(NamedTuple):
    """Rows that sum the same terms, as byte offsets. Each term starts one `KLoop`."""

    left_rows: np.ndarray
    sums_rows: np.ndarray
    left_terms: np.ndarray
    right_terms: np.ndarray


class KLoop(NamedTuple):
    """The innermost loop of a sum."""

    length: int
    left_step: int
    right_step: int


class RowBlocks(NamedTuple):
    """Regions as the kernel's tables: in blocks of as many rows as fit the registers."""

    shape: KernelShape
    record: tuple[int, ...]
    runs: int  # of all the blocks

    def narrowed(self, count: int) -> "RowBlocks":
        """For at most the first `count` vectors of each panel."""
        if count >= self.shape.vectors:
            return self
        at = _Record._fields.index("dense")
        record = *self.record[:at], False, *self.record[at + 1 :]
        return RowBlocks(self.shape._replace(vectors=count), record, self.runs)

    def multiply(
        self,
        commands: Commands,
        operands: Sequence[Strided],
        loops: Sequence[LoopDim],
        fused: epilogue.Fused = epilogue.UNFUSED,
        adds: bool = False,
        call: Callable[..., None] | None = None,
    ) -> None:
        """The operands are left, right and the sums. Each row block runs through the first loop on its own.

        The vectors of a lanewise kernel are filters, which the sums have as their second axis.
        """
        commands.prefetch_slots += self.runs * turns(loops)
        vector_step = operands[-1].steps[1] if self.shape.lanewise else host.VECTOR_BYTES
        flags = adds, fused.bias is not None, fused.non_temporal
        record = *self.record, vector_step, *flags, *fused.bounds(self.shape.dtype), *loop_words(loops[:1], 4)
        operands = *operands, fused.bias or Strided(TABLE, 0), Strided(TABLE, 0)
        (call or commands.call)(_kernel(self.shape), operands, record, loops[1:])


def _run_edges(region: Region, terms: KLoop) -> np.ndarray:
    """Terms that continue each other share a run."""
    left, right = region.left_terms, region.right_terms
    starts = np.ones(len(left) + 1, bool)
    starts[1:-1] = left[1:] - left[:-1] != terms.length * terms.left_step
    starts[1:-1] |= right[1:] - right[:-1] != terms.length * terms.right_step
    return starts.nonzero()[0]


def _runs_in_blocks(region: Region, terms: KLoop, block: int, row: int) -> np.ndarray:
    """Runs that also end with each Kahan block: some whole rows of `row` terms, or part of one. Which terms
    continue each other depends on a tile's extents, and so must not move the blocks."""
    total, period = len(region.left_terms) * terms.length, row * max(block // row, 1)
    within = np.arange(0, period, even_extent(period, block, UNROLLED))
    firsts = np.add.outer(np.arange(0, total, period), within).ravel()
    firsts = firsts[firsts < total]
    edges = np.sort(np.concatenate([firsts, _run_edges(region, terms) * terms.length]), kind="stable")
    lengths = np.diff(edges)
    (kept,) = lengths.nonzero()
    term, offset = np.divmod(edges[kept], terms.length)
    left, right = region.left_terms[term] + offset * terms.left_step, region.right_terms[term]
    ends_block = firsts.take(firsts.searchsorted(edges[kept + 1]), mode="clip") == edges[kept + 1]
    return np.column_stack([left, right + offset * terms.right_step, lengths[kept], ends_block])


def _runs(region: Region, terms: KLoop) -> np.ndarray:
    left, right, edges = region.left_terms, region.right_terms, _run_edges(region, terms)
    return np.array([left[edges[:-1]], right[edges[:-1]], (edges[1:] - edges[:-1]) * terms.length]).T


def _shortened(runs: np.ndarray, terms: KLoop) -> np.ndarray:
    if not len(runs) or (longest := runs[:, 2].max()) <= LONGEST_RUN:
        return runs
    length, steps = even_extent(longest, LONGEST_RUN, UNROLLED), (terms.left_step, terms.right_step, -1, 0)
    pieces = runs[:, None] + np.outer(np.arange(0, longest, length), steps[: runs.shape[1]])
    pieces[..., RUN_WORDS:] *= pieces[..., 2:3] <= length  # only the last piece ends a Kahan block
    pieces[..., 2] = np.minimum(pieces[..., 2], length)
    return np.asarray(pieces[pieces[..., 2] > 0])


def row_blocks(
    grid: TileGrid, shape: KernelShape, regions: Iterable[Region], terms: KLoop, row: int = 1, block: int = 0
) -> RowBlocks:
    """If compensated: Kahan blocks align with rows of `row` terms, and `block` overrides their length."""
    parts, total = [], 0
    for region in regions:
        if shape.compensated:
            runs = _runs_in_blocks(region, terms, block or shape.block, row)
        else:
            runs = _runs(region, terms)
        runs, rows = _shortened(runs, terms), len(region.left_rows)
        count = ceil_div(rows, shape.rows)
        edges = np.arange(count + 1) * rows // count
        members = edges[:-1, None] + np.arange(shape.rows)
        part = np.empty((count, BLOCK_WORDS + 2 * shape.rows), np.int64)
        start = grid.add(runs)
        part[:, 0], part[:, 1], part[:, 2] = edges[1:] - edges[:-1], start, start + 8 * runs.size
        part[:, BLOCK_WORDS : -shape.rows] = region.left_rows.take(members, mode="clip")
        part[:, -shape.rows :] = region.sums_rows.take(members, mode="clip")
        parts.append(part)
        total += count * len(runs)
    table = np.concatenate(parts)
    table = table[table[:, -shape.rows].argsort()]  # so that memory is walked once, in order
    dense = terms[1:] == (shape.dtype.itemsize, shape.row_bytes)
    right_bytes, sharers = terms.length * terms.right_step, max(len(table), _LEAST_BLOCKS)
    ahead = right_bytes, right_bytes // sharers, ceil_div(terms.right_step, sharers * _prefetches(shape))
    return RowBlocks(shape, (grid.add(table), len(table), *terms[1:], dense, *ahead), total)
