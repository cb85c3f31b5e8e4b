"""Digests of weights on a GPU, where PyTorch's optimizers write without leaving a sign."""

from collections.abc import Sequence
from typing import Any

import torch

from numcol.cuda import backend, digest
from numcol.interop.torch.compiler.arena import lasting
from numcol.jit.digests import pieces_of


class ChangeFinder:
    """As `cpu.digest.ChangeFinder`, but the host may queue more work between `start` and `changes`."""

    def __init__(self, spans: Sequence[tuple[int, int]], device: Any, stream: int) -> None:
        limits = backend.limits(device.index)
        launch = digest.launch(len(pieces := pieces_of(spans, digest.piece_bytes(limits))), limits)
        with lasting():
            known = torch.zeros(launch.tiles * launch.threads, dtype=torch.int64, device=device)
            flags = torch.zeros(len(spans), dtype=torch.uint8, device="cpu", pin_memory=True)
            self._tensors = torch.from_numpy(pieces).to(device), known, flags
        self._addresses, self._flags = [each.data_ptr() for each in self._tensors], flags.numpy()
        self._kernel, self._done = backend.bind(launch, device.index), torch.cuda.Event()
        self._streams: dict[int, Any] = {}  # PyTorch takes long to make one
        self.start(stream)
        self.changes()

    def start(self, stream: int) -> None:
        """On the current stream."""
        if stream not in self._streams:
            self._streams[stream] = torch.cuda.current_stream()
        self._kernel(self._addresses, stream)
        self._done.record(self._streams[stream])

    def changes(self) -> list[int]:
        self._done.synchronize()
        changed: list[int] = self._flags.nonzero()[0].tolist()
        self._flags.fill(0)
        return changed
