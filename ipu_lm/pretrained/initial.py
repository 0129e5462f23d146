"""Random starting weights."""

from __future__ import annotations

import hashlib
from typing import Mapping

import torch
from torch import Tensor, nn

from graphs import Graph
from ipu_lm.backends.state import LazyTensors

_DEVIATION = 0.02


def random_weights(graph: Graph, seed: int) -> Mapping[str, Tensor]:
    """BERT's initialisation. Each tensor depends on the seed and its own name alone."""
    shapes = {name: parameter.shape for name, parameter in graph.named_parameters()}

    def draw(name: str) -> Tensor:
        module, _, leaf = name.rpartition(".")
        tensor = torch.zeros(shapes[name], dtype=torch.float32, device="cpu")
        if "bias" in leaf:
            return tensor
        if isinstance(graph.get_submodule(module), nn.LayerNorm):
            return tensor.fill_(1.0)
        digest = hashlib.sha256(f"{seed}/{name}".encode()).digest()
        generator = torch.Generator().manual_seed(int.from_bytes(digest[:8], "little"))
        return tensor.normal_(0.0, _DEVIATION, generator=generator)

    return LazyTensors(shapes, draw)
