"""col2im's accumulators (sum, mean, maximum or minimum) for the pixels that a thread owns, as primitives.

A thread owns `pixels` of them, a fixed step apart, each of `parts` neighbouring elements. Bit i of a mask
says whether pixel i takes part. Only a GPU thread owns more than one.
"""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
from llvmlite import ir
from numba import types

from numcol.core.dtypes import Reduction
from numcol.jit import casts, memory
from numcol.jit.arguments import View, address_of
from numcol.jit.memory import Opaque, emit_load, emit_load_if, emit_stepped, emit_store, unit_type
from numcol.jit.primitives import (
    I32,
    I64,
    Value,
    constant,
    has_bit,
    inlined,
    on_gpu,
    pack,
    primitive,
    resize,
    splat,
    typed,
)

Totals = Any  # in Python, an array of (total or count, pixel, part)
Results = Any  # in Python, a list with the bytes of each pixel


class Sums(NamedTuple):
    start: Callable[[], Totals]
    # (totals, address of the first pixel's tap, step, mask, address of its weight, step between parts)
    add: Callable[[Totals, int, int, int, int, int], Totals]
    # (totals, address of the first pixel, step, mask, bits of the fill value)
    finish: Callable[[Totals, int, int, int, int], Results]
    # (results, address of the first pixel, step, mask)
    store: Callable[[Results, int, int, int], None]
    results_type: Any


@functools.cache
def sums(
    reduction: Reduction,
    pixels: int = 1,
    parts: int = 1,
    mask_type: Any = types.int32,
    step_type: Any = types.int64,
) -> Sums:
    accumulator, source, result = reduction.accumulator, reduction.source, reduction.result
    number = ir.VectorType(casts.number_type(accumulator), parts)
    totals_type = Opaque(ir.ArrayType(number, 2 * pixels))
    results_type = Opaque(ir.ArrayType(unit_type(parts * result.itemsize), pixels))
    place = types.int64, step_type, mask_type

    def each_pixel(builder: Any, address: Value, step: Value, mask: Value) -> Any:
        own = address
        for pixel in range(pixels):
            wanted = has_bit(builder, mask, pixel) if mask.type == I32 else builder.extract_value(mask, pixel)
            yield pixel, own, wanted
            short = step.type == I32
            own = emit_stepped(builder, address, step, I32(pixel + 1)) if short else builder.add(own, step)

    def load(builder: Any, address: Value, dtype: np.dtype, wanted: Value) -> Value:
        size = parts * dtype.itemsize
        unit = (
            emit_load_if(builder, address, size, wanted)
            if on_gpu(builder)
            else emit_load(builder, address, unit_type(size))
        )
        return builder.bitcast(unit, ir.VectorType(casts.bits_type(dtype), parts))

    def emit_add(
        builder: Any, totals: Value, tap: Value, step: Value, mask: Value, weight: Value, part: Value
    ) -> Value:
        share = constant(number, 1)
        if reduction.weighted:
            addresses = [builder.add(weight, builder.mul(part, I64(index))) for index in range(parts)]
            share = pack(builder, [emit_load(builder, address, number.element) for address in addresses])
        for pixel, address, wanted in each_pixel(builder, tap, step, mask):
            value = casts.tap_value(builder, load(builder, address, source, wanted), reduction)
            value = casts.weighted(builder, value, share) if reduction.weighted else value
            for index, addend in [(pixel, value), (pixels + pixel, share)][: 1 + reduction.counted]:
                before = builder.extract_value(totals, index)
                after = casts.combine(builder, before, addend, reduction)
                if index != pixel or reduction.identity != 0:  # a skipped load adds zero by itself
                    after = builder.select(wanted, after, before)
                totals = builder.insert_value(totals, after, index)
        return totals

    def emit_finish(
        builder: Any, totals: Value, first: Value, step: Value, mask: Value, fill: Value
    ) -> Value:
        results = results_type.kind(ir.Undefined)
        fill = splat(builder, resize(builder, fill, 8 * result.itemsize), parts)
        for pixel, address, wanted in each_pixel(builder, first, step, mask):
            count = builder.extract_value(totals, pixels + pixel) if reduction.counted else None
            old = load(builder, address, result, wanted) if reduction.accumulate else None
            bits = casts.finish(builder, builder.extract_value(totals, pixel), count, old, fill, reduction)
            results = builder.insert_value(results, builder.bitcast(bits, results_type.kind.element), pixel)
        return results

    def emit_results(builder: Any, results: Value, first: Value, step: Value, mask: Value) -> None:
        for pixel, address, wanted in each_pixel(builder, first, step, mask):
            with builder.if_then(wanted):
                emit_store(builder, address, builder.extract_value(results, pixel))

    def chosen(first: int, step: int, mask: int) -> list[tuple[int, int]]:
        return [(pixel, first + pixel * step) for pixel in range(pixels) if mask >> pixel & 1]

    def peek(address: int, dtype: np.dtype, count: int = parts) -> np.ndarray:
        return np.frombuffer(memory.peek(address, count * dtype.itemsize), dtype)

    combine = {"max": np.maximum, "min": np.minimum}.get(reduction.reduce, np.add)

    @primitive(
        typed(totals_type), lambda builder: totals_type.kind([casts.identity(reduction, parts)] * 2 * pixels)
    )
    def start() -> Totals:
        return np.full((2, pixels, parts), reduction.identity, accumulator)

    @primitive(typed(totals_type, totals_type, *place, types.int64, types.int64), emit_add)
    def add(totals: Totals, tap: int, step: int, mask: int, weight: int, part_step: int) -> Totals:
        taps, share = chosen(tap, step, mask), accumulator.type(1)
        if reduction.weighted:
            share = np.concatenate([peek(weight + part * part_step, accumulator, 1) for part in range(parts)])
        with np.errstate(all="ignore"):
            for pixel, address in taps:
                value = np.zeros(parts) if reduction.imaginary else peek(address, source)
                value = np.where(share != 0, value.astype(accumulator) * share, 0)
                totals[0, pixel] = combine(totals[0, pixel], value)
                totals[1, pixel] = combine(totals[1, pixel], share)
        return totals

    @primitive(typed(results_type, totals_type, *place, types.int64), emit_finish)
    def finish(totals: Totals, first: int, step: int, mask: int, fill_bits: int) -> Results:
        results = [bytes(parts * result.itemsize)] * pixels
        fill = np.frombuffer(fill_bits.to_bytes(8, "little", signed=True), result, 1).repeat(parts)
        with np.errstate(all="ignore"):
            for pixel, address in chosen(first, step, mask):
                total, count = totals[:, pixel]
                old = peek(address, result) if reduction.accumulate else None
                value = casts.encoded(total / count if reduction.reduce == "mean" else total, old, result)
                if reduction.counted:
                    uncovered = count == reduction.identity
                    value[uncovered] = (fill if old is None else casts.encoded(fill, old, result))[uncovered]
                results[pixel] = value.tobytes()
        return results

    @primitive(typed(types.none, results_type, *place), emit_results)
    def store(results: Results, first: int, step: int, mask: int) -> None:
        for pixel, address in chosen(first, step, mask):
            memory.poke(address, results[pixel])

    return Sums(start, add, finish, store, results_type)


def pixel_sums(reduction: Reduction) -> tuple[Callable[..., Any], ...]:
    """`sums` for one pixel, on views of single elements: start, add and store."""
    start, add, finish, store, _ = sums(reduction)

    @inlined(reduction)
    def add_entry(total: Totals, entry: View, weight: View) -> Totals:
        return add(total, address_of(entry), 0, 1, address_of(weight), 0)

    @inlined(reduction)
    def store_pixel(total: Totals, pixel: View, fill: int) -> None:
        store(finish(total, address_of(pixel), 0, 1, fill), address_of(pixel), 0, 1)

    return start, add_entry, store_pixel
