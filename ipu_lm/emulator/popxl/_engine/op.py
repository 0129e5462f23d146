"""The kinds of operation that graphs are made of, apart from control flow."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any, Callable, NamedTuple, Sequence

from ...location import caller_line
from ..context import ExecutionContext, current, gcg
from ..dtypes import float32
from ..errors import refusal
from ..tensor import Constant, Tensor, TensorSpec, Variable, check_in_graph
from .values import Cell, Fault, Replicated, Rounding, ViewCell, per_replica

if TYPE_CHECKING:
    from ..graph import Graph
    from .device import Device

Kernel = Callable[..., Any]

# The SDK names these results after their operand, and programs sort tensors by name.
_NAME_SUFFIXES = {
    **dict.fromkeys(("reshape", "reshape_"), "_reshaped"),
    **dict.fromkeys(("transpose", "transpose_"), "_T"),
    "io_tile_copy": "_iotilecopy",
    "replicated_all_gather": "_all_gathered",
    "replicated_all_reduce": "_all_reduce",
    "replicated_reduce_scatter": "_reduce_scattered",
    "replicated_slice": "_replicated_slice",
}


class Access(NamedTuple):
    """A use of a stream or a remote buffer. `entry` is None unless known when compiling."""

    resource: Any
    entry: int | None
    writes: bool


class Gradient(NamedTuple):
    """How to compute the gradient of one input of an operation.

    The kernel takes the gradients of the outputs and then the `saved` forward tensors, where
    a number stands for that output of the operation. Broadcast axes are summed afterwards.
    """

    kernel: Kernel
    saved: tuple[Tensor | int, ...] = ()
    exact: bool = False  # The kernel only moves the gradients' elements, or puts zeros among them.
    # A first step that does the sums, so that `kernel` is exact. It keeps the gradient's shape.
    prepare: Kernel | None = None


class Product(NamedTuple):
    """The matrix arithmetic of an operation, which is also that of each of its gradients."""

    flops: int
    half_partials: bool = False


class Op:
    """A node of the current graph. Making one adds it."""

    callees: tuple[Graph, ...] = ()
    accesses: tuple[Access, ...] = ()
    modified: tuple[int, ...] = ()  # The inputs that are written in place.
    kernel: Kernel | None = None
    exact = False  # The kernel only moves elements, so its result needs no rounding.
    product: Product | None = None
    tuning: Any = None  # Arguments that only affect speed or layout on an IPU.
    # One for each input, with None where no gradient flows by design.
    # None as a whole means that PopXL defines no gradient for the operation.
    gradients: Sequence[Gradient | None] | None = None
    graded_outputs = 1
    # In place of `gradients`: adds the operations that turn the output's gradient into the input's.
    reverse: Callable[[Tensor], Tensor] | None = None
    erased = False
    awaits_pattern = False  # It compiles only once PopART's default patterns have replaced it.
    exchange: int | None = None  # The id of the first transfer of its `io_tile_exchange`.

    def __init__(self, kind: str, inputs: Sequence[Tensor]) -> None:
        self.graph = gcg()
        self.graph.ir._check_not_compiled()
        check_in_graph(self.graph, *inputs)
        self.kind = kind
        self.inputs = tuple(inputs)
        self.outputs: list[Tensor] = []
        self.line = caller_line()
        self.ipu, self.tile_set = current.ipu, current.tile_set
        for tensor in inputs:
            if isinstance(tensor, Variable) and tensor._remote:
                raise refusal(f"{tensor} is in a remote buffer: use it through ops.remote_load.")
        self.place_inputs()
        in_main_graph = self.graph is self.graph.main_graph
        self.context = current.execution_context if in_main_graph else ExecutionContext.Normal
        self.after = current.sequence(self)
        self.join(self.graph)
        for hook in list(self.graph._hooks.values()):
            hook(self.handle)

    def join(self, graph: Graph) -> None:
        self.graph, self.index, self.id = graph, len(graph._ops), next(graph.ir._op_numbers)
        graph._ops.append(self)

    def erase(self) -> None:
        self.erased = True
        del self.graph._ops[self.index]
        for op in self.graph._ops[self.index :]:
            op.index -= 1
            op.after = [earlier for earlier in op.after if earlier is not self]
        for callee in self.callees:
            callee._call_sites[:] = [call for call in callee._call_sites if call is not self]

    @property
    def handle(self) -> Any:
        """The operation as PopART's bindings show it."""
        from ...popart._internal.op import handle_on

        return handle_on(self)

    def writes(self, tensor: Tensor) -> bool:
        return any(tensor in self.inputs[index]._owners for index in self.modified)

    def place_inputs(self) -> None:
        tile_sets = {tensor._tile_set for tensor in self.inputs} - {None}
        if len(tile_sets) > 1:
            problem = f"The operands of {self.kind} are on different tile sets: use io_tile_copy."
            raise refusal(problem, ValueError)
        self.claim(self.inputs)

    def claim(self, tensors: Sequence[Tensor]) -> None:
        for tensor in tensors:
            if tensor._ipu is None:
                tensor._ipu, tensor._tile_set = self.ipu, self.tile_set
            elif tensor._ipu != self.ipu:
                problem = f"{self.kind} is on IPU {self.ipu}, but {tensor} is on IPU {tensor._ipu}."
                raise refusal(problem, ValueError)

    def add_output(self, spec: TensorSpec, name: str | None = None) -> Tensor:
        if self.kind in _NAME_SUFFIXES:
            name = self.inputs[0].name + _NAME_SUFFIXES[self.kind]
        tensor = Tensor._create(self.graph, spec, name or f"{self.kind}_out")
        tensor._producer = self
        tensor._ipu, tensor._tile_set = self.ipu, self.tile_set
        self.outputs.append(tensor)
        return tensor

    def modify(self, index: int) -> None:
        tensor = self.inputs[index]
        if any(isinstance(owner, Constant) for owner in tensor._owners):
            raise refusal(f"{self.kind} would overwrite the constant {tensor}: use ops.init.")
        self.modified = tuple(sorted({*self.modified, index}))

    def add_updated_output(self, index: int = 0) -> Tensor:
        """Write an input in place, and add an output that is the same memory afterwards."""
        self.modify(index)
        output = self.add_output(self.inputs[index].spec)
        output._aliased = self.inputs[index]._owners
        return output

    def execute(self, device: Device, cells: list[Cell]) -> Sequence[Cell]:
        raise NotImplementedError


class Compute(Op):
    """Each replica applies a kernel to its own operands."""

    kernel: Kernel

    def execute(self, device: Device, cells: list[Cell]) -> Sequence[Cell]:
        kernel, dtypes = self.kernel, [output._spec.dtype for output in self.outputs]
        as_computed = self.exact or all(dtype is float32 for dtype in dtypes)

        def apply(*operands: Any) -> Sequence[Any]:
            result = kernel(*operands)
            results = result if isinstance(result, (tuple, list)) else (result,)
            if as_computed:
                return results
            return [device.round(x, dtype, operands) for x, dtype in zip(results, dtypes)]

        if cells:
            by_replica = per_replica(apply, [cell.read() for cell in cells])
        else:
            by_replica = [apply()] * len(device.replicas)
        outputs = [list(values) for values in zip(*by_replica)]
        if self.modified:
            cells[0].write(outputs[0])
            return cells[:1]
        return [Cell(values) for values in outputs]


class View(Op):
    """The output is a rearrangement of the inputs that shares their memory."""

    kernel: Kernel

    def execute(self, device: Device, cells: list[Cell]) -> Sequence[Cell]:
        return [ViewCell(self.kernel, cells)]


class Collective(Op):
    """The kernel turns the values of a group's replicas into one result for each."""

    kernel: Kernel
    groups: list[list[int]]

    def execute(self, device: Device, cells: list[Cell]) -> Sequence[Cell]:
        operands = cells[0].read()
        values, rounding = dict(zip(device.replicas, operands)), device.round
        if device.spans_instances(self.groups):
            values = device.everywhere(f"{self.kind} {self.id}", operands)
            rounding = Rounding(stochastic=False)  # Every instance must get the same result.
        results: dict[int, Any] = {}
        for members in self.groups:
            present = [values[replica] for replica in members if replica in values]
            if present and len(present) < len(members):
                raise Fault("Only some replicas of a group reach it, so the others would hang.")
            if present:
                results.update(zip(members, self.kernel(present)))
        ordered: Replicated = [results[replica] for replica in device.replicas]
        if not self.exact:
            dtype = self.outputs[0].dtype
            ordered = per_replica(lambda value: rounding(value, dtype, operands), [ordered])
        if self.modified:
            cells[0].write(ordered)
            return cells
        return [Cell(ordered)]


class Transfer(Op):
    """The kernel takes the device and the input cells, and returns the output cells."""

    kernel: Kernel

    def place_inputs(self) -> None:
        # An offset may be on either tile set.
        self.claim([t for t in self.inputs if not isinstance(t, Constant)])

    def execute(self, device: Device, cells: list[Cell]) -> Sequence[Cell]:
        if self.exchange is not None:
            self._check_exchange(device, cells)
        return self.kernel(device, *cells)

    def _check_exchange(self, device: Device, cells: list[Cell]) -> None:
        """Remote transfers that run together may share a buffer, but not an entry that changes."""
        if self.exchange == self.id:
            device.exchanged.clear()
        buffer, _, writes = self.accesses[0]
        for replica, offset in zip(device.replicas, cells[-1].read()):
            address = (buffer, int(offset), replica)
            if address in device.exchanged and (writes or device.exchanged[address]):
                raise Fault(
                    f"Two transfers of one exchange use entry {int(offset)} of {buffer}, which "
                    "one of them changes, and nothing orders them."
                )
            device.exchanged[address] = writes


def compute(
    kind: str,
    kernel: Kernel,
    inputs: Sequence[Tensor],
    spec: TensorSpec,
    gradients: Sequence[Gradient | None] | None = None,
    *,
    exact: bool = False,
    name: str | None = None,
    tuning: Any = None,
    product: Product | None = None,
) -> Tensor:
    """Add an operation with one new output."""
    op = Compute(kind, inputs)
    op.kernel, op.gradients, op.exact, op.tuning = kernel, gradients, exact, tuning
    op.product = product
    return op.add_output(spec, name)


def update(kind: str, kernel: Kernel, inputs: Sequence[Tensor]) -> Tensor:
    """Add an operation whose result overwrites its first input."""
    op = Compute(kind, inputs)
    op.kernel = kernel
    return op.add_updated_output()


def view(
    kind: str,
    kernel: Kernel,
    inputs: Sequence[Tensor],
    spec: TensorSpec,
    gradients: Sequence[Gradient | None] | None = None,
) -> Tensor:
    """Add an operation whose output shares the memory of its inputs."""
    op = View(kind, inputs)
    op.kernel, op.gradients = kernel, gradients
    output = op.add_output(spec)
    output._aliased = tuple(dict.fromkeys(owner for t in inputs for owner in t._owners))
    return output
