"""A block's forward and backward passes over all of a step's micro-batches."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any, Collection, Hashable, Iterator, Mapping, Sequence

from ipu_lm.backends.popxl.builder import Builder, DeviceTensor, Tensors
from ipu_lm.backends.popxl.parameters import GRADIENTS, ParameterStore
from ipu_lm.backends.popxl.stages import SEED, Spec, Stage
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
        # The boundaries after each block but the last, and this block's two.
        self._boundaries = [stages[each.stages[-1]].graph.outputs for each in program.blocks[:-1]]
        self._last = step.block == len(self._boundaries)
        self._inputs = self._boundaries[step.block - 1] if step.block else {}
        self._outputs = {} if self._last else self._boundaries[step.block]
        self._graded_inputs = stages[block.stages[0] - 1].graph.graded if step.block else ()
        self._graded_outputs = (
            self._stages[-1].graph.graded if step.backward and not self._last else ()
        )
        self._random = any(SEED in stage.graph.inputs for stage in self._stages)
        self.name = f"{block.name}_{'backward' if step.backward else 'forward'}"
        self.controls = ("backward_scale",) if step.backward and self._last else ()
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
        inputs = tuple(self._inputs.items()), self._graded_inputs
        return step.forward, step.backward, inputs, stages, parameters

    def numbers(self) -> dict[str, int]:
        step = self._step
        numbers = {f"offset {name}": self._store.offsets[name] for name in self._block.parameters}
        if self._random:
            numbers["first_stage"] = self._block.stages[0]
        for key, spec in self._inputs.items():
            numbers[f"read {key}"] = self._first_entry(step.block - 1, key, spec)
        for key, spec in self._outputs.items() if step.forward else ():
            numbers[f"write {key}"] = self._first_entry(step.block, key, spec)
        return numbers

    def build(self, tensors: Tensors) -> Tensors:
        """Build the pass from its numbers, controls and carried values. Return the carried ones."""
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
        self._run_micro_batches({**tensors, **sums}, sums)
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
        for entry, shard in zip(buffer.entries(offset), buffer.scatter_gradient(total)):
            if name in self._step.resumed:
                shard = shard + ops.remote_load(remote, entry)
            ops.remote_store(remote, entry, shard)
            shards.append(buffer.summed_gradient(shard))
        return shards

    def _run_micro_batches(self, shared: Tensors, modified: Collection[str]) -> None:
        builder, transfers = self._builder, self._transfers

        def in_turn(index: DeviceTensor, tensors: Tensors) -> None:
            loaded = transfers.exchange(self._places(index, tensors))
            # Only an operation between two exchanges orders them, and a stage may have none.
            index = index + builder.int32(0)
            transfers.exchange({}, self._stores(index, self._micro_batch(loaded, tensors), tensors))

        if builder.io_tiles:
            self._overlap_micro_batches(shared, modified)
        else:
            count = self._program.batch.micro_batches
            builder.loop("micro_batches", count, in_turn, shared, modified=modified)

    def _overlap_micro_batches(self, shared: Tensors, modified: Collection[str]) -> None:
        """Run the micro-batches, with the I/O tiles loading the next and storing the last."""
        builder, transfers = self._builder, self._transfers
        count = self._program.batch.micro_batches

        def at(number: int) -> DeviceTensor:
            return builder.ops.init((), builder.popxl.int32) + builder.int32(number)

        def turn(tensors: Tensors, stored: DeviceTensor, following: DeviceTensor) -> Tensors:
            """Compute one micro-batch, while loading the next and storing the one before."""
            loads = {} if following is None else self._places(following, tensors)
            stores = [] if stored is None else self._stores(stored, _part("out", tensors), tensors)
            loading = transfers.exchange(loads, stores)
            results = self._micro_batch(_part("in", tensors), tensors)
            arrived = _marked("in", transfers.receive(loading))
            return {**arrived, **_marked("out", transfers.hand_over(results))}

        def middle(index: DeviceTensor, tensors: Tensors) -> Tensors:
            return turn(tensors, index, index + builder.int32(2))

        carried = _marked("in", transfers.receive(transfers.exchange(self._places(at(0), shared))))
        carried = turn({**shared, **carried}, None, at(1))
        if count > 2:
            carried = builder.loop(
                "micro_batches", count - 2, middle, shared, carried=carried, modified=modified
            )
        carried = turn({**shared, **carried}, at(count - 2), None)
        transfers.exchange({}, self._stores(at(count - 1), _part("out", carried), shared))

    def _places(self, index: DeviceTensor, tensors: Tensors) -> dict[str, Place]:
        """Where a micro-batch's streams, boundary and gradients wait."""
        streams = [name for stage in self._stages for name in stage.graph.streams]
        streams += [SEED] if self._random else []
        places = {name: (self._transfers.input_buffers[name], index) for name in streams}
        for key, spec in self._inputs.items():
            places[key] = self._activations(key, spec, index + tensors[f"read {key}"])
        for key in self._graded_outputs:
            places[f"gradient of {key}"] = self._gradients(key, self._outputs[key], index)
        return places

    def _stores(self, index: DeviceTensor, results: Tensors, tensors: Tensors) -> list[Any]:
        """Each of a micro-batch's results, with its place or the name of its output stream."""
        places: dict[str, Place | str] = {f"output {name}": name for name in self._program.outputs}
        for key, spec in self._outputs.items() if self._step.forward else ():
            places[key] = self._activations(key, spec, index + tensors[f"write {key}"])
        for key in self._graded_inputs if self._step.backward else ():
            places[f"gradient of {key}"] = self._gradients(key, self._inputs[key], index)
        return [(places[key], tensor) for key, tensor in results.items()]

    def _micro_batch(self, loaded: Tensors, tensors: Tensors) -> Tensors:
        """Returns the boundary or the outputs, and the gradients for the block before."""
        outputs, calls = self._forward(loaded, tensors)
        results = {key: outputs[key] for key in self._outputs if self._step.forward}
        for name in self._program.outputs if self._step.forward and self._last else ():
            results[f"output {name}"] = self._transfers.as_output(name, outputs[name])
        if not self._step.backward:
            return results

        gradients = {key: loaded[f"gradient of {key}"] for key in self._graded_outputs}
        if self._last:
            zeros = self._builder.ops.init(outputs["loss"].shape, outputs["loss"].dtype)
            gradients["loss"] = zeros + tensors["backward_scale"]
        gradients = self._backward(calls, gradients, tensors)
        return {**results, **{f"gradient of {key}": gradients[key] for key in self._graded_inputs}}

    def _forward(self, loaded: Tensors, tensors: Tensors) -> tuple[Tensors, list[Any]]:
        builder = self._builder
        outputs, calls = loaded, []
        for position, stage in enumerate(self._stages):
            values = {**loaded, **outputs}
            values.update({own: tensors[f"weight {n}"] for own, n in stage.parameters.items()})
            if SEED in stage.graph.inputs:
                # From the stage's index alone, so that no phase split changes the masks.
                index = tensors["first_stage"] + builder.int32(position)
                values[SEED] = loaded[SEED] + builder.cast(index, builder.popxl.uint32)
            outputs, call = stage.graph.forward(values)
            calls.append(call)
        return outputs, calls

    def _backward(self, calls: list[Any], gradients: Tensors, tensors: Tensors) -> Tensors:
        accumulate = self._builder.ops.var_updates.accumulate_
        for stage, call in zip(reversed(self._stages), reversed(calls)):
            gradients = stage.graph.backward(call, gradients)
            for own, name in stage.parameters.items():
                if own in gradients:
                    accumulate(tensors[f"sum {name}"], gradients[own])
        return gradients

    def _first_entry(self, boundary: int, key: str, spec: Spec) -> int:
        """Return a boundary's offset in its remote buffer.

        Inference needs no activation twice, so each block overwrites the one that it read.
        """
        earlier = self._boundaries[:boundary] if self._program.training else []
        return _count(earlier, key, spec) * self._program.batch.micro_batches

    def _activations(self, key: str, spec: Spec, offset: DeviceTensor) -> Place:
        slots = _count(self._boundaries, key, spec) if self._program.training else 1
        return self._transfers.boundary("activations", key, spec, slots), offset

    def _gradients(self, key: str, spec: Spec, offset: DeviceTensor) -> Place:
        """Return a boundary gradient's place. Each is read once, so all blocks share it."""
        return self._transfers.boundary("gradients", key, spec, 1), offset


def _count(boundaries: Sequence[Mapping[str, Spec]], key: str, spec: Spec) -> int:
    """How many of the boundaries have such a tensor, and so share a buffer for it."""
    return sum(boundary.get(key) == spec for boundary in boundaries)


def _marked(mark: str, tensors: Tensors) -> Tensors:
    return {f"{mark}: {key}": tensor for key, tensor in tensors.items()}


def _part(mark: str, tensors: Tensors) -> Tensors:
    """Select the tensors that `_marked` gave this mark, under their own names."""
    prefix = f"{mark}: "
    return {key[len(prefix) :]: each for key, each in tensors.items() if key.startswith(prefix)}
