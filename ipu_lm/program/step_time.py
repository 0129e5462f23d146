"""Estimates how long a step takes, from the speeds of a back end's devices. Rows count as full."""

from __future__ import annotations

import dataclasses
import math
from dataclasses import dataclass
from typing import Callable, Mapping, NamedTuple, Sequence

from ipu_lm.program.costs import GraphCosts
from ipu_lm.program.instructions import Kind, Load, Receive, Store
from ipu_lm.program.program import Layout, Program
from ipu_lm.program.replay import PassTimes, simulate
from ipu_lm.program.schedules import schedule
from ipu_lm.program.target import Target

_FLOAT32 = 4


@dataclass(frozen=True)
class Speeds:
    """What one device does in a second. Its link to the others is the target's."""

    basis: str  # where the figures come from, in a few words
    work: float  # in the units of `Cost.work`
    update: float  # parameters
    store: float  # bytes to or from where the layout offloads
    # If they were timed: each stage's seconds for a row, and to make its weights ready for use.
    stages: Sequence[PassTimes] | None = None
    loads: Sequence[float] | None = None


class StepTime(NamedTuple):
    """The seconds of a step on its busiest device."""

    computing: float
    waiting: float  # for other devices to compute
    transfers: float  # between devices, and to and from the store
    collectives: float
    update: float

    @property
    def total(self) -> float:
        return sum(self)


def estimate_step(layout: Layout, costs: GraphCosts, target: Target, speeds: Speeds) -> StepTime:
    """Estimate a step's time, assuming that no transfer or collective overlaps with computing."""
    step = _Step(layout, costs, target, speeds)
    computing, waiting, between_devices = step.passes()
    transfers = between_devices + step.stored_bytes() / speeds.store
    return StepTime(computing, waiting, transfers, step.collectives(), step.update())


class _Step:
    """A layout's step, of which only enough micro-batches are played to reach a steady pace."""

    def __init__(self, layout: Layout, costs: GraphCosts, target: Target, speeds: Speeds) -> None:
        self._costs, self._target, self._speeds = costs, target, speeds
        self._batch = batch = layout.batch
        self._element = _FLOAT32 if target.precision == "float32" else 2
        self._is_alone = target.plays_all_devices
        self._shards = 1 if self._is_alone else batch.replicas
        enough = 4 * len(layout.blocks) + batch.micro_batches % layout.depth if layout.order else 2
        played = dataclasses.replace(batch, micro_batches=min(batch.micro_batches, enough))
        fields = {field.name: getattr(layout, field.name) for field in dataclasses.fields(Layout)}
        short = Layout(**{**fields, "batch": played})
        self._program = Program(**vars(short), devices=schedule(short))

    def passes(self) -> tuple[float, float, float]:
        """The seconds that the busiest device computes, waits for others, and waits for links."""
        program, batch = self._program, self._batch
        times = [self._block_times(block.stages) for block in program.blocks]
        spans, busy = simulate(program, times), [0.0] * program.depth
        for span in spans:
            busy[span.device] += span.end - span.start
        scale = batch.micro_batches / program.batch.micro_batches
        loads = list(map(self._loading, range(program.depth)))
        if self._is_alone:
            return sum(busy) * scale * batch.replicas + sum(loads), 0.0, 0.0
        end, linked = self._end(times, lambda receive: 0), self._end(times, self._transfer)
        computing = max(busy) * scale
        return computing + max(loads), _beyond(end, computing), _beyond(linked, end)

    def _end(self, times: Sequence[PassTimes], transfer: Callable[[Receive], float]) -> float:
        """When the passes end. Micro-batches that are not played keep the pace of the last few."""
        program, played = self._program, self._program.batch.micro_batches

        def end(count: int) -> float:
            return max((span.end for span in simulate(program, times, count, transfer)), default=0)

        if played == self._batch.micro_batches:
            return end(played)
        pace = (end(played) - end(played - program.depth)) / program.depth
        return end(played) + pace * (self._batch.micro_batches - played)

    def stored_bytes(self) -> float:
        """The most that a device moves to and from its store."""
        program, rules = self._program, self._target.spec.memory
        if program.offload == "none" or (program.offload == "ram" and not rules.separate):
            return 0
        moments = len(program.moments) * _FLOAT32 / self._shards
        if program.order:
            return 2 * moments * max(map(self._trainable, range(program.depth)))
        shards = self._shards if rules.shards_state else 1
        weight = _FLOAT32 if rules.master_weights else self._element
        moved = 0.0
        for step in program.devices[0]:
            if isinstance(step, (Load, Store)):
                held = self._costs.parameters(program.blocks[step.block].stages)
                sizes: Mapping[Kind, float] = {
                    "weights": (held.trainable if "moments" in step.kinds else held.total) * weight,
                    "gradients": held.trainable * _FLOAT32,
                    "moments": held.trainable * moments * shards,
                }
                # Before the update, a block's gradients start at zero.
                is_new = isinstance(step, Load) and "moments" not in step.kinds
                moved += sum(sizes[k] for k in step.kinds if k == "weights" or not is_new) / shards
        for block in range(1, len(program.blocks)):
            # It is written and read, read again to recompute, and its gradient goes both ways.
            trips = 2 + (program.runs_backward(block) and program.recomputes(block))
            trips += 2 * program.runs_backward(block - 1)
            moved += trips * self._boundary(block) * self._batch.micro_batches
        return moved * (self._batch.replicas if self._is_alone else 1)

    def collectives(self) -> float:
        """Return the seconds that a step spends in collectives.

        Replicas exchange gradients and then weights, and devices sum those that they share.
        """
        program, link = self._program, self._target.link
        if self._is_alone or not program.training:
            return 0.0
        sizes = {name: tensor.numel() for name, tensor in self._costs.graph.named_parameters()}

        def elements(device: int) -> float:
            tied = sum(
                sizes[name] * (1 - 1 / len(devices)) / self._shards
                for devices, names in program.shared_updates(device).items()
                for name in names
            )
            return 2 * (self._trainable(device) * (1 - 1 / self._shards) + tied)

        moved = _FLOAT32 * max(map(elements, range(program.depth)))
        if self._target.spec.memory.shards_state and not program.order:
            # Each phase also gathers its weights from the replicas, going forward and back.
            weights = sum(self._costs.parameters(block.stages).total for block in program.blocks)
            moved += weights * self._element * (1 - 1 / self._shards)
        return link.seconds(moved) + link.seconds(0)  # The last is Clip's.

    def update(self) -> float:
        program = self._program
        if self._is_alone:
            trainable = self._costs.parameters(*(b.stages for b in program.blocks)).trainable
        else:
            trainable = max(map(self._trainable, range(program.depth)))
        return trainable / self._shards / self._speeds.update if program.training else 0.0

    def _block_times(self, stages: range) -> PassTimes:
        rows, trained = self._batch.micro_batch_size, self._program.differentiated(stages)
        forward = sum(self._stage_times(stage).forward for stage in stages)
        back = [self._stage_times(stage) for stage in trained]
        again, backward, weights = (sum(each[part] for each in back) for part in (1, 2, 3))
        return PassTimes(rows * forward, rows * again, rows * backward, rows * weights)

    def _stage_times(self, stage: int) -> PassTimes:
        if self._speeds.stages:
            return self._speeds.stages[stage]
        cost = self._costs.stages[stage]
        works = cost.work, cost.work, cost.backward_work, cost.weight_flops
        return PassTimes(*(work / self._speeds.work for work in works))

    def _loading(self, device: int) -> float:
        """Return a device's seconds for loading weights. A phase that recomputes loads twice."""
        program, loads = self._program, self._speeds.loads
        return sum(
            loads[stage] * (1 + (not program.order and program.recomputes(block)))
            for block, stages in program.stages_on(device).items()
            for stage in stages
            if loads
        )

    def _transfer(self, receive: Receive) -> float:
        block = receive.block + (receive.payload == "gradients")
        return self._target.link.seconds(self._boundary(block))

    def _boundary(self, block: int) -> int:
        """The bytes of a micro-batch's input to a block."""
        cost = self._costs.stages[self._program.blocks[block].stages.start - 1]
        return (cost.output * self._element + cost.other_output) * self._batch.micro_batch_size

    def _trainable(self, device: int) -> int:
        return self._costs.parameters(*self._program.stages_on(device).values()).trainable


def _beyond(later: float, earlier: float) -> float:
    return 0.0 if math.isclose(later, earlier) else max(0.0, later - earlier)


def format_seconds(seconds: float) -> str:
    for unit, size in (("s", 1), ("ms", 1e-3)):
        if seconds >= size:
            decimals = 2 if seconds < 10 * size else 1 if seconds < 100 * size else 0
            return f"{seconds / size:,.{decimals}f} {unit}"
    return f"{seconds * 1e6:.0f} us"
