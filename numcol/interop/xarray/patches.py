"""map_patches by dimension name. Its layout is N for all batch dimensions, the dict's, and then C."""

import itertools
from collections.abc import Callable, Hashable, Mapping
from typing import Any

import numpy as np

from numcol.core.layout import SPATIAL_LETTERS
from numcol.core.window import checked_window, integer, integers, per_axis
from numcol.interop.xarray import arguments, axes, regions
from numcol.interop.xarray.arguments import Dims, in_order
from numcol.interop.xarray.axes import Axes
from numcol.interop.xarray.coordinates import centres, coordinates, labelled
from numcol.ops.conv.spec import as_operands
from numcol.runtime import arrays


def _entries(structure: Any) -> Mapping[Any, Any]:
    """The arrays of a dict or a tuple by their keys, or a single one under None."""
    if isinstance(structure, Mapping):
        return structure
    return dict(enumerate(structure)) if isinstance(structure, tuple) else {None: structure}


def _entry(option: Any, key: Any, default: Any = None) -> Any:
    return _entries(option).get(key, default) if isinstance(option, Mapping | tuple) else option


def _mapped(function: Callable[[Any, Any], Any], structure: Any) -> Any:
    """The same structure, of `function(key, array)`."""
    done = {key: function(key, each) for key, each in _entries(structure).items()}
    if not isinstance(structure, tuple):
        return done if isinstance(structure, Mapping) else done[None]
    return getattr(structure, "_make", tuple)(done.values())


def _shape(batch: Any) -> tuple[int, ...]:
    """A list's patches are not stacked for this: they may be on a GPU, or unequal."""
    return (len(batch), *_shape(batch[0])) if isinstance(batch, list) and batch else np.shape(batch)


class _Watched:
    """The user's function. It notes the shapes of its results, since an image's sizes round their scale."""

    def __init__(self, func: Callable[..., Any]) -> None:
        self.func = func
        self.shapes: dict[Any, tuple[int, ...]] = {}

    def __call__(self, *batches: Any, **at: Any) -> Any:
        returned = self.func(*batches, **at)
        self.shapes = self.shapes or {key: _shape(each) for key, each in _entries(returned).items()}
        return returned


class _Call:
    def __init__(
        self, func: Any, image: Any, kernel_size: Mapping[Hashable, Any], options: dict[str, Any]
    ) -> None:
        arguments.check_call(image, "kernel_size", kernel_size, options["layout"])
        self.image, self.given, self.func = image, options, _Watched(func) if callable(func) else func
        self.windowed = tuple(dim for dim, size in kernel_size.items() if size is not None)
        self.channels = tuple(dim for dim, size in kernel_size.items() if size is None)
        arguments.check_rank("kernel_size", self.windowed)
        if len(self.channels) > 1:
            raise ValueError(f"kernel_size may give None to one dimension, the channels'; got {kernel_size}")
        batch = tuple(dim for dim in image.dims if dim not in kernel_size)
        self.leading: Axes = (batch,) * bool(batch) + axes.apart(self.windowed)
        self.sizes = {dim: size for dim, size in image.sizes.items() if dim not in self.channels}
        layout = "N" * bool(batch) + SPATIAL_LETTERS[-len(self.windowed) :] + "C" * len(self.channels)
        self.options = options | {"layout": layout} | self._window(kernel_size)
        self.options["operands"] = [
            self.cut(f"operands[{at}]", each) for at, each in enumerate(as_operands(options["operands"]))
        ]
        kernel = dict(zip(self.windowed, self.kernel_size, strict=True))
        self.options["weights"] = axes.over_window("weights", options["weights"], self.windowed, kernel)
        self.options["where"] = axes.over_window("where", options["where"], self.windowed, {})
        self.options["out"] = _mapped(self._target, options["out"])

    def _window(self, kernel_size: Mapping[Hashable, Any]) -> dict[str, Any]:
        """The options that go by axis."""
        given, windowed = self.given, self.windowed
        self.kernel_size = tuple(integer("kernel_size", kernel_size[dim], 1) for dim in windowed)
        halo = in_order("halo", given["halo"], windowed, 0)
        self.halo = per_axis("halo", integers("halo", halo, 0), len(windowed))
        usual = tuple(size if any(self.halo) else max(1, size // 2) for size in self.kernel_size)
        stride = usual if given["stride"] is None else in_order("stride", given["stride"], windowed, usual)
        self.window = checked_window(self.kernel_size, stride, 0, 1)
        self.padding = arguments.padding_in_order(
            given["padding"], "cover", self.window, windowed, self.sizes
        )
        pad_mode = in_order("pad_mode", given["pad_mode"], windowed, "reflect")
        return {"halo": halo, "stride": stride, "padding": self.padding, "pad_mode": pad_mode}

    def cut(self, name: str, value: Any) -> Any:
        """The image or an operand, in the layout. It may have its own number of channels."""
        data, chunks = regions.unread(value, name)
        dims = arguments.dims_of(name, value, data.shape, tuple(self.image.dims), "the image's")
        arguments.check_sizes(name, dict(zip(dims, data.shape, strict=True)), self.sizes)
        arguments.check_aligned(name, value, self.sizes, self.image)
        if type(data) is np.ndarray and self.image.chunks is not None:
            from numcol.interop.dask.inputs import as_dask

            data = as_dask(arrays.view(data, name))  # which copies it, so before it is broadcast
        elif type(data) is np.ndarray and self._is_overwritten(data):
            data = data.copy()  # `map_patches` would not see that through `Regions`
        return regions.on_axes(data, chunks, dims, self.leading + axes.apart(self.channels), self.sizes)

    def _is_overwritten(self, data: np.ndarray) -> bool:
        outs = (arrays.data_of(out, "out") for out in _entries(self.given["out"]).values())
        return any(isinstance(out, np.ndarray) and np.may_share_memory(out, data) for out in outs)

    def _is_blended(self, key: Any) -> bool:
        return _entry(self.given["reduce"], key, "mean") is not None

    def _result_dims(self, key: Any, trailing: int) -> tuple[Axes, Dims]:
        """The axes and the dimensions of a result with so many axes after the spatial ones."""
        kept = self.channels[: trailing * self._is_blended(key)]
        out, image = _entry(self.given["out"], key), self.image
        names = (f"channel_{count}" if count else "channel" for count in itertools.count())
        free: Any = (name for name in names if name not in image.dims and name not in image.coords)
        if arrays.is_xarray(out):
            kept, free = (), (dim for dim in out.dims if dim not in self.sizes)
        added = tuple(itertools.islice(free, max(0, trailing - len(kept))))
        dims = tuple(dim for dim in image.dims if dim in self.sizes or dim in kept)
        return self.leading + axes.apart(kept + added), dims + added

    def _target(self, key: Any, out: Any) -> Any:
        if out is None or self.image.chunks is not None:  # a lazy call refuses any
            return out
        data, chunks = regions.unread(out, "out")
        wanted, dims = self._result_dims(key, len(data.shape) - len(self.sizes))
        own = arguments.dims_of("out", out, data.shape, dims, "the result's")
        if len(own) != len(dims):
            raise ValueError(f"out must have the dimensions {dims}; got shape {tuple(data.shape)}")
        batch = {dim: size for dim, size in self.sizes.items() if dim not in self.windowed}
        arguments.check_sizes("out", dict(zip(own, data.shape, strict=True)), batch, broadcasts=False)
        return regions.on_axes(data, chunks, own, wanted, {})

    def _centres(self, counts: dict[Hashable, int]) -> dict[Hashable, np.ndarray]:
        if not (isinstance(self.padding, str) and self.padding == "shift"):
            window = checked_window(self.kernel_size, self.window.stride, self.padding, 1)
            dims = arguments.laid_over(window, self.windowed, self.sizes)
            return {dim: centres(along) for dim, along in dims.items()}
        strides = per_axis("stride", self.window.stride, len(self.windowed))
        return {
            dim: np.minimum(np.arange(counts[dim]) * stride, max(0, self.sizes[dim] - kernel)) + kernel // 2
            for dim, kernel, stride in zip(self.windowed, self.kernel_size, strides, strict=True)
        }

    def _pixels(self, key: Any, counts: dict[Hashable, int]) -> dict[Hashable, np.ndarray]:
        """Along the scaled dimensions, the middle of each of the result's pixels."""
        places = {}
        for axis, (dim, kernel, halo) in enumerate(
            zip(self.windowed, self.kernel_size, self.halo, strict=True)
        ):
            if counts[dim] != self.sizes[dim]:
                width = (kernel + 2 * halo) / self.func.shapes[key][1 + axis]
                places[dim] = (np.arange(counts[dim]) + 0.5) * width - 0.5
        return places

    def result(self, key: Any, data: Any) -> Any:
        out = _entry(self.given["out"], key)
        if arrays.is_xarray(out) or arrays.is_stored(out):
            return out
        wanted, dims = self._result_dims(key, len(data.shape) - len(self.leading))
        data = axes.split(data, wanted, dims, self.sizes) if out is None else out
        counts = dict(zip(dims, data.shape, strict=True))
        places = self._pixels(key, counts) if self._is_blended(key) else self._centres(counts)
        changed = tuple(dim for dim in self.channels if counts.get(dim) != self.image.sizes[dim])
        return labelled(self.image, data, dims, coordinates(self.image, places, without=changed))


def map_patches(
    function: Callable[..., Any],
    func: Any,
    image: Any,
    kernel_size: Mapping[Hashable, Any],
    options: dict[str, Any],
) -> Any:
    call = _Call(func, image, kernel_size, options)
    return _mapped(
        call.result, function(call.func, call.cut("image", image), call.kernel_size, **call.options)
    )
