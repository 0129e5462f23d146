"""What is to be planned, with the arithmetic of its layers and replicas."""

from __future__ import annotations

import math
from dataclasses import dataclass

from ipu_lm.core.errors import UserError
from ipu_lm.program.costs import GraphCosts
from ipu_lm.program.layout import Layout
from ipu_lm.program.memory import MemoryModel
from ipu_lm.program.program import Batch
from ipu_lm.program.settings import ExecutionSettings
from ipu_lm.program.target import Target


@dataclass(frozen=True)
class Request:
    costs: GraphCosts
    target: Target
    settings: ExecutionSettings
    rows: int
    training: bool
    moments: int

    def memory(self, layout: Layout) -> MemoryModel:
        return MemoryModel(self.costs, self.target, layout)

    def layer_counts(self, setting: str) -> tuple[int, ...] | None:
        """The layers in each part under `layers_per_phase` or `layers_per_ipu`; None for auto."""
        split, layers = getattr(self.settings, setting), self.costs.layers
        if split == "auto":
            return None
        if isinstance(split, int):
            if split < 1:
                raise UserError(f"{flag(setting, split)} places no layer; use 1 to {layers}")
            return in_groups(layers, split)
        if not split or min(split) < 0 or sum(split) != layers:
            example = in_groups(layers, math.ceil(layers / max(1, len(split))))
            raise UserError(
                f"{flag(setting, split)} places {sum(split)} layers, but the model has {layers}; "
                f"use counts that add up to {layers}, such as {_value(example)}, or auto"
            )
        return tuple(split)

    def batch(self, devices: int, fewest_micro_batches: int = 1) -> Batch:
        """How a step is divided, when each replica takes `devices` devices."""
        size = self.settings.micro_batch_size
        replicas = self._replicas(devices, math.ceil(self.rows / (size * fewest_micro_batches)))
        micro_batches = max(fewest_micro_batches, math.ceil(self.rows / (size * replicas)))
        return Batch(size, micro_batches, replicas, self.settings.device_iterations)

    def _replicas(self, devices: int, useful: int) -> int:
        target, asked = self.target, self.settings.data_parallel
        if target.plays_all_devices:
            return 1 if asked == "auto" else asked
        if not target.is_ipu:
            return self._replicas_of_processes(devices)
        # IPUs are taken in powers of two.
        available = _power_of_two_within(target.devices)
        if devices > available:
            raise UserError(
                f"--layers_per_ipu needs {devices} IPUs, but {target.name} offers {available}; "
                f"use at most {available} counts, or auto"
            )
        most = _power_of_two_within(available // devices)
        if asked == "auto":
            return min(most, _power_of_two_within(2 * useful - 1))
        if asked * devices > available:
            raise UserError(
                f"--data_parallel {asked} with {devices} IPU(s) each needs {asked * devices} IPUs, "
                f"but {target.name} offers {available}; use at most {available // devices}, or auto"
            )
        return asked

    def _replicas_of_processes(self, devices: int) -> int:
        processes, asked = self.target.devices, self.settings.data_parallel
        if processes % devices:
            valid = ", ".join(str(count) for count in divisors(processes))
            raise UserError(
                f"--layers_per_ipu makes {devices} pipeline stages, which don't divide {processes} "
                f"processes; make {valid} stages, or start a multiple of {devices} processes"
            )
        if asked not in ("auto", processes // devices):
            raise UserError(
                f"--data_parallel {asked} with {devices} device(s) each needs "
                f"{int(asked) * devices} processes, but there are {processes}; "
                f"use --data_parallel {processes // devices} or auto"
            )
        return processes // devices


def in_groups(layers: int, size: int) -> tuple[int, ...]:
    """So many in each group, and what remains in a last one."""
    return tuple(min(size, layers - start) for start in range(0, layers, max(1, size))) or (0,)


def divisors(number: int) -> list[int]:
    return [divisor for divisor in range(1, number + 1) if number % divisor == 0]


def flag(setting: str, value: object) -> str:
    return f"--{setting} {_value(value)}"


def _value(value: object) -> str:
    return " ".join(map(str, value)) if isinstance(value, (tuple, list)) else str(value)


def _power_of_two_within(number: int) -> int:
    return 1 << (max(1, number).bit_length() - 1)
