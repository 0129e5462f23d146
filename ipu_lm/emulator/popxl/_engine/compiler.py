"""Checks a finished Ir as the SDK's compiler would, and schedules its graphs."""

from __future__ import annotations

import json
import math
import os
from typing import TYPE_CHECKING, NamedTuple, Sequence

from .. import dtypes
from ..context import ExecutionContext
from ..errors import refusal
from ..tensor import Constant, Tensor, Variable
from .control import Call
from .op import Op
from .races import check_races

if TYPE_CHECKING:
    from ..graph import Graph
    from ..ir import Ir

_HOST_ONLY = (dtypes.int64, dtypes.uint64, dtypes.float64, dtypes.complex64, dtypes.complex128)
_IO_TILE_COUNTS = range(32, 1472, 2)
_UNEXTENDED_MEMORY = 16 * 2**30


class Step(NamedTuple):
    """An operation, with the slots that it reads and writes, and those dead afterwards."""

    op: Op
    inputs: list[int]
    outputs: list[int]
    dead: list[int]


class Program(NamedTuple):
    ir: Ir
    schedules: dict[Graph, list[Step]]
    fragments: dict[ExecutionContext, list[Step]]  # The main graph's, by when they run.
    ipus: int


def compile_ir(ir: Ir) -> Program:
    graphs = ir._graphs_in_use()
    ops = [op for graph in graphs for op in graph._ops]
    if not ops:
        raise refusal("The main graph has no operations.", RuntimeError)
    for graph in graphs:
        _check_connections(graph)
    for op in ops:
        _check_op(op)
    _check_variables(ir)
    _check_io_tiles(ir, ops)
    _check_streaming_memory(ir)
    check_races(graphs)
    ir._compiled = True
    per_replica = 1 + max((t._ipu or 0 for graph in graphs for t in graph.tensors), default=0)
    ipus = 1 << (per_replica * ir.instance_replication_factor - 1).bit_length()
    schedules = {graph: _schedule(graph._ops, graph.outputs) for graph in graphs}
    fragments = {
        when: _schedule([op for op in ir.main_graph._ops if op.context is when], resident(ir))
        for when in ExecutionContext
    }
    return Program(ir, schedules, fragments, ipus)


def resident(ir: Ir) -> list[Tensor]:
    """Return the tensors that stay on the chip from one run to the next."""
    main, upload = ir.main_graph, ExecutionContext.WeightsFromHostFragment
    loaded = [tensor for op in main._ops if op.context is upload for tensor in op.outputs]
    return [variable for variable in main.variables if not variable._remote] + loaded


def _check_connections(graph: Graph) -> None:
    """Find what a transform has left dangling."""
    known = {*graph.inputs, *(tensor for op in graph._ops for tensor in op.outputs)}
    for tensor in (*(tensor for op in graph._ops for tensor in op.inputs), *graph.outputs):
        if tensor not in known and not isinstance(tensor, (Constant, Variable)):
            raise refusal(f"{tensor} is used, but nothing in {graph} makes it.", line=tensor._line)


def _check_op(op: Op) -> None:
    for tensor in (*op.inputs, *op.outputs):
        if tensor.dtype in _HOST_ONLY:
            raise refusal(f"An IPU cannot hold {tensor}: use 32 bits.", line=tensor._line)
    if op.awaits_pattern:
        problem = "An all-reduce of identical inputs compiles only after apply_pre_alias_patterns."
        raise refusal(problem, line=op.line)
    if isinstance(op, Call) and len(op.inputs) != len(op.callees[0].inputs):
        raise refusal(f"{op.callees[0].name} gained inputs after this call.", line=op.line)


def _check_variables(ir: Ir) -> None:
    for variable in ir.main_graph.variables:
        if len(variable.replica_grouping.assignment) != ir.replication_factor:
            problem = f"The replication factor changed after {variable} was created."
            raise refusal(problem, line=variable._line)
        if variable._remote and not 0 <= variable._remote[1] < variable._remote[0].entries:
            buffer, entry = variable._remote
            raise refusal(f"{buffer} has no entry {entry}.", line=variable._line)


def _check_io_tiles(ir: Ir, ops: list[Op]) -> None:
    count = ir._options.numIOTiles
    if count and count not in _IO_TILE_COUNTS:
        raise refusal(f"numIOTiles must be even, at least 32 and below 1472, not {count}.")
    for op in ops:
        if not count and op.tile_set == "io":
            raise refusal(f"{op.kind} is on the I/O tiles, but numIOTiles is 0.", line=op.line)


def _check_streaming_memory(ir: Ir) -> None:
    size = sum(
        buffer.entries * math.prod(buffer.tensor_shape) * buffer.tensor_dtype.as_numpy().itemsize
        for buffer in ir._remote_buffers
    )
    options = json.loads(os.environ.get("POPLAR_ENGINE_OPTIONS") or "{}")
    options = {**ir._options.engineOptions, **options}
    if size > _UNEXTENDED_MEMORY and options.get("target.extendedMemory") not in ("true", True):
        raise refusal(
            f"The remote buffers take {size / 1e9:.1f} GB on each IPU. More than 16 GiB needs the "
            'engine option "target.extendedMemory".'
        )


def _schedule(ops: list[Op], kept: Sequence[Tensor]) -> list[Step]:
    """With races ruled out, the order of creation gives the same result as any other."""
    needed_later = {tensor._slot for tensor in kept}
    steps = []
    for op in reversed(ops):
        inputs = [tensor._slot for tensor in op.inputs]
        outputs = [tensor._slot for tensor in op.outputs]
        dead = {*inputs, *outputs} - needed_later
        needed_later |= dead
        steps.append(Step(op, inputs, outputs, list(dead)))
    return steps[::-1]
