"""Notices that weights have changed.

A tensor's version would miss writes through `.data`, and batch norm's own updates. So on the CPU its storage
is marked copy-on-write, with no other owner. The first write then copies nothing, and takes the mark off.
Memory that cannot be marked, or that NumPy may write, is compared with a digest. So is all of a GPU's, where
PyTorch's `foreach` and fused optimizers leave the mark on.
"""

import operator
import threading
import weakref
from collections import defaultdict
from collections.abc import Callable, Iterable, Sequence
from typing import Any

from numcol.cpu import digest
from numcol.internals.torch_storage import address_of, is_marked, mark

Tensor = Any
_marking = threading.Lock()
# Several graphs may watch one storage. This numbers each marking, so that none hides a write from the others.
_markings: weakref.WeakKeyDictionary[Any, int] = weakref.WeakKeyDictionary()
_latest = 0


def _marking_of(tensor: Tensor) -> int | None:
    global _latest
    storage = tensor.untyped_storage()
    with _marking:
        if not (is_marked(tensor) and storage in _markings):
            if not mark(tensor):
                return None
            _markings[storage] = _latest = _latest + 1
        return _markings[storage]


def picker(places: Sequence[int]) -> Callable[[Sequence[Any]], Sequence[Any]]:
    """As `operator.itemgetter`, which returns no sequence for fewer than two."""
    return operator.itemgetter(*places) if len(places) > 1 else lambda values: [values[at] for at in places]


def _spanned_bytes(tensor: Tensor) -> int:
    last = sum((size - 1) * step for size, step in zip(tensor.shape, tensor.stride(), strict=True))
    return int(last + 1) * tensor.itemsize if tensor.numel() else 0


class Watch:
    """Over some of a graph's inputs, each known by its place among them, on the CPU or on one GPU."""

    def __init__(self) -> None:
        self._marked: dict[int, int] = {}
        self._seen, self._pick_marked = -1, picker([])  # as of that marking
        self._digested: defaultdict[Any, list[int]] = defaultdict(list)  # by device
        self._finders: dict[Any, Any] = {}  # by device; one that is missing must still be made
        self._on_gpu: Any = None

    def add(self, places: Iterable[int], arguments: Sequence[Any]) -> None:
        """Those that the present call reads. `settle` must follow before it returns."""
        for place in {*places}.difference(self._marked, *self._digested.values()):
            tensor = arguments[place]
            if tensor.is_cpu and (marking := _marking_of(tensor)) is not None:
                self._marked[place], self._seen = marking, -1
            elif tensor.numel():
                self._digested[tensor.device].append(place)
                self._finders.pop(tensor.device, None)

    def settle(self, arguments: Sequence[Any], stream: int) -> None:
        for device in self._digested.keys() - self._finders.keys():
            tensors = map(arguments.__getitem__, self._digested[device])
            spans = [(address_of(each), _spanned_bytes(each)) for each in tensors]
            if device.type == "cpu":
                self._finders[device] = digest.ChangeFinder(spans)
            else:
                from numcol.interop.torch.compiler import gpu_watch

                self._finders[device] = self._on_gpu = gpu_watch.ChangeFinder(spans, device, stream)

    def start(self, stream: int) -> None:
        """Queues the GPU's part of `changes`."""
        if self._on_gpu:
            self._on_gpu.start(stream)

    def _unmarked(self, arguments: Sequence[Any]) -> list[int]:
        latest = _latest
        if latest == self._seen and all(map(is_marked, self._pick_marked(arguments))):
            return []
        self._seen, self._pick_marked = latest, picker([*self._marked])
        changed = [
            place
            for place, marking in self._marked.items()
            if not is_marked(tensor := arguments[place]) or _markings.get(tensor.untyped_storage()) != marking
        ]
        self._marked = {place: self._marked[place] for place in self._marked.keys() - changed}
        return changed

    def changes(self, arguments: Sequence[Any]) -> list[int]:
        """The places of those that may have changed. Each must be added again."""
        changed = self._unmarked(arguments)
        for device, places in self._digested.items():
            finder = self._finders.get(device)
            changed += [places[at] for at in finder.changes()] if finder else places
        return changed
