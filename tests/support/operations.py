"""The table of operations that tests/operations checks. A new operation is one more row of `OPERATIONS`.

A row says how to call the operation, and its reference, on a `Problem`. Only the public API is used.
"""

import dataclasses
from collections.abc import Callable

import numcol
from tests.support import conv_reference, mistakes, places, reference, separable, windows_reference
from tests.support.cases import Case, assert_same_values, whole_numbers
from tests.support.conv_problems import Problem

# The problems, with their dtypes. "tiny" suits the simulator, and "large" reaches vectors and threads.
# "plain" leaves every option at its default. On a GPU, "unaligned" has channels first and an odd count of
# them, so that a convolution needs memory besides its result; "aligned" needs none.
_PLAIN = Problem("NCHW", (5, 6), (3, 3), 4, 6, batch=2), "float32"
_COLUMN_SIZES = {
    "plain": _PLAIN,
    "tiny": (Problem("NCHW", (2, 3), (2, 2), 2, padding=((1, 0), 0)), "float32"),
    "usual": (Problem("NCHW", (3, 4), (2, 2), 2, batch=2, padding=((1, 0), 0)), "float32"),
    "large": (Problem("NCHW", (90, 131), (2, 2), 3, batch=2, padding=((1, 0), 0)), "float32"),
    "unaligned": (Problem("NCHW", (17, 20), (3, 3), 3, batch=2, padding=1), "float32"),
    "aligned": (Problem("NCHW", (17, 20), (3, 3), 3, batch=2, padding=1), "float32"),
}
_CONV_SIZES = {
    "plain": _PLAIN,
    "tiny": (Problem("NHWC", (2, 3), (2, 2), 2, 2, padding=(0, (1, 0))), "float32"),
    "usual": (Problem("NHWC", (6, 9), (3, 2), 16, 17, batch=2, padding=1), "float32"),
    "large": (Problem("NHWC", (36, 49), (3, 2), 16, 17, batch=2, padding=1), "float32"),
    "unaligned": (Problem("NCHW", (17, 20), (3, 3), 17, 24, batch=2, stride=(1, 2), padding=1), "float16"),
    "aligned": (Problem("NHWC", (9, 10), (3, 3), 32, 16, batch=2, padding=1), "float16"),
}
_DEFAULTS = {
    "layout": "NCHW", "weight_layout": None, "stride": 1, "padding": 0, "dilation": 1, "groups": 1,
    "pad_mode": "constant", "flip": False, "order": None,
}  # fmt: skip


@dataclasses.dataclass(frozen=True)
class Operation:
    function: Callable  # takes every argument by name
    reference: Callable  # the same, and returns the exact result
    arguments: Callable  # from a problem: the shape of each array, the first one leading, and the options
    sizes: dict
    mistakes: list  # as in `tests.support.mistakes`
    form: Callable = lambda problem: problem  # turns a problem into one that takes this row's route
    lazy: bool = False  # whether the first array may be Dask's
    differentiable: bool = True
    kept: tuple = ()  # arrays that are copied once, and serve many calls
    anywhere: tuple = ()  # arrays that need not be on the first one's device
    accumulates: bool = False  # whether the result is added to `out`


class Call:
    """One operation on one problem. The values are whole numbers, so every backend's result is exact."""

    def __init__(self, rng, operation, size, rounds=2, **changes):
        problem, self.dtype = operation.sizes[size]
        self.operation, self._rng, self._rounds = operation, rng, rounds
        self.shapes, self._options = operation.arguments(
            dataclasses.replace(operation.form(problem), **changes)
        )
        self.first = next(iter(self.shapes))
        self._kept = {name: self._values(name) for name in operation.kept}

    def _values(self, name):
        return whole_numbers(self._rng, self.shapes[name], self.dtype)

    @property
    def places(self):
        return self._options.get("at")

    def draw(self):
        """New values for the arrays, by name."""
        return {name: self._kept[name] if name in self._kept else self._values(name) for name in self.shapes}

    def twice(self, put=lambda values: values):
        """Yields the arrays, each through `put`, and their result. Round two meets the first's caches."""
        kept = {name: put(values) for name, values in self._kept.items()}
        for _ in range(self._rounds):
            values = self.draw()
            yield (
                {name: kept[name] if name in kept else put(values[name]) for name in values},
                self.expected(values),
            )

    def expected(self, values):
        return self.operation.reference(**values, **self._options).astype(self.dtype)

    def expected_in(self, start, expected):
        """What an `out` holds after the call, if it held `start` before."""
        return start + expected if self.operation.accumulates else expected

    def __call__(self, arrays, **changes):
        options = {name: value for name, value in self._options.items() if _DEFAULTS.get(name, ...) != value}
        if self._options.get("weight_layout"):
            options["layout"] = self._options["layout"]  # no default goes with it
        if self.operation.accumulates and changes.get("out") is not None:
            options["accumulate"] = True
        return self.operation.function(**arrays | options | changes)

    def check(self, **changes):
        """A call on NumPy's arrays gives the reference's result."""
        for arrays, expected in self.twice():
            assert_same_values(self(arrays, **changes), expected)


def _column_case(problem):
    return Case(problem.image_shape, problem.kernel, problem.layout, padding=problem.padding)


def _im2col_arguments(problem):
    return {"image": problem.image_shape}, _column_case(problem).options


def _col2im_arguments(problem):
    case = _column_case(problem)
    return {"cols": case.cols_shape}, case.options | {"image_shape": case.shape}


def _weighted_col2im_arguments(problem):
    shapes, options = _col2im_arguments(problem)
    return shapes | {"weights": problem.kernel}, options


def _windows_grad_arguments(problem):
    geometry = {"kernel_size": problem.kernel, "layout": problem.layout, "padding": problem.padding}
    windows = windows_reference.Windows(problem.image_shape, **geometry)
    return {"grad": windows.shape, "image": problem.image_shape}, geometry | {"reduce": "max"}


def _reduce_arguments(problem):
    shapes, options = _windows_grad_arguments(problem)
    return {"image": shapes["image"]}, options


def _map_arguments(problem):
    shapes, options = _windows_grad_arguments(problem)
    del options["reduce"]
    return {"image": shapes["image"], "operands": shapes["grad"]}, options


def _separable_arguments(problem):
    return {"image": problem.image_shape, "weights": (2,)}, {
        "layout": problem.layout,
        "padding": problem.padding,
    }


def _along_both_axes(function):
    return lambda weights, layout="NCHW", **arguments: function(
        weights=(weights, weights), layout=layout, **arguments
    )


def top_above(window, floor):
    return window.max() - floor


def _map_with_operand(image, operands, **arguments):
    return numcol.map_windows(top_above, image, operands=(operands,), **arguments)


def _reference_of_map(operands, **arguments):
    return windows_reference.reduce_windows(reduce="max", pad_value=0, **arguments) - operands


def _with_one_kernel_size(function):
    """A square window goes in as one integer, which a cache might confuse with an equal float."""

    def call(kernel_size, **arguments):
        return function(kernel_size=3 if kernel_size == (3, 3) else kernel_size, **arguments)

    return call


def _conv_arguments(name, *array_names):
    def arguments(problem):
        shapes = *problem.factor_shapes(name), problem.bias_shape(name), problem.result_shape
        return dict(zip(array_names, shapes, strict=False)), problem.keywords(name)

    return arguments


def add_residual(value, residual):
    return value + residual


def _conv_with_residual(operands, **arguments):
    return numcol.conv(operands=(operands,), epilogue=add_residual, **arguments)


def _reference_with_residual(operands, **arguments):
    return conv_reference.conv(**arguments) + operands


class _ThroughLayer:
    """Calls a `Conv`, and the same one again while its weight, its bias and its options stay the same."""

    def __init__(self, **fixed):
        self._fixed, self._key = fixed, None

    def __call__(self, image, weight, bias, out=None, **options):
        operands = [options.pop("operands")] if self._fixed else []
        key = id(weight), id(bias), repr(options)
        if key != self._key:
            self._layer = numcol.Conv(weight, bias, **self._fixed | options)
            self._key, self._alive = key, (weight, bias)
        return self._layer(image, *operands, out=out)


def _reflected(problem):
    """A transposed convolution must then add its padding back onto the pixels."""
    return dataclasses.replace(problem, pad_mode="reflect", padding=problem.padding or 1)


def _long_strided(problem):
    """The windows are so far apart that a transposed convolution multiplies first, and col2im adds up."""
    return dataclasses.replace(problem, stride=6, padding=2, pad_mode="reflect")


def _one_filter(problem):
    """The same filter for every channel: its gradient is the sum of the channels' gradients."""
    return dataclasses.replace(problem, groups=problem.channels, channels=1, filters=1, weight_layout="HW")


def _columns_row(name, arguments, own_mistakes, **fields):
    function, exact = _with_one_kernel_size(getattr(numcol, name)), getattr(reference, f"fast_{name}")
    return Operation(
        function, exact, arguments, _COLUMN_SIZES, mistakes.COLUMNS + own_mistakes, lazy=True, **fields
    )


def _places_row(name, arguments, own_mistakes, **fields):
    def with_places(problem):
        shapes, options = arguments(problem)
        at = [[index % problem.size[0] - 1, index % 3] for index in range(max(problem.size) // 2 + 1)]
        options = {key: options[key] for key in options.keys() & {"kernel_size", "layout", "image_shape"}}
        form = places.Arrangement(problem.image_shape, problem.kernel, at=at, layout=problem.layout)
        return shapes | {"cols": form.cols_shape} if "cols" in shapes else shapes, options | {"at": at}

    function, exact = _with_one_kernel_size(getattr(numcol, name)), getattr(places, name)
    return Operation(function, exact, with_places, _COLUMN_SIZES, own_mistakes, **fields)


def _conv_row(name, array_names, own_mistakes, **fields):
    fields = {"function": getattr(numcol, name), "reference": getattr(conv_reference, name), **fields}
    arguments = _conv_arguments(name, *array_names.split())
    return Operation(
        arguments=arguments, sizes=_CONV_SIZES, mistakes=mistakes.CONVOLUTIONS + own_mistakes, **fields
    )


_LAYER = {"kept": ("weight", "bias"), "lazy": True, "differentiable": False}
_RESIDUAL = {"reference": _reference_with_residual, "lazy": True, "differentiable": False}

OPERATIONS = {
    "im2col": _columns_row("im2col", _im2col_arguments, mistakes.IM2COL),
    "col2im": _columns_row("col2im", _col2im_arguments, mistakes.COL2IM),
    "col2im-accumulating": _columns_row("col2im", _col2im_arguments, [], accumulates=True),
    "col2im-weighted": _columns_row("col2im", _weighted_col2im_arguments, [], anywhere=("weights",)),
    "im2col-at": _places_row("im2col", _im2col_arguments, mistakes.IM2COL),
    "col2im-at": _places_row(
        "col2im", _weighted_col2im_arguments, [], anywhere=("weights",), accumulates=True
    ),
    "reduce_windows": Operation(
        _with_one_kernel_size(numcol.reduce_windows),
        windows_reference.reduce_windows,
        _reduce_arguments,
        _COLUMN_SIZES,
        mistakes.WINDOWS,
        lazy=True,
    ),
    "map_windows": Operation(
        _with_one_kernel_size(_map_with_operand),
        _reference_of_map,
        _map_arguments,
        _COLUMN_SIZES,
        mistakes.WINDOWS + mistakes.IM2COL,
        lazy=True,
        differentiable=False,
    ),
    "reduce_windows_grad": Operation(
        _with_one_kernel_size(numcol.reduce_windows_grad),
        windows_reference.reduce_windows_grad,
        _windows_grad_arguments,
        _COLUMN_SIZES,
        mistakes.WINDOWS,
        lazy=True,
    ),
    "conv_separable": Operation(
        _along_both_axes(numcol.conv_separable),
        _along_both_axes(separable.conv_separable),
        _separable_arguments,
        _COLUMN_SIZES,
        mistakes.SEPARABLE,
        lazy=True,
        anywhere=("weights",),
    ),
    "conv": _conv_row("conv", "image weight bias", mistakes.FORWARD + mistakes.OPERANDS, lazy=True),
    "conv-residual": _conv_row(
        "conv", "image weight bias operands", [], function=_conv_with_residual, **_RESIDUAL
    ),
    "Conv": _conv_row("conv", "image weight bias", mistakes.FORWARD, function=_ThroughLayer(), **_LAYER),
    "Conv-residual": _conv_row(
        "conv",
        "image weight bias operands",
        [],
        function=_ThroughLayer(epilogue=add_residual),
        **_LAYER | _RESIDUAL,
    ),
    "conv_transpose": _conv_row(
        "conv_transpose", "image weight bias", mistakes.TRANSPOSE + mistakes.OPERANDS
    ),
    "conv_transpose-reflect": _conv_row("conv_transpose", "image weight bias", [], form=_reflected),
    "conv_transpose-long_stride": _conv_row("conv_transpose", "image weight", [], form=_long_strided),
    "conv_grad_image": _conv_row("conv_grad_image", "grad weight", mistakes.GRAD_IMAGE),
    "conv_grad_image-reflect": _conv_row("conv_grad_image", "grad weight", [], form=_reflected),
    "conv_grad_weight": _conv_row("conv_grad_weight", "grad image", mistakes.GRAD_WEIGHT),
    "conv_grad_weight-one_filter": _conv_row("conv_grad_weight", "grad image", [], form=_one_filter),
}
