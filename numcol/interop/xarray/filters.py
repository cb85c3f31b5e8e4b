"""The functions that give one value for each window, by dimension name."""

from collections.abc import Callable, Hashable, Mapping
from typing import Any

import numpy as np

from numcol.core.layout import PLAIN_LETTERS, SPATIAL_LETTERS
from numcol.core.pad_modes import as_pad_modes
from numcol.core.window import checked_window, explicit_window, per_axis
from numcol.interop.filters import joined
from numcol.interop.xarray import arguments, axes
from numcol.interop.xarray.arguments import Dims, Sizes, in_order
from numcol.interop.xarray.coordinates import centres, coordinates, labelled
from numcol.ops.conv.spec import as_operands
from numcol.runtime import arrays, dispatch, transfer

Function = Callable[..., Any]


class _Call:
    """One call on the image's data: its layout, its options by axis, and the way back to names.

    If `is_ordered`, the window's axes come in the dict's order. Otherwise they come in that of the memory.
    """

    def __init__(
        self, image: Any, name: str, kernel: Mapping[Hashable, Any], options: dict[str, Any], is_ordered: bool
    ) -> None:
        arguments.check_call(image, name, kernel, options["layout"])
        arguments.check_rank(name, named := tuple(kernel))
        stride, dilation = (in_order(each, options[each], named, 1) for each in ("stride", "dilation"))
        window = checked_window(tuple(kernel.values()), stride, 0, dilation)
        padding = arguments.padding_in_order(options["padding"], 0, window, named, image.sizes)
        window = checked_window(window.kernel_size, stride, padding, dilation)
        self.window = arguments.laid_over(window, named, image.sizes)
        modes = as_pad_modes(in_order("pad_mode", options["pad_mode"], named, "constant"))
        mode_of = dict(zip(named, per_axis("pad_mode", modes, len(named)), strict=True))

        self.image, self.dims, data = image, tuple(image.dims), image.data
        order = axes.memory_order(data, self.dims)
        self.windowed = named if is_ordered else tuple(dim for dim in order if dim in kernel)
        batch = [dim for dim in order if dim not in kernel]
        batch_axes = axes.batch_axes(data, self.dims, batch, len(PLAIN_LETTERS))
        letters = dict(zip(batch_axes, PLAIN_LETTERS, strict=False))
        letters |= {(dim,): letter for dim, letter in zip(self.windowed, SPATIAL_LETTERS, strict=False)}
        windowed, starting = iter(self.windowed), {axis[0]: axis for axis in batch_axes}
        self.axes = tuple(
            (next(windowed),) if dim in kernel else starting[dim]
            for dim in order
            if dim in kernel or dim in starting
        )
        self.data = axes.merged(data, self.dims, self.axes, {})
        self.sizes = dict(image.sizes) | {dim: along.windows for dim, along in self.window.items()}
        self.coords = coordinates(image, {dim: centres(along) for dim, along in self.window.items()})
        self.kernel_size, *steps = explicit_window([self.window[dim] for dim in self.windowed])
        self.options = options | dict(zip(("stride", "padding", "dilation"), steps, strict=True))
        self.options["layout"] = "".join(letters[axis] for axis in self.axes)
        self.options["pad_mode"] = tuple(mode_of[dim] for dim in self.windowed)
        if "operands" in options:
            operands = enumerate(as_operands(options["operands"]))
            self.options["operands"] = [self._operand(f"operands[{at}]", each) for at, each in operands]

    def _read(self, name: str, value: Any, sizes: Sizes, broadcasts: bool = True) -> tuple[Any, Dims]:
        data = axes.as_array(value, name)
        dims = arguments.dims_of(name, value, data.shape, self.dims, "the image's")
        arguments.check_sizes(name, dict(zip(dims, data.shape, strict=True)), sizes, broadcasts)
        return data, dims

    def further_image(self, name: str, value: Any) -> Any:
        arguments.check_aligned(name, value, self.dims, self.image)
        return axes.merged(*self._read(name, value, self.image.sizes), self.axes, self.image.sizes)

    def _operand(self, name: str, value: Any) -> Any:
        if dispatch.is_number(value):
            return value
        data, dims = self._read(name, value, self.sizes)
        arguments.check_aligned(name, value, self.dims, self.image, self.coords)
        # It can stay short along a merged axis only if it is short along all of it.
        long = {dim for dim, size in zip(dims, data.shape, strict=True) if size != 1}
        filled = {dim: self.sizes[dim] for axis in self.axes if long.intersection(axis) for dim in axis}
        return axes.merged(data, dims, self.axes, filled)

    def _target(self, out: Any) -> Any:
        if out is None or arrays.is_dask(self.data):  # which refuses any
            return out
        data, dims = self._read("out", out, self.sizes, broadcasts=False)
        return axes.merged(data, dims, self.axes, {})

    def _result(self, result: Any, out: Any) -> Any:
        data = axes.split(result, self.axes, self.dims, self.sizes)
        if out is None:
            return labelled(self.image, data, self.dims, self.coords)
        target, dims = self._read("out", out, self.sizes)
        if not np.may_share_memory(target, result):  # merging made a copy of it
            axes.transposed(target, dims, self.dims)[...] = data
        return out if arrays.is_xarray(out) else self._result_on(target, dims)

    def _result_on(self, data: Any, dims: Dims) -> Any:
        return labelled(self.image, axes.transposed(data, dims, self.dims), self.dims, self.coords)

    def run(self, function: Function, *given: Any) -> Any:
        out = self.options["out"]
        outs = out if type(out) is tuple else (out,)
        targets = tuple(map(self._target, outs))
        results = function(*given, **self.options | {"out": targets if type(out) is tuple else targets[0]})
        if type(results) is not tuple:
            return self._result(results, out)
        return tuple(map(self._result, results, (*outs, *[None] * len(results))))


def reduce_windows(function: Function, image: Any, kernel_size: Any, reduce: Any, **options: Any) -> Any:
    call = _Call(image, "kernel_size", kernel_size, options, is_ordered=bool(options["return_indices"]))
    if options["footprint"] is not None:
        named = tuple(kernel_size)
        sizes = {dim: along.kernel for dim, along in call.window.items()}
        footprint = axes.over_window("footprint", options["footprint"], named, sizes)
        footprint = transfer.to_numpy(arrays.read(footprint, "footprint"))
        if footprint.shape != tuple(sizes.values()):
            raise ValueError(f"footprint must have the window's sizes, {sizes}; got shape {footprint.shape}")
        call.options["footprint"] = axes.transposed(footprint, named, call.windowed)
    return call.run(function, call.data, call.kernel_size, reduce)


def map_windows(function: Function, func: Any, image: Any, kernel_size: Any, **options: Any) -> Any:
    first, *others = image if type(image) is tuple and image else (image,)
    call = _Call(first, "kernel_size", kernel_size, options, is_ordered=True)
    images = call.data, *(call.further_image(f"image[{at}]", each) for at, each in enumerate(others, 1))
    return call.run(function, func, images, call.kernel_size)


def conv_separable(function: Function, image: Any, weights: Any, **options: Any) -> Any:
    taps = {dim: arrays.data_of(each, f"weights[{dim!r}]") for dim, each in weights.items()}
    lengths = joined(list(taps.values()))[2] if taps else ()
    kernel = {dim: max(length, 1) for dim, length in zip(taps, lengths, strict=True)}
    call = _Call(image, "weights", kernel, options, is_ordered=False)
    return call.run(function, call.data, [taps[dim] for dim in call.windowed])
