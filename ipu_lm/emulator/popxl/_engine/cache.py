"""Stands in for the executable cache, so that a needless recompilation can be seen."""

from __future__ import annotations

import dataclasses
import hashlib
from pathlib import Path
from types import FunctionType
from typing import TYPE_CHECKING, Any, Iterator

if TYPE_CHECKING:
    from ..ir import Ir


def record_in_cache(ir: Ir) -> None:
    """Leave one small file, named by the program's hash, where the SDK would leave its build."""
    options = ir._options
    if not options.enableEngineCaching:
        return
    digest = hashlib.sha256()
    for fact in _facts(ir):
        digest.update(_describe(fact).encode())
    marker = Path(options.cachePath, f"{digest.hexdigest()[:20]}.emulated")
    marker.parent.mkdir(parents=True, exist_ok=True)
    if not marker.exists():
        marker.write_text("The PopXL emulator compiled a program with this hash.\n")


def _facts(ir: Ir) -> Iterator[Any]:
    """Yield all that an executable depends on, which leaves out the values of variables."""
    options = dataclasses.replace(ir._options, cachePath="", enableEngineCaching=False)
    yield options, ir.num_host_transfers, ir._remote_buffers
    for variable in ir.main_graph.variables:
        yield variable, variable.replica_grouping, variable._remote
    for graph in ir._graphs_in_use():
        yield graph, graph.inputs, graph.outputs
        for constant in graph.constants:
            yield constant, hashlib.sha256(constant._data.tobytes()).hexdigest()
        for op in graph._ops:
            settings = {k: v for k, v in vars(op).items() if k not in ("line", "gradients")}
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
