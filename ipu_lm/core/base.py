"""The base: frozen weights that stay in a pretrained model's own files."""

from __future__ import annotations

import dataclasses
from dataclasses import dataclass
from typing import Collection, Iterator, Mapping

from torch import Tensor

from ipu_lm.core.state import LazyTensors
from ipu_lm.core.storage import OpenedFile, TensorFiles


@dataclass(frozen=True, eq=False)
class Base(Mapping[str, Tensor]):
    """A model's tensors under a graph's names. Each is read when asked for, in its stored type."""

    name: str  # on the hub, or a folder's absolute path
    commit: str | None  # on the hub
    config: OpenedFile
    stored: TensorFiles
    spellings: Mapping[str, str]  # each tensor's name in the files

    def __getitem__(self, name: str) -> Tensor:
        return self.stored[self.spellings[name]]

    def __contains__(self, name: object) -> bool:
        return name in self.spellings

    def __iter__(self) -> Iterator[str]:
        return iter(self.spellings)

    def __len__(self) -> int:
        return len(self.spellings)

    def shape(self, name: str) -> tuple[int, ...]:
        return self.stored.shapes[self.spellings[name]]

    def only(self, names: Collection[str]) -> Base:
        kept = {name: spelling for name, spelling in self.spellings.items() if name in names}
        return dataclasses.replace(self, spellings=kept)

    def is_same(self, other: Base) -> bool:
        """Whether two bases are known, without reading them, to hold the same tensors."""
        return self.spellings == other.spellings and self.stored.files == other.stored.files

    def digests(self) -> dict[str, str]:
        """Each file's SHA-256, by its name."""
        return {file.path.name: file.sha256() for file in (self.config, *self.stored.files)}


class Weights(LazyTensors):
    """All of a graph's weights: those of a `base`, and its `own`, which a checkpoint must hold."""

    def __init__(self, tensors: Mapping[str, Tensor], base: Base | None = None) -> None:
        """Combine `tensors` with a `base`, whose tensors replace any of the same name."""
        self.given, self.base = tensors, base or None
        inherited: Mapping[str, Tensor] = base or {}
        self.own = LazyTensors((n for n in tensors if n not in inherited), tensors.__getitem__)
        super().__init__(
            [*tensors, *inherited], lambda name: (inherited if name in inherited else tensors)[name]
        )

    @classmethod
    def of(cls, weights: Mapping[str, Tensor]) -> Weights:
        return weights if isinstance(weights, cls) else cls(weights)
