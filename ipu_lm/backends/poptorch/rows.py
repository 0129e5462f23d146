"""Lays steps out as the tensors of one call to the device, and takes its results apart."""

from __future__ import annotations

from typing import Sequence

import torch
from torch import Tensor

from graphs import Graph
from ipu_lm.backends.executor import Outputs, Step
from ipu_lm.program.program import Program


def join_inputs(graph: Graph, program: Program, steps: Sequence[Step]) -> tuple[Tensor, ...]:
    """Each step starts at a multiple of the program's rows. All other rows are filler."""
    batch, inputs = program.batch, []
    for name, stream in graph.inputs.items():
        rows = torch.zeros(batch.device_iterations, batch.rows, *stream.shape, dtype=stream.dtype)
        for own, step in zip(rows.numpy(), steps):
            own[: step.rows] = step.streams[name]
        inputs.append(rows.flatten(0, 1))
    return tuple(inputs)


def split_outputs(
    graph: Graph, program: Program, steps: Sequence[Step], results: Sequence[Tensor]
) -> list[Outputs]:
    arrays = {
        name: result.to(graph.outputs[name].dtype).numpy()
        for name, result in zip(program.outputs, results)
    }
    starts = range(0, len(steps) * program.batch.rows, program.batch.rows)
    return [
        {name: array[start : start + step.rows].copy() for name, array in arrays.items()}
        for start, step in zip(starts, steps)
    ]
