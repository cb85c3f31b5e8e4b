"""The weight gradient of a depthwise layer whose channels are last, from both arrays in place.

It goes through memory as the forward kernel does, a block of windows at a time. Here the block's gradients
stay in registers, and each row of taps adds to its sums in the first-level cache. The padding is skipped.
"""

import functools
from collections.abc import Sequence
from typing import Any

import numpy as np

from numcol.core.axes import contiguous_strides
from numcol.core.tiles import Unsuitable
from numcol.cpu.conv.common import configs, elementwise, epilogue, packing, staging, vectors
from numcol.cpu.conv.common.geometry import GROUP
from numcol.cpu.conv.common.interpreter import microkernel
from numcol.cpu.conv.common.schedule import Box, Commands, Strided, even_extent
from numcol.cpu.conv.direct import depthwise, indirection
from numcol.cpu.conv.direct.depthwise import BLOCK, Block, WindowShape
from numcol.cpu.conv.weight_gradient import tiles
from numcol.cpu.primitives.loops import changed_if, fold, following
from numcol.jit.memory import emit_load, emit_store
from numcol.jit.primitives import I64, Value
from numcol.jit.tables import words_at
from numcol.ops.conv.plan import ConvPlan

_SUMS_BYTES = 20 << 10  # of a tile
_MOST_WINDOWS = 512  # of a tile, whose blocks are added plainly
_PIECE_CYCLES = 8  # for each pixel that a task reads, if it takes only some of its groups


def _add_gradients(builder: Any, window: WindowShape, block: Block) -> None:
    (pixels, sums, address, _), kind, gradients = block.starts, window.kind, []
    for index in range(BLOCK):
        load = functools.partial(lambda at: [emit_load(builder, at, kind)], address)
        if block.inside is None:
            gradients += load()
        else:
            gradients += changed_if(
                builder, builder.icmp_signed(">", block.windows, I64(index)), [kind(None)], load
            )
        address = following(builder, address, block.row.sums_step)
    chains = 2 if 2 * window.width <= depthwise.MOST_TAPS else 1  # of products for each tap, to hide latency

    def add_row(term: Value) -> list[Value]:
        pixel, total = map(builder.add, (pixels, sums), words_at(builder, term, 2))
        for taps in window.tap_groups:

            def add(
                value: Value, uses: dict[int, int], before: list[Value], first: int = taps.start
            ) -> list[Value]:
                after = list(before)
                for index, tap in uses.items():
                    at = (tap - first) * chains + index % chains
                    after[at] = vectors.multiply_add(builder, value, gradients[index], after[at])
                return after

            found = depthwise.over_places(
                builder, window, block, pixel, taps, [kind(None)] * len(taps) * chains, add
            )
            for at in range(0, len(found), chains):
                terms = [*found[at : at + chains], emit_load(builder, total, kind)]
                emit_store(builder, total, functools.reduce(functools.partial(vectors.add, builder), terms))
                total = following(builder, total, block.row.weight_step)
        return []

    fold(builder, *block.terms, 16, [], add_row)


@microkernel
def _kernel(builder: Any, address: Value, cursors: Value, window: WindowShape) -> None:
    depthwise.over_blocks(builder, address, cursors, window, _add_gradients)


class _Multiplier(depthwise.Multiplier):
    """The sums take the place of the forward kernel's weights, and the gradient that of its sums."""

    kernel = staticmethod(_kernel)

    def _pieces(self, chunk: indirection.Chunk) -> list[indirection.Chunk]:
        """The ragged end has a panel of sums to itself, which must not move back."""
        pieces = super()._pieces(chunk)
        if rest := len(chunk.box[GROUP]) % self.config.groups:
            pieces[0] = pieces[0]._replace(weights=chunk.weights.at([len(chunk.box[GROUP]) - rest]))
        return pieces


class Planner(tiles.Planner):
    _adds = True

    def __init__(self, plan: ConvPlan, checks: bool) -> None:
        dtype, (groups, filters, channels, *_) = plan.product.accumulator, plan.weight.shape
        self.config = configs.plain(dtype, configs.ALONG_GROUPS)[0]
        if (filters, channels) != (1, 1) or groups < self.config.groups:
            raise Unsuitable
        if any(view.strides[1] != dtype.itemsize for view in (plan.image, plan.result)):
            raise Unsuitable
        if not all(self.config.conversion(plan, factor).only_copies for factor in ("image", "weight")):
            raise Unsuitable
        super().__init__(plan, checks, self.config)
        self.panels = packing.Panels(self.config, groups, 1, 1, self.view.taps)
        places = zip(
            self.view.dims, contiguous_strides([dim.kernel for dim in self.view.dims], 1), strict=True
        )
        view = self.view._replace(tap_places=tuple(range(0, dim.kernel * step, step) for dim, step in places))
        if not depthwise.window_shape(dtype, view.dims):
            raise Unsuitable
        self.multiplier = _Multiplier(view, self.panels, 1, skips=False)
        self.multiplier.clipped, self.multiplier.skips, self.multiplier.overlaps = len(view.dims), True, True

    def _cycles(self, groups: Any, filters: Any, channels: Any) -> Any:
        pixels = np.prod([dim.stride for dim in self.view.dims])
        return super()._cycles(groups, filters, channels) + _PIECE_CYCLES * (1 + pixels)

    def _prefetches(self) -> bool:
        return depthwise.needs_prefetch(self.plan)

    def _largest_box(self) -> tuple[int, int, int]:
        most = _SUMS_BYTES // (self.view.taps * self.dtype.itemsize)
        return even_extent(self.shape[GROUP], most, self.config.groups), 1, 1

    def _tile_limits(self, box: Sequence[int]) -> tuple[int, int]:
        return _MOST_WINDOWS, 1 << 30

    def _multiply(self, commands: Commands, tile: Box, sums: Strided) -> None:
        groups, filters, channels, *windows = tile
        lanes, size, taps = self.config.groups, self.dtype.itemsize, self.view.taps
        whole, rest = divmod(len(groups), lanes)
        panels = self.panels.part(tile)
        own = commands.allocate(panels.size, panels.first.steps)
        elementwise.clear(commands, self.how, [panels.size // size], own.with_steps(size))
        access = staging.in_place(commands, self.view, [groups, channels, *windows])
        gradient = self.view.outputs[0].within(box := [groups, filters, *windows])
        commands.prefetch(gradient, [*map(len, box)])
        chunk = indirection.Chunk(box, 1, access, panels, own, gradient, epilogue.UNFUSED, False)
        self.multiplier.multiply(commands, chunk, commands.call)
        # The ragged end was moved back, so its sums lie in the last lanes of its panel.
        total, own = (
            sums.with_steps(lanes * size, sums.steps[-1], size),
            own.with_steps(panels.panel_bytes, panels.tap_step, size),
        )
        for shape, first, lane in ((whole, taps, lanes), 0, 0), ((1, taps, rest), whole, lanes - rest):
            arrays = total.at([first]), total.at([first]), own.at([first, 0, lane])
            elementwise.apply(commands, epilogue.adder(self.dtype), shape, arrays)
