"""Depthwise convolution, and any other whose sums share too little for a matrix product.

A thread owns a strip of outputs along one axis, in a vector of neighbouring groups. It loads the taps along
that axis, and each pixel that the strip's windows share, once; the caches serve what neighbouring threads
share.
"""

import functools
from typing import Any

from numba import types

from numcol.core.indexmath import CONSTANT, ceil_div, place, reach, source_pixel
from numcol.cuda.conv.epilogue_device import read_target, targets_at, writer
from numcol.cuda.conv.igemm.loader_device import address_of
from numcol.cuda.conv.records import TARGET_WORDS, Direct, DirectForm, Stencil, Storing
from numcol.cuda.conv.summation_device import carrier
from numcol.cuda.primitives import dependent_launch, runs
from numcol.cuda.primitives.int32 import Int32, i32, stepped
from numcol.cuda.primitives.loops import registers, rolled, unrolled
from numcol.cuda.runtime import toolchain
from numcol.cuda.runtime.toolchain import cuda
from numcol.jit import scalars, tables
from numcol.jit.arithmetic import Product
from numcol.jit.divisors import divide
from numcol.jit.primitives import inlined, is_within
from numcol.jit.tables import Table

_read_direct, _read_stencil = tables.reader(Direct, Int32), tables.reader(Stencil, Int32)
_STENCIL_WORDS = tables.words_in(Stencil)


@functools.cache
def build(product: Product, form: DirectForm, storing: Storing) -> Any:
    (outputs, taps, stride, dilation), rank, border, real_zeros, whole, by_groups, carries = form
    at, dtype, lanes = storing.end, product.accumulator, storing.lanes
    shares, pixel_lanes = stride > 0, lanes if by_groups else 1
    stride, dilation = (stride, dilation) if shares else (taps, 1)  # among the registers
    places = reach(outputs, taps, stride, dilation)
    stencils, arrays, first_target = at + tables.words_in(Direct), len(storing.access), targets_at(storing)
    new_offsets, find_row, finish, _ = writer(storing)
    load_pixels = runs.runs(product.image.itemsize, pixel_lanes).load
    load_weights = runs.runs(product.weight.itemsize, lanes).load
    new_pixel_units, new_weight_units = (
        runs.unit_registers(factor.itemsize, lanes) for factor in product[:2]
    )
    new_pixels, new_weights = (
        runs.number_registers(dtype, count) for count in (pixel_lanes * places, lanes * taps)
    )
    new_totals, new_run = runs.number_registers(dtype, lanes * outputs), runs.number_registers(dtype, lanes)
    (decode_pixel, decode_weight), multiply_add = (
        scalars.factor_decoders(product),
        scalars.multiply_add(dtype),
    )
    new_corner, new_flags = registers(Int32, rank), registers(types.boolean, places)
    constant = border == CONSTANT
    new_carried, period, carry, gather = carrier(dtype, lanes * outputs * carries, taps)

    @inlined(border)
    def shown(position: int, size: int) -> tuple[int, bool]:
        if constant:
            return position, is_within(position, size)
        return source_pixel(position, size, i32(border)), True

    @inlined(product, form, lanes, at)
    def add_taps(
        table: Table, totals: Any, image: int, weight: int, start: int, left: int, inside: bool
    ) -> None:
        """`start` is the first tap's position, and `left` counts the taps from it to the kernel's end."""
        axis, there, units = (
            _read_stencil(table, stencils),
            new_flags(),
            (new_pixel_units(), new_weight_units()),
        )
        pixels, weights = new_pixels(), new_weights()
        for tap in unrolled(taps):
            load_weights(units[1], 0, stepped(weight, tap, axis.tap_step), whole or tap < left)
            for lane in unrolled(lanes):
                weights[tap * lanes + lane] = decode_weight(units[1][lane])
        for slot in unrolled(places):  # a load that nothing uses is dropped
            ahead = slot if shares else place(slot // taps, slot % taps, axis.stride, axis.dilation)
            pixel, within = shown(start + ahead, axis.size)
            there[slot] = inside & within
            load_pixels(units[0], 0, stepped(image, pixel, axis.pixel_step), there[slot])
            for lane in unrolled(pixel_lanes):
                pixels[slot * pixel_lanes + lane] = decode_pixel(units[0][lane])
        for tap in unrolled(taps):
            for output in unrolled(outputs):
                slot = place(output, tap, i32(stride), i32(dilation))
                if (whole or tap < left) & (real_zeros or there[slot]):
                    for lane in unrolled(lanes):
                        value, factor = (
                            pixels[slot * pixel_lanes + lane % pixel_lanes],
                            weights[tap * lanes + lane],
                        )
                        totals[output * lanes + lane] = multiply_add(
                            value, factor, totals[output * lanes + lane]
                        )

    def kernel(table: Table) -> None:
        job, along = _read_direct(table, at), _read_stencil(table, stencils)
        index = i32(cuda.blockIdx.x) * i32(cuda.blockDim.x) + i32(cuda.threadIdx.x)
        if index >= job.threads:
            return
        index, near_split = divide(index, job.near_splits)
        index, near_run = divide(index, job.near_runs)
        corner, row = new_corner(), i32(0)
        for other in unrolled(i32(rank) - 1):
            axis = _read_stencil(table, stencils + (other + 1) * _STENCIL_WORDS)
            index, window = divide(index, axis.windows)
            corner[other], row = window * axis.stride - axis.before, row + window * axis.row_step
        index, window = divide(index, along.windows)
        index, far_run = divide(index, job.far_runs)
        far_split, batch = divide(index, job.batch)
        group, run = divide(near_run + far_run, job.runs)
        first, column, split = window * outputs, run * lanes, near_split + far_split
        image = address_of(table, job.image) + batch * job.batch_step
        image += group * job.image_steps.group + column * job.image_steps.column
        weight = (
            address_of(table, job.weight) + group * job.weight_steps.group + column * job.weight_steps.column
        )

        if not dependent_launch.await_earlier_kernels():
            return
        totals, carried = new_totals(), new_carried()
        for turn in rolled(ceil_div(job.terms - split, job.splits)):
            index, source, factor, inside = split + turn * job.splits, image, weight, True
            for other in unrolled(i32(rank) - 1):
                axis = _read_stencil(table, stencils + (other + 1) * _STENCIL_WORDS)
                index, tap = divide(index, axis.taps)
                pixel, within = shown(corner[other] + tap * axis.dilation, axis.size)
                source, factor = stepped(source, pixel, axis.pixel_step), stepped(factor, tap, axis.tap_step)
                inside &= within
            channel, tap = divide(index, along.taps)
            source += channel * job.image_steps.channel
            factor = stepped(factor + channel * job.weight_steps.channel, tap * taps, along.tap_step)
            start = place(first, tap * taps, along.stride, along.dilation) - along.before
            add_taps(table, totals, source, factor, start, along.kernel - tap * taps, inside)
            if (turn + 1) % period == 0:
                carry(totals, carried)
        gather(totals, carried)

        offsets, sums = new_offsets(), new_run()
        find_row(table, row + first * along.row_step + batch * job.batch_rows, group, split, offsets)
        for output in unrolled(outputs):
            for lane in unrolled(lanes):
                sums[lane] = totals[output * lanes + lane]
            finish(table, offsets, column, first + output < along.outputs, sums, ())
            for array in unrolled(arrays):
                offsets[array] += read_target(table, first_target + array * TARGET_WORDS).strip_step

    return toolchain.jit(kernel, 128, 4)
