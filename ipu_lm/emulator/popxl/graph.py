"""A graph: operations in the order of their creation, with inputs and outputs."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any, Callable

from ..unsupported import not_emulated
from .context import current
from .errors import refusal
from .tensor import Constant, Tensor, Variable

if TYPE_CHECKING:
    from ._engine.control import Call
    from ._engine.op import Op
    from .ir import Ir


class Graph:
    """A function of tensors. `with graph:` adds operations to it."""

    def __init__(self) -> None:
        raise refusal("Make graphs with Ir.create_graph or Ir.create_empty_graph.", TypeError)

    @classmethod
    def _create(cls, ir: Ir, name: str) -> Graph:
        graph = object.__new__(cls)
        graph._set_up(ir, name)
        return graph

    def _set_up(self, ir: Ir, name: str) -> None:
        self._ir = ir
        self._name = name
        self._ops: list[Op] = []
        self._tensors: dict[str, Tensor] = {}
        self._inputs: list[Tensor] = []
        self._outputs: list[Tensor] = []
        self._by_ref_inputs: set[Tensor] = set()
        self._call_sites: list[Call] = []
        self._hooks: dict[int, Callable[[Any], Any]] = {}
        self._differentiable_as_callee = True

    @property
    def _pb_graph(self) -> Any:
        from ..popart._internal.graph import Graph as Handle

        return Handle(self)

    @classmethod
    def _from_pb(cls, pb_graph: Any) -> Graph:
        return pb_graph._target

    @property
    def name(self) -> str:
        return self._name

    @property
    def id(self) -> str:
        return self._name

    @property
    def ir(self) -> Ir:
        return self._ir

    @property
    def main_graph(self) -> Graph:
        return self._ir.main_graph

    @property
    def inputs(self) -> tuple[Tensor, ...]:
        return tuple(self._inputs)

    @property
    def inputs_by_name(self) -> dict[str, Tensor]:
        return {tensor.name: tensor for tensor in self._inputs}

    @property
    def outputs(self) -> tuple[Tensor, ...]:
        return tuple(self._outputs)

    @property
    def tensors(self) -> tuple[Tensor, ...]:
        return tuple(self._tensors.values())

    @property
    def variables(self) -> tuple[Variable, ...]:
        return tuple(t for t in self._tensors.values() if isinstance(t, Variable))

    @property
    def constants(self) -> tuple[Constant, ...]:
        return tuple(t for t in self._tensors.values() if isinstance(t, Constant))

    @property
    def called_graphs(self) -> tuple[Graph, ...]:
        return tuple(dict.fromkeys(graph for op in self._ops for graph in op.callees))

    def get_tensor(self, tensor_id: str) -> Tensor:
        if tensor_id not in self._tensors:
            raise refusal(f"{self} has no tensor {tensor_id}.")
        return self._tensors[tensor_id]

    def register_op_created_hook(self, fn: Callable[[Any], Any]) -> int:
        """Call `fn` with each operation that is added, which has no outputs yet."""
        handle = max(self._hooks, default=0) + 1
        self._hooks[handle] = fn
        return handle

    def remove_op_created_hook(self, handle: int) -> None:
        if self._hooks.pop(handle, None) is None:
            raise refusal(f"{self} has no hook {handle}.", ValueError)

    def _create_tensor_id(self, name: str | None) -> str:
        scopes = (self._name, *current.name_scopes) if self._name else current.name_scopes
        wanted = tensor_id = "/".join((*scopes, name or "t"))
        while tensor_id in self._tensors:
            tensor_id = f"{wanted}__t{next(self._ir._tensor_numbers)}"
        return tensor_id

    def __contains__(self, value: Any) -> bool:
        if not isinstance(value, Tensor):
            raise refusal(f"A graph holds Tensors, not {type(value).__name__}.", TypeError)
        return value._graph is self

    def __eq__(self, value: Any) -> bool:
        if not isinstance(value, Graph):
            raise refusal(f"Cannot compare a Graph with {type(value).__name__}.", TypeError)
        return self is value

    def __hash__(self) -> int:
        return id(self)

    def __repr__(self) -> str:
        return f"Graph[id={self.id} name={self.name}]"

    def __enter__(self) -> Graph:
        if current.graphs and current.graphs[0].ir is not self._ir:
            raise refusal("Cannot enter a graph while one of another Ir is open.", RuntimeError)
        current.graphs.append(self)
        return self

    def __exit__(self, *exc: object) -> None:
        current.graphs.pop()

    def __getattr__(self, name: str) -> Any:
        raise not_emulated(f"Graph.{name}")
