"""What an operation declares. The dispatcher, PyTorch's and JAX's rules and Dask's graphs follow from it.

An operation is a subclass of `Operation`, and an instance is a call of it that has passed the checks. Its
spec, shape rule, plan and algorithm make it run on every backend and on every library's arrays. Its adjoint
makes it differentiable, and its halo makes it lazy.
"""

from collections.abc import Callable, Hashable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, ClassVar, NamedTuple, Protocol

import numpy as np

from numcol.core.arguments import recent
from numcol.core.window import Shape, WindowDim
from numcol.jit import epilogue
from numcol.jit.epilogue import snapshot
from numcol.ops.halo import Halo, Region
from numcol.ops.program import Program
from numcol.ops.stacking import NEW_AXIS, Stacked

OPERATIONS: dict[str, type["Operation"]] = {}


class Compiler(Protocol):
    """Takes an operation's class and a plan of it to the backend in force."""

    @property
    def is_gpu(self) -> bool: ...

    def __call__(self, kind: type["Operation"], plan: Any, /) -> Program: ...


class Typed(NamedTuple):
    """What the shape rule knows of an input."""

    shape: Shape
    dtype: Any  # of a Python number, its class: that adapts to the arrays, as in NumPy
    scalar: bool = False  # a number, which a program finds in host memory whatever the backend


class Placed(NamedTuple):
    """What a plan knows of an array besides."""

    strides: Shape  # in bytes
    alignment: int = 16  # divides its address; at most 16


@dataclass(frozen=True)
class UserFunction:
    """A user's function in a spec. It is compared by a snapshot of its code and of what it captures."""

    snapshot: Any
    function: Callable[..., Any] = field(compare=False)

    @classmethod
    def of(cls, function: Callable[..., Any]) -> "UserFunction":
        return cls(epilogue.take(function), function)

    @staticmethod
    def whole(function: Callable[..., Any]) -> Any:
        """The snapshot, with the values of all its numbers."""
        return snapshot.take(function)


class Namespace(Protocol):
    """The `xp` of a library that differentiates: PyTorch's plain functions, such as `where`, and these."""

    def __getattr__(self, name: str) -> Any: ...

    def apply(self, kind: type["Operation"], spec: Any, *inputs: Any) -> Any:
        """A call whose derivatives are the operation's `adjoint` and `tangent`, all in one dtype."""

    def opaque(self, kind: type["Operation"], spec: Any, dtype: np.dtype, *inputs: Any) -> Any:
        """A call that has no derivative."""

    def astype(self, array: Any, dtype: np.dtype) -> Any: ...

    def stop_gradient(self, array: Any) -> Any: ...

    def placed(self, values: Any, dtype: np.dtype, like: Any) -> Any:
        """An array of NumPy's or of its own, on the device of `like`."""

    def placeholder(self, shape: Shape, like: Any) -> Any:
        """For an input that is `unread`."""

    def pad_to(self, array: Any, shape: Shape) -> Any:
        """With zeros after the end of each axis."""

    def activation(self, name: str, array: Any) -> Any: ...

    def padded_for(self, image: Any, padding: Any, layout: str, dims: Sequence[WindowDim]) -> Any:
        """The image, tied to its sizes if they went into its padding: a graph must then fail on others."""


class Operation:
    name: ClassVar[str]  # selects the backends' fast paths, and names PyTorch's operator
    # A NamedTuple of hashable options. Its fields without a default are the operator's arguments.
    Spec: ClassVar[Any]
    # Fields with a default that are the operator's last arguments, so that a graph saved without them loads.
    keywords: ClassVar[tuple[str, ...]] = ()
    arrays: ClassVar[tuple[str, ...]]  # the names of its inputs
    optional: ClassVar[tuple[str, ...]] = ()  # of those that follow, and may be a number or None
    on_host: ClassVar[str | None] = None  # of one more that only `constant` reads; else any are operands
    linear: ClassVar[bool] = False  # in each of `arrays`, to which `optional` is added
    small_weights: ClassVar[bool] = False  # then its second array may be on any device
    has_places: ClassVar[bool] = False  # then its second array holds indices, and may be on any device
    instead: ClassVar[str] = ""  # for a call without a derivative: what does have one

    shape: Shape  # of the result
    dtype: np.dtype
    accumulates = False  # whether it adds to what `out` holds
    may_fail = False  # while it runs: `out` is then filled through a copy, so an error leaves it as it was
    results: Sequence[Any] = ()  # if it has several, the spec for each: the call then returns a tuple
    unread: Sequence[int] = ()  # the inputs of which only the shape and dtype matter
    flops = 0  # floating-point operations, as PyTorch counts them

    def __init_subclass__(cls) -> None:
        if "Spec" in vars(cls):
            OPERATIONS[cls.name] = cls

    def __init__(self, spec: Any, inputs: Sequence[Any], dtype: np.dtype | None) -> None:
        """`inputs` has a `Typed` for each, or None. `dtype` is the argument, or that of `out`."""
        self.spec, self.inputs = spec, inputs
        self.shape, self.dtype = self.shape_rule(dtype)

    @classmethod
    def input_name(cls, index: int) -> str:
        names = cls.arrays + cls.optional
        return names[index] if index < len(names) else cls.on_host or f"operands[{index - len(names)}]"

    def shape_rule(self, dtype: np.dtype | None) -> tuple[Shape, np.dtype]:
        """The result's shape and dtype. It makes every check of `spec` and `inputs`. Sizes may be symbols."""
        raise NotImplementedError

    def plan(self, placed: Sequence[Placed]) -> Hashable:
        """All that a backend learns of a call. `placed` has the inputs but None, and then the result."""
        raise NotImplementedError

    @staticmethod
    def algorithm(plan: Any) -> Any:
        """The plain loops, as an `ops.algorithm.Algorithm`. They run wherever no fast path takes the plan."""
        raise NotImplementedError

    @staticmethod
    def adjoint(xp: Namespace, spec: Any, grad: Any, inputs: Sequence[Any], needed: Sequence[bool]) -> Any:
        """The gradient of each input."""
        raise NotImplementedError

    def halo(self) -> Halo:
        """Which part of the inputs each part of the result needs. Without it, Dask arrays are refused."""
        raise NotImplementedError

    # The rest have defaults that serve most operations.

    def program(self, compile: Compiler, placed: Sequence[Placed]) -> Program:
        """An operation of several steps chains the programs of several plans."""
        return compile(type(self), self.plan(placed))

    def constant(self, given: np.ndarray | None) -> np.ndarray | None:
        """A small table, from the input `on_host`. Its address follows those of the inputs."""
        return None

    def number(self, index: int, value: Any) -> np.ndarray:
        """An input that is a number, as the program reads it."""
        return np.array(value)

    def captured(self, spec: Any) -> Sequence[np.ndarray]:
        """Numbers that differ between equal specs. They follow the inputs."""
        return ()

    def revised(self, spec: Any) -> Any:
        """Where the checks have replaced `self.spec`, what replaces another spec that was equal to it."""
        raise NotImplementedError

    @property
    def has_derivative(self) -> bool:
        return type(self).adjoint is not Operation.adjoint

    def differentiable(self, xp: Namespace, *inputs: Any) -> Any:
        """The call, in terms of `xp`."""
        inputs = tuple(each if each is None else xp.astype(each, self.dtype) for each in inputs)
        return xp.apply(type(self), self.spec, *inputs)

    @classmethod
    def inputs_to_keep(cls, spec: Any) -> int:
        """How many of the first inputs the derivatives read. Of the others they get only the `shape`."""
        count = len(cls.arrays)
        return count * (count > 1) if cls.linear else count + len(cls.optional)

    @classmethod
    def tangent(cls, xp: Namespace, spec: Any, inputs: Sequence[Any], tangents: Sequence[Any]) -> Any:
        """The derivative in forward mode: of a linear operation, by the product rule. A tangent of zeros may
        be None, unless all are."""
        if not cls.linear:
            raise NotImplementedError(f"{cls.name} has no derivative in forward mode")
        count, terms = len(cls.arrays), []
        if any(each is not None for each in (tangents[0], *tangents[count:])):
            first = xp.zeros_like(inputs[0]) if tangents[0] is None else tangents[0]
            terms.append(xp.apply(cls, cls.linear_part(spec, 0), first, *inputs[1:count], *tangents[count:]))
        for at in range(1, count):
            if tangents[at] is not None:
                factors = *inputs[:at], tangents[at], *inputs[at + 1 : count]
                terms.append(xp.apply(cls, cls.linear_part(spec, at), *factors, *[None] * len(cls.optional)))
        return sum(terms[1:], terms[0])

    @classmethod
    def linear_part(cls, spec: Any, index: int) -> Any:
        """The spec for a change in one input: without what is constant in that input, such as a pad value."""
        return spec

    def stacked(self, count: int, varying: Sequence[bool]) -> Stacked | None:
        """For `vmap`, `count` such calls as one. `varying` tells the inputs that differ between them.
        With None, the calls are made one by one."""
        return None

    def operand_axes_for(self, axis: int, varying: Sequence[bool], start: int) -> list[int | None]:
        """For `stacked`: the inputs from `start` on join as the result does, unless they broadcast there."""
        axes: list[int | None] = []
        for given, varies in zip(self.inputs[start:], varying[start:], strict=True):
            shape = (1,) * (len(self.shape) - len(given.shape)) + given.shape
            axes.append(axis if varies or (axis != NEW_AXIS and shape[axis] != 1) else None)
        return axes

    @staticmethod
    def block_spec(spec: Any, shape: Shape, regions: Mapping[Any, Region]) -> Any:
        """The spec for one block, from that of the halo. `shape` is that of the block's result."""
        return spec


def broadcast_axes(name: str, shape: Shape, result: Shape) -> tuple[int | None, ...]:
    """For each axis of the result, the operand's axis along it, if it has one."""
    extra = len(result) - len(shape)
    if extra < 0 or any(size not in (1, full) for size, full in zip(shape, result[extra:], strict=True)):
        raise ValueError(f"{name} must broadcast to the result's shape {result}; got shape {shape}")
    return (None,) * extra + tuple(None if size == 1 else axis for axis, size in enumerate(shape))


@recent
def checked(kind: type[Operation], spec: Any, inputs: tuple[Any, ...], dtype: np.dtype | None) -> Operation:
    """`inputs` has the fields of each `Typed`, since plain tuples are quicker to make."""
    return kind(spec, [each and Typed._make(each) for each in inputs], dtype)
