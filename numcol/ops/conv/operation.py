"""The convolutions, declared. Each is linear in both factors, and its adjoints are the other two.

A pad value is part of the image as a factor, and no part of a change in it.
"""

import contextlib
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from numcol.core.arguments import Number
from numcol.core.tiles import Unsuitable
from numcol.core.window import Shape, explicit_window
from numcol.ops.conv import costs, steps
from numcol.ops.conv.base import Convolution
from numcol.ops.conv.geometry import ConvGeometry
from numcol.ops.conv.plan import ConvPlan, Pass
from numcol.ops.conv.spec import ConvSpec, GradImageSpec, GradWeightSpec, Options, TransposeSpec, as_epilogue
from numcol.ops.halo import FromPixels, Halo, Region
from numcol.ops.operation import Compiler, Namespace, Placed
from numcol.ops.program import IMAGE, RESULT, WEIGHT, Chain, Program


def _unrounded(spec: Any) -> Options:
    """A gradient passes straight through `compute_dtype`, in whose range it need not lie."""
    options: Options = spec.options
    return options._replace(compute_dtype=None) if options.compute_dtype else options


def _grad_image(xp: Namespace, options: Options, grad: Any, weight: Any, shape: Shape) -> Any:
    return xp.apply(GradImage, GradImageSpec(tuple(shape), options), grad, weight)


def _grad_weight(
    xp: Namespace, options: Options, grad: Any, image: Any, shape: Shape, pad_value: Number = 0
) -> Any:
    return xp.apply(GradWeight, GradWeightSpec(tuple(shape), options, pad_value), grad, image)


def _geometry_of_grad(grad: Shape, image: Shape, weight: Shape, options: Options) -> ConvGeometry:
    geometry = ConvGeometry(image, weight, options)
    if grad != geometry.result_shape:
        raise ValueError(
            f"grad must have shape {geometry.result_shape}, that of the convolution of an image of "
            f"shape {image} with a weight of shape {weight}; got {grad}"
        )
    return geometry


class Conv(Convolution):
    name, Spec = "conv", ConvSpec
    arrays, optional, roles = ("image", "weight"), ("bias",), "iwbi"
    padded, keywords = 0, ("pad_value",)

    def laid_out(self, first: Shape, second: Shape) -> tuple[ConvGeometry, Shape]:
        geometry = ConvGeometry(first, second, self.spec.options)
        return geometry, geometry.result_shape

    def plan(self, placed: Sequence[Placed]) -> ConvPlan:
        image, weight = self.factor(0, placed), self.as_weight(self.inputs[1].dtype, placed[1])
        result = self.as_image(self.shape, self.dtype, placed[-1])
        return self.forward_plan(image, weight, result, self.addend_views(placed, result))

    def program(self, compile: Compiler, placed: Sequence[Placed]) -> Program:
        return self.padded_program(compile, self.plan(placed))

    @staticmethod
    def adjoint(xp: Namespace, spec: Any, grad: Any, inputs: Sequence[Any], needed: Sequence[bool]) -> Any:
        (image, weight, bias), options = inputs, _unrounded(spec)
        others = [axis for axis, letter in enumerate(options.layout or "") if letter != "C"]
        return [
            _grad_image(xp, options, grad, weight, image.shape) if needed[0] else None,
            _grad_weight(xp, options, grad, image, weight.shape, spec.pad_value) if needed[1] else None,
            grad.sum(others).reshape(bias.shape) if needed[2] else None,
        ]

    def halo(self) -> Halo:
        geometry, options, layout = self.geometry, self.spec.options, self.geometry.layout
        apart = geometry.shared and not (self.bias and self.bias.shape)  # each channel needs no other
        source = [(letter if apart or letter not in "GC" else letter.lower(),) for letter in layout]
        pad_value = np.frombuffer(self.pad, self.inputs[0].dtype)[0]
        windowed = {
            letter: FromPixels(dim, border, pad_value)
            for letter, dim, border in zip(geometry.spatial, geometry.dims, geometry.borders, strict=True)
        }
        _, stride, padding, dilation = explicit_window(geometry.dims, padded=False)
        groups = 1 if geometry.shared else options.groups
        options = options._replace(stride=stride, padding=padding, dilation=dilation, groups=groups)
        # A snapshot would not reach another process, so each block takes its own of the function.
        spec = ConvSpec(options, getattr(self.spec.epilogue, "function", self.spec.epilogue))
        operands = [layout[len(layout) - len(each.shape) :] for each in self.inputs[3:]]
        return Halo(source, [(letter,) for letter in layout], windowed, spec, others=[(), (), *operands])

    @staticmethod
    def block_spec(spec: Any, shape: Shape, regions: Mapping[Any, Region]) -> Any:
        return ConvSpec(spec.options, as_epilogue(spec.epilogue))

    def bare_sums(self, xp: Namespace, first: Any, second: Any, bias: Any = None) -> Any:
        first = xp.padded_for(first, self.spec.options.padding, self.geometry.layout, self.geometry.dims)
        spec = ConvSpec(self.explicit_options(), None, self.promoted_pad_value())
        return xp.apply(Conv, spec, first, second, bias)

    def differentiable(self, xp: Namespace, *inputs: Any) -> Any:
        """A plain bias stays in the kernel."""
        bias, common = self.bias, self.common_dtype
        if bias and len(bias.shape) == 1 and bias.dtype == common and "G" not in self.geometry.layout:
            return self.finished(xp, self.bare_sums(xp, *(xp.astype(each, common) for each in inputs)))
        return super().differentiable(xp, *inputs)


class Spaced(Convolution):
    """A strided transpose as one pass with `spacing`, which a GPU may have a kernel for."""

    name = "conv_spaced"

    @staticmethod
    def algorithm(plan: ConvPlan) -> Any:
        """The loops are quicker with a pass for each phase."""
        raise Unsuitable


class _Transposed(Convolution):
    """From windows to pixels, with the weight's filters as its channels."""

    def _plan_of(self, placed: Sequence[Placed], passes: tuple[Pass, ...]) -> ConvPlan:
        result = self.as_image(self.shape, self.dtype, placed[-1])
        return self.transposed_plan(placed, result, passes)._replace(
            operands=self.addend_views(placed, result)
        )

    def plan(self, placed: Sequence[Placed]) -> ConvPlan:
        return self._plan_of(placed, self.geometry.transposed_passes(unpadded=False))

    def _prefers_fft(self, placed: Sequence[Placed]) -> bool:
        allowed = self.spec.options.fastmath and not steps.needs_col2im(self)
        return allowed and costs.prefers_fft(self.plan(placed), is_gpu=True)

    def constant(self, given: np.ndarray | None) -> np.ndarray | None:
        return steps.one(self) if steps.needs_col2im(self) else None

    def program(self, compile: Compiler, placed: Sequence[Placed]) -> Program:
        if compile.is_gpu and steps.has_cells(self) and not self._prefers_fft(placed):
            with contextlib.suppress(Unsuitable):
                plan = self._plan_of(placed, (self.geometry.spaced_pass(),))
                return compile(Spaced, plan._replace(fastmath=False))
        if steps.needs_col2im(self):
            return steps.through_col2im(self, compile, placed)
        return compile(Convolution, self.plan(placed))


class Transpose(_Transposed):
    name, Spec = "conv_transpose", TransposeSpec
    arrays, optional, roles = ("image", "weight"), ("bias",), "iwbi"

    def laid_out(self, first: Shape, second: Shape) -> tuple[ConvGeometry, Shape]:
        geometry = ConvGeometry(first, second, self.spec.options, self.spec.output_padding)
        return geometry, geometry.image_shape

    def bare_sums(self, xp: Namespace, first: Any, second: Any) -> Any:
        options = self.explicit_options()
        # An output padding as long as the stride has room for more windows, which hold zeros.
        windows = xp.pad_to(first, ConvGeometry(self.shape, self.inputs[1].shape, options).result_shape)
        return _grad_image(xp, options, windows, xp.conj(second), self.shape)


class GradImage(_Transposed):
    name, Spec = "conv_grad_image", GradImageSpec
    arrays, roles, conjugated = ("grad", "weight"), "iwi", "weight"

    def laid_out(self, first: Shape, second: Shape) -> tuple[ConvGeometry, Shape]:
        return _geometry_of_grad(
            first, self.spec.image_shape, second, self.spec.options
        ), self.spec.image_shape

    @staticmethod
    def adjoint(xp: Namespace, spec: Any, grad: Any, inputs: Sequence[Any], needed: Sequence[bool]) -> Any:
        """`grad` has the image's shape, and stands in for it."""
        (given, weight), options = inputs, _unrounded(spec)
        return [
            xp.apply(Conv, ConvSpec(options), grad, weight, None) if needed[0] else None,
            _grad_weight(xp, options, given, grad, weight.shape) if needed[1] else None,
        ]


class GradWeight(Convolution):
    name, Spec = "conv_grad_weight", GradWeightSpec
    arrays, roles, conjugated = ("grad", "image"), "iiw", "image"
    padded, keywords = 1, ("pad_value",)

    def laid_out(self, first: Shape, second: Shape) -> tuple[ConvGeometry, Shape]:
        return _geometry_of_grad(
            first, second, self.spec.weight_shape, self.spec.options
        ), self.spec.weight_shape

    def plan(self, placed: Sequence[Placed]) -> ConvPlan:
        """That of the forward convolution, whose `result` is read and whose `weight` is written."""
        weight = self.as_weight(self.dtype, placed[-1])
        return self.forward_plan(self.factor(1, placed), weight, self.factor(0, placed), ())

    @property
    def _sums_channels(self) -> bool:
        """One filter for every channel has one gradient, the sum of theirs."""
        return self.geometry.shared and self.geometry.groups != 1

    def constant(self, given: np.ndarray | None) -> np.ndarray | None:
        return steps.one(self) if self._sums_channels else None

    def program(self, compile: Compiler, placed: Sequence[Placed]) -> Program:
        if self._sums_channels:
            return steps.summed_over_channels(self, compile, placed)
        chain = Chain()
        chain.add(self.padded_program(compile, self.plan(placed)), (WEIGHT, 0), (RESULT, 0), (IMAGE, 0))
        return chain.program()

    @staticmethod
    def algorithm(plan: ConvPlan) -> Any:
        from numcol.ops.conv import algorithm

        return algorithm.weight_gradient(plan)

    def bare_sums(self, xp: Namespace, first: Any, second: Any) -> Any:
        return _grad_weight(xp, self.explicit_options(), first, second, self.shape, self.promoted_pad_value())

    @staticmethod
    def adjoint(xp: Namespace, spec: Any, grad: Any, inputs: Sequence[Any], needed: Sequence[bool]) -> Any:
        """`grad` has the weight's shape, and stands in for it."""
        (given, image), options = inputs, _unrounded(spec)
        return [
            xp.apply(Conv, ConvSpec(options, None, spec.pad_value), image, grad, None) if needed[0] else None,
            _grad_image(xp, options, given, grad, image.shape) if needed[1] else None,
        ]
