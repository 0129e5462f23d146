"""The Ir: a main graph, the graphs that it calls, and the settings of the whole program."""

from __future__ import annotations

import inspect
import itertools
import os
from typing import Any, Callable, Iterable, List, Sequence, Tuple

from .. import popdist, poprun
from ..popart import SessionOptions
from ..unsupported import not_emulated
from .errors import refusal
from .graph import Graph
from .module import Module
from .remote_buffer import RemoteBuffer
from .replica_grouping import ReplicaGrouping
from .streams import DeviceToHostStream, HostToDeviceStream
from .tensor import Tensor, TensorByRef, TensorSpec, graph_input, graph_output

_ir_ids = itertools.count()


class _PopartIr:
    """Stands for the C++ object through which programs set session options."""

    def __init__(self, graphs: list[Graph]) -> None:
        self._graphs, self._removes_identities = graphs, False
        self._options = SessionOptions()
        # The SDK reads the variable here, so setting it after making the Ir does nothing.
        if os.environ.get("POPXL_CACHE_DIR"):
            self._options.enableEngineCaching = True
            self._options.cachePath = os.environ["POPXL_CACHE_DIR"]

    def getSessionOptions(self) -> SessionOptions:
        return self._options

    def getAllGraphs(self) -> list[Any]:
        return [graph._pb_graph for graph in self._graphs]

    def setPatterns(self, patterns: Any) -> None:
        self._removes_identities = patterns.level.name in ("Default", "All")

    def applyPreAliasPatterns(self, graph: Any) -> None:
        """Note that PopART's rewrites have run. They change no result, so none is applied."""
        if self._removes_identities:
            for op in Graph._from_pb(graph)._ops:
                op.awaits_pattern = False

    def applyInplacePattern(self, graph: Any) -> None:
        """Accept a rewrite that only saves memory."""

    def __getattr__(self, name: str) -> Any:
        raise not_emulated(f"Ir._pb_ir.{name}")


class Ir:
    """A program. `replication` is a number of replicas, or "popdist"."""

    def __init__(self, replication: int | str = 1) -> None:
        self._id = next(_ir_ids)
        self._main_graph = Graph._create(self, "")
        self._graphs = [self._main_graph]
        self._pb_ir = _PopartIr(self._graphs)
        self._options = self._pb_ir.getSessionOptions()
        self._tensor_numbers, self._op_numbers = itertools.count(), itertools.count(100)
        self._remote_buffers: list[RemoteBuffer] = []
        self._compiled = False
        self._host_transfers = 1
        self.replication_factor = (
            popdist.getNumLocalReplicas() if replication == "popdist" else replication  # type: ignore[assignment]
        )
        if replication == "popdist" and popdist.getNumInstances() > 1:
            poprun.check_started()
            self._options.enableDistributedReplicatedGraphs = True
            self._options.globalReplicationFactor = popdist.getNumTotalReplicas()
            self._options.globalReplicaOffset = popdist.getReplicaIndexOffset()

    @property
    def id(self) -> int:
        return self._id

    @property
    def main_graph(self) -> Graph:
        return self._main_graph

    @property
    def num_host_transfers(self) -> int:
        return self._host_transfers

    @num_host_transfers.setter
    def num_host_transfers(self, value: int) -> None:
        self._check_not_compiled()
        self._host_transfers = value

    @property
    def replication_factor(self) -> int:
        return self._options.getGlobalReplicationFactor()

    @replication_factor.setter
    def replication_factor(self, value: int) -> None:
        self._check_not_compiled()
        self._options.replicatedGraphCount = value
        self._options.enableReplicatedGraphs = value > 1

    @property
    def instance_replication_factor(self) -> int:
        return self._options.replicatedGraphCount

    @property
    def _own_replicas(self) -> range:
        """The replicas that this process runs."""
        first = self._options.globalReplicaOffset
        return range(first, first + self.instance_replication_factor)

    def _check_not_compiled(self) -> None:
        if self._compiled:
            raise refusal("A Session has compiled this Ir, so it cannot change.", RuntimeError)

    def create_empty_graph(self, name: str | None = None) -> Graph:
        stem = (name or "graph").replace(".<locals>", "")
        self._graphs.append(Graph._create(self, f"{stem}_subgraph({len(self._graphs) - 1})"))
        return self._graphs[-1]

    def create_graph(self, fn: Callable[..., Any], *args: Any, **kwargs: Any) -> Graph:
        """Trace `fn` into a graph. Tensor and TensorSpec arguments become its inputs."""
        if not isinstance(fn, Module) and not (callable(fn) and hasattr(fn, "__qualname__")):
            raise refusal(f"create_graph takes a function or a Module, not {fn!r}.", TypeError)
        signature = inspect.signature(fn.build if isinstance(fn, Module) else fn)
        try:
            bound = signature.bind(*args, **kwargs)
        except TypeError as error:
            problem = f"The arguments do not match the signature {signature}: {error}."
            raise refusal(problem, ValueError) from None
        bound.apply_defaults()

        graph = self.create_empty_graph((type(fn) if isinstance(fn, Module) else fn).__qualname__)
        with graph:
            for name, argument in bound.arguments.items():
                bound.arguments[name] = _with_inputs(signature.parameters[name], argument)
            result = fn(*bound.args, **bound.kwargs)
            outputs = [] if result is None else [result] if isinstance(result, Tensor) else result
            if not isinstance(outputs, Iterable) or not all(isinstance(t, Tensor) for t in outputs):
                raise refusal(f"A graph returns None or Tensors, not {result!r}.", ValueError)
            for output in outputs:
                graph_output(output)
        return graph

    def _graphs_in_use(self) -> list[Graph]:
        """Return the graphs that the main graph reaches, each after those that it calls."""
        finished: dict[Graph, None] = {}

        def visit(graph: Graph) -> None:
            if graph not in finished:
                for callee in graph.called_graphs:
                    visit(callee)
                finished[graph] = None

        visit(self._main_graph)
        return list(finished)

    def _streams(self, kind: type) -> set[Any]:
        graphs = self._graphs_in_use() if self._compiled else self._graphs
        accesses = (access for graph in graphs for op in graph._ops for access in op.accesses)
        return {access.resource for access in accesses if isinstance(access.resource, kind)}

    def get_all_d2h_streams(self) -> set[DeviceToHostStream]:
        return self._streams(DeviceToHostStream)

    def get_all_h2d_streams(self) -> set[HostToDeviceStream]:
        return self._streams(HostToDeviceStream)

    def replica_grouping(self, stride: int = 1, group_size: int | None = None) -> ReplicaGrouping:
        return ReplicaGrouping._strided(self, stride, group_size)

    def replica_grouping_from_assignments(self, assignment: Sequence[int]) -> ReplicaGrouping:
        return ReplicaGrouping._assigned(self, assignment)

    def __eq__(self, value: object) -> bool:
        if not isinstance(value, Ir):
            raise refusal(f"Cannot compare an Ir with {type(value).__name__}.", TypeError)
        return self is value

    def __hash__(self) -> int:
        return self._id

    def __repr__(self) -> str:
        return f"Ir[id={self._id}]"

    def __getattr__(self, name: str) -> Any:
        raise not_emulated(f"Ir.{name}")


def _with_inputs(parameter: inspect.Parameter, argument: Any) -> Any:
    """Replace the tensors in an argument with new inputs of the current graph."""
    # The SDK compares the raw annotation, so one that is a string never counts.
    hint = parameter.annotation
    by_ref = hint is TensorByRef
    if isinstance(argument, (Tensor, TensorSpec)):
        return _input_like(argument, parameter.name, by_ref)
    if parameter.kind is parameter.VAR_KEYWORD:
        named = argument
    elif isinstance(argument, (list, tuple)):
        named = {f"{parameter.name}_{index}": item for index, item in enumerate(argument)}
        if parameter.kind is not parameter.VAR_POSITIONAL:
            by_ref = hint is List[TensorByRef] or hint is Tuple[TensorByRef]
    else:
        return argument

    are_tensors = [isinstance(item, (Tensor, TensorSpec)) for item in named.values()]
    if not any(are_tensors):
        return argument
    if not all(are_tensors):
        raise refusal(f"The argument {parameter.name} mixes tensors and other values.", TypeError)
    inputs = {name: _input_like(item, name, by_ref) for name, item in named.items()}
    return inputs if parameter.kind is parameter.VAR_KEYWORD else list(inputs.values())


def _input_like(like: Tensor | TensorSpec, name: str, by_ref: bool) -> Tensor:
    return graph_input(like.shape, like.dtype, name, by_ref, like.meta_shape)
