"""Everything that a session has learned, in a form that no placement shows through."""

from __future__ import annotations

from dataclasses import dataclass, field
from typing import Callable, Iterable, Iterator, Mapping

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
