"""Winograd's transforms for three taps, and the microkernels that apply them down and across a patch.

Patches and filters are polynomials. They are evaluated at a few points, and their products interpolated back.
At stride 2 only the outer taps share pixels, so the middle one multiplies as usual.
"""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from numcol.core.axes import LoopDim
from numcol.core.dtypes import FLOAT32
from numcol.core.indexmath import ceil_div
from numcol.cpu.conv.common import epilogue, vectors
from numcol.cpu.conv.common.interpreter import microkernel
from numcol.cpu.conv.common.schedule import ONCE, Commands, Strided, loop_words, zeros
from numcol.cpu.primitives.loops import loops_in, nest
from numcol.jit import host
from numcol.jit.floats import Floats
from numcol.jit.memory import emit_load, emit_store
from numcol.jit.primitives import Value
from numcol.jit.tables import words_at

TAPS = 3
# Six points are 0, infinity, and these with both signs. They err a third as much as the usual 1 and 2.
_NEAR, _FAR = 0.625, 1.5
_OWN_LOOPS = 3  # in the microkernel
_OPERANDS = 3  # the target, the source and the bias

Transform = Callable[..., list[Floats]]


class Algorithm(NamedTuple):
    """Along one axis."""

    outputs: int  # of a patch
    of_pixels: Transform
    of_taps: Transform
    of_sums: Transform
    stride: int = 1

    @property
    def points(self) -> int:
        """As many as a patch has pixels."""
        return (self.outputs - 1) * self.stride + TAPS


def _both_signs(point: float, even: Floats, odd: Floats) -> list[Floats]:
    return [odd.fma(point, even), odd.fma(-point, even)]


def _four_of_pixels(*x: Floats) -> list[Floats]:
    return [x[0] - x[2], x[1] + x[2], x[2] - x[1], x[3] - x[1]]


def _four_of_taps(*w: Floats) -> list[Floats]:
    return [w[0], *_both_signs(0.5, (w[0] + w[2]) * 0.5, w[1]), w[2]]


def _four_of_sums(*m: Floats) -> list[Floats]:
    return [m[0] + m[1] + m[2], m[1] - m[2] + m[3]]


def _six_of_pixels(*x: Floats) -> list[Floats]:
    product, total = (_NEAR * _FAR) ** 2, _NEAR**2 + _FAR**2
    zero, infinity = (x[at].fma(product, x[at + 2].fma(-total, x[at + 4])) for at in (0, 1))
    near, far = (
        _both_signs(point, x[2].fma(-(other**2), x[4]), x[1].fma(-(other**2), x[3]))
        for point, other in ((_NEAR, _FAR), (_FAR, _NEAR))
    )
    return [zero, *near, *far, infinity]


def _six_of_taps(*w: Floats) -> list[Floats]:
    values = [w[0] * (_NEAR * _FAR) ** -2]
    for point, other in (_NEAR, _FAR), (_FAR, _NEAR):
        scale = 1 / (2 * point**2 * (point**2 - other**2))
        values += _both_signs(point * scale, w[2].fma(point**2, w[0]) * scale, w[1])
    return [*values, w[2]]


def _six_of_sums(*m: Floats) -> list[Floats]:
    near_even, near_odd, far_even, far_odd = m[1] + m[2], m[1] - m[2], m[3] + m[4], m[3] - m[4]
    return [
        m[0] + near_even + far_even,
        near_odd.fma(_NEAR, far_odd * _FAR),
        near_even.fma(_NEAR**2, far_even * _FAR**2),
        near_odd.fma(_NEAR**3, far_odd.fma(_FAR**3, m[5])),
    ]


def _five_of_pixels(*x: Floats) -> list[Floats]:
    return [x[0] - x[2], x[1], x[2], x[3], x[4] - x[2]]


def _five_of_taps(*w: Floats) -> list[Floats]:
    return [w[0], w[1], w[0] + w[2], w[1], w[2]]


def _five_of_sums(*m: Floats) -> list[Floats]:
    return [m[0] + m[1] + m[2], m[2] + m[3] + m[4]]


ALGORITHMS = (
    Algorithm(4, _six_of_pixels, _six_of_taps, _six_of_sums),
    Algorithm(2, _four_of_pixels, _four_of_taps, _four_of_sums),
    Algorithm(2, _five_of_pixels, _five_of_taps, _five_of_sums, stride=2),
)


@microkernel
def _kernel(
    builder: Any, record: Value, cursors: Value, transform: Transform, side: int, fuses: bool
) -> None:
    kind = vectors.number_type(FLOAT32, vectors.lanes_of(FLOAT32))
    words = words_at(builder, record, 8 + _OWN_LOOPS * (1 + _OPERANDS))
    target_down, target_across, down, across = words[:4]
    bounds, loops = epilogue.Bounds(*words[4:8]), loops_in(words[8:], _OPERANDS)

    def load(address: Value) -> Floats:
        return Floats(builder, emit_load(builder, address, kind))

    with nest(builder, loops, words_at(builder, cursors, _OPERANDS)) as (target, source, bias):
        rows = [
            transform(*map(load, vectors.spaced(builder, row, across, side)))
            for row in vectors.spaced(builder, source, down, side)
        ]
        tops = vectors.spaced(builder, target, target_across, len(rows[0]))
        for top, *column in zip(tops, *rows, strict=True):
            places = vectors.spaced(builder, top, target_down, len(tops))
            values = [(number + load(bias) if fuses else number).value for number in transform(*column)]
            for at, value in zip(
                places, bounds.applied(builder, values, FLOAT32) if fuses else values, strict=True
            ):
                emit_store(builder, at, value)


def apply(
    commands: Commands, transform: Transform, side: int, arrays: Sequence[Strided], size: int,
    loops: Sequence[LoopDim], fused: epilogue.Fused | None = None,
) -> None:  # fmt: skip
    """`arrays` are the target and the source, with steps down and across a patch.

    A source patch has `side` by `side` elements, each a run of `size` bytes.
    """
    bias, bounds = fused and fused.bias, (fused or epilogue.UNFUSED).bounds(FLOAT32)
    along = LoopDim(ceil_div(size, host.VECTOR_BYTES), (host.VECTOR_BYTES,) * (3 if bias else 2))
    loops = [along, *loops, *[ONCE] * _OWN_LOOPS]
    record = *arrays[0].steps, *arrays[1].steps, *bounds, *loop_words(loops[:_OWN_LOOPS], _OPERANDS)
    kernel = _kernel(transform, side, fused is not None)
    commands.call(kernel, [*arrays, bias or zeros(0)], record, loops[_OWN_LOOPS:])
