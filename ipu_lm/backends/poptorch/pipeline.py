"""The module that PopTorch traces: the graph's stages, placed as the Program says."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor, nn

from graphs import Graph
from ipu_lm.backends.custom import substitute_modules
from ipu_lm.backends.poptorch.tracing import Constants, StageTracer
from ipu_lm.program.program import Block, Program


class Pipeline(nn.Module):
    """A copy of a graph, with each of the Program's blocks placed on its IPU.

    It takes one micro-batch of each input stream, in order, and returns the program's outputs.
    In training, the micro-batch's total loss follows them.
    """

    def __init__(self, poptorch: Any, graph: Graph, program: Program, precision: str) -> None:
        """It has tensors of its own. The parameters' values are still to be written."""
        super().__init__()
        dtype = getattr(torch, precision)
        parameters = dict(graph.named_parameters())

        def own_tensor(name: str, tensor: Tensor) -> Tensor:
            own_dtype = dtype if tensor.is_floating_point() else tensor.dtype
            if name in parameters:
                return torch.empty(tensor.shape, dtype=own_dtype)
            return tensor.to(own_dtype, copy=True)

        self.graph = graph.copy_with(own_tensor)
        substitute_modules(self.graph, "poptorch")
        self._constants = Constants(self.graph)
        self.tracer = StageTracer(poptorch, self._constants)
        self._poptorch, self._program = poptorch, program
        self.train(program.training)

    def forward(self, inputs: tuple[Tensor, ...]) -> tuple[Tensor, ...]:
        poptorch, program = self._poptorch, self._program
        streams = dict(zip(self.graph.inputs, inputs))
        self._constants.start_trace()
        result: Any = None
        for block in program.blocks:
            with poptorch.Block(block.name, ipu_id=block.device):
                result = self._run_block(block, result, streams)
                if block is program.blocks[-1]:
                    result = self._outputs(result)
        return result

    def _run_block(self, block: Block, result: Any, streams: dict[str, Tensor]) -> Any:
        for index in block.stages:
            # PopTorch keeps a block's own input anyway.
            if self._program.recompute and index != block.stages[0]:
                result = self._poptorch.recomputationCheckpoint(result)
            with self.tracer.stage(self.graph.stage_names[index]):
                result = self.graph.run_stage(index, result, streams)
        return result

    def _outputs(self, results: dict[str, Tensor]) -> tuple[Tensor, ...]:
        outputs = tuple(results[name] for name in self._program.outputs)
        with self._poptorch.NameScope(self._constants.name):
            if not self._program.training:
                # So that the scope has an operation to name.
                return tuple(map(self._poptorch.nop, outputs))
            return (*outputs, self._poptorch.identity_loss(results["loss"], reduction="sum"))
