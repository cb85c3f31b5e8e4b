"""col2im's accumulators (sum, mean, maximum or minimum) for the pixels that a thread owns, as primitives.

A thread owns `pixels` of them, a fixed step apart, each of `parts` neighbouring elements. Bit i of a mask
says whether pixel i takes part. Only a GPU thread owns more than one. A pixel's parts get the same taps with
the same weights, so they share one count.
"""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
from llvmlite import ir
from numba import types

from numcol.core.dtypes import FLOAT32, Reduction, is_integer
from numcol.jit import casts, memory
from numcol.jit.arguments import View, address_of
from numcol.jit.arithmetic import INT32
from numcol.jit.memory import (
    Opaque,
    emit_load,
    emit_load_extended_if,
    emit_load_if,
    emit_stepped,
    emit_store,
    emit_store_if,
    unit_type,
)
from numcol.jit.primitives import (
    I16,
    I32,
    Value,
    assembly,
    constant,
    gpu_has,
    has_bit,
    inlined,
    on_gpu,
    pack,
    primitive,
    resize,
    shuffle,
    splat,
    typed,
    unpack,
)

Totals = Any  # in Python, an array of (total or count, pixel, part)
Results = Any  # in Python, a list with the bytes of each pixel


class Sums(NamedTuple):
    start: Callable[[], Totals]
    # (totals, address of the first pixel's tap, step, mask, address of its weight)
    add: Callable[[Totals, int, int, int, int], Totals]
    # (totals, address of the first pixel, step, mask, bits of the fill value)
    finish: Callable[[Totals, int, int, int, int], Results]
    # (results, address of the first pixel, step, mask)
    store: Callable[[Results, int, int, int], None]
    results_type: Any
    # For one pixel, without weights: adds an entry that is loaded, and sets the count.
    add_unit: Callable[[Totals, memory.Unit], Totals]
    with_count: Callable[[Totals, int], Totals]


def _in_pairs(builder: Any, bits: Value) -> Value:
    """Unsigned bytes, two to a word: the even ones of each four, and then the odd ones."""
    words = unpack(builder, builder.bitcast(bits, ir.VectorType(I32, bits.type.count // 4)))
    texts = [f"prmt.b32 $0, $1, 0, {selector};" for selector in ("0x4240", "0x4341")]
    return pack(
        builder, [assembly(builder, t, "=r,r", I32, word, pure=True) for word in words for t in texts]
    )


def _out_of_pairs(builder: Any, pairs: Value) -> Value:
    halves = builder.bitcast(pairs, ir.VectorType(I16, 2 * pairs.type.count))
    order = [at + half for at in range(0, halves.type.count, 4) for half in (0, 2, 1, 3)]
    return resize(builder, shuffle(builder, halves, halves, order), 32)


def _neutral_bits(reduction: Reduction) -> int | None:
    """An entry that leaves any total as it is, if the columns' dtype has one."""
    with np.errstate(all="ignore"):
        entry = np.array(reduction.identity).astype(reduction.source)
    neutral = is_integer(reduction.source) or float(entry) == reduction.identity
    return int(entry.view(f"u{entry.itemsize}")) if neutral else None


def _combine(builder: Any, total: Value, value: Value, reduction: Reduction) -> Value:
    if reduction.reduce in ("max", "min") and reduction.accumulator == FLOAT32 and gpu_has(builder, (8, 0)):
        text, lanes = f"{reduction.reduce}.NaN.f32 $0, $1, $2;", (unpack(builder, x) for x in (total, value))
        pairs = zip(*lanes, strict=True)
        return pack(builder, [assembly(builder, text, "=f,f,f", casts.F32, *two, pure=True) for two in pairs])
    return casts.combine(builder, total, value, reduction)


@functools.cache
def sums(
    reduction: Reduction,
    pixels: int = 1,
    parts: int = 1,
    mask_type: Any = types.int32,
    step_type: Any = types.int64,
) -> Sums:
    paired = reduction.narrow_sums == np.uint16 and parts % 4 == 0  # two sums of bytes share a register
    reduction = reduction._replace(narrow_sums=INT32) if paired else reduction
    accumulator, source, result = reduction.accumulator, reduction.source, reduction.result
    element, neutral = casts.number_type(reduction.accumulator), _neutral_bits(reduction)
    number, tally = ir.VectorType(element, parts >> paired), ir.VectorType(element, 1)
    totals_type = Opaque(ir.LiteralStructType([number] * pixels + [tally] * pixels))
    results_type = Opaque(ir.ArrayType(unit_type(parts * result.itemsize), pixels))
    place = types.int64, step_type, mask_type

    def each_pixel(builder: Any, address: Value, step: Value, mask: Value) -> Any:
        own = address
        for pixel in range(pixels):
            wanted = has_bit(builder, mask, pixel) if mask.type == I32 else builder.extract_value(mask, pixel)
            yield pixel, own, wanted
            short = step.type == I32
            own = emit_stepped(builder, address, step, I32(pixel + 1)) if short else builder.add(own, step)

    def load(builder: Any, address: Value, dtype: np.dtype, wanted: Value, otherwise: int = 0) -> Value:
        size, kind = parts * dtype.itemsize, ir.VectorType(casts.bits_type(dtype), parts)
        if on_gpu(builder):
            return builder.bitcast(
                emit_load_if(builder, address, size, wanted, constant(kind, otherwise)), kind
            )
        return builder.bitcast(emit_load(builder, address, unit_type(size)), kind)

    def addend(builder: Any, bits: Value) -> Value:
        return _in_pairs(builder, bits) if paired else casts.tap_value(builder, bits, reduction)

    def entry(builder: Any, address: Value, wanted: Value) -> Value:
        if (
            parts == 1
            and source.kind in "iu"
            and element == I32
            and not reduction.imaginary
            and on_gpu(builder)
        ):
            return pack(
                builder, [emit_load_extended_if(builder, address, source, wanted, reduction.identity)]
            )
        return addend(builder, load(builder, address, source, wanted, neutral or 0))

    def spread(builder: Any, single: Value) -> Value:
        return shuffle(builder, single, single, [0] * parts)

    def counted(builder: Any, count: Value, share: Value, wanted: Value) -> Value:
        if reduction.weighted:
            flag = builder.select(wanted, constant(tally, 1), constant(tally, 0))
            return builder.fadd(count, builder.fmul(flag, share))
        more = casts.combine(builder, count, share, reduction) if reduction.reduce == "mean" else share
        return builder.select(wanted, more, count)

    def emit_add(builder: Any, totals: Value, tap: Value, step: Value, mask: Value, weight: Value) -> Value:
        """A GPU has few predicates, so loads would wait for each other if `wanted` were needed after them."""
        share = constant(tally, 1)
        if reduction.weighted:
            share = pack(builder, [emit_load(builder, weight, element)])
        for pixel, address, wanted in each_pixel(builder, tap, step, mask):
            if reduction.counted:
                count = counted(builder, builder.extract_value(totals, pixels + pixel), share, wanted)
                totals = builder.insert_value(totals, count, pixels + pixel)
            value, before = entry(builder, address, wanted), builder.extract_value(totals, pixel)
            value = casts.weighted(builder, value, spread(builder, share)) if reduction.weighted else value
            after = _combine(builder, before, value, reduction)
            if neutral is None or not on_gpu(builder):
                after = builder.select(wanted, after, before)
            totals = builder.insert_value(totals, after, pixel)
        return totals

    def emit_bits(builder: Any, total: Value, count: Value | None, old: Value | None, fill: Value) -> Value:
        total = _out_of_pairs(builder, total) if paired else total
        return casts.finish(builder, total, count and spread(builder, count), old, fill, reduction)

    def emit_finish(
        builder: Any, totals: Value, first: Value, step: Value, mask: Value, fill: Value
    ) -> Value:
        results = results_type.kind(ir.Undefined)
        fill = splat(builder, resize(builder, fill, 8 * result.itemsize), parts)
        for pixel, address, wanted in each_pixel(builder, first, step, mask):
            count = builder.extract_value(totals, pixels + pixel) if reduction.counted else None
            old = load(builder, address, result, wanted) if reduction.accumulate else None
            bits = emit_bits(builder, builder.extract_value(totals, pixel), count, old, fill)
            results = builder.insert_value(results, builder.bitcast(bits, results_type.kind.element), pixel)
        return results

    def emit_results(builder: Any, results: Value, first: Value, step: Value, mask: Value) -> None:
        for pixel, address, wanted in each_pixel(builder, first, step, mask):
            unit, size = builder.extract_value(results, pixel), parts * result.itemsize
            if on_gpu(builder) and parts > 1 and size >= 4:  # or LLVM would store bytes four at a time
                emit_store_if(builder, address, builder.bitcast(unit, ir.VectorType(I32, size // 4)), wanted)
                continue
            with builder.if_then(wanted):
                emit_store(builder, address, unit)

    def chosen(first: int, step: int, mask: int) -> list[tuple[int, int]]:
        return [(pixel, first + pixel * step) for pixel in range(pixels) if mask >> pixel & 1]

    def peek(address: int, dtype: np.dtype, count: int = parts) -> np.ndarray:
        return np.frombuffer(memory.peek(address, count * dtype.itemsize), dtype)

    combine = {"max": np.maximum, "min": np.minimum}.get(reduction.reduce, np.add)

    blank = [casts.identity(reduction, lanes) for lanes in (number.count, 1) for _ in range(pixels)]

    @primitive(typed(totals_type), lambda builder: totals_type.kind(blank))
    def start() -> Totals:
        return np.full((2, pixels, parts), reduction.identity, accumulator)

    @primitive(typed(totals_type, totals_type, *place, types.int64), emit_add)
    def add(totals: Totals, tap: int, step: int, mask: int, weight: int) -> Totals:
        taps = chosen(tap, step, mask)
        share = peek(weight, accumulator, 1) if reduction.weighted else accumulator.type(1)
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

    def emit_add_unit(builder: Any, totals: Value, unit: Value) -> Value:
        bits = builder.bitcast(unit, ir.VectorType(casts.bits_type(source), parts))
        value, before = addend(builder, bits), builder.extract_value(totals, 0)
        return builder.insert_value(totals, casts.combine(builder, before, value, reduction), 0)

    @primitive(typed(totals_type, totals_type, Opaque(unit_type(parts * source.itemsize))), emit_add_unit)
    def add_unit(totals: Totals, unit: bytes) -> Totals:
        value = np.zeros(parts, source) if reduction.imaginary else np.frombuffer(unit, source)
        totals[0, 0] = combine(totals[0, 0], value.astype(accumulator))
        return totals

    def emit_with_count(builder: Any, totals: Value, count: Value) -> Value:
        count = pack(
            builder,
            [
                count
                if reduction.reduce == "mean"
                else builder.zext(builder.icmp_signed(">", count, I32(0)), I32)
            ],
        )
        count = casts.convert(builder, count, INT32, reduction.accumulator)
        return builder.insert_value(totals, count, pixels)

    @primitive(typed(totals_type, totals_type, types.int32), emit_with_count)
    def with_count(totals: Totals, count: int) -> Totals:
        totals[1] = count if reduction.reduce == "mean" else count > 0
        return totals

    return Sums(start, add, finish, store, results_type, add_unit, with_count)


def pixel_sums(reduction: Reduction) -> tuple[Callable[..., Any], ...]:
    """`sums` for one pixel, on views of single elements: start, add and store."""
    start, add, finish, store, *_ = sums(reduction)

    @inlined(reduction)
    def add_entry(total: Totals, entry: View, weight: View) -> Totals:
        return add(total, address_of(entry), 0, 1, address_of(weight))

    @inlined(reduction)
    def store_pixel(total: Totals, pixel: View, fill: int) -> None:
        store(finish(total, address_of(pixel), 0, 1, fill), address_of(pixel), 0, 1)

    return start, add_entry, store_pixel
