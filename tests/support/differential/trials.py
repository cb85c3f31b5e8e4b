"""What a family holds fixed, since kernels are compiled for it, and how it draws and tries geometries.

`attempt` calls numcol before the reference, so a geometry that is declined costs little.
"""

import dataclasses
import math

import numpy as np

import numcol
from tests.support import cases, conv_checks, conv_problems, conv_reference, reference
from tests.support.cases import PADDING_NAMES, pick
from tests.support.conv_problems import Problem, random_values
from tests.support.cpu.columns import usual_case

_COUNTS = (1, 2, 3, 4, 8, 9, 16, 17, 24, 32, 32, 48, 64, 64, 65, 96, 128, 160, 256)


def _near(rng, size):
    return max(1, pick(rng, [size, size + int(rng.integers(-3, 4)), round(size * 3 ** rng.uniform(-1, 1))]))


def _repadded(rng, geometry, sizes, kernel):
    """Perhaps another padding, and sizes that the window fits with it."""
    padding, rank = geometry.padding, len(kernel)
    if rng.random() < 0.5:
        pairs = rng.choice([0, 0, 1, 1, 1, 2, 3, 9], (rank, 2)).tolist()
        padding = pick(rng, [pick(rng, PADDING_NAMES), tuple(map(tuple, pairs)), 0, 1])
    if isinstance(padding, str) and padding != "valid":
        return padding, tuple(sizes)
    steps = (conv_reference.per_axis(value, rank) for value in (geometry.dilation, padding))
    return padding, tuple(
        max(size, dilation * (taps - 1) + 1 - sum(reference.pads(size, taps, 1, dilation, pad)))
        for size, taps, dilation, pad in zip(sizes, kernel, *steps, strict=True)
    )


class _Columns:
    @staticmethod
    def most(simulated):
        return 600 if simulated else 300_000

    @staticmethod
    def cost(case):
        return max(math.prod(case.shape), math.prod(case.cols_shape))

    @staticmethod
    def draw(rng, most):
        return usual_case(rng) if rng.random() < 0.4 else cases.draw(rng, most, pick(rng, [0, most // 100]))

    @staticmethod
    def vary(rng, case):
        sizes = {letter: _near(rng, size) for letter, size in zip(case.layout, case.shape, strict=True)}
        spatial = conv_reference.spatial_letters(case.layout)
        padding, fitting = _repadded(rng, case, [sizes[letter] for letter in spatial], case.kernel_size)
        sizes.update(zip(spatial, fitting, strict=True))
        return dataclasses.replace(
            case, shape=tuple(sizes.values()), padding=padding, flip=rng.random() < 0.2
        )


@dataclasses.dataclass
class Im2col(_Columns):
    operation: str
    dtype: str = "float32"

    def shuffle(self, rng):
        self.dtype = pick(rng, ["uint8", "float16", "float32", "float32", "int64", "complex128"])

    def attempt(self, rng, case, arena, backend):
        image = cases.random_bits(rng, case.shape, self.dtype)
        options = case.options | {"pad_value": pick(rng, [0, 3])}
        out = arena.out(case.cols_shape, self.dtype)
        result = numcol.im2col(arena.place(image), **options, out=out, backend=backend)
        cases.assert_same_bits(arena.settle(result), reference.fast_im2col(image, **options))


@dataclasses.dataclass
class Col2im(_Columns):
    operation: str
    dtype: str = "float32"
    result: str = "float32"
    reduce: str = "sum"
    weighted: bool = False
    accumulate: bool = False

    def shuffle(self, rng):
        self.dtype = pick(
            rng, ["float32"] * 3 + ["float16", "bfloat16", "float64", "uint8", "int32", "complex64"]
        )
        kind = np.dtype(self.dtype).kind
        self.reduce = pick(rng, ["sum", "sum", "sum", "mean", *["max", "min"] * (kind != "c")])
        self.weighted = self.reduce in ("sum", "mean") and rng.random() < 0.3
        self.accumulate = rng.random() < 0.2
        divides = kind in "iu" and (self.weighted or self.reduce == "mean")  # and a tie might go either way
        self.result = "float32" if divides or (kind != "c" and rng.random() < 0.2) else self.dtype

    def attempt(self, rng, case, arena, backend):
        cols = cases.whole_numbers(rng, case.cols_shape, self.dtype)
        start = cases.whole_numbers(rng, case.shape, self.result)
        weights = rng.integers(0, 4, case.kernel_size) if self.weighted else None
        options = case.options | {"reduce": self.reduce, "weights": weights, "fill_value": pick(rng, [0, 7])}
        out = arena.place(start, True) if self.accumulate else arena.out(case.shape, self.result)
        result = numcol.col2im(
            arena.place(cols), case.shape, **options, dtype=self.result, out=out, accumulate=self.accumulate,
            backend=backend,
        )  # fmt: skip
        exact = reference.fast_col2im(cols, case.shape, **options)
        expected = reference.rounded(exact + start.astype(exact.dtype) * self.accumulate, self.result)
        cases.assert_same_values(arena.settle(result), expected, roundings=2 * (self.reduce == "mean"))


def _rectified_sum(value, residual):
    return max(value + residual, 0)


# Of the first factor, the second and the result, and the compute_dtype.
_ARITHMETIC = [
    *[("float32", "float32", "float32", None)] * 5,
    *[("float16", "float16", "float16", None)] * 5,
    ("bfloat16", "bfloat16", "bfloat16", None),
    ("float16", "float32", "float32", None),
    ("float32", "float32", "float32", "tf32"),
    ("float32", "float32", "float16", "bfloat16"),
    ("float16", "float16", "float32", "float8_e4m3fn"),
    ("float64", "float64", "float64", None),
    ("complex64", "complex64", "complex64", None),
    ("int8", "int8", "int32", None),
    ("uint8", "int8", "int32", None),
]


@dataclasses.dataclass
class Convolution:
    operation: str
    arithmetic: tuple = _ARITHMETIC[0]
    biased: bool = False
    epilogue: object = None

    def shuffle(self, rng):
        self.arithmetic = pick(rng, _ARITHMETIC)
        if self.operation in ("conv", "conv_transpose"):
            self.biased = rng.random() < 0.6
            real = "float" in self.arithmetic[2]
            self.epilogue = pick(rng, [None, "relu", "relu", _rectified_sum]) if real else None

    @staticmethod
    def most(simulated):
        return 800 if simulated else 8_000_000

    @staticmethod
    def cost(problem):
        """The reference takes longer over an element than over a product."""
        shapes = problem.image_shape, problem.weight_shape, problem.result_shape
        return max(problem.work, problem.work > 10_000 and 40 * max(map(math.prod, shapes)))

    @staticmethod
    def draw(rng, most):
        """Anything at all, or a layer as in a network."""
        if most < 10_000 or rng.random() < 0.35:
            return conv_problems.draw(rng, min(most, 300_000), pick(rng, [0, 200]))
        rank, groups = pick(rng, [1, 2, 2, 2, 2, 3]), pick(rng, [1, 1, 1, 1, 1, 2, 3, 16, 19, 32, 96])
        counts = _COUNTS if groups < 16 else (1, 1, 1, 1, 2, 4, 8)
        return Problem(
            pick(rng, ["NC{}", "N{}C", "N{}C"]).format("DHW"[-rank:]),
            tuple(rng.integers(1, [0, 300, 32, 10][rank], rank).tolist()),
            (pick(rng, [1, 1, 2, 3, 3, 3, 3, 5, 7]),) * rank,
            pick(rng, counts), pick(rng, counts), pick(rng, [1, 1, 2, 3]), groups,
            stride=pick(rng, [1, 1, 1, 2]),
            padding=pick(rng, ["same", "same", "same_lower", "full", "cover"]),
            dilation=pick(rng, [1, 1, 1, 1, 2]),
            pad_mode=cases.draw_pad_mode(rng, rank, 12),
            pad_value=pick(rng.spawn(1)[0], [0] * 7 + [3]),
        )  # fmt: skip

    @staticmethod
    def vary(rng, problem):
        sizes = [_near(rng, size) for size in problem.size]
        padding, size = _repadded(rng, problem, sizes, problem.kernel)
        counts = {  # one that is 1 may have no axis
            field: pick(rng, [count, count, _near(rng, count), 2 * count, count // 2])
            for field in ("batch", "groups", "channels", "filters")
            if (count := getattr(problem, field)) > 1
        }
        return dataclasses.replace(problem, size=size, padding=padding, flip=rng.random() < 0.2, **counts)

    def attempt(self, rng, problem, arena, backend):
        operation, (first, second, result, compute_dtype) = self.operation, self.arithmetic
        values = list(problem.factors(rng, operation, first, second))
        if self.biased:
            values.append(random_values(rng, problem.bias_shape(operation), result))
        keywords = problem.keywords(operation) | {"compute_dtype": compute_dtype}
        shape, fastmath = self._result_shape(problem), backend == "cpu" and rng.random() < 0.4
        residuals = [random_values(rng, shape, result)] * callable(self.epilogue)

        options = keywords | {"dtype": result, "fastmath": fastmath, "backend": backend}
        options |= {"epilogue": self.epilogue} if self.epilogue else {}
        inputs, operands = ([arena.place(array) for array in arrays] for arrays in (values, residuals))
        out = arena.out(shape, result)
        if operation == "conv" and rng.random() < 0.4:
            layer = numcol.Conv(*inputs[1:], **options)
            if backend != "simulator":  # so that the call that counts finds the weights packed
                layer(inputs[0], *operands, out=arena.out(shape, result))
            found = layer(inputs[0], *operands, out=out)
        else:
            options |= {"operands": operands} if operands else {}
            found = getattr(numcol, operation)(*inputs, out=out, **options)

        exact, slack = conv_checks.expect(operation, *values, on_gpu=backend == "cuda", **keywords)
        if fastmath and exact.dtype.kind == "f":
            slack = slack + 5e-5 * np.abs(exact).max(initial=0)
        for residual in residuals:
            exact = exact + residual.astype(np.float64)
            slack = slack + np.finfo(np.float32).eps * np.abs(exact)
        conv_checks.assert_close(arena.settle(found), np.maximum(exact, 0) if self.epilogue else exact, slack)

    def _result_shape(self, problem):
        if self.operation == "conv_transpose":
            shapes = problem.factor_shapes(self.operation)
            return conv_reference.transposed_shape(*shapes, **problem.keywords(self.operation))
        shapes = {"conv": problem.result_shape, "conv_grad_image": problem.image_shape}
        return shapes.get(self.operation, problem.weight_shape)


def family(operation):
    """In float32 and with no options, until it is shuffled."""
    return {"im2col": Im2col, "col2im": Col2im}.get(operation, Convolution)(operation)
