"""A block's shared memory.

TMA and `wgmma` reach it through the *asynchronous proxy*, which sees a thread's stores only after its fence.
"""

import numpy as np

from numcol.cuda.twins import Fault, require

POISON = b"\xff"  # elements of such bytes are NaNs
_ROW_BYTES, _CHUNK_BYTES = 128, 16


def swizzled(addresses: np.ndarray, span: int) -> np.ndarray:
    """Permutes the chunks within each `span` bytes, by the address's row."""
    return addresses ^ (addresses // _ROW_BYTES % (span // _CHUNK_BYTES) * _CHUNK_BYTES)


class SharedMemory:
    def __init__(self, size: int) -> None:
        self.size, self._bytes = size, bytearray(POISON * size)
        self._chunks = np.frombuffer(self._bytes, np.uint8, size - size % _CHUNK_BYTES).reshape(-1, 16)
        self._proxy_bytes = self._bytes.copy()
        self._proxy_chunks = np.frombuffer(self._proxy_bytes, np.uint8, self._chunks.size).reshape(-1, 16)

    def check(self, at: int, size: int) -> None:
        if at % size or not 0 <= at <= self.size - size:
            raise Fault(f"{size} bytes at {at} are misaligned, or not in {self.size} of shared memory")

    def load(self, at: int, size: int) -> bytes:
        self.check(at, size)
        return bytes(self._bytes[at : at + size])

    def store(self, at: int, data: bytes) -> None:
        self.check(at, len(data))
        self._bytes[at : at + len(data)] = data

    def publish(self, at: int, size: int) -> None:
        """Lets the asynchronous proxy see a store."""
        self._proxy_bytes[at : at + size] = self._bytes[at : at + size]

    def _indices(self, addresses: np.ndarray) -> np.ndarray:
        require(not (addresses % _CHUNK_BYTES).any(), "rows in shared memory must be aligned to 16 bytes")
        inside = addresses.min() >= 0 and addresses.max() + _CHUNK_BYTES <= self.size
        require(inside, f"a matrix is not in {self.size} bytes of shared memory")
        return addresses // _CHUNK_BYTES

    def load_chunks(self, addresses: np.ndarray, by_proxy: bool) -> np.ndarray:
        """The 16 bytes at each address, as a last axis."""
        return (self._proxy_chunks if by_proxy else self._chunks)[self._indices(addresses)]

    def store_chunks(self, addresses: np.ndarray, chunks: np.ndarray | int) -> None:
        """By the proxy. Threads see it once they have waited for it."""
        indices = self._indices(addresses)
        self._chunks[indices] = self._proxy_chunks[indices] = chunks
