"""Hopper's Tensor Memory Accelerator (TMA), and the barriers in shared memory that it reports to."""

import functools
from collections.abc import Callable
from typing import Any

from numba import types

from numcol.cuda.primitives import shared
from numcol.cuda.primitives.int32 import Int32
from numcol.cuda.primitives.loops import Registers, read
from numcol.cuda.twins import tma
from numcol.jit.primitives import I16, I32, Value, assembly, operand_list, primitive, typed
from numcol.jit.tables import GPU_SYMBOL


def _on_barrier(text: str, operands: int) -> Callable[[Callable[..., None]], Callable[..., None]]:
    def emit(builder: Any, place: Value, *others: Value) -> None:
        constraints = "r," * (1 + operands) + "~{memory}"
        assembly(builder, text, constraints, [], shared.shared_address(builder, place), *others)

    return primitive(typed(types.none, *[Int32] * (1 + operands)), emit)


@_on_barrier("mbarrier.init.shared::cta.b64 [$0], $1;", 1)
def create(place: int, arrivals: int) -> None:
    tma.create_barrier(place, arrivals)


@_on_barrier("mbarrier.arrive.shared::cta.b64 _, [$0];", 0)
def arrive(place: int) -> None:
    tma.find_barrier(place).arrive()


@_on_barrier("mbarrier.arrive.expect_tx.shared::cta.b64 _, [$0], $1;", 1)
def expect(place: int, size: int) -> None:
    """Arrives, and holds the phase open until so many bytes have been copied."""
    tma.find_barrier(place).arrive(size)


@_on_barrier("{.reg .pred p; again: mbarrier.try_wait.parity.shared::cta.b64 p, [$0], $1; @!p bra again;}", 1)
def wait(place: int, parity: int) -> None:
    """Until the phase of that parity is over."""
    tma.find_barrier(place).wait(parity)


def _map_address(operand: int) -> str:
    """Of the tensor map that starts so many words into the table."""
    table = f".reg .u64 map; mov.u64 map, {GPU_SYMBOL}; cvta.param.u64 map, map;"
    return f"{table} mad.wide.u32 map, ${operand}, 8, map;"


def _emit_prefetch(builder: Any, map_at: Value) -> None:
    assembly(builder, f"{{{_map_address(0)} prefetch.tensormap [map];}}", "r", [], map_at)


@primitive(typed(types.none, Int32), _emit_prefetch)
def prefetch(map_at: int) -> None:
    """Fetches a tensor map, for which the first copy would otherwise wait."""


@functools.cache
def copier(coordinates: int, windows: bool) -> Callable[..., None]:
    """The primitive (map's word in the table, place, barrier, first, middle and last coordinates, taps) that
    starts a TMA load. With `windows`, in im2col mode."""
    rank = coordinates - 2
    taps = ", " + operand_list(3 + coordinates, rank)
    text = (
        f"{{{_map_address(0)} "
        f"cp.async.bulk.tensor.{coordinates}d.shared::cluster.global{'.im2col' * windows}."
        f"mbarrier::complete_tx::bytes [$1], [map, {operand_list(3, coordinates)}], [$2]{taps * windows};}}"
    )

    def emit(
        builder: Any,
        map_at: Value,
        place: Value,
        barrier: Value,
        first: Value,
        middle: Value,
        last: Value,
        tap: Value,
    ) -> None:
        offsets = [builder.trunc(value, I16) for value in read(builder, tap, I32(0), rank * windows)]
        places = [shared.shared_address(builder, at) for at in (place, barrier)]
        operands = map_at, *places, first, *read(builder, middle, I32(0), rank), last, *offsets
        constraints = "r," * (3 + coordinates) + "h," * len(offsets) + "~{memory}"
        assembly(builder, text, constraints, [], *operands)

    @primitive(typed(types.none, *[Int32] * 4, Registers(Int32), Int32, Registers(Int32)), emit)
    def copy(
        map_at: int, place: int, barrier: int, first: int, middle: list[int], last: int, tap: list[int]
    ) -> None:
        tma.copy(place, map_at, (first, *middle[:rank], last), barrier, tap[:rank] if windows else None)

    return copy


def _emit_store(builder: Any, map_at: Value, place: Value, *start: Value) -> None:
    text = f"cp.async.bulk.tensor.3d.global.shared::cta.bulk_group [map, {operand_list(2, 3)}], [$1];"
    operands = map_at, shared.shared_address(builder, place), *start
    assembly(builder, f"{{{_map_address(0)} {text}}}", "r,r,r,r,r,~{memory}", [], *operands)


@primitive(typed(types.none, *[Int32] * 5), _emit_store)
def store(map_at: int, place: int, first: int, middle: int, last: int) -> None:
    """Starts to store a box of three axes."""
    tma.store(place, map_at, (first, middle, last))


commit_stores = shared.statement("cp.async.bulk.commit_group;", tma.commit_stores)
# Until this thread's committed stores have read shared memory.
wait_for_stores = shared.statement("cp.async.bulk.wait_group.read 0;", tma.wait_for_stores)
