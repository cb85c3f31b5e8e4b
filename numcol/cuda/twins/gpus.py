"""The GPUs that can be simulated, with the limits in CUDA's guide, and the launches that they refuse."""

from typing import NamedTuple

from numcol.cuda.twins import require
from numcol.cuda.twins.block import Capability

_MOST_THREADS, _MOST_BLOCKS, _MOST_PARAMETER_BYTES = 1024, 2**31 - 1, 32764


class Gpu(NamedTuple):
    name: str
    capability: Capability
    multiprocessors: int
    resident_threads: int  # on a multiprocessor
    most_shared_bytes: int  # of a block

    def resident_blocks(self, threads: int, shared_bytes: int) -> int:
        """On all multiprocessors, unless registers run out first."""
        each = min(self.resident_threads // threads, self.most_shared_bytes // max(shared_bytes, 1), 16)
        return max(each, 1) * self.multiprocessors

    def check_launch(self, blocks: int, threads: int, shared_bytes: int, parameter_bytes: int) -> None:
        require(
            1 <= threads <= _MOST_THREADS, f"a block has from 1 to {_MOST_THREADS} threads, not {threads}"
        )
        require(shared_bytes <= self.most_shared_bytes, f"a block cannot have {shared_bytes} shared bytes")
        require(1 <= blocks <= _MOST_BLOCKS, f"a grid cannot have {blocks} blocks")
        require(parameter_bytes <= _MOST_PARAMETER_BYTES, f"parameters cannot take {parameter_bytes} bytes")


GPUS = {
    "7.5": Gpu("T4", (7, 5), 40, 1024, 64 << 10),
    "8.0": Gpu("A100", (8, 0), 108, 2048, 163 << 10),
    "8.6": Gpu("RTX 3090", (8, 6), 82, 1536, 99 << 10),
    "8.7": Gpu("Jetson AGX Orin", (8, 7), 16, 1536, 163 << 10),
    "8.9": Gpu("RTX 4090", (8, 9), 128, 1536, 99 << 10),
    "9.0": Gpu("H100", (9, 0), 132, 2048, 227 << 10),
    "10.0": Gpu("B200", (10, 0), 148, 2048, 227 << 10),
    "12.0": Gpu("RTX 5090", (12, 0), 170, 1536, 99 << 10),
    "12.1": Gpu("GB10", (12, 1), 48, 1536, 99 << 10),
}
