"""An image on the host and a small U-Net on the device, beside the model alone on the same batches."""

import argparse
import functools

import numpy as np
import torch

import numcol
from benchmarks.devices import Device
from benchmarks.patches import tensors
from benchmarks.report import Report

# The image, the side of a patch, and the batch size. Patches overlap by a quarter.
_CASES = ((8192, 8192), 512, 16), ((320, 512, 512), 96, 4)
_FEATURES, _CLASSES = (16, 16, 32, 64, 128, 16), 3


@torch.no_grad()
def _race(device: Device, shape: tuple[int, ...], side: int, batch_size: int) -> str:
    from monai.networks.nets import BasicUNet

    model = BasicUNet(len(shape), 1, _CLASSES, _FEATURES, norm="batch").to(device.name).eval()
    image = np.random.default_rng(0).random((1, 1, *shape), np.float32)
    weights = tensors.monai_weights((side,) * len(shape), device.name)
    tiled = functools.partial(
        numcol.map_patches, image=image, kernel_size=tuple(weights.shape), stride=side * 3 // 4,
        padding="shift", weights=weights.cpu().numpy(), like=next(model.parameters()), batch_size=batch_size,
        progress=False,
    )  # fmt: skip
    batches = []

    def keeping(batch: torch.Tensor) -> torch.Tensor:
        batches.append(batch.clone())
        return model(batch)

    def alone() -> None:
        for batch in batches:
            model(batch)

    resident = torch.from_numpy(image).to(device.name)
    expected = tensors.sliding_window(model, resident, weights, 0.25, sw_batch_size=batch_size)
    tensors.check("numcol", tiled(keeping), expected, 1e-2)
    times = tensors.least_times(device, {"numcol": functools.partial(tiled, model), "model": alone})
    return (
        f"{times['numcol'] / times['model']:.2f} times the model's {times['model'] * 1e3:.0f} ms "
        f"for {len(batches)} batches of {batch_size}"
    )


def measure(device: Device, options: argparse.Namespace, report: Report) -> None:
    torch.backends.cudnn.allow_tf32 = True  # PyTorch's default: a slower model would hide more of the tiling
    for shape, side, batch_size in _CASES:
        shape = tuple(max(side, round(size / options.shrink ** (1 / len(shape)))) for size in shape)
        with report.attempt(title := f"{device.name} U-Net, {shape} in patches of {side}"):
            report.conclude(title, _race(device, shape, side, batch_size))
