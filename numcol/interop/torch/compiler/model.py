"""One set of weights, with its constants and its replays. Dynamo gives one graph to all like modules."""

import contextlib
import threading
from collections.abc import Callable, Collection, Iterator, Sequence
from typing import Any, NamedTuple

import torch

from numcol.interop.torch.compiler import binding, capture, nodes
from numcol.interop.torch.compiler.arena import Arena
from numcol.interop.torch.compiler.constants import Constants
from numcol.interop.torch.compiler.graphs import MOST_SIZES
from numcol.interop.torch.compiler.replay import Recorder
from numcol.interop.torch.compiler.tracing import Output, Traced
from numcol.runtime.selector import Backend


class Runner(NamedTuple):
    run: Callable[[Sequence[Any], int], list[Any]]
    outputs: list[Any]
    runs_ahead: bool  # of knowing whether the weights have changed. If they have, it runs again

    def returned(self, arguments: Sequence[Any], results: list[Any]) -> tuple[Any, ...]:
        return tuple([_viewed(output, arguments, results) for output in self.outputs])


def _viewed(output: Any, arguments: Sequence[Any], results: list[Any]) -> Any:
    if type(output) is not Output:
        return output
    count = len(arguments)
    tensor = arguments[output.source] if output.source < count else results[output.source - count]
    for view, further, options in output.views:
        tensor = view(tensor, *further, **options)
    return tensor


class Model:
    def __init__(self, weights: Collection[int], device: Any, references: list[Any]) -> None:
        """`weights` are places among the inputs. It keeps the weak `references` that will end it."""
        self.runners: dict[tuple[Any, Arena], Runner] = {}  # by the inputs' signature
        self._weights, self._device, self._references = weights, device, references
        self._constants, self._lock, self._streams = Constants(), threading.Lock(), set[int]()
        self._was_stale = False

    @contextlib.contextmanager
    def _writing_constants(self, arguments: Sequence[Any], stream: int) -> Iterator[None]:
        """Other streams may be reading them, and will."""
        self._streams.add(stream)
        if len(self._streams) > 1:
            torch.cuda.synchronize(self._device)
        yield
        self._constants.watch.settle(arguments, stream)
        if len(self._streams) > 1:
            torch.cuda.synchronize(self._device)

    def _refresh(self, arguments: Sequence[Any], stream: int) -> bool:
        self._was_stale = self._constants.are_stale(arguments)
        if self._was_stale:
            with self._writing_constants(arguments, stream):
                self._constants.remake(arguments, stream)
        return self._was_stale

    def run(self, runner: Runner, arguments: Sequence[Any], stream: int) -> list[Any]:
        """The host waits for a GPU's look at the weights. With the graph queued first, the GPU is busy."""
        with self._lock:
            self._constants.watch.start(stream)
            ahead = runner.run(arguments, stream) if runner.runs_ahead and not self._was_stale else None
            if not self._refresh(arguments, stream) and ahead is not None:
                return ahead
        return runner.run(arguments, stream)

    def record(
        self, key: tuple[Any, Arena], traced: Traced, backend: Backend, arguments: Sequence[Any], stream: int
    ) -> tuple[Runner, list[Any]]:
        """With the results of this first call."""
        with self._lock, self._writing_constants(arguments, stream):
            self._constants.watch.start(stream)
            self._refresh(arguments, stream)
            if not backend.on_host:
                from numcol.cuda.backend import limits
                from numcol.interop.torch.compiler import rehearsal

                gpu = limits(binding.device_number(self._device))
                rehearsal.precompile(traced.graph, self._constants, arguments, gpu)
            recorder = Recorder(traced, self._constants, backend, key[1], stream)
            results, replay = recorder.record(arguments), recorder.replay
            run = replay.run
            if capture.can_capture(traced.graph, self._device) and capture.pays(
                replay, arguments, self._weights
            ):
                run = capture.Captured(replay, arguments, self._weights, self._device).run
            if len(self.runners) >= MOST_SIZES:
                del self.runners[next(iter(self.runners))]
            runs_ahead = not backend.on_host and all(map(nodes.is_pure, traced.graph.nodes))
            runner = self.runners[key] = Runner(run, traced.outputs, runs_ahead)
        return runner, results
