"""A session's weights, optimiser state and counters, independent of how they were placed."""

from __future__ import annotations

from dataclasses import dataclass, field
from typing import Callable, Iterable, Iterator, Mapping

import torch
from torch import Tensor


@dataclass(frozen=True)
class LossScale:
    """A scale, with the run of finite or overflowing steps that may change it."""

    value: float
    finite_steps: int = 0
    overflows: int = 0


@dataclass(frozen=True)
class State:
    """CPU tensors under the graph's parameter names, and the counters that go with them.

    They are float32, but a frozen weight keeps the type that it came in. `weights` may be a
    `core.base.Weights`, which knows the files in which its frozen tensors are.
    `moments` has the keys `first_moment/NAME` and `second_moment/NAME`, without any loss scale.
    Empty, it stands for a new optimiser. The mappings may be lazy, so read each tensor once, and
    never write to one.
    """

    weights: Mapping[str, Tensor]
    moments: Mapping[str, Tensor] = field(default_factory=dict)
    seed: int = 0  # with `step`, it decides the dropout masks
    step: int = 0  # steps run
    updates: int = 0  # steps not skipped, for the bias correction
    loss_scale: LossScale | None = None  # set only by dynamic scaling


@dataclass(frozen=True)
class Shards:
    """The even division of each tensor's elements among `count` replicas, and this one's place."""

    count: int = 1
    index: int = 0

    def split(self, tensor: Tensor) -> list[Tensor]:
        """Split a tensor into flat views. The first is the longest, and the last may be empty."""
        return list(tensor.view(-1).tensor_split(self.count))

    def own(self, tensor: Tensor) -> Tensor:
        return tensor if self.count == 1 else self.split(tensor)[self.index]

    def key(self, name: str, index: int) -> str:
        """What a shard of the tensor `name` is called."""
        return name if self.count == 1 else f"{name}#{index}"

    def layout(self, whole: Mapping[str, Tensor]) -> Mapping[str, Tensor]:
        """Return tensors with the shapes and types of the shards of `whole`, by shard key."""
        if self.count == 1:
            return whole
        return {
            self.key(name, index): shard
            for name, tensor in whole.items()
            for index, shard in enumerate(self.split(tensor.new_empty(tensor.shape, device="meta")))
        }

    def join(self, shards: Mapping[str, Tensor], whole: Mapping[str, Tensor]) -> LazyTensors:
        """Join shards into tensors shaped like `whole`, each only when it is read."""

        def read(name: str) -> Tensor:
            parts = [shards[self.key(name, index)] for index in range(self.count)]
            return parts[0] if self.count == 1 else torch.cat(parts).view(whole[name].shape)

        return LazyTensors(whole, read)


class LazyTensors(Mapping[str, Tensor]):
    """Tensors fetched one at a time, so that a model larger than RAM can pass through."""

    def __init__(self, names: Iterable[str], fetch: Callable[[str], Tensor]) -> None:
        self._names = dict.fromkeys(names)
        self._fetch = fetch

    def __getitem__(self, name: str) -> Tensor:
        if name not in self._names:
            raise KeyError(name)
        return self._fetch(name)

    def __contains__(self, name: object) -> bool:
        return name in self._names

    def __iter__(self) -> Iterator[str]:
        return iter(self._names)

    def __len__(self) -> int:
        return len(self._names)
