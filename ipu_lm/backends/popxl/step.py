"""A whole Program as one Ir: a loop over steps, and in it a loop over each run of like phases."""

from __future__ import annotations

import itertools
from typing import Any, Iterator, Sequence

from graphs import Graph
from ipu_lm.backends.popxl.builder import Builder, DeviceTensor, Tensors, identifier
from ipu_lm.backends.popxl.parameters import ParameterStore
from ipu_lm.backends.popxl.phases import Phase, PhaseStep, phase_steps
from ipu_lm.backends.popxl.stages import SEED, lower_stages
from ipu_lm.backends.popxl.transfers import Transfers
from ipu_lm.backends.popxl.updates import BlockUpdate, Updater
from ipu_lm.core.state import State
from ipu_lm.program.instructions import Clip
from ipu_lm.program.program import Program

# What the host tells each training step, and hears back. None of it is compiled in.
CONTROLS = ("learning_rate", "backward_scale", "active", "earlier_updates")
REPORTS = ("grad_norm", "applies")


class DeviceProgram:
    """Builds the Ir. The host then needs `store`, `transfers` and, to train, the two streams."""

    controls: Any
    reports: Any

    def __init__(self, builder: Builder, graph: Graph, program: Program, state: State) -> None:
        self._builder, self._program = builder, program
        self._stages = lower_stages(builder, graph, program)
        popxl, batch = builder.popxl, program.batch
        builder.ir.num_host_transfers = batch.device_iterations * batch.micro_batches
        with builder.ir.main_graph, popxl.in_sequence():
            self.store = ParameterStore(builder, graph, program, state)
            self.transfers = Transfers(builder, batch.micro_batches)
            for name, stream in graph.inputs.items():
                if any(name in stage.graph.streams for stage in self._stages):
                    dtype = popxl.float32 if stream.dtype.is_floating_point else popxl.int32
                    self.transfers.add_input(name, (batch.micro_batch_size, *stream.shape), dtype)
            if any(SEED in stage.graph.inputs for stage in self._stages):
                self.transfers.add_input(SEED, (2,), popxl.uint32)
            carried = {}
            if program.optimizer:
                self._updater = Updater(builder, program.optimizer)
                self.controls = popxl.h2d_stream((len(CONTROLS),), popxl.float32, "controls")
                self.reports = popxl.d2h_stream((len(REPORTS),), popxl.float32, "reports")
                carried["updates"] = builder.float32(0)
            # The executable cache hashes graphs' names, and hardly any session option.
            name = f"steps_with_{builder.io_tiles}_io_tiles"
            builder.loop(name, batch.device_iterations, self._step, {}, carried=carried)

    def _step(self, _: DeviceTensor, tensors: Tensors) -> Tensors:
        builder, ops = self._builder, self._builder.ops
        self.transfers.fetch_inputs()
        if self._program.training:
            tensors.update(self._unpack(CONTROLS, ops.host_load(self.controls)))
            tensors["squared_norm"] = ops.init((), builder.popxl.float32, init_type="zero")
        for run in self._runs():
            if run is None:
                tensors.update(self._updater.clip(tensors))
                reports = [builder.cast(tensors[name], builder.popxl.float32) for name in REPORTS]
                ops.host_store(self.reports, ops.concat([each.reshape((1,)) for each in reports]))
            else:
                tensors.update(self._loop_over(run, tensors))
        return tensors

    def _runs(self) -> Iterator[list[Phase | BlockUpdate] | None]:
        """Consecutive steps that one graph can serve, and None for the Clip."""
        parts = (
            None if isinstance(step, Clip) else self._part(step)
            for step in phase_steps(self._program)
            if isinstance(step, Clip) or self._is_needed(step)
        )
        for signature, run in itertools.groupby(parts, lambda part: part and part.signature()):
            yield None if signature is None else [part for part in run if part]

    def _is_needed(self, step: PhaseStep) -> bool:
        """Whether a phase's pass or update has anything to do.

        Frozen blocks need no update, and no gradient unless an earlier block learns.
        """
        blocks = self._program.blocks
        if step.update:
            return bool(blocks[step.block].updates)
        return step.forward or any(block.updates for block in blocks[: step.block + 1])

    def _part(self, step: PhaseStep) -> Phase | BlockUpdate:
        if step.update:
            return BlockUpdate(self._updater, self.store, self._program.blocks[step.block])
        return Phase(self._builder, self._program, self._stages, self.store, self.transfers, step)

    def _loop_over(self, run: Sequence[Phase | BlockUpdate], tensors: Tensors) -> Tensors:
        """The first part's graph, repeated with each part's row of a constant table."""
        builder, first = self._builder, run[0]
        table = [list(part.numbers().values()) for part in run]

        def iteration(index: DeviceTensor, inputs: Tensors) -> Tensors:
            if table[0]:
                row = builder.ops.gather(builder.int32(table), index)
                inputs.update(self._unpack(list(first.numbers()), row))
            return first.build(inputs)

        shared = {name: tensors[name] for name in first.controls}
        carried = {name: tensors[name] for name in first.carried}
        return builder.loop(identifier(first.name), len(run), iteration, shared, carried=carried)

    def _unpack(self, names: Sequence[str], vector: DeviceTensor) -> Tensors:
        builder = self._builder
        return {
            name: builder.reshape(builder.narrow(vector, 0, index, index + 1), ())
            for index, name in enumerate(names)
        }
