"""A separable filter of bytes on the tensor cores, as two products with banded (Toeplitz) matrices.

A warp takes 16 columns of a tile. The first product sums along the rows, and leaves its sums in the threads
that need them for the second, down the columns. Bytes are exact in float16. Weights and sums are each split
into a high and a low float16, which keeps float32's accuracy. The bands' zeros multiply only finite numbers.

For the layout of the fragments, see `twins.mma`. Lane ``4 * g + t`` starts and ends with the columns 4t to
4t + 3, which are one word.
"""

import functools
import operator
from collections.abc import Callable, Iterable
from typing import Any

import numpy as np

from numcol.core.dtypes import FLOAT32
from numcol.core.indexmath import reach
from numcol.cuda.runtime.launch import CHUNK
from numcol.cuda.separable import elements
from numcol.cuda.separable.block_graph import divide
from numcol.cuda.separable.records import BAND, BAND_BYTES, COLUMNS, PLANES, ROWS, Form
from numcol.cuda.separable.staging_device import copies, stage
from numcol.cuda.separable.tile_device import Later, Numbers, Tile
from numcol.cuda.twins import mma
from numcol.cuda.twins.block import WARP
from numcol.cuda.windows import packed
from numcol.jit.casts import F32
from numcol.jit.graph.nodes import UINT8, UINT32, Extern, Instruction, Node, Operand
from numcol.jit.primitives import Value, assembly, operand_list, pack

_HALF_BITS, _HALF_PLACE, _EXPONENT = 0xFFFFE000, 0x1000, 0x7F800000  # of a float32
_INVERSE_EXPONENT, _SCALED = 2 * 127 << 23, 128.0
_HIGH, _LOW = range(2)
_1024 = 0x64006400  # twice in float16, whose low byte then counts ones
_MODERATE = 2.0**8  # bounds the *size* of an axis's weights, the sum of their magnitudes, and its inverse


def _halves(*words: int) -> np.ndarray:
    return np.array(words, UINT32).view(np.float16)


_PACK = Instruction(
    "cvt.rn.f16x2.f32",
    lambda high, low: np.array([low, high]).view(FLOAT32).astype(np.float16).view(UINT32)[0],
)
_SUBTRACT = Instruction("sub.f16x2", lambda first, second: (_halves(first) - _halves(second)).view(UINT32)[0])


def _emit_product(builder: Any, _: Any, *operands: Value) -> Value:
    lists = ", ".join(operand_list(*each) for each in ((0, 4), (4, 4), (8, 2), (10, 4)))
    text = f"mma.sync.aligned.m16n8k16.row.col.f32.f16.f16.f32 {lists};"
    return pack(builder, assembly(builder, text, "=f," * 4 + "r," * 6 + "f,f,f,f", [F32] * 4, *operands))


_multiply = mma.instruction(mma.Types("f32", "f16", "f16"))
_PRODUCT = Extern(_emit_product, lambda _, *each: _multiply([*each[:4]], [*each[4:6]], [*each[6:]]))


def _split(first: Node, second: Node, rounds: bool = False) -> list[Node]:
    """Two float32s as a pair of high float16s, and a pair of low ones."""
    pair = first, second
    high = [(each.view(UINT32) + _HALF_PLACE * rounds) & _HALF_BITS for each in pair]
    low = [(each - bits.view(FLOAT32)).view(UINT32) for each, bits in zip(pair, high, strict=True)]
    return [bits[1].ptx(_PACK, bits[0]) for bits in (high, low)]


class _ToeplitzTile(Tile):
    def __init__(self, form: Form, height: int) -> None:
        super().__init__(form)
        self.height, self.g, self.t = height, self.graph.thread >> 2 & 7, self.graph.thread & 3
        down, along = form.band_blocks
        self.blocks = {ROWS: range(down), COLUMNS: range(down, down + along)}  # in shared memory
        self.sizes = {axis: self.size_of(axis) for axis in self.blocks}
        self.powers = {axis: size.view(UINT32) & _EXPONENT for axis, size in self.sizes.items()}

    def size_of(self, axis: int) -> Node:
        weights = (self.own_weight(axis, tap) for tap in range(self.form.taps[axis].unrolled))
        return functools.reduce(operator.add, map(abs, weights))

    def band_at(self, block: Operand, part: int) -> Node:
        """Where this lane's fragment is."""
        return (self.graph.thread & WARP - 1) * CHUNK + block * BAND_BYTES + part * (BAND_BYTES // 2)

    def share_band(self, axis: int) -> None:
        """A power of two brings the weights' size between 128 and 256, so that no sum overflows float16."""
        taps, g, t = self.form.taps[axis], self.g, self.t
        scale = (_INVERSE_EXPONENT - self.powers[axis]).view(FLOAT32) * _SCALED
        # From a lane's first result to its first pixel; and the steps to the other two of each.
        first, step, spacing = t * 2 - g, 8, taps.dilation
        if axis == COLUMNS:
            first, step = t * 4 - (g >> 1) * 4 - (g & 1) - self.form.shift % 4, 2
            spacing *= self.form.channels

        def weight(distance: Node) -> Node:
            tap = (distance.maximum(0) // spacing).minimum(taps.unrolled - 1)
            return (tap * spacing).equals(distance).where(self.own_weight(axis, tap) * scale, 0)

        def block(item: Node) -> Later:
            start = item // WARP * BAND + first
            pairs = [_split(weight(start + at), weight(start + (at + 1)), True) for at in (0, -step, step)]

            def store(wanted: Node) -> None:
                for part in _HIGH, _LOW:
                    place = self.band_at(item // WARP + self.blocks[axis].start, part)
                    elements.share(self.graph, place, [pair[part] for pair in (*pairs, pairs[0])])

            return store

        self.sweep(len(self.blocks[axis]) * WARP, block)

    def product(self, terms: Iterable[tuple[Numbers, Numbers]]) -> Numbers:
        sums = [self.zero] * 4
        for band, pixels in terms:
            sums = self.graph.parts(
                self.graph.node("extern", FLOAT32, *band, *pixels, *sums, detail=_PRODUCT), 4
            )
        return sums

    def by_tensor_cores(self) -> None:
        graph, layout, taps = self.graph, self.layout, self.form.taps[ROWS]
        down, along = (
            [
                [graph.read(self.band_at(block, part), UINT32, 4, True) for part in (_HIGH, _LOW)]
                for block in blocks
            ]
            for blocks in self.blocks.values()
        )
        unscaled = self.powers[ROWS].view(FLOAT32) * self.powers[COLUMNS].view(FLOAT32) * _SCALED**-2
        offset = graph.constant(_1024, UINT32)

        def as_halves(address: Node) -> Numbers:
            (word,) = graph.read(address, UINT32, shared=True)
            pairs = ([(word, at), (offset, 1), (word, at + 1), (offset, 1)] for at in (0, 2))
            return [packed.word_of(pair).ptx(_SUBTRACT, offset) for pair in pairs]

        def columns(item: Node) -> Later:
            column = item // WARP * BAND + self.t * 4
            start = layout.pixels_at + self.g * layout.pitch + column + self.form.shift // 4 * 4

            @functools.cache
            def along_rows(top: int) -> list[Numbers]:
                """Eight of them. For each half of the columns, a high pair and a low one."""
                if top >= reach(self.height, taps.unrolled, 1, taps.dilation):
                    return [[offset.like(0)] * 2] * 2
                pixels = [as_halves(start + layout.pitch * top + at * BAND) for at in range(len(along))]
                sums = self.product(
                    (band[part], pixels[at]) for part in (_LOW, _HIGH) for at, band in enumerate(along)
                )
                return [_split(sums[at], sums[at + 1]) for at in (0, 2)]

            def down_columns(top: int, half: int) -> Numbers:
                sums = self.product(
                    (band[part], [along_rows(top + at * BAND + below)[half][own] for below in (0, 8)])
                    for part, own in ((_LOW, _HIGH), (_HIGH, _LOW), (_HIGH, _HIGH))  # the small terms first
                    for at, band in enumerate(down)
                )
                return [each * unscaled for each in sums]

            words = []
            for top in range(0, self.height, BAND):
                left, right = down_columns(top, 0), down_columns(top, 1)
                words += [elements.encoded([*left[at : at + 2], *right[at : at + 2]], UINT8) for at in (0, 2)]

            def store(wanted: Node) -> None:
                for at, word in enumerate(words):
                    elements.share(graph, self.sums_at(self.g, column) + layout.sums_pitch * (8 * at), word)

            return store

        self.sweep(layout.runs.value * WARP, columns)

    def by_loops(self) -> None:
        """For weights that are not finite, or of a size that might lose digits."""
        graph, layout, (_, down, along) = self.graph, self.layout, self.form.taps

        def over(axis: int, step: Operand, term: Callable[[Node], Node], start: Node) -> Node:
            def add(tap: Node, total: Numbers) -> Numbers:
                return [total[0] + term(start + tap * step) * self.own_weight(axis, tap)]

            return graph.repeat(self.spans[axis].kernel, [self.zero], add)[0]

        def pixel(address: Node) -> Node:
            return graph.read(address, UINT8, shared=True)[0].astype(FLOAT32)

        def result(item: Node) -> Later:
            column, row = item // self.height, item % self.height
            in_row = functools.partial(over, COLUMNS, along.dilation * self.form.channels, pixel)
            start = layout.pixels_at + row * layout.pitch + column + self.form.shift
            byte = elements.encoded([over(ROWS, layout.pitch * down.dilation, in_row, start)], UINT8)
            return functools.partial(elements.share, graph, self.sums_at(row, column), byte)

        self.sweep(self.spans[COLUMNS].tile * self.height, result)

    def store_bytes(self) -> None:
        lanes = self.form.arrays[1].lanes

        def vector(item: Node) -> Later:
            row, at = divide(item, self.layout.stores)
            words = elements.words_at(self.graph, self.sums_at(row, at * lanes), lanes, shared=True)
            return functools.partial(self.store, self.first[PLANES], row, at * lanes, 0, words)

        self.sweep(self.layout.stores.value * self.height, vector, 2)


@functools.cache
def build(form: Form, height: int) -> Any:
    tile = _ToeplitzTile(form, height)
    graph, sizes = tile.graph, tile.sizes.values()
    stage(tile, tile.corner, tile.layout.pixels_at, copies(form.strip))
    for axis in tile.blocks:
        tile.share_band(axis)
    graph.barrier()
    is_moderate = functools.reduce(
        operator.and_, [(size < _MODERATE) & (size > 1 / _MODERATE) for size in sizes]
    )
    graph.when(is_moderate, tile.by_tensor_cores)
    graph.when(~is_moderate, tile.by_loops)
    graph.barrier()
    tile.store_bytes()
    return tile.kernel()
