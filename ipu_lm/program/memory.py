"""Estimates of peak memory, by what each back end keeps where. Rows are taken to be full."""

from __future__ import annotations

import math
from dataclasses import dataclass
from typing import Iterator, Mapping, Sequence

from ipu_lm.program.costs import GraphCosts, Parameters
from ipu_lm.program.program import Layout
from ipu_lm.program.target import IPU_TILES, Target

KINDS = ("weights", "gradients", "moments", "activations", "temporaries", "reserved")
# Replicas in several processes exchange gradients, and then weights, in buckets.
BUCKET_ELEMENTS, BUCKETS_UNDER_WAY = 2**22, 3
_FLOAT32 = 4


@dataclass(frozen=True)
class Usage:
    """Bytes of each kind in one place, when it is fullest. A disk has no known limit."""

    place: str
    kinds: Mapping[str, int]
    limit: int | None

    @property
    def total(self) -> int:
        return sum(self.kinds.values())

    @property
    def excess(self) -> int:
        return 0 if self.limit is None else max(0, self.total - self.limit)


def format_bytes(count: int) -> str:
    for unit, size in (("TB", 10**12), ("GB", 10**9), ("MB", 10**6), ("kB", 10**3)):
        if count >= size:
            decimals = 2 if count < 10 * size else 1 if count < 100 * size else 0
            return f"{count / size:.{decimals}f} {unit}"
    return f"{count} B"


class MemoryModel:
    """Estimates a layout's peak memory from its stages' costs and its back end's rules.

    `in_flight` has the most micro-batches that each block of a pipeline holds, as a replay of the
    program counts them. A search has no program yet, and goes by the order's closed form.
    """

    def __init__(
        self,
        costs: GraphCosts,
        target: Target,
        layout: Layout,
        in_flight: Sequence[int] | None = None,
    ) -> None:
        self._costs, self._target, self._layout = costs, target, layout
        self._rules, self._in_flight = target.spec.memory, in_flight
        self._element = _FLOAT32 if target.precision == "float32" else 2
        self._rows = layout.batch.micro_batch_size
        self._shards = 1 if target.plays_all_devices else layout.batch.replicas
        if not target.spec.compiled:  # Filler is then never computed.
            self._rows = min(self._rows, layout.batch.real_rows or self._rows)
        modules = costs.graph.stages
        self._checkpointed = [getattr(stage, "checkpointed", True) for stage in modules]
        # A head computes its losses in float32.
        in_float32 = [*(getattr(stage, "in_float32", False) for stage in modules[:-1]), True]
        self._elements = [_FLOAT32 if is_wide else self._element for is_wide in in_float32]
        self._saved = [self._saved_bytes(stage) for stage in range(len(costs.stages))]
        self._scratch = [self._scratch_bytes(stage) for stage in range(len(costs.stages))]

    def usages(self) -> list[Usage]:
        """Return the usage of each device of a replica, and then of wherever it offloads."""
        return list(self._pipelined() if self._layout.order else self._phased())

    def worst(self) -> Usage:
        return max(self.usages(), key=lambda usage: usage.excess)

    def pipeline_device(self, place: str, blocks: Mapping[int, range]) -> Usage:
        """Estimate the usage of a device that holds these blocks, keyed by pipeline position."""
        parameters = self._costs.parameters(*blocks.values())
        kinds = self._state(parameters, computing=parameters)
        waiting, running = zip(*(self._pipeline_activations(*block) for block in blocks.items()))
        kinds["activations"] = sum(waiting) + max(running)
        kinds["temporaries"] = max(self._temporaries(stages) for stages in blocks.values())
        if self._layout.offload == "ram":
            # The update fetches one tensor's moments at a time, once the activations are gone.
            fetched = self._moments(parameters.largest)
            kinds["moments"] = max(0, fetched - kinds["activations"] - kinds["temporaries"])
        return self._on_device(place, kinds)

    def _pipelined(self) -> Iterator[Usage]:
        layout = self._layout
        if self._target.plays_all_devices:
            everything = {index: block.stages for index, block in enumerate(layout.blocks)}
            yield self.pipeline_device(self._device_name(0), everything)
            return
        for device in range(layout.depth):
            yield self.pipeline_device(self._device_name(device), layout.stages_on(device))
        if layout.offload == "ram":
            held = (layout.stages_on(device).values() for device in range(layout.depth))
            most = max(self._costs.parameters(*blocks).trainable for blocks in held)
            yield self._in_store({"moments": self._moments(most)})

    def _pipeline_activations(self, block: int, stages: range) -> tuple[int, int]:
        """Bytes that wait for the backward pass, and bytes that live only while the block runs."""
        layout = self._layout
        if not layout.differentiated(stages):
            # At worst a whole step's inputs queue, unless the devices move in lockstep.
            queued = 1 if layout.order == "lockstep" else layout.batch.micro_batches
            return queued * self._boundary(stages.start), 0
        in_flight = self._in_flight[block] if self._in_flight else layout.ticks.in_flight(block)
        saved = self._saved[stages.start : stages.stop]
        if not layout.recomputes(block):
            return in_flight * (self._boundary(stages.start) + sum(saved)), 0
        if layout.order == "lockstep":
            # Stages with no checkpoint between them are recomputed together.
            joined = [stage for stage in stages[:-1] if not self._checkpointed[stage]]
            kept = sum(self._boundary(stage) for stage in stages if stage - 1 not in joined)
            return in_flight * kept, max(saved) + sum(self._saved[stage] for stage in joined)
        # Deferred products keep their operands, which take about as much as the activations.
        deferred = min(layout.ticks.lag(block), in_flight - 1) * sum(saved)
        inputs = in_flight * self._boundary(layout.differentiated(stages).start)
        return inputs + deferred, sum(saved)

    def _phased(self) -> Iterator[Usage]:
        layout, place = self._layout, self._device_name(0)
        phases = [block.stages for block in layout.blocks]
        everything = self._costs.parameters(*phases)
        stored = [layout.batch.micro_batches * self._boundary(phase.start) for phase in phases]
        if layout.offload == "none" or (layout.offload == "ram" and not self._rules.separate):
            peaks = [
                self._computing(phase, everything, self._waiting(stored, index))
                for index, phase in enumerate(phases)
            ]
            yield self._on_device(place, max(peaks, key=_total))
            return
        peaks = []
        for index, phase in enumerate(phases):
            if self._rules.prefetches:
                loaded = self._costs.parameters(*phases[index : index + 2])
                peaks.append(self._at_rest(loaded))
            else:
                # It updates a small slice at a time, so its update pass is never the peak.
                loaded = self._costs.parameters(phase)
            peaks.append(
                {**self._computing(phase, loaded, self._boundary(phase.start)), "moments": 0}
            )
        yield self._on_device(place, max(peaks, key=_total))
        yield self._in_store({**self._at_rest(everything), "activations": sum(stored)})

    def _waiting(self, stored: Sequence[int], phase: int) -> int:
        """Return the size of the stored activations while a phase runs.

        A phase's inputs are kept for its backward pass, if it has one.
        """
        if not self._layout.runs_backward(phase):
            return max(stored[phase : phase + 2])
        return sum(stored[i] for i in range(phase + 1) if self._layout.runs_backward(i))

    def _computing(self, phase: range, loaded: Parameters, waiting: int) -> dict[str, int]:
        kinds = self._state(loaded, computing=self._costs.parameters(phase))
        kinds["activations"] = waiting + sum(self._saved[phase.start : phase.stop])
        kinds["temporaries"] = self._temporaries(phase)
        return kinds

    def _state(self, held: Parameters, computing: Parameters) -> dict[str, int]:
        if self._rules.master_weights and self._element != _FLOAT32:
            frozen = held.total - held.trainable  # These have no master copy.
            weights = held.trainable * _FLOAT32 + (computing.trainable + frozen) * self._element
        else:
            weights = held.total * self._element
        gradients = held.trainable * _FLOAT32 if self._layout.training else 0
        moments = self._moments(held.trainable)
        return {"weights": weights, "gradients": gradients, "moments": moments}

    def _at_rest(self, held: Parameters) -> dict[str, int]:
        """Return the bytes of each kind of state as it is stored, and as the update loads it."""
        kinds = self._state(held, computing=Parameters(0, 0, 0))
        if self._rules.shards_state:
            kinds["weights"] //= self._shards
            kinds["gradients"] //= self._shards
        return kinds

    def _moments(self, elements: int) -> int:
        return len(self._layout.moments) * _FLOAT32 * math.ceil(elements / self._shards)

    def _boundary(self, stage: int) -> int:
        """Return the bytes of a micro-batch's input to a stage."""
        if stage == 0:
            return 0
        cost = self._costs.stages[stage - 1]
        return (cost.output * self._element + cost.other_output) * self._rows

    def _temporaries(self, stages: range) -> int:
        scratch = max(self._scratch[stages.start : stages.stop])
        if self._shards == 1 or not (self._layout.training and self._target.spec.uses_processes):
            return scratch
        exchanged = min(
            BUCKET_ELEMENTS * BUCKETS_UNDER_WAY, self._costs.parameters(stages).trainable
        )
        return scratch + 2 * _FLOAT32 * exchanged * (self._shards - 1) // self._shards

    def _saved_bytes(self, stage: int) -> int:
        if stage < self._layout.first_trained:
            return 0
        cost, element = self._costs.stages[stage], self._elements[stage]
        mask = 1 if self._rules.keeps_dropout_mask else 0
        copy = element if self._rules.keeps_dropout_result else 0
        overhead = self._rules.saved_overhead if element != _FLOAT32 else 0
        scores = self._scores(stage)
        dropped = cost.dropped + scores if cost.dropped else 0
        saved = int((cost.saved + scores) * (1 + overhead) * element)
        if self._rules.widens:
            saved += cost.widened * (_FLOAT32 - element)
        saved += cost.logits * self._rules.log_softmax_copies * _FLOAT32
        return (saved + dropped * (mask + copy)) * self._rows

    def _scores(self, stage: int) -> int:
        """Count the attention scores that exist whole. With any dropout, these have it too."""
        cost, rules = self._costs.stages[stage], self._rules
        is_fused = rules.fuses_attention_dropout if cost.dropped else rules.fuses_attention
        return 0 if is_fused else cost.scores

    def _scratch_bytes(self, stage: int) -> int:
        """The largest operation's operand and result, and a weight's gradient in the making."""
        largest = max(self._costs.stages[stage].largest, self._scores(stage))
        operands = 2 * largest * self._elements[stage] * self._rows
        operands += self._boundary(stage)
        adds_in_place = self._rules.accumulates_in_place and self._target.precision != "float16"
        # A slice of a table is not in a module that has such a kernel.
        if (adds_in_place and self._costs.slices == 1) or not self._layout.training:
            return operands
        return operands + self._costs.parameters(range(stage, stage + 1)).largest * self._element

    def _device_name(self, device: int) -> str:
        name = self._target.spec.device
        return f"the {name}" if self._target.plays_all_devices else f"{name} {device}"

    def _on_device(self, place: str, kinds: Mapping[str, int]) -> Usage:
        target, rules = self._target, self._rules
        io_tiles = target.ipu.io_tiles_for(self._layout.batch.micro_batches)
        io_share = io_tiles / IPU_TILES if target.spec.reads("io_tiles") else 0
        reserved = target.memory * (rules.device_overhead + io_share)
        reserved += _total(kinds) * rules.tensor_overhead
        return Usage(place, {**kinds, "reserved": int(reserved)}, target.memory)

    def _in_store(self, kinds: Mapping[str, int]) -> Usage:
        if self._layout.offload == "disk":
            return Usage("the disk", kinds, None)
        if self._rules.pins_store:
            sizes = [tensor.numel() for tensor in self._costs.graph.parameters()]
            growth = sum(1 << (size - 1).bit_length() for size in sizes) / max(1, sum(sizes))
            kinds = {**kinds, "reserved": int(_total(kinds) * max(0, growth - 1))}
        return Usage(self._rules.store, kinds, self._rules.store_size or self._target.host_memory)


def _total(kinds: Mapping[str, int]) -> int:
    return sum(kinds.values())
