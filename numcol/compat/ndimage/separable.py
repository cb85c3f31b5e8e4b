"""The steps of a filter with 1-D weights along each of some axes."""

import math
from typing import Any

import numpy as np

from numcol.compat.ndimage import precision, steps
from numcol.compat.ndimage.arguments import Spans
from numcol.compat.ndimage.arrangement import arranged, in_passes
from numcol.compat.ndimage.precision import Task
from numcol.compat.ndimage.steps import Step
from numcol.core.arguments import as_number
from numcol.core.window import MAX_RANK
from numcol.interop.filters import joined
from numcol.ops.separable.operation import Separable
from numcol.ops.separable.spec import Options, SeparableSpec


def _pads_once(spans: Spans, weights: dict[int, np.ndarray], cval: Any) -> bool:
    """SciPy pads anew before each pass. That is the same if the passes before leave a constant as it is."""
    last = max((at for at, span in enumerate(spans.values()) if span.pad_mode == "constant"), default=0)
    return cval == 0 or all(
        math.isclose(weights[axis].sum(), 1, rel_tol=1e-14) for axis in list(spans)[:last]
    )


def separable(task: Task, spans: Spans, weights: dict[int, np.ndarray], cval: Any) -> list[Step]:
    """`weights` are in double precision, by axis."""
    if not spans:
        return [steps.cast(task.shape, task.result)]
    found, task, cval = steps.padded_with(task, spans, cval)
    passes = in_passes(task.shape, spans, MAX_RANK if _pads_once(spans, weights, cval) else 1)
    weights = dict(zip(weights, precision.as_weights(task, list(weights.values())), strict=True))
    for each in passes:
        arrangement = arranged(task.shape, each)
        taps, starts, lengths = joined([None if axis is None else weights[axis] for axis in arrangement.axes])
        options = Options(
            **arrangement.options, pad_value=as_number("cval", cval), flip=False, fastmath=False
        )
        dtype = task.result if each is passes[-1] else task.between_passes
        found.append(
            steps.Call(Separable, SeparableSpec(starts, lengths, options), arrangement.shape, dtype, taps)
        )
    return found
