"""A separable convolution's options, fit to key a cache."""

from typing import NamedTuple

from numcol.core.arguments import Number
from numcol.core.pad_modes import PadModes
from numcol.core.window import Pads, Steps
from numcol.jit.epilogue import Formula
from numcol.ops.operation import UserFunction


class Options(NamedTuple):
    stride: Steps
    padding: Pads
    dilation: Steps
    layout: str | None
    pad_mode: PadModes
    pad_value: Number
    flip: bool
    fastmath: bool

    @property
    def compute_dtype(self) -> None:
        """As in a convolution's options."""


class SeparableSpec(NamedTuple):
    """The filters lie in one array of weights, and axes may share theirs."""

    starts: Steps  # of each axis's filter
    lengths: Steps  # 0 where an axis has none
    options: Options
    epilogue: str | Formula | UserFunction | None = None
