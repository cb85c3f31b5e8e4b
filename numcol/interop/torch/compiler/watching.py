"""Notices that weights have changed.

A tensor's version would miss writes through `.data`, and batch norm's own updates. So its storage is marked
copy-on-write, with no other owner. The first write then copies nothing, and takes the mark off. Memory that
cannot be marked, or that NumPy may write behind PyTorch's back, is compared with a digest or a copy.
"""

import operator
import threading
import weakref
from collections.abc import Callable, Iterable, Sequence
from typing import Any

import torch

from numcol.cpu.digest import change_finder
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


def _bits(tensor: Tensor) -> Tensor:
    return tensor.detach().reshape(-1).contiguous().view(torch.uint8)


class Watch:
    """Over some of a graph's inputs, each known by its place among them."""

    def __init__(self) -> None:
        self._marked: dict[int, int] = {}
        self._digested: list[int] = []
        self._find_changes: Callable[[], set[int]] = set
        self._undigested: list[int] = []
        self._copies: dict[int, Tensor] = {}
        self._seen, self._pick_marked = -1, picker([])  # as of that marking

    def add(self, places: Iterable[int], arguments: Sequence[Any]) -> None:
        """Those that the present call reads. `settle` must follow before it returns."""
        for place in {*places}.difference(self._marked, self._digested, self._undigested, self._copies):
            tensor = arguments[place]
            if (marking := _marking_of(tensor)) is not None:
                self._marked[place], self._seen = marking, -1
            elif tensor.is_cpu:
                self._undigested.append(place)
            else:
                self._copies[place] = _bits(tensor).clone()

    def settle(self, arguments: Sequence[Any]) -> None:
        if self._undigested:
            places = [*self._digested, *self._undigested]
            tensors = map(arguments.__getitem__, places)
            self._find_changes = change_finder([(address_of(each), _spanned_bytes(each)) for each in tensors])
            self._digested, self._undigested = places, []

    def _unmarked(self, arguments: Sequence[Any]) -> list[int]:
        latest = _latest
        if latest == self._seen and all(map(is_marked, self._pick_marked(arguments))):
            return []
        self._seen, self._pick_marked = latest, picker([*self._marked])
        return [
            place
            for place, marking in self._marked.items()
            if not is_marked(tensor := arguments[place]) or _markings.get(tensor.untyped_storage()) != marking
        ]

    def changes(self, arguments: Sequence[Any]) -> list[int]:
        """The places of those that may have changed. Each must be added again."""
        changed = self._unmarked(arguments) + self._undigested
        if found := self._find_changes():
            changed += [self._digested[at] for at in found]
            self._undigested += self._digested
            self._digested, self._find_changes = [], set
        for place, copy in self._copies.items():
            if not torch.equal(_bits(arguments[place]), copy):
                changed.append(place)
        for place in changed:
            self._marked.pop(place, None)
            self._copies.pop(place, None)
        return changed
