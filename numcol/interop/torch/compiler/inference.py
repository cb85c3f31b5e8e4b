"""A graph that needs no gradients. A call finds the replay for its weights, its sizes and its stream."""

import collections
import weakref
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np
import torch

from numcol.internals.torch import is_autocasting, stream_reader, without_autocast
from numcol.internals.torch_storage import addresses_of
from numcol.interop.torch.compiler import arena, binding
from numcol.interop.torch.compiler.graphs import Graphs
from numcol.interop.torch.compiler.lowering import Settings
from numcol.interop.torch.compiler.model import Model
from numcol.interop.torch.compiler.replay import LayoutChanged
from numcol.interop.torch.compiler.training import allows_tf32
from numcol.interop.torch.compiler.watching import picker
from numcol.interop.torch.threads import on_pytorchs_threads
from numcol.jit.collection import no_garbage_collection
from numcol.runtime import selector
from numcol.runtime.arrays import HOST, NUMPY, Array

_MOST_REPLACEMENTS = 3  # of a buffer, before it counts as an input


class Source(NamedTuple):
    module: Any  # Dynamo's graph
    numbers: list[int]  # the places of its inputs that stand for Python's floats
    device: Any
    fastmath: bool
    unfused: Callable[..., Any]  # runs any call


def _bare(function: Callable[..., Any], *arguments: Any) -> Any:
    """A lowered graph has autocast's casts in it, and no gradients."""
    if not (is_autocasting() or torch.is_grad_enabled()):
        return function(*arguments)
    with without_autocast(), torch.no_grad():
        return function(*arguments)


class Inference:
    def __init__(self, source: Source, weights: list[int]) -> None:
        """`weights` are places among the inputs."""
        self._source, self._weights, self._weights_of = source, weights, picker(weights)
        count = len(source.module.graph.find_nodes(op="placeholder"))
        self._others = sorted({*range(count)}.difference(weights))
        self._device = binding.device_number(source.device)
        self._where = Array(None, NUMPY, 0, (), (), np.dtype(np.float32), self._device)
        self._graphs = Graphs(source.module, {*weights})
        self._models: dict[tuple[int, ...], Model] = {}  # by the addresses of their weights
        self._latest: dict[int, Any] = {}  # by place, a weak reference to the storage in the newest
        self._replacements: collections.Counter[int] = collections.Counter()
        self._successor: Inference | None = None

    def __call__(self, *arguments: Any) -> Any:
        if self._successor:
            return self._successor(*arguments)
        if self._device == HOST:
            return on_pytorchs_threads(self._call, arguments, 0, (False, False))
        if torch.cuda.current_device() != self._device:
            with torch.cuda.device(self._device):
                return self(*arguments)
        if torch.cuda.is_current_stream_capturing():  # that graph would miss new weights, and share the arena
            return self._source.unfused(*arguments)
        return self._call(arguments, stream_reader(self._device)(self._device), allows_tf32())

    def _note_replacements(self, arguments: Sequence[Any], references: list[Any]) -> None:
        """A module's state, which each call replaces, looks like a weight. It would make each a new model."""
        before, self._latest = self._latest, dict(zip(self._weights, references, strict=True))
        moved = [place for place, former in before.items() if former() is not self._latest[place]()]
        if not any(isinstance(arguments[place], torch.nn.Parameter) for place in moved):
            self._replacements.update(moved)
            lasting = [place for place in self._weights if self._replacements[place] < _MOST_REPLACEMENTS]
            if lasting != self._weights:
                self._successor, self._models = Inference(self._source, lasting), {}

    def _new_model(self, arguments: Sequence[Any], key: Any) -> Model:
        owner = weakref.ref(self)

        def forget(_: Any) -> None:
            if alive := owner():
                alive._models.pop(key, None)

        references = [weakref.ref(each.untyped_storage(), forget) for each in self._weights_of(arguments)]
        model = self._models[key] = Model({*self._weights}, self._source.device, references)
        self._note_replacements(arguments, references)
        return model

    def _signature(self, arguments: Sequence[Any]) -> list[Any]:
        return [
            (
                each.shape,
                each.stride(),
                binding.alignment_of(each),
                place in self._source.numbers and each.item(),
            )
            if isinstance(each := arguments[place], torch.Tensor)
            else each
            for place in self._others
        ]

    def _call(self, arguments: Sequence[Any], stream: int, tf32: tuple[bool, bool]) -> Any:
        backend, source = selector.select(None, self._where), self._source
        if backend.on_host != (self._device == HOST):  # it would copy every tensor there and back
            return source.unfused(*arguments)
        addresses = addresses_of(self._weights_of(arguments))
        model = self._models.get(addresses) or self._new_model(arguments, addresses)
        with arena.Borrowed(source.device, stream) as memory:
            key = (backend, tf32, *self._signature(arguments)), memory
            if runner := model.runners.get(key):
                try:
                    return runner.returned(arguments, _bare(model.run, runner, arguments, stream))
                except LayoutChanged:
                    del model.runners[key]
            given = [
                np.float64(each.item()) if at in source.numbers else each for at, each in enumerate(arguments)
            ]
            with no_garbage_collection():
                if traced := self._graphs.find(
                    key[0], given, Settings(source.device, source.fastmath, *tf32)
                ):
                    runner, results = _bare(model.record, key, traced, backend, arguments, stream)
                    return runner.returned(arguments, results)
        return source.unfused(*arguments)
