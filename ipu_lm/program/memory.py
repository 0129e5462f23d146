"""Estimates of peak memory, by what each back end keeps where. Rows are taken to be full."""

from __future__ import annotations

import math
from dataclasses import dataclass
from typing import Iterator, Mapping, Sequence

from ipu_lm.program.costs import GraphCosts, Parameters
from ipu_lm.program.layout import Layout
from ipu_lm.program.target import IPU_TILES, STREAMING_MEMORY, Target

KINDS = ("weights", "gradients", "moments", "activations", "temporaries", "reserved")
# An assumption: only the compiler knows what code, exchange buffers and uneven tiles take.
IPU_RESERVE = 0.15
# Freed memory that an allocator holds on to, as a share of the tensors; seen on a CPU with glibc.
ALLOCATOR_RESERVE = 0.10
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
    def __init__(self, costs: GraphCosts, target: Target, layout: Layout) -> None:
        self._costs, self._target, self._layout = costs, target, layout
        self._element = _FLOAT32 if target.precision == "float32" else 2
        self._rows = layout.batch.micro_batch_size
        # IPUs divide what they store among the replicas.
        self._shards = layout.batch.replicas if target.is_ipu else 1
        self._saved = [self._saved_bytes(stage) for stage in range(len(costs.stages))]
        self._scratch = [self._scratch_bytes(stage) for stage in range(len(costs.stages))]

    def usages(self) -> list[Usage]:
        """One for each device of a replica, then one for wherever it offloads."""
        return list(self._pipelined() if self._layout.order else self._phased())

    def worst(self) -> Usage:
        return max(self.usages(), key=lambda usage: usage.excess)

    def pipeline_device(self, place: str, blocks: Mapping[int, range]) -> Usage:
        """A device that holds these blocks of the pipeline, given by their positions in it."""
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
            yield self.pipeline_device(self._device_name(0), dict(enumerate(layout.blocks)))
            return
        for device in range(layout.devices):
            yield self.pipeline_device(self._device_name(device), layout.blocks_on(device))
        if layout.offload == "ram":
            held = (layout.blocks_on(device).values() for device in range(layout.devices))
            most = max(self._costs.parameters(*blocks).trainable for blocks in held)
            yield self._in_store({"moments": self._moments(most)})

    def _pipeline_activations(self, block: int, stages: range) -> tuple[int, int]:
        """Bytes that wait for the backward pass, and bytes that live only while the block runs."""
        layout = self._layout
        if not layout.training:
            # At worst a whole step's inputs queue. IPUs move in lockstep.
            queued = 1 if self._target.is_ipu else layout.batch.micro_batches
            return queued * self._boundary(stages.start), 0
        in_flight = layout.clock.in_flight(block)
        saved = self._saved[stages.start : stages.stop]
        if not layout.recomputes(block):
            return in_flight * (self._boundary(stages.start) + sum(saved)), 0
        if layout.order == "lockstep":
            return in_flight * sum(self._boundary(stage) for stage in stages), max(saved)
        return in_flight * self._boundary(stages.start), sum(saved)

    def _phased(self) -> Iterator[Usage]:
        layout, place = self._layout, self._device_name(0)
        phases, everything = layout.blocks, self._costs.parameters(*layout.blocks)
        stored = [layout.batch.micro_batches * self._boundary(phase.start) for phase in phases]
        in_ram_anyway = layout.offload == "ram" and self._target.backend == "cpu"
        if layout.offload == "none" or in_ram_anyway:
            peaks = [
                self._computing(phase, everything, _waiting(stored, index, layout.training))
                for index, phase in enumerate(phases)
            ]
            yield self._on_device(place, max(peaks, key=_total))
            return
        peaks = []
        for index, phase in enumerate(phases):
            if self._target.is_ipu:
                # PopXL updates a small slice at a time, so its update pass is never the peak.
                loaded = self._costs.parameters(phase)
            else:
                # The torch back end loads the next phase while this one runs or is updated.
                loaded = self._costs.parameters(*phases[index : index + 2])
                peaks.append(self._at_rest(loaded))
            peaks.append(self._computing(phase, loaded, self._boundary(phase.start), moments=False))
        yield self._on_device(place, max(peaks, key=_total))
        yield self._in_store({**self._at_rest(everything), "activations": sum(stored)})

    def _computing(
        self, phase: range, loaded: Parameters, waiting: int, moments: bool = True
    ) -> dict[str, int]:
        kinds = self._state(loaded, computing=self._costs.parameters(phase))
        kinds["moments"] *= moments
        kinds["activations"] = waiting + sum(self._saved[phase.start : phase.stop])
        kinds["temporaries"] = self._temporaries(phase)
        return kinds

    def _state(self, held: Parameters, computing: Parameters) -> dict[str, int]:
        """Off an IPU, half precision computes with a copy of float32 weights."""
        if self._target.is_ipu:
            weights = held.total * self._element
        else:
            copy = computing.total * self._element if self._element != _FLOAT32 else 0
            weights = held.total * _FLOAT32 + copy
        gradients = held.trainable * _FLOAT32 * self._layout.training
        moments = self._moments(held.trainable)
        return {"weights": weights, "gradients": gradients, "moments": moments}

    def _at_rest(self, held: Parameters) -> dict[str, int]:
        """As the store keeps them, and as the update pass loads them."""
        kinds = self._state(held, computing=Parameters(0, 0, 0))
        kinds["weights"] //= self._shards
        kinds["gradients"] //= self._shards
        return kinds

    def _moments(self, elements: int) -> int:
        return self._layout.moments * _FLOAT32 * math.ceil(elements / self._shards)

    def _boundary(self, stage: int) -> int:
        """A micro-batch's input to a stage."""
        return self._costs.stages[stage - 1].output * self._element * self._rows if stage else 0

    def _temporaries(self, stages: range) -> int:
        return max(self._scratch[stages.start : stages.stop])

    def _saved_bytes(self, stage: int) -> int:
        cost, element = self._costs.stages[stage], self._element_in(stage)
        # An IPU redraws a dropout mask from its seed, where others keep a byte an element.
        # The CPU's attention kernel reapplies the mask, where others keep the masked copy.
        mask = 0 if self._target.is_ipu else 1
        copy = 0 if self._target.backend == "cpu" else element
        row = cost.saved * element + cost.dropped * (mask + copy)
        return row * self._rows * self._layout.training

    def _scratch_bytes(self, stage: int) -> int:
        """The largest operation's operand and result, and a weight's gradient in the making."""
        operands = 2 * self._costs.stages[stage].largest * self._element_in(stage) * self._rows
        operands += self._boundary(stage)
        adds_in_place = self._target.backend == "cpu" and self._element == _FLOAT32
        if adds_in_place or not self._layout.training:
            return operands
        return operands + self._costs.parameters(range(stage, stage + 1)).largest * self._element

    def _element_in(self, stage: int) -> int:
        """A head computes its losses in float32."""
        return _FLOAT32 if stage == len(self._costs.stages) - 1 else self._element

    def _device_name(self, device: int) -> str:
        if self._target.is_ipu:
            return f"IPU {device}"
        name = "GPU" if self._target.backend == "cuda" else "process"
        return f"the {name}" if self._target.plays_all_devices else f"{name} {device}"

    def _on_device(self, place: str, kinds: Mapping[str, int]) -> Usage:
        target = self._target
        if target.is_ipu:
            io_share = target.ipu.io_tiles / IPU_TILES if target.backend == "popxl" else 0
            reserved = target.memory * (IPU_RESERVE + io_share)
        else:
            reserved = _total(kinds) * ALLOCATOR_RESERVE
        return Usage(place, {**kinds, "reserved": int(reserved)}, target.memory)

    def _in_store(self, kinds: Mapping[str, int]) -> Usage:
        if self._target.is_ipu:
            return Usage("Streaming Memory", kinds, STREAMING_MEMORY)
        if self._layout.offload == "disk":
            return Usage("the disk", kinds, None)
        return Usage("host RAM", kinds, self._target.host_memory)


def _waiting(stored: Sequence[int], phase: int, training: bool) -> int:
    """Training keeps every earlier phase's inputs, and inference uses them up."""
    return sum(stored[: phase + 1]) if training else max(stored[phase : phase + 2])


def _total(kinds: Mapping[str, int]) -> int:
    return sum(kinds.values())
