"""What a planner hands to the GPU or to the simulator: a kernel by name, its grid and its table."""

import importlib
from collections.abc import Callable, Iterable, Sequence
from typing import Any, NamedTuple

from numcol.core.tiles import Unsuitable
from numcol.jit import tables

CHUNK, SECTOR, CACHE_LINE = 16, 32, 128  # bytes: in the widest access, and in the caches' two units
INDEX_LIMIT = 2**30  # the fast kernels index with 32 bits, and add a few indices together
OVERLAPPING = 9, 0  # the first compute capability with programmatic dependent launch


class Limits(NamedTuple):
    """What plans are sized for."""

    threads: int  # in a block, at most
    warp: int
    shared_bytes: int  # for the pixels of an im2col tile
    multiprocessors: int
    capability: tuple[int, int] = 0, 0
    most_shared_bytes: int = 48 << 10  # for a block that opts in


def limits_of(gpu: Any) -> Limits:
    """Of a real GPU, or a simulated one."""
    # A tile of columns, with its tables and gaps, must fit the 48 KB that every GPU grants a block.
    return Limits(512, 32, 26 << 10, gpu.multiprocessors, gpu.capability, gpu.most_shared_bytes)


class Variant(NamedTuple):
    """One compiled kernel."""

    module: str  # absolute, or relative to `numcol.cuda`; only `build` imports it, and so numba.cuda
    constants: tuple[Any, ...]  # the arguments of its `build`
    table_words: int
    cached: bool = True  # on disk, which is sound only if all its code is in this package
    carveout: int = 0  # the percentage of the most shared memory that its blocks should take; 0 for any
    streams: bool = False  # whether what it stores should be the first to leave the caches

    @property
    def name(self) -> str:
        return self.module.rpartition(".")[2].removesuffix("_kernel")

    def build(self) -> Any:
        return importlib.import_module(self.module, "numcol.cuda").build(*self.constants)


class Launch(NamedTuple):
    variant: Variant
    tiles: int
    threads: int
    shared_bytes: int
    records: Iterable[Any]
    waves: int = 0  # of resident blocks, which stride over the tiles; with 0, each tile gets a block
    first_record: int = tables.FIRST_RECORD  # so many words of addresses come before it
    maps: tuple[Any, ...] = ()  # TMA tensor maps, which end the table
    # Whether it may start while the previous kernel runs. That gains up to a microsecond, but its blocks then
    # take whichever multiprocessors come free, so one wave of long blocks would end unevenly.
    early: bool = True
    # For an im2col inside a convolution: (index among the call's addresses, offset) of source and target.
    ends: tuple[tuple[int, int], ...] = ()
    multiple: int = 1  # of which the number of blocks that stride must be one

    def addresses(self, words: Sequence[int]) -> Sequence[int]:
        """The table's first words, from those of a call."""
        if self.ends:
            return [*(words[slot] + start for slot, start in self.ends), 0]
        return words[: self.first_record]

    def table(self) -> list[int]:
        """The words after the addresses."""
        words = list(tables.flatten(self.records))
        room = self.variant.table_words - self.first_record
        assert len(words) <= room
        return words + [0] * (room - len(words))

    def blocks(self, resident: int) -> int:
        """The grid, for a GPU that holds `resident` blocks at once."""
        if not self.waves:
            return self.tiles
        return min(self.tiles, max(resident * self.waves // self.multiple, 1) * self.multiple)


Bound = Callable[[Sequence[int], int], None]  # called with the words of the addresses, and a stream
Transform = Callable[[int, int, int, int], None]  # of a source, a target, a workspace and a stream
# Plans FFTs of contiguous blocks, from their lengths, number and dtype, and whether they are inverse.
Transforms = Callable[[tuple[int, ...], int, Any, bool], tuple[int, Transform]]  # with its workspace's bytes
Copy = Callable[[int, int, int, int], None]  # from a source to a target, so many bytes, on a stream. It waits


class Runtime(NamedTuple):
    """What a program needs of the GPU, or of the simulator."""

    bind: Callable[[Launch], Bound]
    transforms: Transforms
    download: Copy
    upload: Copy


class Schedule(NamedTuple):
    """Of a convolution, or of a function of windows."""

    launches: Sequence[Launch]
    workspace_bytes: int = 0
    packing: Sequence[Launch] = ()
    packed_bytes: int = 0


def check_short(*numbers: int) -> None:
    """The fast kernels hold counts, positions and spatial steps in 32 bits."""
    if any(abs(number) >= INDEX_LIMIT for number in numbers):
        raise Unsuitable
