"""One operation on one case: its data, and the calls to time, each checked before it is handed out."""

import copy
import functools
import math
from typing import Any

import torch

import numcol
from benchmarks import peers, reference
from benchmarks.cases import Case, Shape
from benchmarks.devices import Device
from benchmarks.timing import Call, Peer


class Workload:
    def __init__(self, device: Device, case: Case, operation: str, dtype: str = "float32") -> None:
        self.device, self.case, self.operation, self.dtype = device, case, operation, dtype
        source_shape, result_shape = self._shapes()
        self.source = device.random(source_shape, dtype)
        self.out = device.empty(result_shape, dtype)
        self._expected: torch.Tensor | None = None

    def _shapes(self) -> tuple[Shape, Shape]:
        image, columns = self.case.image_shape, self.case.columns_shape
        return (image, columns) if self.operation == "im2col" else (columns, image)

    def varied(self, case: Case) -> "Workload":
        """A case of the same size on the same memory, so that the two meet the same caches and pages."""
        other = copy.copy(self)
        other.case, other._expected = case, None
        source_shape, result_shape = other._shapes()
        other.source, other.out = self.source.view(source_shape), self.out.view(result_shape)
        return other

    def _check(self, who: str, result: Any) -> None:
        self.device.synchronize()
        result = result if isinstance(result, torch.Tensor) else torch.from_dlpack(result)
        if self._expected is None:
            self._expected = getattr(reference, self.operation)(self.case, self.source)
        if not reference.agrees(self.case, self.operation, result, self._expected):
            raise AssertionError(f"{who} disagrees with the reference")

    def bind(self, **extra: Any) -> Call:
        """numcol's call, unchecked."""
        case, source = self.case, self.device.for_numcol(self.source)
        names = "stride", "padding", "dilation", "layout", "order", "pad_mode"
        options = {name: getattr(case, name) for name in names} | extra
        if self.operation == "im2col":
            return functools.partial(numcol.im2col, source, case.kernel, **options)
        options |= {"reduce": case.reduce, "weights": case.weights}
        return functools.partial(numcol.col2im, source, case.image_shape, case.kernel, **options)

    def into_out(self) -> Call:
        call = self.bind(out=self.device.for_numcol(self.out))
        self.out.fill_(math.nan if self.out.is_floating_point() else 255)  # shows what is left unwritten
        call()
        self._check("numcol with out=", self.out)
        return call

    def fresh(self) -> Call:
        call = self.bind()
        self._check("numcol", call())
        return call

    def floors(self) -> dict[str, Call]:
        """Plain copies of as many bytes; the floor is the fastest."""
        return self.device.copies(self.source.nbytes + self.out.nbytes)

    def peers(self, compiled: bool) -> dict[str, Peer]:
        device, case = self.device, self.case
        calls = {"strided": functools.partial(getattr(peers, f"strided_{self.operation}"), case, self.source)}
        if peers.torch_can_run(case, self.dtype):
            calls["unfold"] = functools.partial(getattr(peers, f"torch_{self.operation}"), case, self.source)
        if compiled:
            torch.compiler.reset()  # or it would give up after a few cases
            # Inductor makes one kernel of the view's copy, and a scatter of `F.fold`.
            chosen = calls.get("unfold" if self.operation == "col2im" else "strided", calls["strided"])
            calls["compiled"] = torch.compile(lambda: chosen(), dynamic=False)
            calls["compiled"]()
        if device.xp is not None:
            function, source = getattr(peers, f"array_{self.operation}"), device.for_array_peer(self.source)
            calls[device.array_peer] = functools.partial(function, device.xp, self.case, source)
        return {name: Peer(call, functools.partial(self._check, name)) for name, call in calls.items()}
