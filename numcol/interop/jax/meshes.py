"""Arrays that lie on a mesh of devices. A kernel takes whole arrays, or under `shard_map` a device's own."""

import functools
from collections.abc import Sequence
from typing import Any

import jax
import numpy as np
from jax.sharding import PartitionSpec

from numcol.core.window import Shape

# JAX 0.8.2 brought the first, and 0.10 removed the second.
_vary = functools.partial(jax.lax.pcast, to="varying") if hasattr(jax.lax, "pcast") else jax.lax.pvary


def _varying_axes(array: Any) -> frozenset[Any]:
    """Those of a `shard_map` along which the devices have different values."""
    kind = jax.typeof(array)
    return frozenset(kind.manual_axis_type.varying if hasattr(kind, "manual_axis_type") else kind.vma)


def alike(arrays: Sequence[Any]) -> list[Any]:
    """Gathered, and varying along the same axes. JAX transposes both steps, which sums a shared gradient."""
    axes, found = frozenset().union(*map(_varying_axes, arrays)), []
    for array in arrays:
        if any((sharding := jax.typeof(array).sharding).spec):
            array = jax.sharding.reshard(array, sharding.update(spec=PartitionSpec()))
        lacking = axes - _varying_axes(array)
        found.append(_vary(array, tuple(sorted(lacking))) if lacking else array)
    return found


def type_like(first: Any, shape: Shape, dtype: np.dtype) -> Any:
    """The type of a result, from that of an input that is `alike` the others."""
    sharding = first.sharding.update(spec=PartitionSpec(*[None] * len(shape)))
    return first.update(shape=shape, dtype=dtype, weak_type=False, sharding=sharding)
