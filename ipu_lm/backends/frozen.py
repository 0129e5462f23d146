"""A session's frozen weights, which no back end changes, and so none is asked to give back."""

from __future__ import annotations

from typing import Mapping

from torch import Tensor

from graphs import Graph
from ipu_lm.backends.torch.device import make_processor
from ipu_lm.backends.torch.store import DeviceStore, DiskStore, Store
from ipu_lm.core.base import Base, Weights
from ipu_lm.core.state import LazyTensors
from ipu_lm.program.program import Program
from ipu_lm.program.target import Target


class FrozenWeights:
    """The weights that need no gradient, exactly as they were given, whatever the precision.

    Those of a base stay in its files. Any others are kept on the host, uncopied, or on the disk
    if the program offloads there.
    """

    def __init__(self, graph: Graph, program: Program, target: Target) -> None:
        self._order = [name for name, _ in graph.named_parameters()]
        self._names = {name for name, each in graph.named_parameters() if not each.requires_grad}
        self._base: Base | None = None
        host, on_disk = make_processor("cpu"), self._names and program.offload == "disk"
        self._kept: Store = DiskStore(host, target.offload_dir) if on_disk else DeviceStore(host)

    def take(self, weights: Mapping[str, Tensor], base: Base | None) -> Mapping[str, Tensor]:
        """Keep the frozen weights, and return every weight that the executor doesn't have yet."""
        earlier, self._base = self._base, base and base.only(self._names)
        inherited: Mapping[str, Tensor] = self._base or {}
        for name in weights:
            if name in self._names and name not in inherited:
                self._kept.put(name, weights[name].detach())
        known = inherited if self._base and earlier and self._base.is_same(earlier) else {}
        whole = self.beside(weights)
        return LazyTensors((name for name in weights if name not in known), whole.__getitem__)

    def beside(self, trained: Mapping[str, Tensor]) -> Weights:
        """All of the graph's weights, given those that train."""

        def read(name: str) -> Tensor:
            return self._kept.read(name) if name in self._names else trained[name]

        return Weights(LazyTensors(self._order, read), self._base)

    def close(self) -> None:
        self._kept.close()
