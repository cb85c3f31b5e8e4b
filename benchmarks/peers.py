"""The same results, as a user of PyTorch, NumPy or CuPy would compute them."""

from types import ModuleType
from typing import Any

import torch
import torch.nn.functional as F

from benchmarks.cases import Case, inverse, pick


def torch_can_run(case: Case, dtype: str) -> bool:
    return case.rank <= 2 and dtype != "uint8"


def _planar(case: Case) -> dict[str, tuple[int, int]]:
    """PyTorch slides 2-D windows alone, so a signal is an image of height 1."""
    neutral = {"kernel_size": 1, "dilation": 1, "padding": 0, "stride": 1}
    values = case.kernel, case.dilation, case.padding, case.stride
    return {
        name: (value if case.rank == 2 else neutral[name], value)
        for name, value in zip(neutral, values, strict=True)
    }


def torch_im2col(case: Case, image: torch.Tensor) -> torch.Tensor:
    image = image.movedim(-1, 1) if case.channels_last else image
    cols = F.unfold(image if case.rank == 2 else image.unsqueeze(2), **_planar(case))
    if not case.channels_last:
        return cols
    return cols.unflatten(1, (case.channels, -1)).permute(0, 3, 2, 1).contiguous().flatten(2)


def torch_col2im(case: Case, cols: torch.Tensor) -> torch.Tensor:
    if case.channels_last:
        cols = cols.unflatten(2, (-1, case.channels)).permute(0, 3, 2, 1).contiguous().flatten(1, 2)
    image = F.fold(cols, (1, *case.size)[-2:], **_planar(case))
    image = image if case.rank == 2 else image.squeeze(2)
    return image.movedim(1, -1).contiguous() if case.channels_last else image


def _padded_zeros(xp: ModuleType, case: Case, dtype: Any) -> Any:
    """Canonical axes, over memory in the image's own layout."""
    shape = pick((case.batch, case.channels, *case.padded), case.image_axes)
    return xp.zeros(shape, dtype).transpose(inverse(case.image_axes))


def array_im2col(xp: ModuleType, case: Case, image: Any) -> Any:
    """Copies the view that `sliding_window_view` gives once it is sliced by stride and dilation."""
    padded = image = image.transpose(inverse(case.image_axes))
    if case.padding:
        padded = _padded_zeros(xp, case, image.dtype)
        padded[case.interior] = image
    steps = [step * factor for factor in (case.dilation, case.stride) for step in padded.strides[2:]]
    view = xp.lib.stride_tricks.as_strided(padded, case.canonical_columns, (*padded.strides[:2], *steps))
    return view.transpose(case.columns_axes).copy().reshape(case.columns_shape)


def array_col2im(xp: ModuleType, case: Case, cols: Any) -> Any:
    """Adds one slice for each tap."""
    cols = cols.reshape(case.split_columns).transpose(inverse(case.columns_axes))
    padded = _padded_zeros(xp, case, cols.dtype)
    for tap in case.taps:
        pixels = padded[case.reached_by(tap)]
        pixels += cols[:, :, *tap]
    return padded[case.interior].transpose(case.image_axes)
