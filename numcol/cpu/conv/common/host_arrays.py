"""A call's arrays, for the paths that hand them to NumPy."""

from types import SimpleNamespace

import numpy as np

from numcol.ops.conv import overlap_save
from numcol.ops.conv.plan import ConvPlan, View
from numcol.ops.program import WEIGHT, Addresses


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
