"""A block's forward and backward passes over all of a step's micro-batches."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any, Hashable, Iterator, Sequence

from ipu_lm.backends.popxl.builder import Builder, DeviceTensor, Tensors
from ipu_lm.backends.popxl.parameters import GRADIENTS, ParameterStore
from ipu_lm.backends.popxl.stages import SEED, Stage
from ipu_lm.backends.popxl.tracing import PREVIOUS, RESULT
from ipu_lm.backends.popxl.transfers import Place, Transfers
from ipu_lm.program.instructions import (
    Backward,
    Clip,
    Forward,
    Instruction,
    Load,
    Reduce,
    Repeat,
    Store,
    Update,
)
from ipu_lm.program.program import Program

_GRADIENT = "next stage"


@dataclass(frozen=True)
class PhaseStep:
    """What the schedule does with a block between its Load and its Store."""

    block: int
    forward: bool = False  # runs it on every micro-batch and passes the result on
    backward: bool = False  # runs it on every micro-batch, again if need be, and sums the gradients
    update: bool = False
    resumed: frozenset[str] = frozenset()  # parameters that an earlier step gave a gradient


def phase_steps(program: Program) -> Iterator[PhaseStep | Clip]:
    (instructions,) = program.devices
    stored: set[str] = set()
    pending: list[Instruction] = []
    for instruction in instructions:
        if isinstance(instruction, Clip):
            yield instruction
        elif isinstance(instruction, Store):
            parameters = program.blocks[instruction.block].parameters
            yield _phase_step(
                instruction.block, pending, frozenset(stored.intersection(parameters))
            )
            stored.update(parameters if "gradients" in instruction.kinds else ())
            pending = []
        else:
            pending.append(instruction)


def _phase_step(block: int, instructions: list[Instruction], resumed: frozenset[str]) -> PhaseStep:
    first, *rest = instructions
    if isinstance(first, Load) and first.block == block:
        if rest == [Repeat((Forward(block, keep=False),))]:
            return PhaseStep(block, forward=True)
        if rest == [Repeat((Backward(block, recompute=True),)), Reduce(block)]:
            return PhaseStep(block, backward=True, resumed=resumed)
        turn = Repeat((Forward(block, keep=True), Backward(block, recompute=False)))
        if rest == [turn, Reduce(block)]:
            return PhaseStep(block, forward=True, backward=True, resumed=resumed)
        if rest == [Update(block)]:
            return PhaseStep(block, update=True)
    raise ValueError(f"not a step of the phased schedule: {instructions}")


class Phase:
    """Builds the forward or backward pass of one block, for a PhaseStep that runs it.

    Phases with equal `signature` differ only in their `numbers`, so the first one's graph can
    serve them all.
    """

    def __init__(
        self,
        builder: Builder,
        program: Program,
        stages: Sequence[Stage],
        store: ParameterStore,
        transfers: Transfers,
        step: PhaseStep,
    ) -> None:
        self._builder, self._program, self._step = builder, program, step
        self._store, self._transfers = store, transfers
        self._block = block = program.blocks[step.block]
        self._stages = [stages[index] for index in block.stages]
        self._trained = [n for n in block.parameters if step.backward and store.buffers[n].trained]
        self._input = stages[block.stages[0] - 1].graph.outputs[RESULT] if step.block else None
        self._output = self._stages[-1].graph.outputs.get(RESULT)
        self._random = any(SEED in stage.graph.inputs for stage in self._stages)
        self.name = f"{block.name}_{'backward' if step.backward else 'forward'}"
        self.controls = ("backward_scale",) if step.backward and self._output is None else ()
        self.carried = ("squared_norm",) if step.backward and block.updates else ()

    def signature(self) -> Hashable:
        block, step = self._block, self._step
        stages = tuple(
            (stage.graph, tuple(block.parameters.index(n) for n in stage.parameters.values()))
            for stage in self._stages
        )
        parameters = tuple(
            (self._store.buffers[name], name in step.resumed, self._completes(name))
            for name in block.parameters
        )
        return step.forward, step.backward, self._input, stages, parameters

    def numbers(self) -> dict[str, int]:
        # Inference needs no activation twice, so each block overwrites the one that it read.
        slot = self._program.batch.micro_batches if self._program.training else 0
        offsets = {f"offset {name}": self._store.offsets[name] for name in self._block.parameters}
        numbers = {"first_stage": self._block.stages[0]} if self._random else {}
        if self._input is not None:
            numbers["input_slot"] = (self._step.block - 1) * slot
        if self._output is not None and self._step.forward:
            numbers["output_slot"] = self._step.block * slot
        return {**numbers, **offsets}

    def build(self, tensors: Tensors) -> Tensors:
        """`tensors` are the numbers, controls and carried values. Returns the carried ones."""
        builder, ops = self._builder, self._builder.ops
        offsets = {name: tensors.pop(f"offset {name}") for name in self._block.parameters}
        squared_norm = tensors.pop("squared_norm", None)
        weights = self._store.load_weights(offsets)
        read = {name for stage in self._stages for name in stage.parameters.values()}
        tensors.update({f"weight {name}": weights[name] for name in weights if name in read})
        sums = {
            f"sum {name}": ops.init(weights[name].shape, builder.popxl.float32, init_type="zero")
            for name in self._trained
        }
        micro_batches = self._program.batch.micro_batches
        builder.loop(
            "micro_batches", micro_batches, self._micro_batch, {**tensors, **sums}, modified=sums
        )
        for name in self._trained:
            for shard in self._reduce(name, sums[f"sum {name}"], offsets[name]):
                if self._completes(name):
                    squared_norm = squared_norm + ops.sumsquare(shard)
        return dict.fromkeys(self.carried, squared_norm)

    def _completes(self, name: str) -> bool:
        return self._step.backward and name in self._block.updates

    def _reduce(self, name: str, total: DeviceTensor, offset: DeviceTensor) -> list[DeviceTensor]:
        """Store this replica's shards of a gradient, with whatever later blocks gave it."""
        ops, buffer = self._builder.ops, self._store.buffers[name]
        remote, shards = buffer.remote[GRADIENTS], []
        for entry, shard in zip(buffer.entries(offset), buffer.scatter_sum(total)):
            if name in self._step.resumed:
                shard = shard + ops.remote_load(remote, entry)
            ops.remote_store(remote, entry, shard)
            shards.append(shard)
        return shards

    def _micro_batch(self, index: DeviceTensor, tensors: Tensors) -> None:
        transfers, step = self._transfers, self._step
        streams = [name for stage in self._stages for name in stage.graph.streams]
        streams += [SEED] if self._random else []
        places = {name: (transfers.input_buffers[name], index) for name in streams}
        if self._input is not None:
            places[PREVIOUS] = self._activations(self._input, index + tensors["input_slot"])
        if step.backward and self._output is not None:
            places[_GRADIENT] = self._gradients(self._output, index)
        loaded = transfers.load(places)

        outputs, calls = self._forward(loaded, tensors)
        if step.forward and self._output is not None:
            place = self._activations(self._output, index + tensors["output_slot"])
            transfers.store(place, outputs[RESULT])
        elif step.forward:
            for name in self._program.outputs:
                transfers.send_output(name, outputs[name])
        if not step.backward:
            return

        if self._output is None:
            gradient = self._zeros_like(outputs["loss"]) + tensors["backward_scale"]
        else:
            gradient = loaded[_GRADIENT]
        gradient = self._backward(calls, gradient, tensors)
        if self._input is not None:
            transfers.store(self._gradients(self._input, index), gradient)

    def _forward(self, loaded: Tensors, tensors: Tensors) -> tuple[Tensors, list[Any]]:
        builder = self._builder
        outputs, calls = {RESULT: loaded.get(PREVIOUS)}, []
        for position, stage in enumerate(self._stages):
            values = {**loaded, PREVIOUS: outputs[RESULT]}
            values.update({own: tensors[f"weight {n}"] for own, n in stage.parameters.items()})
            if SEED in stage.graph.inputs:
                # From the stage's index alone, so that no phase split changes the masks.
                index = tensors["first_stage"] + builder.int32(position)
                values[SEED] = loaded[SEED] + builder.cast(index, builder.popxl.uint32)
            outputs, call = stage.graph.forward(values)
            calls.append((call, values[PREVIOUS]))
        return outputs, calls

    def _backward(self, calls: list[Any], gradient: DeviceTensor, tensors: Tensors) -> DeviceTensor:
        accumulate = self._builder.ops.var_updates.accumulate_
        for stage, (call, previous) in zip(reversed(self._stages), reversed(calls)):
            gradients = stage.graph.backward(call, gradient)
            for own, name in stage.parameters.items():
                if own in gradients:
                    accumulate(tensors[f"sum {name}"], gradients[own])
            if previous is not None:
                reached = PREVIOUS in gradients
                gradient = gradients[PREVIOUS] if reached else self._zeros_like(previous)
        return gradient

    def _zeros_like(self, tensor: DeviceTensor) -> DeviceTensor:
        return self._builder.ops.init(tensor.shape, tensor.dtype, init_type="zero")

    def _activations(self, spec: Any, offset: DeviceTensor) -> Place:
        slots = len(self._program.blocks) - 1 if self._program.training else 1
        return self._transfers.boundary("activations", spec, slots), offset

    def _gradients(self, spec: Any, offset: DeviceTensor) -> Place:
        """Each is read once, so a block overwrites the gradient that it read."""
        return self._transfers.boundary("gradients", spec, 1), offset
