"""What lies between a model's submodules, recorded for each shape of input and cut into stages."""

from __future__ import annotations

import functools
import threading
from concurrent.futures import ThreadPoolExecutor
from typing import Any, Callable, Collection, Mapping, Sequence

import torch
from torch import Tensor, nn

from graphs.capture import cutting, losses
from graphs.capture.padding import Sequences
from graphs.capture.recorder import branch_error, branch_matters, record
from graphs.capture.recording import CaptureError, Node, Recording, ancestors, leaves
from graphs.capture.stand_ins import stand_ins
from graphs.copying import convert_layer_inputs, copy_module
from graphs.graph import Stream

# Calls the model on the streams, and returns its outputs by name.
Forward = Callable[[nn.Module, Mapping[str, Tensor]], Mapping[str, Tensor]]
Shapes = Mapping[str, Sequence[int]]

_RECORDINGS_KEPT = 64
# Recorded whole, so that a replay draws and differentiates as the model does.
_WHOLE_FUNCTIONS = (*losses.LOSS_FUNCTIONS, "dropout", "linear", "embedding", "layer_norm")


class Blueprint:
    """Records a weightless copy of a model. Every copy of a CapturedGraph shares one.

    Blocks, and other submodules that hold no block, stay calls of modules. A stage starts at each
    block, and after a block if parameters are used before the next.
    """

    def __init__(
        self,
        model: nn.Module,
        forward: Forward,
        inputs: Mapping[str, Stream],
        examples: Mapping[str, Tensor],
        blocks: Collection[str],
        float32_parameters: Collection[str],
    ) -> None:
        self.inputs, self.sequences = dict(inputs), Sequences(inputs)
        self.skips_padding = False  # until that is seen to change nothing
        self._forward, self._examples = forward, examples
        self._blocks, self._float32_parameters = set(blocks), float32_parameters
        self._model = copy_module(model, stand_ins(model, torch.float32))
        self._opened = {".".join(b.split(".")[:n]) for b in blocks for n in range(b.count(".") + 1)}
        self._opened.add("")
        self._hollow = functools.lru_cache(None)(self._make_hollow)
        self._parts = functools.lru_cache(_RECORDINGS_KEPT)(self._make_parts)
        self._lock = threading.Lock()
        self._branches: dict[str, bool] = {}
        self._stages: list[tuple[int, bool]] = []  # a block's number, and whether it is the block
        self.stage_names: list[str] = []

    def __deepcopy__(self, memo: Any) -> Blueprint:
        return self

    def parts(self, shapes: Shapes, dtype: torch.dtype, training: bool) -> list[Recording]:
        """One recording for each stage. A module in it is a name among the model's modules."""
        sizes = tuple(tuple(map(int, shapes[name])) for name in self._examples)
        return self._parts(sizes, dtype, training)

    def _make_parts(self, sizes: Any, dtype: torch.dtype, training: bool) -> list[Recording]:
        # A new thread has none of the caller's modes, as when a back end is recording a stage.
        with self._lock, ThreadPoolExecutor(1) as thread:
            return thread.submit(self._record_parts, sizes, dtype, training).result()

    def _record_parts(self, sizes: Any, dtype: torch.dtype, training: bool) -> list[Recording]:
        rows = sizes[0][0]
        streams = {
            name: example[torch.arange(rows) % len(example)][tuple(map(slice, size))]
            for (name, example), size in zip(self._examples.items(), sizes)
        }
        model = self._hollow(dtype).train(training)
        paths = {module: path for path, module in model.named_modules()}
        recording = self._record(model, paths, streams)
        while hiding := _modules_that_take_means(recording):
            self._opened |= {paths[module] for module in hiding}
            recording = self._record(model, paths, streams)
        recording = _with_split_loss(recording, rows)
        parts = cutting.cut(recording, self._starts(recording, paths), rows)
        for node in (node for part in parts for node in part.nodes):
            if isinstance(node.target, nn.Module):
                node.kind, node.target = "module", paths[node.target]
        return parts

    def _make_hollow(self, dtype: torch.dtype) -> nn.Module:
        narrow, wide = (stand_ins(self._model, each) for each in (dtype, torch.float32))
        model = copy_module(
            self._model,
            lambda name, tensor: (wide if name in self._float32_parameters else narrow)(
                name, tensor
            ),
        )
        for parameter in model.parameters():  # since the user may yet unfreeze any
            parameter.requires_grad_(parameter.is_floating_point())
        convert_layer_inputs(model)
        return model

    def _record(
        self, model: nn.Module, paths: Mapping[nn.Module, str], streams: Mapping[str, Tensor]
    ) -> Recording:
        """Record rows that have padding, since a model may take a shortcut for those without."""

        def is_whole(module: nn.Module) -> bool:
            # One with buffers alone, such as a rotary table, gives what each stage can recompute.
            is_table = not cutting.has_parameters(module) and any(True for _ in module.buffers())
            return paths[module] in self._blocks or not (paths[module] in self._opened or is_table)

        def run(inputs: Mapping[str, Tensor], branches: Mapping[str, bool]) -> Recording:
            return record(
                lambda **given: dict(self._forward(model, given)),
                inputs,
                model,
                whole_functions=_WHOLE_FUNCTIONS,
                whole_module=is_whole,
                branches=branches,
            )

        padded = self.sequences.with_padding(streams)
        recording = run(padded, self._branches)
        if new := [branch for branch in recording.branches if branch.line not in self._branches]:
            unpadded = run(self.sequences.without_padding(streams), {}).branches
            for branch in new:
                is_shortcut = branch.reads <= {*self.sequences.masks} and branch not in unpadded
                if not is_shortcut and branch_matters(recording, branch, lambda b: run(padded, b)):
                    raise branch_error(branch)
                self._branches[branch.line] = branch.taken
        return recording

    def _starts(self, recording: Recording, paths: Mapping[nn.Module, str]) -> list[Node]:
        """The first node of each stage but the first. The first recording decides the stages."""
        blocks: list[Node] = []
        gaps: list[list[Node]] = [[]]  # before each block, and after the last
        for node in recording.nodes:
            if isinstance(node.target, nn.Module) and paths[node.target] in self._blocks:
                blocks.append(node)
                gaps.append([])
            elif not cutting.is_recomputed(node) and not cutting.is_item(node):
                gaps[-1].append(node)
        if not self._stages:
            self._choose_stages(blocks, gaps, paths)
        if len(gaps) != self._stages[-1][0] + 1:
            raise CaptureError("the model", "its number of blocks depends on its input or its mode")
        end = Node("constant")
        firsts = [(*gap, block)[0] for gap, block in zip(gaps, [*blocks, end])]
        return [
            blocks[number] if is_block and (number, False) in self._stages else firsts[number]
            for number, is_block in self._stages[1:]
        ]

    def _choose_stages(
        self, blocks: Sequence[Node], gaps: Sequence[list[Node]], paths: Mapping[nn.Module, str]
    ) -> None:
        for number, (gap, block) in enumerate(zip(gaps, blocks)):
            used = [s.target for node in gap for s in node.sources if s.kind == "parameter"]
            if used:
                modules = (paths[node.target] for node in gap if node.state)
                self._add_stage(number, False, next(modules, used[0]))
            self._add_stage(number, True, paths[block.target])
        self._add_stage(len(blocks), False, "head" if blocks else "model")

    def _add_stage(self, number: int, is_block: bool, name: str) -> None:
        earlier = sum(other.partition("#")[0] == name for other in self.stage_names)
        self.stage_names.append(f"{name}#{earlier + 1}" if earlier else name)
        self._stages.append((number, is_block))


def _scalar_loss(recording: Recording) -> Node | None:
    loss = recording.outputs.get("loss")
    return loss if loss and loss.shape == () else None


def _modules_that_take_means(recording: Recording) -> set[nn.Module]:
    """The whole modules that make a scalar of the loss, which must be seen into."""
    loss = _scalar_loss(recording)
    scalars = ancestors([loss] if loss else [], stop=lambda node: bool(node.shape))
    return {n.target for n in scalars if not n.shape and isinstance(n.target, nn.Module)}


def _with_split_loss(recording: Recording, rows: int) -> Recording:
    if not (loss := _scalar_loss(recording)):
        return recording
    means = losses.split_means(loss, rows)
    known = set(recording.nodes)
    added = [
        node
        for values in leaves(means, Node)
        for node in (*values.sources, values)
        if node not in known
    ]
    return Recording.of([*recording.nodes, *added], {**recording.outputs, "loss": means})
