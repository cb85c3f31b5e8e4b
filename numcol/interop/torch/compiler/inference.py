"""A graph that needs no gradients. A call finds the replay for its weights, its sizes and its stream."""

import collections
import contextlib
import logging
import threading
import weakref
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np
import torch

from numcol.internals.torch import is_autocasting, stream_reader, without_autocast
from numcol.internals.torch_storage import addresses_of
from numcol.interop.torch.compiler import (
    arena,
    binding,
    capture,
    concatenation,
    folding,
    fusion,
    lowering,
    nodes,
)
from numcol.interop.torch.compiler.constants import Constants, Cookbook
from numcol.interop.torch.compiler.replay import LayoutChanged, Recorder, may_be_view
from numcol.interop.torch.compiler.tracing import Output, Traced, Untraceable, trace
from numcol.interop.torch.compiler.training import allows_tf32
from numcol.interop.torch.compiler.watching import picker
from numcol.interop.torch.threads import on_pytorchs_threads
from numcol.runtime import selector
from numcol.runtime.arrays import HOST, NUMPY, Array

Forward = Callable[..., Any]
_log = logging.getLogger("numcol")
# Preparing a size takes as long as hundreds of calls. Past the first few, it waits until the size recurs.
_AT_ONCE, _RECURRENCES = 8, 32
_MOST_SIZES, _MOST_COUNTED = 64, 4096


def _mark_constants(traced: Traced, cookbook: Cookbook) -> None:
    """Says which inputs and constants a replay needs, and which of those are stored. A weight that PyTorch's
    operators read as it is, or through a view, stays an input."""
    for node in reversed(traced.graph.nodes):
        if node.op == "placeholder" or nodes.is_constant(node):
            node.meta["needed"] = any(
                nodes.is_needed(user) and "stored" not in user.meta for user in node.users
            )
            if node.meta["needed"] and node.op != "placeholder" and not may_be_view(node):
                node.meta["stored"] = cookbook.recipe(node)


class _Runner(NamedTuple):
    run: Callable[[Sequence[Any], int], list[Any]]
    outputs: list[Any]


class _Model:
    """One set of weights. Dynamo gives a graph to all the modules of a class that are alike."""

    def __init__(self, weights: Sequence[Any], on_death: Callable[[Any], None]) -> None:
        self.identities = tuple(map(id, weights))
        self.references = [weakref.ref(each, on_death) for each in weights]
        self.constants, self.lock = Constants(), threading.Lock()
        self.runners: dict[Any, dict[arena.Arena, _Runner]] = {}  # by signature
        self.streams: set[int] = set()


def _output(output: Any, sources: list[Any]) -> Any:
    if type(output) is not Output:
        return output
    tensor = sources[output.source]
    for view, arguments, options in output.views:
        tensor = view(tensor, *arguments, **options)
    return tensor


class Inference:
    def __init__(
        self, module: Any, weights: list[int], numbers: list[int], device: Any, fastmath: bool, other: Forward
    ) -> None:
        """`weights` and `numbers` are places among the inputs. `other` runs the calls that it cannot."""
        self._module, self._weights, self._numbers, self._other = module, weights, numbers, other
        self._device, self._fastmath, self._number = device, fastmath, binding.device_number(device)
        count = sum(node.op == "placeholder" for node in module.graph.nodes)
        self._others = [place for place in range(count) if place not in weights]
        self._where = Array(None, NUMPY, 0, (), (), np.dtype(np.float32), self._number)
        self._weights_of = picker(weights)
        self._models: dict[tuple[int, ...], _Model] = {}
        self._graphs: dict[Any, Traced | None] = {}
        self._cookbook, self._lock = Cookbook(), threading.Lock()
        self._sightings: collections.Counter[Any] = collections.Counter()

    def __call__(self, *arguments: Any) -> Any:
        if self._number == HOST:
            return on_pytorchs_threads(self._call, arguments, 0, ())
        if torch.cuda.current_device() != self._number:
            with torch.cuda.device(self._number):
                return self(*arguments)
        if (
            torch.cuda.is_current_stream_capturing()
        ):  # that graph would neither see new weights nor own the arena
            return self._other(*arguments)
        return self._call(arguments, stream_reader(self._number)(self._number), allows_tf32())

    def _new_model(self, weights: Sequence[Any], key: Any) -> _Model:
        owner = weakref.ref(self)

        def forget(_: Any) -> None:
            if alive := owner():
                alive._models.pop(key, None)

        model = _Model(weights, forget)
        kept = {at: each for at, each in self._models.copy().items() if each.identities != model.identities}
        self._models = kept | {key: model}  # without the one for these parameters' former memory
        return model

    def _signature(self, arguments: Sequence[Any]) -> list[Any]:
        return [
            (each.shape, each.stride(), binding.alignment_of(each), place in self._numbers and each.item())
            if isinstance(each := arguments[place], torch.Tensor)
            else each
            for place in self._others
        ]

    def _call(self, arguments: Sequence[Any], stream: int, tf32: tuple[bool, ...]) -> Any:
        backend = selector.select(None, self._where)
        if backend.on_host != (self._device.type == "cpu"):  # it would copy every tensor there and back
            return self._other(*arguments)
        key = addresses_of(weights := self._weights_of(arguments))
        model = self._models.get(key) or self._new_model(weights, key)
        signature = backend, tf32, *self._signature(arguments)
        idle = arena.idle[self._device, stream]
        try:
            memory = idle.pop()
        except IndexError:
            memory = arena.Arena(self._device)
        try:
            return self._run(model, signature, memory, arguments, stream)
        except LayoutChanged:
            model.runners.pop(signature, None)
            return self._other(*arguments)
        finally:
            idle.append(memory)

    def _run(
        self, model: _Model, signature: Any, memory: arena.Arena, arguments: Sequence[Any], stream: int
    ) -> Any:
        runner, traced = model.runners.get(signature, {}).get(memory), None
        if runner is None and (traced := self._graph_for(signature[1:], arguments)) is None:
            return self._other(*arguments)
        with (
            without_autocast() if is_autocasting() else contextlib.nullcontext(),
            torch.no_grad() if torch.is_grad_enabled() else contextlib.nullcontext(),
        ):
            with model.lock:
                if model.constants.are_stale(arguments):
                    with self._alone(model, stream):
                        model.constants.remake(arguments, stream)
                if runner is None:
                    with self._alone(model, stream):
                        runner, results = self._record(traced, model, signature[0], memory, arguments, stream)
                    if len(model.runners) >= _MOST_SIZES:
                        del model.runners[next(iter(model.runners))]
                    model.runners.setdefault(signature, {})[memory] = runner
                model.constants.watch.settle(arguments)
            if traced is None:
                results = runner.run(arguments, stream)
        sources = [*arguments, *results]
        return tuple([_output(output, sources) for output in runner.outputs])

    @contextlib.contextmanager
    def _alone(self, model: _Model, stream: int) -> Any:
        """For writing constants that other streams read."""
        model.streams.add(stream)
        if len(model.streams) > 1:
            torch.cuda.synchronize(self._device)
        yield
        if len(model.streams) > 1:
            torch.cuda.synchronize(self._device)

    def _record(
        self,
        traced: Any,
        model: _Model,
        backend: Any,
        memory: arena.Arena,
        arguments: Sequence[Any],
        stream: int,
    ) -> tuple[_Runner, list[Any]]:
        if not backend.on_host:
            from numcol.cuda.backend import limits
            from numcol.interop.torch.compiler import rehearsal

            rehearsal.precompile(traced.graph, model.constants, arguments, limits(self._number))
        recorder = Recorder(traced, model.constants, backend, memory, stream)
        results, replay, weights = recorder.record(arguments), recorder.replay, {*self._weights}
        if capture.can_capture(traced.graph, self._device) and capture.pays(replay, arguments, weights):
            return _Runner(
                capture.Captured(replay, arguments, weights, self._device).run, traced.outputs
            ), results
        return _Runner(replay.run, traced.outputs), results

    def _graph_for(self, key: Any, arguments: Sequence[Any]) -> Traced | None:
        with self._lock:
            if key not in self._graphs:
                if len(self._sightings) >= _MOST_COUNTED:
                    self._sightings.clear()
                self._sightings[key] += 1
                if len(self._graphs) >= _AT_ONCE and self._sightings[key] < _RECURRENCES:
                    return None
                if len(self._graphs) >= _MOST_SIZES:
                    del self._graphs[next(iter(self._graphs))]
                del self._sightings[key]
                self._graphs[key] = self._lowered(arguments, *key[0] or (False, False))
            return self._graphs[key]

    def _lowered(self, arguments: Sequence[Any], *tf32: bool) -> Traced | None:
        given = [
            np.float64(each.item()) if at in self._numbers else each for at, each in enumerate(arguments)
        ]
        try:
            traced = trace(self._module, given, {*self._weights})
        except Untraceable as reason:
            _log.info("torch.compile: only the convolutions of a graph are numcol's, since %s", reason)
            return None
        lowering.lower(traced.graph, lowering.Settings(self._device, self._fastmath, *tf32))
        for rewrite in folding.fold, fusion.fuse, concatenation.join_in_place:
            rewrite(traced.graph, self._device)
        _mark_constants(traced, self._cookbook)
        binding.mark_leaving(traced)
        _log.debug("torch.compile: lowered a graph to\n%s", traced.graph)
        return traced
