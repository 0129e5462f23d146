"""What a back end implements. Users go through Session, which checks their inputs first."""

from __future__ import annotations

from abc import ABC, abstractmethod
from dataclasses import dataclass, replace
from typing import Dict, Mapping, Sequence

import numpy as np
from torch import Tensor

from ipu_lm.backends.timeline import Timeline
from ipu_lm.core.state import Shards, State

Outputs = Dict[str, np.ndarray]


@dataclass(frozen=True)
class Step:
    """One step's input streams, each with `rows` rows: at most the program's, and no filler."""

    streams: Mapping[str, np.ndarray]
    rows: int
    learning_rate: float

    def reordered(self, order: np.ndarray | None) -> Step:
        if order is None:
            return self
        return replace(self, streams={name: rows[order] for name, rows in self.streams.items()})

    def padded(self, name: str, rows: int) -> np.ndarray:
        """A stream with filler rows added, for a program whose shapes are fixed."""
        stream = self.streams[name]
        return np.pad(stream, [(0, rows - self.rows)] + [(0, 0)] * (stream.ndim - 1))


class Executor(ABC):
    """Constructed as `(graph, program, target, state)`, which compiles and attaches to nothing.

    The graph only defines the model. Its parameters may be on the meta device, and it is never
    changed. The state has exactly the tensors that the program needs, or no moments. Its frozen
    weights may have any type. They stay readable and unchanged until they are replaced, so an
    executor need not copy them.
    """

    # Set while the session is tracing. A back end that can time its instructions adds them.
    timeline: Timeline | None = None
    # If processes divide the moments, `read_state` gives this one's shards, under their keys.
    shards = Shards()

    @abstractmethod
    def attach(self) -> None:
        """Take the devices."""

    @abstractmethod
    def detach(self) -> None:
        """Give the devices back, keeping the state for `read_state` and the next `attach`."""

    @abstractmethod
    def run(self, steps: Sequence[Step]) -> list[Outputs]:
        """Run from one to `device_iterations` steps.

        Each result has the program's outputs for the step's own rows. Training adds two scalars,
        where the back end can know them: `grad_norm`, before clipping and without the loss scale,
        and `skipped`, true if that norm wasn't finite and so nothing was updated. Dynamic
        scaling adds `loss_scale`, the one that the step used.
        """

    @abstractmethod
    def read_state(self) -> State:
        """The trained tensors in this process, valid until `run`, `write_weights` or `close`."""

    @abstractmethod
    def write_weights(self, weights: Mapping[str, Tensor]) -> None:
        """Replace these weights, and nothing else."""

    @abstractmethod
    def close(self) -> None:
        """Free all memory and files."""
