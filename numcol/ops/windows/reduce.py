"""reduce_windows, declared."""

import math
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from numcol.core import dtypes, indexmath
from numcol.core.arguments import Number
from numcol.core.errors import check_choice
from numcol.core.indexmath import CONSTANT
from numcol.core.window import Shape, Steps, explicit_window
from numcol.ops.halo import Halo, Region
from numcol.ops.operation import Compiler, Placed
from numcol.ops.program import IMAGE, RESULT, WEIGHT, Chain, Program
from numcol.ops.windows.base import PackedFootprint, Sliding, pad_bytes
from numcol.ops.windows.derivatives import Differentiated
from numcol.ops.windows.footprint import Footprint
from numcol.ops.windows.plan import PLAIN, WindowsPlan
from numcol.ops.windows.statistic import TAP, VALUE, Frame, Slide, Statistic

REDUCTIONS = "sum", "mean", "var", "std", "min", "max", "median", "quantile"
_GPU_VECTOR = 16  # windows, at most
_LEAST_SPLIT_ROW = 24  # windows: the pieces of a shorter row would leave most lanes idle
_LEAST_TRIMMED = 1 << 12  # taps. A trimmed window is compiled for each size of image
_LEAST_INTERIOR = 1 << 15  # windows, for which a kernel of their own pays


class ReduceSpec(NamedTuple):
    sliding: Sliding
    reduce: str
    pad_value: Number | None
    footprint: PackedFootprint
    skipna: bool
    min_count: int
    # These two are for PyTorch's pools.
    margins: Steps  # for each axis, or none: without a pad_value, this much padding on each side counts as 0
    last_nan: bool  # of several NaNs the last wins, not the first
    q: float = 0.5
    ddof: float = 0
    output: str = VALUE
    frames: tuple[Frame, ...] | None = None  # if the image is a block of a larger one
    nth: int | None = None  # for a quantile of taps that all count: the rank to select, in place of q


def _default_dtype(reduce: str, image: np.dtype) -> np.dtype:
    if reduce in ("var", "std"):
        return dtypes.real_part(dtypes.default_result(image, "mean", False))
    return dtypes.default_result(image, reduce, False) if reduce in ("sum", "mean") else image


def _neutral(reduce: str, dtype: np.dtype) -> bytes | None:
    """The pad value that leaves a reduction as it is, if there is one."""
    if reduce == "sum":
        return bytes(dtype.itemsize)
    is_float8 = dtype.itemsize == 1 and dtypes.is_float(dtype)  # which may lack infinity
    if reduce not in ("min", "max") or is_float8:
        return None
    ends = (-math.inf, math.inf) if dtypes.is_float(dtype) else dtypes.integer_range(dtype)
    return np.array(ends[reduce == "min"], dtype).tobytes()


class ReduceWindows(Differentiated):
    name, Spec, arrays = "reduce_windows", ReduceSpec, ("image",)

    def shape_rule(self, dtype: np.dtype | None) -> tuple[Shape, np.dtype]:
        (image,), spec = self.inputs, self.spec
        check_choice("reduce", spec.reduce, REDUCTIONS)
        dtypes.check_summable("image", image.dtype)
        shape = self.lay_out(image.shape)
        if spec.footprint and spec.footprint[0] != self.kernel:
            raise ValueError(f"footprint must have the window's shape {self.kernel}; got {spec.footprint[0]}")
        self.footprint = Footprint(self.kernel, spec.footprint and spec.footprint[1])
        self.pad = pad_bytes(spec.pad_value or 0, image.dtype)
        dtype = _default_dtype(spec.reduce, image.dtype) if dtype is None else dtype
        dtypes.check_summable("the result (dtype or out)", dtype)
        if dtypes.is_complex(image.dtype) and spec.reduce in REDUCTIONS[4:]:
            raise TypeError(
                f"reduce={spec.reduce!r} needs a real image, since complex numbers have no order; "
                f"got {image.dtype}"
            )
        if dtypes.is_complex(image.dtype) and spec.reduce in ("sum", "mean") and not dtypes.is_complex(dtype):
            raise TypeError(f"dtype, or out's, must be complex for a {image.dtype} image; got {dtype}")
        return shape, dtype

    def constant(self, given: np.ndarray | None) -> np.ndarray | None:
        return self.footprint.table

    @property
    def frames(self) -> Sequence[Frame]:
        margins = zip(self.dims, self.spec.margins or [0] * len(self.dims), strict=True)
        whole = [(margin - dim.before, dim.size + 2 * margin) for dim, margin in margins]
        return [*map(Frame._make, self.spec.frames or whole)]

    def interior(self) -> list[range]:
        """Along each axis, the windows that have no tap in padding that does not count."""
        return [
            range(
                *indexmath.steps_within(
                    first, dim.stride, 0, size - dim.dilation * (dim.kernel - 1), dim.windows
                )
            )
            if border == CONSTANT and self.spec.pad_value is None
            else range(dim.windows)
            for dim, border, (first, size) in zip(self.dims, self.borders, self.frames, strict=True)
        ]

    def _neutral_pad(self) -> bytes | None:
        """One that can stand for padding that does not count, if every window has enough other taps."""
        spec, fewest = self.spec, 1
        for dim in self.dims:
            starts = -dim.before, (dim.windows - 1) * dim.stride - dim.before
            fewest *= min(
                len(range(*indexmath.steps_within(at, dim.dilation, 0, dim.size, dim.kernel)))
                for at in starts
            )
            fewest *= dim.dilation <= dim.size
        simple = not (spec.frames or spec.skipna or self.footprint.packed or spec.output != VALUE)
        enough = fewest >= max(spec.min_count, 1) and spec.pad_value is None
        return _neutral(spec.reduce, self.inputs[0].dtype) if simple and enough else None

    def plan(self, placed: Sequence[Placed], part: int = 0) -> WindowsPlan:
        spec, image, neutral = self.spec, self.inputs[0].dtype, self._neutral_pad()
        slides = tuple(
            Slide(dim.stride, dim.dilation, border, neutral is None and len(inside) < dim.windows)
            for dim, border, inside in zip(self.dims, self.borders, self.interior(), strict=True)
        )
        longest = max(
            abs(first) + size + indexmath.reach(dim.windows, *dim[1:4])
            for dim, (first, size) in zip(self.dims, self.frames, strict=True)
        )
        statistic = Statistic(
            spec.reduce, dtypes.real_part(image), dtypes.real_part(self.dtype), self.footprint, slides,
            spec.skipna and not dtypes.is_integer(image), spec.min_count, spec.q, spec.ddof, spec.output,
            longest < 2**30, 1 + dtypes.is_complex(image), part, spec.last_nan, spec.nth,
        )  # fmt: skip
        return self.planned(
            placed, [neutral or self.pad], statistic, [n for frame in self.frames for n in frame], part
        )

    def _pieces(self, plan: WindowsPlan, is_gpu: bool) -> list[WindowsPlan]:
        """The interior of a large image needs no count of its taps, so it goes apart from the borders."""
        interior, statistic = self.interior(), plan.function
        if is_gpu and statistic.output != VALUE:  # masking a winner's taps costs less than further launches
            return [plan]
        if is_gpu and (at := plan.axes[-1].spatial) != PLAIN:  # so that the interior's stores are vectors
            start, stop = interior[at].start, interior[at].stop
            interior[at] = range(start + -start % _GPU_VECTOR, stop - stop % _GPU_VECTOR)
        if not is_gpu and plan.axes[-1].spatial != PLAIN and plan.axes[-1].windows < _LEAST_SPLIT_ROW:
            return [plan]
        inside = plan.windows * math.prod(map(len, interior)) // math.prod(dim.windows for dim in self.dims)
        if not statistic.counts_taps or statistic.skipna or inside < max(_LEAST_INTERIOR, plan.windows // 2):
            return [plan]
        unmasked = statistic._replace(
            slides=tuple(slide._replace(masked=False) for slide in statistic.slides)
        )
        pieces, box = [], [range(dim.windows) for dim in self.dims]
        for at in (axis.spatial for axis in plan.axes if axis.spatial != PLAIN):
            borders = range(interior[at].start), range(interior[at].stop, box[at].stop)
            pieces += [_part(plan, [*box[:at], border, *box[at + 1 :]]) for border in borders if border]
            box[at] = interior[at]
        return [_part(plan._replace(function=unmasked), box), *pieces]

    def _trimmed(self) -> ReduceSpec | None:
        """Without the taps that never reach the image, if they do not count and are most of the window."""
        spec, dims = self.spec, []
        if spec.pad_value is not None or spec.footprint or spec.margins or spec.frames or spec.output == TAP:
            return None
        for dim, border in zip(self.dims, self.borders, strict=True):
            low, high = dim.before - (dim.windows - 1) * dim.stride, dim.before + dim.size
            first, stop = indexmath.steps_within(0, dim.dilation, low, high, dim.kernel)
            before, after = dim.before - first * dim.dilation, dim.after - (dim.kernel - stop) * dim.dilation
            can_trim = border == CONSTANT and first < stop and min(before, after) >= 0
            dims.append(dim._replace(kernel=stop - first, before=before, after=after) if can_trim else dim)
        if self.footprint.taps < max(2 * math.prod(dim.kernel for dim in dims), _LEAST_TRIMMED):
            return None
        return spec._replace(sliding=Sliding(*explicit_window(dims), self.layout, spec.sliding.pad_mode))

    def program(self, compile: Compiler, placed: Sequence[Placed]) -> Program:
        if trimmed := self._trimmed():
            return ReduceWindows(trimmed, self.inputs, self.dtype).program(compile, placed)
        plans = [self.plan(placed, part) for part in range(1 + dtypes.is_complex(self.dtype))]
        programs, chain = (
            [compile(ReduceWindows, piece) for plan in plans for piece in self._pieces(plan, compile.is_gpu)],
            Chain(),
        )
        for program in programs:
            chain.add(program, (IMAGE, 0), (WEIGHT, 0), (RESULT, 0))
        return programs[0] if len(programs) == 1 else chain.program()

    @staticmethod
    def algorithm(plan: WindowsPlan) -> Any:
        from numcol.ops.windows import algorithm

        return algorithm.windows(plan)

    def halo(self) -> Halo:
        spec = self.spec._replace(frames=tuple(self.frames))
        return self.halo_with(spec, np.frombuffer(self.pad, self.inputs[0].dtype)[0], positioned=True)

    @staticmethod
    def block_spec(spec: Any, shape: Shape, regions: Mapping[Any, Region]) -> Any:
        frames = zip(spec.frames, regions.values(), strict=True)
        return spec._replace(
            frames=tuple(Frame(region.runs[0].start, frame.size) for frame, region in frames)
        )


def _part(plan: WindowsPlan, box: Sequence[range]) -> WindowsPlan:
    """For some windows along each of the window's axes."""
    axes, numbers, start = list(plan.axes), list(plan.numbers), plan.result.start
    for at, axis in enumerate(axes):
        if axis.spatial != PLAIN:
            windows = box[axis.spatial]
            axes[at] = axis._replace(before=axis.before - windows.start * axis.stride, windows=len(windows))
            numbers[2 * axis.spatial] += windows.start * axis.stride
            start += windows.start * plan.result.steps[at]
    return plan._replace(axes=tuple(axes), numbers=tuple(numbers), result=plan.result._replace(start=start))
