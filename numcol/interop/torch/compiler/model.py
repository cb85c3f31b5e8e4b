"""One set of weights, with its constants and its replays. Dynamo gives one graph to all like modules."""

import contextlib
import threading
from collections.abc import Callable, Collection, Iterator, Sequence
from typing import Any, NamedTuple

import torch

from numcol.interop.torch.compiler import binding, capture
from numcol.interop.torch.compiler.arena import Arena
from numcol.interop.torch.compiler.constants import Constants
from numcol.interop.torch.compiler.graphs import MOST_SIZES
from numcol.interop.torch.compiler.replay import Recorder
from numcol.interop.torch.compiler.tracing import Output, Traced
from numcol.runtime.selector import Backend


class Runner(NamedTuple):
    run: Callable[[Sequence[Any], int], list[Any]]
    outputs: list[Any]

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

    @contextlib.contextmanager
    def _writing_constants(self, arguments: Sequence[Any], stream: int) -> Iterator[None]:
        """Other streams may be reading them, and will."""
        self._streams.add(stream)
        if len(self._streams) > 1:
            torch.cuda.synchronize(self._device)
        yield
        self._constants.watch.settle(arguments)
        if len(self._streams) > 1:
            torch.cuda.synchronize(self._device)

    def refresh(self, arguments: Sequence[Any], stream: int) -> None:
        with self._lock:
            if self._constants.are_stale(arguments):
                with self._writing_constants(arguments, stream):
                    self._constants.remake(arguments, stream)

    def record(
        self, key: tuple[Any, Arena], traced: Traced, backend: Backend, arguments: Sequence[Any], stream: int
    ) -> tuple[Runner, list[Any]]:
        """With the results of this first call."""
        with self._lock, self._writing_constants(arguments, stream):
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
            runner = self.runners[key] = Runner(run, traced.outputs)
        return runner, results
