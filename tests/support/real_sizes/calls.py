"""The calls that one problem stands for, and their check. A `Usage` says all but the shapes."""

import dataclasses
import functools
import math

import numpy as np
import torch

import numcol
from tests.support import reference
from tests.support.conv_problems import OPERATIONS
from tests.support.real_sizes import tensors
from tests.support.real_sizes.tensors import Placed, dtype_of

_SLACK = {"float32": 1e-5, "complex64": 1e-5, "float64": 1e-13, "complex128": 1e-13}  # of the largest output
FASTMATH_SLACK = 5e-5


@dataclasses.dataclass(frozen=True)
class Place:
    """Where the tensors lie, and what computes. Unless it `computes`, calls are only planned."""

    device: str
    backend: str
    computes: bool = True


@dataclasses.dataclass(frozen=True)
class Usage:
    dtype: str = "float32"
    result: str | None = None
    styles: tuple = ("dense",) * 4  # of the image, the weight, the gradient or the columns, and `out`
    whole: bool = True
    fresh: bool = True  # whether numcol allocates the result
    # Of convolutions:
    operations: tuple = OPERATIONS
    finish: str = ""  # any of "bias", "relu" and "residual"
    packed: bool = False  # through `Conv`
    compute_dtype: str | None = None
    fastmath: bool = False
    # Of col2im:
    reduce: str = "sum"
    weighted: bool = False
    accumulate: bool = False

    @property
    def result_dtype(self):
        return dtype_of(self.result or self.dtype)


def padded(image, axes, pads, pad_mode, pad_value):
    modes = (pad_mode,) * len(axes) if isinstance(pad_mode, str) else pad_mode
    for at, widths, mode in zip(axes, pads, modes, strict=True):
        if mode == "constant":
            image = torch.nn.functional.pad(image, (0, 0) * (image.ndim - 1 - at) + widths, value=pad_value)
        else:
            origins = np.pad(np.arange(image.shape[at]), widths, mode)
            image = image.index_select(at, torch.from_numpy(origins).to(image.device))
    return image


def convolved(problem, image, weight, function=None):
    """PyTorch's convolution, or a function with its arguments, in the problem's layout."""
    last, form = problem.layout.endswith("C"), problem.geometry
    image = image.movedim(-1, 1) if last else image
    if form.shared:
        weight = weight.expand(form.groups, 1, *weight.shape)
    elif last:
        weight = weight.movedim(-1, 1)
    spatial = range(2, image.ndim)
    image = padded(image, spatial, [axis.pads for axis in form.axes], problem.pad_mode, problem.pad_value)
    weight = weight.flip(*spatial) if problem.flip else weight
    function = function or getattr(torch.nn.functional, f"conv{len(form.axes)}d")
    strides, dilations = ([getattr(axis, name) for axis in form.axes] for name in ("stride", "dilation"))
    result = function(image, weight, None, strides, 0, dilations, form.groups)
    return result.movedim(1, -1) if last else result


class Trial:
    def __init__(self, rng, usage, place):
        self.rng, self.usage, self.place = rng, usage, place

    def values(self, shape, style, dtype):
        if not self.place.computes:
            made = torch.empty(shape, device="meta")
        else:
            made = tensors.draw_values(self.rng, shape, dtype, self.place.device, self.usage.whole)
        return tensors.broadcast(self.rng, made) if style == "broadcast" else made

    def given(self, values, style, dtype):
        placed = Placed(self.rng, values.shape, dtype, self.place.device, style, values)
        return placed.filled() if self.place.computes else placed.tensor

    def check(self, call, shape, expected, slack, note, old=None):
        """`call` takes `out`, which holds `old`."""
        usage, place, note = self.usage, self.place, f"{note}\n{self.usage}"
        out = Placed(self.rng, shape, usage.result_dtype, place.device, usage.styles[3], old)
        fresh = usage.fresh and old is None
        try:
            result = call(None if fresh else out.filled() if place.computes else out.tensor)
        except Exception as error:
            error.add_note(note)
            raise
        assert (result.dtype, result.shape) == (usage.result_dtype, shape), note
        if place.computes:
            tensors.assert_close(result, expected(), slack(), note)
            if not fresh:
                out.assert_no_stray_writes(note)


def with_residual(value, residual):
    return value + residual


class Convolutions(Trial):
    """A convolution and its adjoints, which share their factors and their reference."""

    reference_function = None

    def __init__(self, rng, problem, usage, place):
        super().__init__(rng, usage, place)
        self.problem, shapes = problem, (problem.image_shape, problem.weight_shape, problem.result_shape)
        self.factors = [
            self.values(shape, style, dtype_of(usage.dtype))
            for shape, style in zip(shapes, usage.styles, strict=False)
        ]

    @functools.cached_property
    def exact(self):
        """The result, and the gradients of the image and the weight."""
        image, weight = (each.clone().requires_grad_() for each in self.factors[:2])
        with torch.backends.cudnn.flags(enabled=False):  # whose FFTs would round
            result = convolved(self.problem, image, weight, self.reference_function)
            return result.detach(), *torch.autograd.grad(result, (image, weight), self.factors[2])

    def to_channels_last(self):
        """The same numbers and the same reference, in the other layout."""
        layout = "N" + self.problem.layout[2:] + "C"
        if self.place.computes:
            self.exact = [each.movedim(1, -1) for each in self.exact]
        self.factors = [each.movedim(1, -1) for each in self.factors]
        self.problem = dataclasses.replace(self.problem, layout=layout)

    def _finish(self, operation, shape):
        """The keywords for it, and what it does to the reference."""
        usage, keywords, terms = self.usage, {}, []
        wanted = usage.finish if operation in ("conv", "conv_transpose") else ""
        dtype, last = usage.result_dtype, self.problem.layout.endswith("C")
        if "bias" in wanted:
            bias = self.values(self.problem.bias_shape(operation), "dense", dtype)
            keywords["bias"] = self.given(bias, usage.styles[1], dtype)
            terms.append(bias.reshape(-1, *[1] * (0 if last else len(shape) - 2)))
        if "residual" in wanted:
            terms.append(self.values(shape, usage.styles[0], dtype))
            keywords |= {
                "epilogue": with_residual,
                "operands": (self.given(terms[-1], usage.styles[0], dtype),),
            }
        if "relu" in wanted:
            return keywords | {"epilogue": "relu"}, lambda exact: sum(terms, exact).relu()
        return keywords, lambda exact: sum(terms, exact)

    def _check(self, operation, image, weight, grad):
        usage, problem = self.usage, self.problem
        index, arguments = {
            "conv": (0, (image, weight)),
            "conv_transpose": (1, (grad, weight.conj_physical() if weight.is_complex() else weight)),
            "conv_grad_image": (1, (grad, weight)),
            "conv_grad_weight": (2, (grad, image)),
        }[operation]
        shape = (problem.result_shape, problem.image_shape, problem.weight_shape)[index]
        keywords, finish = self._finish(operation, shape)
        if operation == "conv_transpose":  # where a padding's name would choose the result's size
            problem = dataclasses.replace(problem, padding=tuple(axis.pads for axis in problem.geometry.axes))
        keywords |= problem.keywords(operation) | {"dtype": usage.result_dtype, "backend": self.place.backend}
        keywords |= {"compute_dtype": usage.compute_dtype, "fastmath": usage.fastmath}

        def call(out):
            if operation == "conv" and usage.packed:
                operands = keywords.pop("operands", ())
                return numcol.Conv(weight, **keywords)(image, *operands, out=out)
            return getattr(numcol, operation)(*arguments, out=out, **keywords)

        def slack():
            share = FASTMATH_SLACK if usage.fastmath else 0 if usage.whole else _SLACK[usage.dtype]
            return share and share * max(
                self.exact[index].abs().max().item(), math.sqrt(problem.work / math.prod(shape))
            )

        self.check(call, shape, lambda: finish(self.exact[index]), slack, f"{operation} of {problem}")

    def run(self):
        """Returns the number of calls."""
        dtype = dtype_of(self.usage.dtype)
        arrays = [self.given(*pair, dtype) for pair in zip(self.factors, self.usage.styles, strict=False)]
        for operation in self.usage.operations:
            self._check(operation, *arrays)
        return len(self.usage.operations)


class Columns(Trial):
    """im2col and col2im, against NumPy."""

    def __init__(self, rng, case, usage, place):
        super().__init__(rng, usage, place)
        self.case = case

    def _by_numpy(self, function, values, *arguments, **keywords):
        made = function(values.cpu().numpy(), *arguments, **keywords, **self.case.options)
        return torch.from_numpy(made).to(values.device)

    def _im2col(self):
        case, usage, dtype = self.case, self.usage, dtype_of(self.usage.dtype)
        values = self.values(case.shape, usage.styles[0], dtype)
        image = self.given(values, usage.styles[0], dtype)
        Trial(self.rng, dataclasses.replace(usage, result=None), self.place).check(
            lambda out: numcol.im2col(
                image, pad_value=1, out=out, backend=self.place.backend, **case.options
            ),
            case.cols_shape,
            lambda: self._by_numpy(reference.fast_im2col, values, pad_value=1),
            lambda: 0,
            f"im2col of {case}",
        )

    def _col2im(self):
        case, usage, dtype = self.case, self.usage, dtype_of(self.usage.dtype)
        values = self.values(case.cols_shape, usage.styles[2], dtype)
        cols = self.given(values, usage.styles[2], dtype)
        old = self.values(case.shape, "dense", usage.result_dtype) if usage.accumulate else None
        weights = self.rng.integers(0, 4, case.kernel_size) if usage.weighted else None
        keywords = {"reduce": usage.reduce, "weights": weights, "fill_value": 1}

        def expected():
            exact = self._by_numpy(reference.fast_col2im, values, case.shape, **keywords)
            return exact if old is None else exact + old

        self.check(
            lambda out: numcol.col2im(
                cols, case.shape, dtype=usage.result_dtype, out=out, accumulate=usage.accumulate,
                backend=self.place.backend, **keywords, **case.options,
            ),
            case.shape, expected, lambda: 1e-6 * (usage.reduce == "mean"), f"col2im of {case}", old,
        )  # fmt: skip

    def run(self):
        self._im2col()
        self._col2im()
        return 2
