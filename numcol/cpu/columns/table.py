"""Builds the table that an interpreter reads: a header, and then its programs, lists and masks."""

from collections.abc import Sequence

import numpy as np

from numcol.jit.host import LINE


class Table:
    def __init__(self, header_words: int, alignment: int) -> None:
        self.content, self._alignment = bytearray(8 * header_words), alignment
        self._offsets: dict[bytes, int] = {}

    def intern(self, data: bytes) -> int:
        """Stores data unless it is there already, aligned so that no mask splits a line. Tells its offset."""
        offset = self._offsets.get(data)
        if offset is None:
            self.content += bytes(-len(self.content) % self._alignment)
            offset = self._offsets[data] = len(self.content)
            self.content += data + bytes(-len(data) % 8)
        return offset

    def add(self, array: np.ndarray) -> int:
        return self.intern(array.tobytes())

    def finish(self, header: Sequence[int]) -> np.ndarray:
        """The words, starting on a cache line."""
        room = np.empty((len(self.content) + LINE) // 8, np.int64)
        words = room[-room.ctypes.data % LINE // 8 :][: len(self.content) // 8]
        words[:] = np.frombuffer(self.content, np.int64)
        words[: len(header)] = header
        return words
