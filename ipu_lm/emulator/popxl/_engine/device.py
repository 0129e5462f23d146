"""The state of the attached IPUs, and the interpreter that runs graphs on them."""

from __future__ import annotations

from collections import Counter
from typing import TYPE_CHECKING, Any, Sequence

import numpy as np
import torch

from ..errors import refusal
from .compiler import Program
from .values import Cell, Fault, Replicated, Rounding, from_host

if TYPE_CHECKING:
    from ..graph import Graph
    from ..remote_buffer import RemoteBuffer
    from ..streams import Stream
    from ..tensor import Tensor


class Device:
    """All replicas advance together, one operation at a time."""

    def __init__(self, program: Program, rounding: Rounding) -> None:
        self.round = rounding
        # Inside a conditional, only the replicas that took the branch.
        self.replicas = list(range(program.ir.replication_factor))
        self.on_chip: dict[Tensor, Cell] = {}
        self.remote: dict[tuple[RemoteBuffer, int, int], torch.Tensor] = {}  # By entry, replica.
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
        graph = self._program.ir.main_graph
        with torch.inference_mode():  # Spares every kernel autograd's bookkeeping.
            self._execute(graph, {tensor._slot: cell for tensor, cell in self.on_chip.items()})
        self._rows = {}

    def run_graph(self, graph: Graph, arguments: Sequence[Cell]) -> list[Replicated]:
        return self._execute(graph, {t._slot: cell for t, cell in zip(graph._inputs, arguments)})

    def _execute(self, graph: Graph, frame: dict[int, Cell]) -> list[Replicated]:
        for slot, value in self._constants[graph]:
            frame[slot] = Cell([value] * len(self.replicas))
        for op, inputs, outputs, dead in self._program.schedules[graph]:
            try:
                frame.update(zip(outputs, op.execute(self, [frame[slot] for slot in inputs])))
            except Fault as fault:
                raise refusal(f"{op.kind}: {fault}", line=op.line) from None
            for slot in dead:
                del frame[slot]
        return [frame[tensor._slot].read() for tensor in graph._outputs]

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
            rows.append(array[transfer, replica, ...])
        return rows
