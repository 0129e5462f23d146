"""A block's forward and backward passes over all of a step's micro-batches."""

from __future__ import annotations

from typing import Any, Hashable, Sequence

from ipu_lm.backends.popxl.builder import Builder, DeviceTensor, Tensors
from ipu_lm.backends.popxl.parameters import GRADIENTS, ParameterStore
from ipu_lm.backends.popxl.stages import SEED, Stage
from ipu_lm.backends.popxl.tracing import PREVIOUS, RESULT
from ipu_lm.backends.popxl.traffic import Place, Traffic
from ipu_lm.backends.popxl.visits import Visit
from ipu_lm.program.program import Program

_GRADIENT = "next stage"


class Phase:
    """A Visit that runs its block.

    Phases with equal `signature` differ only in their `numbers`, so the first one's graph can
    serve them all.
    """

    def __init__(
        self,
        builder: Builder,
        program: Program,
        stages: Sequence[Stage],
        store: ParameterStore,
        traffic: Traffic,
        visit: Visit,
    ) -> None:
        self._builder, self._program, self._visit = builder, program, visit
        self._store, self._traffic = store, traffic
        self._block = block = program.blocks[visit.block]
        self._stages = [stages[index] for index in block.stages]
        self._trained = [n for n in block.parameters if visit.backward and store.shelves[n].trained]
        self._input = stages[block.stages[0] - 1].graph.outputs[RESULT] if visit.block else None
        self._output = self._stages[-1].graph.outputs.get(RESULT)
        self._random = any(SEED in stage.graph.inputs for stage in self._stages)
        self.name = f"{block.name}_{'backward' if visit.backward else 'forward'}"
        self.controls = ("backward_scale",) if visit.backward and self._output is None else ()
        self.carried = ("squared_norm",) if visit.backward and block.updates else ()

    def signature(self) -> Hashable:
        block, visit = self._block, self._visit
        stages = tuple(
            (stage.graph, tuple(block.parameters.index(n) for n in stage.parameters.values()))
            for stage in self._stages
        )
        parameters = tuple(
            (self._store.shelves[name], name in visit.resumed, self._completes(name))
            for name in block.parameters
        )
        return visit.forward, visit.backward, self._input, stages, parameters

    def numbers(self) -> dict[str, int]:
        # Inference needs no activation twice, so each block overwrites the one that it read.
        slot = self._program.batch.micro_batches if self._program.training else 0
        offsets = {f"offset {name}": self._store.offsets[name] for name in self._block.parameters}
        numbers = {"first_stage": self._block.stages[0]} if self._random else {}
        if self._input is not None:
            numbers["input_slot"] = (self._visit.block - 1) * slot
        if self._output is not None and self._visit.forward:
            numbers["output_slot"] = self._visit.block * slot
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
        return self._visit.backward and name in self._block.updates

    def _reduce(self, name: str, total: DeviceTensor, offset: DeviceTensor) -> list[DeviceTensor]:
        """Store this replica's shards of a gradient, with whatever later blocks gave it."""
        ops, shelf = self._builder.ops, self._store.shelves[name]
        buffer, shards = shelf.buffers[GRADIENTS], []
        for entry, shard in zip(shelf.entries(offset), shelf.scatter_sum(total)):
            if name in self._visit.resumed:
                shard = shard + ops.remote_load(buffer, entry)
            ops.remote_store(buffer, entry, shard)
            shards.append(shard)
        return shards

    def _micro_batch(self, index: DeviceTensor, tensors: Tensors) -> None:
        traffic, visit = self._traffic, self._visit
        streams = [name for stage in self._stages for name in stage.graph.streams]
        streams += [SEED] if self._random else []
        places = {name: (traffic.input_buffers[name], index) for name in streams}
        if self._input is not None:
            places[PREVIOUS] = self._activations(self._input, index + tensors["input_slot"])
        if visit.backward and self._output is not None:
            places[_GRADIENT] = self._gradients(self._output, index)
        loaded = traffic.load(places)

        outputs, calls = self._forward(loaded, tensors)
        if visit.forward and self._output is not None:
            place = self._activations(self._output, index + tensors["output_slot"])
            traffic.store(place, outputs[RESULT])
        elif visit.forward:
            for name in self._program.outputs:
                traffic.send_output(name, outputs[name])
        if not visit.backward:
            return

        if self._output is None:
            gradient = self._zeros_like(outputs["loss"]) + tensors["backward_scale"]
        else:
            gradient = loaded[_GRADIENT]
        gradient = self._backward(calls, gradient, tensors)
        if self._input is not None:
            traffic.store(self._gradients(self._input, index), gradient)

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
        return self._traffic.boundary("activations", spec, slots), offset

    def _gradients(self, spec: Any, offset: DeviceTensor) -> Place:
        """Each is read once, so a block overwrites the gradient that it read."""
        return self._traffic.boundary("gradients", spec, 1), offset
