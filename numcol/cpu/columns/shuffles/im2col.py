"""im2col by patterns, straight from the image. They cover the columns' innermost indices, padding and all."""

import math

import numpy as np

from numcol.core import indexmath
from numcol.core.tiles import Unsuitable
from numcol.cpu.columns import window_tiles
from numcol.cpu.columns.budget import Choice
from numcol.cpu.columns.shuffles import blocking, interpreter, loads, parts, program, records
from numcol.cpu.columns.shuffles.patterns import Job
from numcol.cpu.columns.shuffles.planning_time import Effort
from numcol.cpu.columns.strided import staging
from numcol.ops.columns.plan import Axis, Plan


def _places(count: int, chunk: int, step: int) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Along one index: the place of each value, and each place's offset and length."""
    bounds = parts.chunks(count, chunk)
    firsts = bounds[:-1] if step > 0 else bounds[1:] - 1  # flipped taps run backwards
    counts = np.diff(bounds)
    return np.arange(len(counts)).repeat(counts), firsts * step, counts * abs(step) * (chunk > 0)


def _kind(axis: Axis, tile: window_tiles.Kind, chunks: tuple[int, int], effort: Effort) -> parts.Kind:
    """`chunks` has the windows and the taps that go into one pattern; none, for an index outside them."""
    effort.on_entries(tile.windows * tile.taps)
    window, tap = np.indices((tile.windows, tile.taps)).reshape(2, -1)
    position = indexmath.place(window, tap, axis.stride, axis.dilation)
    pixel, shown = np.zeros_like(position), np.zeros(len(position), bool)
    for segment in tile.shown:
        inside = (position >= segment.position) & (position < segment.position + segment.length)
        pixel[inside] = segment.pixel + segment.slope * (position[inside] - segment.position)
        shown |= inside
    window, tap, pixel = window[shown], tap[shown], pixel[shown]

    across = _places(tile.windows, chunks[0], axis.window_step)
    down = _places(tile.taps, chunks[1], axis.tap_step)
    entries = np.stack([window * axis.window_step + tap * axis.tap_step, pixel * axis.pixel_step, 0 * tap], 1)
    targets, lengths = np.add.outer(across[1], down[1]).ravel(), np.maximum.outer(across[2], down[2]).ravel()
    return parts.kind_of(targets, lengths, across[0][window] * len(down[1]) + down[0][tap], entries)


def shuffled(plan: Plan, pad: bytes, alignment: int, rival: float = math.inf) -> Choice:
    if not records.AVAILABLE:
        raise Unsuitable
    axes, moved, compiled = plan.axes, (plan.entries + plan.pixels) * plan.pixel_bytes, interpreter.copying()
    effort = Effort(plan, rival, moved)
    if not plan.pixels or any(axis.window_step < 0 for axis in axes):
        raise Unsuitable
    bounds = loads.dense_bounds(0, plan.pixel_bytes, [(axis.size, axis.pixel_step) for axis in axes])

    digits = {
        (index, is_tap): blocking.Digit(
            axes[index].kernel if is_tap else axes[index].windows,
            step,
            shares=is_tap,
            plain=index < len(plan.plain),
        )
        for step, index, is_tap in staging.cols_digits(axes)
    }
    lanes = records.copy_lanes(plan.pixel_bytes)
    cuts = dict(zip(digits, blocking.cuts([*digits.values()], lanes, moved), strict=True))
    tiles = []
    for index, axis in enumerate(axes):
        windows, taps = (cuts.get((index, is_tap), blocking.Cut(0, 1)) for is_tap in (False, True))
        chunks, extents = zip(windows, taps, strict=True)
        found = window_tiles.axis_tiles(axis, extents, plan.border, least=(windows.least, taps.least))
        effort.on_kinds(len(found.kinds))
        tiles.append(found._replace(kinds=[_kind(axis, kind, chunks, effort) for kind in found.kinds]))
    return program.launcher(
        compiled, tiles, Job(lanes, pad, True, (0, plan.cols_start, 0), bounds), moved, effort
    )
