"""The module that PopTorch traces: a graph's recorded stages, placed as the Program says."""

from __future__ import annotations

import hashlib
import re
from typing import Any, Mapping

import torch
from torch import Tensor, nn

from graphs import Graph
from graphs.capture.recording import Node
from ipu_lm.backends.custom import SUBSTITUTES
from ipu_lm.backends.poptorch.replay import cannot_compile, check_constants, replay
from ipu_lm.backends.poptorch.rewrites import REWRITES, WHOLE_FUNCTIONS
from ipu_lm.backends.poptorch.sdk_calls import SDK_FUNCTIONS, as_on_an_ipu
from ipu_lm.backends.recording import boundary_name, record_stages
from ipu_lm.core.errors import UserError
from ipu_lm.program.program import Block, Program


class Pipeline(nn.Module):
    """A graph's weights and recorded stages, with each of the Program's blocks on its IPU.

    It takes one micro-batch of each input stream, in order, and returns the program's outputs.
    In training, the micro-batch's total loss follows them.
    """

    def __init__(self, poptorch: Any, graph: Graph, program: Program, precision: str) -> None:
        """Record the graph's stages, and make parameters whose values are written later."""
        super().__init__()
        self._poptorch, self._program, self._streams = poptorch, program, tuple(graph.inputs)
        forwards = (module.forward for module in graph.modules())
        with as_on_an_ipu(poptorch, [*SUBSTITUTES["poptorch"].values(), *forwards]):
            whole = (*WHOLE_FUNCTIONS, *SDK_FUNCTIONS)
            self._stages = record_stages(graph, program, "poptorch", REWRITES, whole, precision)
        for stage in self._stages:
            check_constants(stage)
        self._checkpointed = [
            program.recompute and getattr(stage, "checkpointed", True) for stage in graph.stages
        ]
        self._stage_parameters = [graph.stage_parameters(i) for i in range(len(self._stages))]
        # From the graph's name for a parameter to ours, which cannot have dots.
        self.names: dict[str, str] = {}
        for number, (name, tensor) in enumerate(graph.named_parameters()):
            # PopTorch would compile an integer parameter in, so it is held as float32.
            narrow = tensor.is_floating_point() and name not in graph.float32_parameters
            data = torch.empty(
                tensor.shape, dtype=getattr(torch, precision if narrow else "float32")
            )
            self.names[name] = f"{name.replace('.', '_')}_{number}"
            self.register_parameter(self.names[name], nn.Parameter(data, tensor.requires_grad))
        # The executable cache hashes operations' names and shapes, but no constant's value. Unless
        # an operation is named after them, changing `x * 0.5` to `x * 0.3` finds the old program.
        fingerprints = "".join(stage.fingerprint() for stage in self._stages)
        self._scope = f"constants_{hashlib.sha256(fingerprints.encode()).hexdigest()[:12]}"

    def weight(self, name: str) -> Tensor:
        """The parameter that has this name in the graph."""
        return self.get_parameter(self.names[name])

    def forward(self, inputs: tuple[Tensor, ...]) -> tuple[Tensor, ...]:
        streams, blocks = dict(zip(self._streams, inputs)), self._program.blocks
        result: Any = ()
        for block in blocks:
            with self._poptorch.Block(block.name, ipu_id=block.device):
                result = self._run_block(block, result, streams)
                if block is blocks[-1]:
                    result = self._outputs(result)
        return result

    def explain(self, error: Exception) -> UserError:
        """Find the cause of a failure after the trace, when the SDK names only an operator."""
        operators = re.findall(r"aten::(\w+)", str(error))
        nodes = (node for stage in self._stages for node in stage.nodes if node.name in operators)
        return cannot_compile(next((node.place for node in nodes), "this program"), error)

    def _run_block(self, block: Block, result: Any, streams: Mapping[str, Tensor]) -> Any:
        device = next(iter(streams.values())).device
        for index in block.stages:
            weights = {
                own: self.weight(name) for own, name in self._stage_parameters[index].items()
            }
            boundary = {boundary_name(at): tensor for at, tensor in enumerate(result)}
            stage = self._stages[index]
            result = replay(stage, {**streams, **weights, **boundary}, device)
            if not isinstance(result, dict):
                # PopTorch keeps a block's own input anyway.
                keep = self._checkpointed[index] and index != block.stages[-1]
                result = [self._hand_on(*each, keep) for each in zip(result, stage.outputs)]
        return result

    def _hand_on(self, tensor: Tensor, node: Node, keep: bool) -> Tensor:
        if node.kind == "parameter":
            return self._poptorch.nop(tensor)  # A pipeline cannot copy a variable to another IPU.
        computed = node.kind == "call" and node.varies and tensor.is_floating_point()
        return self._poptorch.recomputationCheckpoint(tensor) if keep and computed else tensor

    def _outputs(self, results: dict[str, Tensor]) -> tuple[Tensor, ...]:
        outputs = tuple(results[name] for name in self._program.outputs)
        with self._poptorch.NameScope(self._scope):
            if not self._program.training:
                # So that the scope has an operation to name.
                return tuple(map(self._poptorch.nop, outputs))
            return (*outputs, self._poptorch.identity_loss(results["loss"], reduction="sum"))
