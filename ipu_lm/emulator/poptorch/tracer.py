"""Records the aten operators that `forward` calls.

The model sees handles: uninitialised tensors that carry the device's shape and dtype. Tracing runs
in inference mode, where torch shows composite operators such as `linear` whole, so a trace is the
same on every version of torch. In-place operators become pure ones that rebind their handle.
"""

from __future__ import annotations

import contextlib
from dataclasses import dataclass
from typing import Any, Callable, Iterator

import torch
from torch.utils._python_dispatch import TorchDispatchMode, _disable_current_modes

from . import operators
from .errors import Error, refusal, user_line
from .graph import Graph, Node, TensorType, Value, leaves
from .kernels import kernel_for
from .precision import device_dtype, kernel_dtype, to_device
from .strategies import Placer

aten = torch.ops.aten

# The views that PopTorch can write through, each with the operator that does it.
_WRITE_BACK: dict[str, Callable[..., torch.Tensor]] = {
    "slice": aten.slice_scatter,
    "select": aten.select_scatter,
    "alias": lambda base, view: view,
}


@dataclass(eq=False)
class _Binding:
    """The value that a handle stands for at this point of the trace."""

    handle: torch.Tensor
    number: int
    writes: int = 0
    # For a view: what it views, how, and how often that had been written when it was taken.
    base: _Binding | None = None
    view: Node | None = None
    base_writes: int = 0
    # The line of a write through a view that could not be carried back to this tensor.
    missed_write: str | None = None

    def current(self) -> Value:
        if self.missed_write:
            raise refusal(
                f"This tensor was changed in place through a view at {self.missed_write}. "
                "On an IPU only slices write through to their source."
            )
        if self.base and self.base.writes != self.base_writes:
            raise refusal(
                "This view was taken before its source changed in place. On an IPU it would "
                "keep the old values."
            )
        return Value(self.number)


_active: Tracer | None = None


def active_tracer() -> Tracer | None:
    return _active


def _storage_id(tensor: torch.Tensor) -> int:
    return tensor.untyped_storage()._cdata


class Tracer(TorchDispatchMode):
    def __init__(self, placer: Placer, training: bool) -> None:
        super().__init__()
        self.graph = Graph()
        self.placer = placer
        self.training = training
        self._values: dict[int, torch.Tensor] = {}
        self._bindings: dict[int, _Binding] = {}

    @contextlib.contextmanager
    def recording(self) -> Iterator[None]:
        global _active
        if _active is not None:
            raise refusal("A PopTorch model cannot be called from inside another.")
        _active = self
        try:
            with self:
                yield
        finally:
            _active = None

    def declare(self, tensor: torch.Tensor) -> torch.Tensor:
        """Return the handle of a new input or variable, which holds `tensor` during the trace."""
        value = tensor.detach().to(device_dtype(tensor.dtype))
        number = self._new_number(TensorType(tuple(value.shape), value.dtype))
        self._values[number] = value
        return self._bind(number).handle

    def constant(self, tensor: torch.Tensor) -> torch.Tensor:
        """Return the handle of a host tensor whose present contents are compiled in."""
        with _disable_current_modes():
            handle = self.declare(to_device(tensor))
        number = self.number_of(handle)
        self.graph.constants[number] = self._values[number]
        return handle

    def is_handle(self, tensor: torch.Tensor) -> bool:
        return _storage_id(tensor) in self._bindings

    def number_of(self, handle: torch.Tensor) -> int:
        return self._bindings[_storage_id(handle)].current().number

    def rename(self, result: torch.Tensor, name: str) -> None:
        """Name the operation that has just produced `result`, unless that was a constant."""
        if self.number_of(result) not in self.graph.constants:
            self.graph.nodes[-1].name = name

    def __torch_dispatch__(
        self, func: Any, types: Any, args: tuple[Any, ...] = (), kwargs: Any = None
    ) -> Any:
        kwargs = kwargs or {}
        tensors = [x for x in leaves([args, list(kwargs.values())]) if isinstance(x, torch.Tensor)]
        on_device = list(filter(self.is_handle, tensors))
        if tensors and not on_device and operators.stays_on_host(func):
            return func(*args, **kwargs)
        constant = all(self.number_of(tensor) in self.graph.constants for tensor in on_device)
        if not operators.is_primitive(func, constant):
            with self:
                return func.decompose(*args, **kwargs)
        given = operators.named_arguments(func, args, kwargs)
        operators.check_arguments(func, given)

        name = operators.base_name(func)
        if name in ("lift_fresh", "copy_"):  # These two bring a host tensor to the device.
            source = 1 if name == "copy_" else 0
            if isinstance(args[source], torch.Tensor) and not self.is_handle(args[source]):
                args = (*args[:source], self.constant(args[source]), *args[source + 1 :])
        if operators.writes_in_place(func) and not self.is_handle(args[0]):
            raise refusal(
                "This tensor stays on the host, so the model cannot change it in place. "
                "Register it as a buffer."
            )
        node = self._node(name, kernel_for(func), args, kwargs)
        result = self._example_result(node)
        if not all(isinstance(leaf, torch.Tensor) for leaf in leaves(result)):
            return result
        if name == "gather" and self._loses_an_axis(args[0], args[1], args[2]):
            raise refusal("PopTorch drops an axis from a gather whose index expands one element.")
        if name == "slice" and not constant and not result.numel():
            raise refusal("The start and end of a slice must be different.")
        if operators.writes_in_place(func):
            return self._write_in_place(node, result, args[0], operators.is_random(func))
        dtypes = [_result_dtype(name, leaf, tensors, given) for leaf in leaves(result)]
        numbers = self._commit(node, result, dtypes, operators.is_random(func))
        if name == "batch_norm":
            return self._finish_batch_norm(numbers, given)

        bindings = [self._bind(number) for number in numbers]
        if operators.returns_views(func) and self.is_handle(args[0]):
            base = self._bindings[_storage_id(args[0])]
            for binding in bindings:
                binding.base, binding.view, binding.base_writes = base, node, base.writes
        # torch 2.0 copies a factory's result if anything else holds it, so hand out an alias.
        handles = [binding.handle.detach() for binding in bindings]
        return handles[0] if isinstance(result, torch.Tensor) else type(result)(handles)

    def _loses_an_axis(self, source: torch.Tensor, dim: int, index: torch.Tensor) -> bool:
        """The SDK turns a gather from a matrix into a lookup of rows, and squeezes their index."""
        binding = self._bindings[_storage_id(index)]
        if not (binding.view and binding.base and binding.view.name.startswith("expand")):
            return False
        is_matrix = sum(size > 1 for size in source.shape) == 2 and source.shape[dim] > 1
        return is_matrix and binding.base.handle.numel() == index.shape[dim] == 1 < index.numel()

    def _example_result(self, node: Node) -> Any:
        """The SDK compiles without reading its inputs, so a bad index is refused only in a run."""
        try:
            return node.compute(self._values)
        except Error:
            varying = (n for n in node.operands if n not in self.graph.constants)
            zeros = {number: torch.zeros_like(self._values[number]) for number in varying}
            with contextlib.suppress(Error):
                return node.compute({**self._values, **zeros})
            raise

    def _node(self, name: str, kernel: Callable[..., Any], args: Any, kwargs: Any) -> Node:
        keywords = {key: self._argument(value) for key, value in kwargs.items()}
        return Node(name, kernel, self._argument(args), keywords, self.placer.current, user_line())

    def _argument(self, given: Any) -> Any:
        if isinstance(given, (list, tuple)):
            return [self._argument(item) for item in given]
        if isinstance(given, torch.dtype):
            return kernel_dtype(given)
        if not isinstance(given, torch.Tensor):
            return given
        if self.is_handle(given):
            return Value(self.number_of(given))
        raise refusal(
            f"Expected an IPU tensor but got tensor(device=cpu, shape={list(given.shape)}). Make "
            "it a buffer, or compile it in with .to(x.device)."
        )

    def _new_number(self, tensor_type: TensorType) -> int:
        self.graph.types.append(tensor_type)
        return len(self.graph.types) - 1

    def _bind(self, number: int) -> _Binding:
        shape, dtype = self.graph.types[number]
        binding = _Binding(torch.empty(shape, dtype=dtype), number)
        self._bindings[_storage_id(binding.handle)] = binding
        return binding

    def _commit(
        self, node: Node, result: Any, dtypes: list[torch.dtype], random: bool = False
    ) -> list[int]:
        """Add the node to the graph, or fold it if its result is the same on every run."""
        for tensor, dtype in zip(leaves(result), dtypes):
            if dtype.is_complex:
                raise refusal("An IPU has no complex numbers.")
            tensor_type = TensorType(tuple(tensor.shape), dtype)
            node.results[self._new_number(tensor_type)] = tensor_type
        node.store(result, self._values)
        if random or not all(number in self.graph.constants for number in node.operands):
            self.graph.nodes.append(node)
        else:
            self.graph.constants.update((n, self._values[n]) for n in node.results)
        return list(node.results)

    def _write_in_place(
        self, node: Node, result: torch.Tensor, target: torch.Tensor, random: bool
    ) -> torch.Tensor:
        (number,) = self._commit(node, result, [target.dtype], random)
        self._rebind(target, number)
        if target.shape != result.shape:
            target.resize_(result.shape)
        return target

    def _finish_batch_norm(self, numbers: list[int], given: dict[str, Any]) -> torch.Tensor:
        if given["training"]:
            for statistic, number in zip(("running_mean", "running_var"), numbers[1:]):
                self._rebind(given[statistic], number)
        return self._bind(numbers[0]).handle

    def _rebind(self, target: torch.Tensor, number: int) -> None:
        binding = self._bindings[_storage_id(target)]
        binding.number = number
        binding.writes += 1
        base, view = binding.base, binding.view
        if base and view and view.name in _WRITE_BACK:
            if view.name == "slice" and view.args[4:] not in ([], [1]):
                raise refusal("PopTorch cannot write through a slice whose step is not 1.")
            operands = (base.handle, target, *view.args[1:])
            node = self._node(f"{view.name}_scatter", _WRITE_BACK[view.name], operands, {})
            (whole,) = self._commit(node, node.compute(self._values), [base.handle.dtype])
            self._rebind(base.handle, whole)
            binding.base_writes = base.writes
            return
        while base:
            base.missed_write, base = user_line(), base.base


def _result_dtype(
    name: str, wide: torch.Tensor, operands: list[torch.Tensor], given: dict[str, Any]
) -> torch.dtype:
    """Return the dtype on the device of a result that was computed in a wider one."""
    if wide.dtype != torch.float32:
        return device_dtype(wide.dtype)
    if given.get("dtype") is not None:
        return device_dtype(given["dtype"])
    floats = [tensor for tensor in operands if tensor.is_floating_point()]
    if name in operators.TYPED_BY_INPUT:
        # Running statistics, the only results of rank 1, keep their own type.
        floats = floats[-1:] if name == "batch_norm" and wide.dim() == 1 else floats[:1]
    # As in torch, a scalar tensor does not promote a larger one.
    deciding = [tensor for tensor in floats if tensor.dim()] or floats
    halves = [tensor.dtype == torch.float16 for tensor in deciding]
    return torch.float16 if halves and all(halves) else torch.float32
