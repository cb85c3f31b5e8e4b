"""Opens the pickles of earlier releases.

Format 1 held a `Conv`'s private attributes, among them a ``numcol.conv_geometry.Options``. This module
answers to that name. Format 2 holds the constructor's arguments, whatever becomes of the attributes.
"""

import collections
import sys
from typing import Any

from numcol.runtime.arrays import HOST

Options = collections.namedtuple(
    "Options", "stride padding dilation groups layout weight_layout pad_mode flip compute_dtype fastmath"
)
sys.modules["numcol.conv_geometry"] = sys.modules[__name__]
_PRIVATE = "_options", "_parameters", "_layer", "_epilogue", "_dtype", "_backend"


def conv_state(state: Any) -> tuple[dict[str, Any], int, dict[str, Any]]:
    """In format 2."""
    if isinstance(state, tuple):
        return state
    (weight, device), (bias, _) = [*state["_parameters"], (None, HOST)][:2]
    arguments = {name: state[f"_{name}"] for name in ("epilogue", "dtype", "backend")}
    attributes = {name: value for name, value in state.items() if name not in _PRIVATE}
    return {"weight": weight, "bias": bias, **arguments, **state["_options"]._asdict()}, device, attributes
