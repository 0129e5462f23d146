"""The state of the attached IPUs, and the interpreter that runs graphs on them."""

from __future__ import annotations

from collections import Counter
from typing import TYPE_CHECKING, Any, Sequence

import numpy as np
import torch

from ... import poprun
from ..context import ExecutionContext
from ..errors import refusal
from .compiler import Program, Step, resident
from .values import Cell, Fault, Replicated, Rounding, from_host

if TYPE_CHECKING:
    from ..graph import Graph
    from ..remote_buffer import RemoteBuffer
    from ..streams import Stream
    from ..tensor import Tensor


class Device:
    """This process's replicas, which advance together, one operation at a time."""

    def __init__(self, program: Program, rounding: Rounding) -> None:
        self.round = rounding
        # Inside a conditional, only the replicas that took the branch.
        self.replicas = list(program.ir._own_replicas)
        self.on_chip: dict[Tensor, Cell] = {}
        self.remote: dict[tuple[RemoteBuffer, int, int], torch.Tensor] = {}  # By entry, replica.
        # The entries that the current exchange has used, and whether it wrote them.
        self.exchanged: dict[tuple[RemoteBuffer, int, int], bool] = {}
        self._program = program
        self._constants: dict[Graph, list[tuple[int, torch.Tensor]]] = {
            graph: [(c._slot, from_host(c._data)) for c in graph.constants]
            for graph in program.schedules
        }
        self._rows: dict[Stream, np.ndarray] = {}
        self._transfers: Counter[tuple[Stream, int]] = Counter()

    def run(self, rows: dict[Stream, np.ndarray]) -> None:
        """Run the main graph once. `rows` holds [transfers, replicas, *shape] for each stream."""
        self._rows, self._transfers = rows, Counter()
        self.run_fragment(ExecutionContext.Normal)
        self._rows = {}

    def run_fragment(self, when: ExecutionContext) -> None:
        ir = self._program.ir
        frame = {tensor._slot: cell for tensor, cell in self.on_chip.items()}
        with torch.inference_mode():  # Spares every kernel autograd's bookkeeping.
            self._execute(ir.main_graph, self._program.fragments[when], frame)
        if when is ExecutionContext.WeightsFromHostFragment:
            self.on_chip = {tensor: frame[tensor._slot] for tensor in resident(ir)}

    def run_graph(self, graph: Graph, arguments: Sequence[Cell]) -> list[Replicated]:
        frame = {tensor._slot: cell for tensor, cell in zip(graph._inputs, arguments)}
        self._execute(graph, self._program.schedules[graph], frame)
        return [frame[tensor._slot].read() for tensor in graph._outputs]

    def _execute(self, graph: Graph, steps: list[Step], frame: dict[int, Cell]) -> None:
        for slot, value in self._constants[graph]:
            frame[slot] = Cell([value] * len(self.replicas))
        for op, inputs, outputs, dead in steps:
            try:
                frame.update(zip(outputs, op.execute(self, [frame[slot] for slot in inputs])))
            except Fault as fault:
                raise refusal(f"{op.kind}: {fault}", line=op.line) from None
            for slot in dead:
                del frame[slot]

    def spans_instances(self, groups: Sequence[Sequence[int]]) -> bool:
        size = self._program.ir.instance_replication_factor
        return any(members[0] // size != members[-1] // size for members in groups)

    def everywhere(self, purpose: str, values: Replicated) -> dict[int, torch.Tensor]:
        """Trade these replicas' values for those of every instance's, by replica."""
        own = dict(zip(self.replicas, values))
        if not self._program.ir._options.enableDistributedReplicatedGraphs:
            return own
        parts = poprun.all_gather(purpose, {replica: own[replica].numpy() for replica in own})
        return {replica: from_host(array) for part in parts for replica, array in part.items()}

    def next_rows(self, stream: Stream) -> list[Any]:
        """Return each replica's place in the host's array for a stream's next transfer."""
        array = self._rows[stream]
        rows = []
        for replica in self.replicas:
            transfer = self._transfers[stream, replica]
            if transfer == len(array):
                raise Fault(
                    f"Unable to fetch input data from IStepIO: {stream} has {len(array)} "
                    "transfer(s) a run. Raise ir.num_host_transfers."
                )
            self._transfers[stream, replica] += 1
            rows.append(array[transfer, self._program.ir._own_replicas.index(replica), ...])
        return rows
