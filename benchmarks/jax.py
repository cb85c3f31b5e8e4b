"""Times jitted calls, and their gradients, beside those of ``jax.lax``. The GPU needs a CUDA build of JAX.

Channels come last. The CPU computes in float32 on a batch of 8, and the GPU in bfloat16 on one of 128. Times
are wall-clock, for calls in a row, so they include the host's. "tiny" shows what a call itself costs.
"""

import argparse
import functools
import math
import os
import statistics
import sys
import time
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

import numcol
from benchmarks import command
from benchmarks.devices import Device
from benchmarks.report import Report, cell, say

_NUMBERS = "NHWC", "HWIO", "NHWC"
_ROUNDS, _ROUND_SECONDS, _POOL_SPIN = 3, 0.03, 0.015


class Case(NamedTuple):
    ours: Callable[..., Any]
    theirs: Callable[..., Any]
    image: tuple[int, int, int]
    weight: tuple[int, ...] | None = None


def _conv(size: int, channels: int, filters: int, kernel: int, stride: int = 1, groups: int = 1) -> Case:
    ours = functools.partial(
        numcol.conv, stride=stride, padding="same", groups=groups, layout="NHWC", weight_layout="HWIO"
    )
    theirs = functools.partial(
        lax.conv_general_dilated, window_strides=(stride, stride), padding="SAME",
        dimension_numbers=_NUMBERS, feature_group_count=groups,
    )  # fmt: skip
    return Case(ours, theirs, (size, size, channels), (kernel, kernel, channels // groups, filters))


CASES = {
    "conv3x3": _conv(56, 64, 64, 3),
    "strided": _conv(28, 256, 256, 3, stride=2),
    "depthwise": _conv(56, 96, 96, 7, groups=96),
    "max_pool": Case(
        lambda x: numcol.reduce_windows(x, 3, "max", stride=2, padding="same", layout="NHWC"),
        lambda x: lax.reduce_window(x, -np.inf, lax.max, (1, 3, 3, 1), (1, 2, 2, 1), "SAME"),
        (112, 112, 64),
    ),
    "patches": Case(
        lambda x: numcol.im2col(x, 3, padding="same", layout="NHWC", order="N *L (C K)"),
        lambda x: lax.conv_general_dilated_patches(x, (3, 3), (1, 1), "SAME", dimension_numbers=_NUMBERS),
        (56, 56, 32),
    ),
    "tiny": _conv(4, 8, 8, 1),
}


def _with_gradients(function: Callable[..., Any]) -> Callable[..., Any]:
    """The result stands in for its own gradient, so that XLA can drop neither pass."""

    def step(*arrays: Any) -> Any:
        result, pull = jax.vjp(function, *arrays)
        return pull(result)

    return step


def _seconds(function: Callable[..., Any], arrays: list[Any], calls: int) -> float:
    start = time.perf_counter()
    for _ in range(calls):
        result = function(*arrays)
    jax.block_until_ready(result)
    return (time.perf_counter() - start) / calls


@jax.jit
def _error(found: Any, expected: Any) -> Any:
    found, expected = found.astype(jnp.float32), expected.astype(jnp.float32)
    return jnp.linalg.norm((found - expected).ravel()) / jnp.linalg.norm(expected.ravel())


def _race(functions: list[Callable[..., Any]], arrays: list[Any]) -> list[float]:
    jitted = [jax.jit(function) for function in functions]
    for pair in zip(*(jax.tree.leaves(function(*arrays)) for function in jitted), strict=True):
        if not (error := float(_error(*pair))) < 4 * max(jnp.finfo(pair[0].dtype).eps, 1e-5):
            raise ValueError(f"the results differ by {error:.2g} of their norm")
    best = [_seconds(function, arrays, 1) for function in jitted]
    for _ in range(_ROUNDS):
        for at, function in enumerate(jitted):
            if best[at] < 10 * _ROUND_SECONDS:
                time.sleep(_POOL_SPIN)
                best[at] = min(best[at], _seconds(function, arrays, math.ceil(_ROUND_SECONDS / best[at])))
    return best


def _measure(device: Device, options: argparse.Namespace, report: Report) -> None:
    batch, dtype = (8, "float32") if device.name == "cpu" else (128, "bfloat16")
    rng, place = np.random.default_rng(0), jax.devices(device.name)[0]
    heads = "".join(f"{'numcol us':>12}{'lax us':>12}{'speed':>8}" for _ in range(2))
    say(f"\n{'':16}{'forward':>32}{'with gradients':>32}\n{device.name + ' ' + dtype:16}{heads}")
    speeds: dict[str, list[float]] = {"forward": [], "with gradients": []}
    for name in options.cases:
        with report.attempt(f"{device.name} {name}"):
            case, count = CASES[name], 1 if name == "tiny" else max(batch // options.shrink, 1)
            image, *weight = (
                jax.device_put(rng.standard_normal(shape, np.float32).astype(dtype), place)
                for shape in filter(None, [case.image, case.weight])
            )
            arrays, line = [jnp.tile(image, (count, 1, 1, 1)), *weight], f"{name:16}"
            for key, functions in zip(speeds, (case[:2], map(_with_gradients, case[:2])), strict=True):
                ours, theirs = _race(list(functions), arrays)
                speeds[key] += [theirs / ours] * (name != "tiny")
                line += cell(1e6 * ours, 12, 0) + cell(1e6 * theirs, 12, 0) + cell(theirs / ours, 8)
            say(line)
    for key, found in speeds.items():
        if found:
            measured = f"geometric mean {statistics.geometric_mean(found):.2f}; worst {min(found):.2f}"
            report.add(f"{device.name} {key}, speed over jax.lax", measured)


if __name__ == "__main__":
    os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")
    sys.exit(command.run(command.parser("benchmarks.jax", __doc__, {"--cases": list(CASES)}), _measure))
