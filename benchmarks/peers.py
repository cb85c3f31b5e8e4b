"""The same results, as a user of PyTorch, NumPy or CuPy would compute them."""

from types import ModuleType
from typing import Any

import torch
import torch.nn.functional as F

from benchmarks.cases import Case, Shape, inverse, pick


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


def strided_im2col(case: Case, image: torch.Tensor) -> torch.Tensor:
    """One copy of a view, on all threads or in one kernel. `F.unfold` works an image at a time."""
    pads = [0, 0] * case.channels_last + [pad for pad in case.per_axis("padding")[::-1] for _ in range(2)]
    padded = (F.pad(image, pads) if case.padding else image).permute(inverse(case.image_axes))
    view = padded.as_strided(case.canonical_columns, _window_steps(case, padded.stride()))
    return (
        view.permute(case.columns_axes).clone(memory_format=torch.contiguous_format).view(case.columns_shape)
    )


def strided_col2im(case: Case, cols: torch.Tensor) -> torch.Tensor:
    cols = cols.view(case.split_columns).permute(inverse(case.columns_axes))
    if _tiles_the_image(case):
        return cols.permute(_interleaved(case)).reshape(case.image_shape)
    padded = cols.new_zeros(_padded_shape(case)).permute(inverse(case.image_axes))
    return _added(case, cols, padded).permute(case.image_axes)


def _window_steps(case: Case, steps: Shape) -> Shape:
    """Of the canonical columns, as a view of the canonical padded image."""
    return *steps[:2], *(step * factor for factor in (case.dilation, case.stride) for step in steps[2:])


def _added(case: Case, cols: Any, padded: Any) -> Any:
    """Adds one slice for each tap. The axes are canonical."""
    for tap in case.taps:
        pixels = padded[case.reached_by(tap)]
        pixels += cols[:, :, *tap]
    return padded[case.interior]


def _tiles_the_image(case: Case) -> bool:
    """Then col2im is one transposition."""
    whole = all(size % case.kernel == 0 for size in case.size)
    return whole and (case.stride, case.padding, case.dilation) == (case.kernel, 0, 1)


def _interleaved(case: Case) -> Shape:
    """The canonical columns' axes in the image's order: each axis's windows, and then its taps."""
    return tuple(
        each for axis in case.image_axes for each in ((axis + case.rank, axis) if axis > 1 else (axis,))
    )


def _padded_shape(case: Case) -> Shape:
    return pick((case.batch, case.channels, *case.padded), case.image_axes)


def _padded_zeros(xp: ModuleType, case: Case, dtype: Any) -> Any:
    """Canonical axes, over memory in the image's own layout."""
    return xp.zeros(_padded_shape(case), dtype).transpose(inverse(case.image_axes))


def array_im2col(xp: ModuleType, case: Case, image: Any) -> Any:
    """Copies the view that `sliding_window_view` gives once it is sliced by stride and dilation."""
    padded = image = image.transpose(inverse(case.image_axes))
    if case.padding:
        padded = _padded_zeros(xp, case, image.dtype)
        padded[case.interior] = image
    view = xp.lib.stride_tricks.as_strided(
        padded, case.canonical_columns, _window_steps(case, padded.strides)
    )
    return view.transpose(case.columns_axes).copy().reshape(case.columns_shape)


def array_col2im(xp: ModuleType, case: Case, cols: Any) -> Any:
    cols = cols.reshape(case.split_columns).transpose(inverse(case.columns_axes))
    if _tiles_the_image(case):
        return cols.transpose(_interleaved(case)).reshape(case.image_shape)
    return _added(case, cols, _padded_zeros(xp, case, cols.dtype)).transpose(case.image_axes)
