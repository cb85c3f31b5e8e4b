"""The operators ``numcol::im2col`` and ``numcol::col2im``. Each is the other's derivative."""

from collections.abc import Sequence
from typing import Any, NamedTuple

from numcol.core.arguments import WindowKey, keyed_window, window_key
from numcol.interop.torch.registry import Rules, Tensor, register
from numcol.ops.columns.geometry import Geometry
from numcol.runtime import column_calls


class Windows(NamedTuple):
    """The constants that both share. `padding` has before and after for one axis after another."""

    kernel_size: Sequence[int]
    stride: Sequence[int]
    padding: Sequence[int]
    dilation: Sequence[int]
    layout: str
    order: str | None
    pad_mode: str
    flip: bool
    backend: str | None

    def placing(self) -> tuple[WindowKey, str, str | None, str, bool]:
        """As the front end takes them: the window, the layout, the order, the pad mode and the flip."""
        steps = tuple(self.kernel_size), tuple(self.stride), in_pairs(self.padding), tuple(self.dilation)
        return window_key(*steps), self.layout, self.order, self.pad_mode, self.flip

    def geometry(self, shape: Sequence[int]) -> Geometry:
        window = keyed_window(self.placing()[0])
        return Geometry(tuple(shape), window, self.layout, self.order, self.pad_mode, self.flip)

    @property
    def batch_comes_first(self) -> bool:
        return self.layout[0] == "N" and (self.order or "N").lstrip()[0] == "N"


def in_pairs(padding: Sequence[int]) -> tuple[tuple[int, int], ...]:
    return tuple(zip(padding[::2], padding[1::2], strict=True))


_WINDOWS = (
    "int[] kernel_size, int[] stride, int[] padding, int[] dilation, str layout, str? order, str pad_mode, "
    "bool flip, str? backend"
)


class _Im2col(Rules):
    name, schema = "im2col", f"(Tensor image, Scalar pad_value, {_WINDOWS}) -> Tensor"

    def run(self, *arguments: Any) -> Tensor:
        image, pad_value, windows = *arguments[:2], Windows._make(arguments[2:])
        return column_calls.im2col(image, *windows.placing(), pad_value, backend=windows.backend)

    def fake(self, *arguments: Any) -> Tensor:
        image, _, *windows = arguments
        return image.new_empty(Windows(*windows).geometry(image.shape).cols_shape)

    def backward(self, context: Any, grad: Tensor) -> Sequence[Tensor]:
        return [col2im(grad, tuple(context.shapes[0]), "sum", *context.constants[1:])]

    def tangent(self, context: Any, *tangents: Tensor) -> Tensor:
        return im2col(*tangents, 0, *context.constants[1:])

    def batched(self, count: int, *arguments: Any) -> Tensor | None:
        (image, _), pad_value, *windows = arguments
        if not Windows(*windows).batch_comes_first:
            return None
        return im2col(image.flatten(0, 1), pad_value, *windows).unflatten(0, image.shape[:2])


class _Col2im(Rules):
    """The result has the columns' dtype. Only a sum has derivatives."""

    name, schema = "col2im", f"(Tensor cols, SymInt[] image_shape, str reduce, {_WINDOWS}) -> Tensor"

    def run(self, *arguments: Any) -> Tensor:
        cols, shape, reduce, windows = *arguments[:3], Windows._make(arguments[3:])
        return column_calls.col2im(
            cols, tuple(shape), *windows.placing(), reduce, dtype=cols.dtype, backend=windows.backend
        )

    def fake(self, *arguments: Any) -> Tensor:
        cols, shape, _, *windows = arguments
        if (expected := Windows(*windows).geometry(shape).cols_shape) != tuple(cols.shape):
            raise ValueError(
                f"cols must have shape {expected} for image_shape {shape}; got {tuple(cols.shape)}"
            )
        return cols.new_empty(shape)

    def saved(self, *arguments: Any) -> Sequence[Tensor]:
        if arguments[2] != "sum" and arguments[0].requires_grad:
            raise ValueError(
                f"numcol::col2im differentiates only a sum: call numcol.col2im for {arguments[2]!r}"
            )
        return ()

    def backward(self, context: Any, grad: Tensor) -> Sequence[Tensor]:
        return [im2col(grad, 0, *context.constants[2:])]

    def tangent(self, context: Any, *tangents: Tensor) -> Tensor:
        return col2im(*tangents, *context.constants)

    def batched(self, count: int, *arguments: Any) -> Tensor | None:
        (cols, _), (batch, *sizes), reduce, *windows = arguments
        if not Windows(*windows).batch_comes_first:
            return None
        return col2im(cols.flatten(0, 1), (count * batch, *sizes), reduce, *windows).unflatten(
            0, (count, batch)
        )


im2col, col2im = register(_Im2col()), register(_Col2im())
