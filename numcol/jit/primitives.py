"""Primitives, which are like a compiler's intrinsics. Each has two bodies: LLVM code for the CPU and the GPU,
and a *twin* in plain Python, which the simulator runs.
"""

import functools
import hashlib
from collections.abc import Callable, Iterable
from types import SimpleNamespace
from typing import Any, TypeVar

from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.extending import lower_builtin, models, register_jitable, register_model

from numcol.internals.numba import declare_type

Function = TypeVar("Function", bound=Callable[..., Any])
Value = Any  # an LLVM value

I8, I16, I32, I64 = (ir.IntType(bits) for bits in (8, 16, 32, 64))


def declare(function: Any, typer: Callable[..., Any]) -> None:
    """Types calls of `function`. `typer` maps argument types, literals first, to (result, *parameters)."""
    declare_type(function, lambda *args: (found := typer(*args)) and found[0](*found[1:]))


def primitive(
    typer: Callable[..., Any], emit: Callable[..., Value], *only: Any
) -> Callable[[Function], Function]:
    """Has Numba compile the decorated function, the Python twin, as `emit(builder, *arguments)`.

    The code lands in the caller, so it adds no symbol that two cached kernels could disagree on. An operator
    is defined `only` for some types of arguments.
    """

    def register(twin: Function) -> Function:
        def lower(context: Any, builder: Any, sig: Any, args: list[Value]) -> Value:
            result = emit(builder, *args)
            return context.get_dummy_value() if sig.return_type == types.none else result

        declare(twin, typer)
        lower_builtin(twin, *only or [types.VarArg(types.Any)])(lower)
        return twin

    return register


def lower_type(numba_class: type, llvm_type: Callable[[Any], Any]) -> None:
    register_model(numba_class)(lambda manager, kind: models.PrimitiveModel(manager, kind, llvm_type(kind)))


def compiled_only(typer: Callable[..., Any], emit: Callable[..., Value]) -> Callable[..., Any]:
    """A primitive without a twin."""

    def missing(*arguments: Any) -> Any:
        raise NotImplementedError("this primitive exists only as compiled code")

    return primitive(typer, emit)(missing)


def typed(result: Any, *parameters: Any) -> Callable[..., Any]:
    """The typer of a primitive with one signature."""
    return lambda *args: (result, *parameters)


def rename(function: Function, *constants: object) -> Function:
    """Puts a closure's constants into its symbol. Numba leaves them out, and so two variants that were
    compiled by different processes and then loaded by one would be linked to the same code."""
    name = "_".join(map(repr, constants))
    function.__qualname__ += "_" + (
        name if len(name) < 80 else hashlib.sha256(name.encode()).hexdigest()[:32]
    )
    return function


def specialised(*constants: object) -> Callable[[Function], Function]:
    """Marks a helper that closes over `constants`, for use in Python and in kernels."""
    return lambda function: register_jitable(rename(function, *constants))


def inlined(*constants: object) -> Callable[[Function], Function]:
    """As `specialised`, for a helper that is too large to be inlined unasked."""
    return lambda function: jitable(rename(function, *constants))


# Lets kernels call a plain function, and inlines it.
jitable: Callable[[Any], Any] = functools.cache(register_jitable(forceinline=True))


# The compute capability that a kernel is being compiled for. The toolchain sets it, under Numba's lock.
gpu_target = SimpleNamespace(compute_capability=(0, 0))


def gpu_has(builder: Any, capability: tuple[int, int]) -> bool:
    return on_gpu(builder) and gpu_target.compute_capability[:2] >= capability


def on_gpu(builder: Any) -> bool:
    return bool(builder.module.triple.startswith("nvptx"))


def call(builder: Any, name: str, result: Any, *args: Value) -> Value:
    kind = ir.FunctionType(result, [arg.type for arg in args])
    return builder.call(cgutils.get_or_insert_function(builder.module, kind, name), args)


def assembly(
    builder: Any,
    text: str,
    constraints: str,
    result: Any,
    *args: Value,
    pure: bool = False,
    merges: bool = False,
) -> Value:
    """`result` is a type, or a list of any number of them, for which it returns a list. If it `merges`, its
    result depends on its arguments alone."""
    if isinstance(result, list):
        joint = ir.LiteralStructType(result) if result[1:] else result[0] if result else ir.VoidType()
        value = assembly(builder, text, constraints, joint, *args, pure=pure, merges=merges)
        return cgutils.unpack_tuple(builder, value) if result[1:] else [value] * len(result)
    kind = ir.FunctionType(result, [arg.type for arg in args])
    code = ir.InlineAsm(kind, text, constraints, side_effect=not pure)
    return builder.call(code, args, attrs=("readnone", "nounwind") * merges)


def operand_list(first: int, count: int) -> str:
    """PTX's vector of consecutive operands."""
    return "{" + ", ".join(f"${first + index}" for index in range(count)) + "}"


def has_bit(builder: Any, mask: Value, bit: int) -> Value:
    return builder.icmp_unsigned("!=", builder.and_(mask, I32(1 << bit)), I32(0))


class _Reference(ir.MDValue):
    """Stands for a node that contains itself, which llvmlite could not hash."""

    def __init__(self, node: Any) -> None:
        self.type, self.get_reference = node.type, node.get_reference


def hint_loop(builder: Any, branch: Any, hint: str) -> None:
    """Tells LLVM what to do with the loop that `branch` closes."""
    module = builder.module
    text = module.add_metadata([ir.MetaDataString(module, hint)])
    node = ir.MDValue(module, [], name=str(len(module.metadata)))
    node.operands = (node, text)  # a loop's node must start with itself
    branch.set_metadata("llvm.loop", _Reference(node))


def like(value: Value, element: Any) -> Any:
    """The type with `value`'s number of lanes, of another element."""
    return ir.VectorType(element, value.type.count) if isinstance(value.type, ir.VectorType) else element


def element_type(value: Value) -> Any:
    return value.type.element if isinstance(value.type, ir.VectorType) else value.type


def constant(kind: Any, number: float) -> Value:
    """`number` in every lane of a scalar or vector type."""
    return kind([number] * kind.count) if isinstance(kind, ir.VectorType) else kind(number)


def resize(builder: Any, value: Value, bits: int, signed: bool = False) -> Value:
    """Truncates or extends the lanes of an integer."""
    now = element_type(value).width
    change = builder.trunc if bits < now else builder.sext if signed else builder.zext
    return value if bits == now else change(value, like(value, ir.IntType(bits)))


def shuffle(builder: Any, first: Value, second: Value, lanes: Iterable[int]) -> Value:
    order = list(lanes)
    return builder.shuffle_vector(first, second, ir.VectorType(I32, len(order))(order))


def pack(builder: Any, scalars: list[Value]) -> Value:
    vector = ir.VectorType(scalars[0].type, len(scalars))(ir.Undefined)
    for lane, scalar in enumerate(scalars):
        vector = builder.insert_element(vector, scalar, I32(lane))
    return vector


def unpack(builder: Any, vector: Value) -> list[Value]:
    return [builder.extract_element(vector, I32(lane)) for lane in range(vector.type.count)]


def splat(builder: Any, scalar: Value, lanes: int) -> Value:
    single = pack(builder, [scalar])
    return shuffle(builder, single, single, [0] * lanes)


def _emit_multiply_high(builder: Any, a: Value, b: Value) -> Value:
    if on_gpu(builder) and a.type == I32:
        return call(builder, "llvm.nvvm.mulhi.ui", I32, a, b)
    if on_gpu(builder):  # there, the second may be an `Int32` that was widened with its sign
        b = builder.and_(b, b.type(2**32 - 1))
    product = builder.mul(resize(builder, a, 64), resize(builder, b, 64))
    return resize(builder, builder.lshr(product, I64(32)), a.type.width)


@primitive(lambda a, b: (types.unliteral(a),) * 3, _emit_multiply_high)
def multiply_high(a: int, b: int) -> int:
    """The upper half of the product of two unsigned 32-bit numbers."""
    return a * b >> 32


@primitive(
    lambda number, stop: (types.boolean, *[types.unliteral(stop)] * 2),
    lambda builder, number, stop: builder.icmp_unsigned("<", number, stop),
)
def is_within(number: int, stop: int) -> bool:
    """In one comparison."""
    return 0 <= number < stop
