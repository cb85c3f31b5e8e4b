"""What a user's function makes of a patch: its channels and its scale, and so the result's shape."""

import sys
from collections.abc import Sequence
from typing import Any, NamedTuple

from numcol.core import dtypes
from numcol.core.indexmath import ceil_div
from numcol.core.layout import spatial_letters
from numcol.core.window import WindowDim
from numcol.runtime import arrays
from numcol.runtime.arrays import Array


class Outcome(NamedTuple):
    layout: str  # of the result
    shape: tuple[int, ...]
    dims: tuple[WindowDim, ...]  # over the result


def read_result(returned: Any) -> Array:
    if arrays.is_tensor(returned) and returned.requires_grad and sys.modules["torch"].is_grad_enabled():
        raise ValueError(
            "func's result requires grad, which map_patches would lose: call it under torch.no_grad()"
        )
    result = arrays.read(returned, "func's result")
    dtypes.check_summable("func's result", result.dtype)
    return result


def _scaled(dim: WindowDim, taps: int) -> WindowDim | None:
    if taps == dim.kernel:
        return dim
    if not taps or dim.dilation > 1 or max(taps, dim.kernel) % min(taps, dim.kernel):
        return None
    if dim.stride * taps % dim.kernel * (dim.windows > 1) or dim.before * taps % dim.kernel:
        return None
    size, stride, before, after = (
        ceil_div(n * taps, dim.kernel) for n in (dim.size, dim.stride, dim.before, dim.after)
    )
    return WindowDim(size, taps, stride, 1, before, after, dim.windows)


def outcome(
    layout: str, shape: Sequence[int], dims: Sequence[WindowDim], given: Any, returned: Any
) -> Outcome:
    """For an image of that layout and shape, from the shapes of a batch and of what was returned for it."""
    letters = layout.replace("N", "")
    added = "C" * ("C" not in layout and len(returned) == len(given) + 1)
    problem = f"func was given a batch of shape {given} and returned one of shape {returned}"
    if len(returned) != len(given) + len(added) or returned[0] != given[0]:
        raise ValueError(f"{problem}: it must return a patch for each, with the axes {letters!r}")
    made = dict(zip(letters + added, returned[1:], strict=True))
    sizes = dict(zip(layout, shape, strict=True))
    if made.get("G") != sizes.get("G"):
        raise ValueError(f"{problem}: it must keep the number of groups")
    scaled = []
    for letter, dim in zip(spatial_letters(layout), dims, strict=True):
        if (found := _scaled(dim, made[letter])) is None:
            raise ValueError(
                f"{problem}: it may scale axis {letter} only by a whole factor, without dilation, and "
                f"shrink it only by one that divides the stride, {dim.stride}, and the padding before, "
                f"{dim.before}"
            )
        scaled.append(found)
        made[letter] = found.size
    return Outcome(layout + added, tuple((sizes | made)[letter] for letter in layout + added), tuple(scaled))
