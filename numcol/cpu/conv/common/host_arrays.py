"""A call's arrays and scratch memory, for the paths that run in Python and NumPy."""

from types import SimpleNamespace

import numpy as np

from numcol.cpu.conv.common.schedule import Run
from numcol.internals.numpy import address_of
from numcol.ops.conv import overlap_save
from numcol.ops.conv.plan import ConvPlan, View
from numcol.ops.program import (
    WEIGHT,
    WORKSPACE,
    WORKSPACE_ALIGNMENT,
    Addresses,
    Program,
    aligned,
    self_contained,
)


def array_at(address: int, view: View) -> np.ndarray:
    interface = {"version": 3, "shape": view.shape, "strides": view.strides, "data": (address, False)}
    bits = np.asarray(
        SimpleNamespace(__array_interface__=interface | {"typestr": f"|V{view.dtype.itemsize}"})
    )
    return bits.view(view.dtype)


def taps_at(plan: ConvPlan, addresses: Addresses) -> np.ndarray:
    """The weight's `distinct_taps`."""
    start, view = overlap_save.distinct_taps(plan)
    return array_at(addresses[WEIGHT] + start, view)


def empty(view: View) -> np.ndarray:
    """For a dense view, whose axes may lie in any order."""
    return np.ndarray(view.shape, view.dtype, np.empty(view.size, view.dtype), 0, view.strides)


def standalone(program: Program) -> Run:
    """With a workspace of its own, for a program that is planned only when the values call for it."""
    run, size, *_ = self_contained(program)

    def with_workspace(addresses: Addresses, stream: int) -> None:
        block = np.empty(size + WORKSPACE_ALIGNMENT, np.uint8)
        run([*addresses[:WORKSPACE], aligned(address_of(block)), *addresses[WORKSPACE + 1 :]], stream)

    return with_workspace if size else run
