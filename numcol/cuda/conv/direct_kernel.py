"""Direct convolution, for sums that share too little for a GEMM, such as depthwise ones.

A thread owns a strip of outputs along one axis, for a vector of neighbouring groups or filters. It loads each
tap along that axis once, and each pixel of the strip's windows. The caches serve what threads share.
"""

import functools
from typing import Any

from numba import types

from numcol.core.indexmath import CONSTANT, ceil_div, place, reach, source_pixel
from numcol.cuda.conv.epilogue_device import read_target, running_sums, writer
from numcol.cuda.conv.records import TARGET_WORDS, DirectAxis, DirectForm, DirectHeader, Storing, address_of
from numcol.cuda.primitives import dependent_launch, vectors
from numcol.cuda.primitives.int32 import Int32, i32, stepped
from numcol.cuda.primitives.loops import registers, rolled, unrolled
from numcol.cuda.runtime.toolchain import cuda, jit
from numcol.jit import scalars
from numcol.jit.arithmetic import Product
from numcol.jit.primitives import inlined, is_within
from numcol.jit.tables import Table, divide, reader, words_in


@functools.cache
def build(product: Product, form: DirectForm, storing: Storing) -> Any:
    strip, rank, border, real_zeros, whole, by_groups, compensated, spaced = form
    outputs, taps, stride, dilation, spacing, phase = strip
    at, dtype, lanes = storing.end, product.accumulator, storing.lanes
    shares, pixel_lanes = stride > 0, lanes if by_groups else 1
    stride, dilation = (stride, dilation) if shares else (taps, 1)  # as indices of the pixels' registers
    places = reach(outputs, taps, stride, dilation)
    read_header = reader(DirectHeader, Int32, at)
    read_axis = reader(DirectAxis, Int32, at + words_in(DirectHeader))
    first_target, arrays = storing.targets_at, len(storing.access)
    fixed = sum(1 << array for array in storing.per_column)
    new_offsets, find_row, finish, *_ = writer(storing)
    load_pixels = vectors.accesses(product.image.itemsize, pixel_lanes).load
    load_weights = vectors.accesses(product.weight.itemsize, lanes).load
    new_pixel_units, new_weight_units = (
        vectors.unit_registers(factor.itemsize, lanes) for factor in product[:2]
    )
    new_pixels, new_weights = (
        vectors.number_registers(dtype, count) for count in (pixel_lanes * places, lanes * taps)
    )
    new_vector = vectors.number_registers(dtype, lanes)
    decode_pixel, decode_weight = (scalars.decoder(*each) for each in scalars.factor_conversions(product))
    multiply_add = scalars.multiply_add(dtype)
    new_corner, new_flags = registers(Int32, rank), registers(types.boolean, places)
    constant = border == CONSTANT
    new_totals, new_earlier, period, compensate, conclude = running_sums(
        dtype, lanes * outputs, compensated, taps
    )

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
        axis, there = read_axis(table), new_flags()
        units = new_pixel_units(), new_weight_units()
        pixels, weights = new_pixels(), new_weights()
        for tap in unrolled(taps):
            load_weights(units[1], 0, stepped(weight, tap, axis.tap_step), whole or tap < left)
            for lane in unrolled(lanes):
                weights[tap * lanes + lane] = decode_weight(units[1][lane])
        for slot in unrolled(places):  # a load that nothing uses is dropped
            ahead = slot if shares else place(slot // taps, slot % taps, axis.stride, axis.dilation)
            if spacing > 1:
                ahead = (slot - phase) // spacing
            pixel, within = shown((start + phase) // spacing + ahead, axis.size)
            there[slot] = inside & within
            load_pixels(units[0], 0, stepped(image, pixel, axis.pixel_step), there[slot])
            for lane in unrolled(pixel_lanes):
                pixels[slot * pixel_lanes + lane] = decode_pixel(units[0][lane])
        for tap in unrolled(taps):
            for output in unrolled(outputs):
                slot = place(output, tap, i32(stride), i32(dilation))
                if (slot % spacing == phase) & (whole or tap < left) & (real_zeros or there[slot]):
                    for lane in unrolled(lanes):
                        value = pixels[slot * pixel_lanes + lane % pixel_lanes]
                        own = output * lanes + lane
                        totals[own] = multiply_add(value, weights[tap * lanes + lane], totals[own])

    def kernel(table: Table) -> None:
        job, along = read_header(table), read_axis(table)
        index = i32(cuda.blockIdx.x) * i32(cuda.blockDim.x) + i32(cuda.threadIdx.x)
        if index >= job.threads:
            return
        index, near_split = divide(index, job.near_splits)
        index, near_vector = divide(index, job.near_vectors)
        corner, first_taps, row = new_corner(), new_corner(), i32(0)
        for other in unrolled(i32(rank) - 1):
            axis = read_axis(table, other + 1)
            index, window = divide(index, axis.windows)
            corner[other], row = window * axis.stride - axis.before, row + window * axis.row_step
            if spaced:  # counted from far enough back not to be negative
                back = max(axis.before, 0)
                pixel, rest = divide(corner[other] + (back + 1) * axis.spacing.value - 1, axis.spacing)
                corner[other], first_taps[other] = pixel - back, axis.spacing.value - 1 - rest
        index, window = divide(index, along.windows)
        index, far_vector = divide(index, job.far_vectors)
        far_split, batch = divide(index, job.batch)
        group, vector = divide(near_vector + far_vector, job.vectors)
        first, column, split = window * outputs, vector * lanes, near_split + far_split
        image = address_of(table, job.image) + batch * job.batch_step
        image += group * job.image_steps.group + column * job.image_steps.column
        weight = address_of(table, job.weight) + group * job.weight_steps.group
        weight += column * job.weight_steps.column

        if not dependent_launch.await_earlier_kernels():
            return
        totals, earlier = new_totals(), new_earlier()
        for turn in rolled(ceil_div(job.terms - split, job.splits)):
            index, source, factor, inside = split + turn * job.splits, image, weight, True
            for other in unrolled(i32(rank) - 1):
                axis = read_axis(table, other + 1)
                index, tap = divide(index, axis.taps)
                pixel, within = shown(corner[other] + tap * axis.dilation, axis.size)
                if spaced:
                    tap = first_taps[other] + tap * axis.spacing.value
                    tap, within = min(tap, axis.kernel - 1), within & (tap < axis.kernel)
                source, factor = stepped(source, pixel, axis.pixel_step), stepped(factor, tap, axis.tap_step)
                inside &= within
            channel, tap = divide(index, along.taps)
            source += channel * job.image_steps.channel
            factor = stepped(factor + channel * job.weight_steps.channel, tap * taps, along.tap_step)
            start = place(first, tap * taps, along.stride, along.dilation) - along.before
            add_taps(table, totals, source, factor, start, along.kernel - tap * taps, inside)
            if (turn + 1) % period == 0:
                compensate(totals, earlier)
        conclude(totals, earlier)

        offsets, sums = new_offsets(), new_vector()
        find_row(table, row + first * along.row_step + batch * job.batch_rows, group, split, offsets)
        for output in unrolled(outputs):
            for lane in unrolled(lanes):
                sums[lane] = totals[output * lanes + lane]
            finish(table, offsets, column, first + output < along.outputs, sums)
            for array in unrolled(arrays):
                if fixed >> array & 1 == 0:
                    offsets[array] += read_target(table, first_target + array * TARGET_WORDS).strip_step

    return jit(kernel, 128, 4)
