"""Convolution, its transpose and its gradients: the public functions."""

from typing import Any

from numpy import ndarray

from numcol.core import dtypes, indexmath
from numcol.core.arguments import as_number, value_of, whole_shape
from numcol.core.errors import Traced, check_choice
from numcol.core.pad_modes import PadMode
from numcol.core.window import Padding, Sizes, checked_window, integers
from numcol.interop import pickles, routing
from numcol.interop.layer import Layer, call_layer, private
from numcol.ops.conv import operation
from numcol.ops.conv.spec import (
    ConvSpec,
    GradImageSpec,
    GradWeightSpec,
    TransposeSpec,
    as_epilogue,
    as_operands,
    as_options,
)
from numcol.runtime import arrays, selector, transfer
from numcol.runtime.workspace import Weights


@routing.public(autocast=("image", "weight", "bias"))
def conv(
    image: Any,
    weight: Any,
    bias: Any = None,
    *,
    stride: Sizes = 1,
    padding: Padding = 0,
    dilation: Sizes = 1,
    groups: int = 1,
    layout: str | None = None,
    weight_layout: str | None = None,
    pad_mode: PadMode = "constant",
    pad_value: Any = 0,
    flip: bool = False,
    epilogue: Any = None,
    operands: tuple[Any, ...] = (),
    compute_dtype: Any = None,
    fastmath: bool = False,
    dtype: Any = None,
    out: Any = None,
    backend: str | None = None,
) -> Any:
    """Cross-correlates an image with filters, as a convolutional layer does. No column matrix is built.

    Parameters
    ----------
    image, weight : array
        NumPy (or what ``numpy.asarray`` takes), PyTorch, CuPy, JAX or Numba device arrays, on one device.
        A Dask image gives a lazy result; the other arrays may then be Dask arrays too.
    bias : array or number, optional
        One number for each filter.
    stride, padding, dilation
        As for `Window`. Constant padding counts as real values.
    groups : int
        Splits the channels and the filters into so many independent sets.
    layout : str, optional
        Of the image and the result, as for `im2col`. By default ``NC...`` for three or more axes, and all
        spatial for one or two.
    weight_layout : str, optional
        From ``O`` (filters), ``I`` (channels of a group), ``G`` and the layout's spatial letters. By default
        ``OI...``, or ``O...I`` where the layout ends in ``C``, after a ``G`` if the layout has one. The
        spatial letters alone name one filter for every channel, and are the default for a layout without
        ``C``.
    pad_mode : {"constant", "edge", "reflect", "symmetric", "wrap"}, or a sequence of them
        As for ``numpy.pad``; one for all spatial axes, or one for each.
    pad_value : number
        What a tap holds outside any ``"constant"`` axis. The image's dtype must be able to hold it.
    flip : bool
        Reverses the taps along every axis: true convolution.
    epilogue : str or callable, optional
        ``"relu"``, ``"relu6"``, ``"gelu"``, ``"gelu_tanh"``, ``"silu"``, ``"hardswish"``, ``"hardsigmoid"``,
        ``"elu"``, ``"mish"``, ``"softplus"``, ``"sigmoid"``, ``"tanh"``, or a scalar function
        ``f(value, *operand_values)``, compiled into the kernel. ``value`` is the sum plus the bias.
    operands : tuple of arrays or numbers
        For `epilogue`. Each broadcasts to the result.
    compute_dtype : str, optional
        Rounds both inputs before they multiply: ``"tf32"``, ``"float16"``, ``"bfloat16"``,
        ``"float8_e4m3fn"``, ``"float8_e4m3fnuz"``, ``"float8_e5m2"`` or ``"float8_e5m2fnuz"``.
    fastmath : bool
        Takes the cheapest of direct sums, Winograd's algorithm, separable terms and the FFT. Turn it on for
        floats from about 20x20 taps, or 400 along one axis; for a smaller weight that is an outer product,
        such as a Gaussian; and for 3x3 layers of many channels. A float32 result may err by 5e-5 of the
        largest output, so small outputs lose digits, and a NaN may reach its neighbours.
    dtype : dtype, optional
        By default that of `out`, else NumPy's promotion of image, weight and bias; narrow integers give
        int32.
    out : array, optional
        Receives the result. It may be strided, and overlap any input.
    backend : {"auto", "cpu", "cuda", "simulator"}, optional
        By default that of `use_backend`, then ``NUMCOL_BACKEND``, then the one where the data is.

    Returns
    -------
    array
        `out`, or a new array of the image's kind, device and layout. An (N, C, H, W) image and an
        (O, C / groups, kh, kw) weight give (N, O, windows down, windows across).

    Examples
    --------
    >>> import numpy as np
    >>> image = np.arange(1, 10, dtype=np.float32).reshape(3, 3)
    >>> conv(image, np.float32([[1, 2], [3, 4]])).tolist()
    [[37.0, 47.0], [67.0, 77.0]]
    >>> conv(image, np.float32([[-1]]), epilogue=lambda value, limit: max(value, limit), operands=(-2,))[0]
    array([-1., -2., -2.], dtype=float32)
    """
    options = as_options(
        stride, padding, dilation, groups, layout, weight_layout, pad_mode, flip, compute_dtype, fastmath
    )
    spec = tuple.__new__(ConvSpec, (options, as_epilogue(epilogue), as_number("pad_value", pad_value)))
    given = image, weight, bias, *as_operands(operands)
    return routing.call(operation.Conv, spec, given, dtype, out, backend)


class Conv:
    """A convolution with weights of its own, which it packs once. It takes the options of `conv`.

    Call it as ``layer(image, *operands, out=None)``. Later changes to `weight` or `bias` do not reach it.

    Examples
    --------
    >>> import numpy as np
    >>> layer = Conv(np.ones((16, 3, 3, 3), np.float32), padding="same", layout="NHWC")
    >>> layer(np.zeros((8, 32, 32, 3), np.float32)).shape
    (8, 32, 32, 16)
    """

    def __init__(
        self,
        weight: Any,
        bias: Any = None,
        *,
        stride: Sizes = 1,
        padding: Padding = 0,
        dilation: Sizes = 1,
        groups: int = 1,
        layout: str | None = None,
        weight_layout: str | None = None,
        pad_mode: PadMode = "constant",
        pad_value: Any = 0,
        flip: bool = False,
        epilogue: Any = None,
        compute_dtype: Any = None,
        fastmath: bool = False,
        dtype: Any = None,
        backend: str | None = None,
    ) -> None:
        if routing.is_compiling():  # the weights must be real, to be copied
            routing.outside_graph(
                Conv.__init__, self, weight, bias, stride=stride, padding=padding, dilation=dilation,
                groups=groups, layout=layout, weight_layout=weight_layout, pad_mode=pad_mode, flip=flip,
                pad_value=pad_value, epilogue=epilogue, compute_dtype=compute_dtype, fastmath=fastmath,
                dtype=dtype, backend=backend,
            )  # fmt: skip
            return
        options = as_options(
            stride, padding, dilation, groups, layout, weight_layout, pad_mode, flip, compute_dtype, fastmath
        )
        checked_window(1, *options[:3])  # what can be told before there is an image
        if isinstance(pad_mode, str):
            check_choice("pad_mode", pad_mode, indexmath.BORDERS)
        pad_value = as_number("pad_value", pad_value)
        if dtype is not None:
            dtypes.check_summable("dtype", dtype := dtypes.as_dtype(dtype))
        if backend is not None:
            check_choice("backend", backend, selector.CHOICES)
        self._layer = Layer(
            private(weight, "weight"), private(bias, "bias"), options, pad_value, epilogue, dtype, backend
        )

    def __call__(self, image: Any, *operands: Any, out: Any = None) -> Any:
        """Convolves an image, as `conv` does."""
        layer = self._layer
        if type(image) is ndarray and out is None and not operands and not routing.is_compiling():
            return layer.call_on_numpy(image)
        if routing.is_direct(image, operands):
            try:
                return layer.call_directly(image, operands, out)
            except Traced:  # an operand is, by JAX
                pass
        return call_layer(image, handle=layer.handle, operands=operands, out=out)

    def __getstate__(self) -> tuple[dict[str, Any], int, dict[str, Any]]:
        """The constructor's arguments, the weights' device, and any attributes of the user's."""
        layer = self._layer
        weight, bias = (
            transfer.to_numpy(each) if type(each) is Weights else each for each in layer.parameters
        )
        given = {
            "weight": weight,
            "bias": bias,
            "pad_value": value_of(layer.pad_value),
            "epilogue": layer.epilogue,
            "dtype": layer.dtype,
            "backend": layer.backend,
        }
        attributes = {name: value for name, value in vars(self).items() if name != "_layer"}
        return given | layer.options._asdict(), layer.parameters[0].device, attributes

    def __setstate__(self, state: Any) -> None:
        arguments, device, attributes = pickles.conv_state(state)
        placed: dict[str, Any] = {
            name: transfer.copied(arrays.read(arguments[name], name), device)
            for name in ("weight", "bias")
            if getattr(arguments[name], "ndim", 0)
        }
        Conv.__init__(self, **arguments | placed)
        vars(self).update(attributes)


@routing.public(autocast=("image", "weight", "bias"))
def conv_transpose(
    image: Any,
    weight: Any,
    bias: Any = None,
    *,
    output_padding: Sizes = 0,
    stride: Sizes = 1,
    padding: Padding = 0,
    dilation: Sizes = 1,
    groups: int = 1,
    layout: str | None = None,
    weight_layout: str | None = None,
    pad_mode: PadMode = "constant",
    flip: bool = False,
    epilogue: Any = None,
    operands: tuple[Any, ...] = (),
    compute_dtype: Any = None,
    fastmath: bool = False,
    dtype: Any = None,
    out: Any = None,
    backend: str | None = None,
) -> Any:
    """The transpose of the `conv` that has the same weight and options, as in PyTorch and ONNX.

    It has no `pad_value`: it reads no padding, and drops what it would write to constant padding.

    Parameters
    ----------
    image, weight : array
        The image has a channel for each filter, ``O``. The result has `groups` times ``I`` channels.
    bias : array or number, optional
        One number for each channel of the result.
    output_padding : int or sequence of int
        Lengthens the result's axes at their ends, by less than the stride or the dilation.
    stride, padding, dilation, groups, layout, weight_layout, pad_mode, flip, epilogue, operands
        As for `conv`.
    compute_dtype, fastmath, dtype, out, backend
        As for `conv`.

    Returns
    -------
    array
        An axis of n pixels becomes one of ``(n - 1) * stride + span - before - after + output_padding``;
        under ``"same"`` and ``"same_lower"``, of ``n * stride``.

    Examples
    --------
    >>> import numpy as np
    >>> conv_transpose(np.float32([1, 2, 3]), np.float32([1, 10]), stride=2).tolist()
    [1.0, 10.0, 2.0, 20.0, 3.0, 30.0]
    """
    options = as_options(
        stride, padding, dilation, groups, layout, weight_layout, pad_mode, flip, compute_dtype, fastmath
    )
    spec = TransposeSpec(options, as_epilogue(epilogue), integers("output_padding", output_padding, 0))
    return routing.call(
        operation.Transpose, spec, (image, weight, bias, *as_operands(operands)), dtype, out, backend
    )


@routing.public(autocast=("grad", "weight"))
def conv_grad_image(
    grad: Any,
    weight: Any,
    image_shape: Sizes,
    *,
    stride: Sizes = 1,
    padding: Padding = 0,
    dilation: Sizes = 1,
    groups: int = 1,
    layout: str | None = None,
    weight_layout: str | None = None,
    pad_mode: PadMode = "constant",
    pad_value: Any = 0,
    flip: bool = False,
    compute_dtype: Any = None,
    fastmath: bool = False,
    dtype: Any = None,
    out: Any = None,
    backend: str | None = None,
) -> Any:
    """The gradient with respect to the image of a `conv`. It is the same from run to run.

    Parameters
    ----------
    grad : array
        The gradient with respect to the result, in its shape.
    weight : array
        A complex one enters conjugated, as in PyTorch's autograd.
    image_shape : sequence of int
        The image's whole shape, and so the result's.
    stride, padding, dilation, groups, layout, weight_layout, pad_mode, pad_value, flip
        Those of the `conv`. This gradient is the same for any `pad_value`.
    compute_dtype, fastmath, dtype, out, backend
        As for `conv`.

    Examples
    --------
    >>> import numpy as np
    >>> conv_grad_image(np.float32([1, 1, 1]), np.float32([1, 10]), (4,)).tolist()
    [1.0, 11.0, 11.0, 10.0]
    """
    options = as_options(
        stride, padding, dilation, groups, layout, weight_layout, pad_mode, flip, compute_dtype, fastmath
    )
    if type(pad_value) is not int:
        as_number("pad_value", pad_value)
    spec = GradImageSpec(whole_shape("image_shape", image_shape), options)
    return routing.call(operation.GradImage, spec, (grad, weight), dtype, out, backend)


@routing.public(autocast=("grad", "image"))
def conv_grad_weight(
    grad: Any,
    image: Any,
    weight_shape: Sizes,
    *,
    stride: Sizes = 1,
    padding: Padding = 0,
    dilation: Sizes = 1,
    groups: int = 1,
    layout: str | None = None,
    weight_layout: str | None = None,
    pad_mode: PadMode = "constant",
    pad_value: Any = 0,
    flip: bool = False,
    compute_dtype: Any = None,
    fastmath: bool = False,
    dtype: Any = None,
    out: Any = None,
    backend: str | None = None,
) -> Any:
    """The gradient with respect to the weight of a `conv`. It is the same from run to run.

    Parameters
    ----------
    grad : array
        The gradient with respect to the result, in its shape.
    image : array
        A complex one enters conjugated, as in PyTorch's autograd.
    weight_shape : sequence of int
        The weight's shape, and so the result's.
    stride, padding, dilation, groups, layout, weight_layout, pad_mode, pad_value, flip
        Those of the `conv`.
    compute_dtype, fastmath, dtype, out, backend
        As for `conv`.

    Examples
    --------
    >>> import numpy as np
    >>> conv_grad_weight(np.float32([1, 1, 1]), np.float32([1, 2, 3, 4]), (2,)).tolist()
    [6.0, 9.0]
    """
    options = as_options(
        stride, padding, dilation, groups, layout, weight_layout, pad_mode, flip, compute_dtype, fastmath
    )
    shape = whole_shape("weight_shape", weight_shape)
    spec = tuple.__new__(GradWeightSpec, (shape, options, as_number("pad_value", pad_value)))
    return routing.call(operation.GradWeight, spec, (grad, image), dtype, out, backend)
