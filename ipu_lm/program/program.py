"""One step of training or inference, as plain data."""

from __future__ import annotations

import dataclasses
from dataclasses import dataclass
from typing import TYPE_CHECKING, Iterator, Sequence

from ipu_lm.program.instructions import Instruction, Operation, Repeat
from ipu_lm.program.loss_scale import DynamicScaling
from ipu_lm.program.optimizer import Optimizer

if TYPE_CHECKING:
    from graphs import Graph


@dataclass(frozen=True)
class Block:
    """Consecutive stages that run together: a phase, or a pipeline stage.

    `parameters` are all that its stages read. `updates` are the trainable ones that no earlier
    block on its device reads: the backward pass reaches this block last, so their gradients are
    complete here. A parameter tied across devices is updated alike on each of them.
    """

    name: str
    stages: range
    device: int
    parameters: tuple[str, ...]
    updates: tuple[str, ...]


@dataclass(frozen=True)
class Batch:
    """How a step's rows are divided."""

    micro_batch_size: int
    micro_batches: int  # for each replica
    replicas: int = 1
    device_iterations: int = 1

    @property
    def rows(self) -> int:
        return self.micro_batch_size * self.micro_batches * self.replicas

    def rows_of(self, replica: int, micro_batch: int) -> slice:
        """Micro-batches go to the replicas in turn, so that a short step is shared evenly."""
        start = (micro_batch * self.replicas + replica) * self.micro_batch_size
        return slice(start, start + self.micro_batch_size)

    def __str__(self) -> str:
        return (
            f"{counted(self.rows, 'row')} a step = {counted(self.replicas, 'replica')} x "
            f"{counted(self.micro_batches, 'micro-batch')} x "
            f"{counted(self.micro_batch_size, 'row')}"
        )


@dataclass(frozen=True)
class Program:
    """The instructions for each device of one replica. It trains if it has an optimiser.

    `offload` says where Load and Store keep things: `none` leaves them on the device, `ram` is the
    host's memory (an IPU's Streaming Memory), and `disk` is a scratch folder. A PopTorch pipeline
    offloads only its optimiser state.
    """

    schedule: str
    blocks: tuple[Block, ...]
    devices: tuple[tuple[Instruction, ...], ...]
    batch: Batch
    outputs: tuple[str, ...]
    optimizer: Optimizer | None = None
    offload: str = "none"
    loss_scaling: float = 1.0
    dynamic_scaling: DynamicScaling | None = None
    order: str | None = None  # of a pipeline; see `Clock`
    recompute: bool = False  # whether a pipeline recomputes

    @property
    def training(self) -> bool:
        return self.optimizer is not None

    @property
    def moments(self) -> tuple[str, ...]:
        """The optimiser's state for each trained parameter."""
        return self.optimizer.moments if self.optimizer else ()

    def backward_scale(self, precision: str, loss_scaling: float) -> float:
        """What the backward pass is multiplied by; Clip removes it again.

        Label weights already divide by the whole step's labels. Multiplying by the micro-batches
        gives gradients the size that they have in Graphcore's examples, whose scales so carry over.
        """
        if precision != "float16":
            return 1.0
        return loss_scaling * self.batch.micro_batches * self.batch.replicas

    def shared_updates(self, block: int) -> dict[tuple[int, ...], tuple[str, ...]]:
        """The block's updates that other devices make too, by the devices that share them.

        Every device lists the groups, and the names in each, in the same order.
        """
        updates = [(other.device, set(other.updates)) for other in self.blocks]
        groups: dict[tuple[int, ...], list[str]] = {}
        for name in sorted(self.blocks[block].updates):
            devices = tuple(sorted(device for device, names in updates if name in names))
            if len(devices) > 1:
                groups.setdefault(devices, []).append(name)
        return {devices: tuple(groups[devices]) for devices in sorted(groups)}

    def operations(self, device: int) -> Iterator[Operation]:
        """A device's instructions with each Repeat written out."""
        for instruction in self.devices[device]:
            if isinstance(instruction, Repeat):
                for micro_batch in range(self.batch.micro_batches):
                    for work in instruction.body:
                        yield dataclasses.replace(work, micro_batch=micro_batch)
            else:
                yield instruction

    def __str__(self) -> str:
        lines = [f"{self.schedule} {'training' if self.training else 'inference'}: {self.batch}"]
        lines += [f"block {index}: {block.name}" for index, block in enumerate(self.blocks)]
        for device, instructions in enumerate(self.devices):
            lines += [f"device {device}:", *(f"  {instruction}" for instruction in instructions)]
        return "\n".join(lines)


def counted(number: int, noun: str) -> str:
    ending = "" if number == 1 else "es" if noun.endswith("ch") else "s"
    return f"{number} {noun}{ending}"


def make_blocks(graph: Graph, sizes: Sequence[int], devices: Sequence[int]) -> tuple[Block, ...]:
    """Cut a graph into blocks of `sizes` stages, placed on `devices`."""
    if sum(sizes) != len(graph.stage_names) or min(sizes) < 1:
        raise ValueError(f"blocks of {list(sizes)} don't cover {len(graph.stage_names)} stages")
    trainable = {name for name, tensor in graph.named_parameters() if tensor.requires_grad}
    placed: set[tuple[int, str]] = set()
    blocks = []
    start = 0
    for size, device in zip(sizes, devices):
        stages = range(start, start + size)
        read = (name for stage in stages for name in graph.stage_parameters(stage).values())
        parameters = tuple(dict.fromkeys(read))
        updates = tuple(n for n in parameters if n in trainable and (device, n) not in placed)
        placed.update((device, name) for name in parameters)
        first, last = graph.stage_names[stages[0]], graph.stage_names[stages[-1]]
        name = first if size == 1 else f"{first}..{last}"
        blocks.append(Block(name, stages, device, parameters, updates))
        start += size
    return tuple(blocks)
