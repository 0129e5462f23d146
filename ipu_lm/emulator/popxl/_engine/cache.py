"""What of a program enters the hash of the SDK's executable cache, and what does not."""

from __future__ import annotations

import dataclasses
import hashlib
from types import FunctionType
from typing import TYPE_CHECKING, Any, Iterator

from ...cache import leave_marker
from ..errors import refusal

if TYPE_CHECKING:
    from ..ir import Ir

# On constants alone, the SDK computes these before it hashes, so only their results' names count.
_FOLDED = {
    *("add", "sub", "mul", "div", "fmod", "floor", "cast", "prod"),
    *("slice", "transpose", "concat", "reshape", "gather", "identity", "detach"),
}


def record_in_cache(ir: Ir) -> None:
    options = ir._options
    if options.enableEngineCaching:
        hashed, unhashed = (_describe(list(facts)) for facts in (_hashed(ir), _unhashed(ir)))
        leave_marker(options.cachePath, hashed, unhashed, refusal)


def _unhashed(ir: Ir) -> Iterator[Any]:
    yield dataclasses.replace(ir._options, cachePath="", globalReplicaOffset=0)
    for graph in ir._graphs_in_use():
        for constant in graph.constants:
            yield hashlib.sha256(constant._data.tobytes()).hexdigest()


def _hashed(ir: Ir) -> Iterator[Any]:
    """Yield the program without its tensors' values, and the options that reach Poplar's engine."""
    options = ir._options
    yield options.engineOptions, options.enableStochasticRounding, options.enablePrefetchDatastreams
    yield ir.replication_factor, ir.num_host_transfers, ir._remote_buffers
    for variable in ir.main_graph.variables:
        yield variable, variable.replica_grouping, variable._remote
    for graph in ir._graphs_in_use():
        yield graph, graph.inputs, graph.outputs
        known: set[Any] = set(graph.constants)
        for op in graph._ops:
            if op.kind.rstrip("_") in _FOLDED and known.issuperset(op.inputs):
                known.update(op.outputs)
                continue
            settings = {
                k: v
                for k, v in vars(op).items()
                if k not in ("line", "gradients", "id", "exchange")
            }
            settings["after"] = [earlier.index for earlier in op.after]
            yield sorted(settings.items())


def _describe(value: Any) -> str:
    if isinstance(value, (list, tuple)):
        return f"[{','.join(map(_describe, value))}]"
    if isinstance(value, FunctionType):
        # A kernel closes over the arguments that the SDK would compile in.
        captured = [cell.cell_contents for cell in value.__closure__ or ()]
        return value.__qualname__ + _describe(captured)
    return getattr(value, "__name__", "") if callable(value) else repr(value)
