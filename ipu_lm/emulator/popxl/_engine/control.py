"""Operations that run other graphs. Inputs are copied in; those passed by reference, back."""

from __future__ import annotations

from typing import TYPE_CHECKING, Sequence

import torch

from ..tensor import Tensor
from .op import Op
from .values import Cell, Replicated

if TYPE_CHECKING:
    from ..graph import Graph
    from .device import Device


class ControlOp(Op):
    def __init__(
        self, kind: str, inputs: Sequence[Tensor], parameters: Sequence[Tensor], *callees: Graph
    ) -> None:
        self.parameters = tuple(parameters)  # What each input is called inside the callee.
        self.callees = callees
        super().__init__(kind, inputs)

    def place_inputs(self) -> None:
        for tensor, parameter in zip(self.inputs, self.parameters):
            if tensor._ipu is None:
                tensor._ipu, tensor._tile_set = parameter._ipu, parameter._tile_set

    def add_output_like(self, inner: Tensor) -> None:
        output = self.add_output(inner.spec, inner.name)
        output._ipu, output._tile_set = inner._ipu, inner._tile_set


class Call(ControlOp):
    def execute(self, device: Device, cells: list[Cell]) -> Sequence[Cell]:
        arguments = [Cell(cell.read()) for cell in cells]
        results = device.run_graph(self.callees[0], arguments)
        for index in self.modified:
            cells[index].write(arguments[index].read())
        return [Cell(values) for values in results]


class Loop(ControlOp):
    """The body takes a counter and a flag before the inputs, and returns the flag first."""

    count = 0

    def execute(self, device: Device, cells: list[Cell]) -> Sequence[Cell]:
        replicas = len(device.replicas)
        arguments = [Cell(cell.read()) for cell in cells]
        carried = [cell.read() for cell in cells[: len(self.outputs)]]
        keep_going = Cell([torch.tensor(True)] * replicas)
        for iteration in range(self.count):
            for argument, values in zip(arguments, carried):
                argument.write(values)
            counter = Cell([torch.tensor(iteration)] * replicas)
            carried = device.run_graph(self.callees[0], [counter, keep_going, *arguments])[1:]
        for index in self.modified:
            cells[index].write(arguments[index].read())
        return [Cell(values) for values in carried]


class Branch(ControlOp):
    """The inputs are the condition, then those of each branch. Replicas may part ways."""

    def execute(self, device: Device, cells: list[Cell]) -> Sequence[Cell]:
        everyone = device.replicas
        taken = [bool(condition) for condition in cells[0].read()]
        split = 1 + len(self.callees[0].inputs)
        results: dict[int, Sequence[torch.Tensor]] = {}
        for graph, wanted, inputs in zip(
            self.callees, (True, False), (cells[1:split], cells[split:])
        ):
            places = [place for place, choice in enumerate(taken) if choice is wanted]
            if not places:
                continue
            device.replicas = [everyone[place] for place in places]
            try:
                outputs = device.run_graph(graph, [Cell(_pick(c.read(), places)) for c in inputs])
            finally:
                device.replicas = everyone
            results.update(zip(places, zip(*outputs)))
        return [Cell(list(values)) for values in zip(*(results[p] for p in sorted(results)))]


def _pick(values: Replicated, places: Sequence[int]) -> Replicated:
    return [values[place] for place in places]
