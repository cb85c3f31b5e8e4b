"""Every path and tier of every backend, read from their tables, and how to make a call take one."""

import contextlib
import dataclasses
from collections.abc import Callable
from types import ModuleType

import pytest

from numcol.core.tiles import Unsuitable
from numcol.cpu import backend as cpu_paths
from numcol.cpu.columns.shuffles import records
from numcol.cpu.conv.direct import planner as direct
from numcol.cpu.conv.weight_gradient import planner as weight_gradient
from numcol.cpu.separable import planner as filters
from numcol.cuda import backend as cuda_backend
from numcol.cuda import paths as gpu_paths
from numcol.cuda.runtime import driver
from numcol.cuda.runtime.launch import Launch
from numcol.cuda.separable import shared_filter
from numcol.runtime import dispatch
from numcol.runtime.arrays import HOST
from tests.support.cases import pick
from tests.support.cpu import columns as cpu_columns
from tests.support.cpu import conv as cpu_conv
from tests.support.cuda.conv_cases import ADA, AMPERE, TURING, small_gpu

TABLES = {
    "im2col": "im2col", "col2im": "col2im", "conv": "conv", "conv_transpose": "conv",
    "conv_grad_image": "conv", "conv_grad_weight": "conv_grad_weight",
}  # fmt: skip
SPACED = "conv_spaced"  # a GPU offers strided transposes to this table first
_MOST_KERNELS = 6  # that one family may compile for a GPU: each takes as long as a hundred trials


class Declined(Exception):
    """The route does not take this geometry, or would have to compile yet another kernel for it."""


@dataclasses.dataclass(frozen=True)
class Route:
    backend: str
    operation: str
    home: ModuleType  # of the table
    path: Callable | None  # with none, the algorithm runs
    capability: tuple | None = None  # plans as for such a GPU, whose kernels a newer one runs too
    period: int = 1  # it gets a family in one round of so many
    table: str | None = None  # if it is not the operation's usual one

    def __str__(self):
        tier = "-sm{}{}".format(*self.capability) if self.capability else ""
        return f"{self.backend}-{self.operation}-{_name(self.path)}{tier}{'-spaced' * bool(self.table)}"

    @property
    def device(self):
        return driver.current_device() if self.backend == "cuda" else HOST

    def skip_unless_it_runs_here(self):
        if _name(self.path).startswith("shuffles.") and not records.AVAILABLE:
            pytest.skip("needs byte shuffles")
        if self.capability:
            real = driver.device(self.device).capability
            if real < self.capability:
                pytest.skip(f"needs compute capability {self.capability}")

    @contextlib.contextmanager
    def forced(self, rng, kernels):
        """Yields a patch that lasts as long. `kernels` is the set of those that the family has loaded."""

        def only(*arguments):
            try:
                return self.path(*arguments)
            except Unsuitable:
                raise Declined from None

        with self._tuning(rng), pytest.MonkeyPatch.context() as patch:
            patch.setitem(gpu_paths.PATHS, SPACED, [])
            patch.setitem(self.home.PATHS, TABLES[self.operation], [])
            patch.setitem(self.home.PATHS, self.table or TABLES[self.operation], [only] if self.path else [])
            if self.table:  # what it never sees would go to the algorithm
                patch.setitem(self.home.PATHS, TABLES[self.operation], [_decline])
            patch.setattr(filters, "_pays", lambda *_: True)
            patch.setattr(shared_filter, "_check_gains", lambda *_: None)
            if self.backend == "cuda":
                self._limit_gpu(rng, patch, kernels)
            try:
                _forget_plans()
                yield patch
            finally:
                _forget_plans()

    def _tuning(self, rng):
        """Half of the CPU's trials shrink its tiles, so that small arrays get many."""
        if self.backend != "cpu" or rng.random() < 0.5:
            return contextlib.nullcontext()
        if not self.operation.startswith("conv"):
            return cpu_columns.tuned(rng)
        lanes = cpu_conv.LANES
        choices = {direct.conv: [*lanes], weight_gradient.weight_gradient: ["filters", "groups"]}
        return cpu_conv.tuned(rng, along=lanes.get(pick(rng, [None, *choices.get(self.path, [])])))

    def _limit_gpu(self, rng, patch, kernels):
        load, real = cuda_backend._function, cuda_backend.limits(self.device)
        full = len(kernels) >= _MOST_KERNELS

        def rationed(variant, *arguments):
            if full and variant not in kernels:
                raise Declined
            kernels.add(variant)
            return load(variant, *arguments)

        patch.setattr(cuda_backend, "_function", rationed)
        limits, small = real, rng.random() < 0.7
        if self.capability:
            shared_bytes = min(small_gpu(self.capability).most_shared_bytes, real.most_shared_bytes)
            limits = real._replace(capability=self.capability, most_shared_bytes=shared_bytes)
        if small:  # so that small problems get large tiles, and a block that stays takes several
            limits, blocks = limits._replace(multiprocessors=2), Launch.blocks
            patch.setattr(Launch, "blocks", lambda launch, resident: blocks(launch, 2))
        if self.operation.startswith("conv"):
            patch.setattr(cuda_backend, "limits", lambda device: limits)


def _decline(*arguments):
    raise Declined


def _name(path):
    return (
        f"{path.__module__.removesuffix('.planner').rpartition('.')[2]}.{path.__name__}"
        if path
        else "general"
    )


def _forget_plans():
    cpu_columns.forget_plans()
    dispatch.forget_plans()


def routes(backend):
    for operation, table in TABLES.items():
        convolves = operation.startswith("conv")
        home = cpu_paths if backend == "cpu" else gpu_paths
        fast = home.PATHS[table]
        for path in fast:
            tiered = backend == "cuda" and convolves and path is fast[-1]
            yield Route(backend, operation, home, path)
            for capability in (ADA, AMPERE, TURING) * tiered:
                yield Route(backend, operation, home, path, capability, period=3)
        for path in home.PATHS.get(SPACED, []) * (operation == "conv_transpose"):
            yield Route(backend, operation, home, path, table=SPACED)
        yield Route(backend, operation, home, None, period=4)
