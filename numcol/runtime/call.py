"""An operation on one backend, for arrays with given signatures.

All that follows from those is worked out once, so a repeated call only allocates, and looks at addresses.
"""

import functools
from typing import Any

import numpy as np

from numcol.core import dtypes
from numcol.core.arguments import recent
from numcol.cuda.runtime import driver
from numcol.ops.operation import Operation, Placed, checked
from numcol.ops.program import (
    FIRST_OPERAND,
    PACKED,
    WEIGHT,
    WORKSPACE,
    Program,
    self_contained,
)
from numcol.runtime import arrays, streams, transfer, workspace
from numcol.runtime.arrays import HOST, NUMPY, Array
from numcol.runtime.selector import Backend
from numcol.runtime.shortcut import FRESH_ALIGNMENT, Shortcut
from numcol.runtime.transfer import Constant
from numcol.runtime.workspace import Weights


@recent
def compiled(backend: Backend, device: int, kind: type[Operation], plan: Any) -> Program:
    return backend.program(kind.name, plan, kind.algorithm, device)


class BackendCompiler:
    def __init__(self, backend: Backend, device: int) -> None:
        self.backend, self.device, self.is_gpu = backend, device, backend.is_gpu

    def __call__(self, kind: type[Operation], plan: Any) -> Program:
        return compiled(self.backend, self.device, kind, plan)


def typed(signature: Any) -> Any:
    """The fields of a `Typed`."""
    if signature is None:
        return None
    library, _, shape, _, dtype, _ = signature
    return shape, dtype, library is None


class Call:
    def __init__(
        self, kind: type[Operation], spec: Any, dtype: Any, backend: Backend, out: Any, *signatures: Any
    ) -> None:
        """A signature makes an `Array` that has no memory, and serves for every check."""
        first, target = Array(None, *signatures[0]), out and Array(None, *out)
        types, wanted = tuple(map(typed, signatures)), dtype
        if dtype is None and target:
            wanted = dtypes.native(target.dtype)
        operation = checked(kind, spec, types, wanted)
        if wanted is None and (own := first.library.default_dtype(operation.dtype)) != operation.dtype:
            operation = checked(kind, spec, types, own)
        if not target:
            arrays.check_room("the result", operation.shape, operation.dtype, first)
        self.operation, self.backend = operation, backend
        self.is_indirect = operation.spec != spec or bool(operation.results)  # other specs stand for it
        self._program: Program | None = None  # for the arrays as they are
        self._programs: dict[Any, Program] = {}
        self._has_checked_out = False
        self.repeated: Shortcut | None = None  # for an operation on one array, or on NumPy's

        self._reads_on_host = bool(kind.on_host) and len(types) > len(kind.arrays + kind.optional)
        self._has_constant = self._reads_on_host or operation.constant(None) is not None
        self._numbers = [index for index, each in enumerate(types) if each and each[-1]]
        self._moves_weights = kind.small_weights and signatures[WEIGHT][-1] != first.device
        self._has_extras = bool(
            self._has_constant or self._numbers or self._moves_weights or operation.captured(spec)
        )
        self._absent = [index for index, each in enumerate(types) if each is None][::-1]

        stored: dict[int, Array] = {}  # the inputs on the first one's device, by their place in `_launch`
        for index, each in enumerate(signatures[: len(types) - self._reads_on_host]):
            if self._moves_weights and index == WEIGHT:
                stored |= {WEIGHT: first} if first.device == HOST else {}  # a GPU's copy is numcol's own
            elif each and index not in self._numbers:
                stored[index - types[:index].count(None)] = array = Array(None, *each)
                if array.device != first.device:
                    raise ValueError(
                        f"{kind.input_name(index)} must be on {first.where}, like {kind.arrays[0]}; "
                        f"got an array on {array.where}"
                    )
        self._stored = list(stored)
        self._exposed = [at for at, array in stored.items() if array.library is not transfer.OWN]
        is_near = backend.on_host == (first.device == HOST)
        self._reaches_inputs = is_near and all(map(self._can_address, stored.values()))
        self._reaches_out = not target or (
            target.dtype.isnative and self._can_address(target) and not operation.may_fail
        )
        others = filter(None, [*list(stored.values())[1:], target])
        alone = not first.library.waits and all(streams.shares_stream(first, other) for other in others)
        self._joins_streams = first.device != HOST and not alone

    def _can_address(self, array: Array) -> bool:
        return not self.backend.needs_alignment or transfer.is_aligned(array)

    def fill(self, spec: Any, inputs: list[Any], target: Array | None) -> Array:
        """Returns the target, which it makes if there is none. It changes `inputs`."""
        operation, first = self.operation, inputs[0]
        constant = self._take_extras(spec, inputs) if self._has_extras else None
        for index in self._absent:
            del inputs[index]
        if target is None:
            target = arrays.allocate(operation.shape, operation.dtype, first)
            direct = not target.address % FRESH_ALIGNMENT
        else:
            direct = self._can_write(inputs, target)
        if 0 in target.shape:
            return target
        if not self._reaches_inputs:
            self._fill_from_copies(inputs, target, constant)
        elif not direct:
            self._fill_through_a_copy(inputs, target, constant)
        else:
            program = self._program = self._program or self._planned(inputs, target)
            if self._joins_streams:
                launch = functools.partial(_launch, program, inputs, target, constant)
                streams.run_in_order(first, [*(inputs[at] for at in self._stored), target], launch)
            else:
                stream = 0 if first.device == HOST else first.library.stream(first)
                _launch(program, inputs, target, constant, stream)
        return target

    def plan_ahead(self, spec: Any, inputs: list[Any], target: Array) -> int:
        """Compiles what `fill` will run on arrays like these, and returns the bytes of its workspace."""
        if not self._reaches_inputs:
            return 0
        found = [
            NUMPY.view(self.operation.number(index, each), "number") if index in self._numbers else each
            for index, each in enumerate(inputs[: len(inputs) - self._reads_on_host])
            if each is not None
        ]
        found += [NUMPY.view(number, "number") for number in self.operation.captured(spec)]
        self._program = self._program or self._planned(found, target)
        return self._program.workspace_bytes

    def repeatable(self, keeps_weights: bool = False) -> Program | None:
        """Once it has run, its program, if more calls need nothing but a launch."""
        program = self._program
        if (
            program is None
            or program.on_fault
            or self._numbers
            or self._has_constant
            or (self._has_extras and not keeps_weights)
            or self._joins_streams
            or not self._reaches_out
        ):
            return None
        return program

    def shortcut(self, kept: list[Weights]) -> Shortcut | None:
        """For more calls with these private weights."""
        program, addresses = self.repeatable(bool(kept)), [0] * FIRST_OPERAND
        if program is None:
            return None
        if kept:
            addresses[WEIGHT], *addresses[FIRST_OPERAND:] = (each.address for each in kept)
            if (packed := kept[0].known_form(program)) is None:
                return None
            addresses[PACKED] = packed
        return Shortcut(self.operation, program, addresses)

    def _take_extras(self, spec: Any, inputs: list[Any]) -> Constant | None:
        """Makes arrays of the numbers, and returns the operation's constant."""
        given = transfer.to_numpy(inputs.pop()) if self._reads_on_host else None
        if self._moves_weights:
            inputs[WEIGHT] = transfer.kept_copy(
                inputs[WEIGHT], HOST if self.backend.on_host else inputs[0].device
            )
        for index in self._numbers:
            inputs[index] = NUMPY.view(self.operation.number(index, inputs[index]), "number")
        for number in self.operation.captured(spec):
            inputs.append(NUMPY.view(number, "number"))
        return transfer.constant(self.operation, given) if self._has_constant else None

    def _can_write(self, inputs: list[Array], out: Array) -> bool:
        """Whether a kernel can write straight into it. Raises if it cannot receive the result at all."""
        if self._has_checked_out:
            out.library.check_writable(out, "out")
        else:
            arrays.check_out(self.operation.shape, self.operation.dtype, inputs[0], out)
            self._has_checked_out = True
        for at in self._exposed:
            if out.overlaps(inputs[at]):
                return False
        return self._reaches_out

    def _planned(self, inputs: list[Array], target: Array) -> Program:
        placed = tuple(Placed(array.strides, array.alignment) for array in (*inputs, target))
        keeps_packed = len(inputs) > WEIGHT and type(inputs[WEIGHT]) is Weights
        key = placed, target.device, keeps_packed
        if (program := self._programs.get(key)) is None:
            program = self.operation.program(BackendCompiler(self.backend, target.device), placed)
            arrays.check_room("the workspace", (program.workspace_bytes,), workspace.BYTE, target)
            program = transfer.remember(
                self._programs, key, program if keeps_packed else self_contained(program)
            )
        return program

    def _fill_through_a_copy(self, inputs: list[Array], target: Array, constant: Constant | None) -> None:
        """For an `out` that overlaps an input, or that the backend cannot address. A GPU only queues this."""
        first = inputs[0]
        result = arrays.allocate(target.shape, self.operation.dtype, first)
        program = self._planned(inputs, result)

        def launch(stream: int) -> None:
            if self.operation.accumulates:
                transfer.queue_copy(target, result, stream)
            _launch(program, inputs, result, constant, stream)
            transfer.queue_copy(result, target, stream)

        if first.device == HOST:
            launch(0)
        else:
            streams.run_in_order(first, [*(inputs[at] for at in self._stored), target, result], launch)

    def _fill_from_copies(self, inputs: list[Array], target: Array, constant: Constant | None) -> None:
        """For inputs that the backend cannot use where they are. It returns when the work is done."""
        device = inputs[0].device
        device = HOST if self.backend.on_host else driver.current_device() if device == HOST else device
        for at in self._stored:
            inputs[at] = transfer.copied(inputs[at], device)
        result = transfer.empty(target.shape, self.operation.dtype, device)
        if self.operation.accumulates:
            transfer.copy(target, result)
        _launch(self._planned(inputs, result), inputs, result, constant, driver.PER_THREAD_STREAM)
        transfer.copy(result, target)


def _launch(
    program: Program, inputs: list[Any], target: Array, constant: Constant | None, stream: int
) -> None:
    first = inputs[0]
    addresses = [first.address, 0, target.address, 0, 0]
    if len(inputs) > 1:
        addresses[WEIGHT] = inputs[WEIGHT].address
        for array in inputs[2:]:
            addresses.append(array.address)
        if constant:
            addresses.append(constant.on(target.device).address)
        if type(inputs[WEIGHT]) is Weights:
            packed = inputs[WEIGHT].packed_for(program, addresses, first, stream)
            program, addresses[PACKED] = (self_contained(program), 0) if packed is None else (program, packed)
    elif constant:
        addresses[WEIGHT] = constant.on(target.device).address
    if not program.workspace_bytes:
        program.run(addresses, stream)
        return
    _block, addresses[WORKSPACE] = workspace.borrow(program.workspace_bytes, first)
    if program.on_fault:
        fault = Array(
            first.owner, first.library, addresses[WORKSPACE], (1,), (8,), dtypes.INT64, first.device
        )
        transfer.copy(on_host := NUMPY.view(np.zeros(1, dtypes.INT64), "fault"), fault)
        program.run(addresses, stream)
        transfer.copy(fault, on_host)
        if on_host.owner[0]:
            program.on_fault(int(on_host.owner[0]))
        return
    program.run(addresses, stream)
    if first.library.waits and target.device != HOST:  # before the library takes the block back
        driver.synchronize(target.device, stream)
