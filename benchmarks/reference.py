"""What the results must be, from PyTorch's views and slices, on either device."""

import functools
import math

import numpy as np
import torch

from benchmarks.cases import Case, inverse, pick


def _canonical_image(case: Case, image: torch.Tensor) -> torch.Tensor:
    return image.permute(inverse(case.image_axes))


def _canonical_columns(case: Case, cols: torch.Tensor) -> torch.Tensor:
    return cols.reshape(case.split_columns).permute(inverse(case.columns_axes))


def _origins(case: Case, axis: int, device: torch.device) -> torch.Tensor:
    """The pixel that each position of a padded axis repeats."""
    origins = np.pad(np.arange(case.size[axis]), case.per_axis("padding")[axis], case.pad_mode)
    return torch.from_numpy(origins).to(device)


def im2col(case: Case, image: torch.Tensor) -> torch.Tensor:
    """The canonical columns, as a view of a padded copy."""
    view = _canonical_image(case, image)
    if case.pad_mode == "constant":
        view = torch.nn.functional.pad(view, np.repeat(case.per_axis("padding")[::-1], 2).tolist())
    else:
        for axis in range(case.rank):
            view = view.index_select(2 + axis, _origins(case, axis, view.device))
    spatial = range(2, 2 + case.rank)
    for axis, span, stride, gap in zip(
        spatial, *map(case.per_axis, ("spans", "stride", "dilation")), strict=True
    ):
        view = view.unfold(axis, span, stride)[..., ::gap]
    return view.permute(0, 1, *(axis + case.rank for axis in spatial), *spatial)


def _combine(case: Case, cols: torch.Tensor) -> torch.Tensor:
    start = {"max": -math.inf, "min": math.inf}.get(case.reduce, 0.0)
    stored = torch.full(pick((*cols.shape[:2], *case.padded), case.image_axes), start, device=cols.device)
    image = _canonical_image(case, stored)
    taper = (lambda taps: np.hanning(taps + 2)[1:-1]) if case.weights == "hann" else np.ones
    weights = functools.reduce(np.multiply.outer, map(taper, case.per_axis("kernel")))
    for tap in case.taps:
        pixels, values = image[case.reached_by(tap)], cols[:, :, *tap]
        if case.reduce == "max":
            pixels.clamp_(min=values)
        elif case.reduce == "min":
            pixels.clamp_(max=values)
        else:
            pixels.add_(values, alpha=float(weights[tap]))
    if case.pad_mode == "constant":
        return image[case.interior]
    for axis, size in enumerate(case.size, 2):
        folded = image.new_zeros((*image.shape[:axis], size, *image.shape[axis + 1 :]))
        image = folded.index_add_(axis, _origins(case, axis - 2, image.device), image)
    return image


def col2im(case: Case, cols: torch.Tensor) -> torch.Tensor:
    """The canonical image."""
    canonical = _canonical_columns(case, cols)
    image = _combine(case, canonical)
    if case.reduce == "mean":
        image = image / _combine(case, torch.ones_like(canonical[:1, :1]))
    image = image.nan_to_num(0, 0, 0)  # a pixel that no window covers is 0
    if not cols.is_floating_point():
        image = image.round().clamp(max=torch.iinfo(cols.dtype).max)
    return image.to(cols.dtype)


def agrees(case: Case, operation: str, result: torch.Tensor, expected: torch.Tensor) -> bool:
    """The inputs are small whole numbers, so only a mean in floats may differ, by rounding."""
    shape = case.columns_shape if operation == "im2col" else case.image_shape
    if result.shape != shape or result.dtype != expected.dtype:
        return False
    result = (_canonical_columns if operation == "im2col" else _canonical_image)(case, result)
    if case.reduce == "mean" and result.is_floating_point():
        return torch.allclose(result, expected, rtol=1e-4, atol=0)
    return torch.equal(result, expected)
