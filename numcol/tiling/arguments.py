"""Checks the arguments of `map_patches`, as far as that can be done before its function has been called."""

from collections.abc import Mapping, Sequence
from typing import Any

from numcol.core import dtypes, floors
from numcol.core.arguments import as_number, check_flag, is_tracer
from numcol.core.errors import Traced, check_choice
from numcol.core.window import MAX_LENGTH, Steps, integer
from numcol.interop.xarray import unloaded
from numcol.ops.columns import weights as tapers
from numcol.ops.columns.geometry import Windows
from numcol.runtime import arrays, transfer
from numcol.runtime.arrays import Array
from numcol.tiling import grid as grids
from numcol.tiling import stored
from numcol.tiling.options import Options, each_entry
from numcol.tiling.stored import Store

_REDUCTIONS = "mean", "min", "max", "nearest"


def is_lazy(image: Array | Store) -> bool:
    return isinstance(image, Store) and arrays.is_dask(image.value)


def images(image: Any, operands: Any) -> list[Array | Store]:
    """The image, and then the operands."""
    if not isinstance(operands, tuple | list):
        raise TypeError(f"operands must be a tuple of images; got {type(operands).__name__}: pass (operand,)")
    found, names = [], ["image", *(f"operands[{at}]" for at in range(len(operands)))]
    for value, name in zip((image, *operands), names, strict=True):
        if is_tracer(value):
            raise Traced.of(
                name, "map_patches is a loop in Python, so jit its func, or use im2col and col2im"
            )
        if arrays.is_dask(value := unloaded(value, name)):
            floors.require("dask")
            from numcol.interop.dask.inputs import outline

            outline(value, name)
        found.append(stored.opened(value, name))
        dtypes.check_movable(name, found[-1].dtype)
    return found


def _on_host(value: Any, name: str) -> Any:
    if arrays.is_stored(value) or (name == "where" and arrays.is_dask(value := arrays.data_of(value, name))):
        value = Store(value, name).read(tuple(slice(0, size) for size in value.shape))
    return transfer.to_numpy(arrays.read(value, name))


def grid(
    images: Sequence[Array | Store], windows: Windows, shifts: bool, halo: Steps, where: Any
) -> grids.Grid:
    shape = images[0].shape
    made = grids.laid_over(shape, windows, shifts, halo, where if where is None else _on_host(where, "where"))
    if any(dim.kernel * dim.dilation > MAX_LENGTH for dim in made.with_halo):
        raise ValueError(
            f"a patch with its halo must have at most 2**60 pixels along an axis; got halo {halo}"
        )
    for at, operand in enumerate(images[1:]):
        sizes = zip(made.layout, operand.shape, shape, strict=False)
        if len(operand.shape) != len(shape) or any(
            own != size for letter, own, size in sizes if letter not in "GC"
        ):
            raise ValueError(
                f"operands[{at}] must have the image's layout {made.layout!r}, and its shape {shape} but for "
                f"the channels; got shape {operand.shape}"
            )
    return made


def _reduce(name: str, value: Any) -> str | None:
    return value if value is None else check_choice(name, value, _REDUCTIONS)


def _finish(name: str, value: Any) -> Any:
    if value is not None and not callable(value):
        raise TypeError(f"{name} must be a function of a region; got {type(value).__name__}")
    return value


def _dtype(name: str, value: Any) -> Any:
    if value is not None:
        dtypes.check_summable(name, value := dtypes.as_dtype(value))
    return value


def _like(value: Any) -> Any:
    value = arrays.data_of(value, "like")
    if value is not None and (
        not hasattr(value, "shape") or arrays.is_stored(value) or arrays.is_dask(value)
    ):
        raise TypeError(
            f"like must be an array in memory, such as a model's parameter; got {type(value).__name__}"
        )
    return value.detach() if arrays.is_tensor(value) else value


def options(given: Mapping[str, Any]) -> Options:
    weights, batch_size = given["weights"], given["batch_size"]
    if isinstance(weights, str):
        check_choice("weights", weights, tapers.TAPERS)
    check_flag("pass_at", given["pass_at"])
    as_number("pad_value", given["pad_value"])
    each_entry("fill_value", given["fill_value"], as_number)
    return Options(
        given["pad_value"],
        bool(given["pass_at"]),
        _like(given["like"]),
        each_entry("reduce", given["reduce"], _reduce),
        weights if weights is None or isinstance(weights, str) else _on_host(weights, "weights"),
        given["fill_value"],
        each_entry("finish", given["finish"], _finish),
        batch_size if batch_size is None else integer("batch_size", batch_size, 1),
        each_entry("dtype", given["dtype"], _dtype),
        given["backend"],
    )
