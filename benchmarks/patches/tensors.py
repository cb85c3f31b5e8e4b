"""What the sections with PyTorch's models share: a clock for long calls, and MONAI as the reference."""

import math
from collections.abc import Callable
from typing import Any

import torch

from benchmarks import timing
from benchmarks.devices import Device
from benchmarks.timing import Call

_ROUNDS = 5
_ENOUGH = 0.75  # seconds: a call that has had this long gets no further round


def least_times(device: Device, calls: dict[str, Call]) -> dict[str, float]:
    """By the host's clock, in interleaved rounds. Each call has run before."""
    times: dict[str, list[float]] = {name: [] for name in calls}
    for _ in range(_ROUNDS):
        for name, call in calls.items():
            if sum(times[name]) < _ENOUGH:
                device.synchronize()
                times[name].append(timing.seconds(lambda call=call: (call(), device.synchronize())))
    return {name: min(each) for name, each in times.items()}


def check(name: str, found: Any, expected: torch.Tensor, tolerance: float) -> None:
    """To that share of the largest value. It goes by channel, since results take gigabytes."""
    found = torch.as_tensor(found)
    if found.shape != expected.shape:
        raise AssertionError(f"{name} has shape {tuple(found.shape)}, not {tuple(expected.shape)}")
    for ours, theirs in zip(found[0], expected[0], strict=True):
        error = float((ours.to(theirs.device) - theirs).abs_().max() / theirs.abs().max())
        if math.isnan(error) or error > tolerance:
            raise AssertionError(f"{name} errs by {error:.1e} of the largest value")


def monai_weights(patch: tuple[int, ...], device: Any) -> torch.Tensor:
    from monai.data.utils import compute_importance_map

    return compute_importance_map(patch, "gaussian", device=device)


def sliding_window(
    model: Callable[..., Any], image: torch.Tensor, weights: torch.Tensor, overlap: float, **settings: Any
) -> torch.Tensor:
    """MONAI's, with its map of weights made beforehand."""
    from monai.inferers import sliding_window_inference

    return sliding_window_inference(
        image, tuple(weights.shape), predictor=model, overlap=overlap, roi_weight_map=weights, **settings
    )
