"""A warp's tensor-core instructions, `ldmatrix` and `mma.sync`, and the arithmetic of all tensor cores.

A *fragment* is a thread's part of a matrix. Lane ``4 * g + t`` has parts of the rows g and g + 8 of a
tile of 16: of a factor, word t of each 16 bytes; of the sums, the columns 2t and 2t + 1 of each 8.
"""

import functools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np

from numcol.core import dtypes
from numcol.cuda.twins import block, require
from numcol.cuda.twins.block import WARP

DEPTH_BYTES = 32  # that one instruction takes
DTYPES = {
    "f16": "float16", "bf16": "bfloat16", "tf32": "float32", "e4m3": "float8_e4m3fn", "e5m2": "float8_e5m2",
    "s8": "int8", "u8": "uint8", "f32": "float32", "s32": "int32",
}  # fmt: skip
_FAMILIES = (
    ("f32", {"f16"}),
    ("f32", {"bf16"}),
    ("f32", {"tf32"}),
    ("f32", {"e4m3", "e5m2"}),
    ("s32", {"s8", "u8"}),
)


@functools.cache
def dtype_of(name: str) -> np.dtype:
    return dtypes.named(DTYPES[name])


class Types(NamedTuple):
    """By their names in PTX."""

    sums: str
    a: str
    b: str

    @property
    def depth(self) -> int:
        return DEPTH_BYTES // dtype_of(self.a).itemsize

    def check(self) -> None:
        known = any(self.sums == sums and {self.a, self.b} <= factors for sums, factors in _FAMILIES)
        require(known, f"tensor cores do not multiply {self}")


def numbers(raw: np.ndarray, name: str) -> np.ndarray:
    """The elements in the bytes along the last axis. Of a tf32, the last 13 bits are ignored."""
    raw = np.ascontiguousarray(raw)
    if name == "tf32":
        raw = raw.view(np.uint32) & 0xFFFFE000
    return raw.view(dtype_of(name)).astype(np.float64)


def multiply_add(a: np.ndarray, b: np.ndarray, sums: np.ndarray) -> np.ndarray:
    """`b` has a row for each column. The manual leaves the rounding open; the hardware's is towards zero."""
    exact = a @ b.T + sums
    if sums.dtype == np.int32:
        return np.asarray(exact.astype(np.int64).astype(np.int32))
    nearest = exact.astype(np.float32)
    too_large = (np.abs(nearest) > np.abs(exact)) & np.isfinite(nearest)
    return np.asarray((nearest.view(np.uint32) - too_large).view(np.float32))


def factor_a(fragments: Sequence[Sequence[int]], name: str) -> np.ndarray:
    """From four words of each thread, for 16 rows a warp."""
    words = np.array(fragments, np.uint32).reshape(-1, 8, 4, 2, 2)  # warp, g, t, deeper, lower
    return numbers(words.transpose(0, 4, 1, 3, 2).reshape(-1, 8), name)


def _factor_b(fragments: Sequence[Sequence[int]], name: str) -> np.ndarray:
    return numbers(np.array(fragments, np.uint32).reshape(8, 4, 2).transpose(0, 2, 1).reshape(8, 8), name)


def sums_of(fragments: Sequence[Sequence[Any]], name: str) -> np.ndarray:
    each = np.array(fragments, dtype_of(name))
    pieces = each.reshape(len(each) // WARP, 8, 4, -1, 2, 2)  # warp, g, t, piece, lower, column
    return pieces.transpose(0, 4, 1, 3, 2, 5).reshape(len(each) // 2, -1)


def fragments_of(sums: np.ndarray) -> np.ndarray:
    pieces = sums.reshape(len(sums) // 16, 2, 8, -1, 4, 2)
    return pieces.transpose(0, 2, 4, 3, 1, 5).reshape(2 * len(sums), -1)


def load_matrices(at: int, transposed: bool) -> list[int]:
    """`ldmatrix.m8n8.x4.b16`: each eight lanes name a matrix's rows, and every lane gets a word of each."""
    running = block.running

    def execute(rows: list[int]) -> Any:
        running.needs((7, 5), "ldmatrix")
        matrices = running.shared.load_chunks(np.array(rows), False).view(np.uint16).reshape(4, 8, 8)
        matrices = np.ascontiguousarray(matrices.transpose(0, 2, 1)) if transposed else matrices
        return matrices.view(np.uint32).reshape(4, WARP).T.tolist()

    return list(running.meet(WARP, ("ldmatrix", transposed), at, execute))


def store_matrices(at: int, fragments: bytes, transposed: bool) -> None:
    """`stmatrix.m8n8.x4.b16`, the inverse of `load_matrices`."""

    def execute(given: list[bytes]) -> Any:
        block.running.needs((9, 0), "stmatrix")
        matrices = (
            np.frombuffer(b"".join(given), np.uint32)
            .reshape(WARP, 4)
            .T.copy()
            .view(np.uint16)
            .reshape(4, 8, 8)
        )
        return [row.tobytes() for matrix in matrices for row in (matrix.T if transposed else matrix)]

    block.store_shared(at, block.running.meet(WARP, ("stmatrix", transposed), fragments, execute))


@functools.cache
def instruction(types: Types) -> Callable[[list[int], list[int], list[Any]], Sequence[Any]]:
    """`mma.sync.aligned.m16n8.row.col`, from a thread's fragments of both factors and of the sums."""
    types.check()

    def execute(operands: list[Any]) -> np.ndarray:
        block.running.needs((8, 9) if types.a in ("e4m3", "e5m2") else (8, 0), f"mma of {types.a}")
        a, b, sums = zip(*operands, strict=True)
        return fragments_of(
            multiply_add(factor_a(a, types.a), _factor_b(b, types.b), sums_of(sums, types.sums))
        )

    return lambda *fragments: block.running.meet(WARP, types, fragments, execute)
