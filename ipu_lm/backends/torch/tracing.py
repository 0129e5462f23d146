"""An instruction as a span on the timeline."""

from __future__ import annotations

import dataclasses
from contextlib import contextmanager
from typing import Iterator

from ipu_lm.backends.timeline import Timeline
from ipu_lm.backends.torch.device import Processor
from ipu_lm.program.instructions import Clip, Operation, Send
from ipu_lm.program.program import Program


class Tracer:
    """Records one step. Clip belongs to no block, and is drawn on `first_device`."""

    def __init__(
        self, timeline: Timeline | None, program: Program, processor: Processor, first_device: int
    ) -> None:
        self._timeline, self._blocks = timeline, program.blocks
        self._processor, self._first_device = processor, first_device

    @contextmanager
    def span(self, operation: Operation, replica: int, step: int) -> Iterator[None]:
        if self._timeline is None or self._timeline.full:
            yield
            return
        name, device = type(operation).__name__, self._first_device
        if not isinstance(operation, Clip):
            index = operation.block
            if isinstance(operation, Send):  # It names the block that will receive.
                index += -1 if operation.payload == "activations" else 1
            block = self._blocks[index]
            name, device = f"{name} {block.name}", block.device
        track = f"replica {replica}, device {device}"
        with self._timeline.span(name, track, step=step, **dataclasses.asdict(operation)):
            yield
            self._processor.finish_computing()
